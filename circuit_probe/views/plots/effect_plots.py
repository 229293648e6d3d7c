"""The effects of patching, in whichever shape the table has."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from circuit_probe.errors import InputError
from circuit_probe.views.canvas import COLUMN, PAGE, entitle, finish, panels
from circuit_probe.views.drawable import ResultLike
from circuit_probe.views.facets import (
    ESTIMATES,
    FACET_TITLES,
    facets,
    plain_table,
    require_numbers,
    template_stretches,
)
from circuit_probe.views.lettering import FOLDED, Style, plain, token_style, visible
from circuit_probe.views.plots.marks import (
    colour_bar,
    colour_scale,
    draw_bars,
    draw_grid,
    head_grid,
    numbers,
    strongest,
)

_ORIGIN = "cp.patch or cp.patch_paths"
_LABEL = "Share of the gap"
_ACROSS = {
    "position": "Position",
    "reply_index": "Token of the reply, as in the first pair",
    "prompt_index": "Pair",
}
_MOST_ROWS = 36  # Of a grid, so that each has room for its name.
_MOST_POSITIONS = 56  # As many tokens as can be named across a page.
_MOST_BARS = 24
_BARS_UNDER_A_GRID = 8


def plot_effects(table: pd.DataFrame | ResultLike, *, ax: Axes | None = None) -> Figure:
    """Draw the effects of patching, on a scale centred on zero.

    Heads are a grid of layers by heads, with the strongest as bars under it. A table by position,
    by a reply's token or by prompt is a grid of nodes by those, and is averaged over prompts if
    it has both. The rest are bars. Where there are too many nodes, the strongest are drawn. A
    stretch of a chat's template is one column, with its largest effect. A hatched cell was not
    measured. The figure says each of these, and which effects are estimates.

    Args:
        table: From `cp.patch`, `cp.patch_paths`, `cp.score_edges` or `cp.find_directions`, or
            the result of `cp.find_neurons`.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure, with a panel for each model, step or site in the table.

    Example:
        >>> task = cp.make_task("induction", "toy-2l", n=4)
        >>> figure = cp.plot_effects(cp.patch("toy-2l", task, "head"))
    """
    table = plain_table(getattr(table, "nodes", table), ["effect"], _ORIGIN)
    require_numbers(table, "effect")
    table = table.assign(node=_node_names(table), exact=_is_exact(table))
    if table["exact"].nunique() > 1:
        wholly = table.groupby("node")["exact"].transform("all")
        table["node"] = table["node"].where(wholly, "≈" + table["node"])
    both = {"reply_index": "reply token {}"} if "position" in table else {}
    title, by_facet = facets(table, FACET_TITLES | {"site": "{}"} | both, ax)
    title = ", ".join(filter(None, [title, *_method_in_words(table)]))
    keys = [key for key in ("node", *_ACROSS, "seed") if key in table]
    if any(rows.duplicated(keys).any() for rows in by_facet.values()):
        raise InputError("The table has a node twice. Draw each call's table on its own.")

    grids = {facet: grid for facet, rows in by_facet.items() if (grid := _grid(rows)) is not None}
    ranked = (
        ax is None and len(by_facet) == 1 and [g.columns.name for g in grids.values()] == ["Head"]
    )
    figure, axes = _canvas(ax, by_facet, grids, ranked)
    values = [value for grid in grids.values() for value in numbers(grid).ravel()]
    scale, images = colour_scale(values, centred=True), {}
    for axis, (facet, rows) in zip(axes, by_facet.items(), strict=False):
        if facet in grids:
            images[axis] = _draw_grid(axis, grids[facet], scale)
        else:
            _draw_nodes(axis, rows, _MOST_BARS)
        entitle(axis, plain(facet) if facet else title)
    if ranked:
        _draw_nodes(axes[1], table, _BARS_UNDER_A_GRID)
    if images:
        colour_bar(next(iter(images.values())), list(images), _LABEL)
    finish(figure, axes[len(by_facet) + ranked :], title if len(by_facet) > 1 else "")
    return figure


def _is_exact(table: pd.DataFrame) -> pd.Series | bool:
    if "exact" in table:
        return table["exact"].isin([True]) | (table["effect"].isna() & table["exact"].any())
    # An earlier release had no such column. Beside an `estimate`, its `effect` was exact.
    return "estimate" in table or table.attrs.get("settings", {}).get("method") not in ESTIMATES


def _method_in_words(table: pd.DataFrame) -> list[str | None]:
    settings = table.attrs.get("settings", {})
    targets, window = settings.get("targets"), settings.get("window", 1)
    if "random" in table and table["random"].notna().any():  # The control of `find_directions`.
        return [f"one direction\nrandom ones: at most {table['random'].abs().max():.2g}"]
    estimated = "≈: estimated" if table["exact"].any() else "estimated"
    return [
        f"{window} layers at a time" if window > 1 else None,
        targets and f"paths into {targets[0] if len(targets) == 1 else f'{len(targets)} targets'}",
        {"denoise": "denoising", "noise": "noising"}.get(settings.get("direction", "")),
        None if table["exact"].all() else estimated,
    ]


def _node_names(table: pd.DataFrame) -> pd.Series:
    if "source" in table and "target" in table:
        return table["source"].astype(str) + " → " + table["target"].astype(str)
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
        if not of_heads or "source" in rows or rows["exact"].nunique() > 1:
            return None
        heads = rows.astype({"layer": int, "head": int})
        return head_grid(heads, "effect").rename_axis(index="Layer", columns="Head")

    order = rows.sort_values([key for key in ("layer", "head") if key in rows], kind="stable")
    grid = rows.groupby(["node", across], sort=False)["effect"].mean().unstack()
    grid, side, under = grid.reindex(order["node"].unique()), "", _ACROSS[across]
    if across != "prompt_index" and "prompt_index" in rows:
        under += ", mean over pairs"
    if across == "position":
        grid, under = _by_position(grid, rows, under)
    elif across == "reply_index":
        grid = grid.sort_index(axis=1)
        if "prompt_index" in rows:  # A shorter reply adds nothing, so that the parts still sum.
            grid *= rows.groupby(across)["prompt_index"].nunique() / rows["prompt_index"].nunique()
        tokens = rows.groupby(across)["reply_token"].first()
        grid = grid.rename(columns=lambda at: _position_name(at, tokens[at]))
    else:
        grid = grid.sort_index(axis=1)
    if len(grid) > _MOST_ROWS:
        side = f"The strongest {_MOST_ROWS} of {len(grid):,}"
        grid = grid[grid.index.isin(grid.abs().max(axis=1).nlargest(_MOST_ROWS).index)]
    return grid.rename_axis(index=side, columns=under)


def _by_position(grid: pd.DataFrame, rows: pd.DataFrame, under: str) -> tuple[pd.DataFrame, str]:
    """Indices in the order of the prompt, and names in the order of the table."""
    stretches, columns = template_stretches(rows), {}
    named = "token" in rows and stretches.nunique() <= _MOST_POSITIONS
    tokens = rows.groupby("position")["token"].first().dropna() if named else {}
    for first, own in stretches.groupby(stretches, sort=False):
        high, low = grid[own.index].max(axis=1), grid[own.index].min(axis=1)
        name = f"{FOLDED} {first}–{own.index[-1]}"
        name = name if len(own) > 1 else _position_name(first, tokens.get(first))
        columns[name] = high.where(high >= -low, low)
    folded = f"\n{FOLDED}: the template, by its largest effect" * (len(columns) < len(stretches))
    return pd.DataFrame(columns), under + folded


def _position_name(position: int | str, token: object) -> str:
    if isinstance(position, str):
        return plain(position)
    return str(position) if pd.isna(token) else f"{visible(str(token))} {position:>2}"


def _canvas(
    ax: Axes | None, by_facet: dict[str, pd.DataFrame], grids: dict[str, pd.DataFrame], ranked: bool
) -> tuple[Figure, list[Axes]]:
    lines = max(
        len(grids[facet]) if facet in grids else min(rows["node"].nunique(), _MOST_BARS)
        for facet, rows in by_facet.items()
    )
    upright = any(grid.columns.name not in ("Head", "Pair") for grid in grids.values())
    height = min(0.125 * max(lines, 7), 4.5) + (1.45 if upright else 0.7)
    if ranked:
        return panels(ax, (COLUMN, height + 1.4), 2, 1, height_ratios=[height - 0.7, 1])
    wide = upright and max(len(grid.columns) for grid in grids.values()) > 22
    columns = 1 if wide else min(len(by_facet), 2)
    rows = -(-len(by_facet) // columns)
    return panels(ax, (PAGE if wide or columns > 1 else COLUMN, rows * height), rows, columns)


def _draw_grid(axis: Axes, grid: pd.DataFrame, scale: Style) -> AxesImage:
    upright = grid.columns.name not in ("Head", "Pair")
    image = draw_grid(axis, grid, scale, (_MOST_ROWS, _MOST_POSITIONS if upright else 12))
    blank = "\nHatched: not measured" * bool(grid.isna().any(axis=None))
    axis.set(xlabel=grid.columns.name + blank, ylabel=grid.index.name)
    crowded = len(grid.columns) * max(len(str(name)) for name in grid.columns) > 30
    for text in axis.get_xticklabels() if upright else ():
        text.set(rotation=90 if crowded else 0, **token_style())
    return image


def _draw_nodes(axis: Axes, rows: pd.DataFrame, most: int) -> None:
    if rows["node"].duplicated().any():  # One row a seed, whose errors are not their mean's.
        rows = rows.groupby("node", sort=False, as_index=False)["effect"].mean()
    if len(rows) > most:
        axis.set_ylabel(f"Strongest {most} of {len(rows):,}")
        rows = strongest(rows, "effect", most)
    draw_bars(axis, rows["node"], rows, "effect", _LABEL)
    reach = np.abs(axis.get_xlim()).max()
    axis.set_xlim(-reach, reach)
