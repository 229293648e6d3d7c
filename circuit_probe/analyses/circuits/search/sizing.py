"""Choosing how many edges a circuit gets.

Faithfulness can fall again as opposing heads join, so sizes are tried in order, from the smallest.

1. The first size that `will_do` is taken: its miss is allowed, with a margin for noise.
2. Waiting for that margin could end at ten times the size, through noise alone. So once a size is
   *near*, or within two standard errors of being allowed, only those up to half as large again are
   tried. If none has the margin, the first whose miss is allowed is taken, or else the nearest.
3. Faithfulness can also *stall* further off, where a few edges cancel what the rest add. So from
   half as large again as the first size that got most of the way, each size is balanced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Int

from circuit_probe.analyses.circuits.search.balancing import Block, Growth
from circuit_probe.analyses.circuits.search.judging import will_do
from circuit_probe.progress import Bar

_STEP = 1.1
"""The ratio of one size that is tried to the last."""
_PATIENCE = 1.5
"""Half as large again."""
_MOST_OF_THE_WAY = 4
"""A miss of at most this many times what is allowed, and at most a half."""
_LARGER = 2 ** np.arange(0.5, 2.5, 0.5)
"""The multiples of the chosen size at which larger circuits are balanced."""


def choose_size(growth: Growth, limit: int, allowed: float) -> Block | None:
    """The smallest circuit of at most `limit` edges that will do, if any will."""
    tried: dict[int, Block] = {}

    def measure(size: int) -> tuple[float, float]:
        most = min(_MOST_OF_THE_WAY * allowed, 1 / 2)
        first = min((each.size for each in tried.values() if each.miss <= most), default=np.inf)
        stalled = size > _PATIENCE * first
        block = tried[size] = growth.attempt(size, bar, balance=stalled, margin=True)
        return block.miss, block.sem

    with Bar("Choosing the size", None) as bar:
        possible = np.unique(growth.sizes[growth.sizes <= limit])
        size = first_that_will_do(_growing(possible), measure, allowed)
    return None if size is None else tried[size]


def balance_larger(growth: Growth) -> None:
    """Grow a circuit to four times its size, and keep it faithful on the way."""
    with Bar("Balancing larger circuits", None) as bar:
        for size in (growth.kept.sum() * _LARGER).round():
            growth.keep(growth.attempt(int(size), bar, balance=True))


def first_that_will_do(
    sizes: Iterator[int], measure: Callable[[int], tuple[float, float]], allowed: float
) -> int | None:
    """`measure` gives a size's miss, and the standard error of that."""
    near: dict[int, float] = {}
    for size in sizes:
        if near and size > _PATIENCE * min(near):
            break
        miss, sem = measure(size)
        if will_do(miss, sem, allowed):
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
