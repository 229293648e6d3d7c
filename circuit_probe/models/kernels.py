"""Faster kernels for the same functions, used in our own runs only."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from circuit_probe.models.base import Adapter
from circuit_probe.models.wrapping import Forward, wrapped

_LARGE_WEIGHT = 2**18
_CLEAR_LEAD = 1.3
"""By less than this, noise could change the choice, and the last digits, from run to run."""


@contextmanager
def faster_kernels(adapter: Adapter) -> Iterator[None]:
    with ExitStack() as stack:
        for module in adapter.network.modules():
            if type(module).__name__ == "NewGELUActivation":
                stack.enter_context(wrapped(module, _fused_gelu))
        weights = (weight for block in adapter.blocks[:1] for weight in block.parameters())
        large = any(weight.numel() >= _LARGE_WEIGHT for weight in weights)
        usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        if large and usable and adapter.device.type == "cpu" and _onednn_is_faster():
            stack.enter_context(_OneDnnLinears())
        yield


def _fused_gelu(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """transformers spells GPT-2's activation out in eight passes over memory."""
    x = args[0]
    if not _plain(x):
        return F.gelu(x, approximate="tanh")
    # (1 + tanh u) / 2 = sigmoid 2u, and on a CPU torch's sigmoid is much faster than its tanh.
    slope = 2 * math.sqrt(2 / math.pi)
    cubic = torch.addcmul(x.new_tensor(slope), x, x, value=slope * 0.044715).mul_(x)
    return cubic.sigmoid_().mul_(x)


def _onednn_linear(
    x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_out d_in"], bias: Tensor | None = None
) -> Float[Tensor, "... d_out"]:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _onednn_is_faster() -> bool:
    """It is much faster than the default on some processors, and slower on others."""
    x, weight = torch.ones(512, 768), torch.ones(768, 768).T

    def seconds(kernel: Callable[..., Tensor]) -> float:
        start = time.perf_counter()
        kernel(x, weight)
        return time.perf_counter() - start

    try:
        rounds = [(seconds(F.linear), seconds(_onednn_linear)) for _ in range(6)]
    except (AttributeError, RuntimeError):  # It is a private operation, which may change.
        return False
    default, onednn = map(min, zip(*rounds, strict=True))
    return default > _CLEAR_LEAD * onednn


class _OneDnnLinears(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        linear = None
        if func is F.linear and not kwargs:
            linear = args
        elif func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
            linear = (args[1], args[2].T, args[0])
        if linear is None or linear[1].numel() < _LARGE_WEIGHT or not all(map(_plain, linear)):
            return func(*args, **(kwargs or {}))
        return _onednn_linear(*linear)


def _plain(x: Tensor | None) -> bool:
    kinds = (Tensor, torch.nn.Parameter)
    return x is None or (
        type(x) in kinds and x.dtype == torch.float32 and x.is_cpu and x.numel() > 0
    )
