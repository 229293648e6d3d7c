"""Giving each query head its own keys and values, in a model that shares them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.models.hooks.attention_hooks import Stop
from circuit_probe.models.hooks.changes import Forward


class SharedKeys:
    """Runs an attention up to its keys and values once for each head of a group that shares them.

    The last of those runs takes each head's keys and values from that head's own run, and goes on.
    """

    def __init__(self, project: Callable[[int, Tensor], Tensor], group: int) -> None:
        self._project, self._group, self._member = project, group, 0
        self._outputs: dict[int, Tensor] = {}
        self._shapes: dict[int, torch.Size] = {}
        self._met: dict[str, list[Tensor]] = {"key": [], "value": []}

    def project(self, part: int, y: Tensor) -> Tensor:
        """The hook on a projection's output."""
        self._outputs[part] = self._project(part, y)
        return self._own(part)

    def again(
        self, part: int, forward: Forward, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Tensor:
        """Wraps a projection, so that it is computed only once."""
        if part in self._shapes:
            return self._own(part).reshape(self._shapes[part])
        result = forward(*args, **kwargs)
        self._shapes[part] = result.shape
        return result

    def each_member(
        self, forward: Forward, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Wraps the whole attention."""
        for self._member in reversed(range(1, self._group)):  # noqa: B020
            with suppress(Stop):
                forward(*args, **kwargs)
        self._member = 0
        return forward(*args, **kwargs)

    def meet(self, kind: str, x: Float[Tensor, "batch pos head d_head"]) -> Tensor | None:
        """The hook on the keys, and on the values."""
        self._met[kind].insert(0, x[:, :, self._member :: self._group])
        if not self._member:
            return torch.stack(self._met[kind], dim=3).flatten(2, 3)
        if kind == "value":
            raise Stop
        return None

    def _own(self, part: int) -> Tensor:
        outputs = self._outputs[part]
        return outputs[self._member % len(outputs)].clone()
