"""Random circuits, against which a found one is judged."""

from __future__ import annotations

import numpy as np

from circuit_probe.analyses.patching.nodes import Edges, Nodes


def random_circuit(nodes: Nodes, size: int, random: np.random.Generator) -> Edges:
    """Connected, of this size: random paths from the logits back, then edges among their nodes."""
    edges = np.zeros_like(nodes.edges)
    while (room := size - int(edges.sum())) > 0:
        path, target = np.zeros_like(edges), len(edges) - 1
        while source := random.choice(np.flatnonzero(nodes.edges[target])):
            path[target, source] = True
            target = random.choice(np.flatnonzero(nodes.owner == source))
        path[target, 0] = True
        if (path & ~edges).sum() <= room:
            edges |= path
            continue
        inside = edges.any(0) | (np.arange(edges.shape[1]) == 0)
        readers = inside[nodes.owner] | (nodes.owner < 0)
        spare = np.flatnonzero(nodes.edges & ~edges & inside & readers[:, None])
        if not spare.size and room == 1:  # One edge cannot bring in a node, so start again.
            edges[:] = False
        edges.flat[random.permutation(spare)[:room]] = True
    return edges
