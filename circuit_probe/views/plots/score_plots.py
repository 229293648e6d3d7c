"""Heads' scores: by layer and head, between two tables, between heads, and on several tests."""

from __future__ import annotations

from itertools import cycle
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from circuit_probe.errors import InputError, check_choice
from circuit_probe.labels import HeadsLike, parse_head, parse_heads
from circuit_probe.views import canvas, facets
from circuit_probe.views.canvas import COLUMN, PAGE
from circuit_probe.views.facets import plain_table, require_one_row
from circuit_probe.views.lettering import Style, plain, titled
from circuit_probe.views.plots import marks
from circuit_probe.views.plots.sweep_plot import SHARES, plot_sweep

_KEYS = facets.FACET_TITLES | {"prompt_index": "prompt {}"}
_ORIGIN = "cp.score_heads"
_MOST_HEAD_LABELS = 16  # More would overlap along a panel's side.
_PROFILED = 6  # Heads drawn by default, each in a colour of its own.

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
    if {"best_induction", "best_previous_token"} & set(plain_table(table, [], _ORIGIN)):
        return plot_sweep(table, score=score, ax=ax)  # A summary has no grid of heads.
    table, names = _scores(table, score, ax)
    title, by_facet = facets.facets(table, _KEYS, ax)
    require_one_row(table, "a head", "layer", "head", "seed", *_KEYS)
    if "seed" in table and table["seed"].nunique() > 1:
        title = f"{title}, mean of {table['seed'].nunique()} seeds".removeprefix(", ")
    grids = {(f, name): marks.head_grid(by_facet[f], name) for f in by_facet for name in names}
    shares = names[0] in _shares(table)
    scale = marks.colour_scale(*grids.values(), at_least=1 if shares else 1e-9)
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
    (first, names), (second, _) = (_scores(table, score, ax) for table in (first, second))
    for table in (first, second):
        require_one_row(plain_table(table, names, _ORIGIN), "a head", "layer", "head", "seed")
    if first[["layer", "head"]].merge(second).empty:
        raise InputError("The two tables have no head in common. Score the same layers in both.")
    before, after = (facets.facet_names(table, _KEYS)[0] for table in (first, second))
    title = f"{after} less {before}" if before and after and before != after else after
    grids = {("", n): marks.head_grid(second, n) - marks.head_grid(first, n) for n in names}
    scale = marks.colour_scale(*grids.values(), centred=True)
    return _draw(grids, scale, title, "Second less first", ax)


def _scores(
    table: pd.DataFrame, score: str | None, ax: Axes | None
) -> tuple[pd.DataFrame, list[str]]:
    """The table with a `layer` and `head`, from its `label` if need be; and the columns to draw."""
    table = plain_table(table, [], _ORIGIN)
    if "label" in table and not {"layer", "head"} <= set(table):
        layers, heads = zip(*map(parse_head, table["label"]), strict=True)
        table = table.assign(layer=layers, head=heads)
    if plain_table(table, ["layer", "head"], _ORIGIN)[["layer", "head"]].isna().any(axis=None):
        raise InputError("The table must have one row a head, but some rows name no single head.")
    usual = _shares(table) or ["copying"] * ("copying" in table)
    others = [n for n in table.select_dtypes("number") if n not in (*_KEYS, "layer", "head")]
    if not (score or usual or len(others) == 1):
        raise InputError(f"The table has no score of {_ORIGIN}. Pass score=, one of {others}.")
    names = [score] if score else usual or others
    for name in names:
        facets.require_numbers(table, name)
    return table, names if ax is None else ["induction" if "induction" in names else names[-1]]


def _shares(table: pd.DataFrame) -> list[str]:
    """The scores that are shares of attention: the usual ones, and any with a level of chance."""
    return [name for name in table if name in SHARES or f"{name}_chance" in table]


def _draw(grids: Grids, scale: ScalarMappable, title: str, label: str, ax: Axes | None) -> Figure:
    n_scores = len({name for _, name in grids})
    columns = n_scores if n_scores > 1 else min(len(grids), 3)
    height = np.clip(0.14 * max(map(len, grids.values())) + 0.6, 1.2, 5)
    size = (COLUMN if columns == 1 else PAGE, height + 0.25 * columns / len(grids))
    figure, axes = canvas.panels(ax, size, len(grids), columns)
    for axis, ((facet, name), grid) in zip(axes, grids.items(), strict=True):
        marks.draw_grid(axis, grid, scale, (32, 16 if columns == 1 else 12))
        canvas.entitle(axis, f"{plain(facet, 30)}\n{titled(name)}".strip())
        if grid.shape[1] <= (12 if columns == 1 else 8):
            values = np.nan_to_num(marks.numbers(grid))
            strong = np.abs(values) >= max(0.3 * scale.get_clim()[1], 0.01)
            marks.write_cells(axis, np.where(strong, np.vectorize(_short)(values), None), size=6)
    marks.colour_bar(scale, axes, label)
    canvas.entitle_all(figure, title if ax is None else "")
    return figure


def _short(value: float) -> str:
    return f"{value:.2f}".replace("0.", ".") if abs(value) < 0.995 else f"{value:.1f}"


def plot_composition(
    table: pd.DataFrame, *, kind: Literal["Q", "K", "V"] | None = None, ax: Axes | None = None
) -> Figure:
    """Draw how much more each head reads from each earlier one than random weights would.

    Args:
        table: From `cp.composition_scores`.
        kind: The one input to draw. By default each has a panel; with `ax`, the keys are drawn.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure, with the earlier heads as rows.

    Example:
        >>> figure = cp.plot_composition(cp.composition_scores("wired-2l"), kind="K")
    """
    keys = ["source_layer", "source_head", "layer", "head"]
    table = plain_table(table, [*keys, "kind", "excess"], "cp.composition_scores")
    require_one_row(table, "a pair of heads", *keys, "kind")
    kinds = [name for name in "QKV" if (table["kind"] == name).any()]
    if kind is not None:
        check_choice("kind", kind, kinds)
    if kind or ax:
        kinds = [kind or ("K" if "K" in kinds else kinds[0])]
    scale = marks.colour_scale(table["excess"][table["kind"].isin(kinds)], centred=True)
    size = (PAGE, 2.3) if len(kinds) > 1 else (COLUMN, 2.8)
    figure, axes = canvas.panels(ax, size, len(kinds), len(kinds))
    for axis, name in zip(axes, kinds, strict=True):
        grid = table[table["kind"] == name].pivot(index=keys[:2], columns=keys[2:], values="excess")
        grid = grid.sort_index().sort_index(axis=1)
        marks.draw_grid(axis, grid, scale)
        axis.set_xticks(*_head_ticks(grid.columns), rotation=90)
        axis.set_yticks(*_head_ticks(grid.index))
        axis.set(xlabel="Reading head", ylabel="Source head")
        canvas.entitle(axis, f"{name}-composition")
    marks.colour_bar(scale, axes, "Score less random baseline")
    return figure


def _head_ticks(heads: pd.MultiIndex) -> tuple[list[int], list[str]]:
    """Every head, or where there are too many, the first of each layer."""
    if len(heads) <= _MOST_HEAD_LABELS:
        return list(range(len(heads))), [f"L{layer}H{head}" for layer, head in heads]
    layers, starts = np.unique(heads.get_level_values(0), return_index=True)
    every = 1 + len(layers) // _MOST_HEAD_LABELS
    return list(starts[::every]), [f"L{layer}" for layer in layers[::every]]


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
    require_one_row(table, "a head's test", "label", "test")
    tests = list(table["test"].unique())
    best = marks.strongest(table[table["test"] == tests[0]], "score", _PROFILED)
    labels = list(best["label"]) if heads is None else [head.label for head in parse_heads(heads)]
    if absent := [label for label in labels if label not in set(table["label"])]:
        raise InputError(f"The table has no rows for {absent[0]}.")
    size = (COLUMN, 2.3 + 0.135 * (len(labels) // 4))
    figure, axis = canvas.panel(ax, size, facets.title_of(table))
    places, width = np.arange(len(tests)), 0.8 / len(labels)
    entries: canvas.Legend = {}
    for (index, label), colour in zip(enumerate(labels), cycle(canvas.SERIES)):
        rows = table[table["label"] == label].set_index("test").reindex(tests)
        errors: Style = {"yerr": marks.errors_of(rows, "score"), "error_kw": {"lw": 0.7}}
        at = places - 0.4 + width * (index + 0.5)
        entries[label] = axis.bar(at, marks.numbers(rows["score"]), width, color=colour, **errors)
    if "chance" in table:
        chance = marks.numbers(table.groupby("test")["chance"].mean().reindex(tests))
        entries["chance"] = axis.hlines(chance, places - 0.45, places + 0.45, "k", ":", lw=1)
    axis.set_xticks(places, [str(test).replace("_", "\n") for test in tests])
    axis.set(ylabel="Score (± standard error)", ylim=(0, 1.02))
    canvas.legend(figure, ax, entries, 4)
    return figure
