"""From finished jobs to a sweep's three tables, and the warnings that end it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from circuit_probe.errors import warn
from circuit_probe.inputs.prompts.score_targets import SCORES
from circuit_probe.jobs.sweeps.measures import GAP_COLUMNS
from circuit_probe.jobs.sweeps.plan import Bundle
from circuit_probe.tables import head_columns

Results = dict[str, pd.DataFrame]
"""Each finished job's table, by its key."""

_INTEGERS = dict.fromkeys(("step", "seed", "seq_len"), "Int64")
_LISTED = 6
"""The most checkpoints that one warning names."""


class _Layout(NamedTuple):
    """The tables of one kind of sweep."""

    columns: list[str]
    """Those of a job, for a sweep in which none finished."""
    summary_columns: list[str]
    summarize: Callable[[list[pd.DataFrame]], tuple[Any, ...]]
    """From the finished jobs of one model and step, to a value for each of those."""


def _layout(bundles: Sequence[Bundle]) -> _Layout:
    heads, gap = list(head_columns([])), ["clean", "corrupt", "does_task"]
    if "circuit" in bundles[0].measured:
        kept = ["faithfulness", "faithfulness_sem"]
        columns = ["group", "name", *kept, "effect", "effect_sem", *GAP_COLUMNS]
        return _Layout(columns, [*gap, *kept], _circuit_summary)
    if "task" in bundles[0].measured:
        columns = ["site", *heads, "effect", "effect_sem", "exact", *GAP_COLUMNS]
        extremes = ["best_effect", "effect", "lowest_head", "lowest_effect"]
        return _Layout(columns, [*gap, *extremes], _effects_summary)
    scores = [name + suffix for name in SCORES for suffix in ("", "_sem", "_chance", "_n")]
    best = ["best_previous_token", "previous_token", "best_induction", "induction"]
    return _Layout([*heads, *scores], [*best, "loss_on_repeats"], _scores_summary)


def score_table(bundles: Sequence[Bundle], results: Results) -> pd.DataFrame:
    """Every job's rows, with its model, step, seed and length in front."""
    parts = []
    for bundle in bundles:
        for job in bundle.jobs:
            if job.key in results and len(result := results[job.key]):
                seq_len = result.attrs["settings"].get("seq_len")
                keys = {
                    "model": bundle.name,
                    "step": bundle.step,
                    "seed": job.seed,
                    "seq_len": seq_len,
                }
                parts.append(pd.DataFrame(keys | dict(result.items())).astype(_INTEGERS))
    if not parts:
        return pd.DataFrame(columns=["model", *_INTEGERS, *_layout(bundles).columns])
    return pd.concat(parts, ignore_index=True)


def summary_table(bundles: Sequence[Bundle], results: Results) -> pd.DataFrame:
    """A row for each model and step, averaged over its jobs."""
    _, columns, summarize = _layout(bundles)
    rows = []
    for bundle in bundles:
        if done := [results[job.key] for job in bundle.jobs if job.key in results]:
            rows.append((bundle.name, bundle.step, *summarize(done), len(done)))
    return pd.DataFrame(rows, columns=["model", "step", *columns, "jobs"]).astype({"step": "Int64"})


def _scores_summary(done: list[pd.DataFrame]) -> tuple[Any, ...]:
    loss = np.mean([job.attrs["loss_on_repeats"] for job in done])
    return (*_extreme(done, "previous_token"), *_extreme(done, "induction"), loss)


def _effects_summary(done: list[pd.DataFrame]) -> tuple[Any, ...]:
    return (*_gap_summary(done), *_extreme(done, "effect"), *_extreme(done, "effect", sign=-1))


def _circuit_summary(done: list[pd.DataFrame]) -> tuple[Any, ...]:
    """Each job has pairs of its own, so their errors are independent."""
    kept = [job.attrs["faithfulness"] for job in done]
    sems = [job.attrs["faithfulness_sem"] for job in done]
    return (*_gap_summary(done), np.mean(kept), np.linalg.norm(sems) / len(done))


def _gap_summary(done: list[pd.DataFrame]) -> tuple[Any, ...]:
    metrics = [np.mean([job.attrs[name] for job in done]) for name in ("clean", "corrupt")]
    return (*metrics, all(job.attrs["does_task"] for job in done))


def _extreme(done: list[pd.DataFrame], name: str, sign: int = 1) -> tuple[str | None, float]:
    """The head whose mean over the jobs is highest, or lowest, and that mean."""
    means = sign * pd.concat([job.set_index("label")[name] for job in done], axis=1).mean(axis=1)
    return means.idxmax() if means.notna().any() else None, sign * means.max()


def failure_table(bundles: Sequence[Bundle], results: Results) -> pd.DataFrame:
    rows = [
        (bundle.name, bundle.step, job.seed, job.seq_len, job.error or "Its result was not stored.")
        for bundle in bundles
        for job in bundle.jobs
        if job.key not in results
    ]
    return pd.DataFrame(rows, columns=["model", *_INTEGERS, "error"]).astype(_INTEGERS)


def give_warnings(bundles: Sequence[Bundle], results: Results, failures_file: Path) -> None:
    """Give each warning once, with everywhere that it was met, even if its figures differ."""
    met: dict[str, dict[tuple[str, int | None], str]] = {}
    for bundle in bundles:
        for job in (job for job in bundle.jobs if job.key in results):
            for message in results[job.key].attrs.get("warnings", ()):
                wording = re.sub(r"-?\d[\d.e+-]*", "", message)
                met.setdefault(wording, {}).setdefault((bundle.name, bundle.step), message)
    for by_place in met.values():
        first, *others = by_place.values()
        whose = ", with the first one's figures" if set(others) - {first} else ""
        warn(f"In {_named(by_place)}{whose}: {first}")
    summary = summary_table(bundles, results)
    if "does_task" in summary and len(idle := summary[~summary["does_task"].astype(bool)]):
        warn(
            f"{len(idle)} of {len(summary)} models or checkpoints do not do the task: "
            f"{_named(zip(idle['model'], idle['step'], strict=True))}. Their effects are shares of "
            "a gap that may be noise. See the column does_task."
        )
    if len(failures := failure_table(bundles, results)):
        row = failures.iloc[0]
        warn(
            f"{len(failures)} job(s) failed; see {failures_file}. The first is "
            f"{_named([(row['model'], row['step'])])}: {row['error']}"
        )


def _named(places: Iterable[tuple[str, int | None]]) -> str:
    """Such as "run at steps 0, 50; gpt2"."""
    distinct = list(dict.fromkeys(places))
    steps: dict[str, list[str]] = {}
    for model, step in distinct[:_LISTED]:
        steps.setdefault(model, []).extend([] if pd.isna(step) else [str(step)])
    names = [
        f"{model} at step{'s' * (len(each) > 1)} {', '.join(each)}" if each else model
        for model, each in steps.items()
    ]
    more = f" and {len(distinct) - _LISTED} more" if len(distinct) > _LISTED else ""
    return "; ".join(names) + more
