"""The option `score=`, which says which keys are a query's targets."""

from __future__ import annotations

from typing import TypeAlias

from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.errors import check_choice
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
