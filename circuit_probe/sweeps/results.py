"""From finished jobs to a sweep's three tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.data.targets import SCORES
from circuit_probe.sweeps.plan import Bundle
from circuit_probe.tables import head_columns

Results = dict[str, pd.DataFrame]

_INTEGERS = dict.fromkeys(("step", "seed", "seq_len"), "Int64")


def score_table(bundles: Sequence[Bundle], results: Results) -> pd.DataFrame:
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
        scores = [name + suffix for name in SCORES for suffix in ("", "_sem", "_chance", "_n")]
        return pd.DataFrame(columns=["model", *_INTEGERS, *head_columns([]), *scores])
    return pd.concat(parts, ignore_index=True)


def summary_table(bundles: Sequence[Bundle], results: Results) -> pd.DataFrame:
    """For each model and step, the best heads and the loss on repeats, averaged over its jobs."""
    rows = []
    for bundle in bundles:
        done = [results[job.key] for job in bundle.jobs if job.key in results]
        if not done:
            continue
        row: dict[str, Any] = {"model": bundle.name, "step": bundle.step}
        for name in ("previous_token", "induction"):
            means = pd.concat([job.set_index("label")[name] for job in done], axis=1).mean(axis=1)
            row[f"best_{name}"] = means.idxmax() if means.notna().any() else None
            row[name] = means.max()
        row["loss_on_repeats"] = np.mean([job.attrs["loss_on_repeats"] for job in done])
        rows.append(row | {"jobs": len(done)})
    columns = ["model", "step", "best_previous_token", "previous_token", "best_induction"]
    columns += ["induction", "loss_on_repeats", "jobs"]
    return pd.DataFrame(rows, columns=columns).astype({"step": "Int64"})


def failure_table(bundles: Sequence[Bundle], results: Results) -> pd.DataFrame:
    rows = [
        (bundle.name, bundle.step, job.seed, job.seq_len, job.error or "Its result was not stored.")
        for bundle in bundles
        for job in bundle.jobs
        if job.key not in results
    ]
    return pd.DataFrame(rows, columns=["model", *_INTEGERS, "error"]).astype(_INTEGERS)
