"""What all figures share: a paper's sizes, and colours that colour-blind readers can tell apart."""

from __future__ import annotations

import io
from typing import Any, TypeAlias

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from circuit_probe.views.lettering import LITERAL, Style

Legend: TypeAlias = dict[str, Any]
"""What was drawn, by its meaning. A remark that stands alone has `None`."""

COLUMN, PAGE = 3.4, 6.9
"""The widths of a two-column paper, in inches. A figure of this width needs no scaling."""
TEXT, SMALL = 8, 7
"""Sizes of type, in points."""

# From Okabe and Ito's palette.
BLUE, RED, GREEN, PINK, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#8A8A8A"
SERIES = (BLUE, RED, GREEN, PINK, "#E69F00", "#56B4E9", "#000000")

INPUTS = {"q": ("query", GREEN), "k": ("key", BLUE), "v": ("value", RED)}
"""The name and colour of an edge into each input of a head."""
EDGES = {port: (f"into a {name}", colour) for port, (name, colour) in INPUTS.items()}
"""The same as a legend words them. The key "" is for a node that has only one input."""
EDGES[""] = ("into an MLP or logits", "#707070")
ROLES = {
    "previous_token": "#FBE3B0",
    "duplicate_token": "#E5D8F2",
    "induction": "#C9E5F6",
    "inhibition": "#F7F3B5",
    "mover": "#C5EBD5",
    "suppressor": "#F6C3BB",
    "": "#F2F2F2",
}
"""The fill of a node's box, by its role."""


class PaperFigure(Figure):
    """A figure that shows itself in a notebook without pyplot, which would keep it alive."""

    def savefig(self, *args: Any, **options: Any) -> None:
        # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panel(ax: Axes | None, size: tuple[float, float], title: str = "") -> tuple[Figure, Axes]:
    """The caller's axes, or those of a new figure of `size` inches."""
    figure, (axis,) = panels(ax, size)
    entitle(axis, title)
    return figure, axis


def panels(
    ax: Axes | None, size: tuple[float, float], n: int = 1, columns: int = 1, **grid: Any
) -> tuple[Figure, list[Axes]]:
    """The same for `n` axes, row after row. `size` is the width, and the height of one row."""
    if ax is not None:
        owner: Any = ax.figure
        return owner.figure, [ax]  # A subfigure's `figure` is the whole one.
    rows = -(-n // columns)
    figure = PaperFigure(figsize=(size[0], rows * size[1]), dpi=170, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **grid).flat)
    for index, axis in enumerate(axes):
        restyle(axis)
        axis.set_visible(index < n)
    return figure, axes[:n]


def restyle(axis: Axes) -> None:
    """Give axes a paper's small type and thin lines."""
    axis.tick_params(labelsize=SMALL, length=2, pad=2, width=0.6)
    for side in (axis.xaxis, axis.yaxis):
        side.label.set(size=TEXT, **LITERAL)
        side.get_offset_text().set_fontsize(SMALL)
    axis.spines[:].set_linewidth(0.6)
    axis.spines[["top", "right"]].set_visible(False)


def entitle(axis: Axes, title: str) -> None:
    """A long title ends at the right of the axes, and wraps, so that it is never cut off."""
    room = 80 if axis.bbox.width > 4 * axis.figure.dpi else 32  # Characters, beside long labels.
    long = max(map(len, title.split("\n"))) > room
    place: Style = {"x": 1, "ha": "right"} if long else {"x": 0.5}
    axis.set_title(title, size=TEXT, pad=4, wrap=long, **place, **LITERAL)


def entitle_all(figure: Figure, title: str) -> None:
    if title:
        figure.suptitle(title, size=TEXT + 1, wrap=True, **LITERAL)


def legend(figure: Figure, ax: Axes | None, entries: Legend, columns: int = 1) -> None:
    """Put a legend under a figure of ours, or inside the caller's axes."""
    if not entries:
        return
    below: Style = {"loc": "outside lower center", "ncols": columns}
    owner, place = (figure, below) if ax is None else (ax, {"edgecolor": "none"})
    place |= {"columnspacing": 1.1, "handlelength": 1.6, "handletextpad": 0.5, "labelspacing": 0.3}
    handles = [Line2D([], [], lw=0) if each is None else each for each in entries.values()]
    made = owner.legend(handles, list(entries), frameon=ax is not None, fontsize=SMALL, **place)
    for text in made.get_texts():
        text.set(**LITERAL)


def message(ax: Axes | None, text: str) -> Figure:
    """A figure of one sentence, in place of one that has nothing to show."""
    figure, axis = panel(ax, (COLUMN, 0.8))
    axis.set_axis_off()
    axis.text(0.5, 0.5, text, ha="center", va="center", wrap=True, size=TEXT, **LITERAL)
    if ax is None:
        figure.set_label("nothing")  # So that a page can leave it out.
    return figure
