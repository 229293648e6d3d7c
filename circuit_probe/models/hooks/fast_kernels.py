"""Kernels that compute what the model would, and are faster or tell us more."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from circuit_probe.models.hooks.changes import Changes, Forward


def use_faster_kernels(changes: Changes, modules: list[nn.Module]) -> None:
    """Swap in a faster GELU. It rounds differently, so this is for our own runs only."""
    for module in modules:
        kind = type(module)
        if (kind.__module__, kind.__name__) == ("transformers.activations", "NewGELUActivation"):
            changes.wrap(module, _fused_gelu)


def _fused_gelu(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """transformers spells GPT-2's activation out in eight passes over memory."""
    x = args[0]
    if x.requires_grad or x.dtype != torch.float32 or not x.is_cpu:
        return F.gelu(x, approximate="tanh")
    # (1 + tanh u) / 2 = sigmoid 2u, and on a CPU torch's sigmoid is much faster than its tanh.
    slope = 2 * math.sqrt(2 / math.pi)
    cubic = torch.addcmul(x.new_tensor(slope), x, x, value=slope * 0.044715).mul_(x)
    return cubic.sigmoid_().mul_(x)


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
