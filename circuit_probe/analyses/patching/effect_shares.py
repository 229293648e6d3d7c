"""Effects as shares of the gap between the clean and the corrupt metric, with standard errors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.patching.pair_groups import Groups


class Shares:
    """The mean change over the mean gap, kept as running sums, so that batching changes nothing.

    The standard error is the delta method's, which allows for the gap being an estimate too. Its
    samples are the `groups` of pairs, so pairs that share a prompt count as one.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._unseen = np.bincount(groups)
        """For each group, how many of its pairs are still to come."""
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}
        """The summed changes and gaps of each group that has pairs still to come."""
        self._n, self._gap, self._gap_squared = 0, 0.0, 0.0
        self._sums = torch.zeros((), dtype=torch.float64)
        """Three running sums over the groups: change, change squared, and change times gap."""

    def add(
        self, changes: Float[Tensor, "... pair"], gaps: Float[Tensor, "pair"], pairs: Sequence[int]
    ) -> None:
        """`pairs` says which of the task's these are. Read the results after adding them all."""
        if len(self._unseen) == len(self._groups):  # Each pair is a group of its own.
            self._count(changes, gaps)
            return
        for column, group in enumerate(self._groups[list(pairs)].tolist()):
            change, gap = self._waiting.get(group, (0, 0))
            self._waiting[group] = (change + changes[..., column], gap + gaps[column])
            self._unseen[group] -= 1
        self._finish([group for group in self._waiting if not self._unseen[group]])

    @property
    def mean(self) -> Float[Tensor, "..."]:
        self._finish(list(self._waiting))
        return self._sums[0] / self._gap + 0.0  # Adding zero turns −0 into 0.

    @property
    def sem(self) -> Float[Tensor, "..."]:
        mean = self.mean
        if self._n < 2:
            return torch.full_like(mean, torch.nan)
        _, squared, with_gap = self._sums
        spread = squared - 2 * mean * with_gap + mean**2 * self._gap_squared
        return (spread.clamp(min=0) * self._n / (self._n - 1)).sqrt() / abs(self._gap)

    def columns(self, name: str = "effect") -> dict[str, Tensor]:
        return {name: self.mean.flatten(), f"{name}_sem": self.sem.flatten()}

    def _finish(self, groups: list[int]) -> None:
        if groups:
            changes, gaps = zip(*map(self._waiting.pop, groups), strict=True)
            self._count(torch.stack(changes, -1), torch.stack(gaps))

    def _count(self, changes: Float[Tensor, "... group"], gaps: Float[Tensor, "group"]) -> None:
        self._n += len(gaps)
        self._gap += float(gaps.sum())
        self._gap_squared += float(gaps @ gaps)
        sums = [changes.sum(-1), changes.square().sum(-1), changes @ gaps]
        self._sums = self._sums + torch.stack(sums)
