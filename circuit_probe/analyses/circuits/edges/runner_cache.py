"""Keeping the batches that a search runs again and again, as far as memory allows."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from circuit_probe.analyses.circuits.edges.circuit_runner import CircuitRunner
from circuit_probe.analyses.circuits.edges.edge_checks import check_batch
from circuit_probe.analyses.circuits.edges.edge_graph import Graph
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.progress import Bar

_SHARE_OF_ROOM = 1.25
"""Of `session.room.bytes`. On a CPU, that holds GPT-2's runs of about 2,500 tokens."""


class Runners:
    """Gives a `CircuitRunner` for each batch of some pairs. One that did not fit is made again."""

    def __init__(self, graph: Graph, paired: PairedTask, apart: Collection[int] = ()) -> None:
        """The pairs of `apart` will also be run alone, so they share no batch with others."""
        self.graph, self.paired, self._apart = graph, paired, set(apart)
        self._kept: dict[tuple[int, ...], CircuitRunner] = {}
        self._room = _SHARE_OF_ROOM * paired.session.room.bytes
        self._checked: set[int] = set()

    def of(self, pairs: list[int]) -> Iterator[CircuitRunner]:
        parts = (sorted(self._apart.intersection(pairs)), sorted(set(pairs) - self._apart))
        for indices in (indices for part in parts if part for indices in self.paired.plan(part)):
            kept = self._kept.get(tuple(indices))
            yield self.keep(self.batch(indices)) if kept is None else kept

    def prepare(self, pairs: list[int]) -> None:
        """Run these pairs now, so that their clean and corrupt metrics are known."""
        with Bar("Running the task", len(pairs)) as bar:
            for runner in self.of(pairs):
                bar.advance(len(runner))

    def batch(self, indices: list[int]) -> PairBatch:
        batch = PairBatch(self.paired, indices, [*self.graph.sites(), *self.graph.input_sites()])
        if not self._checked.issuperset(indices):
            check_batch(self.graph, batch)
            self._checked.update(indices)
        return batch

    def keep(self, batch: PairBatch) -> CircuitRunner:
        runner = CircuitRunner(self.graph, batch)
        if runner.n_bytes <= self._room:
            self._room -= runner.n_bytes
            self._kept[tuple(batch.indices)] = runner
        return runner
