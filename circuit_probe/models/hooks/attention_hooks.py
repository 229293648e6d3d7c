"""Running one layer's attention with hooks on its queries, keys, values, pattern and output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.hooks.attention import Attention, ExplicitAttention, HeadVectors
from circuit_probe.models.hooks.attention_recognition import Recogniser
from circuit_probe.models.hooks.changes import Changes, Forward, guarded, this_thread, unwatched

KINDS = ("query", "key", "value", "pattern", "z", "view")
"""What a hook can be put on, in the order in which they fire. `z` is the pattern times the values.

`view` is the whole `Attention`, and can only be read. So can two more kinds: `shape`, the pattern's
shape, which fires before `z`; and `output`, which is `z` after every edit.
"""

Hook = Callable[[Any], Tensor | None]
"""Takes an activation `[batch, pos, …]`, and returns one to go on with, or `None` to keep it."""


class Stop(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


@dataclass(frozen=True)
class AttentionLayer:
    """The module that computes a layer's attention, and how it does so."""

    layer: int
    module: nn.Module
    n_heads: int
    product: int
    """Which of the module's products is that of queries and keys, from 1."""
    pieces: int
    """How many times the layer computes attention: 1, or once for each head."""

    def run(self, forward: Callable[[], Any], hooks: Mapping[str, Hook]) -> Any:
        """Call `forward` with these hooks, beside any that are already on this call."""
        for mode in this_thread.modes:
            if isinstance(mode, _Watcher) and mode.layer.module is self.module and not mode.paused:
                mode.hooks.insert(0, hooks)  # These were added earlier, so they edit first.
                return forward()
        return guarded(_Watcher(self, forward, [hooks]).run)


class _Watcher(Recogniser):
    """Calls the hooks as it recognises each step of one call of the attention module."""

    def __init__(
        self, layer: AttentionLayer, forward: Callable[[], Any], hooks: list[Mapping[str, Hook]]
    ) -> None:
        super().__init__()
        self.layer, self.forward, self.hooks = layer, forward, hooks
        self.with_keys = partial(_with_keys, layer, forward)
        self._pieces: list[dict[str, Tensor]] = [{}]
        self._edits: dict[str, Tensor] = {}

    def run(self) -> Any:
        result = self._run_once()
        if self.layer.pieces == 1:
            return result
        # Hooks take a layer's heads together, so the pieces are gathered, and run again if edited.
        for kind in KINDS[:-1]:
            whole = self._gathered(kind)
            if (edited := self._call_hooks(kind, whole)) is not whole:
                self._edits[kind] = edited
                hooks, self.hooks = self.hooks, []
                result, self.hooks = self._run_once(), hooks
        q, k, v, pattern = (self._gathered(kind).detach() for kind in KINDS[:4])
        finite = pattern.isfinite().all(3).all(1)
        self._call_hooks("output", self._gathered("z"))
        self._call_hooks("view", ExplicitAttention(q, k, v, pattern, finite, self.with_keys))
        return result

    def _run_once(self) -> Any:
        self._pieces, self.n_products = [{}], 0
        with Changes() as changes:
            inner = (part for part in self.layer.module.modules() if part is not self.layer.module)
            changes.wrap_hooks(inner, self._run_user_hook)
            changes.enter(self)
            result = self.forward()
        if len(self._pieces) <= self.layer.pieces:
            raise self._unreadable("made neither a fused attention call nor a plain softmax")
        return result

    def _run_user_hook(self, hook: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A user's hook may take products and softmaxes of its own, which are not the model's."""
        self.paused += 1
        try:
            return hook(*args, **kwargs)
        finally:
            self.paused -= 1

    def by_head(self, x: Tensor) -> HeadVectors:
        return x if x.ndim == 4 else x.unflatten(0, (-1, self.layer.n_heads // self.layer.pieces))

    def wants(self, kind: str) -> bool:
        return self.layer.pieces > 1 or any(kind in hooks for hooks in self.hooks)

    def is_query_key(self) -> bool:
        return self.n_products == self.layer.product and (self.wants("query") or self.wants("key"))

    def is_folded(self, query: Tensor) -> bool:
        n_heads = self.layer.n_heads // self.layer.pieces
        return query.ndim == 4 and query.shape[1] != n_heads == query.shape[1:3].numel()

    def edit(self, kind: str, x: HeadVectors) -> HeadVectors:
        if self.layer.pieces == 1:
            return self._call_hooks(kind, x)
        if kind in self._edits:
            x = self._edits[kind].chunk(self.layer.pieces, dim=1)[len(self._pieces) - 1]
        self._pieces[-1][kind] = x
        return x

    def found(self, attention: Attention, z: HeadVectors) -> HeadVectors:
        n_heads, heads = self.layer.n_heads // self.layer.pieces, attention.shape[1]
        if len(self._pieces) > self.layer.pieces:
            raise self._unreadable("computed more than one pattern for each head")
        if heads != n_heads:
            raise self._unreadable(f"has {heads} heads, not {n_heads}")
        if self.layer.pieces == 1:
            self._call_hooks("shape", attention.shape)
        z = self.edit("z", z)
        self._pieces.append({})
        self.n_products = 0
        if self.layer.pieces == 1:
            self._call_hooks("output", z)
            self._call_hooks("view", attention)
        return z

    def _gathered(self, kind: str) -> HeadVectors:
        return torch.cat([piece[kind] for piece in self._pieces[:-1]], dim=1)

    def _call_hooks(self, kind: str, x: Any) -> Any:
        for hook in (hooks[kind] for hooks in self.hooks if kind in hooks):
            with unwatched():
                new = hook(x.transpose(1, 2) if isinstance(x, Tensor) else x)
                x = x if new is None else new.transpose(1, 2)
        return x

    def _unreadable(self, cause: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"The attention of layer {self.layer.layer} ({type(self.layer.module).__name__}) "
            f"{cause} in this run, so it cannot be read. Has its code, or a hook, made it "
            "compute in another way than it does on plain token ids?"
        )


def _with_keys(layer: AttentionLayer, forward: Callable[[], Any], keys: HeadVectors) -> Attention:
    """Run the attention again with other keys, and stop once it has a pattern."""
    caught = []

    def catch(attention: Attention) -> None:
        caught.append(attention)
        raise Stop

    hooks: dict[str, Hook] = {"key": lambda _: keys.transpose(1, 2), "view": catch}
    with suppress(Stop), Changes() as changes:
        for mode in this_thread.modes:
            if not isinstance(mode, _Watcher):  # This is the model's arithmetic, even in a hook.
                changes.set(mode, "paused", 0)
        _Watcher(layer, forward, [hooks]).run()
    return caught[0]
