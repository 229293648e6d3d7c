"""Figures of single tokens: the loss on each, and those where a head attends most."""

from __future__ import annotations

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from circuit_probe.errors import InputError, check_integer
from circuit_probe.views.canvas import (
    BLUE,
    COLUMN,
    GREY,
    PAGE,
    RED,
    LegendEntry,
    entitle,
    legend,
    panels,
)
from circuit_probe.views.facets import facets, plain_table, title_of
from circuit_probe.views.lettering import plain, token_style, visible
from circuit_probe.views.plots.marks import draw_bars, numbers

_MOST_TOKEN_LABELS = 64  # Past this, the axis shows positions instead.
_KINDS = {True: ("induction predicts it", BLUE), False: ("other tokens", GREY)}


def plot_token_losses(
    table: pd.DataFrame, *, prompt: int | None = None, ax: Axes | None = None
) -> Figure:
    """Draw the loss on each token of one prompt, and mark those that induction predicts.

    Args:
        table: From `cp.token_losses`. If it has an ablation, a line from each bar leads to the
            ablated loss. A chat's template is left out.
        prompt: The prompt's index. By default, the table's first.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> figure = cp.plot_token_losses(cp.token_losses("wired-2l", "abcabc"))
    """
    columns = ["prompt_index", "position", "next_token", "loss", "induction_predicts"]
    table = plain_table(table, columns, "cp.token_losses")
    prompt = table["prompt_index"].iloc[0] if prompt is None else check_integer("prompt", prompt, 0)
    rows = table[table["prompt_index"] == prompt].sort_values("position")
    if "role" in rows:
        rows = rows[~rows["role"].isin(["template"])]
    if rows.empty:
        raise InputError(f"The table has no rows for prompt {prompt}.")
    figure, (axis,) = panels(ax, (COLUMN if len(rows) <= 26 else PAGE, 2.5))
    labelled, predicted = len(rows) <= _MOST_TOKEN_LABELS, rows["induction_predicts"].astype(bool)
    at = rows["position"] + 1
    if labelled:  # What is left out leaves a gap of one bar.
        at = at.diff().clip(upper=2).fillna(at).cumsum()
    axis.bar(at, numbers(rows["loss"]), color=[_KINDS[kind][1] for kind in predicted])
    entries: list[LegendEntry] = [(Patch(color=c), name) for name, c in _KINDS.values()]
    if "loss_ablated" in rows:
        axis.vlines(at, rows["loss"], rows["loss_ablated"], RED, linewidth=0.6)
        entries.append((axis.scatter(at, rows["loss_ablated"], s=6, color=RED, lw=0), "ablated"))
    if labelled:
        axis.set_xticks(at, list(map(visible, rows["next_token"])), rotation=90, **token_style())
    folded = ", without the template" * ("role" in rows)
    axis.set(xlabel=("Token predicted" if labelled else "Position") + folded, ylabel="Loss, nats")
    axis.margins(x=0.01)
    entitle(axis, f"{title_of(table)}, prompt {prompt}".removeprefix(", "))
    legend(figure, ax, entries, 3)
    return figure


def plot_examples(table: pd.DataFrame, *, top_k: int = 12, ax: Axes | None = None) -> Figure:
    """Draw the texts on which a head attends most, or a neuron or a feature is most active.

    Args:
        table: From `cp.top_examples`. Each neuron or feature in it gets its own panel.
        top_k: How many of the first rows to draw in a panel.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> figure = cp.plot_examples(cp.top_examples("wired-2l", "L1H0", ["abcabc"]))
    """
    table = plain_table(table, ["token", "context"], "cp.top_examples")
    of_head, top_k = "activation" not in table, check_integer("top_k", top_k)
    if of_head:
        table = plain_table(table, ["attended_token", "attention"], "cp.top_examples")
    title, by_facet = (
        (title_of(table), {"": table}) if of_head else facets(table, {"label": "{}"}, ax)
    )
    height = sum(0.16 * min(len(rows), top_k) + 0.7 for rows in by_facet.values())
    figure, axes = panels(ax, (PAGE, height), len(by_facet))
    measure = "attention" if of_head else "activation"
    for axis, (facet, every) in zip(axes, by_facet.items(), strict=True):
        rows = every.head(top_k)
        tokens = rows["token"].map(visible)
        if of_head:
            tokens += " → " + rows["attended_token"].map(visible)
            axis.set_xlim(0, 1)
        width = tokens.str.len().max()
        names = [
            f"{plain(context, 48)}  │ {token:<{width}}"
            for context, token in zip(rows["context"], tokens, strict=True)
        ]
        draw_bars(axis, names, rows, measure, measure.capitalize())
        for text in axis.get_yticklabels():
            text.set(**token_style())
        axis.set_ylabel("Text │ token → attended" if of_head else "Text │ token")
        entitle(axis, ", ".join(filter(None, [title, plain(facet)])))
    return figure
