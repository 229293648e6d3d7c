"""Prompts as token ids, and the padded batches that are cut from them."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.inputs.prompts.roles import Roles

Ids = Int[np.ndarray, "pos"]

_FEW = 10_000  # Up to this many prompts, an array each takes little room.


@dataclass
class Batch:
    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]  # False at padding.
    prompt_index: Int[Tensor, "batch"]  # Each row's number among all the prompts.
    roles: list[Roles] | None = None  # Each row's, where the prompts were chats.

    def rows(self) -> list[Ids]:
        """Each prompt's ids, without padding."""
        tokens, mask = self.tokens.cpu().numpy(), self.mask.cpu().numpy()
        return [row[real].astype(np.int32) for row, real in zip(tokens, mask, strict=True)]

    def counted(self) -> Bool[Tensor, "batch pos"]:
        """The tokens whose loss is averaged: in a chat with a reply the assistant's, else all."""
        if self.roles is None:
            return self.mask
        numbered = zip(self.prompt_index.tolist(), self.roles, strict=True)
        flat = np.concatenate([roles.counted(f"Prompt {number}") for number, roles in numbered])
        return self.mask.masked_scatter(self.mask, torch.from_numpy(flat).to(self.mask.device))


@dataclass
class Prompts:
    ids: list[Ids]
    texts: list[str] | None = None
    """What the user typed, where the prompts were text; for chats, what the template wrote."""
    random: bool = False  # Whether they are our own repeated random tokens.
    settings: dict[str, Any] = field(default_factory=dict)  # For a table's `attrs`.
    roles: list[Roles] | None = None  # Each prompt's, where they were chats.

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, indices: Sequence[int]) -> Prompts:
        """Some of the prompts, numbered afresh."""
        ids, texts, roles = (
            each and [each[i] for i in indices] for each in (self.ids, self.texts, self.roles)
        )
        return replace(self, ids=ids, texts=texts, roles=roles)  # type: ignore[arg-type]

    def batch(self, indices: Sequence[int], device: torch.device) -> Batch:
        """Padding goes on the right, where a causal model needs no mask to ignore it."""
        lengths = torch.tensor([len(self.ids[index]) for index in indices])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        tokens = torch.zeros(mask.shape, dtype=torch.long)
        tokens[mask] = torch.from_numpy(np.concatenate([self.ids[i] for i in indices])).long()
        numbers = torch.tensor(indices, device=device)
        roles = self.roles and [self.roles[index] for index in indices]
        return Batch(tokens.to(device), mask.to(device), numbers, roles)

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


class _Packed(Sequence[Ids]):
    """Many prompts' ids in one array. An array each would take more room than the ids do."""

    def __init__(self, rows: Iterable[Ids]) -> None:
        flat, self._bounds = array("i"), array("q", [0])
        for row in rows:
            flat.frombytes(row.astype(np.int32, copy=False).tobytes())
            self._bounds.append(len(flat))
        self._flat = np.frombuffer(flat, np.int32)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[one] for one in chosen]
        return self._flat[self._bounds[chosen] : self._bounds[chosen + 1]]


def pack(rows: Iterable[Ids]) -> Any:
    """A sequence of the rows: a plain list, which is quicker to index, if they are few."""
    packed = _Packed(rows)
    return list(packed) if len(packed) <= _FEW else packed
