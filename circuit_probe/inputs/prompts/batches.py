"""Prompts as token ids, and the padded batches that are cut from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

Ids = Int[np.ndarray, "pos"]


@dataclass
class Batch:
    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]  # False at padding.
    prompt_index: Int[Tensor, "batch"]  # Each row's number among all the prompts.

    def rows(self) -> list[Ids]:
        """Each prompt's ids, without padding."""
        tokens, mask = self.tokens.cpu().numpy(), self.mask.cpu().numpy()
        return [row[real].astype(np.int32) for row, real in zip(tokens, mask, strict=True)]


@dataclass
class Prompts:
    ids: list[Ids]
    texts: list[str] | None = None
    """What the user typed, where the prompts were text."""
    random: bool = False  # Whether they are our own repeated random tokens.
    settings: dict[str, Any] = field(default_factory=dict)  # For a table's `attrs`.

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, indices: Sequence[int], device: torch.device) -> Batch:
        """Padding goes on the right, where a causal model needs no mask to ignore it."""
        lengths = torch.tensor([len(self.ids[index]) for index in indices])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        tokens = torch.zeros(mask.shape, dtype=torch.long)
        tokens[mask] = torch.from_numpy(np.concatenate([self.ids[i] for i in indices])).long()
        return Batch(tokens.to(device), mask.to(device), torch.tensor(indices, device=device))

    def plan(
        self, max_tokens: int, batch_size: int | None, one_length: bool = False
    ) -> Iterator[list[int]]:
        """Group prompts of like length, longest first, so a batch that cannot fit fails at once."""
        order = sorted(range(len(self)), key=lambda index: -len(self.ids[index]))
        start = 0
        while start < len(order):
            size = batch_size or max(1, max_tokens // len(self.ids[order[start]]))
            if batch_size is None:
                left = len(order) - start
                size = -(-left // -(-left // size))  # Even batches, with no small last one.
            chosen = order[start : start + size]
            if one_length:
                chosen = [i for i in chosen if len(self.ids[i]) == len(self.ids[chosen[0]])]
            yield chosen
            start += len(chosen)
