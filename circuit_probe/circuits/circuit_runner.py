"""Running a circuit of edges: a kept edge carries its source's write, and any other the base's.

Each target reads the base run's stream plus what its kept sources write differently. So a node
with no kept input need not be computed, nor one that nothing reads.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.anatomy.parts import Sublayer
from circuit_probe.anatomy.trial_run import differ
from circuit_probe.circuits.edge_graph import Graph, Inputs, StreamRows, Taps
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.patching.nodes import Edges, Stage, by_node
from circuit_probe.patching.pair_batch import CpuMask, PairBatch, Side
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.runtime.shortcuts import Shortcut, TokenIndex
from circuit_probe.runtime.sites import Site

Sources = Bool[np.ndarray, "source"]


@dataclass
class Outcome:
    edges: Edges
    writes: dict[int, StreamRows]
    """By source, its write less the base's: at every token in hand, or only at the ends."""
    final: StreamRows = field(init=False)
    metric: Float[Tensor, "pair"] = field(init=False)
    graphs: dict[Stage, tuple[Inputs, list[int], Tensor]] = field(default_factory=dict)
    """With gradients, each stage's inputs, nodes and writes. No graph spans two stages."""


class CircuitRunner:
    def __init__(self, graph: Graph, batch: PairBatch, base: Side | None = None) -> None:
        """The base is the corrupt run, or one in which every write was replaced."""
        self.graph, self.nodes, self.batch = graph, graph.nodes, batch
        self.base, self._own_base = base or batch.corrupt, base is None
        held: CpuMask = batch.live if base is None else batch.mask
        order = torch.cat([batch.end.flatten().nonzero(), (held & ~batch.end).flatten().nonzero()])
        self.row, self.position = np.divmod(order[:, 0].numpy(), held.shape[1])
        self.tokens: TokenIndex = order[:, 0].to(graph.session.device)
        """The ends come first, since late nodes are often needed only there."""
        starts = (
            graph.rows(side.at[graph.first], self.tokens) for side in (batch.clean, self.base)
        )
        self._embed = next(starts) - next(starts)
        self._streams = {s: graph.stream(self.base.at, s, self.tokens) for s in self.nodes.stages}

    def run(self, edges: Edges, *, like: Outcome | None = None, gradients: bool = False) -> Outcome:
        """`like` is a run with these edges and more, of which the unchanged nodes are reused."""
        graph, n_ends = self.graph, len(self.batch)
        edges, computed, everywhere = self._plan(edges)
        outcome = Outcome(edges, {0: self._embed} if like is None else dict(like.writes))
        if like is not None:
            computed &= self._below((like.edges != edges).any(1), edges)
        taps, sizes = Taps(), {}
        for stage in self.nodes.stages:
            if nodes := np.flatnonzero(computed[stage.sources]).tolist():
                wide = gradients or everywhere[stage.sources][nodes].any()
                sizes[stage.sublayer] = n = len(self.tokens) if wide else n_ends
                given = partial(self._inputs, outcome, stage, nodes, n, gradients)
                graph.feed(taps, stage, self.base.at, self.tokens, given)
                taps.hooks.append((stage.site, partial(self._keep, outcome, stage, nodes, n)))

        def fresh(sublayer: Sublayer, projections: bool) -> TokenIndex:
            return self.tokens[: 0 if sublayer.kind == "attention" else sizes.get(sublayer, 0)]

        # The model's own stream goes unread, so layers with nothing to compute are passed over.
        idle = frozenset(range(graph.session.n_layers)) - {each.layer for each in sizes}
        shortcut = Shortcut(self.base.memory, fresh=fresh, idle=idle)
        options = {"around": taps.around, "shortcut": shortcut, "gradients": gradients}
        graph.session.run(self.base.tokens, taps.hooks, **options)  # type: ignore[arg-type]
        final = graph.rows(self.base.at[graph.last], self.tokens[:n_ends])
        outcome.final = _added(final, edges[-1:], outcome.writes)[0].requires_grad_(gradients)
        with torch.set_grad_enabled(gradients):
            metric, ids = self.batch.metric, self.batch.metric.tokens(n_ends)
            if ids is None:
                outcome.metric = metric(graph.readout.logits(outcome.final))
            else:
                outcome.metric = metric.of_tokens(graph.readout.logits_of(outcome.final, ids))
        return outcome

    def gradients(
        self, outcome: Outcome
    ) -> tuple[Float[Tensor, "target source pair"], Float[Tensor, "source token"]]:
        """Of the metric, by each edge's mask (kept or not) and by each write at each token."""
        sources, device = sorted(outcome.writes), self.tokens.device
        writes = torch.stack([outcome.writes[source] for source in sources])
        pulls = torch.zeros_like(writes)  # The metric's gradient at each write.
        scores = writes.new_zeros(*outcome.edges.shape, len(self.batch))
        rows = torch.from_numpy(self.row).to(device)

        def pass_back(targets: list[int], gradient: Tensor, n_readable: int) -> None:
            n, held = gradient.shape[1], int(np.searchsorted(sources, n_readable))
            terms = gradient.transpose(0, 1) @ writes[:held, :n].permute(1, 2, 0)
            totals = terms.new_zeros(len(self.batch), *terms.shape[1:]).index_add_(
                0, rows[:n], terms
            )
            scores[torch.tensor(targets)[:, None], sources[:held]] = totals.permute(1, 2, 0)
            kept = outcome.edges[targets][:, sources[:held]]
            if n == len(self.tokens) and _is_dense(kept):
                pulls[:held].flatten(1).addmm_(
                    torch.from_numpy(kept).to(gradient).T, gradient.flatten(1)
                )
            else:
                for target, source in np.argwhere(kept).tolist():
                    pulls[source, :n] += gradient[target]

        (gradient,) = torch.autograd.grad(
            outcome.metric, outcome.final, torch.ones_like(outcome.metric)
        )
        pass_back([len(outcome.edges) - 1], gradient[None], len(self.nodes.sources))
        for stage in reversed(list(outcome.graphs)):
            inputs, nodes, written = outcome.graphs.pop(stage)
            first = sources.index(stage.sources.start + nodes[0])
            pull = pulls[first : first + len(nodes)]
            found = torch.autograd.grad(
                written, [x for _, x in inputs], pull, materialize_grads=True
            )
            width = stage.sources.stop - stage.sources.start
            for kind, gradient in enumerate(found):
                targets = [stage.targets.start + kind * width + node for node in nodes]
                pass_back(targets, gradient, stage.n_readable)
        by_token = writes.new_zeros(len(self.nodes.sources), len(self.tokens))
        by_token[sources] = torch.linalg.vecdot(pulls, writes)
        return scores, by_token

    def _inputs(
        self, outcome: Outcome, stage: Stage, nodes: list[int], n: int, gradients: bool
    ) -> Inputs:
        found = []
        for kind, edges in enumerate(
            np.split(outcome.edges[stage.targets], 3 if stage.attends else 1)
        ):
            fed = [node for node in nodes if gradients or not stage.attends or edges[node].any()]
            # Keys, values and a mixer's input are read at every position, whichever is asked for.
            size = len(self.tokens) if kind or stage.sublayer.kind == "mixer" else n
            x = _added(self._streams[stage][:size], edges[fed], outcome.writes)
            found.append((fed, x.requires_grad_(gradients)))
        if gradients:
            outcome.graphs[stage] = (found, nodes, found[0][1])
        return found

    def _keep(self, outcome: Outcome, stage: Stage, nodes: list[int], n: int, y: Tensor) -> Tensor:
        new, old = (self.graph.rows(x, self.tokens[:n]) for x in (y, self.base.at[stage.site]))
        written = self.graph.difference(stage, new, old, nodes)
        if stage in outcome.graphs:
            outcome.graphs[stage] = (outcome.graphs[stage][0], nodes, written)
        for node, write in zip(nodes, written.detach(), strict=True):
            outcome.writes[stage.sources.start + node] = write
        return y.detach()

    def _plan(self, edges: Edges) -> tuple[Edges, Sources, Sources]:
        """The edges that carry anything, the nodes to compute, and those read before the end."""
        stages, coupled, owner = self.nodes.stages, self.graph.coupled, self.nodes.owner
        live = self._below(np.zeros(len(edges), bool), edges, 0) | (not self._own_base)
        edges = edges & live
        needed, everywhere = edges[-1].copy(), np.zeros_like(live)
        for stage in reversed(stages):
            for flags in (needed, everywhere):
                flags[stage.sources] |= stage in coupled and flags[stage.sources].any()
            edges[stage.targets] &= needed[owner[stage.targets], None]
            own = edges[stage.targets]
            needed |= own.any(0)
            # One size serves a whole stage.
            wide = everywhere[stage.sources].any() or stage.sublayer.kind == "mixer"
            everywhere |= own[0 if wide else len(own) // 3 or 1 :].any(0)
        return edges, needed & live, everywhere

    def _below(self, targets: Bool[np.ndarray, "target"], edges: Edges, *sources: int) -> Sources:
        """The nodes that these targets and sources reach."""
        reached = np.zeros(edges.shape[1], bool)
        reached[list(sources)] = True
        for stage in self.nodes.stages:
            nodes = by_node(stage, targets[stage.targets] | (edges[stage.targets] & reached).any(1))
            reached[stage.sources] = nodes | (stage in self.graph.coupled and nodes.any())
        return reached


def check_graph(graph: Graph, paired: PairedTask) -> None:
    """On one pair, a circuit of every edge must give the clean run."""
    ids = paired.ids
    pair = next(i for i in range(len(paired)) if (ids.clean[i] != ids.corrupt[i]).any())
    batch = PairBatch(paired, [pair], [*graph.sites(), *graph.input_sites()])
    runner = CircuitRunner(graph, batch)
    outcome = runner.run(graph.nodes.edges)
    clean, corrupt = (
        graph.rows(s.at[graph.last], runner.tokens[:1]) for s in (batch.clean, batch.corrupt)
    )
    rounding = max(1e-4, 10 * torch.finfo(graph.session.dtype).eps)
    allowed = 0.05 * (clean - corrupt).norm() + rounding * clean.norm()
    off = abs(float(outcome.metric) - float(batch.clean.metric))
    slack = 0.05 * abs(float(batch.gaps)) + 100 * rounding * (1 + abs(float(batch.clean.metric)))
    broken = paired.hooked and not _adds_up(graph, batch, rounding)
    if broken or (outcome.final - clean).norm() > allowed or off > slack:
        raise UnsupportedModelError(
            f"With every edge kept, {graph.session.name} does not give its clean output, so the "
            "effects of edges would be wrong. Does a hook change the stream, a norm or the logits?"
        )


def _adds_up(graph: Graph, batch: PairBatch, rounding: float) -> bool:
    """Whether each step of both runs is the graph's arithmetic.

    Rounding grows along a whole run, and would hide a hook on a minor node.
    """
    whole = batch.side(batch.corrupt.tokens, list(batch.clean.at))  # With no shortcut.
    tokens, runs = batch.flat(batch.mask), (batch.clean.at, whole.at)

    def both(site: Site) -> Float[Tensor, "side token ..."]:
        return torch.stack([graph.rows(run[site], tokens) for run in runs])

    def explains(change: Tensor, real: Float[Tensor, "side token width"]) -> bool:
        gap = (real[0] - real[1] - change).norm(dim=1)
        return bool((gap <= rounding * real.norm(dim=2).sum(0)).all())

    stream = both(graph.first)
    for layer in range(graph.session.n_layers):
        change = stream[0] - stream[1]
        for stage in (each for each in graph.nodes.stages if each.sublayer.layer == layer):
            change = change + graph.difference(stage, *both(stage.site)).sum(0)
            norm = graph.wiring.norm(stage.sublayer)
            read = torch.stack([norm(graph.stream(run, stage, tokens)) for run in runs])
            for site in graph.inputs(stage):
                real = both(site)
                if stage.attends:
                    weight = graph.heads(stage).projections[site.part].weight.to(read)
                    if not explains((read[0] - read[1]) @ weight, real):
                        return False
                elif differ(read, real, 10 * rounding):
                    return False
        stream = both(Site("residual", layer + 1))
        if not explains(change, stream):
            return False
    ends = batch.flat(batch.end)
    real = graph.session.run(batch.clean.tokens, logits_at=ends)
    ours = graph.readout.logits(graph.rows(batch.clean.at[graph.last], ends))
    return not differ(ours, real.to(ours), rounding)


def _added(
    stream: StreamRows, edges: Edges, writes: dict[int, StreamRows]
) -> Float[Tensor, "target token d_model"]:
    n, used = len(stream), np.flatnonzero(edges.any(0)).tolist()
    if _is_dense(edges[:, used]):
        stacked = torch.stack([writes[source][:n] for source in used]).flatten(1)
        weights = torch.from_numpy(edges[:, used]).to(stream)
        return torch.addmm(stream.flatten(), weights, stacked).view(len(edges), *stream.shape)
    inputs = stream.repeat(len(edges), 1, 1)
    for target, source in np.argwhere(edges).tolist():
        inputs[target] += writes[source][:n]
    return inputs


def _is_dense(edges: Edges) -> bool:
    """Whether one matrix product costs less than adding the edges one by one."""
    return np.count_nonzero(edges) > 2 * edges.shape[1] + edges.size / 12
