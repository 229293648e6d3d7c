"""The two marks that most figures are made of: a grid of colours, and bars with their errors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.container import Container
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from circuit_probe.views.canvas import BLUE, GREY, RED, SMALL, restyle
from circuit_probe.views.lettering import LITERAL, Style

ERRORS: Style = {"ecolor": "black", "elinewidth": 0.7, "capsize": 1.5, "capthick": 0.7}


def numbers(values: pd.Series | pd.DataFrame) -> np.ndarray:
    """Floats that matplotlib can draw, with NaN for whatever is missing."""
    return values.to_numpy(dtype=float, na_value=np.nan)


def colour_scale(
    values: ArrayLike, *, centred: bool = False, at_least: float = 1e-9, rising: str = "viridis"
) -> Style:
    """Colours from zero up; or, if any value is negative, blue above zero and red below."""
    values = np.asarray(values, dtype=float)
    top = np.abs(values[np.isfinite(values)]).max(initial=at_least)
    signed = centred or bool((values < 0).any())
    colours = colormaps["RdBu" if signed else rising]
    return {"cmap": colours, "norm": Normalize(-top if signed else 0, top)}


def ink(scale: Style, value: float) -> str:
    """The colour of text that can be read on a cell of this value."""
    lightness = np.dot(scale["cmap"](scale["norm"](value))[:3], (0.3, 0.59, 0.11))
    return "black" if lightness > 0.5 else "white"


def draw_grid(
    axis: Axes, grid: pd.DataFrame, scale: Style, most: tuple[int, int] = (40, 16)
) -> AxesImage:
    """Draw a table as coloured cells. `most` is how many rows and columns have room for a name.

    A cell with no value is left blank, and shows the hatching behind it, since white is zero.
    """
    if grid.isna().any(axis=None):
        axis.patch.set(hatch="/////", edgecolor="#BBBBBB")
    image = axis.imshow(numbers(grid), aspect="auto", interpolation="none", **scale)
    for side, names, room in zip((axis.yaxis, axis.xaxis), grid.axes, most, strict=True):
        every = -(-len(names) // room)
        side.set_ticks(range(len(names))[::every], list(map(str, names[::every])), **LITERAL)
    axis.spines[:].set_visible(False)
    return image


def head_grid(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """Layers by heads, averaged where a head has several rows."""
    grid = rows.groupby(["layer", "head"])[name].mean().unstack()
    return grid.reindex(columns=range(int(rows["head"].max()) + 1))


def colour_bar(image: ScalarMappable, axes: Sequence[Axes], label: str) -> None:
    bar = axes[0].figure.colorbar(image, ax=list(axes), pad=0.02, aspect=25, fraction=0.05)
    restyle(bar.ax)
    bar.set_label(label)
    bar.locator = MaxNLocator(5, symmetric=image.get_clim()[0] < 0)
    bar.outline.set_visible(False)


def draw_points(
    axis: Axes, at: ArrayLike, rows: pd.DataFrame, name: str, style: Style
) -> Container:
    """Draw the column `name` upwards, with its standard error if the table has one."""
    errors = numbers(rows[f"{name}_sem"]) if f"{name}_sem" in rows else None
    bars: Style = ERRORS | {"ecolor": style.get("color")}
    return axis.errorbar(at, numbers(rows[name]), errors, **style, **bars)


def strongest(rows: pd.DataFrame, name: str, count: int) -> pd.DataFrame:
    return rows.sort_values(name, key=abs, ascending=False, kind="stable").head(count)


def draw_bars(axis: Axes, names: Sequence[str], rows: pd.DataFrame, name: str, label: str) -> None:
    """Draw the column `name` from the top down, with its standard error if the table has one."""
    values, places = numbers(rows[name]), np.arange(len(rows))
    errors = rows.get(f"{name}_sem")
    known = errors is not None and errors.notna().any()
    axis.barh(
        places,
        values,
        height=0.7,
        color=np.where(values < 0, RED, BLUE),
        xerr=numbers(errors) if known else None,
        error_kw=ERRORS,
    )
    for place in places[np.isnan(values)]:
        axis.text(0, place, " not measured", va="center", size=SMALL, color=GREY)
    axis.axvline(0, color="black", linewidth=0.6)
    axis.set_yticks(places, list(names), **LITERAL)
    axis.set(ylim=(len(rows) - 0.4, -0.6), xlabel=label + (" (± standard error)" if known else ""))
