"""Effects as shares of the gap between the clean and the corrupt metric, with standard errors."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor


class Shares:
    """The mean change over the mean gap, kept as running sums, so that batching changes nothing.

    The standard error is the delta method's, which allows for the gap being an estimate too.
    """

    def __init__(self) -> None:
        self._n, self._gap, self._gap_squared = 0, 0.0, 0.0
        self._sums = torch.zeros((), dtype=torch.float64)
        """Of the changes, of their squares, and of their products with the gaps."""

    def add(self, changes: Float[Tensor, "... pair"], gaps: Float[Tensor, "pair"]) -> None:
        self._n += len(gaps)
        self._gap += float(gaps.sum())
        self._gap_squared += float(gaps @ gaps)
        sums = [changes.sum(-1), changes.square().sum(-1), changes @ gaps]
        self._sums = self._sums + torch.stack(sums)

    @property
    def mean(self) -> Float[Tensor, "..."]:
        return self._sums[0] / self._gap + 0.0  # Adding zero turns −0 into 0.

    @property
    def sem(self) -> Float[Tensor, "..."]:
        _, squared, with_gap = self._sums
        if self._n < 2:
            return torch.full_like(squared, torch.nan)
        spread = squared - 2 * self.mean * with_gap + self.mean**2 * self._gap_squared
        return (spread.clamp(min=0) * self._n / (self._n - 1)).sqrt() / abs(self._gap)

    def columns(self, name: str = "effect") -> dict[str, Tensor]:
        return {name: self.mean.flatten(), f"{name}_sem": self.sem.flatten()}
