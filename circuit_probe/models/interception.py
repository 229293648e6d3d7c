"""Catching attention inside any attention module, by watching the torch calls that it makes.

A module either calls `scaled_dot_product_attention`, or takes a query-key product, a softmax and
a product with the values. By then rotary positions, masks, soft caps and the user's own hooks have
all been applied, so nothing here depends on the model's family.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.attention import (
    Attention,
    ExplicitAttention,
    FusedAttention,
    HeadVectors,
)

Deliver = Callable[[Attention, HeadVectors], HeadVectors]
"""Takes the attention and the heads' outputs, and returns the outputs to go on with."""

_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax}
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm}
_ADDED_PRODUCTS = {torch.baddbmm, Tensor.baddbmm}
_CPU_KERNEL = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


class Stop(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


@dataclass
class AttentionCall:
    module: nn.Module
    forward: Callable[[], Any]
    layer: int
    n_heads: int

    def run(self, deliver: Deliver, swap: tuple[int, Tensor] | None = None) -> Any:
        watcher = _Watcher(self, deliver, swap)
        with _blind_to_hooks(self.module, watcher), watcher:
            result = self.forward()
        if not watcher.delivered:
            raise self.unreadable("makes neither a fused attention call nor a plain softmax")
        return result

    def rerun(self, product: int, keys: Tensor) -> Attention:
        caught = []

        def catch(attention: Attention, z: HeadVectors) -> HeadVectors:
            caught.append(attention)
            raise Stop

        with suppress(Stop):
            self.run(catch, (product, keys))
        return caught[0]

    def unreadable(self, cause: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"The attention of layer {self.layer} ({type(self.module).__name__}) {cause}, so it "
            'cannot be read. Load the model with attn_implementation="sdpa" or "eager".'
        )


class _Watcher(TorchFunctionMode):
    def __init__(
        self, call: AttentionCall, deliver: Deliver, swap: tuple[int, Tensor] | None
    ) -> None:
        super().__init__()
        self.call, self.deliver, self.swap = call, deliver, swap
        self.paused, self.delivered = 0, False
        self.keys: list[Tensor] = []
        self.softmax: tuple[Tensor, Tensor] | None = None
        self.dropout: tuple[Tensor, Tensor, int] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return self._fused(*args, **kwargs)
        if func in _PRODUCTS and len(args) == 2 and min(args[0].ndim, args[1].ndim) >= 3:
            if self.softmax is not None:
                return self._explicit(args[0], args[1], func(*args, **kwargs))
            args = (args[0], self._keys(args[1]))
        elif func in _ADDED_PRODUCTS and "batch2" in kwargs:
            kwargs = {**kwargs, "batch2": self._keys(kwargs["batch2"])}
        elif func in _ADDED_PRODUCTS:
            args = (*args[:2], self._keys(args[2]), *args[3:])
        result = func(*args, **kwargs)
        if func in _SOFTMAXES and result.ndim >= 3:
            self.softmax = (args[0] if args else kwargs["input"], result)
        elif func is F.dropout and args and result is not args[0] and not result.is_inference():
            self.dropout = (args[0], result, result._version)
        return result

    def _keys(self, operand: Tensor) -> Tensor:
        """Note a product's second operand. The last one before the softmax is the keys."""
        if self.swap is not None and self.swap[0] == len(self.keys):
            operand = self.swap[1]
        self.keys.append(operand.detach())
        return operand

    def _fused(
        self,
        query: HeadVectors,
        key: HeadVectors,
        value: HeadVectors,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> HeadVectors:
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        scale = options.get("scale")
        logsumexp = None
        if _CPU_KERNEL is not None and _takes_cpu_kernel(arguments, options):
            # The kernel that torch would choose anyway, asked for its logsumexp too.
            z, logsumexp = _CPU_KERNEL(query, key, value, 0.0, True, scale=scale)
            logsumexp = logsumexp.detach()
        else:
            z = F.scaled_dot_product_attention(*arguments, **options)
        if query.ndim != 4:
            raise self.call.unreadable(f"has queries of shape {tuple(query.shape)}")
        mask = None if attn_mask is None else attn_mask.detach()[(None,) * (4 - attn_mask.ndim)]
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        # Under autocast, the kernel rounds its inputs to the type of its result.
        q, k, v = (x.detach().to(z.dtype) for x in (query, key, value))
        if q.shape[1] != self.call.n_heads == q.shape[1] * q.shape[2]:
            # For one cached step, transformers may lay grouped queries along the position axis.
            shape = (len(q), self.call.n_heads, 1, -1)
            attention = FusedAttention(q.reshape(shape), k, v, mask, is_causal, scale)
            return self._deliver(attention, z.reshape(shape)).reshape(z.shape)
        return self._deliver(FusedAttention(q, k, v, mask, is_causal, scale, logsumexp), z)

    def _explicit(self, pattern: Tensor, values: Tensor, z: Tensor) -> Tensor:
        assert self.softmax is not None
        (scores, softmax), self.softmax = self.softmax, None
        if self.dropout is not None and self.dropout[1] is pattern:
            # Passes see the pattern before dropout, unless a hook has since edited it in place.
            pattern = self.dropout[0] if pattern._version == self.dropout[2] else pattern
        if not self.keys or pattern.ndim > 4 or pattern.shape[-2] != softmax.shape[-2]:
            raise self.call.unreadable("has a layout of its own")

        def by_head(x: Tensor) -> Tensor:
            return x if x.ndim == 4 else x.unflatten(0, (-1, self.call.n_heads))

        # TransformerLens replaces a row of NaN by zeros, which is right only if all its keys were
        # masked. A NaN that a hook writes later shows in the heads' outputs.
        finite = softmax.detach()[..., 0].isfinite()
        if not finite.all():
            finite |= scores.isneginf().all(-1)
        finite_outputs = by_head(z.detach())[..., 0].isfinite()  # [batch, head, query]
        finite = (by_head(finite[..., None])[..., 0] & finite_outputs).all(1)
        call, product = self.call, len(self.keys) - 1
        attention = ExplicitAttention(
            by_head(pattern.detach()),
            by_head(values.detach()),
            finite,
            self.keys[product],
            lambda keys: call.rerun(product, keys),
        )
        return self._deliver(attention, by_head(z)).reshape(z.shape)

    def _deliver(self, attention: Attention, z: HeadVectors) -> HeadVectors:
        if self.delivered:
            raise self.call.unreadable("computes more than one pattern for each head")
        if attention.shape[1] != self.call.n_heads:
            raise self.call.unreadable(f"has {attention.shape[1]} heads, not {self.call.n_heads}")
        self.delivered = True
        return self.deliver(attention, z)


def _takes_cpu_kernel(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    query, _, _, mask, dropout, causal = arguments
    plain = mask is None and causal and dropout == 0 and not torch.is_autocast_enabled("cpu")
    if not plain or query.device.type != "cpu" or query.dtype != torch.float32:
        return False
    return torch._fused_sdp_choice(*arguments, **options) == SDPBackend.FLASH_ATTENTION.value


@contextmanager
def _blind_to_hooks(module: nn.Module, watcher: _Watcher) -> Iterator[None]:
    """A user's hook may take products and softmaxes of its own, which are not the model's."""

    def pause(*_: Any) -> None:
        watcher.paused += 1

    def resume(*_: Any) -> None:
        watcher.paused -= 1

    with ExitStack() as handles:
        for part in module.modules():
            if part is not module and part._forward_hooks:
                handles.enter_context(part.register_forward_hook(pause, prepend=True))
                handles.enter_context(part.register_forward_hook(resume))
        yield
