"""Effects as shares of the gap, in running sums, so that any batching gives the same result."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


class Shares:
    """The mean change over the mean gap. Its standard error allows for both being estimates."""

    def __init__(self) -> None:
        self._n, self._gap, self._gap_squared = 0, 0.0, 0.0
        self._sums: Any = 0

    def add(self, changes: Float[Tensor, "... pair"], gaps: Float[Tensor, "pair"]) -> None:
        self._n += len(gaps)
        self._gap += float(gaps.sum())
        self._gap_squared += float(gaps @ gaps)
        sums = [changes.sum(-1), changes.square().sum(-1), changes @ gaps]
        self._sums = self._sums + torch.stack(sums)

    @property
    def mean(self) -> Float[Tensor, "..."]:
        return self._sums[0] / self._gap + 0.0  # Not −0.

    @property
    def sem(self) -> Float[Tensor, "..."]:
        _, squared, with_gap = self._sums
        if self._n < 2:
            return torch.full_like(squared, torch.nan)
        spread = squared - 2 * self.mean * with_gap + self.mean**2 * self._gap_squared
        return (spread.clamp(min=0) * self._n / (self._n - 1)).sqrt() / abs(self._gap)

    def columns(self, name: str = "effect") -> dict[str, Tensor]:
        return {name: self.mean.flatten(), f"{name}_sem": self.sem.flatten()}
