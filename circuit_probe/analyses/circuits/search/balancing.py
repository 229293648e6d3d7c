"""Bringing a circuit back to full faithfulness, by making a few of its edges wait.

A heavy edge, such as a suppressor's to the logits, can swing faithfulness by a third when it joins,
and what makes up for it may come hundreds of edges later. So a circuit is grown in blocks, and
measured after each. If it is too far from 1, the block's edges that push it furthest that way wait
for the next block, and the next best edges take their place.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from circuit_probe.analyses.circuits.search.judging import Judge, will_do
from circuit_probe.analyses.circuits.search.ranking import Scores, Sizes, joining_sizes
from circuit_probe.progress import Bar

Waiting = Int[np.ndarray, "chosen"]
"""Indices into `Scores`."""

_NONE: Waiting = np.zeros(0, int)
_MENDS = 2
"""The most times that edges are made to wait in one block, since their effects are estimates."""


class Block(NamedTuple):
    """A way to grow a circuit to `size`, and how far its faithfulness then is from 1."""

    size: int
    waiting: Waiting
    miss: float
    sem: float


class Growth:
    """A circuit that grows by one ranking. `sizes` has all the circuits on its way, and beyond."""

    def __init__(self, judge: Judge, scores: Scores) -> None:
        self._judge, self._scores, self._nodes = judge, scores, judge.runners.graph.nodes
        self.sizes = joining_sizes(self._nodes, scores)
        self.kept = np.zeros_like(self._nodes.edges)
        """The circuit so far."""
        self._waited = False

    def attempt(self, size: int, bar: Bar, *, balance: bool, margin: bool = False) -> Block:
        """Measure the circuit of this size.

        With `balance`, if it is too far from 1, the edges most to blame wait, and it is measured
        again. With `margin`, it must be near enough with a standard error to spare.
        """
        judge, waiting, tried = self._judge, _NONE, []
        for mends_left in reversed(range(1 + _MENDS * balance)):
            edges = self.sizes_with_last(waiting) <= size
            excess, sem = judge.excess(edges, bar)
            tried.append(Block(size, waiting, abs(excess), sem))
            if will_do(abs(excess), margin * sem, judge.allowed):
                return tried[-1]
            if not mends_left:
                break
            # The best edges never wait. A gradient can be near zero at one that all else needs.
            may_wait = ~self.kept & (self.sizes > size / 2)
            shares = (judge.effects(edges, bar) * may_wait)[self._nodes.edges] / excess
            if not len(more := culprits(shares)):
                break
            waiting = np.append(waiting, more)
        return min(tried, key=lambda block: block.miss)

    def keep(self, block: Block) -> None:
        """Grow by this block. The edges that waited then get their old rank back."""
        sizes, waits = self.sizes_with_last(block.waiting), len(block.waiting) > 0
        edges = sizes <= block.size
        # If edges waited in this block or the last, only its end is balanced, so it joins whole.
        whole = self.kept.any() and (waits or self._waited)
        self.sizes = np.where(edges & ~self.kept, edges.sum() if whole else sizes, self.sizes)
        self.kept, self._waited = edges, waits
        if waits:
            self.sizes = np.where(edges, self.sizes, self._reranked(_NONE))

    def sizes_with_last(self, waiting: Waiting) -> Sizes:
        """What `sizes` would be beyond the kept edges, if these were ranked last."""
        return self._reranked(waiting) if len(waiting) else self.sizes

    def _reranked(self, last: Waiting) -> Sizes:
        """With the kept edges first, and these last."""
        far = np.ptp(self._scores) + 1
        scores = self._scores + far * self.kept[self._nodes.edges]
        scores[last] -= far
        return joining_sizes(self._nodes, scores)


def culprits(shares: Float[np.ndarray, "edge"]) -> Waiting:
    """The few edges to blame for a miss, given each one's share of it.

    They are taken from the heaviest quarter of those that push that way, until three quarters of
    the miss is explained. One whose removal would make the miss larger is passed over. If under
    half is explained, none is to blame.
    """
    found, left, pushing = [], 1.0, np.flatnonzero(shares > 0)
    for edge in pushing[np.argsort(-shares[pushing])][: 1 + len(pushing) // 4]:
        if left > 1 / 4 and shares[edge] < 2 * left:
            found.append(edge)
            left -= shares[edge]
    return np.array(found if left < 1 / 2 else [], int)
