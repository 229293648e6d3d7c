"""The adapter for a user's own `torch.nn.Module`, such as a nanoGPT."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from circuit_probe.errors import (
    InputError,
    UnsupportedModelError,
    check_integer,
    first_line,
    is_integer,
    known_options,
)
from circuit_probe.models.adapters.base import TRIAL_LENGTH, Adapter, CallReader, read_mask
from circuit_probe.models.hooks.changes import Changes
from circuit_probe.models.hooks.device_memory import is_out_of_memory

_CONTEXT_FIELDS = ("block_size", "n_ctx", "context_length", "max_seq_len", "max_len", "n_positions")
_ADVICE = {
    "logits": (
        "Give a function from ids [batch, pos] to logits [batch, pos, vocabulary]",
        "lambda ids: model(ids, mask=None)[0]",
    ),
    "blocks": (
        "If modules take the stream and give it back, list them all in the order in which they run",
        "[model.first, model.second]",
    ),
    "embed": ("Name the module that holds the table of tokens", "model.tokens"),
    "unembed": ("Name the linear layer that gives the logits", "model.head"),
    "n_ctx": ("If that is past its context, give the context", "64"),
}
"""For each argument of `name_parts`: what a refusal asks the user for, and an example."""


@dataclass(frozen=True, eq=False)
class NamedParts:
    """A model with some of its parts named, as `cp.name_parts` returns it.

    Attributes:
        model, blocks, embed, unembed, logits, n_ctx: The arguments of `cp.name_parts`.

    Example:
        >>> cp.name_parts(cp.load("wired-2l"), n_ctx=64).n_ctx
        64
    """

    model: nn.Module
    blocks: list[nn.Module] | None = None
    embed: nn.Module | None = None
    unembed: nn.Module | None = None
    logits: Callable[[Int[Tensor, "batch pos"]], Any] | None = None
    n_ctx: int | None = None


@known_options
def name_parts(
    model: nn.Module,
    *,
    blocks: Iterable[nn.Module] | None = None,
    embed: nn.Module | None = None,
    unembed: nn.Module | None = None,
    logits: Callable[[Int[Tensor, "batch pos"]], Any] | None = None,
    n_ctx: int | None = None,
) -> NamedParts:
    """Name the parts of your own module that were not found by running it.

    Most modules need none of this. A refusal says which argument to give.

    Args:
        model: Your module.
        blocks: Its layers, in the order in which they run. Each takes the residual stream and gives
            it back.
        embed: The module that holds the table of tokens.
        unembed: The linear layer that gives the logits.
        logits: A function from ids `[batch, pos]` to logits `[batch, pos, vocabulary]`.
        n_ctx: The longest prompt that the model takes.

    Returns:
        An object to pass as `model` to any analysis. The module itself is not changed.

    Example:
        >>> model = cp.load("wired-2l")
        >>> named = cp.name_parts(model, logits=lambda ids: model(ids, return_type="logits"))
        >>> len(cp.score_heads(named, [1, 2, 3, 1, 2, 3]))
        8
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    if blocks is not None and not isinstance(blocks, Iterable):
        raise InputError("blocks must list the model's layers, as in blocks=[model.a, model.b].")
    listed, own = None if blocks is None else list(blocks), list(model.modules())
    for part in (*(listed or ()), embed, unembed):
        if part is not None and not any(part is module for module in own):
            raise InputError(f"{part!r:.60} is not a module of this model. Name one that is.")
    if logits is not None and not callable(logits):
        raise InputError("logits must be a function, as in logits=lambda ids: model(ids)[0].")
    n_ctx = None if n_ctx is None else check_integer("n_ctx", n_ctx)
    return NamedParts(model, listed, embed, unembed, logits, n_ctx)


class PlainAdapter(Adapter):
    def __init__(self, parts: NamedParts) -> None:
        super().__init__(parts.model)
        self.name, self._logits = type(parts.model).__name__, parts.logits or parts.model
        self.blocks, self.embed, self.unembed = parts.blocks, parts.embed, parts.unembed
        holders = [self.model, *(getattr(self.model, n, None) for n in ("config", "cfg", "args"))]
        sizes = (getattr(holder, name, None) for holder in holders for name in _CONTEXT_FIELDS)
        self.n_ctx = parts.n_ctx or next(filter(is_integer, sizes), None)
        named = (self.blocks, self.embed, self.unembed, parts.logits)
        self.remembered = all(each is None for each in named)

    def call(self, tokens: Int[Tensor, "batch pos"]) -> Tensor:
        try:
            result = self._logits(tokens)
        except (RuntimeError, IndexError, AssertionError, ValueError) as error:
            explained = isinstance(error, InputError) or is_out_of_memory(error)
            if explained or self.n_ctx or tokens.shape[1] <= TRIAL_LENGTH:
                raise
            raise UnsupportedModelError(
                f"{self.name} cannot be run on {tokens.shape[1]} tokens ({first_line(error)})."
                + self.advice("n_ctx")
            ) from error
        result = getattr(result, "logits", result)
        listed = result.values() if isinstance(result, Mapping) else result
        listed = listed if isinstance(result, Mapping | tuple | list) else [result]
        # A loss may come first.
        logits = next((x for x in listed if isinstance(x, Tensor) and x.ndim > 1), None)
        if logits is None:
            raise TypeError(f"it returned a {type(result).__name__} that holds no logits")
        return logits

    def entries(self) -> list[tuple[nn.Module, CallReader]]:
        return [(self.model, read_mask)]

    def unfuse(self, changes: Changes) -> None:
        if any(isinstance(module, nn.MultiheadAttention) for module in self.modules):
            changes.share(_no_fast_path)

    def advice(self, part: str | None) -> str:
        if part is None:
            return ""
        what, example = _ADVICE[part]
        return f" {what}, and pass that as the model: cp.name_parts(model, {part}={example})."


def _no_fast_path(changes: Changes) -> None:
    """torch's own layers have a fused path that calls none of their parts."""
    mha = torch.backends.mha
    changes.later(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
