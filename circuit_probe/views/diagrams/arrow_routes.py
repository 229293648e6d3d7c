"""Leading arrows between boxes, so that they miss other boxes and, where they can, each other.

The drawing is cut into small cells, each with a cost of passing through it. For every arrow, many
curves are tried, from several points on its source's edge to several on its target's. The cheapest
is taken, and makes its own cells dearer for the arrows that follow.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from circuit_probe.views.diagrams.diagram_layout import BEZIER
from circuit_probe.views.diagrams.drawing import Arrow, Box, Words

Points = Float[np.ndarray, "... 2"]

_CELL = 2.0  # Points.
# Costs, in points of extra length that are worth taking to avoid one point of each.
_BOX, _ARROW, _MARK = 40.0, 2.5, 20.0
_SHARED_END = 60.0  # Two arrowheads on one spot would look like one.
_PULLS = np.array([0.2, 0.45, 0.9])  # How far a curve keeps an end's direction, by its length.


class Router:
    def __init__(self, width: float, height: float, obstacles: Iterable[Box]) -> None:
        self._cost = np.zeros((int(width / _CELL) + 1, int(height / _CELL) + 1))
        self._cost[[0, -1]] = self._cost[:, [0, -1]] = _BOX  # Whatever is outside counts as these.
        self._ends = np.empty((0, 2))
        for box in obstacles:
            self._cost[self._area(box.x, box.y, box.width + 2, box.height + 2)] = _BOX

    def route(self, source: Box, target: Box, colour: str, width: float, *, upwards: bool) -> Arrow:
        """An arrow from one box to the other. With `upwards`, it must leave by the source's top."""
        starts, outward = _ports(source, 1, flanks=not upwards)
        tips, inward = _ports(target, -1, flanks=True)
        head_length = 3 + 1.2 * width
        bases = tips + inward * head_length
        choices = (len(starts), len(tips), len(_PULLS), len(_PULLS))
        start, end, *pulls = np.indices(choices).reshape(4, -1)
        distance = np.linalg.norm(bases[end] - starts[start], axis=1)
        first, last = ((distance * _PULLS[pull])[:, None] for pull in pulls)
        controls = starts[start] + outward[start] * first, bases[end] + inward[end] * last
        curves = np.stack([starts[start], *controls, bases[end]], axis=1)

        along = BEZIER @ curves  # [curve, sample, 2]
        steps = np.linalg.norm(np.diff(along, axis=1), axis=2)
        at = np.rint(along[:, 1:] / _CELL).astype(int).clip(0, np.array(self._cost.shape) - 1)
        cells = self._cost[at[..., 0], at[..., 1]]
        # Every curve starts inside the margin that is kept round its own source.
        cells[np.linalg.norm(along[:, 1:] - along[:, :1], axis=2) < 2 * _CELL] = 0
        cost = (steps * (1 + cells)).sum(1) + 25 * _turning(along)
        for points, chosen, weight in ((tips, end, 1), (starts, start, 0.2)):
            taken = np.linalg.norm(points[:, None] - self._ends, axis=2) < 6
            cost += weight * _SHARED_END * taken.sum(1)[chosen]

        best = int(cost.argmin())
        tip, base = tips[end[best]], bases[end[best]]
        self._ends = np.vstack([self._ends, tip, curves[best, 0]])
        near = np.zeros(self._cost.shape, bool)
        for x, y in (*along[best], *(along[best, 1:] + along[best, :-1]) / 2, tip):
            near[self._area(x, y, width + 5, width + 5)] = True
        self._cost += _ARROW * near
        x, y = (base + tip) / 2
        self._cost[self._area(x, y, head_length + 1, head_length + 1)] += _MARK
        return Arrow(curves[best], arrowhead(base, tip, width), colour, width)

    def mark(self, arrow: Arrow, text: str) -> Words:
        """A word on the arrow or just beside it, in the clearest spot near its head."""
        words = Words(text, colour=arrow.colour, bold=True)
        size = (words.width + 2, words.size + 1)
        aside = size[0] / 2 + arrow.width / 2 + 1
        shifts = [(0, 0), (aside, 0), (-aside, 0), (0, size[1] - 1), (0, 1 - size[1])]
        spots = [
            (self._cost[self._area(x, y, *size)].mean() + 0.03 * back + any(shift), x, y)
            for back, point in enumerate((BEZIER @ arrow.curve)[-2:3:-2])
            for shift in shifts
            for x, y in [point + shift]
        ]
        _, words.x, words.y = min(spots)
        self._cost[self._area(words.x, words.y, *size)] += _MARK
        return words

    def _area(self, x: float, y: float, width: float, height: float) -> tuple[slice, slice]:
        """The cells under a rectangle with this middle."""

        def span(middle: float, length: float, count: int) -> slice:
            first, last = (round((middle + way * length / 2) / _CELL) for way in (-1, 1))
            return slice(min(max(first, 0), count - 1), max(last, 0) + 1)

        return span(x, width, self._cost.shape[0]), span(y, height, self._cost.shape[1])


def arrowhead(base: Points, tip: Points, width: float) -> Points:
    """The three corners of the head of an arrow whose line has this width."""
    along = (tip - base) / np.linalg.norm(tip - base)
    across = np.array([-along[1], along[0]]) * (1.4 + 0.8 * width)
    return np.array([base + across, tip, base - across])


def _ports(box: Box, side: int, *, flanks: bool) -> tuple[Points, Points]:
    """Where an arrow may meet a box, and the direction away from the box at each such point.

    They are on its top (`side` is 1) or its bottom (−1), and with `flanks` on its left and right.
    """
    y, half = box.y + side * box.height / 2, box.width / 2
    spread = np.linspace(4 - half, half - 4, 2 * int(box.width / 24) + 3)
    ports: list[tuple[float, ...]] = [(box.x + dx, y, 0, side) for dx in sorted(spread, key=abs)]
    if flanks:
        heights = (0, -0.3 * box.height, 0.3 * box.height)
        ports += [(box.x + way * half, box.y + dy, way, 0) for way in (-1, 1) for dy in heights]
    else:  # Slanting from a corner, it can still get round a box that is just above.
        ports += [(box.x + way * (half - 1), y, 0.97 * way, 0.25 * side) for way in (-1, 1)]
    return np.array(ports)[:, :2], np.array(ports)[:, 2:]


def _turning(along: Points) -> Float[np.ndarray, "curve"]:
    """How sharply each curve bends. Of two that are equally clear, the smoother is taken."""
    steps = np.diff(along, axis=1)
    angles = np.unwrap(np.arctan2(steps[..., 1], steps[..., 0]), axis=1)
    return 4 * (np.diff(angles, axis=1) ** 2).sum(1)
