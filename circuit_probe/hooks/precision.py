"""Computing in a chosen type, with the model's own tensors left as they are.

Each weight is cast as an operation meets it, so a large model is never copied whole.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from circuit_probe.argument_types import DtypeLike
from circuit_probe.errors import check_choice
from circuit_probe.hooks.changes import Changes, Forward, Mode, unwatched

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
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, _DTYPES)
    return getattr(torch, name)


class Precision:
    """Makes a model compute in `dtype`, whatever types its weights are stored in."""

    def __init__(self, network: nn.Module | list[nn.Module], dtype: torch.dtype) -> None:
        self.dtype = dtype
        modules = network if isinstance(network, list) else list(network.modules())
        weights = (w for module in modules for w in module._parameters.values() if w is not None)
        stored = {each for each in {w.dtype for w in weights} if each.is_floating_point}
        self._other_dtypes = {each for each in stored if each != dtype and each.itemsize > 1}
        self._offloaders = [vars(m)["_hf_hook"] for m in modules if "_hf_hook" in vars(m)]

    def apply(self, changes: Changes, *, gradients: bool = False) -> None:
        if self._other_dtypes or gradients:
            changes.enter(_Casting(self.dtype, self._other_dtypes, gradients))
            # accelerate moves weights in and out as the model runs, and must see their real type.
            for hook in self._offloaders:
                changes.wrap(hook, _as_stored, "pre_forward")
                changes.wrap(hook, _as_stored, "post_forward")


def full_float32(changes: Changes) -> None:
    """Turn off TF32 and its like, under which "float32" products keep only ten bits."""
    backends = torch.backends
    # The switches below inherit from this one, and would stop doing so if they were set.
    if getattr(backends, "fp32_precision", "none") not in ("none", "ieee"):
        changes.set(backends, "fp32_precision", "ieee")
    switches: list[Any] = [backends.cuda.matmul, getattr(backends.mkldnn, "matmul", None)]
    switches = [s for s in switches if getattr(s, "fp32_precision", "none") not in ("none", "ieee")]
    for switch in switches:
        changes.later(setattr, switch, "fp32_precision", switch.fp32_precision)
    with suppress(RuntimeError):  # Torch refuses to say, if the newer switches were used.
        if (before := torch.get_float32_matmul_precision()) != "highest":
            changes.later(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
    for switch in switches:
        switch.fp32_precision = "ieee"
    with suppress(RuntimeError):
        if torch.cuda.is_initialized() and backends.cudnn.allow_tf32:
            changes.set(backends.cudnn, "allow_tf32", False)


def _as_stored(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with unwatched():
        return forward(*args, **kwargs)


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
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        args = (*args[:in_place], *map(self._cast, args[in_place:]))
        result = func(*args, **{key: self._cast(value) for key, value in kwargs.items()})
        return result if in_place or not isinstance(result, Tensor) else self._cast(result)

    def _cast(self, value: Any, of_weight: bool = False) -> Any:
        if isinstance(value, Tensor):
            of_weight = of_weight or isinstance(value, nn.Parameter)
            if self.gradients and of_weight:
                value = value.detach()
            if value.dtype in self.other_dtypes and (of_weight or not self.weights_only):
                return value.to(self.dtype)
            # Autograd cannot keep a tensor that was made under `inference_mode`.
            return value.clone() if self.gradients and value.is_inference() else value
        if isinstance(value, torch.dtype) and value in self.other_dtypes:
            return self.dtype if of_weight or not self.weights_only else value
        return type(value)(map(self._cast, value)) if type(value) in (list, tuple) else value
