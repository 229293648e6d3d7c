"""Reading and replacing a module's input and output: the first tensor it takes, and returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from circuit_probe.models.hooks.changes import Around, Forward

Change = Callable[[Tensor], Tensor]


def first_tensor(value: object) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, Mapping | tuple | list):
        return None
    items = value.values() if isinstance(value, Mapping) else value
    return next((item for item in items if isinstance(item, Tensor)), None)


def input_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    found = first_tensor(args)
    return kwargs.get("hidden_states", first_tensor(kwargs)) if found is None else found


def replaced(value: Any, old: Tensor | None, new: Tensor) -> Any:
    """A copy of a call's arguments or result, with the tensor `new` in place of `old`."""
    if value is old:
        return new
    if isinstance(value, dict):
        return type(value)(**{key: new if item is old else item for key, item in value.items()})
    items = [new if item is old else item for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def at_input(change: Change) -> Around:
    def around(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        old = input_of(args, kwargs)
        assert old is not None
        new = change(old)
        return forward(*replaced(args, old, new), **replaced(kwargs, old, new))

    return around


def at_output(change: Change) -> Around:
    def around(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = forward(*args, **kwargs)
        old = first_tensor(result)
        assert old is not None
        return replaced(result, old, change(old))

    return around
