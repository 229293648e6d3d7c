"""One prediction as a figure: the prompt along the bottom, layers upward, and the token on top.

All lengths here are in points.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Patch, PathPatch
from matplotlib.path import Path

from circuit_probe.viz.canvas import PAGE, SMALL, TEXT, LegendEntry, legend, panels
from circuit_probe.viz.lettering import LITERAL, Style, token_style, visible
from circuit_probe.viz.prediction_layout import (
    EDGE_COLOURS,
    LOGITS,
    OPPOSES,
    SUPPORTS,
    DrawnEdge,
    ExplanationLike,
    PredictionGrid,
    linked_edges,
    prediction_grid,
)

_USUAL_SIZE, _LEAST_SIZE = 16, 12
"""Nodes drawn without `detail`: more are hard to follow, and fewer may be needed to fit a page."""
_TYPE = 6.5
_CHARACTER = 0.61
"""The width of a character of the tokens' font, as a share of its size."""
_HEIGHT, _ROW, _GAP = 11.5, 19.0, 4.0
"""A node's height, the distance between rows, and the space between neighbours."""
_ROOMY = 190.0
"""A drawing that would be smaller than about this is spread out."""
_MARGIN = 20.0
"""On the left, for the layers' names."""
_LONGEST_TOKEN = 12
_N_PROMOTED = 3
_SOFT = "#666666"
_DASHES = (0, (2.5, 1.2))
_EDGE_NAMES = {
    "value": "flow through a head",
    "input": "other flow",
    "query": "steers a query",
    "key": "steers a key",
}


@dataclass
class _Box:
    x: float
    y: float
    width: float
    height: float = _HEIGHT


def draw_prediction(explanation: ExplanationLike, detail: bool, ax: Axes | None) -> Figure:
    """With `detail`, every node. Otherwise the strongest, as many as fit a paper's page."""
    edges, n_nodes = linked_edges(explanation), len(explanation.nodes)
    size = n_nodes if detail else min(n_nodes, _USUAL_SIZE)
    drawing = _Drawing(explanation, prediction_grid(explanation, edges, size))
    while not detail and drawing.width > 72 * PAGE - 8 and size > _LEAST_SIZE:
        size -= 1
        drawing = _Drawing(explanation, prediction_grid(explanation, edges, size))

    entries = _legend(drawing.grid, explanation.nodes.head(size), n_nodes)
    width = max(drawing.width, 300)
    columns = 4 if width > 400 else 3
    height = drawing.height / 72 + 0.135 * -(-len(entries) // columns) + 0.25
    figure, (axis,) = panels(ax, ((width + 8) / 72, height))
    spare = (width - drawing.width) / 2
    axis.set(xlim=(-spare, drawing.width + spare), ylim=(0, drawing.height))
    axis.set_axis_off()
    drawing.draw(axis)
    legend(figure, ax, entries, columns)
    return figure


class _Drawing:
    def __init__(self, explanation: ExplanationLike, grid: PredictionGrid) -> None:
        self.grid, self._nodes, self._attrs = grid, explanation.nodes, explanation.attrs
        self._tokens = [_token_text(token) for token in explanation.tokens["token"]]
        self._boxes: dict[int, _Box] = {}
        self._prompt: list[tuple[int | None, _Box]] = []
        self._row = min(max(_ROW, _ROOMY / (len(grid.rows) + 1)), 2 * _ROW)
        self._ends = [_MARGIN - _GAP] * (len(grid.rows) + 1)
        """How far each row is filled. The last is the prompt's."""
        for position in grid.columns:
            self._place_column(position)
        # A short prompt is spread out, which leaves room for its edges.
        stretch = min(max(1.0, _ROOMY * 1.3 / max(self._ends)), 2.0)
        for position, box in self._prompt:
            shift = (box.x - _MARGIN) * (stretch - 1)
            own = [] if position is None else [c.get(position, []) for _, c in grid.rows]
            for each in (box, *(self._boxes[row] for rows in own for row in rows)):
                each.x += shift
        left = (
            max(box.x + box.width / 2 for box in (*self._boxes.values(), self._prompt[-1][1]))
            + _GAP
        )

        self._promoted = {
            level: text
            for level, (_, cells) in enumerate(grid.rows)
            for row in cells.get(len(self._tokens) - 1, [])[-1:]
            if (text := self._promoted_by(row))
        }
        attrs = self._attrs
        rival = "the mean" if attrs["against"] is None else _quoted(attrs["against"])
        self._result = _quoted(attrs["token"]), f"{attrs['value']:+.2f} over {rival}"
        width = max(_width(self._result[0], TEXT + 2), _width(self._result[1], _TYPE)) + 8
        self._boxes[LOGITS] = _Box(left + 12, self._y(len(grid.rows)) + 12, width, 26)
        self._notes = left + 22
        notes = max((_width(text.ljust(8), _TYPE) for text in self._promoted.values()), default=0)
        self.width = max(self._notes + notes, left + 12 + width / 2) + 2
        self.height = self._boxes[LOGITS].y + 15

    def draw(self, axis: Axes) -> None:
        names = [name for name, _ in self.grid.rows]
        for level, name in enumerate(names):
            if name not in names[:level]:
                y = (self._y(level) + self._y(level + names.count(name) - 1)) / 2
                axis.text(0, y, name, va="center", size=SMALL, color=_SOFT)
        used = {position for _, cells in self.grid.rows for position in cells}
        for position, box in self._prompt:
            if position in used:
                top = max(i for i, (_, cells) in enumerate(self.grid.rows) if position in cells)
                column = (box.x, box.x), (box.y + box.height / 2, self._y(top))
                axis.add_line(Line2D(*column, color="#BBBBBB", lw=0.5, ls=":", zorder=0))
            self._draw_token(axis, position, box)
        for edge in self.grid.edges:
            path = Path(self._curve(edge), [Path.MOVETO, *[Path.CURVE4] * 3])
            axis.add_artist(PathPatch(path, fill=False, clip_on=False, **_line(edge)))
        for level, (_, cells) in enumerate(self.grid.rows):
            for row in (row for rows in cells.values() for row in rows):
                box = self._boxes[row]
                _draw_box(axis, box, self._fill(row), rounded=self._nodes["kind"][row] == "head")
                _write(axis, box.x, box.y, self._text(row), _TYPE)
            if level in self._promoted:
                text = self._promoted[level]
                _write(axis, self._notes, self._y(level), text, _TYPE, ha="left", color=_SOFT)
        if self._promoted:
            y = self._y(max(self._promoted)) + 9
            _write(axis, self._notes, y, "promotes", _TYPE, ha="left", style="italic")
        result = self._boxes[LOGITS]
        _draw_box(axis, result, "#FFF1D6")
        _write(axis, result.x, result.y + 5, self._result[0], TEXT + 2, weight="bold")
        _write(axis, result.x, result.y - 6.5, self._result[1], _TYPE)

    def _place_column(self, position: int | None) -> None:
        """Centre one position's nodes over its token, as far to the left as all of them fit."""
        token_width = _width("…" if position is None else self._tokens[position], SMALL)
        if position in self.grid.tokens:
            token_width = max(token_width, _width("+0.00", _TYPE)) + 4
        stacks = [
            [] if position is None else cells.get(position, []) for _, cells in self.grid.rows
        ]
        widths = [[_width(self._text(row), _TYPE) + 5 for row in rows] for rows in stacks]
        spans = {i: sum(each) + _GAP * (len(each) - 1) for i, each in enumerate(widths) if each}
        spans[len(stacks)] = token_width
        # Nodes may hang over the tokens beside theirs, but stay clear of other positions' nodes.
        clear = max(self._ends[:-1], default=0) if len(spans) > 1 else 0
        centre = max(clear, *(self._ends[i] + _GAP + span / 2 for i, span in spans.items()))
        token = _Box(centre, 12, token_width, 21)
        self._prompt.append((position, token))
        if position is not None and position in self.grid.tokens:
            self._boxes[self.grid.tokens[position]] = token
        for level, span in spans.items():
            self._ends[level] = centre + span / 2
        for level, rows in enumerate(stacks):
            x = centre - spans.get(level, 0) / 2
            for row, own in zip(rows, widths[level], strict=True):
                self._boxes[row] = _Box(x + own / 2, self._y(level), own)
                x += own + _GAP

    def _draw_token(self, axis: Axes, position: int | None, box: _Box) -> None:
        if position is None or position not in self.grid.tokens:
            text = "…" if position is None else self._tokens[position]
            _write(axis, box.x, box.y + 4, text, SMALL, color=_SOFT)
            return
        row = self.grid.tokens[position]
        _draw_box(axis, box, self._fill(row))
        _write(axis, box.x, box.y + 4, self._tokens[position], SMALL, weight="bold")
        _write(axis, box.x, box.y - 5, _signed(self._nodes["effect"][row]), _TYPE)

    def _curve(self, edge: DrawnEdge) -> list[tuple[float, float]]:
        source, target = self._boxes[edge.source], self._boxes[edge.target]
        # Each kind arrives at its own point, so that a query and a key do not hide each other.
        offset = {"query": 0.25, "key": -0.25}.get(edge.kind, 0) * target.width
        start = source.x, source.y + source.height / 2
        end = target.x + offset, target.y - target.height / 2
        rise = end[1] - start[1]
        if edge.target == LOGITS:
            start = source.x + source.width / 2 - 2, start[1] - 2
            return [
                start,
                (end[0], start[1] + min(8, rise / 3)),
                (end[0], start[1] + min(14, rise / 2)),
                end,
            ]
        if (
            rise > self._row
            and edge.source not in self.grid.tokens.values()
            and abs(end[0] - start[0]) < source.width / 2
        ):
            # It would pass behind the nodes between the two, so it goes round them.
            start = source.x - source.width / 2, source.y
            end = target.x - target.width / 2, target.y
            outside = min(start[0], end[0]) - min(8 + rise / 8, 24)
            return [start, (outside, start[1] + rise / 6), (outside, end[1] - rise / 6), end]
        bend = max(rise / 2, 9)
        return [start, (start[0], start[1] + bend), (end[0], end[1] - bend), end]

    def _promoted_by(self, row: int) -> str:
        """What a node at the last position promotes, if that is one of the two tokens."""
        tokens = list(self._nodes["promotes"][row])[:_N_PROMOTED]
        if {self._attrs["token"], self._attrs["against"]}.isdisjoint(tokens):
            return ""
        return ", ".join(
            dict.fromkeys(_token_text(token) for token in tokens if "\ufffd" not in token)
        )

    def _text(self, row: int) -> str:
        return f"{self._nodes['label'][row]} {_signed(self._nodes['effect'][row])}"

    def _fill(self, row: int) -> tuple[float, ...]:
        """Paler for a smaller effect."""
        effects = self._nodes["effect"]
        depth = 0.35 + 0.65 * (abs(effects[row]) / effects.abs().max()) ** 0.5
        full = np.array(to_rgb(SUPPORTS if effects[row] > 0 else OPPOSES))
        return tuple((1 - 1.5 * depth * (1 - full)).clip(0, 1))

    def _y(self, level: int) -> float:
        return 23 + self._row * (level + 1)


def _draw_box(axis: Axes, box: _Box, fill: str | tuple[float, ...], rounded: bool = False) -> None:
    corner = box.x - box.width / 2, box.y - box.height / 2
    shape = f"round,pad=0,rounding_size={box.height / 2 if rounded else 1.5}"
    style: Style = {"facecolor": fill, "edgecolor": "#555555", "linewidth": 0.5, "zorder": 2}
    axis.add_artist(FancyBboxPatch(corner, box.width, box.height, shape, clip_on=False, **style))


def _write(axis: Axes, x: float, y: float, text: str, size: float, **style: str) -> None:
    placed: Style = {"ha": "center", "va": "center_baseline", **token_style(), **LITERAL, **style}
    axis.text(x, y, text, size=size, **placed)


def _line(edge: DrawnEdge) -> Style:
    return {
        "color": EDGE_COLOURS[edge.kind],
        "lw": 0.3 + 2.2 * edge.strength,
        "alpha": 0.3 + 0.55 * edge.strength,
        "ls": _DASHES if edge.weight < 0 else "-",
    }


def _legend(grid: PredictionGrid, drawn: pd.DataFrame, n_nodes: int) -> list[LegendEntry]:
    fills = [
        (SUPPORTS, "effect: logits lost without it", 1),
        (OPPOSES, "works against the token", -1),
    ]
    entries: list[LegendEntry] = [
        (Patch(facecolor=fill, edgecolor="#555555", linewidth=0.5), name)
        for fill, name, sign in fills
        if (sign * drawn["effect"] > 0).any()
    ]
    entries += [
        (Line2D([], [], color=EDGE_COLOURS[kind], lw=1.5), name)
        for kind, name in _EDGE_NAMES.items()
        if any(edge.kind == kind for edge in grid.edges)
    ]
    if any(edge.weight < 0 for edge in grid.edges):
        entries.append((Line2D([], [], color=_SOFT, ls=_DASHES), "negative flow"))
    if len(drawn) < n_nodes:
        entries.append((Line2D([], [], lw=0), f"strongest {len(drawn)} of {n_nodes} nodes"))
    return entries


def _token_text(token: str) -> str:
    """A leading space is dropped, since the columns are spaced already."""
    text = visible(token[1:] if token[:1] == " " and token.strip() else token)
    return text if len(text) <= _LONGEST_TOKEN else text[: _LONGEST_TOKEN - 1] + "…"


def _quoted(token: str) -> str:
    return f'"{" " * token.startswith(" ") * bool(token.strip())}{_token_text(token)}"'


def _signed(number: float) -> str:
    return f"{number:+.{2 if abs(number) < 10 else 1}f}".replace("-", "−")


def _width(text: str, size: float) -> float:
    return _CHARACTER * size * sum(2 if ord(character) >= 0x2E80 else 1 for character in text)
