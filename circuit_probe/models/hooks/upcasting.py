"""Using a weight in another type than it is stored in, without holding on to the copy.

Autograd keeps each matrix that a backward pass will need. For a half-precision model run in
float32, that would be twice the model's size again. So each copy carries a note of how it was made,
and autograd keeps the note instead.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuit_probe.models.hooks.changes import unwatched

_CPU_BLOCK = 2**21
"""Entries of a weight that are cast at once on a CPU: 8 MB, which stays in its cache."""
_ACCELERATOR_BLOCK = 2**24
"""The same on an accelerator, where each block costs a launch: 64 MB."""
_REUSED_BYTES = range(2**20, 2**25 + 1)
"""The C allocator keeps freed memory of these sizes, and seldom finds a use for it."""
_spare: deque[Tensor] = deque(maxlen=2)
"""Blocks of the largest such size that no copy is using."""


def disposable(make: Callable[[], Tensor], made: Tensor | None = None) -> Tensor:
    """The result of `make`, which autograd will make again instead of keeping.

    This takes effect inside `session.run(gradients=True)`, or under `remaking_copies`.
    """
    made = make() if made is None else made
    vars(made)["remake"] = make
    return made


def upcast(weight: Tensor, like: Tensor) -> Tensor:
    """`weight.to(like)`, as a disposable copy."""
    return converted(weight, like.device, like.dtype)


def converted(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    copy = _convert(weight, device, dtype)
    if copy is weight or weight.requires_grad:
        return copy
    source = _recipe(weight)
    return disposable(lambda: _convert(source(), device, dtype), copy)


def linear(
    x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_out d_in"], bias: Tensor | None = None
) -> Float[Tensor, "... d_out"]:
    """`F.linear` in the type of `x`, and on its device. The weight is cast some rows at a time."""
    bias = None if bias is None else bias.to(x)
    if weight.dtype == x.dtype and weight.device == x.device and "remake" not in vars(weight):
        return F.linear(x, weight, bias)
    return _InBlocks.apply(x, weight, bias)


class _InBlocks(torch.autograd.Function):
    """`F.linear`. Only `x` gets a gradient, and no cast of the weight is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.get_weight = _recipe(weight)
        rows = max(1, (_CPU_BLOCK if x.is_cpu else _ACCELERATOR_BLOCK) // weight.shape[1])
        result = x.new_empty(*x.shape[:-1], len(weight))
        for start in range(0, len(weight), rows):
            some = slice(start, start + rows)
            own_bias = None if bias is None else bias[some]
            result[..., some] = F.linear(x, _convert(weight[some], x.device, x.dtype), own_bias)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _InBlocks.apply(gradients[0], ctx.get_weight().T, None), None, None


def remaking_copies() -> torch.autograd.graph.saved_tensors_hooks:
    """A context in which autograd keeps no disposable copy."""
    return torch.autograd.graph.saved_tensors_hooks(_recipe, lambda make: make())


def _convert(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    weight = weight.to(device)  # In this order, the smaller type is the one that travels.
    plain = weight.is_cpu and weight.dtype != dtype and not weight.requires_grad
    if not (plain and weight.numel() * dtype.itemsize in _REUSED_BYTES):
        return weight.to(dtype)
    return _in_spare_block(weight, dtype)


@unwatched()
def _in_spare_block(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`, in a block that is spare again once the copy and its views are gone."""
    try:
        block = _spare.pop()
    except IndexError:
        block = torch.empty(_REUSED_BYTES[-1], dtype=torch.uint8, device="cpu")
    loan = block.numpy()
    weakref.finalize(loan, _spare.append, block)
    layout = weight.shape, torch.empty_like(weight, device="meta").stride()
    # Written through one tensor and given as another, so that autograd sees it as unchanged.
    written, copy = (torch.frombuffer(loan, dtype=dtype).as_strided(*layout) for _ in range(2))
    written.copy_(weight)
    return copy.detach()


def _recipe(x: Tensor) -> Callable[[], Tensor]:
    """A function that gives `x`. If `x` is a disposable copy or a view of one, it holds neither."""
    with unwatched():
        whole = x if x._base is None else x._base
        version = 0 if x.is_inference() else x._version
        if "remake" not in vars(whole) or version:
            return partial(_unchanged, x.detach(), version)
        make, offset = vars(whole)["remake"], x.storage_offset() - whole.storage_offset()
        return partial(_view, make, x.shape, x.stride(), int(offset))


def _view(make: Callable[[], Tensor], size: torch.Size, stride: tuple[int, ...], at: int) -> Tensor:
    whole = make()
    return whole.as_strided(size, stride, whole.storage_offset() + at)


def _unchanged(x: Tensor, version: int) -> Tensor:
    """Autograd leaves this check to whoever saves a tensor for it."""
    if not x.is_inference() and x._version != version:
        raise RuntimeError(
            "A tensor that the gradient needs has been modified by an inplace operation. Does a "
            "hook write into an activation? Have it return a new tensor instead."
        )
    return x
