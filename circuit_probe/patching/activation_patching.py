"""`cp.patch`: how much of the gap between two prompts one activation carries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.errors import InputError, check_choice
from circuit_probe.patching.effect_shares import Shares
from circuit_probe.patching.nodes import listed
from circuit_probe.patching.pair_batch import PairBatch, Side
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.patching.patch_sites import OF_HEADS, SITES, PatchSite, patch_sites
from circuit_probe.progress import Bar
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import TaskOptions
from circuit_probe.runtime.shortcuts import Shortcut
from circuit_probe.runtime.sites import Site
from circuit_probe.tables import make_table

MAX_ROWS = 20_000_000

Spans = Bool[Tensor, "span batch pos"]
"""The tokens that are patched together: all of them, or one position."""
MetricChanges = Float[Tensor, "unit span pair"]


@analysis
def patch(
    model: Model,
    task: Any,
    site: str = "head",
    *,
    by_position: bool | Iterable[int | str] = False,
    direction: str = "denoise",
    method: str = "exact",
    only: Any = None,
    by_prompt: bool = False,
    **options: Unpack[TaskOptions],
) -> pd.DataFrame:
    """The effect of each activation of one kind, as a share of the gap.

    Denoising runs the corrupt prompt with one clean activation, and noising the reverse.
    `method="gradient"` estimates them all from one backward pass. `only` names nodes or layers.
    """
    session = open_session(model, **options)
    check_choice("site", site, SITES)
    check_choice("direction", direction, ("denoise", "noise"))
    check_choice("method", method, ("exact", "gradient"))
    paired, chosen = PairedTask(session, task), patch_sites(session, site, only)
    positions = _positions(paired, by_position)
    cells = sum(map(len, chosen)) * max(1, len(positions))
    _check_work(paired, cells, by_prompt, method, direction, site == "neuron" and only is None)

    shares, each_pair = [Shares() for _ in chosen], []
    with Bar("Patching", len(paired) * cells) as bar:
        for batch in paired.batches([place.site for place in chosen]):
            spans = torch.stack([batch.at(at) for at in positions.values()] or [batch.mask])
            base, donor = (batch.corrupt, batch.clean)[:: 1 if direction == "denoise" else -1]
            measure = _exact if method == "exact" else _by_gradient
            kept = []
            for share, changes in zip(
                shares, measure(batch, base, donor, chosen, spans, bar), strict=True
            ):
                changes = batch.metric.finite(changes) * (1 if direction == "denoise" else -1)
                share.add(changes, batch.gaps)
                kept += [changes.flatten(0, 1)] if by_prompt else []
            each_pair += [(batch.indices, torch.cat(kept).T)] if by_prompt else []
            del batch, base, donor  # Before the next is made.

    columns = _keys(paired, site, chosen, positions)
    if by_prompt:
        effects = torch.empty(len(paired), cells, dtype=torch.float64)
        for indices, changes in each_pair:
            effects[indices] = changes / (paired.clean - paired.corrupt).mean()
        columns = _for_each_pair(paired, columns, positions)
        columns |= {
            "effect": effects.flatten() + 0.0,
            "effect_sem": np.full(effects.numel(), np.nan),
        }
    else:
        for name in ("effect", "effect_sem"):
            columns[name] = torch.cat([share.columns()[name] for share in shares])
    return make_table(columns, paired.attrs(site=site, direction=direction, method=method))


def _exact(
    batch: PairBatch, base: Side, donor: Side, chosen: list[PatchSite], spans: Spans, bar: Bar
) -> Iterator[MetricChanges]:
    spans = spans & batch.live
    on_device, onwards = spans.to(base.tokens.device), batch.onwards(spans)
    for place in chosen:
        ours, theirs = (_by_unit(side.at[place.site], place) for side in (base, donor))
        units = torch.tensor(place.units or [0])
        # Where the two runs agree, the effect is zero with no run.
        differs = (ours != theirs).any(3)[:, :, units].float().to(on_device.device)
        worth = torch.einsum("sbp,bpu->su", on_device.float(), differs).cpu() > 0
        span, unit = worth.nonzero(as_tuple=True)
        changes = torch.zeros(len(place), len(spans), len(batch), dtype=torch.float64)
        found = []
        for some in batch.stacks(onwards.sum((1, 2))[span].tolist()):
            copies = len(span[some])
            where = spans[span[some], :, :, None] & _one_hot(units[unit[some]], ours.shape[2])
            edit = partial(_put, theirs, where.to(theirs.device, non_blocking=True))
            fresh = batch.fresh(onwards[span[some]], place.site)
            shortcut = Shortcut(base.memory, place.site.layer, fresh, copies)
            found.append(
                batch.measure(base.tokens, [(place.site, edit)], copies=copies, shortcut=shortcut)
            )
            bar.advance(copies * len(batch))
        if found:
            changes[unit, span] = torch.cat(found).cpu().double() - base.metric
        bar.advance((worth.numel() - len(span)) * len(batch))
        yield changes


def _by_gradient(
    batch: PairBatch, base: Side, donor: Side, chosen: list[PatchSite], spans: Spans, bar: Bar
) -> Iterator[MetricChanges]:
    leaves: dict[Site, Tensor] = {}
    hooks = [(place.site, partial(watch, leaves, place.site)) for place in chosen]
    shortcut = Shortcut(base.memory, chosen[0].site.layer, batch.fresh(batch.live[None]))
    metric = batch.measure(base.tokens, hooks, shortcut=shortcut, gradients=True)
    inputs = [leaves.pop(place.site) for place in chosen]
    gradients = torch.autograd.grad(metric, inputs, torch.ones_like(metric), materialize_grads=True)
    for place, gradient in zip(chosen, gradients, strict=True):
        terms = _by_unit((donor.at[place.site] - base.at[place.site]) * gradient, place).sum(3)
        terms = terms[:, :, place.units or [0]].where(batch.live[..., None].to(terms.device), 0)
        yield torch.einsum("sbp,bpu->usb", spans.to(terms), terms)
        bar.advance(len(place) * len(spans) * len(batch))


def watch(leaves: dict[Any, Tensor], key: Any, x: Tensor) -> Tensor:
    """A hook that keeps the activation, so that a gradient can be taken there."""
    leaves[key] = x.clone().requires_grad_()
    return leaves[key].clone()


def _by_unit(x: Tensor, place: PatchSite) -> Float[Tensor, "batch pos unit width"]:
    return x[:, :, None] if place.units is None else x.reshape(*x.shape[:3], -1)


def _one_hot(units: Tensor, n: int) -> Bool[Tensor, "copy 1 1 unit"]:
    return (units[:, None] == torch.arange(n))[:, None, None]


def _put(donor: Tensor, where: Bool[Tensor, "copy batch pos unit"], x: Tensor) -> Tensor:
    return donor.where(where[..., None], x.reshape(len(where), *donor.shape)).reshape(x.shape)


def _positions(paired: PairedTask, given: Any) -> dict[int | str, np.ndarray]:
    if given is None or isinstance(given, bool | np.bool_):
        if not given:
            return {}
        named = sorted(paired.ids.positions, key=lambda name: paired.ids.positions[name].mean())
        given = range(int(paired.lengths[0])) if paired.one_length else named
    given = list(given) if isinstance(given, tuple) else listed(given)
    if not given:
        raise InputError("by_position is empty. List some positions, or pass True.")
    return {name: at for name in given for at in [paired.position(name)]}


def _check_work(
    paired: PairedTask, cells: int, by_prompt: bool, method: str, direction: str, every_neuron: bool
) -> None:
    cheaper = 'Use method="gradient", which costs about one, or name fewer with only=.'
    if method == "exact":
        if every_neuron:
            raise InputError(f"{paired.estimate(cells)}. {cheaper}")
        paired.refuse_above_limit(cells, cheaper)
    elif paired.ids.metric == "kl" and direction == "noise":
        raise InputError(
            'The gradient of kl is zero in the clean run. Use direction="denoise", or '
            'method="exact".'
        )
    if (rows := cells * (len(paired) if by_prompt else 1)) > MAX_ROWS:
        raise InputError(
            f"This table would have {rows:,} rows, and the limit is {MAX_ROWS:,}. Name fewer nodes "
            "with only=, or fewer positions."
        )


def _keys(
    paired: PairedTask, site: str, chosen: list[PatchSite], positions: dict[Any, np.ndarray]
) -> dict[str, Any]:
    units = [unit for place in chosen for unit in place.units or [None]]  # type: ignore[list-item]
    keys = pd.DataFrame(
        {
            "site": site,
            "layer": [place.site.layer for place in chosen for _ in place.labels],
            "head": units if site in OF_HEADS else pd.array([None] * len(units), dtype="Int64"),
            "label": [label for place in chosen for label in place.labels],
            **({"neuron": units} if site == "neuron" else {}),
        }
    )
    if positions:
        spans = pd.DataFrame({"position": list(positions), "token": _tokens(paired, positions, 0)})
        keys = keys.merge(spans, how="cross")
    return dict(keys.items())


def _for_each_pair(
    paired: PairedTask, columns: dict[str, Any], positions: dict[Any, np.ndarray]
) -> dict[str, Any]:
    pairs = pd.DataFrame({"prompt_index": range(len(paired))})
    keys = pairs.merge(pd.DataFrame(columns), how="cross")
    if positions:
        tokens = np.array([_tokens(paired, positions, i) for i in range(len(paired))], dtype=object)
        keys["token"] = np.tile(tokens, len(columns["token"]) // len(positions)).ravel()
    return dict(keys.items())


def _tokens(paired: PairedTask, positions: dict[Any, np.ndarray], pair: int) -> list[str]:
    ids = paired.ids.clean[pair]
    return paired.session.vocabulary.strings([int(ids[at[pair]]) for at in positions.values()])
