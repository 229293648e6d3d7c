"""Figures that are grids: scores by layer and head, a pattern, and composition."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from circuit_probe.data.heads import parse_head
from circuit_probe.errors import InputError, check_choice
from circuit_probe.tables import require_columns
from circuit_probe.viz.canvas import LITERAL, panels, shortened, titled, token_fonts, visible

_SCORES = ("previous_token", "duplicate_token", "induction")
_MISSING = "#D9D9D9"
_MOST_TOKEN_LABELS = 128
_MOST_HEAD_LABELS = 32


def plot_scores(table: pd.DataFrame, *, score: str | None = None, ax: Any = None) -> Figure:
    """Scores by layer and head: three panels, or one for `score`, which may be any column.

    With `ax` and no `score`, the induction score is drawn. Grey cells have no score.
    """
    names = [score] if score else ["induction"] if ax is not None else list(_SCORES)
    require_columns(table, ["layer", "head", *names], "cp.score_heads")
    if table.duplicated(["layer", "head"]).any() or table["head"].isna().any():
        raise InputError("The table must have one row a head. Select one prompt, group or model.")
    layers = sorted(table["layer"].unique())
    heads = range(int(table["head"].max()) + 1)
    size = (np.clip(0.33 * len(heads) + 0.9, 3.4, 7), np.clip(0.3 * len(layers) + 1.2, 2.2, 9))
    figure, axes = panels(ax, len(names), size if len(names) > 1 else (size[0] + 0.9, size[1]))
    for axis, name in zip(axes, names, strict=True):
        grid = table.pivot(index="layer", columns="head", values=name).reindex(columns=heads)
        values = grid.to_numpy(dtype=float, na_value=np.nan)
        top = max(1.0 if name in _SCORES else 1e-9, np.nanmax(np.abs(values), initial=0))
        signed = bool((values < 0).any())
        colours = colormaps["PuOr_r" if signed else "viridis"].with_extremes(bad=_MISSING)
        image = axis.imshow(values, colours, vmin=-top if signed else 0, vmax=top, aspect="auto")
        axis.set_xticks(heads[:: 1 + len(heads) // 20])
        every = 1 + len(layers) // 40
        axis.set_yticks(range(len(layers))[::every], layers[::every])
        axis.set(xlabel="Head", ylabel="Layer")
        axis.set_title(titled(name), fontsize=11, **LITERAL)
        if name in _SCORES and len(heads) <= 16:
            for row, column in np.argwhere(values >= 0.3):
                value = values[row, column]
                text = f"{value:.2f}".removeprefix("0").replace("1.00", "1.0")
                colour = "black" if value > 0.6 else "white"
                axis.text(column, row, text, ha="center", va="center", fontsize=7, color=colour)
    label = "Attention on targets" if names[0] in _SCORES else None
    axes[0].figure.colorbar(image, ax=axes, label=label, pad=0.02)
    if ax is None and table.attrs.get("model"):
        figure.suptitle(shortened(table.attrs["model"]), **LITERAL)
    return figure


def plot_pattern(patterns: Any, head: Any, *, prompt: int = 0, ax: Any = None) -> Figure:
    """One head's attention on one prompt, from a `cp.Patterns` pass or its table."""
    label = parse_head(head).label
    matrix, tokens, weighted = _pattern(patterns, label, prompt)
    n = len(tokens)
    side = np.clip(0.125 * n + 1.8, 4, 17) if n <= _MOST_TOKEN_LABELS else 7
    figure, (axis,) = panels(ax, 1, (side + 0.9, side))
    future = np.triu(np.ones((n, n), dtype=bool), 1)
    top = np.nanmax(matrix) if weighted else 1
    image = axis.imshow(np.ma.array(matrix, mask=future), "viridis", vmin=0, vmax=top)
    if n <= _MOST_TOKEN_LABELS:
        style = {"fontfamily": token_fonts(), "fontsize": 9 if n <= 16 else 7, **LITERAL}
        labels = [visible(token) for token in tokens]
        axis.set_xticks(range(n), labels, rotation=90, **style)
        axis.set_yticks(range(n), labels, **style)
        axis.tick_params(length=0)
    axis.set(xlabel="Key (attended to)", ylabel="Query (attending)", title=label)
    axis.spines[["top", "right"]].set_visible(False)
    name = "Attention × norm of the value" if weighted else "Attention"
    axis.figure.colorbar(image, ax=axis, label=name, shrink=0.7)
    return figure


def plot_composition(table: pd.DataFrame, *, kind: str | None = None, ax: Any = None) -> Figure:
    """Composition above the random baseline: a panel for each kind, or one for `kind`.

    With `ax` and no `kind`, K-composition is drawn.
    """
    keys = ["source_layer", "source_head", "layer", "head"]
    require_columns(table, [*keys, "kind", "excess"], "cp.composition_scores")
    present = [name for name in "QKV" if (table["kind"] == name).any()]
    if kind is None and ax is not None:
        kind = "K" if "K" in present else present[0]
    if kind is not None:
        check_choice("kind", kind, present)
    kinds = present if kind is None else [kind]
    top = max(1e-9, np.nanmax(table.loc[table["kind"].isin(kinds), "excess"].abs(), initial=0))
    figure, axes = panels(ax, len(kinds), (4.3 if len(kinds) > 1 else 5.3, 4.2))
    for axis, name in zip(axes, kinds, strict=True):
        grid = table[table["kind"] == name].pivot(index=keys[:2], columns=keys[2:], values="excess")
        grid = grid.sort_index().sort_index(axis=1)
        colours = colormaps["PuOr_r"].with_extremes(bad=_MISSING)
        image = axis.imshow(grid.to_numpy(), colours, vmin=-top, vmax=top, aspect="auto")
        axis.set_xticks(*_head_ticks(grid.columns), rotation=90, fontsize=8)
        axis.set_yticks(*_head_ticks(grid.index), fontsize=8)
        axis.set(xlabel="Reading head", ylabel="Source head")
        axis.set_title(f"{name}-composition", fontsize=11)
    bar = axes[0].figure.colorbar(image, ax=axes, label="Score less random baseline", pad=0.02)
    bar.locator = MaxNLocator(6, symmetric=True)
    return figure


def _head_ticks(heads: pd.MultiIndex) -> tuple[list[int], list[str]]:
    """Every head, or where there are too many, the first of each layer."""
    if len(heads) <= _MOST_HEAD_LABELS:
        return list(range(len(heads))), [f"L{layer}H{head}" for layer, head in heads]
    layers, starts = np.unique(heads.get_level_values(0), return_index=True)
    every = 1 + len(layers) // 20
    return list(starts[::every]), [f"L{layer}" for layer in layers[::every]]


def _pattern(patterns: Any, label: str, prompt: int) -> tuple[np.ndarray, list[str], bool]:
    if hasattr(patterns, "matrix") and not isinstance(patterns, pd.DataFrame):
        matrix = patterns.matrix(label, prompt).numpy()
        return matrix, patterns.tokens(prompt), patterns._value_weighted
    columns = ["prompt_index", "label", "query_pos", "key_pos", "query_token", "attention"]
    require_columns(patterns, columns, "cp.Patterns")
    rows = patterns[(patterns["label"] == label) & (patterns["prompt_index"] == prompt)]
    if rows.empty:
        raise InputError(f"The table has no rows for {label} on prompt {prompt}.")
    n = int(rows["query_pos"].max()) + 1
    matrix = np.full((n, n), np.nan)
    matrix[rows["query_pos"], rows["key_pos"]] = rows["attention"]
    tokens = rows.groupby("query_pos")["query_token"].first().reindex(range(n), fill_value="")
    weighted = patterns.attrs.get("settings", {}).get("value_weighted", np.nanmax(matrix) > 1.001)
    return matrix, tokens.tolist(), bool(weighted)
