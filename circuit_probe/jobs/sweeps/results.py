"""From finished jobs to a sweep's three tables, and the warnings that end it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.errors import warn
from circuit_probe.inputs.prompts.score_targets import SCORES
from circuit_probe.jobs.sweeps.measures import GAP_COLUMNS
from circuit_probe.jobs.sweeps.plan import Bundle
from circuit_probe.tables import head_columns

_INTEGERS = dict.fromkeys(("step", "seed", "seq_len"), "Int64")
_LISTED = 6  # The most checkpoints that one warning names.
_HEADS, _EFFECT = list(head_columns([])), ["effect", "effect_sem"]
_JOB_COLUMNS = {
    "prompts": [*_HEADS, *(name + end for name in SCORES for end in ("", "_sem", "_chance", "_n"))],
    "task": ["site", *_HEADS, *_EFFECT, "exact", *GAP_COLUMNS],
    "circuit": ["group", "name", "faithfulness", "faithfulness_sem", *_EFFECT, *GAP_COLUMNS],
}
"""For a sweep in which no job finished, by its `Bundle.kind`."""
_BEST = ["best_previous_token", "previous_token", "best_induction", "induction"]
_GAP = ["clean", "corrupt", "does_task"]
_SUMMARY_COLUMNS = {
    "prompts": [*_BEST, "loss_on_repeats"],
    "task": [*_GAP, "best_effect", "effect", "lowest_head", "lowest_effect"],
    "circuit": [*_GAP, "faithfulness", "faithfulness_sem"],
}


def sweep_tables(bundles: Sequence[Bundle]) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Every job's rows; a summary of each model and step; and the jobs that failed."""
    kind, parts, summaries, failures = bundles[0].kind, [], [], []
    for bundle in bundles:
        for job in bundle.jobs:
            row = {"model": bundle.name, "step": bundle.step, "seed": job.seed}
            if job.result is None:
                error = job.error or "Its result was not stored."
                failures.append([*row.values(), job.seq_len, error])
            elif len(job.result):
                row["seq_len"] = job.result.attrs["settings"].get("seq_len")
                parts.append(pd.DataFrame(row | dict(job.result.items())).astype(_INTEGERS))
        if done := bundle.results:
            summaries.append([bundle.name, bundle.step, *_summary(kind, done), len(done)])
    no_rows = pd.DataFrame(columns=["model", *_INTEGERS, *_JOB_COLUMNS[kind]])
    summary = pd.DataFrame(summaries, columns=["model", "step", *_SUMMARY_COLUMNS[kind], "jobs"])
    return (
        pd.concat(parts or [no_rows], ignore_index=True),
        summary.astype({"step": "Int64"}),
        pd.DataFrame(failures, columns=["model", *_INTEGERS, "error"]).astype(_INTEGERS),
    )


def _summary(kind: str, done: list[pd.DataFrame]) -> list[Any]:
    """The `_SUMMARY_COLUMNS`, averaged over the jobs of one model and step."""

    def each(name: str) -> list[Any]:
        return [job.attrs[name] for job in done]

    def best(name: str, sign: int = 1) -> tuple[str | None, float]:
        means = sign * pd.DataFrame([job.set_index("label")[name] for job in done]).mean()
        return means.idxmax() if means.notna().any() else None, sign * means.max()

    if kind == "prompts":
        return [*best("previous_token"), *best("induction"), np.mean(each("loss_on_repeats"))]
    gap = [np.mean(each("clean")), np.mean(each("corrupt")), all(each("does_task"))]
    if kind == "task":
        return [*gap, *best("effect"), *best("effect", sign=-1)]
    # Each job has pairs of its own, so their errors are independent.
    sem = np.linalg.norm(each("faithfulness_sem")) / len(done)
    return [*gap, np.mean(each("faithfulness")), sem]


def give_warnings(
    bundles: Sequence[Bundle], summary: pd.DataFrame, failures: pd.DataFrame, failures_file: Path
) -> None:
    """Give each warning once, with everywhere that it was met, even if its figures differ."""
    met: dict[str, dict[tuple[str, int | None], str]] = {}
    for bundle in bundles:
        for message in (each for job in bundle.results for each in job.attrs["warnings"]):
            wording = re.sub(r"-?\d[\d.e+-]*", "", message)
            met.setdefault(wording, {}).setdefault((bundle.name, bundle.step), message)
    for by_place in met.values():
        first, *others = by_place.values()
        whose = ", with the first one's figures" if set(others) - {first} else ""
        warn(f"In {_named(by_place)}{whose}: {first}")
    if "does_task" in summary and len(idle := summary[~summary["does_task"].astype(bool)]):
        warn(
            f"{len(idle)} of {len(summary)} models or checkpoints do not do the task: "
            f"{_named(zip(idle['model'], idle['step'], strict=True))}. Their effects are shares of "
            "a gap that may be noise. See the column does_task."
        )
    if len(failures):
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
