"""Where each box, word and curve of one prediction goes, for the figure and the page alike.

Lengths are in points, and y is up. All text is in a font of fixed width, so that it can be measured
here and still fit in a browser.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_hex, to_rgb

from circuit_probe.views.diagrams.prediction_layout import (
    LOGITS,
    OPPOSES,
    SUPPORTS,
    DrawnEdge,
    ExplanationLike,
    PredictionGrid,
)
from circuit_probe.views.lettering import visible

TYPE, TOKEN_TYPE, RESULT_TYPE = 6.5, 7, 10
"""The sizes of a node's text, of a token of the prompt, and of the predicted token."""

_CHARACTER = 0.61
"""The width of a character, as a share of the size of its type."""
_HEIGHT, _ROW, _GAP = 11.5, 19.0, 4.0
"""A node's height, the least distance between rows, and the space between neighbours."""
_ROOMY_WIDTH, _ROOMY_HEIGHT = 330.0, 190.0
"""Nodes that would take less room than this are spread out, which leaves room for their edges."""
_MARGIN = 20.0
"""On the left, for the layers' names."""
_LONGEST_TOKEN = 12
_N_PROMOTED = 3


@dataclass
class TextBox:
    """`x` and `y` are its middle."""

    x: float
    y: float
    width: float
    height: float
    text: str
    title: str = ""
    """A token, written in bold over the text."""
    fill: str = ""
    """Empty for a word of the prompt that is no node."""


class PredictionGeometry:
    def __init__(self, explanation: ExplanationLike, grid: PredictionGrid) -> None:
        self.grid, self._attrs = grid, explanation.attrs
        self._nodes = explanation.nodes.to_dict("list")
        self._largest = max(map(abs, self._nodes["effect"]), default=0)
        self._tokens = [_token_text(token) for token in explanation.tokens["token"]]
        self._row = min(max(_ROW, _ROOMY_HEIGHT / (len(grid.rows) + 1)), 2 * _ROW)
        self.boxes: dict[int, TextBox] = {}
        """By row in `.nodes`, with `LOGITS` for the prediction."""
        self._filled = [_MARGIN - _GAP] * (len(grid.rows) + 1)
        """How far to the right each row is filled. The last is the prompt's."""
        self.columns = [self._place_column(position) for position in grid.columns]
        """Each column's boxes: its token, and then its nodes from the bottom."""
        stretch = min(max(1.0, _ROOMY_WIDTH / max(self._filled)), 2.0)
        for column in self.columns:
            shift = (column[0].x - _MARGIN) * (stretch - 1)
            for box in column:
                box.x += shift

        right = max(box.x + box.width / 2 for column in self.columns for box in column)
        attrs = self._attrs
        rival = "the mean" if attrs["against"] is None else _quoted(attrs["against"])
        token, lead = _quoted(attrs["token"]), f"{_signed(attrs['value'])} over {rival}"
        width = max(text_width(token, RESULT_TYPE), text_width(lead, TYPE)) + 8
        result = TextBox(right + 16, self.y(len(grid.rows)) + 12, width, 26, lead, token, "#FFF1D6")
        self.boxes[LOGITS] = result
        self.width, self.height = result.x + width / 2 + 2, result.y + 15

    def y(self, level: int) -> float:
        return 23 + self._row * (level + 1)

    def layers(self) -> dict[str, float]:
        """The height at which each layer's name is written."""
        names = [name for name, _ in self.grid.rows]
        levels = {name: [i for i, each in enumerate(names) if each == name] for name in names}
        return {name: (self.y(own[0]) + self.y(own[-1])) / 2 for name, own in levels.items()}

    def promoted(self) -> dict[float, str]:
        """By height, what the last node of a row promotes, if that includes either token."""
        found = {}
        for level, (_, cells) in enumerate(self.grid.rows):
            for row in cells.get(len(self._tokens) - 1, [])[-1:]:
                tokens = list(self._nodes["promotes"][row])[:_N_PROMOTED]
                if self._attrs["token"] in tokens or self._attrs["against"] in tokens:
                    whole = (_token_text(token) for token in tokens if "\ufffd" not in token)
                    found[self.y(level)] = ", ".join(dict.fromkeys(whole))
        return found

    def curve(self, edge: DrawnEdge) -> list[tuple[float, float]]:
        """The four points of a Bézier curve."""
        source, target = self.boxes[edge.source], self.boxes[edge.target]
        # Each kind arrives at its own point, so that a query and a key do not hide each other.
        offset = {"query": 0.25, "key": -0.25}.get(edge.kind, 0)
        x0, y0 = source.x, source.y + source.height / 2
        x1, y1 = target.x + offset * target.width, target.y - target.height / 2
        rise, side = y1 - y0, (target.x - target.width / 2, target.y - offset * target.height)
        if edge.target == LOGITS:
            start = x0 + source.width / 2 - 2, y0 - 2
            return [start, (x1, y0 + min(6, rise / 3)), (x1, y0 + min(12, rise / 2)), (x1, y1)]
        # Curves keep to the sides, so as not to pass behind the other nodes of a column.
        if side[0] > x0 + source.width / 2 + _GAP and self._is_first_abreast(target):
            if not source.title:
                start = x0 + source.width / 2, source.y
                middle = (start[0] + side[0]) / 2
                return [start, (middle, start[1]), (middle, side[1]), side]
            if not self._has_box_between(source, target):
                return [(x0, y0), (x0, y0 + rise * 0.7), ((x0 + side[0]) / 2, side[1]), side]
        if abs(x1 - x0) < source.width / 2 and self._has_box_between(source, target):
            start = (
                (x0 - source.width / 4, y0) if source.title else (x0 - source.width / 2, source.y)
            )
            outside = min(start[0], side[0]) - min(8 + rise / 8, 24)
            return [start, (outside, start[1] + rise / 6), (outside, side[1] - rise / 6), side]
        bend = max(rise / 2, 9)
        return [(x0, y0), (x0, y0 + bend), (x1, y1 - bend), (x1, y1)]

    def _is_first_abreast(self, box: TextBox) -> bool:
        """Whether nothing touches its left side."""
        return not any(
            other.y == box.y and 0 < box.x - other.x < (box.width + other.width) / 2 + 2 * _GAP
            for other in self.boxes.values()
        )

    def _has_box_between(self, low: TextBox, high: TextBox) -> bool:
        return any(
            low.y < other.y < high.y and abs(other.x - low.x) < other.width / 2 + _GAP
            for other in self.boxes.values()
        )

    def _place_column(self, position: int | None) -> list[TextBox]:
        """Centre one position's nodes over its token, as far to the left as all of them fit."""
        text = "…" if position is None else self._tokens[position]
        token = TextBox(0, 12, text_width(text, TOKEN_TYPE), 21, "", text)
        if position is not None and position in self.grid.tokens:
            row = self.grid.tokens[position]
            token.text, token.fill = _signed(self._nodes["effect"][row]), self._fill(row)
            token.width = max(token.width, text_width(token.text, TYPE)) + 4
            self.boxes[row] = token
        levels = {len(self.grid.rows): [token]}
        for level, (_, cells) in enumerate(self.grid.rows):
            if position is not None and position in cells:
                levels[level] = [self._node_box(row, level) for row in cells[position]]

        spans = {i: sum(box.width + _GAP for box in own) - _GAP for i, own in levels.items()}
        # Nodes may hang over the tokens beside theirs, but not under another position's nodes.
        clear = max(self._filled[:-1]) if len(levels) > 1 else 0
        centre = max(clear, *(self._filled[i] + _GAP + span / 2 for i, span in spans.items()))
        for level, own in levels.items():
            left, self._filled[level] = centre - spans[level] / 2, centre + spans[level] / 2
            for box in own:
                box.x, left = left + box.width / 2, left + box.width + _GAP
        return [box for own in levels.values() for box in own]

    def _node_box(self, row: int, level: int) -> TextBox:
        text = f"{self._nodes['label'][row]} {_signed(self._nodes['effect'][row])}"
        width = text_width(text, TYPE) + 5
        self.boxes[row] = TextBox(0, self.y(level), width, _HEIGHT, text, fill=self._fill(row))
        return self.boxes[row]

    def _fill(self, row: int) -> str:
        """Paler for a smaller effect."""
        effects = self._nodes["effect"]
        depth = 0.4 + 1.3 * (abs(effects[row]) / self._largest) ** 0.5
        ink = 1 - np.array(to_rgb(SUPPORTS if effects[row] > 0 else OPPOSES))
        return to_hex(tuple((1 - depth * ink).clip(0, 1)))


def text_width(text: str, size: float) -> float:
    """Chinese and Japanese characters, and emoji, take two cells."""
    return _CHARACTER * size * sum(2 if ord(character) >= 0x2E80 else 1 for character in text)


def _token_text(token: str) -> str:
    """A leading space is dropped, since the columns are spaced already."""
    text = visible(token[1:] if token[:1] == " " and token.strip() else token)
    return text if len(text) <= _LONGEST_TOKEN else text[: _LONGEST_TOKEN - 1] + "…"


def _quoted(token: str) -> str:
    space = " " if token[:1] == " " and token.strip() else ""
    return f'"{space}{_token_text(token)}"'


def _signed(number: float) -> str:
    return f"{number:+.{2 if abs(number) < 10 else 1}f}".replace("-", "−")
