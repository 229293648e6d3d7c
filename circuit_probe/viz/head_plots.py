"""Tests of single heads: their ablation, what explains their attention, and their profile."""

from __future__ import annotations

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from circuit_probe.errors import InputError, check_integer
from circuit_probe.labels import parse_heads
from circuit_probe.viz.canvas import COLUMN, SERIES, entitle, legend, panels
from circuit_probe.viz.facets import flat, subject
from circuit_probe.viz.marks import ERRORS, draw_bars, numbers, strongest

_PROFILED = 6


def plot_ablation(table: pd.DataFrame, *, top_k: int = 20, ax: Any = None) -> Figure:
    """The `top_k` largest changes in loss from `cp.ablate_heads`, beside their controls if any.

    A table by prompt is drawn as its mean, with a dot for each prompt.
    """
    table = flat(table, ["label", "loss_change"], "cp.ablate_heads")
    rows = table
    if table["label"].duplicated().any():
        changes = table.groupby("label", sort=False)["loss_change"]
        rows = changes.agg(loss_change="mean", loss_change_sem="sem").reset_index()
    figure, axis, rows = _ranked_bars(ax, rows, "loss_change", top_k, subject(table))
    names = [f"{n.count('+') + 1} heads" if n.count("+") > 2 else n for n in rows["label"]]
    draw_bars(axis, names, rows, "loss_change", "Rise in loss, nats")
    entries = []
    if table["label"].duplicated().any():
        places = table["label"].map({label: place for place, label in enumerate(rows["label"])})
        dots = axis.scatter(table["loss_change"], places, s=3, color="black", alpha=0.4, lw=0)
        entries.append((dots, "one prompt"))
    if "control_mean" in rows and rows["control_mean"].notna().any():
        mean, spread = numbers(rows["control_mean"]), numbers(rows["control_sd"])
        style = ERRORS | {"color": "black", "mfc": "white", "markersize": 3.5}
        controls = axis.errorbar(mean, np.arange(len(rows)) + 0.25, xerr=spread, fmt="D", **style)
        entries.append((controls, "random controls (mean ± standard deviation)"))
    legend(figure, ax, entries, 1)
    return figure


def plot_explanation(table: pd.DataFrame, *, top_k: int = 12, ax: Any = None) -> Figure:
    """The `top_k` largest terms of `cp.explain_attention`, each a query's source and a key's."""
    table = flat(table, ["query_source", "key_source", "contribution"], "cp.explain_attention")
    figure, axis, rows = _ranked_bars(ax, table, "contribution", top_k, subject(table))
    names = rows["query_source"].astype(str) + " × " + rows["key_source"].astype(str)
    draw_bars(axis, names, rows, "contribution", "Contribution")
    axis.set_ylabel(f"Query × key\n{axis.get_ylabel()}".strip())
    return figure


def plot_profile(table: pd.DataFrame, *, heads: Any = None, ax: Any = None) -> Figure:
    """The tests of `cp.induction_profile`, for `heads` or the six that score best on the first."""
    table = flat(table, ["label", "test", "score"], "cp.induction_profile")
    tests = list(table["test"].unique())
    labels = list(strongest(table[table["test"] == tests[0]], "score", _PROFILED)["label"])
    if heads is not None:
        labels = [head.label for head in parse_heads(heads)]
    if absent := [label for label in labels if label not in set(table["label"])]:
        raise InputError(f"The table has no rows for {absent[0]}.")
    figure, (axis,) = panels(ax, (COLUMN, 2.3 + 0.135 * (len(labels) // 4)))
    places, width, entries = np.arange(len(tests)), 0.8 / len(labels), []
    for (index, label), colour in zip(enumerate(labels), cycle(SERIES)):
        rows = table[table["label"] == label].set_index("test").reindex(tests)
        errors = numbers(rows["score_sem"]) if "score_sem" in rows else None
        at = places - 0.4 + width * (index + 0.5)
        style = {"color": colour, "yerr": errors, "error_kw": ERRORS | {"capsize": 0}}
        entries.append((axis.bar(at, numbers(rows["score"]), width, **style), label))
    if "chance" in table:
        chance = numbers(table.groupby("test")["chance"].mean().reindex(tests))
        marks = axis.hlines(chance, places - 0.45, places + 0.45, "black", ":", linewidth=1)
        entries.append((marks, "chance"))
    axis.set_xticks(places, [str(test).replace("_", "\n") for test in tests])
    axis.set(ylabel="Score (± standard error)", ylim=(0, 1.02))
    entitle(axis, subject(table))
    legend(figure, ax, entries, 4)
    return figure


def _ranked_bars(
    ax: Any, table: pd.DataFrame, name: str, top_k: int, title: str
) -> tuple[Figure, Any, pd.DataFrame]:
    rows = strongest(table, name, check_integer("top_k", top_k))
    figure, (axis,) = panels(ax, (COLUMN, 0.17 * len(rows) + 1))
    if len(rows) < len(table):
        axis.set_ylabel(f"Largest {len(rows)} of {len(table):,}")
    entitle(axis, title)
    return figure, axis, rows
