"""From a score for each edge to a connected circuit of each size."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from circuit_probe.analyses.patching.nodes import Nodes

Scores = Float[np.ndarray, "edge"]
"""For each edge of `Nodes.edges.nonzero()`."""
Sizes = Int[np.ndarray, "target source"]
"""For each edge, the size of the smallest circuit that holds it."""

_NEVER = np.iinfo(np.int32).max
_LONGEST_FIRST_PATH = 8
"""In edges. If it is longer, a few more edges may join with it."""


def joining_sizes(nodes: Nodes, scores: Scores) -> Sizes:
    """For each edge, the size of the smallest circuit that holds it.

    Edges are taken best first, but one joins the circuit only once those taken so far put it on a
    path from the embedding to the logits. So `joining_sizes(...) <= n` is a circuit of at most `n`
    edges, none of which leads from or to nowhere.
    """
    rank = np.full(nodes.edges.shape, _NEVER, np.int32)
    rank[nodes.edges] = np.argsort(np.argsort(-scores, kind="stable"))
    # Many edges may be waiting for one that they all need. Taking that first lets them join one
    # path at a time, so that the smallest circuit is a single path.
    for _ in range(_LONGEST_FIRST_PATH):
        if (first := _joining_ranks(nodes, rank).min()) < 0:
            break
        rank[rank == first] = -1
    joins, sizes = _joining_ranks(nodes, rank), np.full_like(rank, _NEVER)
    sizes[nodes.edges] = np.searchsorted(np.sort(joins), joins, "right")
    return sizes


def _joining_ranks(nodes: Nodes, rank: Int[np.ndarray, "target source"]) -> Int[np.ndarray, "edge"]:
    """For each edge, the worst rank on the best path through it."""
    # By node, the rank at which the embedding first reaches it; and then, it the logits.
    fed = np.full(len(nodes.sources), -1, np.int32)
    for stage in nodes.stages:
        first = np.maximum(rank[stage.targets], fed).min(1)
        fed[stage.sources] = first.reshape(stage.n_inputs, -1).min(0)
    onward, read = rank.copy(), rank[-1]
    for stage in reversed(nodes.stages):
        readers = nodes.owner[stage.targets]
        onward[stage.targets] = np.maximum(rank[stage.targets], read[readers, None])
        read = np.minimum(read, onward[stage.targets].min(0))
    return np.maximum(onward, fed)[nodes.edges]
