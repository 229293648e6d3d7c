"""Shares of a task's gap: the effects of patching, and a circuit's faithfulness."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuit_probe.views import canvas, facets
from circuit_probe.views.canvas import BLUE, COLUMN, GREEN, GREY, PAGE, PINK, RED
from circuit_probe.views.facets import ResultLike, plain_table
from circuit_probe.views.lettering import FOLDED, Style, plain, visible
from circuit_probe.views.plots import marks

_ORIGIN = "cp.patch or cp.patch_paths"
_ACROSS = {"position": "Position", "reply_index": "Token of one reply", "prompt_index": "Pair"}
_MOST_ROWS = 36  # Of a grid, so that each has room for its name.
_MOST_POSITIONS = 56  # As many tokens as can be named across a page.
_MOST_BARS = 24
_BARS_UNDER_A_GRID = 8

# How each row of a circuit's `checks` is drawn: its name, marker, colour and size.
_CHECKS = {
    "circuit": ("the circuit", "*", "black", 8),
    "without_circuit": ("all {parts} but the circuit's", "X", RED, 5),
    "random": ("random, of its size", "s", GREEN, 7),
    "at_positions": ("kept only at its positions", "D", PINK, 3.5),
    "errors": ("only the dictionaries' errors", "^", PINK, 4),
}


def plot_effects(table: pd.DataFrame | ResultLike, *, ax: Axes | None = None) -> Figure:
    """Draw the effects of patching, on a scale centred on zero.

    Heads are a grid of layers by heads, with the strongest as bars under it. A table by position,
    by a reply's token or by prompt is a grid of nodes by those, and is averaged over prompts if
    it has both. The rest are bars. Where there are too many nodes, the strongest are drawn. A
    stretch of a chat's template is one column, with its largest effect. A hatched cell was not
    measured. The figure says each of these, and which effects are estimates.

    Args:
        table: From `cp.patch`, `cp.patch_paths`, `cp.score_edges` or `cp.find_directions`, or
            the result of `cp.find_neurons`; or a circuit's or an explanation's `.nodes`.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure, with a panel for each model, step or site in the table.

    Example:
        >>> task = cp.make_task("induction", "toy-2l", n=4)
        >>> figure = cp.plot_effects(cp.patch("toy-2l", task, "head"))
    """
    given = table if isinstance(table, pd.DataFrame) else getattr(table, "nodes", table)
    table = plain_table(given, ["effect"], _ORIGIN)
    facets.require_numbers(table, "effect")
    table = table.assign(label=_node_names(table), exact=_is_exact(table))
    measure = "Logits lost without it" if "flow" in table else "Share of the gap"
    if "attends_to" in table:  # A result's nodes, which these describe. They divide no effect.
        table = table.drop(columns=["position", "group"], errors="ignore")
    if table["exact"].nunique() > 1:
        wholly = table.groupby("label")["exact"].transform("all")
        table["label"] = table["label"].where(wholly, "≈" + table["label"])
    keys = facets.FACET_TITLES | {"site": "{}"}
    keys |= {"reply_index": "reply token {}"} if "position" in table else {}
    title, by_facet = facets.facets(table, keys, ax)
    title = ", ".join(filter(None, [title, *_method_in_words(table)]))
    facets.require_one_row(table, "a node", "label", "seed", *_ACROSS, *keys)

    grids = {facet: grid for facet, rows in by_facet.items() if (grid := _grid(rows)) is not None}
    figure, axes = _canvas(ax, by_facet, grids)
    scale, coloured = marks.colour_scale(*grids.values(), centred=True), []
    for axis, (facet, rows) in zip(axes, by_facet.items(), strict=False):
        canvas.entitle(axis, plain(facet) or title)
        if (grid := grids.get(facet)) is None:
            _draw_nodes(axis, rows, measure, _MOST_BARS)
            continue
        marks.draw_grid(axis, grid, scale, (_MOST_ROWS, _MOST_POSITIONS if _named(grid) else 12))
        coloured.append(axis)
        if _named(grid):
            marks.as_tokens(axis.xaxis, rotation=90 * _crowded(grid))
    if len(axes) > len(by_facet):
        _draw_nodes(axes[1], table, measure, _BARS_UNDER_A_GRID)
    if coloured:
        marks.colour_bar(scale, coloured, measure)
    canvas.entitle_all(figure, title if len(by_facet) > 1 else "")
    return figure


def _is_exact(table: pd.DataFrame) -> pd.Series | bool:
    if "exact" in table:
        return table["exact"].isin([True]) | (table["effect"].isna() & table["exact"].any())
    return not facets.was_estimated(table)


def _method_in_words(table: pd.DataFrame) -> list[str | None]:
    settings = table.attrs.get("settings", {})
    targets, window = settings.get("targets"), settings.get("window", 1)
    if "random" in table and table["random"].notna().any():  # The control of `find_directions`.
        return [f"one direction\nrandom ones: at most {table['random'].abs().max():.2g}"]
    estimated = "≈: estimated" if table["exact"].any() else "estimated"
    return [
        "one direction" if settings.get("along") else None,
        f"{window} layers at a time" if window > 1 else None,
        targets and f"paths into {targets[0] if len(targets) == 1 else f'{len(targets)} targets'}",
        {"denoise": "denoising", "noise": "noising"}.get(settings.get("direction", "")),
        None if table["exact"].all() else estimated,
    ]


def _node_names(table: pd.DataFrame) -> pd.Series:
    if "source" in table and "target" in table:
        return table["source"].astype(str) + " → " + table["target"].astype(str)
    if "flow" in table and "position" in table:  # An explanation has a node at each position.
        return table["label"] + "@" + table["position"].astype(str)
    if "nodes" in table:
        return table["group"]
    named = table.get("place", table.get("label"))  # Tables of earlier releases have `place`.
    # There, a neuron's `label` is its MLP's.
    if named is not None and not ("neuron" in table and named.str.startswith("MLP").any()):
        return named.astype(str)
    names = "L" + plain_table(table, ["layer"], _ORIGIN)["layer"].astype("Int64").astype(str)
    for unit, mark in (("head", "H"), ("neuron", "N")):
        if unit in table:
            names += (mark + table[unit].astype("Int64").astype(str)).where(table[unit].notna(), "")
    return names if named is None else names.where(table["neuron"].notna(), named)


def _grid(rows: pd.DataFrame) -> pd.DataFrame | None:
    """The effects as a grid whose axes carry the figure's labels. `None` where bars suit better."""
    across = next((key for key in _ACROSS if key in rows and rows[key].notna().any()), None)
    if across is None:
        of_heads = {"layer", "head"} <= set(rows) and rows["head"].notna().all()
        alike = "source" not in rows and rows["exact"].nunique() == 1
        return marks.head_grid(rows, "effect") if of_heads and alike else None

    order = rows.sort_values([key for key in ("layer", "head") if key in rows], kind="stable")
    grid = rows.groupby(["label", across], sort=across != "position")["effect"].mean().unstack()
    grid, side, under = grid.reindex(order["label"].unique()), "", _ACROSS[across]
    if across != "prompt_index" and "prompt_index" in rows:
        under += ", mean over pairs"
    if across == "position":
        n_positions, grid = len(grid.columns), _by_position(grid, rows)
        under += f"\n{FOLDED}: the template, by its largest effect" * (grid.shape[1] < n_positions)
    elif across == "reply_index":
        if "prompt_index" in rows:  # A shorter reply adds nothing, so that the parts still sum.
            grid *= rows.groupby(across)["prompt_index"].nunique() / rows["prompt_index"].nunique()
        tokens = rows.groupby(across)["reply_token"].first()
        grid = grid.rename(columns=lambda at: _position_name(at, tokens[at]))
    if len(grid) > _MOST_ROWS:
        side = f"The strongest {_MOST_ROWS} of {len(grid):,}"
        grid = grid[grid.index.isin(grid.abs().max(axis=1).nlargest(_MOST_ROWS).index)]
    return grid.rename_axis(index=side, columns=under)


def _by_position(grid: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Indices in the order of the prompt, and names in the order of the table."""
    stretches, columns = facets.template_stretches(rows), {}
    named = "token" in rows and stretches.nunique() <= _MOST_POSITIONS
    tokens = rows.groupby("position")["token"].first().dropna() if named else {}
    for first, own in stretches.groupby(stretches, sort=False):
        high, low = grid[own.index].max(axis=1), grid[own.index].min(axis=1)
        name = f"{FOLDED} {first}–{own.index[-1]}"
        name = name if len(own) > 1 else _position_name(first, tokens.get(first))
        columns[name] = high.where(high >= -low, low)
    return pd.DataFrame(columns)


def _position_name(position: int | str, token: object) -> str:
    if isinstance(position, str):
        return plain(position)
    return str(position) if pd.isna(token) else f"{visible(token)} {position:>2}"


def _named(grid: pd.DataFrame) -> bool:
    """Whether its columns have names or tokens, which need more room than numbers."""
    return isinstance(grid.columns[0], str)


def _crowded(grid: pd.DataFrame) -> bool:
    return _named(grid) and len(grid.columns) * max(map(len, grid.columns)) > 30


def _canvas(
    ax: Axes | None, by_facet: dict[str, pd.DataFrame], grids: dict[str, pd.DataFrame]
) -> tuple[Figure, list[Axes]]:
    """A panel for each facet. A lone grid of heads has a second, for its strongest."""
    lines = max(
        len(grids[facet]) if facet in grids else min(rows["label"].nunique(), _MOST_BARS)
        for facet, rows in by_facet.items()
    )
    height = min(0.125 * max(lines, 7), 4.5)
    if len(by_facet) == 1 and any(grid.columns.name == "Head" for grid in grids.values()):
        return canvas.panels(ax, (COLUMN, (height + 2.1) / 2), 2, height_ratios=[height, 1])
    upright = max((grid.shape[1] for grid in grids.values() if _crowded(grid)), default=0)
    columns = 1 if upright > 22 else min(len(by_facet), 2)
    size = (PAGE if upright > 22 or columns > 1 else COLUMN, height + (1.45 if upright else 0.7))
    return canvas.panels(ax, size, len(by_facet), columns)


def _draw_nodes(axis: Axes, rows: pd.DataFrame, measure: str, most: int) -> None:
    if rows["label"].duplicated().any():  # One row a seed, whose errors are not their mean's.
        rows = rows.groupby("label", sort=False, as_index=False)["effect"].mean()
    shown = marks.strongest(rows, "effect", most) if len(rows) > most else rows
    marks.draw_bars(axis, shown, "effect", measure, len(rows))
    reach = np.abs(axis.get_xlim()).max()
    axis.set_xlim(-reach, reach)


def plot_faithfulness(circuit: ResultLike | pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Draw how much of the behaviour a circuit keeps at each size, with standard errors.

    Args:
        circuit: The result of `cp.find_circuit` or `cp.find_neurons`, whose controls are then
            drawn too, or its `.curve` alone.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> import pandas as pd
        >>> curve = pd.DataFrame({"size": [2, 5, 40], "faithfulness": [0.2, 0.9, 1.0]})
        >>> figure = cp.plot_faithfulness(curve)
    """
    result: Any = circuit
    given, whole = getattr(result, "curve", result), hasattr(result, "curve")
    curve = plain_table(given, ["size", "faithfulness"], "cp.find_circuit").sort_values("size")
    figure, axis = canvas.panel(ax, (COLUMN, 2.7), facets.title_of(curve))
    axis.axhline(1, color=GREY, linewidth=0.6)
    sizes, site = curve["size"], curve.attrs.get("settings", {}).get("site")
    parts = f"{site}s" if site in ("neuron", "feature") else "edges"
    # A table alone may be from `cp.evaluate_circuit`, on any pairs.
    name = "held-out faithfulness" if whole else "faithfulness"
    entries: canvas.Legend = {}
    entries[name] = marks.draw_points(axis, sizes, curve, "faithfulness", color=BLUE)
    if "error" in curve:
        line: Style = {"color": GREY, "ls": "--", "lw": 1, "marker": "_" * (len(curve) == 1)}
        (entries["mean error on a pair"],) = axis.plot(sizes, curve["error"], **line)
    for condition, row in result.checks.groupby("condition", sort=False) if whole else ():
        name, marker, colour, size = _CHECKS.get(condition, (condition, ".", GREY, 5))
        style = {"color": colour, "marker": marker, "markersize": size, "linestyle": ""}
        style["fillstyle"] = "none" if condition == "random" else "full"  # Both are near 0.
        at = [len(getattr(result, "edges", result.nodes))]
        points = marks.draw_points(axis, at, row, "faithfulness", **style)
        entries[name.format(parts=parts)] = points
    if sizes.max() > 10 * max(sizes.min(), 1):
        axis.set_xscale("log" if sizes.min() > 0 else "symlog")
        if sizes.max() < 100 * sizes.min():  # Powers of ten would be too few.
            axis.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        axis.locator_params("x", integer=True, min_n_ticks=1)
    axis.xaxis.set_major_formatter("{x:,.0f}")
    axis.set(xlabel=f"{parts.capitalize()} kept", ylabel="Share of the gap\n(± standard error)")
    canvas.legend(figure, ax, entries, 2)
    return figure
