"""The effects of patching, in whichever shape the table has."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from circuit_probe.errors import InputError
from circuit_probe.views.canvas import COLUMN, PAGE, entitle, entitle_figure, panels
from circuit_probe.views.lettering import Style, plain, token_style, visible
from circuit_probe.views.plots.facets import FACET_TITLES, facets, plain_table, require_numbers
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
_MOST_ROWS = 36  # Of a grid, so that each has room for its name.
_MOST_POSITIONS = 56  # As many tokens as can be named across a page.
_MOST_BARS = 24
_BARS_UNDER_A_GRID = 8


def plot_effects(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Draw the effects of patching, on a scale centred on zero.

    Heads are a grid of layers by heads, with the strongest as bars under it. A table by position
    or by prompt is a grid of nodes by those, and one by both is averaged over prompts. The rest
    are bars. Where there are too many nodes, the strongest are drawn, and the figure says so.

    Args:
        table: From `cp.patch`, `cp.patch_paths`, `cp.score_edges` or `cp.find_directions`, or
            the `.nodes` of `cp.find_neurons`.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure, with a panel for each model, step or site in the table.

    Example:
        >>> task = cp.make_task("induction", "toy-2l", n=4)
        >>> figure = cp.plot_effects(cp.patch("toy-2l", task, "head"))
    """
    table = plain_table(table, ["effect"], _ORIGIN)
    require_numbers(table, "effect")
    table = table.assign(node=_node_names(table))
    title, by_facet = facets(table, FACET_TITLES | {"site": "{}"}, ax)
    title = ", ".join(filter(None, [title, *_method_in_words(table)]))
    keys = [key for key in ("node", "position", "prompt_index", "seed") if key in table]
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
    for axis in axes[len(by_facet) + ranked :]:
        axis.set_axis_off()
    if images:
        colour_bar(next(iter(images.values())), list(images), _LABEL)
    if len(by_facet) > 1:
        entitle_figure(figure, title)
    return figure


def _method_in_words(table: pd.DataFrame) -> list[str | None]:
    settings = table.attrs.get("settings", {})
    targets, window = settings.get("targets"), settings.get("window", 1)
    if "random" in table and table["random"].notna().any():  # The control of `find_directions`.
        return [f"one direction\nrandom ones: at most {table['random'].abs().max():.2g}"]
    if "estimate" in table:  # Whatever method chose these rows, `effect` is then exact.
        return []
    return [
        f"{window} layers at a time" if window > 1 else None,
        targets and f"paths into {targets[0] if len(targets) == 1 else f'{len(targets)} targets'}",
        {"denoise": "denoising", "noise": "noising"}.get(settings.get("direction", "")),
        None if settings.get("method", "exact") == "exact" else "estimated",
    ]


def _node_names(table: pd.DataFrame) -> pd.Series:
    if "source" in table and "target" in table:
        return table["source"].astype(str) + " → " + table["target"].astype(str)
    if "place" in table and ("neuron" in table or "label" not in table):
        return table["place"].astype(str)
    if "label" in table:
        names = table["label"].astype(str)
        if not names.str.startswith("MLP").any():  # Only there does a neuron lack its number.
            return names
    else:
        names = "L" + plain_table(table, ["layer"], _ORIGIN)["layer"].astype(str)
        names += _numbered(table, "head", "H")
    return names + _numbered(table, "neuron", " #")


def _numbered(table: pd.DataFrame, column: str, mark: str) -> pd.Series | str:
    if column not in table:
        return ""
    return table[column].astype(object).map(lambda n: "" if pd.isna(n) else f"{mark}{int(n)}")


def _grid(rows: pd.DataFrame) -> pd.DataFrame | None:
    """The effects as a grid whose axes carry the figure's labels. `None` where bars suit better."""
    across = next((key for key in ("position", "prompt_index") if key in rows), None)
    if across is None or rows[across].isna().all():
        if not {"layer", "head"} <= set(rows) or rows["head"].isna().any() or "source" in rows:
            return None
        heads = rows.astype({"layer": int, "head": int})
        return head_grid(heads, "effect").rename_axis(index="Layer", columns="Head")

    rows = rows.sort_values([key for key in ("layer", "head") if key in rows], kind="stable")
    grid = rows.groupby(["node", across], sort=False)["effect"].mean().unstack()
    grid = grid.reindex(index=rows["node"].unique(), columns=_in_order(rows[across].dropna()))
    side = ""
    if len(grid) > _MOST_ROWS:
        side = f"The strongest {_MOST_ROWS} of {len(grid):,}"
        grid = grid[grid.index.isin(grid.abs().max(axis=1).nlargest(_MOST_ROWS).index)]
    if across == "prompt_index":
        return grid.rename_axis(index=side, columns="Pair")
    if "token" in rows and len(grid.columns) <= _MOST_POSITIONS:
        tokens = rows.groupby("position")["token"].first().dropna()
        grid = grid.rename(columns=lambda at: _position_name(at, tokens.get(at)))
    mean = ", mean over pairs" if "prompt_index" in rows else ""
    return grid.rename_axis(index=side, columns=f"Position{mean}")


def _in_order(positions: pd.Series) -> list[int | str]:
    """Indices in the order of the prompt, and names in the order of the table."""
    found = list(positions.sort_index().unique())
    if any(isinstance(position, str) for position in found):
        return found
    return sorted(found, key=lambda index: (index < 0, index))


def _position_name(position: int | str, token: str | None) -> str:
    if isinstance(position, str):
        return plain(position)
    return f"{visible(token)} {position:>2}" if token is not None else str(position)


def _canvas(
    ax: Axes | None, by_facet: dict[str, pd.DataFrame], grids: dict[str, pd.DataFrame], ranked: bool
) -> tuple[Figure, list[Axes]]:
    lines = max(
        len(grids[facet]) if facet in grids else min(rows["node"].nunique(), _MOST_BARS)
        for facet, rows in by_facet.items()
    )
    upright = any(grid.columns.name.startswith("Position") for grid in grids.values())
    height = min(0.125 * max(lines, 7), 4.5) + (1.3 if upright else 0.7)
    if ranked:
        return panels(ax, (COLUMN, height + 1.4), 2, 1, height_ratios=[height - 0.7, 1])
    wide = upright and max(len(grid.columns) for grid in grids.values()) > 22
    columns = 1 if wide else min(len(by_facet), 2)
    rows = -(-len(by_facet) // columns)
    return panels(ax, (PAGE if wide or columns > 1 else COLUMN, rows * height), rows, columns)


def _draw_grid(axis: Axes, grid: pd.DataFrame, scale: Style) -> AxesImage:
    upright = grid.columns.name.startswith("Position")
    image = draw_grid(axis, grid, scale, (_MOST_ROWS, _MOST_POSITIONS if upright else 12))
    axis.set(xlabel=grid.columns.name, ylabel=grid.index.name)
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
