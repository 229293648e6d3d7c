"""A faster kernel for the same function, used in our own runs only."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from circuit_probe.models.changes import Changes, Forward


def use_faster_kernels(changes: Changes, network: nn.Module) -> None:
    for module in network.modules():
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
