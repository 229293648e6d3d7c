"""Measuring circuits on the pairs that choose. Only in a tiny task were those learned on too.

A circuit's *miss* is how far its faithfulness is from 1, on either side.
"""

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
    """Tries a circuit on ever more pairs, until it is clearly too far from 1 or they run out."""

    def __init__(self, runners: Runners, pairs: list[int], n_few: int, allowed: float) -> None:
        """`pairs` are in random order. `allowed` is how far from 1 a faithfulness may be."""
        self.runners, self.allowed, self.few = runners, allowed, pairs[:n_few]
        ends = sorted({0, _FIRST_PAIRS, n_few, 4 * n_few, len(pairs)})
        self._rounds = [pairs[start:end] for start, end in pairwise(ends) if pairs[start:end]]
        for some in self._rounds:
            runners.set_apart(some)

    def excess(self, edges: Edges, bar: Bar) -> tuple[float, float]:
        """Faithfulness minus 1, and its standard error; but zero for that if it is clearly off."""
        paired, metric, done = self.runners.paired, np.zeros(0), list[int]()
        for pairs in self._rounds:
            metric = np.append(metric, metric_of(self.runners, pairs, edges, bar))
            done += pairs
            found = summarise(paired, done, metric)
            excess, sem = found["faithfulness"] - 1, found["faithfulness_sem"]
            excess -= float(np.clip(excess, -_ROUNDING, _ROUNDING))
            # Few samples give a poor standard error, so it takes five of those at 8, and two later.
            n = len(set(paired.groups[done][paired.clean[done] != paired.corrupt[done]]))
            if n >= _FIRST_PAIRS / 2 and abs(excess) - (2 + 24 / n) * sem > self.allowed:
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
        return found / (abs(gap) or 1)


def will_do(miss: float, sem: float, allowed: float) -> bool:
    """Whether a miss is allowed with a standard error to spare, or half the allowance if less."""
    return miss + min(sem, allowed / 2) <= allowed
