"""A circuit's curve of size against faithfulness, with its controls."""

from __future__ import annotations

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from circuit_probe.views.canvas import (
    BLUE,
    COLUMN,
    GREEN,
    GREY,
    PINK,
    RED,
    LegendEntry,
    entitle,
    legend,
    panels,
)
from circuit_probe.views.drawable import ResultLike
from circuit_probe.views.facets import plain_table, title_of
from circuit_probe.views.plots.marks import draw_points

# How each row of a circuit's `checks` is drawn: its name, marker, colour and size.
_CHECKS = {
    "circuit": ("the circuit", "*", "black", 8),
    "without_circuit": ("all {parts} but the circuit's", "X", RED, 5),
    "random": ("random, of its size", "s", GREEN, 7),
    "at_positions": ("kept only at its positions", "D", PINK, 3.5),
    "errors": ("only the dictionaries' errors", "^", PINK, 4),
}


def plot_faithfulness(circuit: ResultLike | pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Draw how much of the behaviour a circuit keeps at each size, with standard errors.

    Args:
        circuit: The result of `cp.find_circuit` or `cp.find_neurons`, whose controls are then
            drawn too, or its `.curve` alone.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> import pandas as pd
        >>> curve = pd.DataFrame({"size": [2, 5, 40], "faithfulness": [0.2, 0.9, 1.0]})
        >>> figure = cp.plot_faithfulness(curve)
    """
    result: Any = circuit
    given = getattr(result, "curve", result)
    curve = plain_table(given, ["size", "faithfulness"], "cp.find_circuit").sort_values("size")
    figure, (axis,) = panels(ax, (COLUMN, 2.7))
    axis.axhline(1, color=GREY, linewidth=0.6)
    line = {"color": BLUE, "marker": "o", "markersize": 2.5, "linewidth": 1.1}
    entries: list[LegendEntry] = [
        (draw_points(axis, curve["size"], curve, "faithfulness", line), "held-out faithfulness")
    ]
    if "error" in curve:
        (errors,) = axis.plot(curve["size"], curve["error"], color=GREY, linestyle="--", lw=1)
        entries.append((errors, "mean error on a pair"))
    site = curve.attrs.get("settings", {}).get("site")
    parts = f"{site}s" if site in ("neuron", "feature") else "edges"
    if given is not circuit:
        n_parts = len(getattr(result, "edges", result.nodes))
        for condition, row in result.checks.groupby("condition", sort=False):
            name, marker, colour, size = _CHECKS.get(condition, (condition, ".", GREY, 5))
            style = {"color": colour, "marker": marker, "markersize": size, "linestyle": ""}
            style["fillstyle"] = "none" if condition == "random" else "full"  # Both are near 0.
            entries.append(
                (draw_points(axis, [n_parts], row, "faithfulness", style), name.format(parts=parts))
            )
    if curve["size"].max() > 10 * max(curve["size"].min(), 1):
        axis.set_xscale("log" if curve["size"].min() > 0 else "symlog")
        if curve["size"].max() < 100 * curve["size"].min():  # Powers of ten would be too few.
            axis.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.xaxis.set_minor_formatter(NullFormatter())
    else:
        axis.locator_params("x", integer=True)
    axis.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axis.set(xlabel=f"{parts.capitalize()} kept", ylabel="Share of the gap\n(± standard error)")
    entitle(axis, title_of(curve))
    legend(figure, ax, entries, 2)
    return figure
