"""What all figures share: a canvas, colour-blind-safe colours, and text that is drawn as typed."""

from __future__ import annotations

import io
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure

# From Okabe and Ito's palette.
BLUE, GREY = "#0072B2", "#8A8A8A"
SERIES = (BLUE, "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text options under which `$` and `\\` are characters, not mathematics."""

_MARKS = {" ": "␣", "\n": "↵", "\t": "⇥"}
_FONTS = (
    *("DejaVu Sans Mono", "DejaVu Sans", "Noto Sans CJK JP", "Noto Sans CJK SC"),
    *("PingFang SC", "Microsoft YaHei", "Arial Unicode MS"),
)


class NotebookFigure(Figure):
    """Made without pyplot, which would keep every figure alive, yet shown in a notebook."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panels(ax: Any, count: int, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """The caller's axes, or a new row of them, each of `size` inches."""
    if ax is not None:
        figure = ax.figure
        while figure.figure is not figure:  # Out of any subfigure.
            figure = figure.figure
        return figure, [ax]
    figure = NotebookFigure(figsize=(size[0] * count, size[1]), dpi=130, layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def titled(name: str) -> str:
    return name.replace("_token", "-token").replace("_", " ").capitalize()


def shortened(name: str, length: int = 44) -> str:
    return name if len(name) <= length else "…" + name[1 - length :]


def visible(token: str) -> str:
    """Whitespace as marks, and as an escape any character that no installed font can draw."""
    drawable = _drawable()

    def shown(character: str) -> str:
        if character in _MARKS:
            return _MARKS[character]
        plain = character.isprintable() and ord(character) in drawable
        return character if plain else character.encode("unicode_escape").decode()

    spaces = len(token) - len(token.rstrip(" "))
    if spaces > 4:
        return visible(token.rstrip(" ")) + f"␣×{spaces}"
    return "".join(map(shown, token))


@cache
def token_fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [name for name in _FONTS if name in installed]


@cache
def _drawable() -> set[int]:
    paths = [
        font_manager.findfont(font_manager.FontProperties(family=[name])) for name in token_fonts()
    ]
    return {code for path in paths for code in font_manager.get_font(path).get_charmap()}
