"""Keeping the circuits that are larger than the one found as faithful as it is.

A few heavy edges, such as a suppressor's to the logits, swing faithfulness by a third when they
join, and what makes up for them may come hundreds of edges later. So the circuit is grown in
blocks, and measured after each. If it is too far from full faithfulness, the block's edges that
push it furthest that way wait for the next block, and others take their place.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from circuit_probe.analyses.circuits.search.ranking import Scores, Sizes, joining_sizes
from circuit_probe.analyses.circuits.search.sizing import Judge
from circuit_probe.analyses.patching.nodes import Edges
from circuit_probe.progress import Bar

BLOCKS = 2 ** np.arange(0.5, 2.5, 0.5)
"""Where the blocks end, as multiples of the size that was found."""
_TRIES = 3
"""For each block. If none is allowed, the nearest is taken."""


def balanced_sizes(judge: Judge, scores: Scores, found: int) -> Sizes:
    """`joining_sizes`, but with some of the edges beyond the size `found` made to wait."""
    nodes, far = judge.runners.graph.nodes, np.ptp(scores) + 1
    sizes, waited = joining_sizes(nodes, scores), False
    kept = sizes <= found

    def sizes_with(last: Edges) -> Sizes:
        """If those that are kept come first, and these last."""
        return joining_sizes(nodes, scores + far * kept[nodes.edges] - far * last[nodes.edges])

    with Bar("Balancing larger circuits", None) as bar:
        for size in (found * BLOCKS).round():
            edges, waiting, tried = sizes <= size, np.zeros_like(kept), {}
            for left in reversed(range(_TRIES)):
                excess, _ = judge.excess(edges, bar)
                tried[abs(excess)] = edges, bool(waiting.any())
                if abs(excess) <= judge.allowed or not left:
                    break
                waiting |= _culprits(judge.effects(edges, bar) * ~kept / excess)
                edges = sizes_with(waiting) <= size
            edges, waits = tried[min(tried)]
            # Part of such a block would be off balance, so it joins as a whole.
            if waited or waits:
                sizes[edges & ~kept] = edges.sum()
            kept, waited = edges, waits
            if waits:
                sizes = np.where(kept, sizes, sizes_with(np.zeros_like(kept)))
    return sizes


def _culprits(shares: Float[np.ndarray, "target source"]) -> Edges:
    """The heaviest edges whose shares of a miss add up to most of it, and not to far more."""
    culprits, left = np.zeros(shares.shape, bool), 1.0
    pushing = np.flatnonzero(shares > 0)
    # A quarter of them at most, since many light edges are not the cause of a swing.
    for edge in pushing[np.argsort(-shares.flat[pushing])][: 1 + len(pushing) // 4]:
        if left > 1 / 4 and shares.flat[edge] < 2 * left:
            culprits.flat[edge] = True
            left -= shares.flat[edge]
    return culprits
