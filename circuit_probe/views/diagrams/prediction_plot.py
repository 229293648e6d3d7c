"""One prediction as a figure: the prompt along the bottom, layers upward, and the token on top."""

from __future__ import annotations

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Patch, PathPatch
from matplotlib.path import Path

from circuit_probe.views.canvas import PAGE, SMALL, LegendEntry, legend, panels
from circuit_probe.views.diagrams.prediction_geometry import (
    RESULT_TYPE,
    TOKEN_TYPE,
    TYPE,
    PredictionGeometry,
    TextBox,
    text_width,
)
from circuit_probe.views.diagrams.prediction_layout import (
    EDGE_STYLES,
    LOGITS,
    OPPOSES,
    SUPPORTS,
    USUAL_SIZE,
    ExplanationLike,
    PredictionGrid,
    linked_edges,
    prediction_grid,
)
from circuit_probe.views.lettering import Style, token_style

_LEAST_SIZE = 12
"""To fit a page, a figure is cut to as few nodes as this."""
_NARROWEST = 330
"""In points. The legend needs this much."""
_SOFT = "#666666"
_DASHES = (0, (2.5, 1.2))


def draw_prediction(explanation: ExplanationLike, detail: bool, ax: Axes | None) -> Figure:
    """With `detail`, every node. Otherwise the strongest, as many as fit a paper's page."""
    edges, n_nodes = linked_edges(explanation), len(explanation.nodes)
    size = n_nodes if detail else min(n_nodes, USUAL_SIZE)
    while True:
        geometry = PredictionGeometry(explanation, prediction_grid(explanation, edges, size))
        notes, notes_at = geometry.promoted(), geometry.boxes[LOGITS].x + 10
        longest = max((text_width(text.ljust(8), TYPE) for text in notes.values()), default=0)
        used = max(geometry.width, notes_at + longest + 2)
        if detail or used <= 72 * PAGE - 8 or size <= _LEAST_SIZE:
            break
        size -= 1

    entries = _legend(geometry.grid, explanation.nodes.head(size), n_nodes)
    width = max(used, _NARROWEST)
    columns = 4 if width > 420 else 3
    height = geometry.height / 72 + 0.135 * -(-len(entries) // columns) + 0.25
    figure, (axis,) = panels(ax, ((width + 8) / 72, height))
    axis.set(xlim=((used - width) / 2, (used + width) / 2), ylim=(0, geometry.height))
    axis.set_axis_off()
    _draw(axis, geometry, explanation.nodes)
    for y, text in notes.items():
        _write(axis, notes_at, y, text, TYPE, ha="left", color=_SOFT)
    if notes:
        _write(axis, notes_at, max(notes) + 9, "promotes", TYPE, ha="left", style="italic")
    legend(figure, ax, entries, columns)
    return figure


def _draw(axis: Axes, geometry: PredictionGeometry, nodes: pd.DataFrame) -> None:
    for name, y in geometry.layers().items():
        axis.text(0, y, name, va="center", size=SMALL, color=_SOFT)
    for token, *above in geometry.columns:
        if above:
            guide = (token.x, token.x), (token.y + token.height / 2, above[-1].y)
            axis.add_line(Line2D(*guide, color="#F0F0F0", lw=5, zorder=0, solid_capstyle="butt"))
        if not token.fill:
            _write(axis, token.x, token.y + 4, token.title, TOKEN_TYPE, color=_SOFT)
    for edge in geometry.grid.edges:
        path = Path(geometry.curve(edge), [Path.MOVETO, *[Path.CURVE4] * 3])
        line: Style = {"color": EDGE_STYLES[edge.kind][1], "lw": edge.width, "alpha": edge.opacity}
        line["ls"] = _DASHES if edge.weight < 0 else "-"
        axis.add_artist(PathPatch(path, fill=False, clip_on=False, **line))
    for row, box in geometry.boxes.items():
        _draw_box(axis, box, rounded=row != LOGITS and nodes["kind"][row] == "head")
        if box.title:
            size = RESULT_TYPE if row == LOGITS else TOKEN_TYPE
            _write(axis, box.x, box.y + box.height / 5.25, box.title, size, weight="bold")
        _write(axis, box.x, box.y - bool(box.title) * box.height / 4, box.text, TYPE)


def _draw_box(axis: Axes, box: TextBox, rounded: bool) -> None:
    corner = box.x - box.width / 2, box.y - box.height / 2
    shape = f"round,pad=0,rounding_size={box.height / 2 if rounded else 1.5}"
    style: Style = {"facecolor": box.fill, "edgecolor": "#555555", "linewidth": 0.5, "zorder": 2}
    axis.add_artist(FancyBboxPatch(corner, box.width, box.height, shape, clip_on=False, **style))


def _write(axis: Axes, x: float, y: float, text: str, size: float, **style: str) -> None:
    placed: Style = {"ha": "center", "va": "center_baseline", **token_style(), **style}
    axis.text(x, y, text, size=size, **placed)


def _legend(grid: PredictionGrid, drawn: pd.DataFrame, n_nodes: int) -> list[LegendEntry]:
    fills = [(SUPPORTS, "effect: logits lost without it", 1), (OPPOSES, "works against it", -1)]
    entries: list[LegendEntry] = [
        (Patch(facecolor=fill, edgecolor="#555555", linewidth=0.5), name)
        for fill, name, sign in fills
        if (sign * drawn["effect"] > 0).any()
    ]
    entries += [
        (Line2D([], [], color=colour, lw=1.5), name)
        for kind, (name, colour) in EDGE_STYLES.items()
        if any(edge.kind == kind for edge in grid.edges)
    ]
    if any(edge.weight < 0 for edge in grid.edges):
        entries.append((Line2D([], [], color=_SOFT, ls=_DASHES), "negative flow"))
    kinds = [kind for kind in ("head", "neuron", "feature") if (drawn["kind"] == kind).any()]
    if kinds:
        entries.append((Line2D([], [], lw=0), ", ".join(f"{k[0].upper()}: {k}" for k in kinds)))
    if len(drawn) < n_nodes:
        entries.append((Line2D([], [], lw=0), f"strongest {len(drawn)} of {n_nodes} nodes"))
    return entries
