"""One bundle, as a worker does it: load the model once, do its jobs, and free it."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pandas as pd
import torch

from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError, held_warnings
from circuit_probe.jobs.sweeps.measures import MEASURES
from circuit_probe.jobs.sweeps.plan import Bundle, describe, identify
from circuit_probe.jobs.sweeps.store import Store
from circuit_probe.models.loading.live import take
from circuit_probe.models.loading.opening import load
from circuit_probe.version import __version__

Outcomes = dict[str, str | pd.DataFrame]
"""By job key: the cause of a failure as a string, or a result that is not stored yet."""

# transformers patches torch while it loads, so two threads of a Dask worker must take turns.
_loading = threading.Lock()

_COLLECT_BYTES = 2**26
"""Garbage is collected once this much of finished models may still be in memory."""
_uncollected_bytes: list[int] = []


def run_bundle(bundle: Bundle, store: Store | None) -> Outcomes:
    """With a store, each result is written as soon as it exists; without, it is returned."""
    outcomes = _run_jobs(bundle, store)
    # Only a collection frees a model whose hooks refer to it, and that takes longer than scoring
    # a toy.
    if sum(_uncollected_bytes) > _COLLECT_BYTES:
        _uncollected_bytes.clear()
        gc.collect()
        torch.cuda.empty_cache()
    return outcomes


def fail(bundle: Bundle, cause: str) -> Outcomes:
    return {job.key: cause for job in bundle.jobs}


def _run_jobs(bundle: Bundle, store: Store | None) -> Outcomes:
    if bundle.version != __version__:
        return fail(bundle, f"Its worker has circuit-probe {__version__}, not {bundle.version}.")
    try:
        with _loading, _holding_warnings() as of_loading:
            model = load(bundle.source, step=bundle.step, **bundle.loading)
        if not bundle.in_memory:
            _uncollected_bytes.append(sum(weight.nbytes for weight in model.parameters()))
        if identify(bundle) != bundle.identity:
            raise InputError(
                "The model's files are not those that were there when the sweep began."
            )
        subject = take(model, bundle.loading["tokenizer"] if bundle.in_memory else None)
    except Exception as error:  # Whatever one model does, the others must still be scored.
        return fail(bundle, describe(error))
    outcomes: Outcomes = {}
    for job in bundle.jobs:
        try:
            options = Options(seed=job.seed or 0, seq_len=job.seq_len, **bundle.options)
            with _holding_warnings() as of_job:
                result = in_session(subject, options, partial(_run_job, bundle))
        except Exception as error:
            outcomes[job.key] = describe(error)
            continue
        result.attrs["warnings"] = list(dict.fromkeys(of_loading + of_job))
        if store is None:
            outcomes[job.key] = result
        else:
            store.put(job.key, result)
    return outcomes


@contextmanager
def _holding_warnings() -> Iterator[list[str]]:
    """Warnings are stored with a result, so that they reach the caller from any worker."""
    held: list[str] = []
    outer = held_warnings.set(held)
    try:
        yield held
    finally:
        held_warnings.reset(outer)


def _run_job(bundle: Bundle, session: Session) -> pd.DataFrame:
    result = MEASURES[bundle.kind](session, **bundle.measured)
    # If the model names a tokenizer that could not be fetched, other random tokens were drawn
    # than will be once it can. Such a result must not be reused.
    cfg = getattr(session.adapter.model, "cfg", None)
    names_tokenizer = (
        session.subject.revision if cfg is None else getattr(cfg, "tokenizer_name", None)
    )
    complete = session.vocabulary.tokenizer is not None or not names_tokenizer
    # No key can cover a live model's hooks, or a metric that is a function.
    task = bundle.measured.get("task")
    has_key = not bundle.in_memory and (task is None or task.identity is not None)
    result.attrs["reusable"] = complete and has_key
    return result
