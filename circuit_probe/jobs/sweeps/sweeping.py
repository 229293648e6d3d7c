"""`cp.sweep`: head scores or effects over models, checkpoints, seeds and lengths."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any, Literal

import joblib
import pandas as pd
import torch

from circuit_probe.analyses.circuits.comparison import EdgeCircuitLike, as_circuit
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.argument_types import DtypeLike, PromptsLike, TokenizerLike
from circuit_probe.engine.open_blocks import refuse_copy
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import Model
from circuit_probe.errors import InputError, check_choice, check_integer, known_options
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.prompts.containers import list_prompts
from circuit_probe.inputs.prompts.repeats import Period, period_bounds
from circuit_probe.inputs.tasks.task import MetricLike
from circuit_probe.inputs.tasks.task_checks import LongAnswers, Unequal
from circuit_probe.jobs.sweeps.plan import Bundle, make_bundles, portable
from circuit_probe.jobs.sweeps.results import give_warnings, sweep_tables
from circuit_probe.jobs.sweeps.store import FAILURES, Store
from circuit_probe.jobs.sweeps.task_source import TaskChoice
from circuit_probe.jobs.sweeps.work import run_bundle
from circuit_probe.jobs.sweeps.workers import in_pool, on_cluster
from circuit_probe.models.hooks.precision import parse_dtype
from circuit_probe.models.loading.checkpoints import read_fields
from circuit_probe.models.loading.hub import DeviceMap
from circuit_probe.models.loading.opening import parse_device
from circuit_probe.progress import Bar, never_silent
from circuit_probe.tables import make_table, provenance

_NO_EFFECT = "describes repeated random tokens, so it has no effect on {}. Leave it out."


@known_options
@never_silent("sweep")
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
    steps = _distinct("steps", steps, 0)
    seeds = _distinct("seeds", seeds, 0) or [0]
    seq_lens = _distinct("seq_lens", seq_lens, 4)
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
    measured = _what_to_measure(prompts, task, circuit, patching, repeats, options)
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

    described = options | {"steps": steps, "seeds": seeds, "seq_lens": seq_lens}
    with store.claimed():
        store.write_manifest({})
        reused = _complete(bundles, store, jobs, scheduler)
        scores, summary, failures = sweep_tables(bundles)
        scores.attrs = _attrs(bundles, described)
        computed = len(bundles) * len(settings) - reused - len(failures)
        scores.attrs["jobs"] = {"computed": computed, "reused": reused, "failed": len(failures)}
        store.publish(scores, summary, failures)
    give_warnings(bundles, summary, failures, Path(out) / FAILURES)
    return scores


def _what_to_measure(
    prompts: PromptsLike | None,
    task: TaskLike | None,
    circuit: EdgeCircuitLike | None,
    patching: dict[str, Any],
    repeats: dict[str, Any],
    options: dict[str, Any],
) -> dict[str, Any]:
    """The arguments of the function in `measures.py` that each job calls.

    `patching` has the options that need a task, and `repeats` those of random repeats.
    A circuit that is tested on its own pairs sets `prepend_bos` in `options` as its search had it.
    """
    if circuit is not None:
        # As in `evaluate_circuit`, a bare table of edges may be tested on a model of any shape.
        bare = isinstance(circuit, pd.DataFrame)
        circuit = as_circuit(make_table(circuit, {}) if bare else circuit)
        _refuse({"prompts": prompts}, "does not apply to a circuit, which is tested on a task.")
        of_patching = {name: patching[name] for name in ("direction", "method")}
        _refuse(of_patching, "is for patching heads, and does not apply to a circuit.")
        if circuit.edges.empty:
            raise InputError("This circuit has no edges, so there is nothing to sweep.")
        if task is None:
            if circuit.task is None:
                raise InputError("This circuit has no task of its own. Add task=, to test it on.")
            # The pairs that the search learned from would flatter the circuit.
            task = circuit.task[circuit.pairs.query("held_out")["prompt_index"].tolist()]
            if options["prepend_bos"] is None:
                options["prepend_bos"] = circuit.attrs["settings"]["prepend_bos"]
    if task is None:
        _refuse(patching, "applies only to a task. Add task=, or leave it out.")
        if prompts is not None:
            _refuse(repeats, _NO_EFFECT.format("your own prompts"))
        return {"prompts": None if prompts is None else list_prompts(prompts)}
    _refuse({"prompts": prompts}, "and task= each say what to measure. Give one of them.")
    direction, method = patching.pop("direction") or "denoise", patching.pop("method") or "exact"
    choice = TaskChoice.of(task, **patching)
    _refuse(repeats | ({"seeds": None} if choice.is_named else {}), _NO_EFFECT.format("this task"))
    if circuit is not None:  # Workers need only these of its tables.
        return {"task": choice, "circuit": Circuit(circuit.edges, groups=circuit.groups)}
    check_choice("direction", direction, ("denoise", "noise"))
    check_choice("method", method, ("exact", "gradient", "integrated"))
    return {"task": choice, "direction": direction, "method": method}


def _distinct(name: str, values: int | Iterable[int] | None, low: int) -> list[int] | None:
    if values is None:
        return None
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed:
        raise InputError(f"{name} is empty. Give at least one value.")
    return list(dict.fromkeys(check_integer(f"An entry of {name}", v, low) for v in listed))


def _refuse(options: dict[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name}= {reason}")


def _complete(bundles: Sequence[Bundle], store: Store, jobs: int, scheduler: str | None) -> int:
    """Give each job its result or its error, and count those that were stored already."""
    possible = [job for bundle in bundles for job in bundle.jobs if job.error is None]
    for job in possible:
        job.result = store.reuse(job.key)
    missing = [job for job in possible if job.result is None]
    unclaimed, here, elsewhere = {job.key for job in missing}, list[Bundle](), list[Bundle]()
    for bundle in bundles:  # Two names for the same weights share their jobs.
        if own := [job for job in bundle.jobs if job.key in unclaimed]:
            unclaimed -= {job.key for job in own}
            stays = bundle.in_memory or (not scheduler and jobs == 1)
            (here if stays else elsewhere).append(replace(bundle, jobs=own))
    remote = on_cluster(elsewhere, scheduler) if scheduler else in_pool(elsewhere, store, jobs)
    errors = {}
    with Bar("Sweeping", len(here) + len(elsewhere)) as bar:
        for outcomes in chain((run_bundle(x, store) for x in here), remote if elsewhere else ()):
            for key, outcome in outcomes.items():
                if isinstance(outcome, str):
                    errors[key] = outcome
                else:
                    store.put(key, outcome)
            bar.advance()
    for job in missing:
        job.result, job.error = store.get(job.key), errors.get(job.key)
    return len(possible) - len(missing)


def _attrs(bundles: Sequence[Bundle], settings: dict[str, Any]) -> dict[str, Any]:
    measured, names = bundles[0].measured, dict.fromkeys(bundle.name for bundle in bundles)
    if "task" in measured:
        settings |= measured | measured["task"].settings
    if "circuit" in measured:
        edges = measured["circuit"].edges
        settings["circuit"] = {"model": edges.attrs.get("model"), "n_edges": len(edges)}
    attrs = provenance(", ".join(names), None, bundles[0].options["dtype"], settings)
    attrs |= {"revision": [], "seed": settings["seeds"]}
    for bundle in (bundle for bundle in bundles if bundle.results):
        model, found = {"model": bundle.name}, bundle.results[0].attrs
        attrs["revision"].append(model | {"step": bundle.step, "revision": found["revision"]})
        for block in found.keys() & {"ablated", "edited"}:
            attrs.setdefault(block, []).extend(model | note for note in found[block])
    return attrs
