"""Where a head must look to earn each score.

A score is the share of a head's attention that falls on its *targets*: for each query position,
some key positions, such as the previous token. To add a score, write a function from tokens to
`Targets`, and list it in `SCORES`.

A mask of targets would grow with the square of the length. So they are given as a list where they
are few, and otherwise as a mask for one block of queries at a time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.errors import InputError

Detector = Callable[[Int[Tensor, "pos"]], Any]
"""A user's own score: from one prompt's ids to a boolean mask `[query, key]` of its targets."""
Tokens = Int[Tensor, "batch pos"]
Mask = Bool[Tensor, "batch pos"]


class Pairs(NamedTuple):
    """Targets as a list: each is a row of the batch, a query position and a key position."""

    row: Int[Tensor, "pair"]
    query: Int[Tensor, "pair"]
    key: Int[Tensor, "pair"]


class Targets(ABC):
    count: Int[Tensor, "batch query"]
    """How many targets each query has."""
    visible: Int[Tensor, "batch query"]
    """How many of a query's targets do not come after it."""

    @cached_property
    def total(self) -> int:
        return int(self.count.sum())

    @cached_property
    def pairs(self) -> Pairs:
        """The targets that do not come after their query."""
        return Pairs(*self.block(0, self.count.shape[1]).tril().nonzero(as_tuple=True))

    @abstractmethod
    def block(self, start: int, stop: int) -> Bool[Tensor, "batch block key"]:
        """The mask of targets, for the queries from `start` to `stop`."""


class Marked(Targets):
    """The targets that a user's mask marks."""

    def __init__(self, marks: Bool[Tensor, "batch query key"]) -> None:
        self._marks, self.count, self.visible = marks, marks.sum(2), marks.tril().sum(2)

    def block(self, start: int, stop: int) -> Bool[Tensor, "batch block key"]:
        return self._marks[:, start:stop]


class Matches(Targets):
    """The keys that have the query's label, `gap` or more positions back.

    A label is any integer given to each position, such as its token's id; −1 matches nothing.
    Idle heads rest on the first real key, so it never counts.
    """

    def __init__(self, queries: Tokens, keys: Tokens, mask: Mask, gap: int = 0) -> None:
        self._queries = queries.long().masked_fill(~mask, -1)
        self._keys = keys.long().masked_fill(~mask | (real_positions(mask) == 0), -1)
        self._gap, (rows, n) = gap, mask.shape
        self._at = torch.arange(n, device=mask.device)
        row = torch.arange(rows, device=mask.device)[:, None]
        # Sorted by label, row and position, a query's targets lie side by side.
        self._sorted = ((self._keys * rows + row) * n + self._at).flatten().sort().values
        lowest = (self._queries * rows + row) * n
        self._first = torch.searchsorted(self._sorted, lowest)
        last = torch.searchsorted(self._sorted, lowest + (self._at + 1 - gap).clamp(min=0))
        self.count = self.visible = (last - self._first) * (self._queries >= 0)

    @cached_property
    def pairs(self) -> Pairs:
        counts, n = self.count.flatten(), len(self._at)
        owner = torch.repeat_interleave(counts)
        rank = torch.arange(len(owner), device=owner.device) - (counts.cumsum(0) - counts)[owner]
        return Pairs(owner // n, owner % n, self._sorted[self._first.flatten()[owner] + rank] % n)

    def block(self, start: int, stop: int) -> Bool[Tensor, "batch block key"]:
        queries = self._queries[:, start:stop, None]
        alike = queries.masked_fill(queries < 0, -2) == self._keys[:, None]
        return alike.tril_(start - self._gap)


def previous_token_targets(tokens: Tokens, mask: Mask) -> Targets:
    """The position before the query."""
    return Matches(real_positions(mask) - 1, real_positions(mask), mask)


def duplicate_token_targets(tokens: Tokens, mask: Mask) -> Targets:
    """Each earlier copy of the query's token: [a] … [a]."""
    return Matches(tokens, tokens, mask, gap=1)


def induction_targets(tokens: Tokens, mask: Mask) -> Targets:
    """The position after each earlier copy of the query's token: [a][b] … [a] → [b]."""
    return Matches(tokens, preceding(tokens, mask), mask)


SCORES: dict[str, Callable[[Tokens, Mask], Targets]] = {
    "previous_token": previous_token_targets,
    "duplicate_token": duplicate_token_targets,
    "induction": induction_targets,
}


def detected(
    name: str, detector: Detector, tokens: Tokens, mask: Mask
) -> Bool[Tensor, "batch query key"]:
    """The targets that a user's detector marks. It sees one prompt at a time, without padding."""
    marks = mask.new_zeros(*mask.shape, mask.shape[1])
    for row in range(len(tokens)):
        places = mask[row].nonzero()[:, 0]
        returned = detector(tokens[row, places].cpu())
        shape = (len(places), len(places))
        wanted = torch.as_tensor(returned) if hasattr(returned, "shape") else None
        if wanted is None or wanted.dtype != torch.bool or wanted.shape != shape:
            got = repr(returned) if wanted is None else f"{wanted.dtype} {tuple(wanted.shape)}"
            raise InputError(
                f"The detector {name!r} returned {got[:80]}, but must return a boolean mask "
                f"[query, key] of shape {shape}."
            )
        marks[row, places[:, None], places] = wanted.to(marks.device)
    return marks


def real_positions(mask: Mask) -> Int[Tensor, "batch pos"]:
    """Each token's position when padding is not counted."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def preceding(labels: Tokens, mask: Mask) -> Tokens:
    """The label of the real token before each; −1 for the first."""
    shifted = torch.full_like(labels, -1, dtype=torch.long)
    shifted[mask] = labels[mask].long().roll(1)
    return shifted.masked_fill(real_positions(mask) == 0, -1)
