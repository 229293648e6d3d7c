"""Computing in a chosen type and in eval mode, and leaving the model as it was."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from circuit_probe.errors import check_choice
from circuit_probe.models.base import Adapter
from circuit_probe.models.wrapping import Forward, wrapped

_DTYPES = ("float32", "float64", "float16", "bfloat16")


def parse_dtype(dtype: Any) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, _DTYPES)
    return getattr(torch, name)


@contextmanager
def evaluating(adapter: Adapter, dtype: torch.dtype) -> Iterator[None]:
    """No dropout, gradients or autocast. Weights are cast one block at a time, as it runs."""
    training = [m for m in {*adapter.model.modules(), *adapter.network.modules()} if m.training]
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(adapter.device.type, enabled=False))
        stack.enter_context(adapter.computing_in(dtype))
        for module in training:
            stack.callback(setattr, module, "training", True)
            module.training = False
        for unit in _units(adapter.network, set(adapter.blocks)):
            if _miscast(unit, dtype):

                def around(forward: Forward, args: Any, kwargs: Any, unit: nn.Module = unit) -> Any:
                    with cast(unit, dtype):
                        return forward(*args, **kwargs)

                stack.enter_context(wrapped(unit, around))
        yield


@contextmanager
def cast(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    originals = [(tensor, tensor.data) for tensor in _miscast(module, dtype)]
    try:
        for tensor, data in originals:
            tensor.data = data.to(dtype)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


def _miscast(module: nn.Module, dtype: torch.dtype) -> list[Tensor]:
    # Buffers such as rotary frequencies stay in full precision, as they do in transformers.
    buffers = module.buffers() if dtype.itemsize >= 4 else ()
    tensors: Iterable[Tensor] = (*module.parameters(), *buffers)
    return [t for t in tensors if t.is_floating_point() and t.dtype != dtype and t.itemsize > 1]


def _units(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """The blocks, and the largest modules beside them."""
    for child in module.children():
        if child in blocks or blocks.isdisjoint(child.modules()):
            yield child
        else:
            yield from _units(child, blocks)
