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

import numpy as np
from jaxtyping import Int

from circuit_probe.analyses.circuits.edges.measuring import Runners, metric_of, summarise
from circuit_probe.progress import Bar

Sizes = Int[np.ndarray, "target source"]
"""For each edge, the size of the smallest circuit that holds it."""

_STEP = 1.1
"""The ratio of one size that is tried to the last."""
_GROWTH = 1.5
_ROUNDING = 1e-4
"""Every edge together has a faithfulness this near to 1."""


def choose_size(
    runners: Runners, pairs: list[int], few: list[int], sizes: Sizes, limit: int, allowed: float
) -> int | None:
    """A size up to `limit`, if any will do. Each is tried on a `few` of the pairs first."""
    paired, others = runners.paired, sorted(set(pairs) - set(few))

    def miss_of(metric: np.ndarray, among: list[int]) -> tuple[float, float]:
        found = summarise(paired, among, metric)
        miss = abs(found["faithfulness"] - 1) - _ROUNDING
        return miss, float(np.nan_to_num(found["faithfulness_sem"]))

    def measure(size: int) -> tuple[float, float]:
        metric = metric_of(runners, few, sizes <= size, bar)
        miss, sem = miss_of(metric, few)
        if miss - 2 * sem > allowed:
            return miss, 0
        rest = metric_of(runners, others, sizes <= size, bar)
        return miss_of(np.concatenate([metric, rest]), few + others)

    with Bar("Choosing the size", None) as bar:
        return first_that_will_do(_growing(np.unique(sizes[sizes <= limit])), measure, allowed)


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
