"""The marks that figures are made of: a grid of colours, and bars or points with their errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.container import Container
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from circuit_probe.views.canvas import BLUE, GREY, RED, SMALL, restyle
from circuit_probe.views.lettering import LITERAL, Style, token_style

ERRORS: Style = {"ecolor": "black", "elinewidth": 0.7, "capsize": 1.5, "capthick": 0.7}
CURVE: Style = {"marker": "o", "markersize": 2.5, "linewidth": 1.1}


def numbers(values: pd.Series | pd.DataFrame) -> np.ndarray:
    """Floats that matplotlib can draw, with NaN for whatever is missing."""
    return values.to_numpy(dtype=float, na_value=np.nan)


def colour_scale(
    *values: ArrayLike, centred: bool = False, at_least: float = 1e-9, rising: str = "viridis"
) -> ScalarMappable:
    """Colours from zero up; or, if any value is negative, blue above zero and red below."""
    every = np.concatenate([numbers(pd.DataFrame(each)).ravel() for each in (*values, [at_least])])
    top, signed = np.abs(every[np.isfinite(every)]).max(), centred or (every < 0).any()
    colours = colormaps["RdBu" if signed else rising]
    return ScalarMappable(Normalize(-top if signed else 0, top), colours)


def colour_bar(scale: ScalarMappable, axes: Sequence[Axes], label: str) -> None:
    bar = axes[0].figure.colorbar(scale, ax=list(axes), pad=0.02, aspect=25, fraction=0.05)
    restyle(bar.ax)
    bar.set_label(label)
    bar.locator = MaxNLocator(5, symmetric=scale.get_clim()[0] < 0)
    bar.outline.set_visible(False)


def ink(scale: ScalarMappable, value: Any) -> str:
    """The colour of text that can be read on a cell of this value."""
    if pd.isna(value):
        return GREY
    return "black" if np.dot(scale.to_rgba(value)[:3], (0.3, 0.59, 0.11)) > 0.5 else "white"


def name_ticks(side: Axis, names: Sequence[object] | pd.Index, room: int) -> None:
    """Name the places 0, 1, 2…; or, where there is not the `room`, every second, fifth, tenth…"""
    steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    every = next(step for step in steps if step * room >= len(names))
    side.set_ticks(range(len(names))[::every], list(map(str, names[::every])), **LITERAL)


def as_tokens(side: Axis, **style: Any) -> None:
    for text in side.get_ticklabels():
        text.set(**token_style(), **style)


def draw_grid(
    axis: Axes, grid: pd.DataFrame, scale: ScalarMappable, room: tuple[int, int] = (40, 16)
) -> None:
    """Draw a table as coloured cells, with `room` for so many names of rows and of columns.

    A cell with no value is left blank, and shows the hatching behind it, since white is zero.
    """
    colours: Style = {"cmap": scale.cmap, "norm": scale.norm}
    axis.imshow(numbers(grid), aspect="auto", interpolation="none", **colours)
    for side, names, count in zip((axis.yaxis, axis.xaxis), grid.axes, room, strict=True):
        name_ticks(side, names, count)
        side.set_label_text(str(names.name))
    if grid.isna().any(axis=None):
        axis.patch.set(hatch="/////", edgecolor="#BBBBBB")
        axis.set_xlabel(f"{grid.columns.name}\nHatched: not measured")
    axis.spines[:].set_visible(False)


def write_cells(axis: Axes, texts: ArrayLike, **style: Any) -> None:
    """Write on the cells of the grid that was drawn, wherever there is a text."""
    image, texts = axis.images[-1], np.asarray(texts, object)
    values = np.asarray(image.get_array())
    for y, x in np.argwhere(pd.notna(texts)):
        colour = ink(image, values[y, x])
        axis.text(x, y, texts[y, x], ha="center", va="center", color=colour, **style)


def head_grid(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """Layers by heads, averaged where a head has several rows."""
    grid = rows.astype({"layer": int, "head": int}).groupby(["layer", "head"])[name].mean()
    every = range(int(rows["head"].max()) + 1)
    return grid.unstack().reindex(columns=every).rename_axis(index="Layer", columns="Head")


def errors_of(rows: pd.DataFrame, name: str) -> np.ndarray | None:
    """The standard errors of the column `name`, if the table has any."""
    errors = rows.get(f"{name}_sem")
    return None if errors is None or errors.isna().all() else numbers(errors)


def draw_points(
    axis: Axes, at: ArrayLike, rows: pd.DataFrame, name: str, **style: Any
) -> Container:
    style = CURVE | ERRORS | {"ecolor": style["color"]} | style
    return axis.errorbar(at, numbers(rows[name]), errors_of(rows, name), **style)


def strongest(rows: pd.DataFrame, name: str, count: int) -> pd.DataFrame:
    return rows.sort_values(name, key=abs, ascending=False, kind="stable").head(count)


def draw_bars(axis: Axes, rows: pd.DataFrame, name: str, measure: str, out_of: int = 0) -> None:
    """A bar for each `label`, from the top down. The rows may be the strongest `out_of` more."""
    values, errors, places = numbers(rows[name]), errors_of(rows, name), np.arange(len(rows))
    colours = np.where(values < 0, RED, BLUE)
    axis.barh(places, values, height=0.7, color=colours, xerr=errors, error_kw=ERRORS)
    for place in places[np.isnan(values)]:
        axis.text(0, place, " not measured", va="center", size=SMALL, color=GREY)
    axis.axvline(0, color="black", linewidth=0.6)
    axis.set_yticks(places, list(rows["label"]), **LITERAL)
    axis.set_ylim(len(rows) - 0.4, -0.6)
    axis.set_xlabel(measure + " (± standard error)" * (errors is not None))
    axis.set_ylabel(f"Strongest {len(rows)} of {out_of:,}" * (len(rows) < out_of))
