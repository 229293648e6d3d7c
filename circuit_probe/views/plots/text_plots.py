"""Text shaded token by token: where two models differ, and where a reply's gap lies."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from circuit_probe.views.canvas import BLUE, COLUMN, PAGE, RED, entitle, panel, panels
from circuit_probe.views.facets import plain_table, require_one_row, title_of
from circuit_probe.views.lettering import FOLDED, Style, as_typed, plain, text_width, token_style
from circuit_probe.views.plots import marks

_SIZE, _LINE = 7, 11.5  # Of the type, and from one line to the next, in points.
_MARGINS = 75  # For the prompts' numbers and the colour bar.
_MOST_PROMPTS, _MOST_LINES = 8, 6  # And of each prompt.
_MOST_PARTS, _PARTS_HEIGHT = 48, 2.4
_NEXT, _WRONG = " [next]", " ·"
_MEANINGS = {
    _NEXT: "the token that would follow",
    _WRONG: "the wrong reply goes on",
    f" {FOLDED} ": "the template",
}


def plot_comparison(comparison: Any, *, ax: Axes | None = None) -> Figure:
    """The result of `cp.compare_models`, or its `.tokens`: the text, above any parts.

    A token is shaded by how the models differ in predicting it, if that prediction is `counted`.
    """
    keys, table = ["prompt_index", "position"], getattr(comparison, "tokens", comparison)
    table = plain_table(table, [*keys, "token", "kl"], "cp.compare_models")
    require_one_row(table, "a token", *keys)
    counted = table[table["counted"]] if "counted" in table else table
    predicted = counted[keys].assign(position=counted["position"] + 1, value=counted["kl"].clip(0))
    tokens = table.merge(predicted, how="outer", on=keys, sort=True, indicator=True)
    tokens["token"] = tokens["token"].astype(object).mask(tokens["_merge"] == "right_only", _NEXT)
    below = _PARTS_HEIGHT if ax is None and len(getattr(comparison, "parts", ())) else 0
    figure = _shade(tokens, title_of(table), "KL in predicting it, nats", ax, below)
    if below:
        plot_parts(comparison.parts, ax=figure.axes[1])
        entitle(figure.axes[1], "The parts that carry it")
    return figure


def plot_parts(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """A comparison's `.parts`: each one's effect, and how far its activations differ."""
    table = plain_table(table, ["label", "difference", "effect"], "cp.compare_models")
    require_one_row(table, "a part", "label")
    rows = marks.strongest(table, "effect", _MOST_PARTS).sort_index()
    figure, axis = panel(ax, (COLUMN if len(rows) <= 16 else PAGE, _PARTS_HEIGHT), title_of(table))
    axis.bar(rows["label"], rows["effect"], 0.7, color=np.where(rows["effect"] < 0, RED, BLUE))
    axis.scatter(rows["label"], rows["difference"], s=8, color="black", zorder=3)
    axis.axhline(0, color="black", linewidth=0.6)
    axis.tick_params("x", labelrotation=90 * (len(rows) > 6))
    some = f",\nstrongest {len(rows)} of {len(table):,}" * (len(rows) < len(table))
    under = "Bars: the share of the KL that it carries\nDots: how far it differs, for its size"
    axis.set(xlabel=under, ylabel=f"Share{some}", xlim=(-0.7, max(len(rows), 6) - 0.3))
    return figure


def plot_gaps(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """The table of `cp.evaluate`: each pair's gap; or with `by_token`, its reply shaded by that."""
    table = plain_table(table, ["prompt_index", "gap"], "cp.evaluate")
    require_one_row(table, "a pair", "prompt_index", "reply_index")
    label = "Gap: clean less corrupt"
    if "reply_token" in table:
        table = table.sort_values(["prompt_index", "reply_index"])
        tokens = table.assign(token=table["reply_token"].fillna(_WRONG), value=table["gap"])
        return _shade(tokens, title_of(table), label, ax)
    figure, axis = panel(ax, (COLUMN, 2), title_of(table))
    marks.draw_points(axis, table["prompt_index"], table, "gap", color=BLUE, linestyle="")
    axis.axhline(0, color="black", linewidth=0.6)
    axis.locator_params("x", integer=True, min_n_ticks=1)
    axis.set(xlabel="Pair", ylabel=label)
    return figure


def _shade(
    tokens: pd.DataFrame, title: str, label: str, ax: Axes | None, below: float = 0
) -> Figure:
    """Write each prompt's `token`s on the colour of their `value`, over a panel `below` high."""
    sizes = tokens["value"].abs().groupby(tokens["prompt_index"]).mean()
    shown = sorted(sizes.fillna(0).nlargest(_MOST_PROMPTS).index)
    some = f"The {len(shown)} of {len(sizes):,} prompts with the largest mean"
    notes = [some] * (len(shown) < len(sizes))
    width = 72 * PAGE - _MARGINS if ax is None else 0.9 * ax.bbox.width * 72 / ax.figure.dpi
    blocks, starts = [], [0.0]
    for index in shown:
        cells = _cells(tokens[tokens["prompt_index"] == index], width)
        n_lines, darkest = cells["line"].max() + 1, cells["value"].abs().fillna(-1).idxmax()
        first = max(min(cells["line"][darkest] - _MOST_LINES // 2, n_lines - _MOST_LINES), 0)
        notes += [f"Prompt {index}: {_MOST_LINES} lines of {n_lines}"] * bool(n_lines > _MOST_LINES)
        cells = cells[cells["line"].between(first, first + _MOST_LINES - 1)]
        blocks.append(cells.assign(y=starts[-1] + _LINE * (cells["line"] - first)))
        starts.append(blocks[-1]["y"].max() + 1.5 * _LINE)
    cells, height = pd.concat(blocks), max(starts.pop(), 80)
    notes += [f"{k.strip()}: {words}" for k, words in _MEANINGS.items() if k in set(cells["text"])]
    notes += ["Grey: not counted"] * bool(cells["value"].isna().sum() > len(shown))  # Past BOS.

    narrow = not (ax or below) and (cells["x"] + cells["length"]).max() < 72 * COLUMN - _MARGINS
    heights = [height / 72 + 0.65, *[below] * bool(below)]
    size = (COLUMN if narrow else PAGE, float(np.mean(heights)))
    figure, (axis, *_) = panels(ax, size, len(heights), height_ratios=heights)
    scale = marks.colour_scale(cells["value"], at_least=1e-3, rising="Blues")
    type_: Style = {"ha": "center", "va": "center_baseline", "size": _SIZE, **token_style()}
    for text, value, x, length, _, y in cells.itertuples(index=False):
        fill: Style = {"fc": scale.to_rgba(value), "ec": "white", "lw": 0.4}
        axis.add_artist(Rectangle((x, y - _LINE / 2), length, _LINE, **fill))
        axis.text(x + length / 2, y, text, color=marks.ink(scale, value), **type_)
    axis.set(xlim=(0, width - narrow * 72 * (PAGE - COLUMN)), ylim=(height - _LINE, -_LINE))
    axis.set(xticks=[], yticks=starts, yticklabels=shown, ylabel="Prompt")
    axis.set_xlabel(".  ".join(notes), wrap=True)
    axis.tick_params(length=0, pad=4)
    axis.spines[:].set_visible(False)
    marks.colour_bar(scale, [axis], label)
    entitle(axis, title)
    return figure


def _cells(rows: pd.DataFrame, width: float) -> pd.DataFrame:
    """One prompt, set in lines. A character in several tokens has the sum of their values."""
    folded = rows.assign(role=rows.get("role"))["role"].isin(["template"])
    tokens = rows["token"].astype(object).fillna("∅").mask(folded, f" {FOLDED} ")
    rows = rows.assign(value=rows["value"].mask(folded))[~(folded & folded.shift(fill_value=False))]
    texts = pd.Series(as_typed(list(map(str, tokens[rows.index]))), rows.index)
    values = rows["value"].groupby((texts != "").shift(fill_value=False).cumsum()).sum(min_count=1)
    cells, x, line = [], 0.0, 0
    for typed, value in zip(texts[texts != ""], values, strict=False):
        text = plain(typed, 40)
        length = _SIZE * (text_width(f"|{text}|", False, True) - text_width("||", False, True))
        if x + length > width:
            x, line = 0, line + 1
        cells.append((text, value, x, length, line))
        x += length
    return pd.DataFrame(cells, columns=["text", "value", "x", "length", "line"])
