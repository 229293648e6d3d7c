"""What a circuit's nodes do in the whole model, and which nodes outside it matter there."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from circuit_probe.analyses.circuits.account.positions import Positions
from circuit_probe.analyses.circuits.edges.edge_gradients import estimate_effects
from circuit_probe.analyses.circuits.edges.edge_graph import Graph
from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.progress import Bar


class WholeModel:
    """Holds the clean and corrupt runs of a few pairs, and patches the clean ones."""

    def __init__(self, graph: Graph, paired: PairedTask, pairs: list[int]) -> None:
        self._graph, self._paired, self._pairs = graph, paired, pairs
        self._plan = paired.plan(pairs)
        self._last: PairBatch | None = None

    def estimates(self, positions: Positions) -> tuple[np.ndarray, np.ndarray]:
        """By gradient: each node's effect, and the size of that at each position."""
        # The gradient of the KL divergence is zero in the clean run, so it is taken half way.
        along = torch.tensor([[0.5 if self._paired.ids.metric == "kl" else 1.0]])
        n_nodes = len(self._graph.nodes.sources)
        effects, sizes = np.zeros(n_nodes), np.zeros((n_nodes, len(positions.names)))
        for batch in map(self._batch, self._plan):
            row, index = batch.live.numpy().nonzero()
            found = estimate_effects(self._graph, batch, along).nodes.cpu().numpy()[:, row, index]
            effects += found.sum(1)
            sizes += positions.totals(np.abs(found), np.array(batch.indices)[row], index)
        return effects / (self._paired.clean - self._paired.corrupt)[self._pairs].sum(), sizes

    def effects(self, parts: Sequence[Sequence[int]]) -> Shares:
        """The exact fall in the metric when each set of nodes takes its corrupt output."""
        shares = Shares(self._paired.groups)
        with Bar("Patching the whole model", len(self._pairs) * len(parts)) as bar:
            for batch in map(self._batch, self._plan):
                metrics = []
                variants = [[self._corrupt(batch, source) for source in part] for part in parts]
                for some in batch.patched(variants):
                    metrics.append(some)
                    bar.advance(some.numel())
                falls = batch.clean.metric - batch.metric.finite(torch.cat(metrics))
                shares.add(falls, batch.gaps, batch.indices)
        return shares

    def direct_effects(self, sources: Sequence[int]) -> np.ndarray:
        """The exact effect of each node's edge to the logits."""
        graph, shares = self._graph, Shares(self._paired.groups)
        for batch in map(self._batch, self._plan):
            ends, runs = batch.flat(batch.end), (batch.corrupt.at, batch.clean.at)
            final = graph.rows(batch.clean.at[graph.last], ends)
            finals = (final + graph.write_change(source, *runs, ends) for source in sources)
            metrics = torch.stack([graph.measure(batch.metric, each) for each in finals])
            shares.add(batch.clean.metric - batch.metric.finite(metrics), batch.gaps, batch.indices)
        return shares.mean.numpy()

    def _batch(self, indices: list[int]) -> PairBatch:
        if self._last is None or self._last.indices != indices:
            self._last = None  # Two would take twice the memory.
            self._last = PairBatch(self._paired, indices, self._graph.sites())
        return self._last

    def _corrupt(self, batch: PairBatch, source: int) -> SiteEdit:
        nodes = self._graph.nodes
        site, head = (
            nodes.stage_of(source).site if source else self._graph.first,
            nodes.heads[source],
        )
        return SiteEdit(site, batch.corrupt.at[site], None if head is None else [head], batch.live)
