"""How much memory a device has free, and how each kind says that it has none."""

from __future__ import annotations

import re

import psutil
import torch

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|Invalid buffer size")
"""Apple's MPS, the CPU's allocator and cuBLAS raise a plain `RuntimeError`, in these words."""


def free_bytes(device: torch.device) -> int:
    """Including what torch has reserved and is not using. Other devices share the host's memory."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if device.type not in ("cuda", "xpu"):
        return psutil.virtual_memory().available
    backend = torch.get_device_module(device)
    unused = backend.memory_reserved(device) - backend.memory_allocated(device)
    return backend.mem_get_info(device)[0] + unused


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
