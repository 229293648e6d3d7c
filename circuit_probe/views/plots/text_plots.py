"""Text shaded token by token: where two models differ, and where a reply's gap lies."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from circuit_probe.views.canvas import COLUMN, GREY, PAGE, entitle, panels
from circuit_probe.views.facets import plain_table, title_of
from circuit_probe.views.lettering import (
    FOLDED,
    Style,
    as_typed,
    plain,
    text_width,
    token_style,
)
from circuit_probe.views.plots import marks

_SIZE, _LINE = 7, 11.5  # Of the type, and from one line to the next, in points.
_WIDTH = 72 * PAGE - 75  # What a page's width leaves beside the colour bar.
_SPARE = 72 * (PAGE - COLUMN)
_MOST_PROMPTS, _MOST_LINES = 8, 6  # And of each prompt.
_MOST_BARS = 24


def plot_comparison(comparison: Any, *, ax: Axes | None = None) -> Figure:
    """The result of `cp.compare_models`: its text, and under that its parts if it has any."""
    if ax is not None or comparison.parts.empty:
        return plot_divergence(comparison.tokens, ax=ax)
    heights = [plot_divergence(comparison.tokens).get_figheight(), _bars_height(comparison.parts)]
    figure, axes = panels(None, (PAGE, sum(heights)), 2, height_ratios=heights)
    plot_divergence(comparison.tokens, ax=axes[0])
    plot_parts(comparison.parts, ax=axes[1])
    entitle(axes[1], "The parts that carry it")
    return figure


def plot_divergence(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """A comparison's `.tokens`. Each token is shaded by how the models differ in predicting it."""
    keys = ["prompt_index", "position"]
    table = plain_table(table, [*keys, "token", "kl"], "cp.compare_models")
    predicted = table[[*keys, "kl"]].assign(position=table["position"] + 1)
    tokens = table.drop(columns="kl").merge(predicted, how="outer", on=keys, sort=True)
    tokens = tokens.assign(token=tokens["token"].fillna(" …"), value=tokens["kl"].clip(lower=0))
    return _shade(tokens, title_of(table), "KL in predicting it, nats", ax)


def plot_parts(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """A comparison's `.parts`: each one's effect, and how far its activations differ."""
    table = plain_table(table, ["label", "difference", "effect"], "cp.compare_models")
    figure, (axis,) = panels(ax, (COLUMN, _bars_height(table)))
    rows = marks.strongest(table, "effect", _MOST_BARS).sort_index()
    if len(rows) < len(table):
        axis.set_ylabel(f"Strongest {len(rows)} of {len(table):,}")
    label = (
        "Bars: the share of the KL that it carries\nDots: its difference, as a share of its size"
    )
    marks.draw_bars(axis, rows["label"], rows[["effect"]], "effect", label)
    axis.scatter(rows["difference"], np.arange(len(rows)), s=8, color="black", zorder=3)
    entitle(axis, title_of(table))
    return figure


def plot_gaps(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """The table of `cp.evaluate`: each pair's gap; or with `by_token`, its reply shaded by that."""
    table = plain_table(table, ["prompt_index", "gap"], "cp.evaluate")
    label = "Gap: clean less corrupt"
    if "reply_token" in table:
        table = table.sort_values(["prompt_index", "reply_index"])
        tokens = table.assign(token=table["reply_token"], value=table["gap"])
        return _shade(tokens, title_of(table), label, ax)
    figure, (axis,) = panels(ax, (COLUMN, 2))
    marks.draw_points(axis, table["prompt_index"], table, "gap", {"fmt": "o", "markersize": 2.5})
    axis.axhline(0, color="black", linewidth=0.6)
    axis.locator_params("x", integer=True)
    axis.set(xlabel="Pair", ylabel=label)
    entitle(axis, title_of(table))
    return figure


def _bars_height(table: pd.DataFrame) -> float:
    return 0.14 * min(len(table), _MOST_BARS) + 0.9


def _shade(tokens: pd.DataFrame, title: str, label: str, ax: Axes | None) -> Figure:
    """Write each prompt's `token`s, on the colour of their `value`."""
    if "role" in tokens:
        folded = tokens["role"].isin(["template"])
        first = ~(folded & folded.groupby(tokens["prompt_index"]).shift(fill_value=False))
        text, value = tokens["token"].mask(folded, f" {FOLDED} "), tokens["value"].mask(folded)
        tokens = tokens.assign(token=text, value=value)[first]
    sizes = tokens["value"].abs().groupby(tokens["prompt_index"]).mean()
    shown = sorted(sizes.fillna(0).nlargest(_MOST_PROMPTS).index)
    notes = [f"The {len(shown)} of {len(sizes):,} prompts with the largest mean"] * (
        len(shown) < len(sizes)
    )
    width = _WIDTH if ax is None else 0.9 * ax.get_window_extent().width * 72 / ax.figure.dpi

    cells, y, starts = [], 0.0, []
    for index in shown:
        rows, x, line = tokens[tokens["prompt_index"] == index], 0.0, 0
        starts.append(y)
        texts = pd.Series(as_typed(list(map(str, rows["token"]))), rows.index)
        ends = texts != ""  # A character in several tokens has the sum of their values.
        values = rows["value"].groupby(ends.shift(fill_value=False).cumsum()).sum(min_count=1)
        for typed, value in zip(texts[ends], values, strict=False):
            text = plain(typed, 40)
            length = _SIZE * (text_width(f"|{text}|", False, True) - text_width("||", False, True))
            if x + length > width:
                x, line = 0, line + 1
            if line == _MOST_LINES:
                notes += [f"Prompt {index} is cut short"]
                break
            cells.append((x, y + line * _LINE, length, text, value))
            x += length
        y += (min(line, _MOST_LINES - 1) + 1.5) * _LINE

    short = ax is None and all(x + size < width - _SPARE for x, _, size, *_ in cells)
    width -= short * _SPARE
    figure, (axis,) = panels(ax, (COLUMN if short else PAGE, max(y / 72, 1.1) + 0.5))
    scale = marks.colour_scale([cell[-1] for cell in cells], rising="Blues")
    for x, top, length, text, value in cells:
        colour = GREY if np.isnan(value) else marks.ink(scale, value)
        fill: Style = {"fc": scale["cmap"](scale["norm"](value)), "ec": "white", "lw": 0.4}
        axis.add_patch(Rectangle((x, top - _LINE / 2), length, _LINE, **fill))
        axis.text(
            x + length / 2,
            top,
            text,
            ha="center",
            va="center_baseline",
            size=_SIZE,
            color=colour,
            **token_style(),
        )
    axis.set(xlim=(0, width), ylim=(max(y, 80) - _LINE, -_LINE), xticks=[], xlabel=". ".join(notes))
    axis.set_yticks(starts, list(map(str, shown)))
    axis.set_ylabel("Prompt")
    axis.tick_params(length=0, pad=4)
    axis.spines[:].set_visible(False)
    marks.colour_bar(ScalarMappable(**scale), [axis], label)
    entitle(axis, title)
    return figure
