"""A drawing as plain shapes, which a figure and a page both show. Units are points, and y is up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon, Rectangle
from matplotlib.path import Path
from matplotlib.patheffects import withStroke
from matplotlib.textpath import text_to_path

from circuit_probe.views.canvas import PaperFigure, panels
from circuit_probe.views.lettering import LITERAL, Style, token_fonts

INK, SOFT_INK, BAND = "#1C1C1C", "#555555", "#F6F6F6"


@dataclass
class Words:
    """One line of text. `y` is its middle, and so is `x` unless it is `left`-aligned."""

    text: str
    x: float = 0
    y: float = 0
    size: float = 6
    colour: str = INK
    bold: bool = False
    mono: bool = False
    left: bool = False

    @property
    def width(self) -> float:
        return _width(self.text, self.bold, self.mono) * self.size


@dataclass
class Box:
    """`x` and `y` are its middle. `group` or `node` is what a click on it opens, in a page."""

    x: float
    y: float
    width: float
    height: float
    fill: str = "white"
    dashed: bool = False
    lines: list[Words] = field(default_factory=list)
    """Their coordinates are from the middle of the box."""
    group: str = ""
    node: str = ""

    @property
    def top(self) -> float:
        return self.y + self.height / 2


@dataclass
class Arrow:
    curve: Float[np.ndarray, "4 2"]
    """The points of a cubic Bézier curve. It ends at the base of the arrowhead."""
    head: Float[np.ndarray, "3 2"]
    colour: str
    width: float
    dashed: bool = False
    mark: Words | None = None
    source: str = ""
    target: str = ""
    title: str = ""
    """What a page says when the arrow is pointed at."""


@dataclass
class Drawing:
    width: float
    height: float
    bands: list[Box]
    """Shaded areas behind everything else."""
    arrows: list[Arrow]
    boxes: list[Box]
    words: list[Words]


def wrapped(words: Iterable[str], width: float, size: float = 6, bold: bool = False) -> list[str]:
    """Lines no wider than `width`. A word that is wider by itself is cut short."""
    lines: list[str] = []
    for word in words:
        while len(word) > 2 and _width(word, bold, False) * size > width:
            word = word[:-2] + "…"
        if lines and _width(f"{lines[-1]} {word}", bold, False) * size <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def drawing_figure(drawing: Drawing, ax: Axes | None) -> Figure:
    """At its own size; or in the caller's axes, scaled to fit them, lettering and all."""
    if ax is None:
        figure: Figure = PaperFigure(figsize=(drawing.width / 72, drawing.height / 72), dpi=170)
        axis = figure.add_axes((0, 0, 1, 1))
    else:
        figure, (axis,) = panels(ax, (0, 0))
    room = axis.get_window_extent()
    scale = round(
        min(room.width / drawing.width, room.height / drawing.height) * 72 / figure.dpi, 3
    )
    axis.set(xlim=(0, drawing.width), ylim=(0, drawing.height), aspect="equal")
    axis.set_axis_off()

    def write(words: Words, x: float = 0, y: float = 0, **extra: object) -> None:
        style: Style = {"size": words.size * scale, "color": words.colour, "zorder": 4, **extra}
        style |= {"ha": "left" if words.left else "center", "va": "baseline", **LITERAL}
        style |= _font(words.bold, words.mono)
        axis.text(x + words.x, y + words.y - 0.35 * words.size, words.text, **style)

    for band in drawing.bands:
        corner = (band.x - band.width / 2, band.y - band.height / 2)
        axis.add_artist(Rectangle(corner, band.width, band.height, color=band.fill, lw=0, zorder=0))
    for arrow in drawing.arrows:
        path = Path(arrow.curve, [Path.MOVETO, *[Path.CURVE4] * 3])
        line: Style = {"lw": arrow.width * scale, "ls": (0, (2.5, 1.2)) if arrow.dashed else "-"}
        axis.add_artist(PathPatch(path, fill=False, color=arrow.colour, **line))
        axis.add_artist(Polygon(arrow.head, color=arrow.colour, lw=0))
        if arrow.mark:
            write(arrow.mark, path_effects=[withStroke(linewidth=2.5 * scale, foreground="white")])
    for box in drawing.boxes:
        corner = (box.x - box.width / 2, box.y - box.height / 2)
        edge: Style = {"fc": box.fill, "ec": SOFT_INK, "lw": 0.5 * scale, "zorder": 2}
        edge["ls"] = (0, (4, 3)) if box.dashed else "-"
        rounded = "round,pad=0,rounding_size=2.5"
        axis.add_artist(FancyBboxPatch(corner, box.width, box.height, rounded, **edge))
        for words in box.lines:
            write(words, box.x, box.y)
    for words in drawing.words:
        write(words)
    return figure


def _font(bold: bool, mono: bool) -> Style:
    """DejaVu comes with matplotlib, so text has the same width on every machine."""
    family = token_fonts() if mono else ["DejaVu Sans", *token_fonts()]
    return {"family": family, "weight": "bold" if bold else "normal"}


@lru_cache(4096)
def _width(text: str, bold: bool, mono: bool) -> float:
    """At a size of one point."""
    font = FontProperties(size=1, **_font(bold, mono))
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
