"""Where in the prompt a circuit's edges and nodes act."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Float, Int

from circuit_probe.analyses.circuits.edges.circuit_runner import TaskTokens
from circuit_probe.analyses.circuits.edges.runner_cache import Runners
from circuit_probe.analyses.circuits.result import Position
from circuit_probe.analyses.patching.nodes import Edges
from circuit_probe.analyses.patching.paired_task import PairedTask

POSITIONS_AN_EDGE = 2
"""The most positions that an edge is said to act at, on average over the circuit."""
MIN_SHARE = 0.03
"""A position with less than this share of an edge's strongest one is not listed."""

NEAR_TIE = 0.75
"""Of the positions where a node has this share of its greatest effect, the first named wins."""

_FAINTEST = 0.3
"""Gradients are averaged from this mask up to the circuit, since a saturated softmax has none."""
_RUNS = 96
"""About so many runs of a pair are made: a few of each pair, or many of a few."""

ByPosition = Float[np.ndarray, "... position"]


class Positions:
    """Gives each token of the clean prompts one position: a name from the task, or else an index.

    Where prompts differ in length, indices count from the end. Only those that every prompt has
    are used, so the middle of a long prompt may have none.
    """

    def __init__(self, paired: PairedTask) -> None:
        self._paired, shortest = paired, int(paired.lengths.min())
        indices = range(shortest) if paired.one_length else [*range(shortest), *range(-shortest, 0)]
        named = [name for name in reversed(paired.ids.positions) if name != "end"]
        self.names: list[Position] = [*indices, *named, "end"]
        """Of several that fall on one token, the last is used."""
        self._column = np.full((len(paired), paired.lengths.max()), len(self.names))
        for column, name in enumerate(self.names):
            self._column[np.arange(len(paired)), paired.position(name)] = column

    def totals(
        self,
        values: Float[np.ndarray, "... token"],
        pair: Int[np.ndarray, "token"],
        index: Int[np.ndarray, "token"],
    ) -> ByPosition:
        """Sum some tokens' values by position."""
        return values @ (self._column[pair, index, None] == np.arange(len(self.names)))

    def strongest(self, values: ByPosition) -> Position:
        """With nothing to choose by, it is the end."""
        return self.names[-1 - int(values[::-1].argmax())]

    def main(self, values: ByPosition) -> Position:
        """The strongest, but noise does not decide a near tie."""
        return self.strongest(values >= NEAR_TIE * values.max())

    def listed(self, values: ByPosition) -> list[Position]:
        """The positions whose values are above zero, the greatest first."""
        order = len(values) - 1 - np.argsort(-values[::-1], kind="stable")
        return [self.names[column] for column in order if values[column] > 0] or ["end"]

    def tokens(self, positions: list[Position]) -> TaskTokens:
        found = np.zeros(self._column.shape, bool)
        for position in positions:
            found[np.arange(len(found)), self._paired.position(position)] = True
        return found


def where_edges_act(
    runners: Runners, pairs: list[int], edges: Edges, positions: Positions
) -> Float[np.ndarray, "edge position"]:
    """The size of each edge's gradient where it acts, and zero at every other position."""
    found = np.zeros((int(edges.sum()), len(positions.names)))
    masks = np.linspace(1, _FAINTEST, np.clip(_RUNS // len(pairs), 3, 12), endpoint=False)
    for runner in runners.of(pairs):
        for mask in masks:
            run = runner.run(mask * edges, gradients=True)
            with torch.enable_grad():
                metric = runner.measure(run.final)
            (pull,) = torch.autograd.grad(metric, run.final, torch.ones_like(metric))
            sizes = runner.mask_gradient(run, pull).abs().cpu().numpy()
            found[run.mask[edges] != 0] += positions.totals(sizes, runner.pair, runner.position)
    # Each edge keeps its strongest position, and the largest of all the others fill the allowance.
    first = np.arange(found.shape[1]) == found.argmax(1)[:, None]
    others = np.where(~first & (found >= MIN_SHARE * found.max(1, keepdims=True)), found, 0)
    others.flat[np.argsort(-others, axis=None)[(POSITIONS_AN_EDGE - 1) * len(found) :]] = 0
    return np.where(first, found, others)
