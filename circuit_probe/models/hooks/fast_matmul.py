"""Large float32 matrix products on a CPU, by the faster of torch's two libraries.

MKL, the default, does not use AVX-512 on AMD's processors, and oneDNN does. The choice rests on
the processor and not on a timing, so that one machine always gives the same digits.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from circuit_probe.models.hooks.changes import Changes, Forward, Mode

_LARGE_WEIGHT = 2**18
"""With fewer entries than this, oneDNN's set-up costs more than it saves."""


def product(left: Float[Tensor, "m k"], right: Float[Tensor, "k n"]) -> Float[Tensor, "m n"]:
    return _Linear.apply(left, right.T, None) if _suits(left, right.T) else left @ right


def use_faster_products(changes: Changes, embedding: Tensor) -> None:
    """Send linear layers to oneDNN, if the model is wide enough to gain by it."""
    if embedding.is_cpu and embedding.shape[1] ** 2 >= _LARGE_WEIGHT and _onednn():
        changes.enter(_Products())


class _Products(Mode):
    def handle(self, func: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        linear: Any = None
        if func is F.linear and not kwargs:
            linear = (*args, None)[:3]
        elif func is torch.addmm and not kwargs:
            linear = (args[1], args[2].T, args[0])
        return _Linear.apply(*linear) if linear and _suits(*linear) else func(*args, **kwargs)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _kernel(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _kernel(gradients[0], ctx.saved_tensors[0].T, None), None, None


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    fixed = [weight] if bias is None else [weight, bias]
    plain = all(
        type(each) in (Tensor, nn.Parameter) and each.dtype == torch.float32 and each.is_cpu
        for each in (x, *fixed)
    )
    if not plain or weight.ndim != 2 or weight.numel() < _LARGE_WEIGHT or not x.numel():
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in fixed):
        return False
    dense = x.layout == weight.layout == torch.strided
    return dense and (bias is None or bias.shape == weight.shape[:1]) and _onednn()


def _kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN needs the weight, or its transpose, to be contiguous.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _onednn() -> bool:
    return bool(torch.backends.mkldnn.enabled) and _is_faster() and _works()


@cache
def _is_faster() -> bool:
    processor: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in processor.get("cpu_name", "") and bool(processor.get("avx512_f"))


@cache
def _works() -> bool:
    """Whether torch's private oneDNN function exists, and agrees with `F.linear`."""
    x = torch.arange(9, dtype=torch.float32, device="cpu").view(3, 3).cos()
    try:
        return all(_kernel(x, w, x[0]).allclose(F.linear(x, w, x[0]), atol=1e-5) for w in (x, x.T))
    except (AttributeError, TypeError, RuntimeError):
        return False
