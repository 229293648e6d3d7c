"""One head's attention pattern on one prompt."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuit_probe.errors import InputError
from circuit_probe.labels import HeadLike, parse_head
from circuit_probe.views.canvas import COLUMN, entitle, panels
from circuit_probe.views.drawable import PatternsLike
from circuit_probe.views.facets import plain_table, template_stretches
from circuit_probe.views.lettering import FOLDED, token_style, visible
from circuit_probe.views.plots.marks import colour_bar

_MOST_TOKEN_LABELS = 128  # Past this, the axes show positions instead.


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
    columns = ["prompt_index", "label", "query_pos", "key_pos", "query_token", "attention"]
    table = plain_table(patterns.table(1) if recorded else patterns, columns, "cp.Patterns")
    if head is None and (n_heads := table["label"].nunique()) > 1:
        raise InputError(
            f'{n_heads} heads were recorded. Choose one, as head="{table["label"][0]}".'
        )
    label = parse_head(table["label"][0] if head is None else head).label
    matrix = patterns.matrix(label, prompt).numpy() if recorded else None
    rows = table[(table["label"] == label) & (table["prompt_index"] == prompt)]
    if rows.empty:
        raise InputError(f"The table has no rows for {label} on prompt {prompt}.")
    n = int(rows["query_pos"].max()) + 1
    if matrix is None:
        matrix = np.full((n, n), np.nan)
        matrix[rows["query_pos"], rows["key_pos"]] = rows["attention"]
    queries = rows.groupby("query_pos").first().reindex(range(n))
    tokens = [visible(str(token)) for token in queries["query_token"].fillna("")]
    weighted = table.attrs.get("settings", {}).get("value_weighted", np.nanmax(matrix) > 1.001)
    first = int(hide_bos)
    if len(tokens) == first:
        raise InputError(f"Prompt {prompt} has one token, so hide_bos leaves nothing to draw.")
    title = f"{label}, without {tokens[0]}" if hide_bos else label
    matrix, tokens = matrix[first:, first:], tokens[first:]
    roles = pd.DataFrame({"position": range(n), "role": queries.get("query_role")})
    stretches = template_stretches(roles[first:]).to_numpy()
    starts, sizes = np.unique(stretches - first, return_counts=True)
    if len(starts) < len(tokens) and len(starts) <= _MOST_TOKEN_LABELS:
        as_keys = pd.DataFrame(matrix.T).groupby(stretches).sum(min_count=1).T
        matrix = as_keys.groupby(stretches).mean().to_numpy()
        tokens = [
            FOLDED if size > 1 else tokens[at] for at, size in zip(starts, sizes, strict=True)
        ]
        title += f"\n{FOLDED}: the template, summed over its keys"
    n = len(tokens)
    side = max(0.1 * n + 1.3, COLUMN) if n <= _MOST_TOKEN_LABELS else COLUMN
    figure, (axis,) = panels(ax, (side, side - 0.4))
    future = np.triu(np.ones((n, n), dtype=bool), 1)
    top = np.nanmax(matrix, initial=1e-9) if weighted or hide_bos else 1
    low, high = first - 0.5, first + n - 0.5
    image = axis.imshow(
        np.ma.array(matrix, mask=future),
        "viridis",
        vmin=0,
        vmax=top,
        extent=(low, high, high, low),
        aspect="auto",
        interpolation="none",
    )
    if n <= _MOST_TOKEN_LABELS:
        axis.set_xticks(range(first, first + n), tokens, rotation=90, **token_style())
        axis.set_yticks(range(first, first + n), tokens, **token_style())
        axis.tick_params(length=0)
    axis.set(xlabel="Key (attended to)", ylabel="Query (attending)")
    entitle(axis, title)
    colour_bar(image, [axis], "Attention × norm of the value" if weighted else "Attention")
    return figure
