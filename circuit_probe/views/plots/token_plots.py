"""Figures along a prompt's tokens: attention, the logit lens, losses and the top examples."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from circuit_probe.errors import InputError, check_integer
from circuit_probe.labels import HeadLike, parse_head
from circuit_probe.views import canvas, facets
from circuit_probe.views.canvas import BLUE, COLUMN, GREY, PAGE, RED, panel
from circuit_probe.views.facets import plain_table, require_one_row, title_of
from circuit_probe.views.lettering import FOLDED, cut, plain, token_style, visible
from circuit_probe.views.plots import marks

if TYPE_CHECKING:
    from torch import Tensor

_MOST_NAMED_KEYS, _MOST_NAMED_BARS = 128, 64  # Past these, an axis shows positions, not tokens.
_MOST_CELLS, _CELL_CHARACTERS = 12, 9  # As many as can be written across a page, and in each.
_KINDS = {True: ("induction predicts it", BLUE), False: ("other tokens", GREY)}


class PatternsLike(Protocol):
    """A `cp.Patterns` pass that has been run."""

    def matrix(self, head: HeadLike, prompt: int, /) -> Tensor: ...

    def table(self, top_k: int | None, /) -> pd.DataFrame: ...


def plot_pattern(
    patterns: PatternsLike | pd.DataFrame,
    head: HeadLike | None = None,
    *,
    prompt: int = 0,
    hide_bos: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Draw one head's attention on one prompt, with a row for each token that attends.

    A stretch of a chat's template is one column, its sum, and one row, its mean.

    Args:
        patterns: A `cp.Patterns` pass that has been run, or its table.
        head: Such as `"L1H2"`. It may be left out if only one was recorded.
        prompt: The prompt's index.
        hide_bos: Leave out the first position, where an idle head rests, and fit the colours to
            the others. Their weights are not normalised again.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> patterns = cp.Patterns("L1H0")
        >>> _ = cp.run("wired-2l", "abcab", patterns)
        >>> figure = cp.plot_pattern(patterns, "L1H0")
    """
    recorded = hasattr(patterns, "matrix") and not isinstance(patterns, pd.DataFrame)
    keys = ["prompt_index", "label", "query_pos", "key_pos"]
    table = patterns.table(1) if recorded else patterns
    table = plain_table(table, [*keys, "query_token", "attention"], "cp.Patterns")
    if head is None and len(heads := table["label"].unique()) > 1:
        raise InputError(f'{len(heads)} heads were recorded. Choose one, as head="{heads[0]}".')
    title = parse_head(table["label"][0] if head is None else head).label
    matrix = patterns.matrix(title, prompt).numpy() if recorded else None
    rows = table[(table["label"] == title) & (table["prompt_index"] == prompt)]
    if rows.empty:
        raise InputError(f"The table has no rows for {title} on prompt {prompt}.")
    require_one_row(rows, "a query's key", *keys)
    every = range(int(rows["query_pos"].max()) + 1)
    if matrix is None:
        matrix = rows.pivot(index="query_pos", columns="key_pos", values="attention")
    grid = pd.DataFrame(matrix).reindex(index=every, columns=every)
    queries = rows.groupby("query_pos").first().reindex(every)
    tokens = queries["query_token"].map(visible)
    weighted = table.attrs.get("settings", {}).get("value_weighted", grid.max().max() > 1.001)
    if hide_bos:
        if len(grid) == 1:
            raise InputError(f"Prompt {prompt} has one token, so hide_bos leaves nothing to draw.")
        title, grid = f"{title}, without {tokens[0]}", grid.iloc[1:, 1:]
    roles = pd.DataFrame({"position": every, "role": queries.get("query_role")}).loc[grid.index]
    stretches = facets.template_stretches(roles)
    if named := stretches.nunique() <= _MOST_NAMED_KEYS:
        grid = grid.T.groupby(stretches).sum(min_count=1).T.groupby(stretches).mean()
        tokens[stretches[stretches.duplicated()].unique()] = FOLDED
        grid = grid.rename(index=tokens, columns=tokens)
        title += f"\n{FOLDED}: the template, summed over its keys" * (len(grid) < len(stretches))

    side = max(0.1 * len(grid) + 1.3, COLUMN) if named else COLUMN
    figure, axis = panel(ax, (side, side - 0.4), title)
    scale = marks.colour_scale(grid) if weighted or hide_bos else marks.colour_scale(at_least=1)
    past = grid.where(np.tri(len(grid), dtype=bool))
    marks.draw_grid(axis, past, scale, (len(grid), len(grid)) if named else (8, 8))
    axis.patch.set_hatch("")  # No token can attend to a later one.
    marks.as_tokens(axis.xaxis, rotation=90 * named)
    marks.as_tokens(axis.yaxis)
    axis.set(xlabel="Key (attended to)", ylabel="Query (attending)")
    marks.colour_bar(scale, [axis], "Attention × norm of the value" if weighted else "Attention")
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
    keys = ["layer", "position"]
    table = plain_table(table, [*keys, "token", "probability", "input_token"], "cp.logit_lens")
    require_one_row(table.drop_duplicates([*keys, "input_token"]), "a position", *keys)
    rows, folded = _without_template(table, table["position"] == table["position"].max())
    positions = sorted(set(rows["position"]))
    best = rows[rows["position"].isin(positions[-_MOST_CELLS:])]
    best = best.sort_values("probability", ascending=False).drop_duplicates(keys)
    best = best.assign(token=best["token"].map(_fitted)).set_index(keys)
    grid, tokens = (best[name].unstack().sort_index()[::-1] for name in ("probability", "token"))
    inputs = best.groupby("position")["input_token"].first()
    grid.columns = [f"{_fitted(token)}\n{position}" for position, token in inputs.items()]
    some = f", the last {len(inputs)} of {len(positions):,}" * (len(inputs) < len(positions))
    under = f"Input token and its position{some}{folded}"

    size = (COLUMN if len(inputs) <= 4 else PAGE, max(0.17 * len(grid), 0.9) + 0.8)
    figure, axis = panel(ax, size, title_of(table))
    scale = marks.colour_scale(at_least=1)
    marks.draw_grid(axis, grid.rename_axis(index="Layers passed", columns=under), scale, grid.shape)
    marks.write_cells(axis, tokens, size=6, **token_style())
    marks.as_tokens(axis.xaxis, size=6)
    marks.colour_bar(scale, [axis], "Probability")
    return figure


def _fitted(token: str) -> str:
    return cut(visible(token), _CELL_CHARACTERS)


def _without_template(table: pd.DataFrame, kept: object = False) -> tuple[pd.DataFrame, str]:
    """The rows that are not a chat's template, or are `kept`; and words to say so."""
    rows = table[~table["role"].isin(["template"]) | kept] if "role" in table else table
    return rows, ", without the template" * (len(rows) < len(table))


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
    keys = ["prompt_index", "position"]
    columns = [*keys, "next_token", "loss", "induction_predicts"]
    table = plain_table(table, columns, "cp.token_losses")
    require_one_row(table, "a token", *keys)
    prompt = table["prompt_index"].iloc[0] if prompt is None else check_integer("prompt", prompt, 0)
    rows, folded = _without_template(table[table["prompt_index"] == prompt].sort_values("position"))
    if rows.empty:
        raise InputError(f"The table has no rows for prompt {prompt}.")
    title = f"{title_of(table)}, prompt {prompt}".removeprefix(", ")
    figure, axis = panel(ax, (COLUMN if len(rows) <= 26 else PAGE, 2.5), title)
    at, named = rows["position"] + 1, len(rows) <= _MOST_NAMED_BARS
    if named:
        at = at.diff().clip(upper=2).fillna(at).cumsum()  # What is left out is a gap of one bar.
        axis.set_xticks(at, list(map(visible, rows["next_token"])), rotation=90, **token_style())
    colours = [_KINDS[bool(kind)][1] for kind in rows["induction_predicts"]]
    axis.bar(at, marks.numbers(rows["loss"]), color=colours)
    entries: canvas.Legend = {name: Patch(color=colour) for name, colour in _KINDS.values()}
    if "loss_ablated" in rows:
        axis.vlines(at, rows["loss"], rows["loss_ablated"], RED, linewidth=0.6)
        entries["ablated"] = axis.scatter(at, rows["loss_ablated"], s=6, color=RED, lw=0)
    axis.set(xlabel=("Token predicted" if named else "Position") + folded, ylabel="Loss, nats")
    axis.margins(x=0.01)
    canvas.legend(figure, ax, entries, 3)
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
    title, by_facet = facets.facets(table, {"label": "{}"}, ax)
    height = 0.16 * min(max(map(len, by_facet.values())), top_k) + 0.7
    figure, axes = canvas.panels(ax, (PAGE, height), len(by_facet))
    measure = "attention" if of_head else "activation"
    for axis, (facet, every) in zip(axes, by_facet.items(), strict=True):
        rows = every.head(top_k)
        tokens = rows["token"].map(visible)
        if of_head:
            tokens += " → " + rows["attended_token"].map(visible)
            axis.set_xlim(0, 1)
        texts = rows["context"].map(lambda context: plain(context, 48))
        rows = rows.assign(label=texts + "  │ " + tokens.str.ljust(tokens.str.len().max()))
        marks.draw_bars(axis, rows, measure, measure.capitalize())
        marks.as_tokens(axis.yaxis)
        axis.set_ylabel("Text │ token" + " → attended" * of_head)
        canvas.entitle(axis, ", ".join(filter(None, [title, plain(facet)])))
    return figure
