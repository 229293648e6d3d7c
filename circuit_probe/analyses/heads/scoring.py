"""Running passes over prompts, and scoring a model's heads on them or on random repeats."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.heads.head_scores import HeadScores
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.pass_runner import check_passes, run_passes
from circuit_probe.engine.options import RepeatOptions, ScoringOptions
from circuit_probe.engine.pass_protocol import Pass
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import InputError, check_choice
from circuit_probe.inputs.prompts.score_targets import SCORES, Detector, detected

ScoreLike: TypeAlias = str | Detector
"""A built-in score's name, or a function from a prompt's ids to a boolean mask `[query, key]`."""


def score_name(score: ScoreLike) -> str:
    if callable(score):
        return getattr(score, "__name__", "detector")
    check_choice("score", score, SCORES)
    return score


def visible_targets(
    score: ScoreLike, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"]
) -> Bool[Tensor, "batch query key"]:
    """The score's targets, without those that come after their query."""
    if callable(score):
        return detected(score_name(score), score, tokens, mask).tril()
    return SCORES[score](tokens, mask).block(0, mask.shape[1])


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


@analysis
def run(
    model: Model, prompts: PromptsLike | None, *passes: Pass, **options: Unpack[ScoringOptions]
) -> None:
    """Run the model on some prompts, and show each batch to the passes, which keep the results.

    The model is stopped after the last layer that a pass needs.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompts: Text, ids, or what holds them. `None` means `cp.repeated_tokens`.
        passes: Such as `cp.HeadScores()`, `cp.Patterns()`, or your own `cp.Pass`.
        **options: `n_sequences`, `seq_len`, `period`, `seed`, `prepend_bos`, `truncate`,
            `tokenizer`, `batch_size` and `dtype`.

    Example:
        >>> scores = cp.HeadScores(layers=[0])
        >>> cp.run("wired-2l", ["abab", "xyzxyz"], scores)
        >>> scores.table().nlargest(1, "previous_token")["label"].item()
        'L0H0'
    """
    session = open_session(model, **options)
    check_passes(passes)
    run_passes(session, session.prompts(prompts), passes)
