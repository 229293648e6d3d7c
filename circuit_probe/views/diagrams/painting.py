"""`cp.plot_circuit`, and the one painter of a drawing as a figure. A page paints the same one."""

from __future__ import annotations

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon, Rectangle
from matplotlib.path import Path
from matplotlib.patheffects import withStroke

from circuit_probe.errors import InputError
from circuit_probe.views.canvas import PaperFigure, message, panels
from circuit_probe.views.diagrams.edges import comparison_drawing, edge_drawing
from circuit_probe.views.diagrams.groups import group_drawing, has_groups
from circuit_probe.views.diagrams.induction import has_diagram, induction_drawing
from circuit_probe.views.diagrams.prediction import prediction_drawing
from circuit_probe.views.diagrams.shapes import SOFT_INK, Drawing
from circuit_probe.views.facets import ResultLike, plain_table, was_estimated
from circuit_probe.views.lettering import LITERAL, Style, font, plain


def plot_circuit(
    circuit: ResultLike | pd.DataFrame,
    *,
    detail: bool = False,
    rejected: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Draw a circuit as a diagram, in which a wider arrow has a larger effect.

    A task's circuit is drawn as its groups, in columns by position over an example prompt. What
    matters in the model, but is not in the circuit, is drawn apart in dashed boxes. If several
    seeds were searched, an arrow is paler where fewer of them chose it.

    Args:
        circuit: The result of `cp.find_circuit`, `cp.find_induction_circuit`, `cp.read_circuit`,
            `cp.compare_circuits` or `cp.explain_prediction`. Or a table of edges, with `source`,
            `target` and, if they differ in strength, `effect` or `rank`.
        detail: Draw every node and edge of a task's circuit, by layer, instead of its groups.
            For a prediction, draw all of its nodes, and not only the strongest.
        rejected: Also draw the edges that failed an induction circuit's tests.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> edges = cp.score_edges("toy-2l", cp.make_task("induction", "toy-2l", n=4))
        >>> cp.plot_circuit(edges.head(6)).savefig("circuit.pdf")
    """
    if isinstance(circuit, pd.DataFrame):
        edges = plain_table(circuit, ["source", "target"], "cp.score_edges")
        if was_estimated(edges):
            edges = edges.assign(exact=False)
        compared = {"effect_first", "effect_second"} <= set(edges)
        return paint(comparison_drawing(edges) if compared else edge_drawing(edges), ax)
    result: Any = circuit
    kind = getattr(result, "kind", None)
    if kind == "prediction":
        return paint(prediction_drawing(result, detail), ax)
    if kind == "induction":
        if has_diagram(result.heads):
            return paint(induction_drawing(result, rejected), ax)
        model = plain(result.heads.attrs.get("model", "This model"))
        return message(ax, f"{model} has no induction heads, so there is no circuit to draw.")
    if kind != "circuit":
        raise InputError(
            f"A {type(result).__name__} has no diagram. cp.plot draws any result, and "
            "cp.read_circuit(path) reads a stored one."
        )
    if result.edges.empty:
        return message(ax, "No circuit was found, so there is none to draw.")
    if has_groups(result) and not detail:
        return paint(group_drawing(result, on_paper=True), ax)
    return paint(edge_drawing(result.edges, result.nodes), ax)


def paint(drawing: Drawing, ax: Axes | None) -> Figure:
    """At its own size; or in the caller's axes, scaled to fit them, lettering and all."""
    width, height = drawing.width / 72, (drawing.top - drawing.bottom) / 72
    axis = PaperFigure((width, height), dpi=170).add_axes((0, 0, 1, 1)) if ax is None else ax
    figure, _ = panels(axis, (0, 0))
    room = axis.get_window_extent()
    scale = round(min(room.width / width, room.height / height) / figure.dpi, 3)
    axis.set(xlim=(0, drawing.width), ylim=(drawing.bottom, drawing.top), aspect="equal")
    axis.set_axis_off()

    for band in drawing.bands:
        corner = (band.left, band.top - band.height)
        axis.add_artist(Rectangle(corner, band.width, band.height, color=band.fill, lw=0, zorder=0))
    for arrow in drawing.arrows:
        path = Path(arrow.curve, [Path.MOVETO, *[Path.CURVE4] * 3])
        ink: Style = {"color": arrow.colour, "alpha": arrow.opacity}
        line: Style = {"lw": arrow.width * scale, "ls": (0, (2.5, 1.2)) if arrow.dashed else "-"}
        axis.add_artist(PathPatch(path, fill=False, **ink, **line))
        if len(arrow.head):
            axis.add_artist(Polygon(arrow.head, lw=0, **ink))
    for box in drawing.boxes:
        corner, shape = (box.left, box.top - box.height), f"round,pad=0,rounding_size={box.radius}"
        edge: Style = {"ec": SOFT_INK, "lw": 0.5 * scale, "ls": (0, (4, 3)) if box.dashed else "-"}
        frame = FancyBboxPatch(corner, box.width, box.height, shape, fc=box.fill, zorder=2, **edge)
        axis.add_artist(frame)
    marks = [arrow.mark for arrow in drawing.arrows if arrow.mark]
    for words in [
        *drawing.words,
        *marks,
        *(w for box in drawing.boxes for w in box.placed_lines()),
    ]:
        style: Style = {"size": words.size * scale, "color": words.colour, "zorder": 4, **LITERAL}
        style |= font(words.bold, words.mono) | {"ha": "left" if words.left else "center"}
        halo = [withStroke(linewidth=2.5 * scale, foreground="white")] * words.halo
        axis.text(words.x, words.baseline, words.text, path_effects=halo, **style)
    return figure
