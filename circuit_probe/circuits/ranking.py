"""Estimates of edges' effects, and the connected circuit of each size that they favour."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from circuit_probe.patching.nodes import Edges, Flags, Nodes

Effects = Float[np.ndarray, "candidate fold"]
"""Each fold of the pairs' part of an edge's share of the gap."""


@dataclass(frozen=True)
class Ranking:
    nodes: Nodes
    candidates: Int[np.ndarray, "candidate"]
    """Indices into the flattened edges."""
    effects: Effects

    def blended(self, new: Effects, weight: float) -> Ranking:
        return replace(self, effects=(1 - weight) * self.effects + weight * new)

    def effect(self, edges: Edges) -> Float[np.ndarray, "edge"]:
        dense = np.zeros(edges.size)
        dense[self.candidates] = self.effects.sum(1)
        return dense[edges.ravel()]

    def top(self, size: int, tilt: float) -> Edges:
        """An edge for the answer counts `exp(tilt)` times as much as one against it."""
        scores = _scores(self.effects.sum(1), tilt)
        order = self.candidates[np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]]

        def first(count: int) -> Edges:
            edges = np.zeros_like(self.nodes.edges)
            edges.flat[order[:count]] = True
            return self.nodes.connected(edges)

        low, high = min(size, len(order)), len(order)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if first(middle).sum() <= size else (low, middle - 1)
        return first(low)

    def optimism(self, edges: Edges, tilt: float) -> float:
        """How much of a circuit's faithfulness it owes to being chosen on these very pairs.

        For each fold, it is the effect there of the edges that the other folds would not have
        chosen, less that of those that they would have chosen instead.
        """
        total, folds = self.effects.sum(1, keepdims=True), self.effects.shape[1]
        kept, scores = edges.flat[self.candidates], _scores(total, tilt)
        if folds < 2 or not kept.any():
            return 0.0
        bar = scores[kept].min()
        without = _scores((total - self.effects) * folds / (folds - 1), tilt)
        # Other edges would be dropped anyway, as leading from or to nowhere.
        inside: Flags = edges.any(0)
        target, source = np.divmod(self.candidates, edges.shape[1])
        owner = self.nodes.owner[target]
        joined = inside[source] & (inside[owner] | (owner < 0))
        return float((((scores >= bar) * 1.0 - (without >= bar)) * self.effects)[joined].sum())


def _scores(effects: np.ndarray, tilt: float) -> np.ndarray:
    return np.abs(effects) * np.where(effects > 0, np.exp(tilt), 1)
