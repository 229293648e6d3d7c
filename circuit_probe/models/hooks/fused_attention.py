"""Calling the fused attention kernel: for its logsumexp, and with gradients that stay right.

The kernel's own backward pass rebuilds the pattern as `exp(q·k − logsumexp)`. With Pythia's scores
of 1e5, float32 rounding leaves rows that do not sum to 1, and the error exceeds the gradient.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from circuit_probe.models.hooks.attention import FusedAttention, HeadVectors, per_query_head


def fused_attention(
    arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """`scaled_dot_product_attention`, and its logsumexp if torch's choice of kernel has one."""
    if not _takes_cpu_kernel(arguments, options):
        return F.scaled_dot_product_attention(*arguments, **options), None
    z, logsumexp = _cpu_kernel()(*arguments[:3], 0.0, True, scale=options.get("scale"))
    return z, logsumexp.detach()


def _takes_cpu_kernel(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    query, _, _, mask, dropout, causal = arguments
    plain = mask is None and causal and dropout == 0 and not torch.is_autocast_enabled("cpu")
    if not (plain and query.is_cpu and query.dtype == torch.float32 and _cpu_kernel()):
        return False
    return torch._fused_sdp_choice(*arguments, **options) == SDPBackend.FLASH_ATTENTION.value


@cache
def _cpu_kernel() -> Any:
    """Torch's private CPU attention kernel, if it exists and agrees with public operations."""
    x = torch.arange(24.0, device="cpu").float().view(1, 1, 3, 8).cos()
    scores = (x @ x.mT / 2).masked_fill(x.new_ones(3, 3).triu(1) > 0, -torch.inf)
    try:
        kernel = torch._scaled_dot_product_flash_attention_for_cpu
        torch._fused_sdp_choice(x, x, x, None, 0.0, True, scale=0.5, enable_gqa=False)
        z, logsumexp = kernel(x, x, x, 0.0, True, scale=0.5)
        agrees = z.allclose(scores.softmax(-1) @ x, atol=1e-5)
        return kernel if agrees and logsumexp.allclose(scores.logsumexp(-1), atol=1e-5) else None
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None


def with_exact_gradients(attention: FusedAttention, z: HeadVectors) -> HeadVectors:
    """The kernel's output `z`, with a backward pass that takes a real softmax."""
    tensors = (attention.q, attention.k, attention.v, attention.mask)
    return _BySoftmax.apply(attention.causal, attention.scale, z.detach(), *tensors)


class _BySoftmax(torch.autograd.Function):
    """Keeps no pattern, and takes a real softmax again for one block of queries at a time."""

    @staticmethod
    def forward(ctx: Any, causal: bool, scale: float, z: Tensor, *tensors: Tensor | None) -> Tensor:
        ctx.settings = causal, scale
        ctx.save_for_backward(*tensors)
        return z.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [
            x.detach().requires_grad_() if needed else x
            for x, needed in zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)
        ]
        attention = FusedAttention(*leaves, *ctx.settings)
        for start, stop in attention.blocks():
            with torch.enable_grad():
                k, v = (per_query_head(x, attention.shape[1]) for x in leaves[1:3])
                z = attention.softmax(attention.q[:, :, start:stop] @ k.mT, start) @ v
            z.backward(gradients[0][:, :, start:stop])
        return None, None, None, *(getattr(x, "grad", None) for x in leaves)
