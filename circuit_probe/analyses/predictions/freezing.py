"""Making a model linear around one prompt, by holding its gates and scales at their real values.

Each nonlinear torch call is rewritten as a linear one, times a factor that is held fixed:

| call | becomes |
| --- | --- |
| an activation, such as `gelu(h)` | `h` times its gate, `gelu(h) / h` |
| a norm | the same, with its real scale |
| a product of two activations, as in a gated MLP | half of each, times the other's real value |
| a router's softmax, an output gate's sigmoid, a comparison | its real result |

The first run notes each factor. It gives the model's own numbers, and the linear model's gradients.
A second run reuses the factors, and so is the linear model on other inputs.

A call that is not listed here is taken to be linear. `linear_run.py` tests that for each sublayer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from circuit_probe.engine.runs.session import Session
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.hooks.changes import Around, Changes, Forward, Mode, unwatched

T = TypeVar("T")

_ACTIVATIONS = {
    *("gelu", "silu", "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "mish", "hardswish"),
    *("hardtanh", "clamp", "clip", "clamp_min", "clamp_max", "square", "normalize"),
}
"""Each gives 0 for 0, so it is its input times a gate."""
_FACTORS = {
    *("sigmoid", "erf", "sqrt", "rsqrt", "reciprocal", "rdiv", "std", "var", "norm"),
    *("linalg_norm", "linalg_vector_norm"),
}
"""What a gate or a norm's scale is made of, where a model spells one out."""
_FACTORS_OUTSIDE_ATTENTION = {
    *("softmax", "tanh", "gt", "ge", "lt", "le", "argmax", "argsort", "sort", "max", "amax"),
    "detach",
}
"""Inside attention these make the pattern, whose true gradient explains where a head looks."""


class Freezer:
    """Holds the factors of one prompt's run. After `rewind`, a run reuses them."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._factors: list[tuple[torch.Size, Any]] = []
        self._unused: Iterator[tuple[torch.Size, Any]] | None = None
        self.in_attention = False

    @property
    def replaying(self) -> bool:
        return self._unused is not None

    def rewind(self) -> None:
        self._unused = iter(self._factors)

    def wrappers(self) -> list[tuple[nn.Module, Around]]:
        """For `session.run(around=)`. They freeze every layer."""
        anatomy = self._session.anatomy
        inner = {module for block in anatomy.blocks for module in block.modules()}
        plain = [m for m in inner if not any(m.children()) and next(m.parameters(), None) is None]
        return [
            *((module, self._custom_activation) for module in plain),
            *((layer.module, self._attention) for layer in anatomy.attention.values()),
            *((block, self.frozen) for block in anatomy.blocks),
        ]

    def frozen(self, function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function with its gates and scales held fixed."""
        with Changes() as changes:
            changes.set(self, "in_attention", False)  # A dictionary is called from inside one.
            changes.enter(_Rewriting(self))
            return function(*args, **kwargs)

    def held(self, x: Tensor, factor: Callable[[Tensor], T]) -> T:
        """`factor(x)` as the first run had it, with no gradient."""
        if self._unused is None:
            self._factors.append((x.shape, factor(x.detach().clone())))
            return self._factors[-1][1]
        shape, found = next(self._unused, (None, None))
        if shape != x.shape:
            raise unsupported(
                f"{self._session.name} chooses what to compute in a way that cannot be held "
                "fixed, so its prediction cannot be taken apart"
            )
        return cast(T, found)

    def either(self, real: Callable[[], Tensor], linear: Tensor) -> Tensor:
        """The linear form. The first run takes only its gradient, so that no digit changes."""
        return linear if self.replaying else real() + (linear - linear.detach())

    def gated(self, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        def with_gate(h: Tensor) -> tuple[Tensor, Tensor]:
            y = activation(h.clone())
            return y, (y / h).nan_to_num_(0, 0, 0)

        y, gate = self.held(x, with_gate)
        return self.either(lambda: y, x * gate)

    def _attention(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        self.in_attention = True
        result = forward(*args, **kwargs)
        self.in_attention = False
        return result

    def _custom_activation(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        """An activation with a backward pass of its own, as BLOOM's has, hides its torch calls."""
        y = forward(*args, **kwargs)
        custom = isinstance(getattr(y, "grad_fn", None), BackwardCFunction)
        if custom and len(args) == 1 and y is not args[0] and y.shape == args[0].shape:
            with unwatched():
                return self.gated(args[0], lambda _: y.detach())
        return y


class _Rewriting(Mode):
    def __init__(self, freezer: Freezer) -> None:
        super().__init__()
        self._freezer = freezer

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spelled = getattr(func, "__name__", "")
        name = _SAME_AS.get(spelled) or spelled.strip("_")
        if name in ("div", "truediv") and len(args) == 2 and _is_live(args[1]):
            return func(args[0], self._freezer.held(args[1], lambda x: x), **kwargs)
        if name not in _REWRITTEN or not (args and _is_live(args[0]) and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        in_place = kwargs.get("inplace") or spelled in (f"{name}_", f"__i{name}__")
        x = args[0].clone() if in_place else args[0]
        result = self._linear(name, lambda x: func(x, *args[1:], **kwargs), x, args[1:], kwargs)
        if result is None:
            return func(*args, **kwargs)
        return args[0].copy_(result) if in_place else result

    def _linear(
        self, name: str, call: Forward, x: Tensor, rest: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """The linear form of `call(x)`, or `None` to leave the call as it is."""
        freezer = self._freezer
        if name == "pow":
            exponent = rest[0] if rest else options["exponent"]
            name = "square" if isinstance(exponent, int | float) and exponent >= 1 else "sqrt"
        if name in _ACTIVATIONS:
            return freezer.gated(x, call)
        if name in _FACTORS or (name in _FACTORS_OUTSIDE_ATTENTION and not freezer.in_attention):
            result = freezer.held(x, call)
            return result.clone() if isinstance(result, Tensor) else result
        if name == "mul" and rest and _is_live(rest[0]):
            first, second = (freezer.held(each, lambda x: x) for each in (x, rest[0]))
            return freezer.either(lambda: first * second, (x * second + first * rest[0]) / 2)
        if name == "topk":
            chosen = freezer.held(x, call).indices.clone()
            axis = rest[1] if len(rest) > 1 else options.get("dim", -1)
            return torch.return_types.topk((x.gather(axis, chosen), chosen))
        if name in _NORM_ARGUMENTS:
            given = dict(zip(_NORM_ARGUMENTS[name], rest, strict=False)) | options
            return self._norm(call, x, name == "layer_norm", given)
        return None

    def _norm(self, call: Forward, x: Tensor, centres: bool, given: dict[str, Any]) -> Tensor:
        axes = tuple(range(-len(given["normalized_shape"]), 0))
        eps = given.get("eps")
        if eps is None:
            eps = 1e-5 if centres else torch.finfo(x.dtype).eps
        centred = x - x.mean(axes, keepdim=True) if centres else x
        linear = centred * self._freezer.held(
            centred, lambda c: (c.square().mean(axes, keepdim=True) + eps).rsqrt()
        )
        if given.get("weight") is not None:
            linear = linear * given["weight"]
        if given.get("bias") is not None:
            linear = linear + given["bias"]
        return self._freezer.either(lambda: call(x.detach()), linear)


_SAME_AS = {"__imul__": "mul", "multiply": "mul", "__itruediv__": "div", "__rtruediv__": "rdiv"}
_NORM_ARGUMENTS = {
    "layer_norm": ("normalized_shape", "weight", "bias", "eps"),
    "rms_norm": ("normalized_shape", "weight", "eps"),
}
_REWRITTEN = {
    *(*_ACTIVATIONS, *_FACTORS, *_FACTORS_OUTSIDE_ATTENTION, *_NORM_ARGUMENTS),
    *("pow", "mul", "topk"),
}


def _is_live(x: object) -> bool:
    """Whether it depends on the prompt's tokens."""
    return isinstance(x, Tensor) and x.requires_grad and not isinstance(x, nn.Parameter)
