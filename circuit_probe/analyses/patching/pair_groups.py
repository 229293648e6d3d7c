"""Which pairs of a task are not independent samples, because they share a prompt."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from circuit_probe.inputs.prompts.batches import Ids

Groups = Int[np.ndarray, "pair"]


def group_pairs(clean: list[Ids], corrupt: list[Ids]) -> tuple[Groups, int]:
    """Number each pair's group from 0, and count the pairs that are not copies.

    Pairs that share a prompt, on either side, are one group. That can chain most of a task
    together, as when all have one corrupt prompt, and leave nothing to compare. Then a group is
    the pairs that share a clean prompt; and if there is only one of those, a pair and its copies.
    """
    numbers: dict[bytes, int] = {}
    pairs = np.array(
        [
            [numbers.setdefault(np.asarray(ids, np.int64).tobytes(), len(numbers)) for ids in pair]
            for pair in zip(clean, corrupt, strict=True)
        ]
    )
    distinct, copy_of = np.unique(pairs, axis=0, return_inverse=True)
    groups = _linked(distinct, len(numbers))
    if 2 * np.bincount(groups).max() > len(distinct):
        groups = distinct[:, 0] if np.ptp(distinct[:, 0]) else np.arange(len(distinct))
    return np.unique(groups, return_inverse=True)[1][copy_of.ravel()], len(distinct)


def _linked(pairs: Int[np.ndarray, "pair 2"], n_prompts: int) -> Groups:
    """For each pair, one prompt that stands for all that it is linked to (a union-find)."""
    parent = list(range(n_prompts))

    def root(prompt: int) -> int:
        while parent[prompt] != prompt:
            parent[prompt] = parent[parent[prompt]]
            prompt = parent[prompt]
        return prompt

    for first, second in pairs.tolist():
        low, high = sorted((root(first), root(second)))
        parent[high] = low
    return np.array([root(first) for first in pairs[:, 0].tolist()])
