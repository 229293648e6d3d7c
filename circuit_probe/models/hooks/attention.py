"""One layer's attention in one forward pass, whichever way the model computed it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.inputs.prompts.score_targets import Pairs, Targets

Pattern = Float[Tensor, "batch head query key"]
HeadVectors = Float[Tensor, "batch head pos d_head"]
Totals = Float[Tensor, "targets batch query head"]

_BLOCK_ELEMENTS = 2**22
"""The most entries of a pattern that are built at once: 16 MB, however long the prompt is."""
_GATHER_COST = 16
"""One gathered dot product costs about as much as this many inside a matrix product."""
_LARGEST_SAFE_SCORE = 512
"""Past this size, float32 rounding in `q·k − logsumexp` would show in the result."""


@dataclass
class Attention(ABC):
    """The pattern's ingredients. Keys and values may have fewer heads than queries.

    What the methods return is detached, and in float32.
    """

    q: HeadVectors
    k: HeadVectors
    v: HeadVectors

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Batch, heads, queries, keys."""
        return self.q.shape[0], self.q.shape[1], self.q.shape[2], self.k.shape[2]

    def pattern(self) -> Pattern:
        return self._rows(0, self.shape[2], self.shape[3])

    def blocks(self) -> list[tuple[int, int]]:
        """The start and stop of each range of queries whose rows are built together."""
        batch, heads, queries, keys = self.shape
        size = max(1, _BLOCK_ELEMENTS // (batch * heads * keys))
        return [(start, min(queries, start + size)) for start in range(0, queries, size)]

    def values(self) -> HeadVectors:
        return per_query_head(self.v, self.shape[1]).float()

    def on(self, targets: Sequence[Targets]) -> Totals:
        """Each query's total attention on each set of targets."""
        batch, heads, queries, keys = self.shape
        totals = torch.zeros(len(targets), batch, queries, heads, device=self.q.device)
        few = sum(each.total for each in targets) * _GATHER_COST < batch * queries * keys
        if few and self._can_gather():
            for total, each in zip(totals, targets, strict=True):
                pairs = Pairs(*(part.to(total.device) for part in each.pairs))
                slots = pairs.row * queries + pairs.query
                total.view(-1, heads).index_add_(0, slots, self._gather(pairs))
            return totals
        for start, stop in self.blocks():
            marks = torch.stack([each.block(start, stop)[..., :stop] for each in targets])
            rows = self._rows(start, stop, stop)[..., :stop]
            totals[:, :, start:stop] = torch.einsum("bhqk,tbqk->tbqh", rows, marks.to(rows))
        return totals

    @abstractmethod
    def finite(self) -> Bool[Tensor, "batch query"]:
        """Whether each query's attention is free of NaN and infinity."""

    @abstractmethod
    def of_heads(self, heads: list[int]) -> Attention: ...

    @abstractmethod
    def with_keys_of(self, other: Attention, heads: list[int]) -> Attention:
        """What these heads would do with this run's queries and another run's keys."""

    @abstractmethod
    def _rows(self, start: int, stop: int, seen: int) -> Pattern:
        """The pattern of these queries, on at least the first `seen` keys."""

    def _can_gather(self) -> bool:
        return True

    @abstractmethod
    def _gather(self, pairs: Pairs) -> Float[Tensor, "pair head"]:
        """The attention on just these pairs of a query and a key, with no pattern built."""

    def _narrowed(self, heads: list[int]) -> tuple[HeadVectors, ...]:
        n = self.shape[1]
        return tuple(x[:, [h * x.shape[1] // n for h in heads]] for x in (self.q, self.k, self.v))


@dataclass
class FusedAttention(Attention):
    """The arguments of a `scaled_dot_product_attention` call. No pattern exists until asked for."""

    mask: Tensor | None
    causal: bool
    scale: float
    logsumexp: Float[Tensor, "batch head query"] | None = None

    def finite(self) -> Bool[Tensor, "batch query"]:
        if self.logsumexp is not None:
            return self.logsumexp.isfinite().all(1)
        return (self.q.float().sum((1, 3)) + self.k.float().sum((1, 3))).isfinite()

    def of_heads(self, heads: list[int]) -> FusedAttention:
        mask = self.mask
        if mask is not None and mask.shape[1] > 1:
            mask = mask[:, heads]
        logsumexp = None if self.logsumexp is None else self.logsumexp[:, heads]
        q, k, v = self._narrowed(heads)
        return FusedAttention(q, k, v, mask, self.causal, self.scale, logsumexp)

    def with_keys_of(self, other: Attention, heads: list[int]) -> Attention:
        return replace(self, k=other.k, logsumexp=None).of_heads(heads)

    def softmax(self, products: Pattern, start: int = 0) -> Pattern:
        """The pattern, from the query-key products of the queries from `start` on."""
        scores = products.mul_(self.scale)
        queries, keys = scores.shape[-2:]
        if self.causal:
            later = scores[..., start:]
            future = torch.ones(later.shape[-2:], dtype=torch.bool, device=scores.device)
            later.masked_fill_(future.triu_(1), -torch.inf)
        if self.mask is None:
            return scores.softmax(-1)
        mask = self.mask.expand(-1, -1, *self.shape[2:])[:, :, start : start + queries, :keys]
        scores = (
            scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
        return scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True).isneginf(), 0)

    def _rows(self, start: int, stop: int, seen: int) -> Pattern:
        k = per_query_head(self.k[:, :, :seen] if self.causal else self.k, self.shape[1])
        return self.softmax(self.q[:, :, start:stop].float() @ k.float().mT, start)

    def _can_gather(self) -> bool:
        sums = self.logsumexp
        return sums is not None and bool(sums.abs().max() <= _LARGEST_SAFE_SCORE)

    def _gather(self, pairs: Pairs) -> Float[Tensor, "pair head"]:
        assert self.logsumexp is not None
        _, heads, queries, keys = self.shape
        q, k = (x.transpose(1, 2).flatten(0, 1) for x in (self.q, self.k))  # [token, head, d_head]
        q = q.unflatten(1, (k.shape[1], -1))  # The heads that share a key, side by side.
        products = q.new_empty(len(pairs.row), heads)
        size = max(1, 2**18 // q[0].numel())  # Stays in the processor's cache.
        of_query, of_key = pairs.row * queries + pairs.query, pairs.row * keys + pairs.key
        for start in range(0, len(products), size):
            terms = q.index_select(0, of_query[start : start + size])
            terms *= k.index_select(0, of_key[start : start + size])[:, :, None]
            products[start : start + size] = terms.sum(-1).flatten(1)
        scores = products * self.scale - self.logsumexp[pairs.row, :, pairs.query]
        return scores.clamp_(max=0).exp_()


@dataclass
class ExplicitAttention(Attention):
    """A pattern that the model itself computed, as it was when it met the values."""

    weights: Pattern
    finite_rows: Bool[Tensor, "batch query"]
    rerun: Callable[[HeadVectors], Attention]
    """Run the attention module again with other keys."""

    def finite(self) -> Bool[Tensor, "batch query"]:
        return self.finite_rows

    def of_heads(self, heads: list[int]) -> Attention:
        q, k, v = self._narrowed(heads)
        return replace(self, q=q, k=k, v=v, weights=self.weights[:, heads])

    def with_keys_of(self, other: Attention, heads: list[int]) -> Attention:
        return self.rerun(per_query_head(other.k, self.shape[1])).of_heads(heads)

    def pattern(self) -> Pattern:
        return self.weights.to(torch.float32, copy=True)

    def _rows(self, start: int, stop: int, seen: int) -> Pattern:
        return self.weights[:, :, start:stop].float()

    def _gather(self, pairs: Pairs) -> Float[Tensor, "pair head"]:
        return self.weights[pairs.row, :, pairs.query, pairs.key].float()


def per_query_head(shared: HeadVectors, n_heads: int) -> HeadVectors:
    """Repeat grouped keys or values, so that each query head has its own copy."""
    group = n_heads // shared.shape[1]
    return shared if group == 1 else shared.repeat_interleave(group, dim=1)
