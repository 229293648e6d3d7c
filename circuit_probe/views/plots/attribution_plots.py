"""Ranked bars of what matters most: to a logit, to a head's attention, or to the loss."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuit_probe.errors import check_integer
from circuit_probe.views.canvas import COLUMN, Legend, legend, panel
from circuit_probe.views.diagrams.painting import plot_circuit
from circuit_probe.views.facets import ResultLike, plain_table, require_one_row, title_of
from circuit_probe.views.lettering import Style
from circuit_probe.views.plots import marks

# Terms of a logit that no component writes, for a table stored without the column `constant`.
_CONSTANTS = ("logit_mean", "unembed.bias", "logit_cap")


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
    require_one_row(table, "a component", "label")
    constant = table.get("constant", table["label"].isin(_CONSTANTS)).astype(bool)
    figure, axis, rows = _ranked(ax, table[~constant], "logit", top_k, 0.135 * constant.sum())
    marks.draw_bars(axis, rows, "logit", "Direct effect on the logit")
    rest = table.loc[~constant, "logit"].drop(rows.index)
    apart = [(f"{len(rest):,} smaller, together", rest.sum())] * bool(len(rest))
    apart += zip(table["label"][constant], table["logit"][constant], strict=True)
    legend(figure, ax, {f"not drawn: {name} {value:+,.2f}": None for name, value in apart})
    return figure


def plot_explanation(
    table: pd.DataFrame | ResultLike, *, top_k: int = 12, ax: Axes | None = None
) -> Figure:
    """Draw what most makes a head attend where it does: pairs of a query's source and a key's.

    Args:
        table: From `cp.explain_attention`. The result of `cp.explain_prediction` is drawn as
            `cp.plot_circuit` draws it.
        top_k: How many bars to draw.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> figure = cp.plot_explanation(cp.explain_attention("wired-2l", "L1H0", "abcabc"))
    """
    if not isinstance(table, pd.DataFrame) and getattr(table, "kind", None) == "prediction":
        return plot_circuit(table, ax=ax)
    keys = ["query_source", "key_source"]
    table = plain_table(table, [*keys, "contribution"], "cp.explain_attention")
    require_one_row(table, "a pair of sources", *keys)
    figure, axis, rows = _ranked(ax, table, "contribution", top_k)
    rows = rows.assign(label=rows["query_source"] + " × " + rows["key_source"])
    marks.draw_bars(axis, rows, "contribution", "Contribution", len(table))
    axis.set_ylabel(f"Query × key\n{axis.get_ylabel()}".strip())
    return figure


def plot_ablation(table: pd.DataFrame, *, top_k: int = 20, ax: Axes | None = None) -> Figure:
    """Draw the largest changes in loss from ablating heads, beside their controls if any.

    Args:
        table: From `cp.ablate_heads`. One by prompt is drawn as its mean, with a dot a prompt.
        top_k: How many bars to draw.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> figure = cp.plot_ablation(cp.ablate_heads("wired-2l", ["L0H0", "L1H0"], n_sequences=2))
    """
    means = table = plain_table(table, ["label", "loss_change"], "cp.ablate_heads")
    require_one_row(table, "a head", "label", "prompt_index")
    if by_prompt := table["label"].duplicated().any():
        changes = table.groupby("label", sort=False)["loss_change"]
        means = changes.agg(loss_change="mean", loss_change_sem="sem").reset_index()
        means.attrs = table.attrs
    figure, axis, rows = _ranked(ax, means, "loss_change", top_k)
    names = [f"{n.count('+') + 1} heads" if n.count("+") > 2 else n for n in rows["label"]]
    marks.draw_bars(axis, rows.assign(label=names), "loss_change", "Rise in loss, nats", len(means))
    entries: Legend = {}
    if by_prompt:
        places = table["label"].map({label: place for place, label in enumerate(rows["label"])})
        entries["one prompt"] = axis.scatter(table["loss_change"], places, 3, "k", alpha=0.4, lw=0)
    if "control_mean" in rows and rows["control_mean"].notna().any():
        mean, spread = marks.numbers(rows[["control_mean", "control_sd"]]).T
        style: Style = marks.ERRORS | {"color": "black", "mfc": "white", "markersize": 3.5}
        controls = axis.errorbar(mean, np.arange(len(rows)) + 0.25, xerr=spread, fmt="D", **style)
        entries["random controls (mean ± standard deviation)"] = controls
    legend(figure, ax, entries)
    return figure


def _ranked(
    ax: Axes | None, table: pd.DataFrame, name: str, top_k: int, room: float = 0
) -> tuple[Figure, Axes, pd.DataFrame]:
    """The rows with the `top_k` largest values, and a figure with `room` inches to spare."""
    rows = marks.strongest(table, name, check_integer("top_k", top_k))
    return *panel(ax, (COLUMN, 0.17 * len(rows) + 1 + room), title_of(table)), rows
