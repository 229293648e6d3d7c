"""Which keys count for each score, as lists of (row, query, key) triples.

A list is as long as there are targets, where a mask would grow with the square of the length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.errors import InputError

Detector = Callable[[Int[Tensor, "pos"]], Any]
Tokens = Int[Tensor, "batch pos"]
Mask = Bool[Tensor, "batch pos"]


class Pairs(NamedTuple):
    row: Int[Tensor, "pair"]
    query: Int[Tensor, "pair"]
    key: Int[Tensor, "pair"]

    def where(self, chosen: Tensor | slice) -> Pairs:
        return Pairs(*(part[chosen] for part in self))

    def to(self, device: torch.device) -> Pairs:
        return Pairs(*(part.to(device) for part in self))

    @staticmethod
    def join(many: Sequence[Pairs]) -> Pairs:
        return Pairs(*(torch.cat(parts) for parts in zip(*many, strict=True)))


def previous_token_targets(tokens: Tokens, mask: Mask) -> Pairs:
    """The position before the query."""
    queries = torch.arange(int(mask.sum()), device=mask.device)[1:]
    return _placed(mask, queries, queries - 1)


def duplicate_token_targets(tokens: Tokens, mask: Mask) -> Pairs:
    """Each earlier copy of the query's token: [a] … [a]."""
    return _placed(mask, *_copies(tokens, mask))


def induction_targets(tokens: Tokens, mask: Mask) -> Pairs:
    """The position after each earlier copy of the query's token: [a][b] … [a] → [b]."""
    queries, copies = _copies(tokens, mask)
    return _placed(mask, queries, copies + 1)


SCORES: dict[str, Callable[[Tokens, Mask], Pairs]] = {
    "previous_token": previous_token_targets,
    "duplicate_token": duplicate_token_targets,
    "induction": induction_targets,
}


def detector_targets(name: str, detector: Detector, tokens: Tokens, mask: Mask) -> Pairs:
    """A user's detector sees one sequence's real tokens, and its mask is used as given."""
    found = []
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
        query, key = wanted.to(places.device).nonzero(as_tuple=True)
        found.append(Pairs(torch.full_like(query, row), places[query], places[key]))
    return Pairs.join(found)


def has_target(pairs: Pairs, mask: Mask) -> Mask:
    queries = torch.zeros_like(mask)
    queries[pairs.row, pairs.query] = True
    return queries


def real_positions(mask: Mask) -> Int[Tensor, "batch pos"]:
    """Each token's position when padding is not counted."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def _copies(tokens: Tokens, mask: Mask) -> tuple[Int[Tensor, "pair"], Int[Tensor, "pair"]]:
    """Each token with each earlier copy in its row, as indices among the batch's real tokens."""
    rows = mask.nonzero()[:, 0]
    names, order = (tokens[mask].long() * len(tokens) + rows).sort(stable=True)
    first_copy = torch.searchsorted(names, names)
    n_earlier = torch.arange(len(names), device=names.device) - first_copy
    later = torch.repeat_interleave(n_earlier)
    rank = torch.arange(len(later), device=names.device) - (n_earlier.cumsum(0) - n_earlier)[later]
    return order[later], order[first_copy[later] + rank]


def _placed(mask: Mask, queries: Int[Tensor, "pair"], keys: Int[Tensor, "pair"]) -> Pairs:
    """From indices among real tokens to positions. Idle heads rest on key 0, so it never counts."""
    row, column = mask.nonzero(as_tuple=True)
    counts = (row[queries] == row[keys]) & (real_positions(mask)[mask][keys] > 0)
    return Pairs(row[queries], column[queries], column[keys]).where(counts)
