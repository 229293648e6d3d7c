"""A sweep: how the best heads, or a circuit, change over training or from model to model."""

from __future__ import annotations

from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from circuit_probe.errors import InputError
from circuit_probe.tables import margin
from circuit_probe.views import canvas
from circuit_probe.views.canvas import COLUMN, GREY, PAGE, SERIES, Legend
from circuit_probe.views.facets import facet_names, plain_table, require_numbers
from circuit_probe.views.lettering import LITERAL, Style, plain, titled
from circuit_probe.views.plots.marks import CURVE, ERRORS, numbers

SHARES = ("previous_token", "duplicate_token", "induction")
"""The scores that lie between 0 and 1."""
# These are divided by the task's gap, so they mean nothing where the model does not do the task.
_OF_THE_GAP = ("effect", "lowest_effect", "faithfulness")
_NO_TASK = "does not do the task"
_NO_TASK_MARK: Style = {"marker": "x", "markersize": 4, "linestyle": "", "clip_on": False}


def plot_sweep(table: pd.DataFrame, *, score: str | None = None, ax: Axes | None = None) -> Figure:
    """Draw the best head's score at each training step, averaged over seeds, with a 95% band.

    A circuit's sweep shows its faithfulness and each group's effect. Where no model has several
    steps, the models are set side by side. A checkpoint that does not do the task has no
    meaningful effect, so it is a cross on the axis.

    Args:
        table: From `cp.sweep`, or its summary, which has no band.
        score: The one column to draw. By default each of the main ones has a panel.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"step": [0, 100, 200], "induction": [0.02, 0.1, 0.8]})
        >>> figure = cp.plot_sweep(table)
    """
    table = plain_table(table, [], "cp.sweep")
    usual = [n for n in ("previous_token", "induction", "faithfulness", "effect") if n in table]
    if "faithfulness" in usual:  # A selection of a circuit's rows may have only one of the two.
        usual = [name for name in usual if table[name].notna().any()] or usual
    if not {"model", "step"} & set(table) or not (score or usual):
        raise InputError("The table has no models, steps or scores. Pass the table from cp.sweep.")
    names = [score] if score else usual if ax is None else usual[-1:]
    curves = [_curves(table, name) for name in names]
    lines = pd.concat(curves)["line"].unique()
    over_time = any(rows["line"].duplicated().any() for rows in curves)

    height = 2.2 + 0.08 * len(lines) if over_time else 0.8 + 0.22 * len(lines)
    size = (COLUMN if len(names) == 1 else PAGE, height)
    figure, axes = canvas.panels(ax, size, len(names), len(names))
    styles: dict[str, Style] = {}
    for (index, line), colour, marker in zip(enumerate(lines), cycle(SERIES), cycle("osD^vP")):
        styles[line] = CURVE | {"color": colour, "marker": marker}
        if "faithfulness" in table:  # Groups in a chain have one effect, and would hide each other.
            styles[line] |= {"fillstyle": "none", "markersize": 2.5 + 1.5 * (index % 4)}
    entries: Legend = {}
    for axis, name, rows in zip(axes, names, curves, strict=True):
        if over_time:
            entries |= _draw_steps(axis, rows, name, styles)
        else:
            _draw_models(axis, rows, name)
            alike = rows["line"].equals(curves[0]["line"])
            axis.tick_params(labelleft=axis is axes[0] or not alike)
        canvas.entitle(axis, _title(table, name))
    canvas.legend(figure, ax, entries, 2 * len(names))
    return figure


def _title(table: pd.DataFrame, name: str) -> str:
    if "faithfulness" in table:
        titles = {"faithfulness": "The circuit's faithfulness", "effect": "Each group's effect"}
        return titles.get(name, titled(name))
    if "label" in table and table["label"].nunique() == 1:
        return f"{titled(name)} of {table['label'].iloc[0]}"
    if "label" not in table and f"best_{name}" not in table:
        return titled(name)
    words = titled(name).lower()
    return f"Best {words} head" if name in SHARES else f"Highest {words}"


def _curves(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """For each `line` and `step` (−1 where there is none), the head with the highest mean score."""
    require_numbers(table, name)
    if "faithfulness" in table and "group" in table:  # One row is the circuit's, with no group.
        rows = table[table["group"].notna() == (name == "effect")]
        table = rows if len(rows) else table
    keys = {"model": "{}", "group": "{}"}
    models = table.get("model", pd.Series("", index=table.index))
    if "seq_len" in table and table["seq_len"].groupby(models).nunique().max() > 1:
        keys["seq_len"] = "length {}"
    title, lines = facet_names(table, keys)
    named = table.get("label", table.get(f"best_{name}"))
    rows = table.assign(
        line=pd.Categorical(lines, lines.unique()).rename_categories({"": title or "model"}),
        step=np.nan_to_num(numbers(table["step"]), nan=-1) if "step" in table else -1,
        label="" if named is None else named.fillna(""),
        variance=table.get(f"{name}_sem", np.nan) ** 2,
        chance=table.get(f"{name}_chance", np.nan),
        prompts=table.get(f"{name}_n", np.inf),
        meaningful=table.get("does_task", True) if name in _OF_THE_GAP else True,
    )
    heads = rows.groupby(["line", "step", "label"], observed=True).agg(
        score=(name, "mean"),
        variance=("variance", "mean"),
        seeds=(name, "size"),
        chance=("chance", "mean"),
        prompts=("prompts", "sum"),
        meaningful=("meaningful", "all"),
    )
    heads["margin"] = margin(np.sqrt(heads["variance"] / heads["seeds"]), heads["prompts"])
    heads.loc[~heads["meaningful"].astype(bool), ["score", "margin"]] = np.nan
    ranked = heads.reset_index().sort_values("score", ascending=False)
    best = ranked.drop_duplicates(["line", "step"]).sort_values(["line", "step"], ignore_index=True)
    return best.astype({"line": object})


def _draw_steps(axis: Axes, every: pd.DataFrame, name: str, styles: dict[str, Style]) -> Legend:
    steps = np.unique(every.loc[every["step"] >= 0, "step"])
    entries: Legend = {}
    for line, rows in every.groupby("line", sort=False):
        style, colour = styles[line], styles[line]["color"]
        if rows["step"].iloc[0] < 0:  # A model with no steps is a level line across them all.
            rows, style = rows.iloc[[0, 0]].assign(step=steps[[0, -1]]), style | {"marker": ""}
        x, y, spread = numbers(rows[["step", "score", "margin"]]).T
        (entries[plain(line)],) = axis.plot(x, y, **style)
        axis.fill_between(x, y - spread, y + spread, color=colour, alpha=0.25, linewidth=0)
        if len(failed := x[~rows["meaningful"].to_numpy(bool)]):
            on_axis: Style = {"transform": axis.get_xaxis_transform(), "color": colour}
            axis.plot(failed, np.zeros(len(failed)), **_NO_TASK_MARK, **on_axis)
    if not every["meaningful"].all():
        entries[_NO_TASK] = Line2D([], [], color=GREY, **_NO_TASK_MARK)
    if every["chance"].notna().any():
        entries["chance"] = axis.axhline(every["chance"].mean(), color=GREY, linestyle=":", lw=1)
    if len(steps) > 3 and np.median(steps) < steps[-1] / 20:
        axis.set_xscale("symlog", linthresh=steps[steps > 0][0])
    axis.set(xlabel="Training step", ylabel=_measure(every, name, "band"))
    if name in SHARES:
        axis.set_ylim(-0.02, 1.02)
    return entries


def _draw_models(axis: Axes, rows: pd.DataFrame, name: str) -> None:
    y, margins = range(len(rows)), np.nan_to_num(numbers(rows["margin"]))
    errors = margins if margins.any() else None
    axis.barh(y, rows["score"], xerr=errors, color=SERIES[0], height=0.6, error_kw=ERRORS)
    beside: Style = {"va": "center", "size": canvas.SMALL, **LITERAL}
    for place, reach, row in zip(y, margins, rows.itertuples(), strict=True):
        if not row.meaningful:
            axis.text(0, place, f" {_NO_TASK}", **beside)
        elif np.isfinite(row.score):
            axis.text(max(row.score + reach, 0), place, f" {row.label} {row.score:.2f}", **beside)
    axis.set_yticks(y, [plain(line, 28) for line in rows["line"]], **LITERAL)
    axis.set(xlabel=_measure(rows, name, "interval"), ylim=(len(rows) - 0.4, -0.6))
    if name in SHARES:
        axis.set(xlim=(0, 1.4), xticks=np.linspace(0, 1, 6))
    elif rows["score"].isna().all():
        axis.set_xlim(0, 1)
    else:
        axis.margins(x=0.35)


def _measure(rows: pd.DataFrame, name: str, spread: str) -> str:
    measure = "Score" if name in SHARES else titled(name)
    return f"{measure}, with 95% {spread}" if rows["margin"].notna().any() else measure
