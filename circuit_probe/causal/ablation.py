"""Removing heads, and measuring what the model loses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.causal.replacements import ablation, check_method, prepare, zeros
from circuit_probe.data.repeats import Period
from circuit_probe.errors import InputError
from circuit_probe.explain.losses import counted_positions, per_sequence, require_loss
from circuit_probe.loading.opening import adapt, adapt_live
from circuit_probe.models.taps import listening
from circuit_probe.runtime.inputs import prompts_for
from circuit_probe.runtime.session import Resume, open_session
from circuit_probe.tables import head_columns, make_table, mean_and_sem


def ablate_heads(
    model: Any,
    heads: Any,
    prompts: Any = None,
    *,
    method: str = "mean",
    joint: bool = False,
    reference: Any = None,
    batch_size: int | None = None,
    n_sequences: int | None = None,
    seq_len: int | None = None,
    period: Period = None,
    seed: int = 0,
    prepend_bos: bool = True,
    truncate: bool = False,
    tokenizer: Any = None,
    dtype: Any = "float32",
) -> pd.DataFrame:
    """The change in loss when each head is ablated, or with `joint` all at once.

    `method` is `"mean"`, `"zero"` or `"resample"`. Means and resamples come from `reference`, by
    default the prompts themselves. `heads=None` means every head.
    """
    check_method(method, seed)
    adapter = adapt(model, tokenizer, dtype)
    chosen = adapter.heads(heads)
    if not chosen:
        raise InputError(f"{adapter.name} has no heads to ablate.")
    text: Any = {"prepend_bos": prepend_bos, "truncate": truncate}
    read = prompts_for(
        adapter, prompts, n_sequences=n_sequences, seq_len=seq_len, period=period, seed=seed, **text
    )
    require_loss(read)
    source = read if reference is None else prompts_for(adapter, reference, **text)
    groups = [chosen] if joint else [[head] for head in chosen]

    clean, changed = np.empty(len(read)), np.empty((len(read), len(groups)))
    with open_session(adapter, dtype, batch_size) as session:
        replacement = prepare(session, method, chosen, source, seed)
        for batch in session.batches(read, "Ablating"):
            at, rows = counted_positions(batch, read), batch.prompt_index.tolist()
            with session.keeping_outputs([min(group).layer for group in groups]) as outputs:
                clean[rows] = per_sequence(session.losses(batch, at))
            for column, group in enumerate(groups):
                resume = Resume(min(group).layer, outputs)
                losses = session.losses(batch, at, ablation(group, replacement), resume=resume)
                changed[rows, column] = per_sequence(losses)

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
    settings = read.settings | {"method": method, "joint": joint, "seed": seed}
    return make_table(keys | columns, adapter.attrs(dtype, settings))


@contextmanager
def ablated(
    model: Any,
    heads: Any,
    *,
    method: str = "mean",
    reference: Any = None,
    seed: int = 0,
    prepend_bos: bool = True,
    truncate: bool = False,
    tokenizer: Any = None,
    dtype: Any = "float32",
) -> Iterator[None]:
    """Ablate heads in every forward pass inside the block.

    `reference` is the prompts that give the mean or the resamples; by default, random repeats.
    """
    check_method(method, seed)
    adapter = adapt_live(model, "cp.ablated", tokenizer)
    chosen = adapter.heads(heads)
    replacement: Any = zeros
    if method != "zero" and chosen:
        read = prompts_for(
            adapter, reference, seed=seed, prepend_bos=prepend_bos, truncate=truncate
        )
        with open_session(adapter, dtype) as session:
            replacement = prepare(session, method, chosen, read, seed)
    with listening(adapter, ablation(chosen, replacement)):
        yield
