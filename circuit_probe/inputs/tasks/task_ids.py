"""A task as one model sees it: checked ids, and positions counted from the start."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.inputs.prompts.positions import Prompt
from circuit_probe.inputs.prompts.roles import Roles
from circuit_probe.inputs.tasks.alignment import shared_length

METRICS = ("logit_diff", "prob_diff", "log_prob", "kl")
MetricLike: TypeAlias = str | Callable[[Tensor, Tensor], Tensor]
"""One of `METRICS`, or a function `(logits [row, vocab], prompt_index [row]) → [row]`."""
TaskTokens = Bool[np.ndarray, "pair pos"]
"""Some tokens of each pair, by their clean positions."""


@dataclass
class TaskIds:
    clean: list[Ids]
    """Each prompt, followed by all but the last token of a `whole` answer; `corrupt` likewise."""
    corrupt: list[Ids]
    answers: list[list[int]] | None
    wrong: list[list[int]] | None
    whole: bool
    """Whether those list the tokens of one answer in order, rather than alternatives."""
    metric: MetricLike
    """A function here takes the numbers of these rows."""
    settings: dict[str, Any]
    """Plain values, for a table's `attrs`."""
    pair_index: Int[np.ndarray, "pair"]
    """Each row's number in the user's task. There are gaps where pairs were dropped."""
    unanswered: tuple[Prompts, Prompts]
    """The clean and the corrupt prompts, without any whole answer."""
    roles: list[Roles] | None
    """In chats, those of `clean`."""
    corrupt_roles: list[Roles] | None
    replies: list[str]
    """The text of the answers, if they are the model's own."""
    twin_in_corrupt: list[Ids] = field(default_factory=list)
    """For each pair and each clean position, the corrupt position that stands for it."""
    twin_in_clean: list[Ids] = field(default_factory=list)
    """The other way round. These are not inverses, since several tokens can share a twin."""
    prompts: list[Prompt] = field(default_factory=list)
    """The clean side, for finding positions in."""
    positions: dict[str, Int[np.ndarray, "pair"]] = field(default_factory=dict)
    """The last token of each position that the task names. `end`, the prompt's, is among them."""
    spans: dict[str, TaskTokens] = field(default_factory=dict)
    """The names that can mean several tokens: the task's own, and the roles that all pairs have."""

    def __len__(self) -> int:
        return len(self.clean)

    @cached_property
    def aligned(self) -> bool:
        """Whether any token's twin stands at another position than its own."""
        twins = (*self.twin_in_corrupt, *self.twin_in_clean)
        return any((row != np.arange(len(row))).any() for row in twins)

    @cached_property
    def answer_lengths(self) -> Int[np.ndarray, "pair"]:
        whole = self.answers if self.whole else None
        return np.array(list(map(len, whole))) if whole else np.ones(len(self), int)

    @cached_property
    def prompt_lengths(self) -> Int[np.ndarray, "pair"]:
        """Of the clean prompts, without their answers."""
        return np.array(list(map(len, self.clean))) - self.answer_lengths + 1

    @cached_property
    def lengths(self) -> Int[np.ndarray, "pair"]:
        """How many clean positions are run: the prompt's, and those of the longer answer."""
        lengths = np.array(list(map(len, self.clean)))
        for pair in self.forks:
            lengths[pair] = max(lengths[pair], len(self.with_wrong(self.clean, pair)))
        return lengths

    @cached_property
    def forks(self) -> dict[int, int]:
        """The pairs whose wrong answer must be run too, and how many tokens it shares first."""
        if not (self.whole and self.metric == "logit_diff" and self.answers and self.wrong):
            return {}
        shared = (shared_length([a, b]) for a, b in zip(self.answers, self.wrong, strict=True))
        return {pair: n for pair, n in enumerate(shared) if len(self.wrong[pair]) > n + 1}

    def with_wrong(self, side: list[Ids], pair: int) -> Ids:
        """One of a pair's twins, followed by its wrong answer in place of the right one."""
        assert self.wrong is not None
        prompt = side[pair][: len(side[pair]) - self.answer_lengths[pair] + 1]
        return np.append(prompt, self.wrong[pair][:-1]).astype(np.int32)

    def tokens(self, chosen: Sequence[Sequence[int]]) -> TaskTokens:
        """From each pair's indices. An answer's last token is never run, and is left out."""
        found = np.zeros((len(self), self.lengths.max()), bool)
        for row, length, indices in zip(found, self.lengths, chosen, strict=True):
            row[[index for index in indices if index < length]] = True
        return found


def metric_on(metric: MetricLike, pairs: list[int]) -> MetricLike:
    """The metric on some of a task's pairs. A function still gets their numbers in the whole."""
    return partial(_renumbered, metric, pairs) if callable(metric) else metric


def _renumbered(metric: Callable[..., Tensor], pairs: list[int], x: Tensor, row: Tensor) -> Tensor:
    return metric(x, torch.tensor(pairs, device=row.device)[row])
