"""`cp.find_neurons`: the few neurons that carry a task.

1. On half of the pairs, rank every neuron by the size of its integrated-gradient estimate.
2. On the other half, run the clean prompts with only the top ones kept. Every other neuron takes
   its corrupt value, and attention is left as it is.
3. Do the same with the top ones knocked out, and with random neurons in their place.
4. Patch each of the top ones alone, for its exact effect.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.circuits.neurons.neuron_circuit import NeuronCircuit
from circuit_probe.analyses.circuits.neurons.promotion import promoted_tokens
from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.gradients import EMBEDDING, integrated_gradients
from circuit_probe.analyses.patching.pair_batch import PairBatch, pair_batches
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.patch_effects import (
    changes_by,
    estimated_changes,
    exact_changes,
)
from circuit_probe.analyses.patching.patch_sites import PatchSite, patch_sites
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.argument_types import PositionLike
from circuit_probe.engine.options import SeededTaskOptions
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import InputError, check_choice, check_integer
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table

_STEPS = 5
"""Of the integral, as in `cp.patch`."""
_CURVE_SIZES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
_N_RANDOM = 5
"""How many random sets of neurons the control averages."""
_ACTS_SHARE = 0.8
"""A neuron acts at the fewest positions that hold this much of its estimate, in size."""

Kept = Bool[Tensor, "node"]
"""One truth value for each neuron of the model, layer after layer."""


@analysis
def find_neurons(
    model: Model,
    task: TaskLike,
    *,
    top_k: int = 50,
    site: Literal["neuron", "feature"] = "neuron",
    **options: Unpack[SeededTaskOptions],
) -> NeuronCircuit:
    """Find the neurons that carry a behaviour, and test them on held-out pairs.

    Args:
        model: A live model, or a name or path to load.
        task: A `cp.Task`, its file, or the name of a built-in one. Half of it is held out.
        top_k: How many neurons to keep.
        site: `"feature"` ranks the features and errors of `cp.with_features` instead.
        **options: `seed`, `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A `NeuronCircuit`, which prints its finding, with the tables `nodes`, `curve` and `checks`.
        `cp.evaluate_circuit` tests it on other pairs.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2))  # Untrained.
        >>> task = cp.Task([[1, 2, 5], [3, 2, 5]], [[1, 4, 5], [3, 4, 5]], metric="kl")
        >>> found = cp.find_neurons(model, task, top_k=3)
        >>> len(found.nodes), found.attrs["n_nodes"]
        (3, 128)
    """
    session = open_session(model, **options)
    check_choice("site", site, ("neuron", "feature"))
    paired, sites = PairedTask(session, task), patch_sites(session, site)
    n_nodes, seed = sum(map(len, sites)), session.options.seed
    top_k = min(check_integer("top_k", top_k), n_nodes)
    paired.refuse_above_limit(top_k, "Lower top_k.")
    ranked, held_out = paired.split(seed)

    sizes = sorted({top_k, *(size for size in _CURVE_SIZES if size < n_nodes)})
    n_runs = len(sizes) + 3 + _N_RANDOM + top_k
    with Bar(f"Finding {site}s", 3 * _STEPS * len(ranked) + n_runs * len(held_out)) as bar:
        positions, estimates = _estimate(paired, sites, ranked, bar)
        order = estimates.sum(1).abs().argsort(descending=True, stable=True)
        rank = order.argsort()
        top = rank < top_k
        errors = torch.cat([torch.full((len(each),), each.units is None) for each in sites])
        conditions = {
            "circuit": [top],
            "without_circuit": [~top],
            "random": _random_like(top, sites, seed),
            **({"errors": [errors]} if errors.any() else {}),
        }
        groups = [[rank < 0], *([rank < size] for size in sizes), *conditions.values()]
        empty, *metrics = _run_circuits(paired, sites, groups, held_out, bar)
        chosen = _chosen(sites, top)
        effects = _exact_effects(paired, chosen, held_out, bar)

    rows = [_faithfulness(paired, held_out, each, empty) for each in metrics]
    attrs = paired.attrs(site=site, top_k=top_k, seed=seed) | {
        "n_layers": session.n_layers,
        "n_heads": session.n_heads,
        "d_model": int(session.stream.embedded.shape[-1]),
        "n_nodes": n_nodes,
        "n_distinct_held_out": paired.count_distinct(held_out),
        "held_out": paired.ids.pair_index[held_out].tolist(),
        "held_out_clean": float(paired.clean[held_out].mean()),
        "held_out_corrupt": float(paired.corrupt[held_out].mean()),
        "empty": float(empty.mean()),
    }
    nodes = {
        "label": [place for each in chosen for place in each.places],
        "layer": [each.site.layer for each in chosen for _ in range(len(each))],
        site: pd.array([unit for each in chosen for unit in each.unit_column], dtype="Int64"),
        "acts_at": pd.Series([_acts_at(row, positions) for row in estimates[top]], dtype=object),
        "estimate": estimates[top].sum(1),
        **effects.columns(),
        "promotes": pd.Series(
            [tokens for each in chosen for tokens in promoted_tokens(session, each)], dtype=object
        ),
    }
    return NeuronCircuit(
        make_table(make_table(nodes, attrs).iloc[rank[top].argsort().numpy()], attrs),
        make_table({"size": sizes} | dict(pd.DataFrame(rows[: len(sizes)])), attrs),
        make_table({"condition": list(conditions)} | dict(pd.DataFrame(rows[len(sizes) :])), attrs),
    )


def _estimate(
    paired: PairedTask, sites: list[PatchSite], pairs: list[int], bar: Bar
) -> tuple[list[PositionLike], Float[Tensor, "node position"]]:
    """Each neuron's share of the gap by integrated gradients, at each position that can differ."""
    totals: dict[PositionLike, Tensor] = {}
    watched, gap = [each.site for each in sites], 0.0
    for batch in pair_batches(paired, {*watched, EMBEDDING}, "clean", pairs):
        spans = _position_spans(batch)
        gradients = integrated_gradients(batch, watched, _STEPS)
        changes = estimated_changes(batch, sites, gradients, torch.stack(list(spans.values())))
        summed = torch.cat([each.sum(2) for each in changes])
        for name, column in zip(spans, summed.T, strict=True):
            totals[name] = totals.get(name, 0) + column
        gap += float(batch.gaps.sum())
        bar.advance(3 * _STEPS * len(batch))  # A step costs about three runs.
        del batch, gradients
    # The batch's base is the clean run, so its changes are falls.
    return list(totals), torch.stack(list(totals.values()), 1) / -gap


def _position_spans(batch: PairBatch) -> dict[PositionLike, Bool[Tensor, "batch pos"]]:
    """Give each token one position: its name, or else its index, from the end if lengths vary."""
    paired, left = batch.paired, batch.live
    longest = batch.mask.shape[1]
    indices = range(-longest, 0) if np.ptp(paired.lengths) else range(longest)
    positions = paired.positions(list(paired.ids.positions))
    positions |= {i: paired.lengths * (i < 0) + i for i in indices}
    spans = {}
    for name, at in positions.items():
        if (span := batch.at(at) & left).any():
            spans[name], left = span, left & ~span
    return spans


def _acts_at(estimates: Float[Tensor, "position"], names: list[PositionLike]) -> list[PositionLike]:
    sizes, order = estimates.abs().sort(descending=True, stable=True)
    needed = sizes.cumsum(0) - sizes < _ACTS_SHARE * sizes.sum()
    return [names[index] for index in order[needed].tolist()]


def _random_like(top: Kept, sites: list[PatchSite], seed: int) -> list[Kept]:
    """Random sets with as many neurons in each layer as `top` has."""
    generator, layers = torch.Generator().manual_seed(seed), top.split(list(map(len, sites)))
    return [
        torch.cat([kept[torch.randperm(len(kept), generator=generator)] for kept in layers])
        for _ in range(_N_RANDOM)
    ]


def _run_circuits(
    paired: PairedTask, sites: list[PatchSite], groups: list[list[Kept]], pairs: list[int], bar: Bar
) -> list[Float[np.ndarray, "circuit pair"]]:
    """The metric of the clean prompts, with every neuron corrupt but those that a circuit keeps."""
    circuits = [kept.split(list(map(len, sites))) for group in groups for kept in group]
    metrics = np.empty((len(circuits), len(paired)))
    for batch in pair_batches(paired, [each.site for each in sites], "clean", pairs):
        corrupt = batch.corrupt.at
        variants = [
            [
                SiteEdit(each.site, partial(_keep, kept, corrupt[each.site]), where=batch.live)
                for each, kept in zip(sites, circuit, strict=True)
            ]
            for circuit in circuits
        ]
        metrics[:, batch.indices] = changes_by(batch, variants, bar) + batch.clean.metric
        del batch, corrupt, variants
    return np.split(metrics[:, pairs], np.cumsum(list(map(len, groups)))[:-1])


def _keep(kept: Kept, corrupt: Tensor, x: Tensor) -> Tensor:
    return x.where(kept.to(x.device), corrupt)


def _faithfulness(
    paired: PairedTask,
    pairs: list[int],
    metrics: Float[np.ndarray, "circuit pair"],
    empty: Float[np.ndarray, "1 pair"],
) -> dict[str, float]:
    """The mean over some circuits."""
    clean, corrupt, shares = paired.clean[pairs], paired.corrupt[pairs], Shares(paired.groups)
    if abs((clean - empty).mean()) <= 1e-6 * np.abs(clean).mean():
        raise InputError(
            "Making all of them corrupt leaves the metric as it is, so none carries this task. Try "
            'cp.patch with site="head".'
        )
    shares.add(torch.tensor(metrics.mean(0) - empty[0]), torch.tensor(clean - empty[0]), pairs)
    found = {name: float(value) for name, value in shares.columns("faithfulness").items()}
    return found | {"error": float(np.abs(metrics - clean).mean() / abs((clean - corrupt).mean()))}


def _exact_effects(
    paired: PairedTask, chosen: list[PatchSite], pairs: list[int], bar: Bar
) -> Shares:
    shares = Shares(paired.groups)
    for batch in pair_batches(paired, [each.site for each in chosen], "corrupt", pairs):
        changes = [exact_changes(batch, each, batch.mask[None], bar) for each in chosen]
        shares.add(torch.cat(changes), batch.gaps, batch.indices)
        del batch
    return shares


def _chosen(sites: list[PatchSite], top: Kept) -> list[PatchSite]:
    layers = zip(sites, top.split(list(map(len, sites))), strict=True)
    return [
        replace(each, units=each.units and kept.nonzero()[:, 0].tolist())
        for each, kept in layers
        if kept.any()
    ]
