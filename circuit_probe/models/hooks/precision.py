"""Computing in a chosen type, with the model's own tensors left as they are.

Each weight is cast as an operation meets it, and the copy is dropped once it has been used. A
quantised weight is unpacked in the same way.
"""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from circuit_probe.argument_types import DtypeLike
from circuit_probe.errors import check_choice
from circuit_probe.models.hooks.changes import Changes, Forward, Mode, unwatched
from circuit_probe.models.hooks.module_io import input_of
from circuit_probe.models.hooks.stored_weights import dequantised, is_quantised, offloaded_weights
from circuit_probe.models.hooks.upcasting import (
    converted,
    disposable,
    linear,
    remaking_copies,
    upcast,
)

_DTYPES = ("float32", "float64", "float16", "bfloat16")
_CONVERSIONS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
_LOOKUPS = {"embedding", "__getitem__", "index_select"}
"""These take a few rows of a weight, so the rows are cast and the weight is not."""
_QUESTIONS = {
    *("size", "dim", "numel", "stride", "data_ptr", "element_size", "__len__", "__hash__"),
    *("is_floating_point", "is_contiguous", "is_inference", "untyped_storage", "__set__"),
}
"""These ask about a tensor and compute nothing, so they need no cast."""


def parse_dtype(dtype: DtypeLike) -> torch.dtype:
    """The type to compute in. `"auto"` leaves the weights as stored, and computes in float32."""
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, (*_DTYPES, "auto"))
    return getattr(torch, "float32" if name == "auto" else name)


class Precision:
    """Makes a model compute in `dtype`, whatever types its weights are stored in."""

    def __init__(self, network: nn.Module | list[nn.Module], dtype: torch.dtype) -> None:
        self.dtype = dtype
        modules = network if isinstance(network, list) else list(network.modules())
        weights = (w for module in modules for w in module._parameters.values() if w is not None)
        stored = {each for each in {w.dtype for w in weights} if each.is_floating_point}
        self._other_dtypes = {each for each in stored if each != dtype and each.itemsize > 1}
        self._placed = [module for module in modules if "_hf_hook" in vars(module)]
        self.quantised = [module for module in modules if is_quantised(module)]

    def apply(self, changes: Changes, *, gradients: bool = False) -> None:
        for module in self.quantised:
            changes.wrap_innermost(module, partial(_dequantised_linear, module))
        if not (self._other_dtypes or gradients):
            return
        if gradients and (self._other_dtypes or self._placed or self.quantised):
            remaking = ExitStack()
            changes.later(remaking.close)
            remaking.enter_context(remaking_copies())
        changes.enter(_Casting(self.dtype, self._other_dtypes, gradients))
        # accelerate moves weights in and out as the model runs, and must see their real type.
        for module in self._placed:
            changes.wrap(module._hf_hook, partial(_fetch, module), "pre_forward")
            changes.wrap(module._hf_hook, _as_stored, "post_forward")


def full_float32(changes: Changes) -> None:
    """Turn off TF32 and its like, under which "float32" products keep only ten bits."""
    backends: Any = torch.backends
    switches = []
    if hasattr(backends, "fp32_precision"):  # From torch 2.9 on.
        # A switch shows its parent's value unless it has its own, so parents are cleared first.
        for parent in (backends, backends.mkldnn, backends.cudnn):
            if parent.fp32_precision != "none":
                changes.set(parent, "fp32_precision", "none")
        switches = [backends.cuda.matmul, backends.mkldnn.matmul]
    # The older switch below writes to both of these, when it is set and when it is restored.
    for switch in switches:
        changes.later(setattr, switch, "fp32_precision", switch.fp32_precision)
    with suppress(RuntimeError):  # Torch refuses to say, if the newer switches were used.
        if (before := torch.get_float32_matmul_precision()) != "highest":
            changes.later(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
    for switch in switches:
        if switch.fp32_precision != "none":
            switch.fp32_precision = "ieee"
    if torch.cuda.is_initialized() and switches:
        changes.set(backends.cudnn.conv, "fp32_precision", "ieee")
    elif torch.cuda.is_initialized():
        changes.set(backends.cudnn, "allow_tf32", False)


def no_autocast(changes: Changes) -> None:
    """Turn autocast off in this thread, on every kind of device."""
    for device in ("cpu", "cuda", "mps", "xpu", "hpu", "xla", "privateuseone"):
        if torch.is_autocast_enabled(device):
            changes.later(torch.set_autocast_enabled, device, True)
            torch.set_autocast_enabled(device, False)


@unwatched()
def _as_stored(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _fetch(module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    """Let accelerate fetch offloaded weights, and note where the backward pass can fetch them."""
    with unwatched():
        inputs = forward(*args, **kwargs)
        if (stored := offloaded_weights(module)) is not None:
            for name, weight in module.named_parameters(recurse=False):
                disposable(partial(_fetched, stored, name, weight.device, weight.dtype), weight)
    return inputs


def _fetched(stored: Any, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    return stored[name].detach().to(device, dtype)


def _dequantised_linear(module: Any, forward: Forward, args: Any, kwargs: Any) -> Tensor:
    """bitsandbytes' own kernels round the input too, in 8 bits by what else is in the batch."""
    x = input_of(args, kwargs)
    assert x is not None
    with unwatched():
        weight = upcast(disposable(partial(dequantised, module)), x)
        bias = None if module.bias is None else module.bias.detach().to(x)
    return F.linear(x, weight, bias)


class _Casting(Mode):
    """With `gradients`, weights are detached too, so that autograd keeps nothing for them."""

    def __init__(self, dtype: torch.dtype, other_dtypes: set[torch.dtype], gradients: bool) -> None:
        super().__init__()
        self.dtype, self.other_dtypes, self.gradients = dtype, other_dtypes, gradients
        # In half precision, what a model chooses to compute in float32 stays so.
        self.weights_only = dtype.itemsize < 4

    def handle(self, func: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in _QUESTIONS:
            return func(*args, **kwargs)
        if name == "__get__" or name in _LOOKUPS:
            of_weight = any(isinstance(each, nn.Parameter) for each in args)
            return self._cast(func(*args, **kwargs), of_weight)
        if _CONVERSIONS.get(name) in self.other_dtypes and not self.weights_only:
            return self._cast(args[0]).to(self.dtype)
        if func is F.linear and not kwargs and self._is_stored_matrix(args[1]):
            x, bias = self._cast(args[0]), self._cast(args[2]) if len(args) > 2 else None
            return linear(x.to(self.dtype), _detached(args[1]), bias)
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        args = (*args[:in_place], *map(self._cast, args[in_place:]))
        result = func(*args, **{key: self._cast(value) for key, value in kwargs.items()})
        return result if in_place or not isinstance(result, Tensor) else self._cast(result)

    def _is_stored_matrix(self, weight: Tensor) -> bool:
        is_plain = type(weight) is nn.Parameter and weight.ndim == 2
        return is_plain and weight.dtype in self.other_dtypes and not self.weights_only

    def _cast(self, value: Any, of_weight: bool = False) -> Any:
        if isinstance(value, Tensor):
            of_weight = of_weight or isinstance(value, nn.Parameter)
            if self.gradients and of_weight:
                value = _detached(value)
            if value.dtype in self.other_dtypes and (of_weight or not self.weights_only):
                return converted(value, value.device, self.dtype)
            # Autograd cannot keep a tensor that was made under `inference_mode`.
            return value.clone() if self.gradients and value.is_inference() else value
        if isinstance(value, torch.dtype) and value in self.other_dtypes:
            return self.dtype if of_weight or not self.weights_only else value
        return type(value)(map(self._cast, value)) if type(value) in (list, tuple) else value


def _detached(weight: Tensor) -> Tensor:
    """Still disposable, if it was."""
    remake = vars(weight).get("remake")
    return weight.detach() if remake is None else disposable(remake, weight.detach())
