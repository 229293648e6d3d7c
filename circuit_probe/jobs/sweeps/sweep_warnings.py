"""The warnings that end a sweep. Each names the models and the steps that it is about."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from circuit_probe.errors import warn
from circuit_probe.jobs.sweeps.plan import Bundle
from circuit_probe.jobs.sweeps.results import Results

_LISTED = 6
"""The most checkpoints that one warning names."""


def repeat_job_warnings(bundles: Sequence[Bundle], results: Results) -> None:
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


def warn_of_unsolved_task(summary: pd.DataFrame) -> None:
    if "does_task" in summary and len(idle := summary[~summary["does_task"].astype(bool)]):
        warn(
            f"{len(idle)} of {len(summary)} models or checkpoints do not do the task: "
            f"{_named(zip(idle['model'], idle['step'], strict=True))}. Their effects are shares of "
            "a gap that may be noise. See the column does_task."
        )


def warn_of_failures(failures: pd.DataFrame, path: Path) -> None:
    if len(failures):
        first = failures.iloc[0]
        warn(
            f"{len(failures)} job(s) failed; see {path}. The first is "
            f"{_named([(first['model'], first['step'])])}: {first['error']}"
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
