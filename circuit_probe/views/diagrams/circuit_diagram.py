"""`cp.plot_circuit`, and the diagram of every edge by layer. The other diagrams have own files."""

from __future__ import annotations

from typing import cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path

from circuit_probe.errors import InputError
from circuit_probe.views.canvas import (
    BLUE,
    COLUMN,
    EDGES,
    RED,
    ROLES,
    SMALL,
    LegendEntry,
    legend,
    message,
    panels,
    role_entries,
)
from circuit_probe.views.diagrams.diagram_layout import NODE_HEIGHT, NODE_WIDTH, Layout, lay_out
from circuit_probe.views.diagrams.drawing import drawing_figure
from circuit_probe.views.diagrams.group_diagram import group_drawing
from circuit_probe.views.diagrams.group_plan import has_groups
from circuit_probe.views.diagrams.induction_diagram import draw_induction
from circuit_probe.views.diagrams.prediction_layout import ExplanationLike, is_explanation
from circuit_probe.views.diagrams.prediction_plot import draw_prediction
from circuit_probe.views.drawable import InductionCircuitLike, TaskCircuitLike, is_induction_circuit
from circuit_probe.views.lettering import LITERAL, Style, plain
from circuit_probe.views.plots.facets import plain_table

_DASHES = (0, (2.5, 1.2))
# How a comparison words and draws an edge, by which of the two circuits has it.
_OWNERS: dict[str, tuple[str, Style]] = {
    "both": ("in both", {"color": "#404040"}),
    "first": ("only in the first", {"color": BLUE}),
    "second": ("only in the second", {"color": RED}),
}


def plot_circuit(
    circuit: TaskCircuitLike | InductionCircuitLike | ExplanationLike | pd.DataFrame,
    *,
    detail: bool = False,
    rejected: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Draw a circuit as a diagram, in which a wider arrow has a larger effect.

    A task's circuit is drawn as its groups, in columns by position over an example prompt. What
    matters in the model, but is not in the circuit, is drawn apart in dashed boxes.

    Args:
        circuit: The result of `cp.find_circuit`, `cp.find_induction_circuit`, `cp.read_circuit`,
            `cp.compare_circuits` or `cp.explain_prediction`. Or a table of edges, with `source`,
            `target` and, if they differ in strength, `effect`.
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
        compared = {"effect_first", "effect_second"} <= set(edges)
        return _draw_comparison(edges, ax) if compared else _draw_edges(edges, pd.DataFrame(), ax)
    if not isinstance(getattr(circuit, "edges", None), pd.DataFrame):
        raise InputError(
            "Expected the result of cp.find_circuit or cp.find_induction_circuit, not a "
            f"{type(circuit).__name__}. For a stored one, pass cp.read_circuit(path)."
        )
    if is_explanation(circuit):
        return draw_prediction(circuit, detail, ax)
    if is_induction_circuit(circuit):
        return draw_induction(circuit, rejected, ax)
    circuit = cast(TaskCircuitLike, circuit)
    if circuit.edges.empty:
        return message(ax, "No circuit was found, so there is none to draw.")
    if not detail and has_groups(circuit):
        return drawing_figure(group_drawing(circuit), ax)
    return _draw_edges(circuit.edges, circuit.nodes.set_index("label"), ax)


def _draw_edges(edges: pd.DataFrame, nodes: pd.DataFrame, ax: Axes | None) -> Figure:
    if "effect" in edges and edges["effect"].isna().all():  # As from another tool's file.
        edges = edges.drop(columns="effect")
    layout = lay_out(edges)
    styles = [
        _line(edge.input, edge.strength) | ({"ls": _DASHES} if edge.effect < 0 else {})
        for edge in layout.edges
    ]
    return _draw(layout, styles, nodes, _edge_entries(layout, edges), ax)


def _draw_comparison(table: pd.DataFrame, ax: Axes | None) -> Figure:
    """Two circuits as one diagram, coloured by which of them has each edge."""
    first, second = (
        table.get(f"in_{side}", table[f"effect_{side}"].notna()) for side in ("first", "second")
    )
    owners = pd.Series(np.select([first & second, first], ["both", "first"], "second"))
    sizes = table[["effect_first", "effect_second"]].astype(float).abs().max(axis=1)
    layout = lay_out(table.assign(effect=sizes if sizes.notna().any() else 1.0))
    owner_of = dict(zip(zip(table["source"], table["target"], strict=True), owners, strict=True))
    styles = [
        _line("", max(edge.strength, 0.15)) | _OWNERS[owner_of[edge.source, edge.target]][1]
        for edge in layout.edges
    ]
    entries: list[LegendEntry] = [
        (Line2D([], [], lw=1.5, **style), f"{words} ({(owners == owner).sum():,})")
        for owner, (words, style) in _OWNERS.items()
    ]
    if {"overlap", "chance"} <= set(table.attrs):
        overlap = f"overlap {table.attrs['overlap']:.2f}, by chance {table.attrs['chance']:.2f}"
        entries.append((Line2D([], [], lw=0), overlap))
    return _draw(layout, styles, pd.DataFrame(), entries + _cut_entry(layout, table), ax)


def _draw(
    layout: Layout,
    styles: list[Style],
    nodes: pd.DataFrame,
    entries: list[LegendEntry],
    ax: Axes | None,
) -> Figure:
    """`styles` has one for each of the layout's edges, and `entries` explains them."""
    roles = dict(nodes["role"].fillna("")) if "role" in nodes else {}
    positions = dict(nodes["position"].dropna()) if "position" in nodes else {}
    entries = role_entries(roles.values()) + entries
    columns = 2 if layout.width < 72 * COLUMN + 40 else 4
    height = layout.height / 72 + 0.135 * -(-len(entries) // columns) + 0.25
    figure, (axis,) = panels(ax, ((layout.width + 8) / 72, height))
    axis.set(xlim=(0, layout.width), ylim=(0, layout.height))
    axis.set_axis_off()
    for layer, y in layout.layers.items():
        axis.text(0, y, f"L{layer}", va="center", size=SMALL, color="#666666")
    for edge, style in zip(layout.edges, styles, strict=True):
        path = Path(edge.curve, [Path.MOVETO, *[Path.CURVE4] * 3])
        axis.add_artist(PathPatch(path, fill=False, clip_on=False, **style))
    for label, (x, y) in layout.nodes.items():
        _draw_node(axis, x, y, label, roles.get(label, ""), positions.get(label))
    legend(figure, ax, entries, columns)
    return figure


def _draw_node(
    axis: Axes, x: float, y: float, label: str, role: str, position: int | str | None
) -> None:
    corner = (x - NODE_WIDTH / 2, y - NODE_HEIGHT / 2)
    box: Style = {
        "facecolor": ROLES.get(role, ROLES[""]),
        "edgecolor": "#555555",
        "linewidth": 0.5,
        "zorder": 2,
    }
    axis.add_artist(
        FancyBboxPatch(corner, NODE_WIDTH, NODE_HEIGHT, "round,pad=0,rounding_size=3", **box)
    )
    centred = {"ha": "center", "va": "center", **LITERAL}
    axis.text(x, y + (-0.5 if position is None else 3), label, size=SMALL, **centred)
    if position is not None:
        axis.text(x, y - 4.5, plain(position, 11), size=6, color="#444444", **centred)


def _line(port: str, strength: float) -> Style:
    return {"color": EDGES[port][1], "lw": 0.2 + 3 * strength, "alpha": 0.2 + 0.75 * strength}


def _edge_entries(layout: Layout, edges: pd.DataFrame) -> list[LegendEntry]:
    used = {edge.input for edge in layout.edges}
    entries: list[LegendEntry] = [
        (Line2D([], [], color=colour, lw=1.5), name)
        for port, (name, colour) in EDGES.items()
        if port in used
    ]
    if "effect" in edges:
        top = abs(layout.edges[-1].effect)
        entries += [(Line2D([], [], **_line("", s)), f"effect {top * s**2:.2g}") for s in (1, 0.2)]
    if any(edge.effect < 0 for edge in layout.edges):
        entries.append((Line2D([], [], color="#666666", ls=_DASHES), "negative effect"))
    return entries + _cut_entry(layout, edges)


def _cut_entry(layout: Layout, edges: pd.DataFrame) -> list[LegendEntry]:
    cut = f"strongest {len(layout.edges)} of {len(edges):,}"
    return [(Line2D([], [], lw=0), cut)] if len(layout.edges) < len(edges) else []
