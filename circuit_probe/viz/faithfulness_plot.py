"""A circuit's curve of size against faithfulness, with its controls."""

from __future__ import annotations

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from circuit_probe.viz.canvas import BLUE, COLUMN, GREEN, GREY, RED, entitle, legend, panels
from circuit_probe.viz.facets import flat, subject
from circuit_probe.viz.marks import ERRORS, numbers

_CHECKS = {
    "circuit": ("the circuit", "*", "black", 8),
    "without_circuit": ("all edges but the circuit's", "X", RED, 5),
    "random": ("random, of its size", "s", GREEN, 7),
}


def plot_faithfulness(circuit: Any, *, ax: Any = None) -> Figure:
    """From the result of `cp.find_circuit`, or its `.curve` alone. Bars are standard errors."""
    given = circuit if isinstance(circuit, pd.DataFrame) else getattr(circuit, "curve", circuit)
    curve = flat(given, ["size", "faithfulness"], "cp.find_circuit").sort_values("size")
    figure, (axis,) = panels(ax, (COLUMN, 2.7))
    axis.axhline(1, color=GREY, linewidth=0.6)
    line = {"color": BLUE, "marker": "o", "markersize": 2.5, "linewidth": 1.1}
    entries = [(_points(axis, curve["size"], curve, line), "held-out faithfulness")]
    if "error" in curve:
        (errors,) = axis.plot(curve["size"], curve["error"], color=GREY, linestyle="--", lw=1)
        entries.append((errors, "mean error on a pair"))
    if given is not circuit and len(circuit.edges):
        for condition, row in circuit.checks.groupby("condition", sort=False):
            name, marker, colour, size = _CHECKS[condition]
            style = {"color": colour, "marker": marker, "markersize": size, "linestyle": ""}
            style["fillstyle"] = "none" if condition == "random" else "full"  # Both are near 0.
            entries.append((_points(axis, [len(circuit.edges)], row, style), name))
    if curve["size"].max() > 10 * max(curve["size"].min(), 1):
        axis.set_xscale("log" if curve["size"].min() > 0 else "symlog")
        axis.xaxis.set_minor_formatter(NullFormatter())
    else:
        axis.xaxis.get_major_locator().set_params(integer=True)
    axis.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axis.set(xlabel="Edges kept", ylabel="Share of the gap\n(± standard error)")
    entitle(axis, subject(curve))
    legend(figure, ax, entries, 2)
    return figure


def _points(axis: Any, sizes: Any, rows: pd.DataFrame, style: dict[str, Any]) -> Any:
    errors = numbers(rows["faithfulness_sem"]) if "faithfulness_sem" in rows else None
    bars = ERRORS | {"ecolor": style["color"]}
    return axis.errorbar(sizes, numbers(rows["faithfulness"]), errors, **style, **bars)
