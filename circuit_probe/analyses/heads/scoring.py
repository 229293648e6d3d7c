"""Scoring a model's heads on repeated random tokens, or on the user's prompts."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.heads.head_scores import HeadScores
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.options import RepeatOptions, ScoringOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.score_targets import Detector


@analysis
def repeated_tokens(
    model: Model, *, n_sequences: int = 32, **options: Unpack[RepeatOptions]
) -> Int[Tensor, "n_sequences seq_len"]:
    """Draw the random repeats on which heads are scored by default.

    Each sequence is a BOS, then a block of distinct random tokens, repeated to fill its length.
    Only by looking back can a model predict the later copies.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        n_sequences: How many to draw.
        **options: `seq_len`, `period`, `seed`, `prepend_bos` and `tokenizer`.

    Returns:
        Token ids, on the model's device. A seed gives the same ones in every release.

    Example:
        >>> ids = cp.repeated_tokens("toy-2l", n_sequences=1, seq_len=7, period=3)[0].tolist()
        >>> ids[1:4] == ids[4:7]
        True
    """
    session = open_session(model, n_sequences=n_sequences, **options)
    return torch.from_numpy(np.stack(session.prompts(None).ids)).to(session.device, torch.long)


@analysis
def score_heads(
    model: Model,
    prompts: PromptsLike | None = None,
    *,
    by_prompt: bool = False,
    groups: Iterable[Hashable] | None = None,
    layers: Iterable[int] | None = None,
    detectors: Mapping[str, Detector] | None = None,
    **options: Unpack[ScoringOptions],
) -> pd.DataFrame:
    """Score each head as a previous-token, a duplicate-token and an induction head.

    A score is the share of a head's attention that goes to its *targets*. For `previous_token`
    that is the position before the query; for `duplicate_token`, the earlier copies of the
    query's token; and for `induction`, the positions just after those copies.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompts: Text, ids, or what holds them. `None` means `cp.repeated_tokens`.
        by_prompt: Give rows for each prompt, instead of their mean.
        groups: A name for each prompt, to give rows for each group.
        layers: The layers to score. All, if left out.
        detectors: More scores, by name. Each is a function from one prompt's ids `[pos]` to a
            boolean mask `[query, key]` of targets.
        **options: `n_sequences`, `seq_len`, `period`, `seed`, `prepend_bos`, `truncate`,
            `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each head, with `layer`, `head`, `label` and the scores. Each score also has
        `_sem`, its standard error; `_chance`, the score of uniform attention; and `_n`, the number
        of prompts with a target. `groups` adds `group`. `by_prompt` adds `prompt_index` and
        `prompt`, and has `_queries`, the number with a target, in place of `_sem` and `_n`.

    Example:
        >>> cp.score_heads("toy-2l", n_sequences=4).nlargest(1, "induction")["label"].item()
        'L1H2'
    """
    session = open_session(model, **options)
    scores, read = HeadScores(layers=layers, detectors=detectors), session.prompts(prompts)
    names = None if groups is None else _checked_groups(groups, len(read))
    run_passes(session, read, [scores])
    return scores._table(by_prompt, names if session.n_layers else None)


def _checked_groups(groups: Any, n_prompts: int) -> list[Hashable]:
    listed = isinstance(groups, Iterable) and not isinstance(groups, str)
    names = list(groups.tolist() if hasattr(groups, "tolist") else groups) if listed else [groups]
    if len(names) != n_prompts:
        raise InputError(f"groups has {len(names)} names for {n_prompts} prompts. Give one each.")
    if (missing := np.flatnonzero(pd.Series(names).isna())).size:
        raise InputError(f"The group of prompt {missing[0]} is a missing value. Give it a name.")
    return names
