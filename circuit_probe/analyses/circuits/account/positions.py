"""The positions by which a circuit is told, and those at which its edges act."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from circuit_probe.analyses.circuits.account.words import UNNAMED, Position
from circuit_probe.analyses.circuits.edges.measuring import Runners
from circuit_probe.analyses.patching.nodes import Edges
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.inputs.tasks.task_ids import TaskTokens
from circuit_probe.progress import Bar

POSITIONS_AN_EDGE = 2
"""The most positions that an edge is said to act at, on average over the circuit. A whole
answer adds one, since it is read both at `end` and in the `reply`."""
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
    """Gives each token of the clean prompts exactly one position.

    That is `end`; or else the first of the task's names for it; or else its part of a chat or an
    answer: `system`, `user` or `reply`. An index is a position only if it falls on a token with no
    other name in every pair. Where prompts differ in length, indices from the end are tried first.
    The tokens that remain are all `unnamed`.
    """

    def __init__(self, paired: PairedTask) -> None:
        shortest = int(paired.prompt_lengths.min())
        from_end = range(-1, -shortest - 1, -1) if np.ptp(paired.prompt_lengths) else ()
        self.names: list[Position] = []
        self.column: Int[np.ndarray, "pair pos"] = np.full((len(paired), paired.lengths.max()), -1)
        """Where in `names` each token's position is; −1 for padding."""
        for name in (*_names(paired), *from_end, *reversed(range(shortest)), UNNAMED):
            tokens, free = tokens_at(paired, [name]), self.column < 0
            if free[tokens].any() if isinstance(name, str) else free[tokens].all():
                self.column[tokens & free] = len(self.names)
                self.names.append(name)

    def totals(
        self,
        values: Float[np.ndarray, "... token"],
        pair: Int[np.ndarray, "token"],
        index: Int[np.ndarray, "token"],
    ) -> ByPosition:
        """Sum some tokens' values by position. Padding counts for none."""
        found = torch.zeros(*values.shape[:-1], 1 + len(self.names), dtype=torch.float64)
        slots = torch.from_numpy(1 + self.column[pair, index])
        return found.index_add_(-1, slots, torch.from_numpy(values).double())[..., 1:].numpy()

    def main(self, values: ByPosition) -> Position:
        """The strongest, but noise does not decide a near tie. With no value, it is the end."""
        return self.names[int(np.argmax(values >= NEAR_TIE * values.max()))]

    def listed(self, values: ByPosition) -> list[Position]:
        """The positions whose values are above zero, the greatest first."""
        order = np.argsort(-values, kind="stable")
        return [self.names[column] for column in order if values[column] > 0] or ["end"]

    def seen_from(self, position: Position) -> Bool[np.ndarray, "position"]:
        """The positions that in no pair lie wholly after this one, and so can be read from it."""
        here = self.column == self.names.index(position)
        pairs = np.flatnonzero(here.any(1))
        up_to = here[pairs, ::-1].cumsum(1)[:, ::-1] > 0
        earlier, anywhere = np.zeros((2, len(pairs), len(self.names) + 1), bool)
        rows = np.indices(up_to.shape)[0]
        anywhere[rows, self.column[pairs]] = True
        earlier[rows[up_to], self.column[pairs][up_to]] = True
        return ((earlier == anywhere).all(0) & earlier.any(0))[:-1]


def tokens_at(paired: PairedTask, positions: Iterable[object]) -> TaskTokens:
    """The tokens of the clean prompts at any of these positions."""
    real = np.arange(paired.lengths.max()) < paired.lengths[:, None]
    found = np.zeros_like(real)
    for position in positions:
        if position == UNNAMED and UNNAMED not in paired.ids.positions:
            found |= real & ~tokens_at(paired, _names(paired))
        else:
            found |= paired.tokens_at(position)
    return found


def _names(paired: PairedTask) -> list[str]:
    """Single tokens come before spans. `generated` would be a second name for `end` and `reply`."""
    own, spans = paired.ids.positions, paired.ids.spans
    singles = [name for name in own if name not in spans]
    return ["end", *singles, *(name for name in spans if name in own or name != "generated")]


def where_edges_act(
    runners: Runners, pairs: list[int], edges: Edges
) -> Float[np.ndarray, "edge position"]:
    """The size of each edge's gradient where it acts, and zero at every other position."""
    positions = Positions(runners.paired)
    found = np.zeros((int(edges.sum()), len(positions.names)))
    masks = np.linspace(1, _FAINTEST, np.clip(_RUNS // len(pairs), 3, 12), endpoint=False)
    with Bar("Finding where edges act", len(pairs) * len(masks)) as bar:
        for runner in runners.of(pairs):
            for mask in masks:
                carrying, by_token = runner.mask_gradient(mask * edges)
                sizes = np.abs(by_token)
                found[carrying[edges]] += positions.totals(sizes, runner.pair, runner.position)
                bar.advance(len(runner))
    # Each edge keeps its strongest position, and the largest of all the others fill the allowance.
    first = np.arange(found.shape[1]) == found.argmax(1)[:, None]
    others = np.where(~first & (found >= MIN_SHARE * found.max(1, keepdims=True)), found, 0)
    allowance = (POSITIONS_AN_EDGE - 1 + runners.paired.ids.whole) * len(found)
    others.flat[np.argsort(-others, axis=None)[allowance:]] = 0
    return np.where(first, found, others)
