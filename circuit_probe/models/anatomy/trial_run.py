"""The trial run: a forward pass on a few tokens, from which a model's parts are found."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor

from circuit_probe.errors import UnsupportedModelError, warn
from circuit_probe.models.adapters.base import TRIAL_LENGTH, Adapter
from circuit_probe.models.hooks.changes import Changes, this_thread
from circuit_probe.models.hooks.precision import Precision
from circuit_probe.models.hooks.stored_weights import devices_of

T = TypeVar("T")

_ROWS = [[1, 2, 3, 4, 2, 5, 3], [1, 2, 3, 4, 5, 3, 1]]
N_SHARED = 4
"""The two rows start with this many tokens in common, where a causal model's outputs agree."""


class TrialRun:
    """Runs the bare model: in at least float32, and without the user's hooks or edits."""

    def __init__(self, adapter: Adapter, dtype: torch.dtype) -> None:
        self.adapter, self.dtype = adapter, torch.promote_types(dtype, torch.float32)
        self.modules = adapter.modules
        self.facts: dict[str, Any] = {}
        """What `find_attention.remembered` keeps about this model from call to call."""
        self.precision = Precision(self.modules, self.dtype)
        if any(module.weight.dtype == torch.int8 for module in self.precision.quantised):
            warn(
                f"{adapter.name} is an 8-bit model. Its own forward pass also rounds activations, "
                "differently in each batch. Analyses use its weights without that rounding, so "
                "their numbers differ a little from its own output."
            )
        if next(adapter.network.parameters(), None) is None:
            raise UnsupportedModelError(f"{adapter.name} has no weights, so it is not a model.")
        first = [] if adapter.embed is None else list(adapter.embed.modules())
        self.device = (devices_of(first) or devices_of(self.modules) or [torch.device("cpu")])[0]

    @property
    def tokens(self) -> Int[Tensor, "2 pos"]:
        table = None if self.adapter.embed is None else next(self.adapter.embed.parameters(), None)
        rows = TRIAL_LENGTH if table is None else len(table)
        return torch.tensor(_ROWS, device=self.device)[:, : self.adapter.n_ctx] % rows

    def hush(self, changes: Changes) -> None:
        """Turn off the user's hooks and edits, until `changes` is undone."""
        changes.set(this_thread, "in_trial", True)
        changes.wrap_hooks(self.modules, lambda *_: None)
        self.adapter.prepare(changes, self.dtype)

    def quietly(self, work: Callable[[], T]) -> T:
        """Do some work on the bare model."""
        with Changes() as changes:
            self.hush(changes)
            self.precision.apply(changes)
            return work()

    def refusal(self, cause: str, part: str | None = None) -> UnsupportedModelError:
        """The error for this model. `part` is what `cp.name_parts` could name to overcome it."""
        return UnsupportedModelError(f"{self.adapter.name} {cause}.{self.adapter.advice(part)}")


def differ(found: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Whether two tensors differ by more than this share of the largest expected entry.

    NaN does not count as a difference: the analysis that meets it names its layer.
    """
    if found.numel() != expected.numel():
        return True
    gap = (found.reshape(expected.shape).to(expected) - expected).abs().max()
    return bool(gap > tolerance * expected.abs().max() + 1e-12)
