"""Scoring a model's heads on repeated random tokens, or on the user's prompts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from circuit_probe.data.repeats import Period
from circuit_probe.data.targets import Detector
from circuit_probe.errors import InputError
from circuit_probe.loading.opening import adapt
from circuit_probe.passes.head_scores import HeadScores
from circuit_probe.runtime.inputs import prompts_for
from circuit_probe.runtime.session import open_session


def repeated_tokens(
    model: Any,
    *,
    n_sequences: int = 32,
    seq_len: int | None = None,
    period: Period = None,
    seed: int = 0,
    prepend_bos: bool = True,
    tokenizer: Any = None,
) -> Int[Tensor, "n_sequences seq_len"]:
    """After BOS, a block of distinct ordinary tokens repeated to fill each sequence.

    `period`, the block's length, is an integer or an inclusive range that is drawn from for each
    sequence. The ids are on the model's device.
    """
    adapter = adapt(model, tokenizer)
    repeats: Any = {"n_sequences": n_sequences, "seq_len": seq_len, "period": period, "seed": seed}
    drawn = prompts_for(adapter, None, prepend_bos=prepend_bos, **repeats)
    return torch.from_numpy(np.stack(drawn.ids)).to(adapter.device, torch.long)


def score_heads(
    model: Any,
    prompts: Any = None,
    *,
    by_prompt: bool = False,
    groups: Iterable[Any] | None = None,
    layers: Iterable[int] | None = None,
    detectors: Mapping[str, Detector] | None = None,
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
    """Each head's previous-token, duplicate-token and induction score.

    Without prompts, heads are scored on `repeated_tokens`. `by_prompt` gives rows for each prompt,
    and `groups`, one name for each prompt, gives rows for each group.
    """
    scores = HeadScores(layers=layers, detectors=detectors)
    adapter = adapt(model, tokenizer, dtype)
    repeats: Any = {"n_sequences": n_sequences, "seq_len": seq_len, "period": period, "seed": seed}
    read = prompts_for(adapter, prompts, prepend_bos=prepend_bos, truncate=truncate, **repeats)
    names = None if groups is None else _checked_groups(groups, len(read))
    with open_session(adapter, dtype, batch_size) as session:
        session.run_passes(read, [scores])
    return scores._table(by_prompt, names if adapter.n_layers else None)


def _checked_groups(groups: Any, n_prompts: int) -> list[Any]:
    listed = isinstance(groups, Iterable) and not isinstance(groups, str)
    names = list(groups.tolist() if hasattr(groups, "tolist") else groups) if listed else [groups]
    if len(names) != n_prompts:
        raise InputError(f"groups has {len(names)} names for {n_prompts} prompts. Give one each.")
    if (missing := np.flatnonzero(pd.Series(names).isna())).size:
        raise InputError(f"The group of prompt {missing[0]} is a missing value. Give it a name.")
    return names
