"""The words, boxes and arrows of a diagram. Lengths are in points, and y is up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from circuit_probe.views.lettering import text_width

INK, SOFT_INK = "#1C1C1C", "#555555"
LEADING = 1.27
"""From one line of text to the next, as a multiple of the size of its type."""

Points: TypeAlias = Float[np.ndarray, "... 2"]


@dataclass
class Words:
    """One line of text. `y` is its middle, and so is `x` unless it is `left`-aligned."""

    text: str
    size: float = 6
    colour: str = INK
    bold: bool = False
    mono: bool = False
    left: bool = False
    halo: bool = False
    """Whether it has a white outline, to be read over an arrow."""
    x: float = 0
    y: float = 0

    @property
    def width(self) -> float:
        return text_width(self.text, self.bold, self.mono) * self.size

    @property
    def baseline(self) -> float:
        return self.y - 0.35 * self.size


@dataclass(eq=False)
class Box:
    """Some lines of text in a frame, which fits them unless it is given a size."""

    lines: list[Words] = field(default_factory=list)
    fill: str = "white"
    """With none, the text stands alone."""
    column: int | None = None
    """The index of the token that it stands over. With none, it goes near its neighbours."""
    key: str = ""
    kind: str = ""
    """In a page, a click on it opens the `"group"` or the `"node"` that `key` names."""
    title: str = ""
    """What a page says when it is pointed at."""
    dashed: bool = False
    strongest: bool = False
    """Whether a narrow page opens on it."""
    radius: float = 2.5
    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0
    """`x` and `y` are its middle."""

    def __post_init__(self) -> None:
        self.width = max([self.width, *(words.width + 6 for words in self.lines)])
        self.height = max(self.height, sum(LEADING * words.size for words in self.lines) + 4)

    @property
    def left(self) -> float:
        return self.x - self.width / 2

    @property
    def top(self) -> float:
        return self.y + self.height / 2

    def placed_lines(self) -> list[Words]:
        y = self.y + sum(LEADING * words.size for words in self.lines) / 2
        for words in self.lines:
            words.x, words.y = self.x, y - LEADING * words.size / 2
            y -= LEADING * words.size
        return self.lines


@dataclass(eq=False)
class Arrow:
    colour: str
    width: float = 1.5
    opacity: float = 1
    dashed: bool = False
    source: Box = field(default_factory=Box)
    target: Box = field(default_factory=Box)
    input: str = ""
    """`"query"`, `"key"` or `"value"`, where it feeds one of a head's inputs."""
    title: str = ""
    curve: Points = field(default_factory=lambda: np.empty((0, 2)))
    """The four points of a cubic Bézier curve."""
    head: Points = field(default_factory=lambda: np.empty((0, 2)))
    """The three corners of its arrowhead, if it has one."""
    mark: Words | None = None


@dataclass
class Drawing:
    """Shapes in their places, in the order in which a figure or a page paints them."""

    width: float
    bottom: float
    top: float
    bands: list[Box]
    arrows: list[Arrow]
    boxes: list[Box]
    words: list[Words]

    def packed(self) -> dict[str, Any]:
        """As JSON for a page's script, with y downwards and no field that is at its default."""

        def ends(arrow: Arrow) -> dict[str, str]:
            return {"source": arrow.source.key, "target": arrow.target.key}

        def along(points: Points) -> str:
            return " ".join(f"{x:.1f} {self.top - y:.1f}" for x, y in points)

        def words(each: Words, **more: str) -> dict[str, Any]:
            return _brief(vars(each) | more | {"y": self.top - each.baseline})

        def box(each: Box) -> dict[str, Any]:
            lines = list(map(words, each.placed_lines()))
            return _brief(vars(each) | {"x": each.left, "y": self.top - each.top, "words": lines})

        def arrow(each: Arrow) -> dict[str, Any]:
            path = f"M{along(each.curve[:1])}C{along(each.curve[1:])}"
            return _brief(vars(each) | ends(each) | {"path": path, "head": along(each.head)})

        marks = [words(each.mark, **ends(each)) for each in self.arrows if each.mark]
        return {
            "width": round(float(self.width), 2),
            "height": round(float(self.top - self.bottom), 2),
            "bands": list(map(box, self.bands)),
            "arrows": list(map(arrow, self.arrows)),
            "boxes": list(map(box, self.boxes)),
            "words": [*map(words, self.words), *marks],
        }


def wrapped(words: Iterable[str], width: float, **style: Any) -> list[Words]:
    """Lines no wider than `width`. A word that is wider by itself is cut short."""
    lines: list[Words] = []
    for word in words:
        while len(word) > 2 and Words(word, **style).width > width:
            word = word[:-2] + "…"
        if lines and Words(f"{lines[-1].text} {word}", **style).width <= width:
            lines[-1].text += f" {word}"
        else:
            lines.append(Words(word, **style))
    return lines


def _brief(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: round(float(value), 2) if isinstance(value, float) else value
        for name, value in fields.items()
        if name not in ("lines", "column", "curve", "mark", "input")
        and (value or name in ("x", "y", "words", "text"))
    }
