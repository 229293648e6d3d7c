"""`cp.sweep`: head scores over models, checkpoints, seeds and lengths."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import joblib
import pandas as pd

from circuit_probe.data.prompts import list_prompts
from circuit_probe.data.repeats import Period
from circuit_probe.errors import InputError, check_integer, warn
from circuit_probe.files.atomic import PathLike, user_path
from circuit_probe.loading.checkpoints import read_fields
from circuit_probe.loading.opening import parse_device
from circuit_probe.models.precision import parse_dtype
from circuit_probe.progress import Bar
from circuit_probe.sweeps.cluster import on_cluster
from circuit_probe.sweeps.plan import Bundle, make_bundles
from circuit_probe.sweeps.pool import in_pool
from circuit_probe.sweeps.results import Results, failure_table, score_table, summary_table
from circuit_probe.sweeps.store import FAILURES, Store
from circuit_probe.sweeps.work import Outcomes, run_bundle
from circuit_probe.tables import provenance


def sweep(
    models: Any,
    out: PathLike,
    *,
    steps: Iterable[int] | None = None,
    seeds: Iterable[int] = (0,),
    seq_lens: Iterable[int] | None = None,
    prompts: Any = None,
    jobs: int = 1,
    scheduler: str | None = None,
    n_sequences: int | None = None,
    period: Period = None,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    batch_size: int | None = None,
    config: Any = None,
    tokenizer: Any = None,
    revision: str | None = None,
    device: Any = None,
    dtype: Any = "float32",
) -> pd.DataFrame:
    """The `score_heads` table of every model, step, seed and length, also saved in `out`.

    A training folder stands for all its checkpoints. Calling again does only what is missing.
    Failed jobs go to `out/failures.csv`, with a warning, and the rest finish.
    """
    jobs = joblib.cpu_count() if jobs == -1 else check_integer("jobs", jobs)
    if scheduler is not None and jobs > 1:
        raise InputError(
            "jobs= is for one machine, and scheduler= for a cluster. Give one of them."
        )
    steps, seeds = _integers("steps", steps, 0), _integers("seeds", seeds, 0) or [0]
    seq_lens = _integers("seq_lens", seq_lens, 4)
    settings: list[Any] = list(product(seeds, seq_lens)) if seq_lens else [(s, None) for s in seeds]
    if prompts is not None:
        if seeds != [0] or seq_lens or n_sequences or period:
            raise InputError(
                "seeds, seq_lens, n_sequences and period describe repeated random tokens, so they "
                "have no effect on your own prompts. Leave out one or the other."
            )
        prompts, settings = list_prompts(prompts), [(None, None)]
    if isinstance(tokenizer, str | os.PathLike) and user_path(tokenizer).exists():
        tokenizer = str(user_path(tokenizer).resolve())
    if scheduler is None or str(device) == "meta":  # Workers may have devices that are not here.
        parse_device(device)
    loading = {
        "config": None if config is None else read_fields(config),
        "tokenizer": tokenizer,
        "revision": revision,
        "device": device,
        "dtype": parse_dtype(dtype),
    }
    options = {
        "n_sequences": None if n_sequences is None else check_integer("n_sequences", n_sequences),
        "period": _checked_period(period),
        "prepend_bos": prepend_bos,
        "truncate": truncate,
        "batch_size": None if batch_size is None else check_integer("batch_size", batch_size),
    }
    store = Store(user_path(out).resolve())
    store.check_free()
    bundles = make_bundles(models, steps, settings, loading, options | {"prompts": prompts})

    with store.claimed():
        results = _reusable(bundles, store)
        reused = sum(job.key in results for bundle in bundles for job in bundle.jobs)
        _complete(bundles, results, store, jobs, scheduler)
        scores, failures = score_table(bundles, results), failure_table(bundles, results)
        described = options | {"steps": steps, "seeds": seeds, "seq_lens": seq_lens}
        scores.attrs = _attrs(bundles, results, dtype, described)
        computed = len(bundles) * len(settings) - reused - len(failures)
        scores.attrs["jobs"] = {"computed": computed, "reused": reused, "failed": len(failures)}
        store.publish(scores, summary_table(bundles, results), failures)
    if len(failures):
        first = failures.iloc[0]
        warn(
            f"{len(failures)} job(s) failed; see {Path(out) / FAILURES}. The first is "
            f"{first['model']}: {first['error']}"
        )
    return scores


def _reusable(bundles: Sequence[Bundle], store: Store) -> Results:
    results = {}
    for job in (job for bundle in bundles for job in bundle.jobs if job.error is None):
        found = store.get(job.key)
        if found is not None and found.attrs.get("reusable"):
            results[job.key] = found
        else:
            store.discard(job.key)
    return results


def _complete(
    bundles: Sequence[Bundle], results: Results, store: Store, jobs: int, scheduler: str | None
) -> None:
    """Run what is missing. Two names for the same weights share their jobs."""
    pending, claimed = [], set(results)
    for bundle in bundles:
        missing = [job for job in bundle.jobs if job.error is None and job.key not in claimed]
        claimed.update(job.key for job in missing)
        pending += [replace(bundle, jobs=missing)] if missing else []
    errors = {}
    with Bar("Sweeping", len(pending)) as bar:
        for outcomes in _execute(pending, store, jobs, scheduler):
            for key, outcome in outcomes.items():
                if isinstance(outcome, str):
                    errors[key] = outcome
                else:
                    store.put(key, outcome)
            bar.advance()
    for job in (job for bundle in bundles for job in bundle.jobs if job.key not in results):
        if job.error is None and (found := store.get(job.key)) is not None:
            results[job.key] = found
        job.error = job.error or errors.get(job.key)


def _execute(
    bundles: Sequence[Bundle], store: Store, jobs: int, scheduler: str | None
) -> Iterator[Outcomes]:
    here = scheduler is None and jobs == 1
    yield from (run_bundle(bundle, store) for bundle in bundles if here or bundle.in_memory)
    elsewhere = [bundle for bundle in bundles if not (here or bundle.in_memory)]
    if elsewhere and scheduler is not None:
        yield from on_cluster(elsewhere, scheduler)
    elif elsewhere:
        yield from in_pool(elsewhere, store, jobs)


def _attrs(
    bundles: Sequence[Bundle], results: Results, dtype: Any, settings: dict[str, Any]
) -> dict[str, Any]:
    names = list(dict.fromkeys(bundle.name for bundle in bundles))
    revisions = [
        {"model": bundle.name, "step": bundle.step, "revision": results[job.key].attrs["revision"]}
        for bundle in bundles
        for job in bundle.jobs[:1]
        if job.key in results
    ]
    if isinstance(settings["period"], tuple | range):
        settings = settings | {"period": [settings["period"][0], settings["period"][-1]]}
    attrs = provenance(", ".join(names), None, dtype, settings)
    return attrs | {"revision": revisions, "seed": settings["seeds"]}


def _checked_period(period: Any) -> Any:
    """Whether it fits depends on each model, but its form does not."""
    if period is not None:
        bounds = [period[0], period[-1]] if isinstance(period, range) and period else period
        low, high = (
            bounds if isinstance(bounds, tuple | list) and len(bounds) == 2 else [bounds] * 2
        )
        check_integer("period", high, check_integer("period", low))
    return period


def _integers(name: str, values: Any, low: int) -> list[int] | None:
    if values is None:
        return None
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed:
        raise InputError(f"{name} is empty. Give at least one value.")
    return list(dict.fromkeys(check_integer(f"An entry of {name}", v, low) for v in listed))
