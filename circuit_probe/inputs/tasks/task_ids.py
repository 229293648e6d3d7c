"""A task as one model sees it: checked ids, and positions counted from the start."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from circuit_probe.inputs.prompts.batches import Ids

METRICS = ("logit_diff", "prob_diff", "log_prob", "kl")
MetricLike: TypeAlias = str | Callable[[Tensor, Tensor], Tensor]
"""One of `METRICS`, or a function `(logits [row, vocab], prompt_index [row]) → [row]`."""


@dataclass
class TaskIds:
    clean: list[Ids]
    corrupt: list[Ids]
    answers: list[list[int]] | None
    wrong: list[list[int]] | None
    metric: MetricLike
    """A function here takes the numbers of these rows."""
    positions: dict[str, Int[np.ndarray, "pair"]]
    """In the clean prompts. `end` is always among them."""
    settings: dict[str, Any]
    """Plain values, for a table's `attrs`."""
    twin_in_corrupt: list[Ids]
    """For each pair and each clean position, the corrupt position that stands for it."""
    twin_in_clean: list[Ids]
    """The other way round. These are not inverses, since several tokens can share a twin."""
    pair_index: Int[np.ndarray, "pair"]
    """Each row's number in the user's task. There are gaps where pairs were dropped."""

    def __len__(self) -> int:
        return len(self.clean)

    @cached_property
    def aligned(self) -> bool:
        """Whether any token's twin stands at another position than its own."""
        twins = (*self.twin_in_corrupt, *self.twin_in_clean)
        return any((row != np.arange(len(row))).any() for row in twins)


def metric_on(metric: MetricLike, pairs: list[int]) -> MetricLike:
    """The metric on some of a task's pairs. A function still gets their numbers in the whole."""
    return _Renumbered(metric, pairs) if callable(metric) else metric


@dataclass
class _Renumbered:
    """A class rather than a closure, so that a sweep can pickle it."""

    metric: Callable[[Tensor, Tensor], Tensor]
    pairs: list[int]

    def __call__(self, logits: Tensor, prompt_index: Tensor) -> Tensor:
        numbers = torch.tensor(self.pairs, device=prompt_index.device)
        return self.metric(logits, numbers[prompt_index])
