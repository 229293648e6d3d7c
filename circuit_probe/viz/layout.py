"""Where a circuit's nodes and edges go, for the figure and the page alike. Units are points.

Layers run upwards from the embedding to the logits. Heads fill their layer's row, and MLPs have a
lane of their own on the right, half a row higher.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.viz.canvas import COLUMN, PAGE

NODE_WIDTH, NODE_HEIGHT = 40, 18
MOST_EDGES = 600
"""More would be a solid block, so only the strongest are drawn."""

_ROW, _GAP, _MARGIN, _LANE = 38, 5, 22, 84
_PORTS = {"q": -12, "k": 0, "v": 12}
_NODE = re.compile(r"L(\d+)H\d+|(?:MLP|MIX)(\d+)")

Point = tuple[float, float]


@dataclass
class Edge:
    source: str
    node: str
    input: str
    """`q`, `k` or `v` into a head, and empty into anything else."""
    effect: float
    strength: float
    """From 0 to 1, by the root of the effect's size."""
    curve: list[Point]
    """The four points of a cubic Bézier curve."""


@dataclass
class Layout:
    width: float
    height: float
    nodes: dict[str, Point]
    layers: dict[int, float]
    edges: list[Edge]
    """The weakest first, so that the strongest lie on top."""


def lay_out(table: pd.DataFrame) -> Layout:
    """`table` has `source`, `target` and, if edges differ in strength, `effect`."""
    effects = table["effect"].fillna(0) if "effect" in table else pd.Series(1.0, table.index)
    links = [
        (str(source), *str(target).partition(".")[::2], float(effect))
        for source, target, effect in zip(table["source"], table["target"], effects, strict=True)
    ]
    links = sorted(links, key=lambda link: abs(link[3]))[-MOST_EDGES:]
    labels = sorted({label for link in links for label in link[:2]}, key=_natural)
    levels = sorted({_layer(label) for label in labels})
    rows = [[n for n in labels if _layer(n) == level and "MLP" not in n] for level in levels]
    lane = _LANE if any("MLP" in label for label in labels) else 0
    needed = _MARGIN + max(map(len, rows), default=0) * (NODE_WIDTH + _GAP) + lane
    width = max(needed, 72 * (PAGE if len(links) > 40 else COLUMN) - 8)

    x = _across(rows, links, _MARGIN, width - lane)
    heights = {level: NODE_HEIGHT / 2 + 2 + _ROW * row for row, level in enumerate(levels)}
    nodes = {
        n: (x[n], heights[_layer(n)]) if n in x else (width - 54, heights[_layer(n)] + _ROW / 2)
        for n in labels
    }
    top = max((abs(link[3]) for link in links), default=0) or 1
    edges = [
        Edge(
            a, b, port, effect, (abs(effect) / top) ** 0.5, _curve(nodes[a], nodes[b], port, width)
        )
        for a, b, port, effect in links
    ]
    height = max((y for _, y in nodes.values()), default=0) + NODE_HEIGHT / 2 + 2
    layers = {int(level): y for level, y in heights.items() if 0 <= level < np.inf}
    return Layout(width, height, nodes, layers, edges)


def _layer(label: str) -> float:
    if match := _NODE.fullmatch(label):
        return int(match[1] or match[2])
    if label not in ("embed", "logits"):
        raise InputError(f'{label!r} is not a node. Write "embed", "L9H9", "MLP0" or "logits".')
    return -1 if label == "embed" else np.inf


def _natural(label: str) -> tuple[float, int, str]:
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

    def pull(label: str) -> float:
        places = [x.get(other, right) for other, _ in neighbours[label]]
        return float(np.average(places, weights=[weight for _, weight in neighbours[label]]))

    for index, row in enumerate(rows):
        spread(index, row)
    for _ in range(4):
        for index, row in enumerate(rows):
            spread(index, sorted(row, key=pull))
    return x


def _curve(source: Point, target: Point, port: str, width: float) -> list[Point]:
    (x0, y0), (x1, y1) = source, target
    if y1 - y0 < _ROW:  # Between a row and the MLP half a row away, which is entered from its side.
        start, end = (x0, y0 + NODE_HEIGHT / 2), (x1 + _PORTS.get(port, 0), y1 - NODE_HEIGHT / 2)
        if x1 > x0:
            return [start, (x0, y1), (x0, y1), (x1 - NODE_WIDTH / 2, y1)]
        return [(x0 - NODE_WIDTH / 2, y0), (end[0], y0), (end[0], y0), end]
    if x0 == x1 and y1 - y0 > 1.5 * _ROW:  # Around the nodes between them.
        side = x0 + NODE_WIDTH / 2
        out = side + min(8 + (y1 - y0) / 10, 1.3 * (width - side))
        return [(side, y0), (out, y0 + _ROW / 2), (out, y1 - _ROW / 2), (side, y1)]
    y0, y1, x1 = y0 + NODE_HEIGHT / 2, y1 - NODE_HEIGHT / 2, x1 + _PORTS.get(port, 0)
    rise = min((y1 - y0) / 2, _ROW / 2)
    return [(x0, y0), (x0, y0 + rise), (x1, y1 - rise), (x1, y1)]
