"""Removing heads, and measuring what the model loses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from circuit_probe.causal.replacements import (
    Replacement,
    ablation,
    ablation_edits,
    check_method,
    prepare,
    zeros,
)
from circuit_probe.data.heads import Head, by_layer
from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.loading.live import take_live
from circuit_probe.models.changes import this_thread
from circuit_probe.models.ports import at_input
from circuit_probe.runtime.entry import analysis, in_session, uncompiled
from circuit_probe.runtime.listening import listening, note_ablation
from circuit_probe.runtime.losses import (
    counted_positions,
    per_sequence,
    require_loss,
    run_losses,
)
from circuit_probe.runtime.options import COMPUTE, REPEATS, TEXT, Options
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.shortcuts import Shortcut
from circuit_probe.tables import head_columns, make_table, mean_and_sem


@analysis(*REPEATS, *TEXT, *COMPUTE)
def ablate_heads(
    session: Session,
    heads: Any,
    prompts: Any = None,
    *,
    method: str = "mean",
    joint: bool = False,
    reference: Any = None,
) -> pd.DataFrame:
    """The change in loss when each head is ablated, or with `joint` all at once.

    `method` is `"mean"`, `"zero"` or `"resample"`. Means and resamples come from `reference`, by
    default the prompts themselves. `heads=None` means every head.
    """
    check_method(method)
    chosen = session.heads(heads)
    if not chosen:
        raise InputError(f"{session.name} has no heads to ablate.")
    read = session.prompts(prompts)
    require_loss(read)
    source = read if reference is None else session.own_prompts(reference)
    groups = [chosen] if joint else [[head] for head in chosen]

    clean, changed = np.empty(len(read)), np.empty((len(read), len(groups)))
    replacement = prepare(session, method, chosen, source)
    for batch in session.batches(read, "Ablating"):
        at, rows, memory = (
            counted_positions(batch, read),
            batch.prompt_index.tolist(),
            session.memory(),
        )
        clean[rows] = per_sequence(run_losses(session, batch, at, remember=memory))
        for column, group in enumerate(groups):
            hooks, resume = ablation(group, replacement, batch), Shortcut(memory, min(group).layer)
            changed[rows, column] = per_sequence(
                run_losses(session, batch, at, hooks, shortcut=resume)
            )

    change, sem, _ = mean_and_sem(changed - clean[:, None])
    keys: dict[str, Any] = head_columns(chosen)
    if joint:
        missing = pd.array([None], dtype="Int64")
        keys = {"layer": missing, "head": missing, "label": ["+".join(keys["label"])]}
    columns = {
        "loss_clean": np.full(len(groups), clean.mean()),
        "loss_ablated": changed.mean(0),
        "loss_change": change,
        "loss_change_sem": sem,
    }
    settings = read.settings | {"method": method, "joint": joint, "seed": session.options.seed}
    return make_table(keys | columns, session.attrs(settings))


@contextmanager
def ablated(
    model: Any,
    heads: Any,
    *,
    method: str = "mean",
    reference: Any = None,
    seed: int = 0,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    tokenizer: Any = None,
    dtype: Any = "float32",
) -> Iterator[None]:
    """Ablate heads in every forward pass inside the block.

    `reference` is the prompts that give the mean or the resamples; by default, random repeats.
    """
    check_method(method)
    subject = take_live(model, "cp.ablated", tokenizer)

    def prepared(session: Session) -> tuple[Session, list[Head], Replacement]:
        chosen = session.heads(heads)
        if method == "zero" or not chosen:
            return session, chosen, zeros
        return session, chosen, prepare(session, method, chosen, session.prompts(reference))

    options = Options(seed=seed, prepend_bos=prepend_bos, truncate=truncate, dtype=dtype)
    session, chosen, replacement = in_session(subject, options, prepared)
    edits = ablation_edits(chosen, replacement)
    with listening(subject.adapter, session.anatomy, edits, own_runs=True) as (changes, calls):
        uncompiled(changes, subject)
        what = {"heads": [head.label for head in chosen], "method": method}
        note_ablation(changes, subject.adapter, what)

        def check_reached(stream: Tensor) -> Tensor:
            missed = sorted(set(by_layer(chosen)) - calls.current.layers)
            if missed and calls.current.tokens is not None and not this_thread.own_run:
                raise UnsupportedModelError(
                    f"This forward pass never ran the attention of layer {missed[0]}, so its heads "
                    "were not ablated. Does a hook, or the model's own code, pass over that layer?"
                )
            return stream

        if session.anatomy.unembed is not None:
            changes.wrap(session.anatomy.unembed, at_input(check_reached))
        yield
