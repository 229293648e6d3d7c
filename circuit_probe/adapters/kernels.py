"""Faster kernels for the same functions, used in our own runs only."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from circuit_probe.adapters.base import Adapter
from circuit_probe.adapters.wrapping import Forward, wrapped


@contextmanager
def faster_kernels(adapter: Adapter) -> Iterator[None]:
    with ExitStack() as stack:
        for module in adapter.network.modules():
            if type(module).__name__ == "NewGELUActivation":
                stack.enter_context(wrapped(module, _fused_gelu))
        yield


def _fused_gelu(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """transformers spells GPT-2's activation out in eight passes over memory."""
    return F.gelu(args[0], approximate="tanh")
