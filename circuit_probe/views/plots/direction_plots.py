"""Figures of a direction: where it can be read and is used, and how well it steers."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from circuit_probe.errors import InputError
from circuit_probe.views.canvas import (
    BLUE,
    COLUMN,
    PAGE,
    RED,
    SMALL,
    LegendEntry,
    entitle,
    finish,
    legend,
    message,
    panels,
)
from circuit_probe.views.facets import FACET_TITLES, MOST_FACETS, facets, plain_table, title_of
from circuit_probe.views.lettering import LITERAL, Style, number, plain
from circuit_probe.views.plots import marks
from circuit_probe.views.plots.effect_plots import plot_effects

_LINES = {
    "accuracy": ("accuracy: it can be read", BLUE, "accuracy_shuffled", "with shuffled labels"),
    "effect": ("effect: it is used", RED, "random", "of a random vector"),
}
"""For each measure, its name and colour, and its control's column and name."""
_MOST_NAMES = 8  # Of places, along a column's width.


def plot_directions(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """The table of `cp.find_directions`: accuracy and effect by layer, each with its control."""
    columns = ["label", "accuracy", "accuracy_shuffled", "effect", "random"]
    table = plain_table(table, columns, "cp.find_directions")
    if "position" in table and table["position"].nunique() > (MOST_FACETS if ax is None else 1):
        return plot_effects(table, ax=ax)  # A grid of layers by positions, with no accuracy.
    title, by_facet = facets(table, FACET_TITLES | {"position": "at {}"}, ax)
    n_columns = min(len(by_facet), 3)
    n_rows = -(-len(by_facet) // n_columns)
    size = (COLUMN if n_columns == 1 else PAGE, 1.9 * n_rows + 0.6)
    figure, axes = panels(ax, size, n_rows, n_columns, sharey=True)
    entries: dict[str, LegendEntry] = {}
    for axis, (facet, rows) in zip(axes, by_facet.items(), strict=False):
        if rows["label"].duplicated().any():
            raise InputError("The table has a place twice. Draw each call's table on its own.")
        rows = rows.sort_values("layer", kind="stable") if "layer" in rows else rows
        at = np.arange(len(rows))
        for name, (words, colour, control, control_words) in _LINES.items():
            style: Style = {"color": colour, "marker": "o", "markersize": 2.5, "linewidth": 1.1}
            measured = marks.draw_points(axis, at, rows, name, style)
            entries[name] = (
                measured,
                words if table[name].notna().any() else f"{name}: not measured",
            )
            style |= {"linestyle": ":", "marker": "_" * (len(rows) == 1)}
            entries[control] = marks.draw_points(axis, at, rows, control, style), control_words
        every = -(-len(rows) * min(n_columns, 2) // _MOST_NAMES)
        axis.set_xticks(at[::every], rows["label"][::every], **LITERAL)
        axis.axhline(0, color="black", linewidth=0.6)
        entitle(axis, plain(facet) or title)
    axes[0].set_ylabel("Share (± standard error)")
    finish(figure, axes[len(by_facet) :], title if len(by_facet) > 1 else "")
    legend(figure, ax, list(entries.values()), 2)
    return figure


def plot_steering(steering: object, *, ax: Axes | None = None) -> Figure:
    """The result of `cp.find_steering`, or its `.trials`: the shift by layer and strength."""
    if hasattr(steering, "trials") and steering.trials.empty:
        return message(ax, "No edit was tried, so there is none to draw.")
    columns = ["label", "strength", "shift", "fluent", "chosen"]
    trials = plain_table(getattr(steering, "trials", steering), columns, "cp.find_steering")
    if trials.duplicated(["label", "strength"]).any():
        raise InputError("The table has a trial twice. Draw each call's table on its own.")
    trials = trials.sort_values("layer", kind="stable") if "layer" in trials else trials
    grid = trials.pivot(index="label", columns="strength", values="shift")
    grid = grid.reindex(trials["label"].unique()[::-1])
    figure, (axis,) = panels(ax, (COLUMN, 0.24 * len(grid) + 1.3))
    scale = marks.colour_scale(grid, centred=True, at_least=1)
    image = marks.draw_grid(axis, grid.rename(columns="×{:g}".format), scale)
    for trial in trials.itertuples():
        x, y = grid.columns.get_loc(trial.strength), grid.index.get_loc(trial.label)
        text = f"{number(trial.shift)}{' ✗' * (not trial.fluent)}"
        ink: Style = {"color": marks.ink(scale, trial.shift), "size": SMALL}
        axis.text(x, y, text, ha="center", va="center", **ink)
        if trial.chosen:
            corners = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]]) / 2 + [[x], [y]]
            axis.plot(*corners, color="black", linewidth=1.5, clip_on=False)
    axis.set(xlabel="Strength", ylabel="Where the vector is added")
    marks.colour_bar(image, [axis], "Shift towards the first set")
    entitle(axis, title_of(trials))
    chosen = Line2D([], [], color="black", marker="s", fillstyle="none", linestyle="")
    entries: list[LegendEntry] = [(chosen, "chosen")] * bool(trials["chosen"].any())
    entries += [(Line2D([], [], lw=0), "✗ not fluent")] * (not trials["fluent"].all())
    legend(figure, ax, entries, 2)
    return figure
