"""How strongly each head reads from each earlier one, by the weights."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuit_probe.errors import check_choice
from circuit_probe.views.canvas import COLUMN, PAGE, entitle, panels
from circuit_probe.views.facets import plain_table
from circuit_probe.views.plots.marks import colour_bar, colour_scale, draw_grid

_MOST_HEAD_LABELS = 16  # More would overlap along a panel's side.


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
    present = [name for name in "QKV" if (table["kind"] == name).any()]
    kinds = present if ax is None else ["K" if "K" in present else present[0]]
    if kind is not None:
        check_choice("kind", kind, present)
        kinds = [kind]
    scale = colour_scale(table.loc[table["kind"].isin(kinds), "excess"], centred=True)
    figure, axes = panels(ax, (PAGE, 2.3) if len(kinds) > 1 else (COLUMN, 2.8), 1, len(kinds))
    for axis, name in zip(axes, kinds, strict=True):
        grid = table[table["kind"] == name].pivot(index=keys[:2], columns=keys[2:], values="excess")
        grid = grid.sort_index().sort_index(axis=1)
        image = draw_grid(axis, grid, scale)
        axis.set_xticks(*_head_ticks(grid.columns), rotation=90)
        axis.set_yticks(*_head_ticks(grid.index))
        axis.set(xlabel="Reading head", ylabel="Source head")
        entitle(axis, f"{name}-composition")
    colour_bar(image, axes, "Score less random baseline")
    return figure


def _head_ticks(heads: pd.MultiIndex) -> tuple[list[int], list[str]]:
    """Every head, or where there are too many, the first of each layer."""
    if len(heads) <= _MOST_HEAD_LABELS:
        return list(range(len(heads))), [f"L{layer}H{head}" for layer, head in heads]
    layers, starts = np.unique(heads.get_level_values(0), return_index=True)
    every = 1 + len(layers) // _MOST_HEAD_LABELS
    return list(starts[::every]), [f"L{layer}" for layer in layers[::every]]
