"""Small forward passes of the bare model, from which its parts are found and checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from jaxtyping import Int
from torch import Tensor

from circuit_probe.adapters.base import TRIAL_LENGTH, Adapter
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.hooks.changes import Changes, this_thread
from circuit_probe.hooks.precision import Precision

T = TypeVar("T")

_ROWS = [[1, 2, 3, 4, 2, 5, 3], [1, 2, 3, 4, 5, 3, 1]]
SHARED = 4
"""The rows agree on `SHARED` tokens, so a causal model's outputs do too."""


class TrialRun:
    """Runs the bare model: in full precision, and unseen by the user's hooks."""

    def __init__(self, adapter: Adapter, dtype: torch.dtype) -> None:
        self.adapter, self.dtype = adapter, torch.promote_types(dtype, torch.float32)
        self.modules = list(dict.fromkeys([*adapter.model.modules(), *adapter.network.modules()]))
        self.precision = Precision(adapter.network, self.dtype)
        weights = [*(adapter.embed or adapter.network).parameters(), *adapter.network.parameters()]
        if not weights:
            raise UnsupportedModelError(f"{adapter.name} has no weights, so it is not a model.")
        self.device = next((w.device for w in weights if not w.is_meta), torch.device("cpu"))

    @property
    def tokens(self) -> Int[Tensor, "2 pos"]:
        table = None if self.adapter.embed is None else next(self.adapter.embed.parameters(), None)
        rows = TRIAL_LENGTH if table is None else len(table)
        return torch.tensor(_ROWS, device=self.device)[:, : self.adapter.n_ctx] % rows

    def hush(self, changes: Changes) -> None:
        changes.set(this_thread, "in_trial", True)
        changes.wrap_hooks(iter(self.modules), lambda *_: None)
        self.adapter.prepare(changes, self.dtype)

    def quietly(self, work: Callable[[], T]) -> T:
        with Changes() as changes:
            self.hush(changes)
            self.precision.apply(changes)
            return work()

    def refusal(self, cause: str, part: str | None = None) -> UnsupportedModelError:
        """`part` is what the user could name to overcome it."""
        return UnsupportedModelError(f"{self.adapter.name} {cause}.{self.adapter.advice(part)}")


def differ(found: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Whether they are further apart than rounding explains. NaN is reported where it is met."""
    if found.numel() != expected.numel():
        return True
    gap = (found.reshape(expected.shape).to(expected) - expected).abs().max()
    return bool(gap > tolerance * expected.abs().max() + 1e-12)
