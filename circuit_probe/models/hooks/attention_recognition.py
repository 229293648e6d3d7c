"""Recognising attention among the torch calls that a module makes.

A module either calls `scaled_dot_product_attention`, or takes a query-key product, a softmax and
a product with the values. By then rotary positions, masks, soft caps and the user's own hooks have
all been applied, so nothing here depends on the model's family.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from circuit_probe.models.hooks.attention import (
    Attention,
    ExplicitAttention,
    FusedAttention,
    HeadVectors,
    per_query_head,
)
from circuit_probe.models.hooks.changes import Forward, Mode, this_thread
from circuit_probe.models.hooks.fused_attention import fused_attention, with_exact_gradients

_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax}
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm}
_ADDED_PRODUCTS = {torch.baddbmm, Tensor.baddbmm}
_Multiply = Callable[[Tensor, Tensor], Tensor]


class Recogniser(Mode):
    """Watches torch calls for attention. A subclass says what to do with it.

    `edit` is offered each `query`, `key`, `value` and `pattern` that `wants` asks for, as `[batch,
    head, pos, ·]` with one head for each query head. `found` gets the finished attention.
    """

    with_keys: Any = None
    """Runs the attention again with other keys, where that can be done."""

    def __init__(self) -> None:
        super().__init__()
        self.n_products = 0
        self._operands: tuple[Tensor, Tensor] | None = None  # Those of the latest product.
        self._softmax: tuple[Tensor, Tensor] | None = None  # Its input and output.
        self._dropout: tuple[Tensor, Tensor, int] | None = None  # Input, output and its version.

    def by_head(self, x: Tensor) -> HeadVectors:
        """Give a tensor a head axis, where the model has folded its heads into the batch."""
        raise NotImplementedError

    def found(self, attention: Attention, z: HeadVectors) -> HeadVectors:
        raise NotImplementedError

    def wants(self, kind: str) -> bool:
        return False

    def edit(self, kind: str, x: HeadVectors) -> HeadVectors:
        return x

    def is_query_key(self) -> bool:
        """Whether this product is of queries and keys. Only an earlier run can tell."""
        return False

    def is_folded(self, query: Tensor) -> bool:
        """Whether heads that share a key are laid out as positions, as in a cached step."""
        return False

    def handle(self, func: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._fused(*args, **kwargs)
        if func in _PRODUCTS and len(args) == 2 and min(args[0].ndim, args[1].ndim) >= 3:
            return self._product(func, *args)
        if func in _ADDED_PRODUCTS:
            options = dict(kwargs)
            a, b = (*args[1:], *(options.pop(k) for k in ("batch1", "batch2") if k in options))
            return self._product(lambda a, b: func(args[0], a, b, **options), a, b)
        if func is torch.einsum:
            product = _as_product(partial(self._product, torch.matmul), *args)
            if product is not None:
                return product
        if func is F.multi_head_attention_forward:
            with self:
                return _with_visible_body(func)(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in _SOFTMAXES and self._operands is not None:
            if result.ndim >= 3 and result.shape[-2] == self._operands[0].shape[-2]:
                self._softmax = (args[0] if args else kwargs["input"], result)
        elif func is F.dropout and args and result is not args[0] and not result.is_inference():
            self._dropout = (args[0], result, result._version)
        return result

    def _edited(self, kind: str, x: Tensor, n_heads: int) -> Tensor:
        if not self.wants(kind):
            return x
        new = self.edit(kind, per_query_head(self.by_head(x), n_heads))
        return new if x.ndim == 4 else new.flatten(0, 1)

    def _product(self, multiply: _Multiply, a: Tensor, b: Tensor) -> Tensor:
        if self._softmax is not None and self._operands is not None:
            q, k = self._operands
            if a.shape[-2:] == (q.shape[-2], k.shape[-2]) and max(a.ndim, q.ndim) <= 4:
                return self._explicit(multiply, a, b)
        self.n_products += 1
        if self.is_query_key():
            n_heads = self.by_head(a).shape[1]
            a, b = self._edited("query", a, n_heads), self._edited("key", b.mT, n_heads).mT
        self._operands, self._softmax = (a.detach(), b.detach().mT), None
        return multiply(a, b)

    def _explicit(self, multiply: _Multiply, pattern: Tensor, values: Tensor) -> Tensor:
        """Finish an attention that the model spells out, as its pattern meets the values."""
        assert self._softmax is not None and self._operands is not None
        (scores, softmax), (q, k) = self._softmax, self._operands
        self._softmax = self._operands = None
        n_heads = self.by_head(pattern).shape[1]
        values = self._edited("value", values, n_heads)
        pattern = self._edited("pattern", pattern, n_heads)
        z = multiply(pattern, values)
        if self._dropout is not None and self._dropout[1] is pattern:
            # Passes see the pattern before dropout, unless a hook has since edited it in place.
            pattern = self._dropout[0] if pattern._version == self._dropout[2] else pattern

        # TransformerLens replaces a row of NaN by zeros, which is right only if all its keys were
        # masked. A NaN that a hook writes later shows in the heads' outputs.
        finite = softmax.detach()[..., :1].isfinite()
        if not finite.is_cpu or not finite.all():  # Asking would make a GPU wait.
            finite |= scores.isneginf().all(-1, keepdim=True)
        finite = self.by_head(finite)[..., 0] & self.by_head(z.detach())[..., 0].isfinite()
        q, k, v, weights = (self.by_head(x.detach()) for x in (q, k, values, pattern))
        attention = ExplicitAttention(q, k, v, weights, finite.all(1), self.with_keys)
        return self.found(attention, self.by_head(z)).reshape(z.shape)

    def _fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if self.is_folded(query):
            if attn_mask is not None and attn_mask.shape[-3:-1].numel() > 1:
                attn_mask = _unfolded(attn_mask.expand(*query.shape[:3], -1))
            options["enable_gqa"] = True
            rest = (key, value, attn_mask, dropout_p, is_causal)
            return self._fused(_unfolded(query), *rest, **options).reshape(*query.shape[:3], -1)
        n_heads = self.by_head(query).shape[1]
        query = self._edited("query", query, n_heads)
        key, value = self._edited("key", key, n_heads), self._edited("value", value, n_heads)
        if key.shape[:-2] != value.shape[:-2]:
            key, value = per_query_head(key, n_heads), per_query_head(value, n_heads)
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
        z, logsumexp = fused_attention(arguments, options)
        mask = attn_mask
        if mask is not None:
            stacked = mask.ndim == query.ndim == 3 and len(mask) > 1
            mask = self.by_head(mask) if stacked else mask[(None,) * (4 - mask.ndim)]
        # Under autocast, the kernel rounds its inputs to the type of its result.
        q, k, v = (self.by_head(x).to(z.dtype) for x in (query, key, value))
        live = FusedAttention(q, k, v, mask, is_causal, scale, logsumexp)
        detached: Any = {n: x.detach() for n, x in vars(live).items() if isinstance(x, Tensor)}
        attention: Attention = replace(live, **detached)
        outputs = self.by_head(z)
        if self.wants("pattern"):
            pattern = self.edit("pattern", live.softmax(q @ per_query_head(k, n_heads).mT))
            outputs = pattern @ per_query_head(v, n_heads)
            parts = (attention.q, attention.k, attention.v, pattern.detach())
            attention = ExplicitAttention(*parts, attention.finite(), self.with_keys)
        elif z.requires_grad and this_thread.own_run and not dropout_p:
            outputs = with_exact_gradients(live, outputs)
        return self.found(attention, outputs).reshape(z.shape)


def _unfolded(x: Tensor) -> Tensor:
    """From `[batch, group, head in the group, ·]` to `[batch, head, 1, ·]`."""
    return x.flatten(1, 2)[:, :, None]


def _as_product(multiply: _Multiply, equation: Any, *operands: Any) -> Tensor | None:
    """Compute an einsum by `multiply` if it is one batched matrix product, or else give `None`."""
    operands = operands[0] if operands and not isinstance(operands[0], Tensor) else operands
    equation = str(equation).replace(" ", "")
    if "..." in equation and operands:  # No equation can have digits of its own.
        n_named = len(equation.split(",")[0].replace("...", ""))
        equation = equation.replace("...", "0123"[: max(0, operands[0].ndim - n_named)])
    letters = re.fullmatch(r"(\w+),(\w+)->(\w+)", equation)
    if letters is None or {len(set(part)) for part in letters.groups()} not in ({3}, {4}):
        return None
    (first, second, out), (a, b) = letters.groups(), operands
    if not a.ndim == b.ndim == len(first) == len(second) == len(out):
        return None
    rows, columns = [x for x in first if x not in second], [x for x in second if x not in first]
    if len(rows) != 1 or len(columns) != 1 or not {*rows, *columns} <= set(out):
        return None
    if out.index(rows[0]) > out.index(columns[0]):
        first, second, a, b, rows, columns = second, first, b, a, columns, rows
    shared = [x for x in first if x in second and x in out]
    summed = [x for x in first if x not in out]
    a = a.permute([first.index(x) for x in (*shared, *rows, *summed)])
    b = b.permute([second.index(x) for x in (*shared, *summed, *columns)])
    order = [*shared, *rows, *columns]
    return multiply(a, b).permute([order.index(x) for x in out])


@cache
def _with_visible_body(function: Any) -> Any:
    """Copy a torch function, so that a `TorchFunctionMode` sees the calls inside it."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)
