"""Pruning and regrowing a circuit in rounds, on the pairs that the search may see.

Integrated gradients rank the edges. Each round runs the present circuit, blends the gradient of
every edge's mask into the ranking, and keeps a smaller set. Pruning by size alone loses the many
small edges that carry the answer, and keeps the few large ones against it, so the ranking is
tilted between the two kinds until the circuit gives the clean metric.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.circuits.circuit_runner import CircuitRunner
from circuit_probe.circuits.edge_gradients import edge_scores
from circuit_probe.circuits.edge_graph import Graph
from circuit_probe.circuits.evaluation import faithfulness
from circuit_probe.circuits.ranking import Ranking
from circuit_probe.patching.nodes import Edges
from circuit_probe.patching.pair_batch import PairBatch
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.progress import Bar

LARGEST = 4096
"""The most edges in a circuit, unless the caller allows more."""

_STEPS, _FOLDS, _CANDIDATES = 4, 16, 32768
_FIRST_SIZE, _SHRINK, _BLEND = 1024, 0.85, 0.2
_RECALL, _CHEAP = 0.05, 200
_FIRST_TILT, _MOST_TILT, _GAIN = 0.5, 1.5, 0.4
_HOPELESS = 0.25
"""A circuit this far outside the tolerance is not worth another tilt."""
_RETRIES, _FEW, _IDLE = 4, 48, 0.005


@dataclass
class Attempt:
    ranking: Ranking
    size: int
    """What was asked of the ranking, which the connected circuit may fall short of."""
    tilt: float
    edges: Edges
    faithfulness: float
    """Less the ranking's optimism."""
    sem: float


def _rounds(size: int) -> int:
    """About how many rounds prune a circuit away."""
    return int(np.log(max(size, 1)) / -np.log(_SHRINK))


class Runners:
    """The batches of some pairs. A single one is kept, and more are made again each time."""

    def __init__(self, graph: Graph, paired: PairedTask, pairs: list[int]) -> None:
        self._graph, self._paired, self._plan = graph, paired, paired.plan(pairs)
        self._kept: CircuitRunner | None = None

    def __iter__(self) -> Iterator[CircuitRunner]:
        graph = self._graph
        for indices in self._plan:
            if self._kept is None or len(self._plan) > 1:
                self._kept = None
                batch = PairBatch(self._paired, indices, [*graph.sites(), *graph.input_sites()])
                self._kept = CircuitRunner(graph, batch)
            yield self._kept


class Search:
    def __init__(
        self, graph: Graph, paired: PairedTask, pairs: list[int], tolerance: float
    ) -> None:
        self.graph, self.paired, self.pairs, self.tolerance = graph, paired, pairs, tolerance
        self.runners = Runners(graph, paired, pairs)
        self._fold = {pair: index % _FOLDS for index, pair in enumerate(pairs)}
        self.attempts: list[Attempt] = []

    def run(self, max_edges: int | None) -> Attempt | None:
        """The smallest circuit found within the tolerance, if there is one."""
        best = self._smallest(max_edges)
        return best if best is None or best.edges.sum() > _FEW else self._trimmed(best)

    def _trimmed(self, best: Attempt) -> Attempt:
        """A ranking can put an idle edge above a vital one, so try each one's removal."""
        for target, source in np.argwhere(best.edges):
            fewer = best.edges.copy()
            fewer[target, source] = False
            fewer = self.graph.nodes.connected(fewer)
            if best.edges[target, source] and fewer.any():
                tried = self._try(best.ranking, best.size, best.tilt, fewer)[0]
                self.attempts.pop()
                if abs(tried.faithfulness - best.faithfulness) < _IDLE and self._surely_near(tried):
                    best = tried
        return best

    def _smallest(self, max_edges: int | None) -> Attempt | None:
        limit, first = max_edges or LARGEST, self.integrated()
        size, tilt, ranking, misses = min(_FIRST_SIZE, 4 * limit), _FIRST_TILT, first, 0
        with Bar("Searching", _rounds(size)) as bar:
            while size and misses < 2 and (edges := ranking.top(size, tilt)).any():
                attempt, gradient = self._try(ranking, size, tilt, edges, gradients=True)
                off = attempt.faithfulness - 1
                lost = not self._near(attempt, -_HOPELESS) and size <= limit
                misses = misses + 1 if lost and tilt > 2 * _FIRST_TILT else 0
                # A vital edge into a saturated softmax has no gradient, so recall the first guess.
                ranking = ranking.blended(gradient, _BLEND).blended(first.effects, _RECALL)
                tilt = float(np.clip(tilt - _GAIN * np.clip(off, -1, 1), -_MOST_TILT, _MOST_TILT))
                smaller = int(min(size, edges.sum()) * self._shrink(attempt))
                size = max(smaller, limit) if size > limit else smaller
                bar.total = bar.n + 1 + _rounds(size)
                bar.advance()
        rounds = [each for each in reversed(self.attempts) if each.edges.sum() <= limit]
        for attempt in rounds:
            if found := self._tuned(attempt):
                return found
        size = _FIRST_SIZE
        while size < limit:
            size = min(2 * size, limit)
            if found := self._tuned(self._try(first, size, 0.0, first.top(size, 0.0))[0]):
                return found
        near = [a for a in self.attempts if self._near(a) and a.edges.sum() <= limit]
        return min(near, key=lambda each: each.edges.sum(), default=None)

    def _shrink(self, attempt: Attempt) -> float:
        """Quickly while nothing is lost, and slowly near the bar, where rounds are cheap."""
        if self._near(attempt, self.tolerance / 2 + np.nan_to_num(attempt.sem)):
            return _SHRINK ** (2 if attempt.size > _CHEAP else 1)
        close = attempt.size <= _CHEAP and self._near(attempt, -self.tolerance / 2)
        return _SHRINK**0.25 if close else _SHRINK

    def integrated(self) -> Ranking:
        nodes, fractions = self.graph.nodes, [k / _STEPS for k in range(_STEPS)]
        everything, total = np.flatnonzero(nodes.edges), 0
        for runner in self.runners:
            scores = edge_scores(self.graph, runner.batch, fractions)
            total = total + self._by_fold(runner.batch, scores, everything)
        effects = np.asarray(total) / self._gap
        best = np.sort(np.argsort(-np.abs(effects.sum(1)), kind="stable")[:_CANDIDATES])
        return Ranking(nodes, everything[best], effects[best])

    def _tuned(self, attempt: Attempt) -> Attempt | None:
        """Look for a tilt at which this ranking's circuit of this size is surely near enough."""
        low, high, stride = -_MOST_TILT, _MOST_TILT, 1
        for _ in range(_RETRIES):
            off = attempt.faithfulness - 1
            if self._surely_near(attempt) or not self._near(attempt, -_HOPELESS):
                break
            if attempt.sem >= self.tolerance:
                break
            low, high = (low, attempt.tilt) if off > 0 else (attempt.tilt, high)
            tilt, stride = attempt.tilt - stride * off, 4 * stride
            tilt = tilt if low < tilt < high else (low + high) / 2
            edges = attempt.ranking.top(attempt.size, tilt)
            if edges.any() and (edges != attempt.edges).any():
                attempt = self._try(attempt.ranking, attempt.size, tilt, edges)[0]
        return attempt if self._surely_near(attempt) else None

    def _near(self, attempt: Attempt, margin: float = 0) -> bool:
        return abs(attempt.faithfulness - 1) + margin <= self.tolerance + 1e-6

    def _surely_near(self, attempt: Attempt) -> bool:
        """A mean of pairs that are each far off could be anywhere on other pairs."""
        sem = np.nan_to_num(attempt.sem)
        return sem <= self.tolerance + 1e-6 and self._near(attempt, sem / 2)

    def _try(
        self, ranking: Ranking, size: int, tilt: float, edges: Edges, gradients: bool = False
    ) -> tuple[Attempt, np.ndarray]:
        paired, values = self.paired, np.empty(len(self.paired))
        gradient = np.zeros_like(ranking.effects)
        for runner in self.runners:
            outcome = runner.run(edges, gradients=gradients)
            values[runner.batch.indices] = runner.batch.metric.finite(outcome.metric)
            if gradients:
                scores = runner.gradients(outcome)[0]
                gradient += self._by_fold(runner.batch, scores, ranking.candidates) / self._gap
        clean, corrupt = paired.clean[self.pairs], paired.corrupt[self.pairs]
        found = faithfulness(values[self.pairs], corrupt, clean, corrupt)
        # The estimate is linear, and runs high. Trusting more of it makes circuits overshoot.
        sem = found["faithfulness_sem"]
        optimism = np.clip(ranking.optimism(edges, tilt), 0, np.nan_to_num(sem))
        self.attempts.append(
            Attempt(ranking, size, tilt, edges, found["faithfulness"] - optimism, sem)
        )
        return self.attempts[-1], gradient

    @property
    def _gap(self) -> float:
        return float((self.paired.clean - self.paired.corrupt)[self.pairs].sum())

    def _by_fold(
        self, batch: PairBatch, scores: Float[Tensor, "target source pair"], edges: np.ndarray
    ) -> np.ndarray:
        chosen = batch.metric.finite(scores.flatten(0, 1)[torch.from_numpy(edges)])
        folds = torch.tensor([self._fold[pair] for pair in batch.indices])
        totals = chosen.new_zeros(len(edges), min(_FOLDS, len(self.pairs)))
        return totals.index_add_(1, folds, chosen).numpy()
