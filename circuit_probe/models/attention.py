"""One layer's attention in one forward pass, whichever way the model computed it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.data.targets import Pairs

Pattern = Float[Tensor, "batch head query key"]
HeadVectors = Float[Tensor, "batch head pos d_head"]

_BLOCK_ELEMENTS = 2**22
_GATHER_COST = 16
"""One gathered dot product costs about as much as this many inside a matrix product."""
_TAME_SCORE = 512
"""Past this size, float32 rounding in `q·k − logsumexp` would show in the result."""


class Attention(ABC):
    """Results are detached and float32."""

    v: HeadVectors
    """The values, in the type that the model computed in."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int, int]:
        """Batch, heads, queries, keys."""

    @abstractmethod
    def pattern(self) -> Pattern: ...

    @abstractmethod
    def on(self, pairs: Pairs) -> Float[Tensor, "pair head"]:
        """The attention from each pair's query to its key."""

    @abstractmethod
    def values(self) -> HeadVectors: ...

    @abstractmethod
    def finite(self) -> Bool[Tensor, "batch query"]: ...

    @abstractmethod
    def of_heads(self, heads: list[int]) -> Attention: ...

    @abstractmethod
    def with_keys_of(self, other: Attention, heads: list[int]) -> Attention:
        """What these heads would do with this run's queries and another run's keys."""


@dataclass
class FusedAttention(Attention):
    """The arguments of a `scaled_dot_product_attention` call. No pattern exists until asked for."""

    q: HeadVectors
    k: HeadVectors
    v: HeadVectors
    mask: Tensor | None
    causal: bool
    scale: float
    logsumexp: Float[Tensor, "batch head query"] | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.q.shape[0], self.q.shape[1], self.q.shape[2], self.k.shape[2]

    def pattern(self) -> Pattern:
        return self._softmax(self.q.float() @ self._per_head(self.k).mT, 0)

    def on(self, pairs: Pairs) -> Float[Tensor, "pair head"]:
        pairs = pairs.to(self.q.device)
        if self.logsumexp is None or self.logsumexp.abs().max() > _TAME_SCORE:
            return self._blockwise(pairs, self._softmax)
        batch, _, queries, keys = self.shape
        if len(pairs.row) * _GATHER_COST < batch * queries * keys:
            products = self._gathered(pairs)
        else:
            products = self._blockwise(pairs, lambda products, start: products)
        scores = products * self.scale - self.logsumexp[pairs.row, :, pairs.query]
        return scores.clamp_(max=0).exp_().masked_fill_((pairs.key > pairs.query)[:, None], 0)

    def values(self) -> HeadVectors:
        return self._per_head(self.v)

    def finite(self) -> Bool[Tensor, "batch query"]:
        if self.logsumexp is not None:
            return self.logsumexp.isfinite().all(1)
        return (self.q.float().sum((1, 3)) + self.k.float().sum((1, 3))).isfinite()

    def of_heads(self, heads: list[int]) -> FusedAttention:
        shared = [head // (self.q.shape[1] // self.k.shape[1]) for head in heads]
        mask = self.mask
        if mask is not None and mask.shape[1] > 1:
            mask = mask[:, heads]
        logsumexp = None if self.logsumexp is None else self.logsumexp[:, heads]
        q, k, v = self.q[:, heads], self.k[:, shared], self.v[:, shared]
        return FusedAttention(q, k, v, mask, self.causal, self.scale, logsumexp)

    def with_keys_of(self, other: Attention, heads: list[int]) -> Attention:
        assert isinstance(other, FusedAttention)
        return replace(self, k=other.k, logsumexp=None).of_heads(heads)

    def _per_head(self, shared: HeadVectors) -> HeadVectors:
        group = self.q.shape[1] // shared.shape[1]
        return shared.float() if group == 1 else shared.float().repeat_interleave(group, dim=1)

    def _softmax(self, products: Pattern, start: int) -> Pattern:
        """Finish the block of query-key products whose first query is `start`."""
        scores = products.mul_(self.scale)
        queries, keys = scores.shape[-2:]
        if self.causal:
            future = torch.ones(queries, keys, dtype=torch.bool, device=scores.device)
            scores.masked_fill_(future.triu_(start + 1), -torch.inf)
        if self.mask is None:
            return scores.softmax(-1)
        mask = self.mask.expand(-1, -1, *self.shape[2:])[:, :, start : start + queries]
        scores = (
            scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
        return scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True).isneginf(), 0)

    def _blockwise(
        self, pairs: Pairs, finish: Callable[[Pattern, int], Pattern]
    ) -> Float[Tensor, "pair head"]:
        batch, heads, queries, keys = self.shape
        size = max(1, _BLOCK_ELEMENTS // (batch * heads * keys))
        k = self._per_head(self.k).contiguous()
        result = k.new_zeros(len(pairs.row), heads)
        block_of, order = (pairs.query // size).sort()
        blocks, counts = block_of.unique_consecutive(return_counts=True)
        for block, chosen in zip(blocks.tolist(), order.split(counts.tolist()), strict=True):
            start, stop = block * size, min(queries, (block + 1) * size)
            seen = stop if self.causal else keys
            values = finish(self.q[:, :, start:stop].float() @ k[:, :, :seen].mT, start)
            chosen = chosen[pairs.key[chosen] < seen]
            row, query, key = pairs.where(chosen)
            result[chosen] = values[row, :, query - start, key]
        return result

    def _gathered(self, pairs: Pairs) -> Float[Tensor, "pair head"]:
        _, heads, queries, keys = self.shape
        q, k = (x.transpose(1, 2).flatten(0, 1) for x in (self.q, self.k))  # [token, head, d_head]
        q = q.unflatten(1, (k.shape[1], -1))  # The heads that share a key, side by side.
        result = q.new_empty(len(pairs.row), heads)
        size = max(1, 2**18 // q[0].numel())  # Stays in the processor's cache.
        for start in range(0, len(result), size):
            row, query, key = pairs.where(slice(start, start + size))
            products = q.index_select(0, row * queries + query)
            products *= k.index_select(0, row * keys + key)[:, :, None]
            result[start : start + size] = products.sum(-1).flatten(1)
        return result


@dataclass
class ExplicitAttention(Attention):
    """A pattern that the model itself computed, as it was when it met the values."""

    weights: Pattern
    v: HeadVectors
    finite_rows: Bool[Tensor, "batch query"]
    keys: Tensor | None
    """The second operand of the query-key product, in the model's own layout."""
    rerun: Callable[[Tensor], Attention]
    """Run the attention module again with another such operand."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, heads, queries, keys = self.weights.shape
        return batch, heads, queries, keys

    def pattern(self) -> Pattern:
        return self.weights.to(torch.float32, copy=True)

    def on(self, pairs: Pairs) -> Float[Tensor, "pair head"]:
        row, query, key = pairs.to(self.weights.device)
        return self.weights[row, :, query, key].float()

    def values(self) -> HeadVectors:
        return self.v.float().expand(-1, self.shape[1], -1, -1)

    def finite(self) -> Bool[Tensor, "batch query"]:
        return self.finite_rows

    def of_heads(self, heads: list[int]) -> Attention:
        return replace(self, weights=self.weights[:, heads], v=self.values()[:, heads])

    def with_keys_of(self, other: Attention, heads: list[int]) -> Attention:
        assert isinstance(other, ExplicitAttention) and other.keys is not None
        return self.rerun(other.keys).of_heads(heads)
