"""Checking that a model is the sum of its edges, on the user's own prompts.

Edges are computed by our own arithmetic on the model's weights. A hook, or unusual code, can make
the model do something else, and then every effect would be plausible and wrong.
"""

from __future__ import annotations

import copy

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.circuits.edges.circuit_runner import CircuitRunner
from circuit_probe.analyses.circuits.edges.edge_graph import Graph
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.shared_start import Starts
from circuit_probe.engine.runs.shortcuts import TokenIndex
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.models.anatomy.trial_run import differ

MAX_EDGES = 20_000_000
"""A table of more would not fit in memory."""

_ROUNDING = 1e-4
"""The relative error that float32 may leave in one layer's arithmetic."""
_SHARE_OF_GAP = 0.05
"""Over a whole run rounding grows, so all edges together may miss by this share of the gap too."""


def check_size(nodes: Nodes) -> None:
    count = len(nodes.sources) + sum(s.n_inputs * s.n_nodes * s.n_readable for s in nodes.stages)
    if count > MAX_EDGES:
        raise InputError(
            f"{nodes.model} has {count:,} edges, and the limit is {MAX_EDGES:,}. Use cp.patch with "
            'method="gradient", which scores its nodes.'
        )


def checked_graph(paired: PairedTask) -> Graph:
    """The model's graph, once a circuit of every edge has given the longest pair's clean run.

    It also makes the task's batches small enough for edges. Pass each of them to `check_batch`.
    """
    session, ids = paired.session, paired.ids
    graph = session.once(Graph)
    nodes, width = graph.nodes, session.stream.embedded.shape[-1]
    token_bytes = 4 * len(nodes.sources) * (width + 3 * len(nodes.targets) / paired.lengths.min())
    # A batch holds every source's write at every token, and every edge's score for every pair.
    paired.budget = max(1, min(paired.budget, int(session.room.bytes / token_bytes)))

    differs = [not np.array_equal(*twins) for twins in zip(ids.clean, ids.corrupt, strict=True)]
    batch = _in_full_precision(graph, paired, [int(np.argmax(paired.lengths * differs))])
    if not _every_edge_gives_the_clean_run(graph, batch):
        raise _refusal(graph)
    return graph


def check_batch(graph: Graph, batch: PairBatch) -> None:
    """Check one layer at a time, where rounding cannot hide a change to a minor node."""
    if batch.paired.customised:
        whole = _in_full_precision(graph, batch.paired, batch.indices)
        right = (
            _writes_add_up(graph, whole, _ROUNDING)
            and _reads_are_right(graph, whole)
            and _logits_are_right(graph, whole)
            and _every_edge_gives_the_clean_run(graph, whole)
        )
    else:
        rounding = max(10 * _ROUNDING, 2 * torch.finfo(batch.session.dtype).eps)
        right = _writes_add_up(graph, batch, rounding)
    if not right:
        raise _refusal(graph)


def _every_edge_gives_the_clean_run(graph: Graph, batch: PairBatch) -> bool:
    runner = CircuitRunner(graph, batch)
    final, clean = runner.run(graph.nodes.edges).final, runner.clean_final
    gap = (clean - runner.base_final).norm(dim=1)
    allowed = _SHARE_OF_GAP * gap + _ROUNDING * clean.norm(dim=1)
    miss = (batch.metric.finite(runner.measure(final)) - batch.clean.metric).abs()
    slack = _SHARE_OF_GAP * batch.gaps.abs() + 100 * _ROUNDING * (1 + batch.clean.metric.abs())
    return bool(((final - clean).norm(dim=1) <= allowed).all() and (miss <= slack).all())


def _in_full_precision(graph: Graph, paired: PairedTask, indices: list[int]) -> PairBatch:
    """These pairs in float32 at least, since half precision would hide almost any fault."""
    precise = copy.copy(paired)
    precise.clean, precise.corrupt = np.zeros((2, len(paired)))
    precise.session = session = copy.copy(paired.session)
    session.precision, session.dtype = session.trial.precision, session.trial.dtype
    if session.dtype != paired.session.dtype:
        precise.starts = Starts(session, paired.ids, paired.starts.may_skip)
    inputs = [site for stage in graph.nodes.stages for site in graph.inputs(stage)]
    return PairBatch(precise, indices, [*graph.sites(), *inputs], skip_start=True)


def _writes_add_up(graph: Graph, batch: PairBatch, rounding: float) -> bool:
    """Whether each layer changes the difference between the twins by just what its nodes write."""
    runs, stages = (batch.clean.at, batch.corrupt.at), graph.nodes.stages
    # The corrupt run does the last layers' work only for the tokens that the metric reads.
    last = max((s.sublayer.layer for s in stages if s.sublayer.kind != "mlp"), default=0)
    for layer in range(batch.session.n_layers):
        tokens = batch.flat(batch.live if layer < last else batch.read_at)
        entering = _both(graph, runs, Site("residual", layer), tokens)
        change = entering[0] - entering[1]
        for stage in (each for each in stages if each.sublayer.layer == layer):
            change = change + graph.total_difference(stage, *_both(graph, runs, stage.site, tokens))
        leaving = _both(graph, runs, Site("residual", layer + 1), tokens)
        # A layer may cancel most of a huge stream, and leave that stream's rounding.
        shrinkage = (entering.norm(dim=2).sum(0) / leaving.norm(dim=2).sum(0)).nan_to_num(1)
        if not _explains(change, leaving, rounding * shrinkage.clamp(min=1)):
            return False
    return True


def _reads_are_right(graph: Graph, batch: PairBatch) -> bool:
    """Whether each stage reads the normed stream, and an attention projects just that."""
    runs, tokens = (batch.clean.at, batch.corrupt.at), batch.flat(batch.mask)
    for stage in graph.nodes.stages:
        norm = graph.wiring.norm(stage.sublayer)
        read = torch.stack([norm(graph.stream(run, stage, tokens)) for run in runs])
        for site in graph.inputs(stage):
            real = _both(graph, runs, site, tokens)
            if stage.attends:
                weight = graph.heads(stage).projections[site.part].weight.to(read)
                if not _explains((read[0] - read[1]) @ weight, real, _ROUNDING):
                    return False
            elif differ(read, real, 10 * _ROUNDING):
                return False
    return True


def _logits_are_right(graph: Graph, batch: PairBatch) -> bool:
    reads = batch.flat(batch.read_at)
    real = batch.session.run(batch.clean.tokens, logits_at=reads)
    ours = graph.readout.logits(graph.rows(batch.clean.at[graph.last], reads))
    return not differ(ours, real.to(ours), _ROUNDING)


def _both(
    graph: Graph, runs: tuple[Recording, Recording], site: Site, tokens: TokenIndex
) -> Float[Tensor, "side token ..."]:
    return torch.stack([graph.rows(run[site], tokens) for run in runs])


def _explains(
    change: Tensor, real: Float[Tensor, "side token width"], rounding: Tensor | float
) -> bool:
    unexplained = (real[0] - real[1] - change).norm(dim=1)
    return bool((unexplained <= rounding * real.norm(dim=2).sum(0)).all())


def _refusal(graph: Graph) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"With every edge kept, {graph.session.name} does not give its clean output, so the "
        "effects of edges would be wrong. Does a hook or an edit change the stream, a norm or "
        "the logits?"
    )
