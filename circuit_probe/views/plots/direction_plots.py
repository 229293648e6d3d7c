"""Figures of a direction: where it can be read and is used, and how well it steers."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from circuit_probe.views import canvas, facets
from circuit_probe.views.canvas import BLUE, COLUMN, PAGE, RED
from circuit_probe.views.lettering import Style, number, plain
from circuit_probe.views.plots import marks
from circuit_probe.views.plots.effect_plots import plot_effects

_LINES = {
    "accuracy": ("can it be read?", BLUE, "accuracy_shuffled", "with shuffled labels"),
    "effect": ("is it used?", RED, "random", "of a random vector"),
}
"""For each measure, its question and colour, and its control's column and name."""
_MOST_NAMES = 8  # Of places, along a column's width.


def plot_directions(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """The table of `cp.find_directions`: accuracy and effect by layer, each with its control."""
    columns = ["label", "accuracy", "accuracy_shuffled", "effect", "random"]
    table = facets.plain_table(table, columns, "cp.find_directions")
    if "position" in table and table["position"].nunique() > (1 if ax else facets.MOST_FACETS):
        return plot_effects(table, ax=ax)  # A grid of layers by positions, with no accuracy.
    keys = facets.FACET_TITLES | {"position": "at {}"}
    facets.require_one_row(table, "a place", "label", *keys)
    title, by_facet = facets.facets(table, keys, ax)
    title = f"{title}\n{_sets(table, '“{}” against “{}”')}".strip()
    n_columns = min(len(by_facet), 3)
    size = (COLUMN if n_columns == 1 else PAGE, 2.6 if len(by_facet) <= 3 else 2.1)
    figure, axes = canvas.panels(ax, size, len(by_facet), n_columns, sharey=True)
    entries: canvas.Legend = {}
    for axis, (facet, rows) in zip(axes, by_facet.items(), strict=True):
        rows = _by_layer(rows)
        at, dotted = np.arange(len(rows)), {"linestyle": ":", "marker": "_" * (len(rows) == 1)}
        for name, (question, colour, control, words) in _LINES.items():
            meaning = f"{name}: {question if table[name].notna().any() else 'not measured'}"
            entries[meaning] = marks.draw_points(axis, at, rows, name, color=colour)
            entries[words] = marks.draw_points(axis, at, rows, control, color=colour, **dotted)
        marks.name_ticks(axis.xaxis, list(rows["label"]), _MOST_NAMES // min(n_columns, 2))
        axis.axhline(0, color="black", linewidth=0.6)
        canvas.entitle(axis, plain(facet) or title)
    axes[0].set_ylabel("Share (± standard error)")
    canvas.entitle_all(figure, title if len(by_facet) > 1 else "")
    canvas.legend(figure, ax, entries, 2)
    return figure


def plot_steering(steering: Any, *, ax: Axes | None = None) -> Figure:
    """The result of `cp.find_steering`, or its `.trials`: the shift by layer and strength."""
    trials = getattr(steering, "trials", steering)
    if trials.empty:
        return canvas.message(ax, "No edit was tried, so there is none to draw.")
    keys = ["label", "strength"]
    trials = facets.plain_table(trials, [*keys, "shift", "fluent", "chosen"], "cp.find_steering")
    facets.require_one_row(trials, "a trial", *keys)
    title = f"{facets.title_of(trials)}\n{_sets(trials, 'from “{1}” towards “{0}”')}".strip()
    text = trials["shift"].map(number) + np.where(trials["fluent"], "", " ✗")
    cells, order = trials.assign(text=text).set_index(keys), _by_layer(trials)["label"].unique()
    grid, texts, chosen = (cells[n].unstack().loc[order[::-1]] for n in ("shift", "text", "chosen"))
    grid = grid.rename(columns="×{:g}".format).rename_axis(index="Added at", columns="Strength")

    figure, axis = canvas.panel(ax, (COLUMN, 0.24 * max(len(grid), 3) + 1.45), title)
    scale = marks.colour_scale(grid, centred=True, at_least=1)
    marks.draw_grid(axis, grid, scale)
    marks.write_cells(axis, texts, size=canvas.SMALL)
    marks.colour_bar(scale, [axis], "Shift of the replies")
    entries: canvas.Legend = {}
    frame: Style = {"fill": False, "linewidth": 1.5, "clip_on": False}
    for y, x in np.argwhere(chosen.isin([True])):
        entries[_verdict(steering)] = axis.add_artist(Rectangle((x - 0.5, y - 0.5), 1, 1, **frame))
    entries |= {} if trials["fluent"].all() else {"✗ not fluent": None}
    canvas.legend(figure, ax, entries, 2)
    return figure


def _verdict(steering: Any) -> str:
    """The best of many trials flatters itself, so this is how it did on other prompts."""
    if not hasattr(steering, "checks"):
        return "chosen"
    held_out = steering.checks.set_index("condition")["shift"]["edit"]
    doubt = "" if steering.found else ",\nnot clearly beyond chance"
    return f"chosen: {number(held_out)} when held out{doubt}"


def _sets(table: pd.DataFrame, words: str) -> str:
    names = table.attrs.get("settings", {}).get("sets")
    return words.format(*(plain(name, 20) for name in names)) if names else ""


def _by_layer(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("layer", kind="stable") if "layer" in rows else rows
