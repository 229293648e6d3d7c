"""From a score for each edge to a connected circuit of each size."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from circuit_probe.patching.nodes import Nodes


def joining_sizes(
    nodes: Nodes, scores: Float[np.ndarray, "edge"]
) -> Int[np.ndarray, "target source"]:
    """For each edge, the size of the smallest circuit that holds it.

    Edges are taken best first, but one joins the circuit only once those taken so far put it on a
    path from the embedding to the logits. So `joining_sizes(...) <= n` is a circuit of at most `n`
    edges, none of which leads from or to nowhere.
    """
    never = np.iinfo(np.int32).max
    rank = np.full(nodes.edges.shape, never, np.int32)
    rank[nodes.edges] = np.argsort(np.argsort(-scores, kind="stable"))
    # By node, the rank at which the embedding first reaches it; and then, it the logits.
    fed = np.zeros(len(nodes.sources), np.int32)
    for stage in nodes.stages:
        first = np.maximum(rank[stage.targets], fed).min(1)
        fed[stage.sources] = first.reshape(stage.n_inputs, -1).min(0)
    read = rank[-1].copy()
    for stage in reversed(nodes.stages):
        rank[stage.targets] = np.maximum(
            rank[stage.targets], read[nodes.owner[stage.targets], None]
        )
        read = np.minimum(read, rank[stage.targets].min(0))
    joins = np.maximum(rank, fed)[nodes.edges]
    sizes = np.full_like(rank, never)
    sizes[nodes.edges] = np.searchsorted(np.sort(joins), joins, "right")
    return sizes
