"""`cp.find_directions`: the one direction in an activation that tells clean from corrupt.

1. On half of the pairs, take each pair's clean minus corrupt activation, at one place and position.
2. The direction is the first singular vector of those differences. Their mean would cancel in a
   task whose pairs go both ways, from singular to plural and from plural to singular.
3. On the other half, give the corrupt run the clean run's coordinate along that direction alone.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.pair_batch import PairBatch, pair_batches
from circuit_probe.analyses.patching.paired_task import PairedTask, Positions
from circuit_probe.analyses.patching.patch_effects import changes_by
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.analyses.patching.twins import require_twins
from circuit_probe.argument_types import PositionLike
from circuit_probe.engine.options import SeededTaskOptions
from circuit_probe.engine.places.places import Located, locate
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import InputError
from circuit_probe.labels import Place, PlacesLike, parse_places
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table

MAX_BYTES = 2**32
"""For the differences, which are all held at once."""

Differences = Float[Tensor, "position pair width"]


@analysis
def find_directions(
    model: Model,
    task: TaskLike,
    *,
    at: PlacesLike | None = None,
    positions: PositionLike | Iterable[PositionLike] | None = None,
    **options: Unpack[SeededTaskOptions],
) -> pd.DataFrame:
    """Find the direction that carries a behaviour at each place, and test it on held-out pairs.

    Args:
        model: A live model, or a name or path to load.
        task: A `cp.Task`, its file, or the name of a built-in one. Half of it is held out.
        at: The places to look in. By default, the stream that enters each layer.
        positions: Indices, or names that the task gives. By default, every index if the prompts
            have one length, and otherwise the named positions.
        **options: `seed`, `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A row for each place (`label`) and `position`. `effect` is the share of the gap that is
        restored along that direction alone, and `effect_sem` its standard error. `random` is the
        same for random directions. `vector` is a NumPy array that points to the first pair's clean
        side, and is as long as a pair's mean difference along it: pass it to `cp.Edit` to steer.
        `token` is the first pair's. `attrs["held_out"]` lists the pairs that were tested on.

    Example:
        >>> task = cp.Task(["xbydx", "zbydz"], ["xdybx", "zdybz"], "b", "d")
        >>> found = cp.find_directions("wired-2l", task, at="final", positions="end")
        >>> found[["effect", "random"]].round().abs().to_numpy().tolist()
        [[1.0, 0.0]]
    """
    session = open_session(model, **options)
    paired = PairedTask(session, task)
    every_layer = [Place("residual", layer) for layer in range(session.n_layers)]
    places = locate(session, (every_layer or ["final"]) if at is None else parse_places(at))
    chosen = paired.positions(True if positions is None or positions is False else positions)
    fitted, held_out = paired.split(session.options.seed)
    _check_work(paired, places, len(chosen), len(fitted))
    require_twins(paired, [each.site for each in places])

    n_patches, sites = 2 * len(places) * len(chosen), [each.site for each in places]
    generator, shares = torch.Generator().manual_seed(session.options.seed), Shares(paired.groups)
    # Each pair has a random direction of its own, so the control is a mean over many.
    widths = sorted({each.width for each in places})
    random = {width: torch.randn(len(paired), width, generator=generator) for width in widths}
    with Bar("Finding directions", len(fitted) + len(held_out) * n_patches) as bar:
        vectors = _fit(paired, places, chosen, fitted, bar)
        for batch in pair_batches(paired, set(sites), "corrupt", held_out):
            changes = [
                _test(batch, place, chosen, found, random[place.width][batch.indices], bar)
                for place, found in zip(places, vectors, strict=True)
            ]
            shares.add(torch.cat(changes), batch.gaps, batch.indices)
            del batch
    columns = {
        "label": [each.place.label for each in places for _ in chosen],
        "position": list(chosen) * len(places),
        "effect": shares.mean[:, 0],
        "effect_sem": shares.sem[:, 0],
        "random": shares.mean[:, 1],
        "vector": pd.Series([x.numpy() for found in vectors for x in found], dtype=object),
        "token": [paired.token(0, index[0]) for index in chosen.values()] * len(places),
    }
    tested = {"held_out": paired.ids.pair_index[held_out].tolist()}
    return make_table(columns, paired.attrs(seed=session.options.seed) | tested)


def _check_work(paired: PairedTask, places: list[Located], n_positions: int, n_pairs: int) -> None:
    fewer = "Name fewer places with at=, or fewer positions."
    paired.refuse_above_limit(2 * len(places) * n_positions, fewer)
    if (size := 4 * n_pairs * n_positions * sum(each.width for each in places)) > MAX_BYTES:
        raise InputError(
            f"These activations would take {size / 2**30:.1f} GB, and the limit is "
            f"{MAX_BYTES / 2**30:g}. {fewer}"
        )


def _fit(
    paired: PairedTask, places: list[Located], positions: Positions, pairs: list[int], bar: Bar
) -> list[Float[Tensor, "position width"]]:
    # The task's first pair settles each vector's sign, and nothing else if it is held out.
    rows = {pair: row for row, pair in enumerate(sorted({0, *pairs}))}
    differences = [torch.empty(len(positions), len(rows), each.width) for each in places]
    for batch in pair_batches(paired, {each.site for each in places}, "clean", list(rows)):
        index = torch.from_numpy(np.stack([at[batch.indices] for at in positions.values()]))
        for place, kept in zip(places, differences, strict=True):
            x = place.of(batch.clean.at[place.site]) - place.of(batch.corrupt.at[place.site])
            x = x[torch.arange(len(batch), device=x.device), index.to(x.device)].cpu().float()
            # Before a pair's first difference, anything but zero is rounding.
            live = batch.live[torch.arange(len(batch)), index]
            kept[:, [rows[pair] for pair in batch.indices]] = x.where(live[..., None], 0)
        bar.advance(len(set(batch.indices) & set(pairs)))
        del batch
    used = [rows[pair] for pair in pairs]
    return [torch.stack([_vector(x[used], x) for x in each]) for each in differences]


def _vector(
    differences: Float[Tensor, "pair width"], in_order: Float[Tensor, "more width"]
) -> Float[Tensor, "width"]:
    """It points the way of the first of `in_order` that has any part along it."""
    x = differences.double()
    if not x.any():
        return differences[0]
    # The smaller of the two Gram matrices gives the same singular vector for less work.
    if len(x) < x.shape[1]:
        direction = torch.linalg.eigh(x @ x.T).eigenvectors[:, -1] @ x
    else:
        direction = torch.linalg.eigh(x.T @ x).eigenvectors[:, -1]
    direction = direction / direction.norm()
    along = in_order.double() @ direction
    return (direction * (x @ direction).abs().mean() * along[along != 0][0].sign()).float()


def _test(
    batch: PairBatch,
    place: Located,
    positions: Positions,
    vectors: Float[Tensor, "position width"],
    random: Float[Tensor, "pair width"],
    bar: Bar,
) -> Float[Tensor, "position found_or_random pair"]:
    clean, variants, ran = place.of(batch.donor.at[place.site]), [], []
    differs = (clean != place.of(batch.base.at[place.site])).any(2).cpu() & batch.live
    for row, (at, vector) in enumerate(zip(positions.values(), vectors, strict=True)):
        if (where := batch.at(at) & differs).any():
            ran.append(row)
            for direction in (vector, random[:, None]):
                unit = torch.nn.functional.normalize(direction, dim=-1, eps=1e-30).to(clean)
                variants.append(
                    [SiteEdit(place.site, partial(_move, clean, unit), place.units, where)]
                )
    changes = torch.zeros(len(positions), 2, len(batch), dtype=torch.float64)
    changes[ran] = changes_by(batch, variants, bar).view(len(ran), 2, len(batch))
    bar.advance(2 * (len(positions) - len(ran)) * len(batch))
    return changes


def _move(clean: Tensor, unit: Tensor, x: Tensor) -> Tensor:
    """Give `x` the clean coordinate along a unit vector."""
    return x + (((clean - x.flatten(2)) * unit).sum(2, keepdim=True) * unit).view(x.shape)
