"""`cp.find_neurons`: the few neurons that carry a task.

1. On half of the pairs, rank every neuron by the size of its integrated-gradient estimate.
2. On the other half, run the clean prompts with only the top ones kept. Every other neuron takes
   its corrupt value, and attention is left as it is.
3. Do the same with the top ones knocked out, and with random neurons in their place.
4. Patch each of the top ones alone, for its exact effect.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.circuits.account.positions import Positions
from circuit_probe.analyses.circuits.account.words import Position
from circuit_probe.analyses.circuits.circuit_argument import model_shape
from circuit_probe.analyses.circuits.edges.measuring import summarise
from circuit_probe.analyses.circuits.neurons.neuron_circuit import NeuronCircuit
from circuit_probe.analyses.circuits.node_circuit import NodeCircuit, require_a_fall
from circuit_probe.analyses.induction.direct_logits import DirectPath
from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.gradients import EMBEDDING, integrated_gradients
from circuit_probe.analyses.patching.pair_batch import pair_batches
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.patch_effects import (
    changes_by,
    estimated_changes,
    exact_changes,
)
from circuit_probe.analyses.patching.patch_sites import PatchSite, patch_sites
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.engine.options import SeededTaskOptions
from circuit_probe.engine.places.places import site_of
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording
from circuit_probe.errors import UnsupportedModelError, check_choice, check_integer
from circuit_probe.labels import Place
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table

_STEPS = 5
"""Of the integral, as in `cp.patch`."""
_CURVE_SIZES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
_N_RANDOM = 5
"""How many random sets of neurons the control averages."""
_ACTS_SHARE = 0.8
"""A neuron acts at the fewest positions that hold this much of its estimate, in size."""
_N_PROMOTED = 5
_AT_ONCE = 256
"""Neurons whose promoted tokens are found together. Each takes a row of logits."""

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
        site: What to rank. `"feature"` is the features and errors of `cp.with_features`.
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
    (ranked, held_out), positions = paired.split(seed), Positions(paired)

    sizes = sorted({top_k, *(size for size in _CURVE_SIZES if size < n_nodes)})
    n_runs = len(sizes) + 3 + _N_RANDOM + top_k
    with Bar(f"Finding {site}s", 3 * _STEPS * len(ranked) + n_runs * len(held_out)) as bar:
        estimates = _estimate(paired, sites, positions, ranked, bar)
        rank = estimates.sum(1).abs().argsort(descending=True, stable=True).argsort()
        top = rank < top_k
        errors = torch.cat([torch.full((len(each),), each.units is None) for each in sites])
        conditions = {
            "circuit": [top],
            "without_circuit": [~top],
            "random": _random_like(top, sites, seed),
            **({"errors": [errors]} if errors.any() else {}),
        }
        groups = [[rank < 0], *([rank < size] for size in sizes), *conditions.values()]
        (empty,), *metrics = _run_circuits(paired, sites, groups, held_out, bar)
        require_a_fall(paired.clean[held_out], empty, f"No {site} carries this task.")
        chosen = _chosen(sites, top)
        effects = _exact_effects(paired, chosen, held_out, bar)

    # The random sets are averaged, but their errors must not cancel.
    rows = [
        summarise(paired, held_out, group.mean(0), empty=empty)
        | {"error": np.mean([summarise(paired, held_out, each)["error"] for each in group])}
        for group in metrics
    ]
    attrs = paired.attrs(site=site, top_k=top_k, seed=seed) | {
        **model_shape(session),
        "n_nodes": n_nodes,
        "n_distinct_held_out": paired.count_distinct(held_out),
        "held_out": paired.ids.pair_index[held_out].tolist(),
        "held_out_clean": float(paired.clean[held_out].mean()),
        "held_out_corrupt": float(paired.corrupt[held_out].mean()),
        "empty": float(empty.mean()),
    }
    promoted = [tokens for each in chosen for tokens in _promoted(session, each)]
    nodes = {
        "label": [place for each in chosen for place in each.places],
        "layer": [each.site.layer for each in chosen for _ in range(len(each))],
        site: pd.array([unit for each in chosen for unit in each.unit_column], dtype="Int64"),
        "acts_at": pd.Series([_acts_at(row, positions) for row in estimates[top]], dtype=object),
        "estimate": estimates[top].sum(1),
        **effects.columns(),
        "promotes": pd.Series(promoted, dtype=object),
    }
    return NeuronCircuit(
        make_table(make_table(nodes, attrs).iloc[rank[top].argsort().numpy()], attrs),
        make_table({"size": sizes} | dict(pd.DataFrame(rows[: len(sizes)])), attrs),
        make_table({"condition": list(conditions)} | dict(pd.DataFrame(rows[len(sizes) :])), attrs),
    )


def _estimate(
    paired: PairedTask, sites: list[PatchSite], positions: Positions, pairs: list[int], bar: Bar
) -> Float[Tensor, "node position"]:
    """Each neuron's share of the gap by integrated gradients, at each position."""
    totals = torch.zeros(sum(map(len, sites)), len(positions.names), dtype=torch.float64)
    watched, gap = [each.site for each in sites], 0.0
    for batch in pair_batches(paired, {*watched, EMBEDDING}, "clean", pairs, skip_start=True):
        spans = torch.stack([batch.at(positions.column == i) for i in range(len(positions.names))])
        differing = (spans & batch.live).flatten(1).any(1)
        gradients = integrated_gradients(batch, watched, _STEPS)
        changes = estimated_changes(batch, sites, gradients, spans[differing])
        totals[:, differing] += torch.cat([each.sum(2) for each in changes])
        gap += float(batch.gaps.sum())
        bar.advance(3 * _STEPS * len(batch))  # A step costs about three runs.
        del batch, gradients
    return totals / -gap  # The batch's base is the clean run, so its changes are falls.


def _acts_at(estimates: Float[Tensor, "position"], positions: Positions) -> list[Position]:
    sizes, order = estimates.abs().sort(descending=True, stable=True)
    needed = sizes.cumsum(0) - sizes < _ACTS_SHARE * sizes.sum()
    return [positions.names[index] for index in order[needed].tolist()]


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
    layered = (kept.split(list(map(len, sites))) for group in groups for kept in group)
    circuits = [
        NodeCircuit({each.site: [(kept, None)] for each, kept in zip(sites, layers, strict=True)})
        for layers in layered
    ]
    metrics = np.empty((len(circuits), len(paired)))
    for batch in pair_batches(
        paired, [each.site for each in sites], "clean", pairs, skip_start=True
    ):
        for row, circuit in zip(metrics, circuits, strict=True):
            edits = circuit.edits(batch, batch.corrupt.at, batch.live)
            row[batch.indices] = changes_by(batch, [edits], bar)[0] + batch.clean.metric
        del batch, edits
    return np.split(metrics[:, pairs], np.cumsum(list(map(len, groups)))[:-1])


def _exact_effects(
    paired: PairedTask, chosen: list[PatchSite], pairs: list[int], bar: Bar
) -> Shares:
    shares = Shares(paired.groups)
    for batch in pair_batches(
        paired, [each.site for each in chosen], "corrupt", pairs, skip_start=True
    ):
        changes = exact_changes(batch, chosen, batch.mask[None], bar)
        shares.add(torch.cat([each.sum(2) for each in changes]), batch.gaps, batch.indices)
        del batch
    return shares


def _chosen(sites: list[PatchSite], top: Kept) -> list[PatchSite]:
    layers = zip(sites, top.split(list(map(len, sites))), strict=True)
    return [
        replace(each, units=each.units and kept.nonzero()[:, 0].tolist())
        for each, kept in layers
        if kept.any()
    ]


def _promoted(session: Session, chosen: PatchSite) -> list[list[str]]:
    """For each unit, the tokens whose logits its write raises most, by the direct path.

    There are none for a dictionary's error, or if the unembedding cannot be read.
    """
    with suppress(UnsupportedModelError):
        if chosen.units is not None:
            path, parts = session.once(DirectPath), torch.tensor(chosen.units).split(_AT_ONCE)
            ids = (path.promoted(_writes(session, chosen, units), _N_PROMOTED) for units in parts)
            return [session.vocabulary.strings(row) for part in ids for row in part]
    return [[] for _ in range(len(chosen))]


def _writes(session: Session, chosen: PatchSite, units: Tensor) -> Float[Tensor, "unit d_model"]:
    """What the model writes with one unit at 1 and the rest at 0, minus that with all at 0."""

    def one_each(x: Tensor) -> Tensor:
        on = torch.cat([torch.tensor([-1]), units])[:, None] == torch.arange(x.shape[2])
        return on[:, None].to(x)

    site, kept = site_of(session, chosen.whole.of or Place("mlp", chosen.whole.layer)), Recording()
    tokens = session.trial.tokens[:1, :1].repeat(1 + len(units), 1)
    hooks = [(chosen.site, one_each), *kept.hooks([site])]
    session.run_bare(tokens, hooks, shortcut=session.only(site.layer))
    return kept[site][1:, 0] - kept[site][0, 0]
