"""Exact measurements of circuits of edges on some pairs: as a whole, and without each part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from circuit_probe.analyses.circuits.edges.circuit_runner import CircuitRunner, EdgePositions
from circuit_probe.analyses.circuits.edges.edge_checks import check_batch
from circuit_probe.analyses.circuits.edges.edge_graph import Graph
from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.nodes import Edges, Flags
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.paired_task import PairedTask, PairValues
from circuit_probe.progress import Bar

_SHARE_OF_ROOM = 2.75
"""Of `session.room.bytes`: 1.5 GB on a CPU. So hold only one `Runners` at a time."""


class Runners:
    """Gives a `CircuitRunner` for each batch of some pairs. One that did not fit is made again."""

    def __init__(self, graph: Graph, paired: PairedTask) -> None:
        self.graph, self.paired = graph, paired
        self._part = np.zeros(len(paired), int)
        """Only pairs of one part share a batch."""
        self._kept: dict[tuple[int, ...], CircuitRunner] = {}
        self._checked: set[int] = set()
        self._room = _SHARE_OF_ROOM * paired.session.room.bytes

    def set_apart(self, pairs: list[int]) -> None:
        """These will also be run without the others, so they need batches of their own."""
        self._part[pairs] += self._part.max() + 1

    def plan(self, pairs: list[int]) -> list[list[int]]:
        """Those that were set apart come first, so that they are the ones kept."""
        ordered = np.sort(np.array(pairs, int))
        labels = self._part[ordered]
        parts = (ordered[labels == label] for label in np.unique(labels)[::-1])
        return [x for part in parts for x in self.paired.plan(part.tolist(), skip_start=True)]

    def of(self, pairs: list[int]) -> Iterator[CircuitRunner]:
        for indices in self.plan(pairs):
            kept = self._kept.get(tuple(indices))
            yield self.keep(self.batch(indices)) if kept is None else kept

    def make_room(self, n_pairs: int) -> None:
        """Free the runners that are kept, unless so many more pairs would fit beside them."""
        used = sum(runner.n_bytes for runner in self._kept.values())
        if used * n_pairs > self._room * sum(map(len, self._kept)):
            self._kept, self._room = {}, self._room + used

    def finish_with(self, pairs: list[int]) -> None:
        """Only these will be run from now on. So free the others, and keep no more."""
        wanted = set(pairs)
        self._kept = {key: x for key, x in self._kept.items() if wanted.issuperset(key)}
        self._room = 0

    def batch(self, indices: list[int]) -> PairBatch:
        sites = [*self.graph.sites(), *self.graph.input_sites()]
        batch = PairBatch(self.paired, indices, sites, skip_start=True)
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


class Measured(NamedTuple):
    """One circuit's results. The arrays are in the order of the pairs that were asked for."""

    metric: PairValues
    kl: PairValues
    summary: dict[str, float]


def measure_circuits(
    runners: Runners,
    pairs: list[int],
    circuits: Sequence[Edges],
    only_at: EdgePositions | None = None,
) -> list[Measured]:
    paired = runners.paired
    found = np.empty((len(circuits), 2, len(paired)))
    with Bar("Running circuits", len(pairs) * len(circuits)) as bar:
        for runner in runners.of(pairs):
            for values, edges in zip(found, circuits, strict=True):
                both = torch.stack(runner.compare(runner.run(edges, only_at).final))
                values[:, runner.indices] = runner.metric.finite(both).numpy()
                bar.advance(len(runner))
    return [
        Measured(metric, kl, summarise(paired, pairs, metric, kl))
        for metric, kl in found[:, :, pairs]
    ]


def metric_of(runners: Runners, pairs: list[int], edges: Edges, bar: Bar) -> PairValues:
    """Only the metric, which often needs just two logits."""
    found = np.empty(len(runners.paired))
    for runner in runners.of(pairs):
        metric = runner.measure(runner.run(edges).final)
        found[runner.indices] = runner.metric.finite(metric).numpy()
        bar.advance(len(runner))
    return found[pairs]


def falls_without(
    runners: Runners, pairs: list[int], edges: Edges, parts: Sequence[Flags]
) -> Shares:
    """How far the circuit's metric falls without each part, which has a flag for each edge."""
    shares = Shares(runners.paired.groups)
    with Bar("Taking out each part", len(pairs) * len(parts)) as bar:
        for runner in runners.of(pairs):
            whole = runner.run(edges)
            metric = runner.measure(whole.final)
            falls = metric.new_zeros(len(parts), len(runner))
            # Parts in a chain leave the same circuit, which is run once.
            known: dict[bytes, Tensor] = {}
            # Early parts cost the most. In order, they would make the time left look far too long.
            for index in np.random.default_rng(0).permutation(len(parts)).tolist():
                rest = edges.copy()
                rest[edges] = ~parts[index]
                if (key := runner.carrying(rest)[edges].tobytes()) not in known:
                    known[key] = metric - runner.measure(runner.run(rest, like=whole).final)
                falls[index] = known[key]
                bar.advance(len(runner))
            shares.add(runner.metric.finite(falls), runner.gaps, runner.indices)
    return shares


def summarise(
    paired: PairedTask,
    pairs: Sequence[int],
    circuit: PairValues,
    kl: PairValues | None = None,
    empty: PairValues | None = None,
) -> dict[str, float]:
    """`faithfulness`, `faithfulness_sem`, `error` and any `kl`, from values for each of `pairs`.

    Faithfulness is `(circuit − empty) / (clean − empty)`. With no `empty`, that is the corrupt run.
    """
    clean, corrupt = paired.clean[list(pairs)], paired.corrupt[list(pairs)]
    empty = corrupt if empty is None else empty
    shares = Shares(paired.groups)
    shares.add(torch.from_numpy(circuit - empty), torch.from_numpy(clean - empty), pairs)
    found = {name: float(value) for name, value in shares.columns("faithfulness").items()}
    with np.errstate(all="ignore"):  # A few pairs may have no gap.
        error = np.abs(circuit - clean).mean() / abs((clean - corrupt).mean())
    found["error"] = float(error)
    return found if kl is None else found | {"kl": max(0.0, float(kl.mean()))}
