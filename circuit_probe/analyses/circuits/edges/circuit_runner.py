"""Running the model under a mask of edges, and the gradient of that mask.

A mask has a weight for each edge: 1 carries the source's write in this run, 0 carries its write in
the base run (usually the corrupt one), and a fraction mixes the two. A circuit is a mask of zeros
and ones, and the search learns one with fractions.

1. Each target reads the base run's stream, plus weight × (write − base write) for each source.
2. So a node with no input edge need not be computed, nor one that nothing reads; and a node that
   reaches the logits only at the *reads*, the tokens whose logits the metric scores, is computed
   only there.
3. The model's own modules do each node's work. The model's own stream goes unread.
4. The backward pass goes one sublayer at a time. An edge's gradient is its source's change, times
   the gradient at its target.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.analyses.circuits.edges.edge_graph import (
    Fed,
    Graph,
    NodeInputs,
    Objective,
    StreamRows,
    Taps,
)
from circuit_probe.analyses.patching.nodes import Edges, Stage, by_node
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.engine.runs.edits import SiteEdit, as_hooks
from circuit_probe.engine.runs.shortcuts import Memory, Shortcut, TokenIndex
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.inputs.tasks.task_ids import TaskTokens
from circuit_probe.models.anatomy.parts import Sublayer
from circuit_probe.models.hooks.changes import past_paused_modes
from circuit_probe.models.hooks.module_io import first_tensor, replaced

EdgeMask = Float[np.ndarray, "target source"] | Edges
EdgePositions = Mapping[tuple[int, int], TaskTokens]
"""By target and source, the only tokens at which an edge is kept."""
_Sources = Bool[np.ndarray, "source"]

_DENSE = 12
"""With more edges than this for each target, a matrix product is faster than adding each."""


@dataclass
class MaskedRun:
    """The result of `CircuitRunner.run`."""

    mask: Float[np.ndarray, "target source"]
    """Without the edges that can carry nothing to the logits."""
    only_at: EdgePositions
    writes: dict[int, StreamRows]
    """By source, its write minus the base run's: at all of the runner's tokens, or the reads."""
    buffer: Float[Tensor, "slot token d_model"] | None = None
    """The same writes as one tensor, for a mask with so many edges that a product is faster."""
    slots: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The source in each slot of the buffer, in order."""
    final: StreamRows = field(init=False)
    """The stream that the logits read, at the reads."""
    inputs: dict[Stage, tuple[Fed, NodeInputs]] = field(default_factory=dict)
    outputs: dict[Stage, tuple[list[int], Tensor]] = field(default_factory=dict)
    """With gradients, each stage's nodes and their writes, which autograd joins to its inputs."""


class CircuitRunner:
    """Runs one batch of pairs under any mask. It keeps only what that needs of the batch."""

    def __init__(
        self, graph: Graph, batch: PairBatch, donor: Mapping[Site, Tensor] | None = None
    ) -> None:
        """`donor` has the base's output for every node, if that is not the corrupt run's."""
        self.graph, self.nodes, self.session = graph, graph.nodes, batch.session
        self.indices, self.metric, self.gaps = batch.indices, batch.metric, batch.gaps
        base, differing = batch.corrupt, batch.live if donor is None else batch.mask
        # Only in a real run does a node that reads its base input give its base output.
        self._base_is_a_real_run = donor is None and not batch.aligned
        if not self._base_is_a_real_run:
            edits = [SiteEdit(site, (donor or base.at)[site]) for site in graph.output_sites()]
            base = batch.side(base.tokens, [*graph.sites(), *graph.input_sites()], as_hooks(edits))
        # The reads come first, since late nodes are often needed only there.
        parts = (batch.read_at, differing & ~batch.read_at)
        order = np.concatenate([np.flatnonzero(part) for part in parts])
        self._n_reads = int(batch.read_at.sum())
        row, column = np.divmod(order, differing.shape[1])
        self.pair, self.position = batch.pairs[row], column + batch.offset
        """For each of its tokens, the pair's number in the task, and the index in its prompt."""
        self.tokens: TokenIndex = torch.from_numpy(order).to(self.session.device)
        rows, reads = partial(graph.rows, tokens=self.tokens), self.tokens[: self._n_reads]
        self.clean_final = graph.rows(batch.clean.at[graph.last], reads)
        self.base_final = graph.rows(base.at[graph.last], reads)
        self._embed = rows(batch.clean.at[graph.first]) - rows(base.at[graph.first])
        self._streams = {s: graph.stream(base.at, s, self.tokens) for s in self.nodes.stages}
        self._outputs = {s: rows(base.at[s.site]) for s in self.nodes.stages}
        self._inputs = Recording({site: base.at[site] for site in graph.input_sites()})
        self._ids, self._memory = base.tokens, _shapes_only(base.memory)
        held = (x for each in (self._streams, self._outputs, self._inputs) for x in each.values())
        self.n_bytes = sum(x.nbytes for x in held) + batch.paired.starts.n_bytes(self.session)

    def __len__(self) -> int:
        return len(self.indices)

    def narrowed(self, tokens: TaskTokens) -> CircuitRunner:
        """A faster runner, in which only these tokens and the reads can leave their base values."""
        wanted = tokens[self.pair, self.position] | (np.arange(len(self.pair)) < self._n_reads)
        other, kept = copy.copy(self), torch.from_numpy(np.flatnonzero(wanted))
        other.pair, other.position = self.pair[wanted], self.position[wanted]
        other.tokens, other._embed = self.tokens[kept], self._embed[kept]
        other._streams = {stage: x[kept] for stage, x in self._streams.items()}
        other._outputs = {stage: x[kept] for stage, x in self._outputs.items()}
        return other

    def run(
        self,
        mask: EdgeMask,
        only_at: EdgePositions | None = None,
        *,
        like: MaskedRun | None = None,
        gradients: bool = False,
    ) -> MaskedRun:
        """`like` is a run with these edges and more, whose unchanged nodes are reused."""
        edges, computed, everywhere = self._plan(mask != 0)
        run = MaskedRun(np.multiply(mask, edges, dtype=np.float32), only_at or {}, {0: self._embed})
        if like is not None:
            run.writes = dict(like.writes)
            computed &= self._downstream(edges, (like.mask != run.mask).any(1))
        elif not only_at and edges.sum() > _DENSE * edges.any(1).sum():
            run.slots = np.union1d(0, np.flatnonzero(computed))
            run.buffer = self._embed.new_zeros(len(run.slots), *self._embed.shape)
            run.buffer[0] = self._embed
        taps, n_tokens = Taps(), {}
        for stage in self.nodes.stages:
            if nodes := np.flatnonzero(computed[stage.sources]).tolist():
                n = len(self.tokens) if everywhere[stage.sources][nodes].any() else self._n_reads
                n_tokens[stage.sublayer] = n
                has_input = edges[stage.targets].any(1).reshape(stage.n_inputs, -1)
                fed = [[i for i in nodes if row[i] or not stage.attends] for row in has_input]
                inputs = partial(self._inputs_of, run, stage, fed, n, gradients)
                stream = self._streams[stage]
                self.graph.feed(taps, stage, self._inputs, stream, self.tokens, fed, inputs, nodes)
                taps.hooks.append((stage.site, partial(self._keep_writes, run, stage, nodes, n)))

        def fresh(sublayer: Sublayer, projections: bool) -> TokenIndex | None:
            if sublayer.kind == "mixer" and sublayer in n_tokens:
                return None
            # `feed` gives an attention its projections, and its writes are made from the heads.
            return self.tokens[: 0 if sublayer.kind == "attention" else n_tokens.get(sublayer, 0)]

        idle = frozenset(range(self.session.n_layers)) - {each.layer for each in n_tokens}
        shortcut = Shortcut(self._memory, fresh=fresh, idle=idle)
        hooks = [(site, past_paused_modes()(hook)) for site, hook in taps.hooks]
        self.session.run(
            self._ids, hooks, around=taps.around, shortcut=shortcut, gradients=gradients
        )
        logits = [len(edges) - 1]
        run.final = self._read_by(run, logits, self.base_final)[0].requires_grad_(gradients)
        return run

    def carrying(self, edges: Edges) -> Edges:
        """Those of these edges that can carry anything to the logits."""
        return self._plan(edges)[0]

    def measure(self, final: StreamRows) -> Float[Tensor, "pair"]:
        """The task's metric, from the stream that the logits read."""
        return self.graph.measure(self.metric, final)

    def compare(self, final: StreamRows) -> tuple[Float[Tensor, "pair"], Float[Tensor, "pair"]]:
        """The metric, and the KL divergence from the clean run's predictions."""
        return self.measure(final), self.graph.divergence(self.metric, self.clean_final, final)

    def mask_gradient(
        self, mask: EdgeMask, objective: Objective | None = None
    ) -> tuple[Edges, Float[np.ndarray, "edge token"]]:
        """The edges that carry anything; and by each one's mask, the gradient of the pairs' total.

        That is the total of `objective`, or else of the task's metric.
        """
        run = self.run(mask, gradients=True)
        with torch.enable_grad():
            values = (objective or self.measure)(run.final)
        (pull,) = torch.autograd.grad(values, run.final, torch.ones_like(values))
        pulls = {source: torch.zeros_like(write) for source, write in run.writes.items()}
        edge_targets = run.mask.nonzero()[0]
        found = pull.new_zeros(len(edge_targets), len(self.tokens))

        def pass_back(targets: list[int], gradients: Float[Tensor, "target token d_model"]) -> None:
            for target, gradient in zip(targets, gradients, strict=True):
                first, n = int(np.searchsorted(edge_targets, target)), len(gradient)
                for edge, source in enumerate(np.flatnonzero(run.mask[target]).tolist(), first):
                    torch.linalg.vecdot(gradient, run.writes[source][:n], out=found[edge, :n])
                    pulls[source][:n].add_(gradient, alpha=float(run.mask[target, source]))

        pass_back([len(run.mask) - 1], pull[None])
        for stage in reversed(list(run.outputs)):
            (nodes, written), (fed, inputs) = run.outputs.pop(stage), run.inputs.pop(stage)
            if kinds := [kind for kind in range(stage.n_inputs) if fed[kind]]:
                pulled = torch.stack([pulls[stage.sources.start + node] for node in nodes])
                leaves = [inputs[kind] for kind in kinds]
                gradients = torch.autograd.grad(written, leaves, pulled, materialize_grads=True)
                for kind, gradient in zip(kinds, gradients, strict=True):
                    pass_back([stage.target(kind, node) for node in fed[kind]], gradient)
        self.metric.finite(values)
        return run.mask != 0, found.cpu().numpy()

    def _inputs_of(
        self, run: MaskedRun, stage: Stage, fed: Fed, n: int, gradients: bool
    ) -> NodeInputs:
        found = []
        for kind, nodes in enumerate(fed):
            # Keys, values and a mixer's input are read at every position, whichever is asked for.
            size = len(self.tokens) if kind or stage.sublayer.kind == "mixer" else n
            targets = [stage.target(kind, node) for node in nodes]
            x = self._read_by(run, targets, self._streams[stage][:size])
            found.append(x.requires_grad_(gradients))
        if gradients:
            run.inputs[stage] = fed, found
        return found

    def _read_by(
        self, run: MaskedRun, targets: list[int], stream: StreamRows
    ) -> Float[Tensor, "target token d_model"]:
        """The stream that each target reads, given the base run's at the first so many tokens."""
        n = len(stream)
        if run.buffer is not None and targets:
            weights = run.mask[targets][:, run.slots]
            used = np.flatnonzero(weights.any(0)).max(initial=0) + 1
            mix, writes = torch.from_numpy(weights[:, :used]).to(stream), run.buffer[:used, :n]
            return torch.addmm(stream.flatten(), mix, writes.flatten(1)).view(-1, *stream.shape)
        inputs = stream.repeat(len(targets), 1, 1)
        for target, x in zip(targets, inputs, strict=True):
            for source in np.flatnonzero(run.mask[target]).tolist():
                write = run.writes[source][:n]
                if (kept := run.only_at.get((target, source))) is not None:
                    here = kept[self.pair[:n], self.position[:n], None]
                    write = write * torch.from_numpy(here).to(write.device)
                x.add_(write, alpha=float(run.mask[target, source]))
        return inputs

    def _keep_writes(
        self, run: MaskedRun, stage: Stage, nodes: list[int], n: int, y: Tensor
    ) -> Tensor:
        new = self.graph.rows(y, self.tokens[:n])
        written = self.graph.difference(stage, new, self._outputs[stage][:n], nodes)
        if stage in run.inputs:
            run.outputs[stage] = (nodes, written)
        written = written.detach()
        if run.buffer is not None:
            first = int(np.searchsorted(run.slots, stage.sources.start))
            written = run.buffer[first : first + len(nodes), :n].copy_(written)
        run.writes.update(zip((stage.sources.start + i for i in nodes), written, strict=True))
        return y.detach()

    def _plan(self, edges: Edges) -> tuple[Edges, _Sources, _Sources]:
        """The edges that carry anything, the nodes to compute, and those read elsewhere."""
        coupled, owner = self.graph.coupled, self.nodes.owner
        changed = self._downstream(edges, None) | (not self._base_is_a_real_run)
        edges = edges & changed
        needed, everywhere = edges[-1].copy(), np.zeros_like(changed)
        for stage in reversed(self.nodes.stages):
            if stage in coupled:
                for flags in (needed, everywhere):
                    flags[stage.sources] |= flags[stage.sources].any()
            edges[stage.targets] &= needed[owner[stage.targets], None]
            incoming = edges[stage.targets]
            needed |= incoming.any(0)
            # A whole stage is computed at the same tokens. At the reads alone, only its keys and
            # values read other positions.
            wide = everywhere[stage.sources].any() or stage.sublayer.kind == "mixer"
            everywhere |= incoming[0 if wide else stage.n_nodes :].any(0)
        return edges, needed & changed, everywhere

    def _downstream(self, edges: Edges, targets: Bool[np.ndarray, "target"] | None) -> _Sources:
        """The nodes that a change at these targets reaches, or else one in the embedding."""
        reached = np.zeros(edges.shape[1], bool)
        reached[0] = targets is None
        for stage in self.nodes.stages:
            hit = (edges[stage.targets] & reached).any(1)
            nodes = by_node(stage, hit if targets is None else hit | targets[stage.targets])
            reached[stage.sources] = nodes | (stage in self.graph.coupled and nodes.any())
        return reached


def _shapes_only(memory: Memory) -> Memory:
    """A memory whose results are zeros that take no room, for runs that never read them."""
    results = dict(memory.results)
    for unit in (unit for sublayer in memory.sublayers for unit in sublayer.units):
        if (y := first_tensor(results.get(unit))) is not None:
            results[unit] = replaced(results[unit], y, y.new_zeros(()).expand_as(y))
    return replace(memory, streams={}, results=results)
