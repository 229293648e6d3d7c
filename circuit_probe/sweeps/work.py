"""One bundle, as a worker does it: load the model once, do its jobs, and free it."""

from __future__ import annotations

import gc
import math
import threading
from typing import Any

import pandas as pd
import torch

from circuit_probe.errors import InputError
from circuit_probe.explain.losses import lacking_loss, sequence_losses
from circuit_probe.loading.opening import adapt, load
from circuit_probe.models.base import Adapter
from circuit_probe.passes.head_scores import HeadScores
from circuit_probe.runtime.inputs import prompts_for
from circuit_probe.runtime.session import open_session
from circuit_probe.sweeps.plan import Bundle, Job, describe, identify
from circuit_probe.sweeps.store import Store
from circuit_probe.version import __version__

Outcomes = dict[str, Any]
"""By job key: the cause of a failure as a string, or a result that is not stored yet."""

# transformers patches torch while it loads, so two threads of a Dask worker must take turns.
_loading = threading.Lock()

_COLLECT_BYTES = 2**26
_uncollected_bytes: list[int] = []


def run_bundle(bundle: Bundle, store: Store | None) -> Outcomes:
    """With a store, each result is written as soon as it exists; without, it is returned."""
    try:
        return _run_jobs(bundle, store)
    finally:
        # Hooks tie a model into cycles. Collecting those takes longer than scoring a toy.
        if sum(_uncollected_bytes) > _COLLECT_BYTES:
            _uncollected_bytes.clear()
            gc.collect()
            torch.cuda.empty_cache()


def fail(bundle: Bundle, cause: str) -> Outcomes:
    return {job.key: cause for job in bundle.jobs}


def _run_jobs(bundle: Bundle, store: Store | None) -> Outcomes:
    if bundle.version != __version__:
        return fail(bundle, f"Its worker has circuit-probe {__version__}, not {bundle.version}.")
    try:
        with _loading:
            model = load(bundle.source, step=bundle.step, **bundle.loading)
        _uncollected_bytes.append(sum(weight.nbytes for weight in model.parameters()))
        if identify(bundle) != bundle.identity:
            raise InputError(
                "The model's files are not those that were there when the sweep began."
            )
        adapter = adapt(model, bundle.loading["tokenizer"] if bundle.in_memory else None)
    except Exception as error:  # Whatever one model does, the others must still be scored.
        return fail(bundle, describe(error))
    outcomes: Outcomes = {}
    for job in bundle.jobs:
        try:
            result = _run_job(adapter, bundle, job)
        except Exception as error:
            outcomes[job.key] = describe(error)
            continue
        if store is None:
            outcomes[job.key] = result
        else:
            store.put(job.key, result)
    return outcomes


def _run_job(adapter: Adapter, bundle: Bundle, job: Job) -> pd.DataFrame:
    options, scores = dict(bundle.scoring), HeadScores()
    prompts, batch_size = options.pop("prompts"), options.pop("batch_size")
    repeats = prompts_for(adapter, None, seed=job.seed or 0, seq_len=job.seq_len, **options)
    read = repeats if prompts is None else prompts_for(adapter, prompts, **options)
    has_loss = adapter.unembed is not None and lacking_loss(repeats) is None
    together, loss = has_loss and read is repeats, math.nan
    with open_session(adapter, bundle.loading["dtype"], batch_size) as session:
        if not together:
            session.run_passes(read, [scores])
        if has_loss:
            loss = float(sequence_losses(session, repeats, [scores] if together else []).mean())
    result = scores.table()
    # Without the tokenizer that it names, which may download next time, other tokens are drawn.
    cfg = getattr(adapter.model, "cfg", None)
    names_tokenizer = adapter.revision if cfg is None else getattr(cfg, "tokenizer_name", None)
    complete = adapter.vocabulary.tokenizer is not None or not names_tokenizer
    result.attrs["loss_on_repeats"] = loss
    result.attrs["reusable"] = complete and not bundle.in_memory
    return result
