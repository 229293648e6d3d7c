"""Weights that are not simply in their module: offloaded by accelerate, or quantised."""

from __future__ import annotations

import copy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn


def placement_hooks(module: nn.Module) -> list[Any]:
    """The hooks with which accelerate moves this module's inputs and weights to their device."""
    if (hook := vars(module).get("_hf_hook")) is None:
        return []
    return [each for each in getattr(hook, "hooks", [hook]) if hasattr(each, "execution_device")]


def offloaded_weights(module: nn.Module) -> Any:
    """The map from this module's parameter names to their values, or `None` if it has them."""
    return next((hook.weights_map for hook in placement_hooks(module) if hook.offload), None)


def stored_weight(module: nn.Module, name: str) -> Tensor:
    """One of a module's own parameters. An offloaded one comes from the CPU or the disk."""
    stored = offloaded_weights(module)
    return getattr(module, name) if stored is None else stored[name]


def stored_parameters(module: nn.Module) -> list[Tensor]:
    """The same for all of its parameters, detached."""
    found = {}
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            found[id(weight)] = stored_weight(part, name).detach()
    return list(found.values())


def devices_of(modules: list[nn.Module]) -> list[torch.device]:
    """Where these modules compute, in order. An offloaded one does so where it is fetched to."""
    found: dict[torch.device, None] = {}
    for module in modules:
        for weight in module._parameters.values():
            if weight is not None and weight.is_meta:
                places = (hook.execution_device for hook in placement_hooks(module))
                found |= {torch.empty(0, device=each).device: None for each in places}
            elif weight is not None:
                found[weight.device] = None
    return [device for device in found if device.type != "meta"]


def is_quantised(module: nn.Module) -> bool:
    """Whether it is one of bitsandbytes' 4-bit or 8-bit linear layers, with packed weights."""
    weight = module._parameters.get("weight")
    if type(weight) is nn.Parameter or weight is None or not isinstance(module, nn.Linear):
        return False
    is_int8 = type(weight).__name__ == "Int8Params" and weight.dtype == torch.int8
    return is_int8 or getattr(weight, "quant_state", None) is not None


def is_matrix(weight: Tensor) -> bool:
    """A 4-bit matrix is packed into one column, and remembers its real shape."""
    shape = getattr(getattr(weight, "quant_state", None), "shape", weight.shape)
    return sum(size > 1 for size in shape) > 1


def dequantised(module: Any) -> Float[Tensor, "d_out d_in"]:
    """The matrix that a quantised layer's weight stands for."""
    from bitsandbytes import functional

    weight = module.weight
    if not hasattr(weight, "quant_state"):
        # The layer's first forward pass moves the scales from its weight to its state.
        scales = module.state.SCB if weight.SCB is None else weight.SCB
        return functional.int8_vectorwise_dequant(weight.data, scales)
    packed, state = weight.data, weight.quant_state
    if getattr(state, "packing_format_for_cpu", False):
        # On a CPU with bfloat16 instructions, a forward pass lays the weight out anew.
        state = copy.copy(state)
        state.absmax, state.original_nested = state.absmax.T.flatten().float(), False
        packed, state = functional._convert_weight_packed_for_cpu_inverse(packed, state)
    return functional.dequantize_4bit(packed, state)
