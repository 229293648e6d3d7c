"""Tests of single heads: their ablation, what explains their attention, and their profile."""

from __future__ import annotations

from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuit_probe.errors import InputError, check_integer
from circuit_probe.labels import HeadsLike, parse_heads
from circuit_probe.views.canvas import COLUMN, SERIES, LegendEntry, entitle, legend, panels
from circuit_probe.views.diagrams.painting import plot_circuit
from circuit_probe.views.drawable import ResultLike
from circuit_probe.views.facets import plain_table, title_of
from circuit_probe.views.lettering import Style
from circuit_probe.views.plots.marks import ERRORS, draw_bars, numbers, strongest

_PROFILED = 6  # Heads drawn by default, each in a colour of its own.


def plot_ablation(table: pd.DataFrame, *, top_k: int = 20, ax: Axes | None = None) -> Figure:
    """Draw the largest changes in loss from ablating heads, beside their controls if any.

    Args:
        table: From `cp.ablate_heads`. One by prompt is drawn as its mean, with a dot a prompt.
        top_k: How many bars to draw.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> figure = cp.plot_ablation(cp.ablate_heads("wired-2l", ["L0H0", "L1H0"], n_sequences=2))
    """
    table = plain_table(table, ["label", "loss_change"], "cp.ablate_heads")
    rows = table
    if table["label"].duplicated().any():
        changes = table.groupby("label", sort=False)["loss_change"]
        rows = changes.agg(loss_change="mean", loss_change_sem="sem").reset_index()
    figure, axis, rows = _ranked_bars(ax, rows, "loss_change", top_k, title_of(table))
    names = [f"{n.count('+') + 1} heads" if n.count("+") > 2 else n for n in rows["label"]]
    draw_bars(axis, names, rows, "loss_change", "Rise in loss, nats")
    entries: list[LegendEntry] = []
    if table["label"].duplicated().any():
        places = table["label"].map({label: place for place, label in enumerate(rows["label"])})
        dots = axis.scatter(table["loss_change"], places, s=3, color="black", alpha=0.4, lw=0)
        entries.append((dots, "one prompt"))
    if "control_mean" in rows and rows["control_mean"].notna().any():
        mean, spread = numbers(rows["control_mean"]), numbers(rows["control_sd"])
        style: Style = ERRORS | {"color": "black", "mfc": "white", "markersize": 3.5}
        controls = axis.errorbar(mean, np.arange(len(rows)) + 0.25, xerr=spread, fmt="D", **style)
        entries.append((controls, "random controls (mean ± standard deviation)"))
    legend(figure, ax, entries, 1)
    return figure


def plot_explanation(
    table: pd.DataFrame | ResultLike, *, top_k: int = 12, ax: Axes | None = None
) -> Figure:
    """Draw what most makes a head attend where it does: pairs of a query's source and a key's.

    Args:
        table: From `cp.explain_attention`. The result of `cp.explain_prediction` is drawn as
            `cp.plot_circuit` draws it.
        top_k: How many bars to draw.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> figure = cp.plot_explanation(cp.explain_attention("wired-2l", "L1H0", "abcabc"))
    """
    if not isinstance(table, pd.DataFrame) and getattr(table, "kind", None) == "prediction":
        return plot_circuit(table, ax=ax)
    table = plain_table(
        table, ["query_source", "key_source", "contribution"], "cp.explain_attention"
    )
    figure, axis, rows = _ranked_bars(ax, table, "contribution", top_k, title_of(table))
    names = rows["query_source"].astype(str) + " × " + rows["key_source"].astype(str)
    draw_bars(axis, names, rows, "contribution", "Contribution")
    axis.set_ylabel(f"Query × key\n{axis.get_ylabel()}".strip())
    return figure


def plot_profile(
    table: pd.DataFrame, *, heads: HeadsLike | None = None, ax: Axes | None = None
) -> Figure:
    """Draw how heads score on each test of induction, against chance.

    Args:
        table: From `cp.induction_profile`.
        heads: The heads to draw. By default, the six that score best on the first test.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> figure = cp.plot_profile(cp.induction_profile("wired-2l"), heads="L1H0")
    """
    table = plain_table(table, ["label", "test", "score"], "cp.induction_profile")
    tests = list(table["test"].unique())
    labels = list(strongest(table[table["test"] == tests[0]], "score", _PROFILED)["label"])
    if heads is not None:
        labels = [head.label for head in parse_heads(heads)]
    if absent := [label for label in labels if label not in set(table["label"])]:
        raise InputError(f"The table has no rows for {absent[0]}.")
    figure, (axis,) = panels(ax, (COLUMN, 2.3 + 0.135 * (len(labels) // 4)))
    places, width = np.arange(len(tests)), 0.8 / len(labels)
    entries: list[LegendEntry] = []
    for (index, label), colour in zip(enumerate(labels), cycle(SERIES)):
        rows = table[table["label"] == label].set_index("test").reindex(tests)
        errors = numbers(rows["score_sem"]) if "score_sem" in rows else None
        at = places - 0.4 + width * (index + 0.5)
        style: Style = {"color": colour, "yerr": errors, "error_kw": ERRORS | {"capsize": 0}}
        entries.append((axis.bar(at, numbers(rows["score"]), width, **style), label))
    if "chance" in table:
        chance = numbers(table.groupby("test")["chance"].mean().reindex(tests))
        marks = axis.hlines(chance, places - 0.45, places + 0.45, "black", ":", linewidth=1)
        entries.append((marks, "chance"))
    axis.set_xticks(places, [str(test).replace("_", "\n") for test in tests])
    axis.set(ylabel="Score (± standard error)", ylim=(0, 1.02))
    entitle(axis, title_of(table))
    legend(figure, ax, entries, 4)
    return figure


def _ranked_bars(
    ax: Axes | None, table: pd.DataFrame, name: str, top_k: int, title: str
) -> tuple[Figure, Axes, pd.DataFrame]:
    """A figure with room for the `top_k` largest values of the column `name`, and their rows."""
    rows = strongest(table, name, check_integer("top_k", top_k))
    figure, (axis,) = panels(ax, (COLUMN, 0.17 * len(rows) + 1))
    if len(rows) < len(table):
        axis.set_ylabel(f"Largest {len(rows)} of {len(table):,}")
    entitle(axis, title)
    return figure, axis, rows
