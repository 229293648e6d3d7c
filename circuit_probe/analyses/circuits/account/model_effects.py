"""What a circuit's nodes do in the whole model, and which nodes outside it matter there."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from circuit_probe.analyses.circuits.account.positions import Positions
from circuit_probe.analyses.circuits.edges.edge_graph import Graph
from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.gradients import base_gradients, integrated_gradients
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.patch_effects import changes_by
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.sites import Site
from circuit_probe.progress import Bar, track
from circuit_probe.tables import make_table

BySource = Float[np.ndarray, "source position"]


class WholeModel:
    """Holds the clean and corrupt runs of a few pairs, and patches the clean ones."""

    def __init__(self, graph: Graph, paired: PairedTask, pairs: list[int]) -> None:
        self._graph, self._paired, self._pairs = graph, paired, pairs
        self._plan = paired.plan(pairs, skip_start=True)
        self._values = {s: Site("value", s.sublayer.layer) for s in graph.nodes.stages if s.attends}
        self._last: PairBatch | None = None

    def estimates(self, positions: Positions) -> tuple[BySource, BySource, BySource]:
        """By gradient: each node's effect at each position, its size, and its values' effect."""
        stages, paired = self._graph.nodes.stages, self._paired
        n_nodes = len(self._graph.nodes.sources)
        effects, sizes, of_values = np.zeros((3, n_nodes, len(positions.names)))
        sites = [*(stage.site for stage in stages), *self._values.values()]
        for indices in track(paired.plan(self._pairs) if sites else [], "Estimating every node"):
            batch = self._batch(indices, skip_start=False)  # Values are recorded from the start.
            # The gradient of the KL divergence is zero in the clean run, so it is taken on the way.
            is_kl = paired.ids.metric == "kl"
            found = integrated_gradients(batch, sites, 2) if is_kl else base_gradients(batch, sites)
            row, index = batch.live.numpy().nonzero()
            tokens = batch.pairs[row], index
            for stage, site, gradient in zip([*stages, *self._values], sites, found, strict=True):
                products = gradient * (batch.clean.at[site] - batch.corrupt.at[site])
                terms = products.reshape(*batch.live.shape, stage.n_nodes, -1).sum(3)
                terms = terms.cpu().double().numpy()[row, index].T
                if site.kind == "value":
                    of_values[stage.sources] += positions.totals(terms, *tokens)
                else:
                    effects[stage.sources] += positions.totals(terms, *tokens)
                    sizes[stage.sources] += positions.totals(np.abs(terms), *tokens)
        gap = (paired.clean - paired.corrupt)[self._pairs].sum()
        return effects / gap, sizes, of_values / gap

    def effects(self, parts: Sequence[Sequence[int]]) -> pd.DataFrame:
        """The exact fall in the metric when each set of nodes takes its corrupt output."""
        shares = Shares(self._paired.groups)
        with Bar("Patching the whole model", len(self._pairs) * len(parts)) as bar:
            for batch in map(self._batch, self._plan):
                variants = [[self._corrupt(batch, source) for source in part] for part in parts]
                shares.add(-changes_by(batch, variants, bar), batch.gaps, batch.indices)
        return make_table(shares.columns("model_effect"), {})

    def direct_effects(self, sources: Sequence[int]) -> Float[np.ndarray, "source"]:
        """The exact effect of each node's edge to the logits."""
        graph, shares = self._graph, Shares(self._paired.groups)
        for batch in map(self._batch, track(self._plan, "Measuring direct effects")):
            reads, runs = batch.flat(batch.read_at), (batch.corrupt.at, batch.clean.at)
            final = graph.rows(batch.clean.at[graph.last], reads)
            finals = (final + graph.write_change(source, *runs, reads) for source in sources)
            metrics = torch.stack([batch.metric.of_stream(graph.readout, each) for each in finals])
            shares.add(batch.clean.metric - batch.metric.finite(metrics), batch.gaps, batch.indices)
        return shares.mean.numpy()

    def _batch(self, indices: list[int], skip_start: bool = True) -> PairBatch:
        offset = self._paired.starts.length(indices) if skip_start else 0
        if self._last is None or (self._last.indices, self._last.offset) != (indices, offset):
            self._last = None  # Two would take twice the memory.
            values = () if skip_start else self._values.values()
            sites = [*self._graph.output_sites(), self._graph.last, *values]
            self._last = PairBatch(self._paired, indices, sites, skip_start=skip_start)
        return self._last

    def _corrupt(self, batch: PairBatch, source: int) -> SiteEdit:
        nodes = self._graph.nodes
        site = nodes.stage_of(source).site if source else self._graph.first
        head = nodes.heads[source]
        return SiteEdit(site, batch.corrupt.at[site], None if head is None else [head], batch.live)
