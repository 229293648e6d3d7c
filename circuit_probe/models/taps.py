"""Taps on a model's attention layers, shared by everyone who listens to that model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from circuit_probe.models.attention import Attention, HeadVectors
from circuit_probe.models.base import Adapter, Call, CallReader
from circuit_probe.models.interception import AttentionCall
from circuit_probe.models.wrapping import Forward, wrapped

Read = Callable[[int, Attention, Call], None]
Edit = Callable[[int, HeadVectors, Call], HeadVectors]


@dataclass(eq=False)
class Listener:
    """At each of `layers`, `read` sees the attention and `edit` may replace the heads' outputs."""

    layers: Collection[int]
    read: Read | None = None
    edit: Edit | None = None


_active: dict[int, _Taps] = {}


@contextmanager
def listening(adapter: Adapter, *listeners: Listener) -> Iterator[None]:
    key = id(adapter.model)
    if key not in _active:
        _active[key] = _Taps(adapter)
    taps = _active[key]
    taps.users += 1
    taps.listeners = [*taps.listeners, *listeners]
    try:
        yield
    finally:
        taps.listeners = [other for other in taps.listeners if other not in listeners]
        taps.users -= 1
        if not taps.users:
            _active.pop(key).wrappers.close()


class _Taps:
    def __init__(self, adapter: Adapter) -> None:
        self.listeners: list[Listener] = []
        self.users, self._n_heads = 0, adapter.n_heads
        self._inside: list[torch.nn.Module] = []
        self._call = Call()
        with ExitStack() as wrappers:
            for module, reader in adapter.entries():
                wrappers.enter_context(wrapped(module, partial(self._enter, module, reader)))
            for layer, module in enumerate(adapter.attentions):
                wrappers.enter_context(wrapped(module, partial(self._attend, layer, module)))
            self.wrappers = wrappers.pop_all()

    def _enter(
        self,
        module: torch.nn.Module,
        reader: CallReader,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The outermost entry starts a forward pass; inner ones add what they know of it."""
        outer_call, outer_entries = self._call, self._inside
        nested = module in outer_entries  # A user's hook is running the model again.
        if nested or not (outer_entries or _in_backward()):
            self._call = Call()
        self._call.learn(reader(args, kwargs))
        self._inside = [module] if nested else [*outer_entries, module]
        try:
            return forward(*args, **kwargs)
        finally:
            self._inside = outer_entries
            if nested:
                self._call = outer_call

    def _attend(
        self,
        layer: int,
        module: torch.nn.Module,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        listeners = [listener for listener in self.listeners if layer in listener.layers]
        # Gradient checkpointing repeats a layer during the backward pass. The repeat must be
        # edited as the first run was, and must not be counted again.
        repeated = _in_backward()
        if not listeners:
            return forward(*args, **kwargs)
        call = self._call if self._inside or repeated else Call()

        def deliver(attention: Attention, z: HeadVectors) -> HeadVectors:
            call.n_keys = attention.shape[3]
            for listener in listeners:
                if listener.edit is not None:
                    z = listener.edit(layer, z, call)
                if listener.read is not None and not repeated:
                    with torch.no_grad(), torch.autocast(z.device.type, enabled=False):
                        listener.read(layer, attention, call)
            return z

        run = partial(forward, *args, **kwargs)
        return AttentionCall(module, run, layer, self._n_heads).run(deliver)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
