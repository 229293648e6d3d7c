"""Controls for an ablation: random sets of other heads, as many in each layer."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import numpy as np

from circuit_probe.errors import warn
from circuit_probe.labels import Head, by_layer
from circuit_probe.tables import mean_and_sem

Group = tuple[Head, ...]
"""Heads that are ablated together, in order."""


def draw_controls(
    heads: Sequence[Head], busy: Collection[Head], n_heads: int, count: int, seed: int
) -> list[Group]:
    """`count` different sets, or all that there are. A layer with too few gives all that it has."""
    random = np.random.RandomState(seed % 2**32)
    sizes = {layer: len(chosen) for layer, chosen in by_layer(heads).items()}
    free = {i: {Head(i, head) for head in range(n_heads)}.difference(busy) for i in sizes}
    possible = math.prod(max(1, math.comb(len(free[i]), size)) for i, size in sizes.items())

    def draw(layer: int) -> list[Head]:
        shuffled = (Head(layer, int(head)) for head in random.permutation(n_heads))
        return [head for head in shuffled if head in free[layer]][: sizes[layer]]

    # A set that came up twice would lower the p-value, and add no evidence.
    found: dict[Group, None] = {}
    while len(found) < min(count, possible):
        found[tuple(sorted(chain(*map(draw, sizes))))] = None
    return [group for group in found if group]


def controls_for(groups: Sequence[Group], n_heads: int, count: int, seed: int) -> list[list[Group]]:
    """Each group's controls, with a warning if they are not all that was asked for."""
    drawn = [draw_controls(group, group, n_heads, count, seed) for group in groups]
    group, fewest = min(zip(groups, drawn, strict=True), key=lambda pair: len(pair[1]))
    if count and _size(fewest) < len(group):
        warn(
            f"The controls cannot match the {len(group)} ablated head(s) in number: their layers "
            f"have only {_size(fewest)} other(s) to take. So p_value is NaN. Ablate at most half "
            "of a layer's heads."
        )
    elif len(fewest) < count:
        warn(
            f"Only {len(fewest)} different control(s) exist, so all were used in place of {count}, "
            f"and p_value cannot be below {1 / (1 + len(fewest)):.2g}."
        )
    return drawn


def against_controls(
    group: Group, controls: Sequence[Group], changes: Mapping[Group, np.ndarray]
) -> dict[str, np.ndarray]:
    """A control counts against the heads if it changes the loss as much, up or down."""
    own = changes[group]
    others = np.array([changes[control] for control in controls]).reshape(-1, len(own))
    mean, sem, count = mean_and_sem(others)
    p_value = (1 + (abs(others) >= abs(own)).sum(0)) / (1 + len(controls))
    return {
        "control_mean": mean,
        "control_sd": sem * np.sqrt(count),
        "p_value": np.where(np.isnan(own) | (_size(controls) < len(group)), np.nan, p_value),
        "n_controls": np.full(len(own), len(controls)),
        "control_size": np.full(len(own), _size(controls)),
    }


def _size(controls: Sequence[Group]) -> int:
    return len(controls[0]) if controls else 0
