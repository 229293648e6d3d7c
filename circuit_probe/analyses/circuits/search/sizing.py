"""Choosing how many edges a circuit gets, on pairs that its ranking was not learned on.

Faithfulness can fall again as opposing heads join, so sizes are tried in order, from the smallest.
A size's *miss* is how far its faithfulness is from 1, on either side.

1. The first size whose miss is allowed, with a standard error to spare, is taken.
2. Waiting for that margin could end at ten times the size, through noise alone. So once a size is
   within two standard errors of being allowed, only those up to half as large again are tried. If
   none has the margin, the first whose miss is allowed is taken, or else the nearest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int

from circuit_probe.analyses.circuits.edges.measuring import Runners, metric_of, summarise
from circuit_probe.analyses.circuits.search.ranking import Sizes
from circuit_probe.analyses.patching.nodes import Edges
from circuit_probe.progress import Bar

_STEP = 1.1
"""The ratio of one size that is tried to the last."""
_GROWTH = 1.5
_ROUNDING = 1e-4
"""Every edge together has a faithfulness this near to 1."""


class Judge:
    """Measures circuits on the pairs that choose: first on a few, and on more while in doubt."""

    def __init__(self, runners: Runners, pairs: list[int], n_few: int, allowed: float) -> None:
        """`pairs` are in random order. `allowed` is how far from 1 a faithfulness may be."""
        self.runners, self.allowed, self.few = runners, allowed, pairs[:n_few]
        ends = [0, n_few // 4, n_few, 4 * n_few, len(pairs)]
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
            # The standard error of a few pairs is itself uncertain.
            if abs(excess) - (2 + 8 / len(done)) * sem > self.allowed:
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


def choose_size(judge: Judge, sizes: Sizes, limit: int) -> int | None:
    """A size up to `limit`, if any will do."""

    def measure(size: int) -> tuple[float, float]:
        excess, sem = judge.excess(sizes <= size, bar)
        return abs(excess), sem

    with Bar("Choosing the size", None) as bar:
        possible = np.unique(sizes[sizes <= limit])
        return first_that_will_do(_growing(possible), measure, judge.allowed)


def first_that_will_do(
    sizes: Iterator[int], measure: Callable[[int], tuple[float, float]], allowed: float
) -> int | None:
    """`measure` gives a size's miss, and the standard error of that."""
    near: dict[int, float] = {}
    for size in sizes:
        if near and size > _GROWTH * min(near):
            break
        miss, sem = measure(size)
        if miss + sem <= allowed:
            return size
        # With few pairs the error is so large that it would excuse any circuit.
        if miss - min(2 * sem, allowed) <= allowed:
            near[size] = max(miss, allowed)
    return min(near, key=near.__getitem__, default=None)


def curve_sizes(possible: Int[np.ndarray, "size"], found: int) -> list[int]:
    """From the smallest circuit to four times the one found, each about twice the last."""
    indices = np.searchsorted(possible, found * 2.0 ** np.arange(-8, 3), "right") - 1
    return np.unique(possible[indices.clip(min=0)]).tolist()


def _growing(possible: Int[np.ndarray, "size"]) -> Iterator[int]:
    """Some of these sizes, from the first to the last."""
    index = 0
    while index < len(possible):
        yield int(possible[index])
        index = max(index + 1, int(np.searchsorted(possible, _STEP * possible[index], "right")) - 1)
