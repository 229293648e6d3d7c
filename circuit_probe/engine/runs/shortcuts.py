"""Not computing again what an edit cannot have changed.

An edit changes nothing below its layer, and nothing before its position. So a later run of a batch
can start at a layer, and its costly modules can compute some tokens and copy the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor, nn

from circuit_probe.engine.sites import Args, Kwargs
from circuit_probe.models.anatomy.parts import Sublayer
from circuit_probe.models.hooks.changes import Changes, Forward, has_hooks, unwatched
from circuit_probe.models.hooks.module_io import at_input, first_tensor, input_of, replaced

TokenIndex = Int[Tensor, "token"]
"""Indices into a batch's flattened `[batch, pos]`."""
Fresh = Callable[[Sublayer, bool], TokenIndex | None]
"""The tokens to compute in a sublayer's input projections (`True`), or in the rest of it."""
Repeats = tuple[TokenIndex, TokenIndex]
"""Some tokens of a batch, and for each another that has the same context and the same edits."""


@dataclass
class Memory:
    """What one run of a batch leaves for later ones. Without `sublayers`, they can only resume."""

    blocks: list[nn.Module]
    sublayers: list[Sublayer] = field(default_factory=list)
    streams: dict[int, Tensor] = field(default_factory=dict)
    """By layer, the stream that entered it."""
    results: dict[nn.Module, object] = field(default_factory=dict)
    """What each costly module returned; for a block, with a placeholder for the stream."""

    def record(self, changes: Changes) -> None:
        for layer, block in enumerate(self.blocks):
            changes.wrap(block, partial(self._keep_stream, layer))
        for sublayer in self.sublayers:
            for unit in sublayer.units:
                changes.wrap(unit, partial(self._keep_result, unit))

    def _keep_stream(self, layer: int, forward: Forward, args: Args, kwargs: Kwargs) -> object:
        stream = input_of(args, kwargs)
        assert stream is not None
        self.streams[layer] = stream.detach().clone()
        result = forward(*args, **kwargs)
        self.results[self.blocks[layer]] = without_stream(result)
        return result

    def _keep_result(self, unit: nn.Module, forward: Forward, args: Args, kwargs: Kwargs) -> object:
        result = forward(*args, **kwargs)
        y = first_tensor(result)
        assert y is not None
        self.results[unit] = replaced(result, y, y.detach().clone())
        return result


_STREAM_PLACEHOLDER = torch.empty(0)


def without_stream(result: object) -> object:
    """What a block returned, with a placeholder that a later run fills with its own stream."""
    return replaced(result, first_tensor(result), _STREAM_PLACEHOLDER)


@dataclass
class Shortcut:
    """For a run of the remembered batch, or of `copies` of it one after another."""

    memory: Memory
    start: int = 0
    """The layer at which to resume."""
    fresh: Fresh | None = None
    copies: int = 1
    idle: frozenset[int] = frozenset()
    """Later layers to pass over too, as a circuit's run does with those that have no kept node."""
    same: Repeats | None = None
    """Tokens that need not be fresh, since they take the results of others."""

    @property
    def first_layer(self) -> int:
        """`start`, if its stream was remembered."""
        return self.start if self.start in self.memory.streams else 0

    def skip_work(self, changes: Changes, hooked: set[nn.Module]) -> None:
        """Called before the run's hooks are put on the `hooked` modules."""
        memory, skipped = self.memory, self.idle.union(range(self.first_layer))
        for layer, block in enumerate(memory.blocks):
            if layer in skipped:
                changes.wrap(block, partial(_pass_over, memory.results[block]))
        for sublayer in memory.sublayers:
            if self.fresh is None or sublayer.layer in skipped:
                continue
            projections = [x.module for x in sublayer.heads.projections] if sublayer.heads else []
            for unit in sublayer.units:
                inside = list(unit.modules())[1:]
                tokens = self.fresh(sublayer, unit in projections)
                # A hook inside it expects every token.
                if tokens is not None and hooked.isdisjoint(inside) and not has_hooks(iter(inside)):
                    changes.wrap(unit, partial(self._compute_only, tokens, memory.results[unit]))

    def restore_stream(self, changes: Changes) -> None:
        """Called after the hooks are put on, so that they see the remembered stream."""
        if layer := self.first_layer:
            stream = self.memory.streams[layer]
            changes.wrap(self.memory.blocks[layer], at_input(lambda _: self._repeated(stream)))

    def _compute_only(
        self, tokens: TokenIndex, earlier: object, forward: Forward, args: Args, kwargs: Kwargs
    ) -> object:
        """Run a module on these tokens, and take the others from its `earlier` result."""
        x, old = input_of(args, kwargs), first_tensor(earlier)
        assert x is not None and old is not None
        if len(tokens) == x.shape[:-1].numel():
            return forward(*args, **kwargs)
        with unwatched():
            y = self._repeated(old)
            some = x.reshape(-1, x.shape[-1]).index_select(0, tokens.to(x.device))
            some = some[(None,) * (x.ndim - 2)]
        if len(tokens):
            new = first_tensor(forward(*replaced(args, x, some), **replaced(kwargs, x, some)))
            assert new is not None
            with unwatched():
                rows = y.view(-1, y.shape[-1])
                if y.is_cpu:  # Faster there, but missing on a Mac's GPU under torch 2.6.
                    rows.index_copy_(0, tokens.cpu(), new.flatten(0, -2))
                else:
                    rows[tokens.to(y.device)] = new.flatten(0, -2)
                if self.same is not None:
                    repeats, originals = (each.to(y.device) for each in self.same)
                    copies = rows.view(self.copies, -1, y.shape[-1])
                    copies[:, repeats] = copies[:, originals]
        return replaced(earlier, old, y)

    def _repeated(self, x: Tensor) -> Tensor:
        return torch.cat([x] * self.copies).contiguous()


def _pass_over(result: object, forward: Forward, args: Args, kwargs: Kwargs) -> object:
    stream = input_of(args, kwargs)
    assert stream is not None
    return replaced(result, _STREAM_PLACEHOLDER, stream)
