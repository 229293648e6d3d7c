"""Effects as shares of the gap between the clean and the corrupt metric, with standard errors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.inputs.prompts.batches import Ids

Groups = Int[np.ndarray, "pair"]


def group_pairs(clean: list[Ids], corrupt: list[Ids]) -> tuple[Groups, int]:
    """Number each pair's group from 0, and count the pairs that are not copies.

    Pairs that share a prompt, on either side, are one group. That can chain most of a task
    together, as when all have one corrupt prompt, and leave nothing to compare. Then a group is
    the pairs that share a clean prompt; and if there is only one of those, a pair and its copies.
    """
    from scipy.sparse import coo_array  # Slow to import.
    from scipy.sparse.csgraph import connected_components

    numbers: dict[bytes, int] = {}
    pairs = np.array(
        [
            [numbers.setdefault(np.asarray(ids, np.int64).tobytes(), len(numbers)) for ids in pair]
            for pair in zip(clean, corrupt, strict=True)
        ]
    )
    distinct, copy_of = np.unique(pairs, axis=0, return_inverse=True)
    links = coo_array((np.ones(len(distinct)), distinct.T), shape=(len(numbers),) * 2)
    groups = connected_components(links, directed=False)[1][distinct[:, 0]]
    if 2 * np.bincount(groups).max() > len(distinct):
        groups = distinct[:, 0] if np.ptp(distinct[:, 0]) else np.arange(len(distinct))
    return np.unique(groups, return_inverse=True)[1][copy_of.ravel()], len(distinct)


class Shares:
    """The mean change over the mean gap, kept as running sums, so that batching changes nothing.

    The standard error is the delta method's, which allows for the gap being an estimate too. Its
    samples are the `groups` of pairs, so pairs that share a prompt count as one.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._unseen = np.bincount(groups)
        """For each group, how many of its pairs are still to come."""
        self._waiting: dict[int, tuple[Tensor, ...]] = {}
        """The summed changes, gaps and counts of each group that has pairs still to come."""
        self._n = self._gap = self._gap_squared = torch.zeros((), dtype=torch.float64)
        self._sums = torch.zeros((), dtype=torch.float64)
        """Three running sums over the groups: change, change squared, and change times gap."""

    def add(
        self,
        changes: Float[Tensor, "... pair"],
        gaps: Float[Tensor, "pair"],
        pairs: Sequence[int],
        counted: Bool[Tensor, "... pair"] | None = None,
    ) -> None:
        """`pairs` says which of the task's these are. Read the results after adding them all.

        A pair that is not `counted` has no change. It is left out of that share, with its gap.
        """
        counts = torch.ones_like(gaps) if counted is None else counted.to(gaps)
        columns = (changes, gaps * counts, counts)
        if len(self._unseen) == len(self._groups):  # Each pair is a group of its own.
            self._count(*columns)
            return
        for column, group in enumerate(self._groups[list(pairs)].tolist()):
            sums = zip(self._waiting.get(group, (gaps.new_zeros(()),) * 3), columns, strict=True)
            self._waiting[group] = tuple(total + x[..., column] for total, x in sums)
            self._unseen[group] -= 1
        self._finish([group for group in self._waiting if not self._unseen[group]])

    @property
    def mean(self) -> Float[Tensor, "..."]:
        self._finish(list(self._waiting))
        return self._sums[0] / self._gap + 0.0  # Adding zero turns −0 into 0.

    @property
    def sem(self) -> Float[Tensor, "..."]:
        mean, (_, squared, with_gap) = self.mean, self._sums
        spread = squared - 2 * mean * with_gap + mean**2 * self._gap_squared
        sem = (spread.clamp(min=0) * self._n / (self._n - 1)).sqrt() / self._gap.abs()
        return sem.where(self._n > 1, torch.nan)

    def columns(self, name: str = "effect") -> dict[str, Tensor]:
        return {name: self.mean.flatten(), f"{name}_sem": self.sem.flatten()}

    def _finish(self, groups: list[int]) -> None:
        if groups:
            columns = zip(*map(self._waiting.pop, groups), strict=True)
            self._count(*(torch.stack(each, -1) for each in columns))

    def _count(self, changes: Float[Tensor, "... group"], gaps: Tensor, counts: Tensor) -> None:
        self._n = self._n + (counts > 0).sum(-1)
        self._gap = self._gap + gaps.sum(-1)
        self._gap_squared = self._gap_squared + gaps.square().sum(-1)
        sums = [changes.sum(-1), changes.square().sum(-1), (changes * gaps).sum(-1)]
        self._sums = self._sums + torch.stack(sums)
