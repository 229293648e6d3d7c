"""Faster ways to compute what the model would, which differ from its own only in rounding.

On a CPU there are three ways to a matrix product: torch's default; the same library, given the
weight in narrow panels; and oneDNN. Which is fastest depends on the processor, the threads and the
shape. So they race once for each kind of product, and the winner serves the whole process: a call
that is repeated there gives the same digits. Another process may choose otherwise.
`torch.backends.mkldnn.enabled = False` keeps to the default.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from timeit import timeit
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from circuit_probe.models.hooks.changes import Changes, Forward, Mode, unwatched

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Takes what `F.linear` does, and gives the same."""

_LARGE_WEIGHT = 2**18
"""With fewer entries than this, another kernel's set-up costs more than it saves."""
_RACED_ROWS = (4, 16, 64, 128, 256, 1024)
"""A product is judged by the first of these that is at least its number of rows, or by the last."""
_RACED_ENTRIES = 2**22
"""A larger weight, such as an unembedding, is judged by one that is cut to this size."""
_CLEAR_WIN = 1.1
"""A kernel must be this many times as fast as the default, so that noise seldom decides."""
_PANELS = 8
"""For each two threads."""
_winners: dict[tuple[int, ...], Kernel | None] = {}
"""By the kind of product, and the number of threads. `None` is the default."""


def product(left: Float[Tensor, "m k"], right: Float[Tensor, "k n"]) -> Float[Tensor, "m n"]:
    kernel = _kernel_for(left, right.T)
    return _Linear.apply(kernel, left, right.T, None) if kernel else left @ right


def use_faster_products(changes: Changes, embedding: Tensor) -> None:
    """Send linear layers to a faster kernel, if there ever is one at this model's width."""
    width = embedding.shape[1]
    may_gain = embedding.is_cpu and width**2 >= _LARGE_WEIGHT and torch.backends.mkldnn.enabled
    if may_gain and any(_winner(rows, width, 4 * width, False) for rows in (64, 256)):
        changes.enter(_Products())


class _Products(Mode):
    def handle(self, func: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        linear: Any = None
        if func is F.linear and not kwargs:
            linear = (*args, None)[:3]
        elif func is torch.addmm and not kwargs:
            linear = (args[1], args[2].T, args[0])
        kernel = linear and _kernel_for(*linear)
        return _Linear.apply(kernel, *linear) if kernel else func(*args, **kwargs)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return kernel(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None, None]:
        gradient, weight = gradients[0], ctx.saved_tensors[0].T
        return None, (_kernel_for(gradient, weight) or F.linear)(gradient, weight, None), None, None


def _kernel_for(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Kernel | None:
    fixed = [weight] if bias is None else [weight, bias]
    plain = all(
        type(each) in (Tensor, nn.Parameter) and each.dtype == torch.float32 and each.is_cpu
        for each in (x, *fixed)
    )
    if not plain or weight.ndim != 2 or weight.numel() < _LARGE_WEIGHT or not x.numel():
        return None
    if torch.is_grad_enabled() and any(each.requires_grad for each in fixed):
        return None
    dense = x.layout == weight.layout == torch.strided
    usual = dense and (bias is None or bias.shape == weight.shape[:1])
    if not (usual and torch.backends.mkldnn.enabled):
        return None
    d_out, d_in = weight.shape
    rows = next((n for n in _RACED_ROWS if n * d_in >= x.numel()), _RACED_ROWS[-1])
    return _winner(rows, d_in, d_out, weight.T.is_contiguous())


def _in_panels(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By default each thread reads all the weight, for some rows. Here it reads only its panels."""
    n_panels = min(len(weight), _PANELS * math.ceil(torch.get_num_threads() / 2))
    even = len(weight) - len(weight) % n_panels
    result = x.new_empty(*x.shape[:-1], len(weight))
    x, rows = x.reshape(-1, x.shape[-1]).contiguous(), result.view(-1, len(weight))
    panels = torch.bmm(x.expand(n_panels, -1, -1), weight[:even].unflatten(0, (n_panels, -1)).mT)
    rows[:, :even].unflatten(1, (n_panels, -1)).copy_(panels.transpose(0, 1))
    if even < len(weight):
        rows[:, even:] = x @ weight[even:].T
    return result if bias is None else result.add_(bias)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN needs the weight, or its transpose, to be contiguous.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _winner(rows: int, d_in: int, d_out: int, transposed: bool) -> Kernel | None:
    d_in = min(d_in, _RACED_ENTRIES // 512)
    kind = rows, d_in, min(d_out, _RACED_ENTRIES // d_in), transposed
    key = (*kind, torch.get_num_threads())
    if key not in _winners:  # If two threads race at once, the first result serves both.
        _winners.setdefault(key, _race(*kind))
    return _winners[key]


@unwatched()
def _race(rows: int, d_in: int, d_out: int, transposed: int) -> Kernel | None:
    ones = partial(torch.ones, dtype=torch.float32, device="cpu")
    operands = ones(rows, d_in), ones(d_in, d_out).T if transposed else ones(d_out, d_in), None
    kernels: list[Kernel] = [F.linear, _in_panels, *[_by_onednn] * _onednn_works()]
    # Each one's best of three, since oneDNN first compiles code for the shape.
    rounds = [[timeit(partial(each, *operands), number=1) for each in kernels] for _ in range(3)]
    default, *others = map(min, zip(*rounds, strict=True))
    return kernels[1 + others.index(min(others))] if default > _CLEAR_WIN * min(others) else None


@cache
def _onednn_works() -> bool:
    """Whether torch's private oneDNN function exists, and agrees with `F.linear`."""
    x = torch.arange(9, dtype=torch.float32, device="cpu").view(3, 3).cos()
    try:
        return all(
            _by_onednn(x, w, x[0]).allclose(F.linear(x, w, x[0]), atol=1e-5) for w in (x, x.T)
        )
    except (AttributeError, TypeError, RuntimeError):
        return False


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
