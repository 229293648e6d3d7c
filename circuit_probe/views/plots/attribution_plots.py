"""Figures of a prediction: which components make it, and at which layer it appears."""

from __future__ import annotations

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from circuit_probe.errors import InputError, check_integer
from circuit_probe.views.canvas import COLUMN, PAGE, LegendEntry, entitle, legend, panels
from circuit_probe.views.facets import plain_table, title_of
from circuit_probe.views.lettering import cut, token_style, visible
from circuit_probe.views.plots.marks import (
    colour_bar,
    colour_scale,
    draw_bars,
    draw_grid,
    ink,
    strongest,
)

# Terms of a logit that no component writes, for a table stored without the column `constant`.
_CONSTANTS = ("logit_mean", "unembed.bias", "logit_cap")
_MOST_POSITIONS = 12  # As many tokens as can be written across a page.
_CELL_CHARACTERS = 9  # As many as fit in one of those cells.


def plot_attribution(table: pd.DataFrame, *, top_k: int = 16, ax: Axes | None = None) -> Figure:
    """Draw the components that add most to a logit, or take most from it.

    Terms that no component writes, such as the mean of all logits, can be far larger than the
    rest. They are written under the bars, and set no scale.

    Args:
        table: From `cp.attribute_logits`.
        top_k: How many bars to draw.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> figure = cp.plot_attribution(cp.attribute_logits("wired-2l", "abcab", "c"))
    """
    table = plain_table(table, ["label", "logit"], "cp.attribute_logits")
    if table["label"].duplicated().any():
        raise InputError("The table has a component twice. Draw each call's table on its own.")
    constant = table.get("constant", table["label"].isin(_CONSTANTS)).astype(bool)
    components = table[~constant]
    rows = strongest(components, "logit", check_integer("top_k", top_k))
    apart = dict(zip(table.loc[constant, "label"], table.loc[constant, "logit"], strict=True))
    if len(rows) < len(components):
        rest = components["logit"].drop(rows.index)
        apart = {f"{len(rest):,} smaller, together": rest.sum()} | apart
    figure, (axis,) = panels(ax, (COLUMN, 0.16 * len(rows) + 0.135 * len(apart) + 0.9))
    draw_bars(axis, rows["label"], rows, "logit", "Direct effect on the logit")
    entitle(axis, title_of(table))
    entries: list[LegendEntry] = [
        (Line2D([], [], lw=0), f"not drawn: {name} {value:+,.2f}") for name, value in apart.items()
    ]
    legend(figure, ax, entries, 1)
    return figure


def plot_lens(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Draw the token that the model would predict from each layer, at each position.

    Args:
        table: From `cp.logit_lens`. Its last 12 positions are drawn; select rows for others.
            A chat's template is left out, but for its last token.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure. Layers run upwards, and a cell's colour is its token's probability.

    Example:
        >>> figure = cp.plot_lens(cp.logit_lens("wired-2l", "abcab"))
    """
    columns = ["layer", "position", "token", "probability", "input_token"]
    table = plain_table(table, columns, "cp.logit_lens")
    if "role" in table:  # Of a chat's template, only the last token, which predicts the reply.
        table = table[
            ~table["role"].isin(["template"]) | (table["position"] == table["position"].max())
        ]
    positions = sorted(set(table["position"]))
    best = table[table["position"].isin(positions[-_MOST_POSITIONS:])]
    best = best.sort_values("probability", ascending=False).drop_duplicates(["layer", "position"])
    grid, tokens = (
        best.pivot(index="layer", columns="position", values=name).sort_index(ascending=False)
        for name in ("probability", "token")
    )
    width = COLUMN if len(grid.columns) <= 4 else PAGE
    figure, (axis,) = panels(ax, (width, max(0.17 * len(grid), 0.9) + 0.8))
    scale = colour_scale([0, 1])
    image = draw_grid(axis, grid, scale, (len(grid), _MOST_POSITIONS))
    centred = {"ha": "center", "va": "center", "size": 6, **token_style()}
    for cell in best.itertuples():
        row, column = tokens.index.get_loc(cell.layer), tokens.columns.get_loc(cell.position)
        axis.text(column, row, _fitted(cell.token), color=ink(scale, cell.probability), **centred)
    inputs = best.groupby("position")["input_token"].first()
    names = [f"{_fitted(token)}\n{position}" for position, token in inputs.items()]
    axis.set_xticks(range(len(names)), names, size=6, **token_style())
    some = f", the last {len(names)} of {len(positions):,}" if len(names) < len(positions) else ""
    some += ", without the template" * ("role" in table)
    axis.set(xlabel=f"Input token and its position{some}", ylabel="Layers passed")
    entitle(axis, title_of(table))
    colour_bar(image, [axis], "Probability")
    return figure


def _fitted(token: str) -> str:
    return cut(visible(str(token)), _CELL_CHARACTERS)
