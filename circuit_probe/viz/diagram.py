"""The induction circuit as a diagram: sources on the left, induction heads on the right."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from circuit_probe.data.heads import parse_head
from circuit_probe.errors import InputError
from circuit_probe.viz.canvas import BLUE, GREY, LITERAL, panels, shortened

_FILLS = {"previous_token": "#FBE3B0", "induction": "#C9E5F6", "": "#EEEEEE"}
_NOTES = {"previous_token": "previous-token", "induction": "induction"}
_MOST_REJECTED = 24
_MOST_NUMBERED = 8
_DASHES = (0, (4, 3))


def plot_circuit(circuit: Any, *, ax: Any = None) -> Figure:
    """Verified edges are solid, and as wide as their `key_drop`. Rejected ones are dashed."""
    if not isinstance(getattr(circuit, "edges", None), pd.DataFrame):
        raise InputError(
            f"Expected the result of cp.find_induction_circuit, not a {type(circuit).__name__}."
        )
    heads, edges = circuit.heads.set_index("label"), circuit.edges
    previous = heads.index[heads["role"] == "previous_token"]
    sources = sorted(set(edges["source_label"]) or set(previous), key=parse_head)
    targets = list(heads.index[heads["role"] == "induction"])
    rows = max(len(sources), len(targets), 1)
    figure, (axis,) = panels(ax, 1, (7.2, 0.3 * rows + 1.3 if targets else 1.0))
    axis.set_axis_off()
    if not targets:
        model = shortened(circuit.heads.attrs.get("model", "This model"))
        text = f"{model} has no induction heads, so there is no circuit to draw."
        axis.text(0.5, 0.5, text, ha="center", va="center", wrap=True, **LITERAL)
        return figure

    axis.set(xlim=(-0.72, 1.62), ylim=(rows - 0.3, -1.3))
    left = _column(axis, heads, sources, rows, 0, "Sources tested")
    right = _column(axis, heads, targets, rows, 1, "Induction heads")
    verified, rejected = edges[edges["verified"]], edges[~edges["verified"]]
    drawn = (
        rejected if len(rejected) <= _MOST_REJECTED else rejected.drop_duplicates("source_label")
    )
    along = np.linspace(0, 1, 40)
    ease = along**2 * (3 - 2 * along)
    for edge in pd.concat([drawn, verified[::-1]]).itertuples():
        start, end = left[edge.source_label], right[edge.label]
        style = _solid(edge.key_drop) if edge.verified else _dashed()
        axis.plot(along, start + (end - start) * ease, **style)
        if edge.verified and len(verified) <= _MOST_NUMBERED and verified["label"].is_unique:
            box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            y = start + (end - start) * ease[35]
            axis.text(
                along[35], y, f"{edge.key_drop:.2f}", size=8, ha="center", va="center", bbox=box
            )

    widest = verified["key_drop"].max() if len(verified) else 0.1
    partial = (
        f" (strongest of each source; {len(rejected)} in all)" if drawn is not rejected else ""
    )
    handles = [
        Line2D([], [], label=f"verified (this width: key drop {widest:.2f})", **_solid(widest)),
        Line2D([], [], label=f"rejected{partial}", **_dashed()),
    ]
    shown = [
        handle for handle, some in zip(handles, (verified, rejected), strict=True) if len(some)
    ]
    axis.legend(
        handles=shown,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=2,
        frameon=False,
        fontsize=8,
    )
    return figure


def _column(
    axis: Any, heads: pd.DataFrame, labels: list[str], rows: int, x: int, title: str
) -> dict[str, float]:
    outward, side = (1, "left") if x else (-1, "right")
    axis.text(x, -1, title, ha=side, va="center", weight="bold", size=10)
    places = {label: (index + 0.5) * rows / len(labels) - 0.5 for index, label in enumerate(labels)}
    for label, y in places.items():
        role = heads.loc[label, "role"]
        box = {"boxstyle": "round,pad=0.3", "facecolor": _FILLS[role], "edgecolor": "#555555"}
        axis.text(x, y, label, ha=side, va="center", size=9, bbox=box, zorder=5)
        note = f"{_NOTES[role]} {heads.loc[label, role]:.2f}" if role else "no role"
        place = {"xytext": (46 * outward, 0), "textcoords": "offset points"}
        axis.annotate(note, (x, y), ha=side, va="center", size=8, color="#444444", **place)
    return places


def _solid(key_drop: float) -> dict[str, Any]:
    strength = min(1.0, 0.35 + 2 * key_drop)
    return {
        "color": BLUE,
        "linewidth": 0.5 + 5 * key_drop,
        "alpha": strength,
        "solid_capstyle": "butt",
    }


def _dashed() -> dict[str, Any]:
    return {"color": GREY, "linewidth": 0.7, "linestyle": _DASHES, "alpha": 0.7}
