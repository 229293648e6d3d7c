"""Where a circuit's nodes and edges go, for the figure and the page alike. Units are points.

Layers run upwards from the embedding to the logits. Heads fill their layer's row, and MLPs have a
lane of their own on the right, half a row higher.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.views.canvas import COLUMN, PAGE

NODE_WIDTH, NODE_HEIGHT = 40, 18
MOST_EDGES = 600
"""More would be a solid block, so only the strongest are drawn."""

_ROW = 38  # From one layer to the next.
_GAP = 5  # The least space between two nodes of a row.
_MARGIN = 22  # On the left, for the layers' names.
_LANE = 84  # The width of the MLPs' lane, with room for the edges that go round them.
_LANE_CENTRE = 54  # From the right edge to the middle of an MLP.
_INPUT_OFFSETS = {"q": -12, "k": 0, "v": 12}  # Where an edge meets the bottom of a head.
_NODE = re.compile(r"L(\d+)H\d+|(?:MLP|MIX)(\d+)")
# The sideways shifts that are tried for a curve's two control points.
_BENDS = np.array(list(itertools.product((0, -35, 35, -80, 80), repeat=2)))
_ALONG = np.linspace(0, 1, 48)[:, None]
BEZIER = np.array([1, 3, 3, 1]) * _ALONG ** np.arange(4) * (1 - _ALONG) ** np.arange(3, -1, -1)
"""Multiplied by a cubic curve's four points, it gives 48 points along that curve."""

Point = tuple[float, float]


@dataclass
class DrawnEdge:
    source: str
    node: str
    input: str
    """`q`, `k` or `v` into a head, and empty into anything else."""
    effect: float
    strength: float
    """From 0 to 1: the square root of the effect's size, relative to the largest."""
    curve: list[Point]
    """The four points of a cubic Bézier curve."""

    @property
    def target(self) -> str:
        return f"{self.node}.{self.input}" if self.input else self.node


@dataclass
class Layout:
    width: float
    height: float
    nodes: dict[str, Point]
    layers: dict[int, float]
    edges: list[DrawnEdge]
    """The weakest first, so that the strongest lie on top."""


def lay_out(table: pd.DataFrame) -> Layout:
    """Place a table of edges: `source`, `target` and, if they differ in strength, `effect`."""
    effects = table["effect"].fillna(0) if "effect" in table else pd.Series(1.0, table.index)
    links = [
        (str(source), *str(target).partition(".")[::2], float(effect))
        for source, target, effect in zip(table["source"], table["target"], effects, strict=True)
    ]
    links = sorted(links, key=lambda link: abs(link[3]))[-MOST_EDGES:]
    labels = sorted({label for link in links for label in link[:2]}, key=_by_layer_then_number)
    levels = sorted({_layer(label) for label in labels})
    rows = [[n for n in labels if _layer(n) == level and "MLP" not in n] for level in levels]
    lane = _LANE if any("MLP" in label for label in labels) else 0
    needed = _MARGIN + max(map(len, rows), default=0) * (NODE_WIDTH + _GAP) + lane
    width = max(needed, 72 * (PAGE if len(links) > 40 else COLUMN) - 8)

    x = _across(rows, links, _MARGIN, width - lane)
    heights = {level: NODE_HEIGHT / 2 + 2 + _ROW * row for row, level in enumerate(levels)}
    nodes = {
        n: (x[n], heights[_layer(n)])
        if n in x
        else (width - _LANE_CENTRE, heights[_layer(n)] + _ROW / 2)
        for n in labels
    }
    top = max((abs(link[3]) for link in links), default=0) or 1
    edges, centres = [], np.array(list(nodes.values()))
    for source, node, port, effect in links:
        curve = _curve(nodes[source], nodes[node], port, centres, width)
        edges.append(DrawnEdge(source, node, port, effect, (abs(effect) / top) ** 0.5, curve))
    height = max((y for _, y in nodes.values()), default=0) + NODE_HEIGHT / 2 + 2
    layers = {int(level): y for level, y in heights.items() if 0 <= level < np.inf}
    return Layout(width, height, nodes, layers, edges)


def _layer(label: str) -> float:
    if match := _NODE.fullmatch(label):
        return int(match[1] or match[2])
    if label not in ("embed", "logits"):
        raise InputError(f'{label!r} is not a node. Write "embed", "L9H9", "MLP0" or "logits".')
    return -1 if label == "embed" else np.inf


def _by_layer_then_number(label: str) -> tuple[float, int, str]:
    return _layer(label), len(label), label


def _across(
    rows: list[list[str]], links: list[tuple[str, str, str, float]], left: float, right: float
) -> dict[str, float]:
    """Spread each row evenly, in the order that brings nodes nearest to their neighbours."""
    neighbours = defaultdict(list)
    for source, node, _, effect in links:
        weight = abs(effect) ** 0.5 + 1e-9
        neighbours[source].append((node, weight))
        neighbours[node].append((source, weight))
    x: dict[str, float] = {}

    def spread(index: int, row: list[str]) -> None:
        room = (right - left) / max(len(row), 1)
        # Rows lean left and right in turn, so that an edge past one misses its nodes.
        lean = min(room - NODE_WIDTH - _GAP, 60) / 2 * (-1) ** index
        for place, label in enumerate(row):
            x[label] = left + room * (place + 0.5) + (0 if label in ("embed", "logits") else lean)

    def mean_neighbour(label: str) -> float:
        places = [x.get(other, right) for other, _ in neighbours[label]]
        return float(np.average(places, weights=[weight for _, weight in neighbours[label]]))

    for index, row in enumerate(rows):
        spread(index, row)
    for _ in range(4):
        for index, row in enumerate(rows):
            spread(index, sorted(row, key=mean_neighbour))
    return x


def _curve(source: Point, target: Point, port: str, nodes: np.ndarray, width: float) -> list[Point]:
    (x0, y0), (x1, y1) = source, target
    half_width, half_height = NODE_WIDTH / 2, NODE_HEIGHT / 2
    start, end = (x0, y0 + half_height), (x1 + _INPUT_OFFSETS.get(port, 0), y1 - half_height)
    if y1 - y0 < _ROW:  # A row meets the MLP half a row away at the MLP's side.
        if x1 > x0:
            return [start, (x0, y1), (x0, y1), (x1 - half_width, y1)]
        return [(x0 - half_width, y0), (end[0], y0), (end[0], y0), end]
    if x0 == x1 == width - _LANE_CENTRE and y1 - y0 > _ROW:  # Around the MLPs between them.
        side = x0 + half_width
        out = side + min(8 + (y1 - y0) / 10, 1.3 * (width - side))
        return [(side, y0), (out, y0 + _ROW / 2), (out, y1 - _ROW / 2), (side, y1)]

    # An edge that passes behind a node seems to join it, so take the bend that hides least.
    rise = max(min((end[1] - start[1]) / 2, _ROW / 2), (end[1] - start[1]) / 5)
    curves = np.tile(
        [start, (x0, start[1] + rise), (end[0], end[1] - rise), end], (len(_BENDS), 1, 1)
    )
    curves[:, 1:3, 0] = (curves[:, 1:3, 0] + _BENDS).clip(0, width)
    between = nodes[(nodes[:, 1] > y0) & (nodes[:, 1] < y1)]
    distances = np.abs((BEZIER @ curves)[:, :, None] - between)  # [bend, sample, node, 2]
    hidden = (distances < (half_width + 2, half_height + 1)).all(-1).sum((1, 2))
    return curves[np.argmin(hidden + np.abs(_BENDS).sum(1) / 150)].tolist()
