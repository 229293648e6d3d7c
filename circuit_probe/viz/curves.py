"""A sweep: how the best heads' scores change over training, or from model to model."""

from __future__ import annotations

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from circuit_probe.tables import require_columns
from circuit_probe.viz.canvas import GREY, LITERAL, SERIES, panels, shortened, titled

_Z = 1.96
_MARKERS = "osD^vP"


def plot_sweep(table: pd.DataFrame, *, score: str | None = None, ax: Any = None) -> Figure:
    """The best head's score at each step, averaged over seeds, with a 95% band.

    There are panels for the previous-token and induction scores, or one for `score`. Where no
    model has several steps, the models are set side by side.
    """
    names = (
        [score] if score else ["induction"] if ax is not None else ["previous_token", "induction"]
    )
    needed = [name + suffix for name in names for suffix in ("", "_sem", "_chance")]
    require_columns(table, ["model", "step", "seq_len", "label", *needed], "cp.sweep")
    series = table["model"].astype(str)
    if table["seq_len"].groupby(series).nunique().max() > 1:
        series = series + ", length " + table["seq_len"].astype(str)
    over_time = table["step"].groupby(series).nunique().max() > 1
    height = 3.3 + 0.15 * series.nunique() if over_time else 1.3 + 0.35 * series.nunique()
    figure, axes = panels(ax, len(names), (4.8, height))
    for axis, name in zip(axes, names, strict=True):
        best = {label: _best(rows, name) for label, rows in table.groupby(series, sort=False)}
        (_draw_steps if over_time else _draw_models)(axis, best)
        axis.set_title(f"Best {titled(name).lower()} head", fontsize=11, **LITERAL)
        axis.spines[["top", "right"]].set_visible(False)
    if over_time:
        # Given outright, since matplotlib leaves out a label that starts with an underscore.
        lines = axes[0].get_lines()[-len(best) - 1 :]
        labels = [*map(shortened, best), "chance"]
        place: dict[str, Any] = {"loc": "outside lower center", "ncols": min(3, len(labels))}
        owner, place = (figure, place) if ax is None else (ax, {})
        for text in owner.legend(lines, labels, frameon=False, fontsize=9, **place).get_texts():
            text.set(**LITERAL)
    else:
        for axis in axes[1:]:
            axis.tick_params(labelleft=False)
    return figure


def _best(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """For each step (−1 where there is none), the head with the highest mean over seeds."""
    rows = rows.assign(step=rows["step"].fillna(-1).astype(int), variance=rows[f"{name}_sem"] ** 2)
    heads = rows.groupby(["step", "label"]).agg(
        score=(name, "mean"),
        variance=("variance", "mean"),
        seeds=(name, "size"),
        chance=(f"{name}_chance", "mean"),
    )
    heads["margin"] = _Z * np.sqrt(heads["variance"] / heads["seeds"])
    ranked = heads.reset_index().sort_values("score", ascending=False)
    return ranked.drop_duplicates("step").sort_values("step")


def _draw_steps(axis: Any, best: dict[str, pd.DataFrame]) -> None:
    steps = np.unique(np.concatenate([rows["step"] for rows in best.values()]))
    steps = steps[steps >= 0]
    for rows, colour, marker in zip(best.values(), cycle(SERIES), cycle(_MARKERS)):
        stepless = rows["step"].iloc[0] < 0
        x = steps[[0, -1]] if stepless else rows["step"].to_numpy()
        y, margin = (np.resize(rows[column].to_numpy(), len(x)) for column in ("score", "margin"))
        axis.plot(x, y, color=colour, marker="" if stepless else marker, markersize=3)
        axis.fill_between(x, y - margin, y + margin, color=colour, alpha=0.25, linewidth=0)
    axis.axhline(pd.concat(best.values())["chance"].mean(), color=GREY, linestyle=":")
    if len(steps) > 3 and np.median(steps) < steps[-1] / 20:
        axis.set_xscale("symlog", linthresh=steps[steps > 0][0])
    axis.set(xlabel="Training step", ylabel="Score, with 95% band", ylim=(-0.02, 1.02))


def _draw_models(axis: Any, best: dict[str, pd.DataFrame]) -> None:
    rows = pd.concat(best.values())
    y = np.arange(len(rows))
    axis.barh(y, rows["score"], xerr=rows["margin"].fillna(0), color=SERIES[0], height=0.6)
    for place, row in zip(y, rows.itertuples(), strict=True):
        if np.isfinite(row.score):
            end = row.score + np.nan_to_num(row.margin) + 0.02
            axis.text(end, place, f"{row.label} {row.score:.2f}", va="center", size=8)
    axis.set_yticks(y, list(map(shortened, best)), **LITERAL)
    axis.set(xlabel="Score, with 95% interval", xlim=(0, 1.3), xticks=np.linspace(0, 1, 6))
    axis.invert_yaxis()
