"""From finished jobs to a sweep's three tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.prompts.score_targets import SCORES
from circuit_probe.sweeps.measures import GAP_COLUMNS
from circuit_probe.sweeps.plan import Bundle
from circuit_probe.tables import head_columns

Results = dict[str, pd.DataFrame]
"""Each finished job's table, by its key."""

_INTEGERS = dict.fromkeys(("step", "seed", "seq_len"), "Int64")
_EFFECTS = ["site", *head_columns([]), "effect", "effect_sem", *GAP_COLUMNS]
_SCORES = [name + suffix for name in SCORES for suffix in ("", "_sem", "_chance", "_n")]
_SCORE_SUMMARY = ["best_previous_token", "previous_token", "best_induction", "induction"]
_EFFECT_SUMMARY = ["clean", "corrupt", "does_task", "best_effect", "effect"]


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
        columns = _EFFECTS if "task" in bundles[0].measured else [*head_columns([]), *_SCORES]
        return pd.DataFrame(columns=["model", *_INTEGERS, *columns])
    return pd.concat(parts, ignore_index=True)


def summary_table(bundles: Sequence[Bundle], results: Results) -> pd.DataFrame:
    """For each model and step, the heads that stand out, averaged over its jobs."""
    if "task" in bundles[0].measured:
        summarize, columns = _effects_summary, [*_EFFECT_SUMMARY, "lowest_head", "lowest_effect"]
    else:
        summarize, columns = _scores_summary, [*_SCORE_SUMMARY, "loss_on_repeats"]
    rows = []
    for bundle in bundles:
        if done := [results[job.key] for job in bundle.jobs if job.key in results]:
            rows.append((bundle.name, bundle.step, *summarize(done), len(done)))
    return pd.DataFrame(rows, columns=["model", "step", *columns, "jobs"]).astype({"step": "Int64"})


def _scores_summary(done: list[pd.DataFrame]) -> tuple[Any, ...]:
    loss = np.mean([job.attrs["loss_on_repeats"] for job in done])
    return (*_extreme(done, "previous_token"), *_extreme(done, "induction"), loss)


def _effects_summary(done: list[pd.DataFrame]) -> tuple[Any, ...]:
    metrics = [np.mean([job.attrs[name] for job in done]) for name in ("clean", "corrupt")]
    does_task = all(job.attrs["does_task"] for job in done)
    return (*metrics, does_task, *_extreme(done, "effect"), *_extreme(done, "effect", sign=-1))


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
