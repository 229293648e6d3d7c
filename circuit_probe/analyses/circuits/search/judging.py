"""Measuring circuits on the pairs that choose, which their ranking was not learned on."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from jaxtyping import Float

from circuit_probe.analyses.circuits.edges.measuring import Runners, metric_of, summarise
from circuit_probe.analyses.patching.nodes import Edges
from circuit_probe.progress import Bar

_FIRST_PAIRS = 8
"""Enough to show that most small circuits are far off."""
_ROUNDING = 1e-4
"""Every edge together has a faithfulness this near to 1."""


class Judge:
    """Tries a circuit on a few pairs first, and on more for as long as it may be allowed."""

    def __init__(self, runners: Runners, pairs: list[int], n_few: int, allowed: float) -> None:
        """`pairs` are in random order. `allowed` is how far from 1 a faithfulness may be."""
        self.runners, self.allowed, self.few = runners, allowed, pairs[:n_few]
        ends = sorted({0, _FIRST_PAIRS, n_few, 4 * n_few, len(pairs)})
        self._rounds = [pairs[start:end] for start, end in pairwise(ends) if pairs[start:end]]
        for some in self._rounds:
            runners.set_apart(some)

    def excess(self, edges: Edges, bar: Bar) -> tuple[float, float]:
        """Faithfulness minus 1; and its standard error, or zero if it is clearly not allowed."""
        metric, done = np.zeros(0), list[int]()
        for pairs in self._rounds:
            metric = np.append(metric, metric_of(self.runners, pairs, edges, bar))
            done += pairs
            found = summarise(self.runners.paired, done, metric)
            excess, sem = found["faithfulness"] - 1, found["faithfulness_sem"]
            excess -= float(np.clip(excess, -_ROUNDING, _ROUNDING))
            # A few pairs give a poor standard error, and a poor idea of how large the miss is.
            if abs(excess) - (2 + 24 / len(done)) * sem > self.allowed:
                return excess, 0
        return excess, float(np.nan_to_num(sem))

    def effects(self, edges: Edges, bar: Bar) -> Float[np.ndarray, "target source"]:
        """By gradient, an estimate of how much faithfulness each of these edges adds."""
        found, gap = np.zeros(edges.shape), 0.0
        for runner in self.runners.of(self.few):
            carrying, by_token = runner.mask_gradient(edges)
            found[carrying] += by_token.sum(1)
            gap += float(runner.gaps.sum())
            bar.advance(len(runner))
        return found / gap


def will_do(miss: float, sem: float, allowed: float) -> bool:
    """Whether a miss is allowed with a standard error to spare, or with half of what is allowed."""
    return miss + min(sem, allowed / 2) <= allowed
