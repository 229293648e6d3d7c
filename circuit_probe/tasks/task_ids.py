"""A task as one model sees it: checked ids, and positions counted from the start."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Int
from torch import Tensor

from circuit_probe.prompts.batches import Ids

METRICS = ("logit_diff", "prob_diff", "log_prob", "kl")
MetricLike: TypeAlias = str | Callable[[Tensor, Tensor], Tensor]
"""One of `METRICS`, or a function `(logits [row, vocab], prompt_index [row]) → [row]`."""


@dataclass
class TaskIds:
    clean: list[Ids]
    corrupt: list[Ids]
    """Each is as long as its clean twin."""
    answers: list[list[int]] | None
    wrong: list[list[int]] | None
    metric: MetricLike
    positions: dict[str, Int[np.ndarray, "pair"]]
    """`end` is always among them."""
    settings: dict[str, Any]
    """Plain values, for a table's `attrs`."""

    def __len__(self) -> int:
        return len(self.clean)
