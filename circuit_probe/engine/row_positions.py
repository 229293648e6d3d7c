"""Which token of its text each element of an activation is, under padding and any cache.

A *column* is an index along a batch's second axis, counted over everything that the model has seen
of those rows: cached columns first, then the new ones of this forward pass. A *position* counts
only a row's real tokens, from 0. So a position means the same token however the row is padded, and
whether or not earlier tokens came from a key-value cache.

Masks stay on the model's device, so that a step of generation never waits for a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Ids
from circuit_probe.inputs.prompts.score_targets import real_positions

T = TypeVar("T")


@dataclass(eq=False)
class PromptRows:
    """The prompts that a batch's rows began with, before any token was generated."""

    real: Bool[Tensor, "batch column"]
    tokens: Int[Tensor, "batch column"] | None
    """`None` where the model was given embeddings."""
    prompt_index: Sequence[int] | None = None
    """In one of our own batches, which of the caller's prompts each row is."""
    copies: int = 1
    """In how many neighbouring rows `generate` has put each prompt, as for its beams."""
    has_mask: bool = True
    """False where the model was given none, so that any padding counts as tokens."""
    caller: Literal["analysis", "cp.generate", "generate", "user"] = "analysis"
    """Who made the forward pass. The first two cut the user's prompts into batches of their own."""
    _derived: dict[Hashable, object] = field(default_factory=dict)

    @property
    def is_generating(self) -> bool:
        return self.caller in ("cp.generate", "generate")

    def ids(self) -> list[Ids]:
        """Each prompt's ids, without padding."""
        if self.tokens is None:
            raise InputError(
                "The prompt's token ids are needed here, but the model was given embeddings, or "
                "only the part of the prompt that was not cached. Pass it all of the ids."
            )
        tokens, real = self.tokens.cpu().numpy(), self.real.cpu().numpy()
        return [row[kept].astype(np.int32) for row, kept in zip(tokens, real, strict=True)]

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` works out from these prompts, kept for every step that continues them."""
        if key not in self._derived:
            self._derived[key] = make()
        return cast(T, self._derived[key])


@dataclass(eq=False)
class RowPositions:
    """The real tokens of each row, and their positions, in one forward pass."""

    real: Bool[Tensor, "batch column"]
    """Over the cached columns and the new ones."""
    n_new: int
    tokens: Int[Tensor, "batch new"] | None
    known_prompt: PromptRows | None
    """`None` where the pass continues a cache that was filled or changed out of our sight."""
    logits_at: Tensor | None = None
    """In one of our own runs, the tokens whose logits are read, as `session.run` takes them."""

    @classmethod
    def of_batch(
        cls,
        tokens: Int[Tensor, "batch pos"],
        mask: Bool[Tensor, "batch pos"] | None = None,
        prompt_index: Sequence[int] | None = None,
        logits_at: Tensor | None = None,
    ) -> RowPositions:
        """For one of our own runs, in which each row is a whole prompt."""
        real = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
        return cls(real, tokens.shape[1], tokens, PromptRows(real, tokens, prompt_index), logits_at)

    @property
    def prompt(self) -> PromptRows:
        if self.known_prompt is None:
            raise InputError(
                "This forward pass continues a cache that was filled outside the block, copied or "
                "reordered, so its prompt is unknown. For an edit, pass prompt_length."
            )
        return self.known_prompt

    @cached_property
    def positions(self) -> Int[Tensor, "batch column"]:
        """−1 on padding."""
        return real_positions(self.real).masked_fill(~self.real, -1)

    def counts(self) -> list[list[int]]:
        """How many of each row's tokens are cached, can change a result, and are there in all.

        None after the last whose logits are read can change a result.
        """
        read = self.real
        if self.logits_at is not None:
            read = self.real.new_zeros(self.real.shape)
            read.view(-1)[self.logits_at.flatten().to(read.device)] = True
        n_cached, n_measured = self.real[:, : -self.n_new].sum(1), read * (self.positions + 1)
        return torch.stack([n_cached, n_measured.amax(1), self.real.sum(1)], dim=1).tolist()

    def of(self, width: int) -> Int[Tensor, "batch width"]:
        """The positions along an activation with so many columns; −1 where there is no token.

        Most activations have the new columns. Keys and values have cached ones too: all of them,
        or only the last under a sliding window, or in a static cache all and then empty slots.
        """
        spare = width - self.real.shape[1]
        return (
            F.pad(self.positions, (0, spare), value=-1) if spare > 0 else self.positions[:, -width:]
        )
