"""Leading arrows between boxes, since one that passes behind a box seems to join it.

The drawing is cut into small cells, each with a cost of passing through it. For every arrow, many
curves are tried, from several points on its source's edge to several on its target's, and the
cheapest is taken.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, TypeAlias

import numpy as np

from circuit_probe.views.diagrams.shapes import Arrow, Box, Points, Words

Routing: TypeAlias = Literal["apart", "bundled", "across"]
"""A few arrows keep `apart`, each with an arrowhead and its input's name. Many are `bundled`: plain
lines that run upwards and share their ends. Those that run `across` are bundled from left to right.
"""

_T = np.linspace(0, 1, 48)[:, None]
BEZIER = np.array([1, 3, 3, 1]) * _T ** np.arange(4) * (1 - _T) ** np.arange(3, -1, -1)
"""Multiplied by a cubic curve's four points, it gives 48 points along that curve."""

_CELL = 2.0
# Costs, in points of extra length that are worth taking to avoid one point of each.
_BOX, _ARROW, _MARK = 40.0, 2.5, 20.0
_SHARED_END, _BEND = 60.0, 100.0
_PULLS = {"apart": (0.2, 0.45, 0.9), "bundled": (0.15, 0.4), "across": (0.3,)}
"""How far a curve may keep an end's direction, as a share of its length."""
_OFFSETS = {"query": -0.28, "value": 0.28}
"""Where a bundle meets a head, as a share of its side, so that no input hides another."""


class Router:
    def __init__(self, width: float, top: float, obstacles: Iterable[Box], how: Routing) -> None:
        self._how, self._ends = how, np.empty((0, 2))
        self._cost = np.zeros((int(width / _CELL) + 1, int(top / _CELL) + 1))
        self._cost[[0, -1]] = self._cost[:, [0, -1]] = _BOX  # Whatever is outside counts as these.
        for box in obstacles:
            self._cost[self._area(box.x, box.y, box.width + 2, box.height + 2)] = _BOX

    def route(self, arrow: Arrow) -> None:
        """Give an arrow its curve. If arrows keep apart, its cells become dearer for the next."""
        starts, outward, leaving = self._ports(arrow.source, 1, 0)
        tips, inward, arriving = self._ports(arrow.target, -1, _OFFSETS.get(arrow.input, 0))
        head_length = 3 + 1.2 * arrow.width if self._how == "apart" else 0
        bases, pulls = tips + inward * head_length, np.array(_PULLS[self._how])
        choices = (len(starts), len(tips), len(pulls), len(pulls))
        start, end, first, last = np.indices(choices).reshape(4, -1)
        distance = np.linalg.norm(bases[end] - starts[start], axis=1, keepdims=True)
        second = starts[start] + outward[start] * distance * pulls[first, None]
        third = bases[end] + inward[end] * distance * pulls[last, None]
        curves = np.stack([starts[start], second, third, bases[end]], axis=1)

        along = BEZIER @ curves  # [curve, sample, 2]
        dx, dy = np.diff(along, axis=1).transpose(2, 0, 1)
        steps = np.hypot(dx, dy)
        at = np.rint(along[:, 1:] / _CELL).astype(int).clip(0, np.array(self._cost.shape) - 1)
        cells = self._cost[at[..., 0], at[..., 1]]
        gone = steps.cumsum(1)  # A curve starts and ends in the margins round its own boxes.
        cells[(gone < 2 * _CELL) | (gone[:, -1:] - gone + head_length < 2 * _CELL)] = 0
        turns = (np.diff(np.arctan2(dy, dx), axis=1) + np.pi) % (2 * np.pi) - np.pi
        cost = (steps * (1 + cells)).sum(1) + _BEND * (turns**2).sum(1)
        best = int((cost + leaving[start] + arriving[end]).argmin())
        arrow.curve = curves[best]
        if self._how == "apart":
            tip, base = tips[end[best]], bases[end[best]]
            across = inward[end[best]][::-1] * (1, -1) * (1.4 + 0.8 * arrow.width)
            arrow.head = np.array([base + across, tip, base - across])
            self._ends = np.vstack([self._ends, tip, arrow.curve[0]])
            near = np.zeros(self._cost.shape, bool)
            for x, y in (*along[best], *(along[best, 1:] + along[best, :-1]) / 2, tip):
                near[self._area(x, y, arrow.width + 5, arrow.width + 5)] = True
            self._cost += _ARROW * near
            x, y = (base + tip) / 2
            self._cost[self._area(x, y, head_length + 1, head_length + 1)] += _MARK

    def mark(self, arrow: Arrow) -> None:
        """Name an arrow's input, on it or just beside it, in the clearest spot near its head."""
        words = arrow.mark = Words(arrow.input, colour=arrow.colour, bold=True, halo=True)
        size = (words.width + 2, words.size + 1)
        aside = size[0] / 2 + arrow.width / 2 + 1
        shifts = [(0, 0), (aside, 0), (-aside, 0), (0, size[1] - 1), (0, 1 - size[1])]
        _, words.x, words.y = min(
            (self._cost[self._area(x, y, *size)].mean() + 0.03 * back + any(shift), x, y)
            for back, point in enumerate((BEZIER @ arrow.curve)[-2:3:-2])
            for shift in shifts
            for x, y in [point + shift]
        )
        self._cost[self._area(words.x, words.y, *size)] += _MARK

    def _ports(self, box: Box, side: int, offset: float) -> tuple[Points, Points, np.ndarray]:
        """The points, directions and costs of leaving a box (`side` is 1) or entering it (−1)."""
        half, rim = box.width / 2, side * box.height / 2
        ports: list[tuple[float, ...]]  # From the middle: x and y; a direction; and a cost.
        if self._how == "across":
            ports = [(side * half, -offset * box.height, side, 0, 0)]
        elif self._how == "bundled":
            ports = [
                (offset * box.width, rim, way, side * 1.0, 12 * abs(way)) for way in (0, -1, 1)
            ]
            # An arrow goes round a column on its left, unless the column is the last thing there.
            outer = 1 if box.x > _CELL * len(self._cost) - 70 else -1
            ports += [
                (way * half, offset * box.height, way, 0, 50 - 4 * way * outer) for way in (-1, 1)
            ]
        else:
            spread = np.linspace(4 - half, half - 4, 2 * int(box.width / 24) + 3)
            ports = [(x, rim, 0, side, 0.01 * abs(x)) for x in spread]
            ports += [(way * half, y * rim, way, 0, 0) for way in (-1, 1) for y in (0, -0.6, 0.6)]
        table = np.array(ports)
        points, ways = table[:, :2] + (box.x, box.y), table[:, 2:4]
        taken = (np.linalg.norm(points[:, None] - self._ends, axis=2) < 5).sum(1)
        cost = table[:, 4] + _SHARED_END * taken * (0.2 if side > 0 else 1)
        return points, ways / np.linalg.norm(ways, axis=1, keepdims=True), cost

    def _area(self, x: float, y: float, width: float, height: float) -> tuple[slice, slice]:
        """The cells under a rectangle with this middle."""

        def span(middle: float, length: float, count: int) -> slice:
            first, last = (round((middle + way * length / 2) / _CELL) for way in (-1, 1))
            return slice(min(max(first, 0), count - 1), max(last, 0) + 1)

        return span(x, width, self._cost.shape[0]), span(y, height, self._cost.shape[1])
