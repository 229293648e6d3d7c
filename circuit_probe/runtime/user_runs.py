"""Hooks on the forward passes that a user's own script makes, for as long as a block lasts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from circuit_probe.adapters.base import Adapter, Call, CallReader, read_tokens
from circuit_probe.anatomy.parts import Anatomy
from circuit_probe.hooks.attention_hooks import Hook
from circuit_probe.hooks.changes import Changes, Forward, this_thread
from circuit_probe.runtime.sites import Site, tap_attention

CallHook = Callable[[Call, Any], torch.Tensor | None]
"""A hook that is also told of the forward pass that it is in."""

_ablations: dict[Changes, tuple[int, dict[str, Any]]] = {}


def ablations_of(adapter: Adapter) -> list[dict[str, Any]]:
    """The `cp.ablated` blocks that are open on this model."""
    return [dict(what) for model, what in list(_ablations.values()) if model == id(adapter.network)]


def note_ablation(changes: Changes, adapter: Adapter, what: dict[str, Any]) -> None:
    changes.later(_ablations.pop, changes, None)
    _ablations[changes] = (id(adapter.network), what)


class Calls(threading.local):
    """Follows forward passes. The outermost entry starts one; inner ones add what they know."""

    def __init__(self) -> None:
        self._inside: list[nn.Module] = []
        self.last = Call()

    @property
    def current(self) -> Call:
        return self.last if self._inside or in_backward() else Call()

    def enter(
        self, module: nn.Module, reader: CallReader, forward: Forward, args: Any, kwargs: Any
    ) -> Any:
        outer_call, outer_entries = self.last, self._inside
        nested = module in outer_entries  # A user's hook is running the model again.
        if nested or not (outer_entries or in_backward()):
            self.last = Call()
        self.last.learn(reader(args, kwargs))
        try:
            self._inside = [module] if nested else [*outer_entries, module]
            return forward(*args, **kwargs)
        finally:
            self._inside = outer_entries
            if nested:
                self.last = outer_call


@contextmanager
def hook_user_runs(
    adapter: Adapter, anatomy: Anatomy, hooks: Mapping[Site, CallHook], *, own_runs: bool
) -> Iterator[tuple[Changes, Calls]]:
    """With `own_runs`, the hooks act on our forward passes too, but never on a probe's."""
    calls = Calls()

    def active() -> bool:
        return not this_thread.in_trial and (own_runs or not this_thread.own_run)

    def note_keys(shape: tuple[int, ...]) -> None:
        calls.current.n_keys = shape[3]

    def fire(site: Site, x: Any) -> torch.Tensor | None:
        calls.current.layers.add(site.layer)
        return hooks[site](calls.current, x)

    bound: dict[Site, Hook] = {Site("shape", site.layer): note_keys for site in hooks}
    bound |= {site: partial(fire, site) for site in hooks}
    with Changes(every_thread=True) as changes:
        adapter.unfuse(changes)
        for module, reader in [*adapter.entries(), (anatomy.embed, read_tokens)]:
            changes.wrap(module, partial(calls.enter, module, reader))
        tap_attention(changes, anatomy.attention, bound, active)
        yield changes, calls


def in_backward() -> bool:
    """Gradient checkpointing repeats a layer during the backward pass."""
    task = getattr(torch._C, "_current_graph_task_id", None)
    if task is not None:
        return task() != -1
    from torch.utils.module_tracker import ModuleTracker

    return ModuleTracker().is_bw
