"""`cp.sweep`: head scores or effects over models, checkpoints, seeds and lengths."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

import joblib
import pandas as pd
import torch

from circuit_probe.analyses.circuits.comparison import EdgeCircuitLike
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.argument_types import DtypeLike, PromptsLike, TokenizerLike
from circuit_probe.engine.open_blocks import refuse_copy
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import Model
from circuit_probe.errors import InputError, check_integer, known_options
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.prompts.repeats import Period, period_bounds
from circuit_probe.inputs.tasks.task import MetricLike
from circuit_probe.inputs.tasks.task_checks import LongAnswers, Unequal
from circuit_probe.jobs.sweeps.arguments import (
    distinct_integers,
    portable,
    what_to_measure,
)
from circuit_probe.jobs.sweeps.cluster import on_cluster
from circuit_probe.jobs.sweeps.plan import Bundle, make_bundles
from circuit_probe.jobs.sweeps.pool import in_pool
from circuit_probe.jobs.sweeps.results import (
    Results,
    failure_table,
    give_warnings,
    score_table,
    summary_table,
)
from circuit_probe.jobs.sweeps.store import FAILURES, Store
from circuit_probe.jobs.sweeps.work import Outcomes, run_bundle
from circuit_probe.models.hooks.precision import parse_dtype
from circuit_probe.models.loading.checkpoints import read_fields
from circuit_probe.models.loading.hub import DeviceMap
from circuit_probe.models.loading.opening import parse_device
from circuit_probe.progress import Bar
from circuit_probe.tables import provenance


@known_options
def sweep(
    models: Model | Iterable[Model] | Mapping[str, Model],
    out: PathLike,
    *,
    steps: Iterable[int] | None = None,
    seeds: Iterable[int] = (0,),
    seq_lens: Iterable[int] | None = None,
    prompts: PromptsLike | None = None,
    task: TaskLike | None = None,
    circuit: EdgeCircuitLike | None = None,
    metric: MetricLike | None = None,
    n_pairs: int | None = None,
    direction: Literal["denoise", "noise"] | None = None,
    method: Literal["exact", "gradient", "integrated"] | None = None,
    columns: Mapping[str, str] | str | None = None,
    unequal: Unequal | None = None,
    long_answers: LongAnswers | None = None,
    reply_tokens: int | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    n_sequences: int | None = None,
    period: Period = None,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    config: Mapping[str, Any] | PathLike | None = None,
    tokenizer: TokenizerLike | None = None,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: DtypeLike = "float32",
    device_map: DeviceMap | None = None,
) -> pd.DataFrame:
    """Score or patch heads, or test a circuit, on many models, checkpoints, seeds and lengths.

    Each result is stored as it is finished, so calling again does only what is missing. A job
    that fails goes to `failures.csv`, with a warning, and the rest finish.

    Args:
        models: One model or several, or a mapping from names of your choice. A training folder
            stands for all its checkpoints.
        out: The folder for the jobs, `scores.parquet` and `summary.csv`.
        steps: Only these checkpoints.
        seeds: Each draws its own random repeats, or its own pairs of a built-in task.
        seq_lens: The lengths of the random repeats.
        prompts: Score heads on these, instead of on random repeats.
        task: Patch each head on this `cp.Task`, task file or built-in task, instead of scoring.
        circuit: Test this circuit on the task instead: what `cp.find_circuit` found, a table of
            edges, or the file of either. With no `task`, on the pairs that its search held out.
        metric: A metric to replace the task's own.
        n_pairs: How many pairs of a built-in task to draw.
        direction: Which way to patch, as in `cp.patch`.
        method: How to measure each effect, as in `cp.patch`.
        columns: A task file's own names for its columns, as in `cp.read_task`.
        unequal: What to do with twins of different lengths, as in `cp.Task`.
        long_answers: How to score an answer of several tokens, as in `cp.Task`.
        reply_tokens: Score each model's own replies, of at most so many tokens.
        jobs: How many processes to use on this machine. −1 is one for each core.
        scheduler: The address of a Dask scheduler, to use its workers instead.
        n_sequences, period, prepend_bos, truncate, chat_template_kwargs, batch_size: As in
            `cp.score_heads`.
        config, tokenizer, revision, device, dtype, device_map: As in `cp.load`.

    Returns:
        The rows of `cp.score_heads`, with `model`, `step`, `seed` and `seq_len` in front. With
        `task`, those of `cp.patch`, with the `clean` and `corrupt` metrics, and `does_task`:
        whether the `gap` between them is clear of its noise, `gap_sem`. With `circuit`, those last
        columns follow a row with its `faithfulness`, and a row with each `group`'s `effect`.

    Example:
        >>> table = cp.sweep(["toy-1l", "wired-2l"], "results", n_sequences=2, seq_lens=[21])
        >>> table.nlargest(1, "induction")["model"].item()
        'wired-2l'
    """
    jobs = joblib.cpu_count() if jobs == -1 else check_integer("jobs", jobs)
    if scheduler is not None and jobs > 1:
        raise InputError(
            "jobs= is for one machine, and scheduler= for a cluster. Give one of them."
        )
    steps = distinct_integers("steps", steps, 0)
    seeds = distinct_integers("seeds", seeds, 0) or [0]
    seq_lens = distinct_integers("seq_lens", seq_lens, 4)
    shape: dict[str, Any] = {
        "n_sequences": None if n_sequences is None else check_integer("n_sequences", n_sequences),
        "period": None if period is None else list(period_bounds(period)),
    }
    patching: dict[str, Any] = {"direction": direction, "method": method}
    patching |= {"metric": metric, "n_pairs": n_pairs, "columns": columns, "unequal": unequal}
    patching |= {"long_answers": long_answers, "reply_tokens": reply_tokens}
    repeats = {"seeds": None if seeds == [0] else seeds, "seq_lens": seq_lens, **shape}
    options: dict[str, Any] = shape | {"prepend_bos": prepend_bos, "truncate": truncate}
    options |= {"batch_size": batch_size, "chat_template_kwargs": chat_template_kwargs}
    measured = what_to_measure(prompts, task, circuit, patching, repeats, options)
    drawn = measured["task"].is_named if "task" in measured else prompts is None
    lengths: Sequence[int | None] = seq_lens or (None,)
    settings: list[Any] = list(product(seeds, lengths)) if drawn else [(None, None)]
    Options(**options)  # Which checks them.
    if scheduler is None or str(device) == "meta":  # Workers may have devices that are not here.
        parse_device(device)
    if device is not None and device_map is not None:
        raise InputError("device= and device_map= both say where a model goes. Give only one.")
    loading = {
        "config": None if config is None else read_fields(config),
        "tokenizer": portable(tokenizer),
        "revision": revision,
        "device": device,
        "dtype": "auto" if dtype == "auto" else parse_dtype(dtype),
        "device_map": device_map,
    }
    store = Store(user_path(out).resolve())
    store.check_free()
    bundles = make_bundles(
        models, steps, settings, loading, options | {"dtype": parse_dtype(dtype)}, measured
    )
    if not any(bundle.in_memory for bundle in bundles):  # Else the copy is there for comparison.
        for bundle in bundles:
            refuse_copy(bundle.source)

    with store.claimed():
        store.write_manifest({})
        results = _reusable(bundles, store)
        reused = sum(job.key in results for bundle in bundles for job in bundle.jobs)
        _complete(bundles, results, store, jobs, scheduler)
        scores, failures = score_table(bundles, results), failure_table(bundles, results)
        described = options | {"steps": steps, "seeds": seeds, "seq_lens": seq_lens}
        if "task" in measured:
            described |= measured | measured["task"].settings
        if "circuit" in measured:
            edges = measured["circuit"].edges
            described["circuit"] = {"model": edges.attrs.get("model"), "n_edges": len(edges)}
        scores.attrs = _attrs(bundles, results, parse_dtype(dtype), described)
        computed = len(bundles) * len(settings) - reused - len(failures)
        scores.attrs["jobs"] = {"computed": computed, "reused": reused, "failed": len(failures)}
        store.publish(scores, summary_table(bundles, results), failures)
    give_warnings(bundles, results, Path(out) / FAILURES)
    return scores


def _reusable(bundles: Sequence[Bundle], store: Store) -> Results:
    """The stored results that still hold. Any other file under a job's key is deleted."""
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
    """A live model cannot be sent to a worker, so it always runs in this process."""
    here = scheduler is None and jobs == 1
    yield from (run_bundle(bundle, store) for bundle in bundles if here or bundle.in_memory)
    elsewhere = [bundle for bundle in bundles if not (here or bundle.in_memory)]
    if elsewhere and scheduler is not None:
        yield from on_cluster(elsewhere, scheduler)
    elif elsewhere:
        yield from in_pool(elsewhere, store, jobs)


def _attrs(
    bundles: Sequence[Bundle], results: Results, dtype: DtypeLike, settings: dict[str, Any]
) -> dict[str, Any]:
    names = list(dict.fromkeys(bundle.name for bundle in bundles))
    firsts = [
        (bundle, results[job.key].attrs)
        for bundle in bundles
        for job in bundle.jobs[:1]
        if job.key in results
    ]
    revisions = [
        {"model": bundle.name, "step": bundle.step, "revision": found["revision"]}
        for bundle, found in firsts
    ]
    attrs = provenance(", ".join(names), None, dtype, settings)
    for (bundle, found), block in product(firsts, ("ablated", "edited")):
        for note in found.get(block, ()):
            attrs.setdefault(block, []).append({"model": bundle.name, **note})
    return attrs | {"revision": revisions, "seed": settings["seeds"]}
