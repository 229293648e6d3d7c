"""Scoring a model's heads on repeated random tokens, or on the user's prompts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.errors import InputError
from circuit_probe.passes.head_scores import HeadScores
from circuit_probe.prompts.score_targets import Detector
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import RepeatOptions, ScoringOptions
from circuit_probe.runtime.pass_runner import run_passes


@analysis
def repeated_tokens(
    model: Model, *, n_sequences: int = 32, **options: Unpack[RepeatOptions]
) -> Int[Tensor, "n_sequences seq_len"]:
    """After BOS, a block of distinct ordinary tokens repeated to fill each sequence.

    `period`, the block's length, is an integer or an inclusive range that is drawn from for each
    sequence. The ids are on the model's device.
    """
    session = open_session(model, n_sequences=n_sequences, **options)
    return torch.from_numpy(np.stack(session.prompts(None).ids)).to(session.device, torch.long)


@analysis
def score_heads(
    model: Model,
    prompts: Any = None,
    *,
    by_prompt: bool = False,
    groups: Iterable[Any] | None = None,
    layers: Iterable[int] | None = None,
    detectors: Mapping[str, Detector] | None = None,
    **options: Unpack[ScoringOptions],
) -> pd.DataFrame:
    """Each head's previous-token, duplicate-token and induction score.

    Without prompts, heads are scored on `repeated_tokens`. `by_prompt` gives rows for each prompt,
    and `groups`, one name for each prompt, gives rows for each group.
    """
    session = open_session(model, **options)
    scores, read = HeadScores(layers=layers, detectors=detectors), session.prompts(prompts)
    names = None if groups is None else _checked_groups(groups, len(read))
    run_passes(session, read, [scores])
    return scores._table(by_prompt, names if session.n_layers else None)


def _checked_groups(groups: Any, n_prompts: int) -> list[Any]:
    listed = isinstance(groups, Iterable) and not isinstance(groups, str)
    names = list(groups.tolist() if hasattr(groups, "tolist") else groups) if listed else [groups]
    if len(names) != n_prompts:
        raise InputError(f"groups has {len(names)} names for {n_prompts} prompts. Give one each.")
    if (missing := np.flatnonzero(pd.Series(names).isna())).size:
        raise InputError(f"The group of prompt {missing[0]} is a missing value. Give it a name.")
    return names
