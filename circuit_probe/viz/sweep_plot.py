"""A sweep: how the best heads' scores change over training, or from model to model."""

from __future__ import annotations

from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuit_probe.errors import InputError
from circuit_probe.tables import margin
from circuit_probe.viz.canvas import (
    COLUMN,
    GREY,
    PAGE,
    SERIES,
    SMALL,
    entitle,
    legend,
    panels,
)
from circuit_probe.viz.facets import plain_table, require_numbers, run_names
from circuit_probe.viz.lettering import LITERAL, plain, titled
from circuit_probe.viz.marks import ERRORS, numbers

_MARKERS = "osD^vP"
_SHARES = ("previous_token", "duplicate_token", "induction")  # These lie between 0 and 1.


def plot_sweep(table: pd.DataFrame, *, score: str | None = None, ax: Axes | None = None) -> Figure:
    """Draw the best head's score at each training step, averaged over seeds, with a 95% band.

    Where no model has several steps, the models are set side by side.

    Args:
        table: From `cp.sweep`, or its summary, which has no errors and so no band.
        score: The one column to draw. By default the previous-token and induction scores have a
            panel each, or for a task, the effect has one.
        ax: Axes to draw into, instead of a new figure.

    Returns:
        A matplotlib figure.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"step": [0, 100, 200], "induction": [0.02, 0.1, 0.8]})
        >>> figure = cp.plot_sweep(table)
    """
    table = plain_table(table, [], "cp.sweep")
    usual = [name for name in ("previous_token", "induction", "effect") if name in table]
    if not {"model", "step"} & set(table) or not (score or usual):
        raise InputError("The table has no models, steps or scores. Pass the table from cp.sweep.")
    names = [score] if score else usual if ax is None else usual[-1:]
    for name in names:
        require_numbers(table, name)
    keys = {"model": "{}", "group": "{}"}
    models = table.get("model", pd.Series("", index=table.index))
    if "seq_len" in table and table["seq_len"].groupby(models).nunique().max() > 1:
        keys["seq_len"] = "length {}"
    title, series = run_names(table, keys)
    series = series.replace("", title or "model")
    table = table.assign(
        step=np.nan_to_num(numbers(table["step"]), nan=-1) if "step" in table else -1
    )
    over_time = table["step"].groupby(series).nunique().max() > 1

    height = 2.2 + 0.08 * series.nunique() if over_time else 0.8 + 0.22 * series.nunique()
    figure, axes = panels(ax, (COLUMN if len(names) == 1 else PAGE, height), 1, len(names))
    before = list(axes[0].get_lines())
    for axis, name in zip(axes, names, strict=True):
        best = {label: _best(rows, name) for label, rows in table.groupby(series, sort=False)}
        (_draw_steps if over_time else _draw_models)(axis, best, name)
        entitle(axis, _title(table, name))
    if over_time:
        labels = [*map(plain, best), "chance"]
        lines = [line for line in axes[0].get_lines() if line not in before]
        entries = list(zip(lines, labels, strict=False))
        legend(figure, ax, entries, min(len(names) + 1, len(labels)))
    else:
        for axis in axes[1:]:
            axis.tick_params(labelleft=False)
    return figure


def _title(table: pd.DataFrame, name: str) -> str:
    if "label" in table and table["label"].nunique() == 1:
        return f"{titled(name)} of {table['label'].iloc[0]}"
    if "label" not in table and f"best_{name}" not in table:
        return titled(name)
    return (
        f"Best {titled(name).lower()} head"
        if name in _SHARES
        else f"Highest {titled(name).lower()}"
    )


def _best(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """For each step (−1 where there is none), the head with the highest mean over seeds."""
    named = rows.get("label", rows.get(f"best_{name}"))
    rows = rows.assign(
        label="" if named is None else named.fillna(""),
        variance=rows.get(f"{name}_sem", np.nan) ** 2,
        chance=rows.get(f"{name}_chance", np.nan),
        prompts=rows.get(f"{name}_n", np.inf),
    )
    heads = rows.groupby(["step", "label"]).agg(
        score=(name, "mean"),
        variance=("variance", "mean"),
        seeds=(name, "size"),
        chance=("chance", "mean"),
        prompts=("prompts", "sum"),
    )
    heads["margin"] = margin(np.sqrt(heads["variance"] / heads["seeds"]), heads["prompts"])
    ranked = heads.reset_index().sort_values("score", ascending=False)
    return ranked.drop_duplicates("step").sort_values("step")


def _draw_steps(axis: Axes, best: dict[str, pd.DataFrame], name: str) -> None:
    every = pd.concat(best.values())
    steps = np.unique(every.loc[every["step"] >= 0, "step"])
    for rows, colour, marker in zip(best.values(), cycle(SERIES), cycle(_MARKERS)):
        stepless = rows["step"].iloc[0] < 0
        x = steps[[0, -1]] if stepless else rows["step"].to_numpy()
        y, spread = (np.resize(numbers(rows[column]), len(x)) for column in ("score", "margin"))
        style: Style = {"marker": "" if stepless else marker, "markersize": 2.5, "linewidth": 1.1}
        axis.plot(x, y, color=colour, **style)
        axis.fill_between(x, y - spread, y + spread, color=colour, alpha=0.25, linewidth=0)
    if every["chance"].notna().any():
        axis.axhline(every["chance"].mean(), color=GREY, linestyle=":", linewidth=1)
    if len(steps) > 3 and np.median(steps) < steps[-1] / 20:
        axis.set_xscale("symlog", linthresh=steps[steps > 0][0])
    axis.set(xlabel="Training step", ylabel=_measure(every, name, "band"))
    if name in _SHARES:
        axis.set_ylim(-0.02, 1.02)


def _draw_models(axis: Axes, best: dict[str, pd.DataFrame], name: str) -> None:
    rows = pd.concat(best.values())
    y, margins = range(len(rows)), np.nan_to_num(numbers(rows["margin"]))
    errors = margins if margins.any() else None
    axis.barh(y, rows["score"], xerr=errors, color=SERIES[0], height=0.6, error_kw=ERRORS)
    for place, reach, row in zip(y, margins, rows.itertuples(), strict=True):
        if np.isfinite(row.score):
            text = f" {row.label} {row.score:.2f}"
            axis.text(max(row.score + reach, 0), place, text, va="center", size=SMALL, **LITERAL)
    axis.set_yticks(y, [plain(label, 28) for label in best], **LITERAL)
    axis.set(xlabel=_measure(rows, name, "interval"), ylim=(len(rows) - 0.4, -0.6))
    if name in _SHARES:
        axis.set(xlim=(0, 1.4), xticks=np.linspace(0, 1, 6))
    else:
        axis.margins(x=0.35)


def _measure(rows: pd.DataFrame, name: str, spread: str) -> str:
    measure = "Score" if name in _SHARES else titled(name)
    return f"{measure}, with 95% {spread}" if rows["margin"].notna().any() else measure
