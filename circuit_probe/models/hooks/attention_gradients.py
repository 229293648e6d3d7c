"""Gradients through fused attention that stay right where its scores are huge.

A fused kernel's backward pass rebuilds the pattern as `exp(q·k − logsumexp)`. With Pythia's scores
of 1e5, float32 rounding leaves rows that do not sum to 1, and the error exceeds the gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from circuit_probe.models.hooks.attention import FusedAttention, HeadVectors, per_query_head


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
