"""Scores by layer and head, and the difference between two tables of them."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuit_probe.errors import InputError
from circuit_probe.views.canvas import COLUMN, PAGE, entitle, finish, panels
from circuit_probe.views.facets import (
    FACET_TITLES,
    facet_names,
    facets,
    plain_table,
    require_numbers,
    with_heads,
)
from circuit_probe.views.lettering import Style, plain, titled
from circuit_probe.views.plots.marks import (
    colour_bar,
    colour_scale,
    draw_grid,
    head_grid,
    ink,
    numbers,
)
from circuit_probe.views.plots.sweep_plot import plot_sweep

_SCORES = ("previous_token", "duplicate_token", "induction")
_KEYS = FACET_TITLES | {"prompt_index": "prompt {}"}
_ORIGIN = "cp.score_heads"

Grids = dict[tuple[str, str], pd.DataFrame]
"""Tables of layers by heads, keyed by the name of the facet and of the score."""


def plot_scores(table: pd.DataFrame, *, score: str | None = None, ax: Axes | None = None) -> Figure:
    """Draw scores as a grid of layers by heads. A hatched cell has no score.

    Args:
        table: From `cp.score_heads`, or any table with a row for each head. Each model, step,
            group or prompt in it gets its own panels, and seeds are averaged.
        score: The one column to draw. By default each score has a panel; with `ax`, the
            induction score is drawn.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> figure = cp.plot_scores(cp.score_heads("wired-2l", "abcabc"), score="induction")
    """
    table = plain_table(table, [], _ORIGIN)
    if {"best_induction", "best_previous_token"} & set(table):
        return plot_sweep(table, score=score, ax=ax)  # A summary has no grid of heads.
    table = with_heads(table, _ORIGIN)
    names = _names(table, score, ax)
    title, by_facet = facets(table, _KEYS, ax)
    for rows in by_facet.values():
        _require_one_row_a_head(rows)
    if "seed" in table and table["seed"].nunique() > 1:
        title = f"{title}, mean of {table['seed'].nunique()} seeds".removeprefix(", ")
    grids = {
        (facet, name): head_grid(rows, name) for facet, rows in by_facet.items() for name in names
    }
    shares = names[0] in _SCORES
    values = np.concatenate([numbers(grid).ravel() for grid in grids.values()])
    scale = colour_scale(values, at_least=1 if shares else 1e-9)
    return _draw(grids, scale, title, "Attention on targets" if shares else titled(names[0]), ax)


def plot_difference(
    first: pd.DataFrame, second: pd.DataFrame, *, score: str | None = None, ax: Axes | None = None
) -> Figure:
    """Draw how each head's scores changed, as in fine-tuning. A hatched cell lacks a score.

    Args:
        first, second: Two tables from `cp.score_heads`. `second` minus `first` is drawn.
        score: The one column to draw, as in `cp.plot_scores`.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> first, second = (cp.score_heads("wired-2l", text) for text in ("abab", "abac ab"))
        >>> figure = cp.plot_difference(first, second, score="induction")
    """
    tables = [with_heads(plain_table(table, [], _ORIGIN), _ORIGIN) for table in (first, second)]
    names = _names(tables[0], score, ax)
    for table in tables:
        _require_one_row_a_head(table)
        for name in names:
            require_numbers(table, name)
    if not set(tables[0]["label"]) & set(tables[1]["label"]):
        raise InputError("The two tables have no head in common. Score the same layers in both.")
    before, after = (facet_names(table, _KEYS)[0] for table in tables)
    title = f"{after} less {before}" if before and after and before != after else after
    grids = {("", n): head_grid(tables[1], n) - head_grid(tables[0], n) for n in names}
    scale = colour_scale([numbers(grid) for grid in grids.values()], centred=True)
    return _draw(grids, scale, title, "Second less first", ax)


def _names(table: pd.DataFrame, score: str | None, ax: Axes | None) -> list[str]:
    """The columns to draw."""
    present = [name for name in _SCORES if name in table] or ["copying"] * ("copying" in table)
    if score is None and not present:
        others = [n for n in table.select_dtypes("number") if n not in (*_KEYS, "layer", "head")]
        if len(others) != 1:
            raise InputError(
                f"The table has none of the scores of {_ORIGIN}. Pass score=, one of {others}."
            )
        present = others
    names = [score] if score else present if ax is None else present[-1:]
    for name in names:
        require_numbers(table, name)
    return names


def _require_one_row_a_head(rows: pd.DataFrame) -> None:
    if rows.duplicated([key for key in ("label", "seed") if key in rows]).any():
        raise InputError("The table must have one row a head. Select one prompt, group or model.")


def _draw(grids: Grids, scale: Style, title: str, label: str, ax: Axes | None) -> Figure:
    n_scores = len({name for _, name in grids})
    columns = n_scores if n_scores > 1 else min(len(grids), 3)
    rows = -(-len(grids) // columns)
    layers = max(len(grid) for grid in grids.values())
    size = (COLUMN if columns == 1 else PAGE, rows * np.clip(0.14 * layers + 0.6, 1.2, 5) + 0.25)
    figure, axes = panels(ax, size, rows, columns)
    for axis, ((facet, name), grid) in zip(axes, grids.items(), strict=False):
        image = draw_grid(axis, grid, scale, (32, 16 if columns == 1 else 12))
        axis.set(xlabel="Head", ylabel="Layer")
        entitle(axis, f"{plain(facet, 30)}\n{titled(name)}".strip())
        if grid.shape[1] <= (12 if columns == 1 else 8):
            _write_strong_cells(axis, numbers(grid), scale)
    colour_bar(image, axes, label)
    finish(figure, axes[len(grids) :], title if ax is None else "")
    return figure


def _write_strong_cells(axis: Axes, values: np.ndarray, scale: Style) -> None:
    for row, column in np.argwhere(np.abs(values) >= max(0.3 * scale["norm"].vmax, 0.01)):
        value = values[row, column]
        text = f"{value:.2f}".replace("0.", ".") if abs(value) < 0.995 else f"{value:.1f}"
        axis.text(column, row, text, ha="center", va="center", size=6, color=ink(scale, value))
