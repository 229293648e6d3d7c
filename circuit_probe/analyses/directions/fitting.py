"""From the activations of two sets to a direction, and how well it tells them apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from circuit_probe.analyses.directions.sets import Samples

Activations: TypeAlias = Float[np.ndarray, "prompt width"]
Vector: TypeAlias = Float[np.ndarray, "width"]
Fit: TypeAlias = Callable[[Activations, Bool[np.ndarray, "prompt"]], Vector]
"""From some prompts' activations, and which of them are the first set's, to a direction."""

_SHUFFLES = 5
_ROUNDING = 1e-3
"""A part of the differences that is this small, as a share of them, is taken to be rounding."""


def mean_difference(x: Activations, is_first: Bool[np.ndarray, "prompt"]) -> Vector:
    """The first set's mean minus the second's. It is exactly zero if no activation differs."""
    x = x.astype(np.float64) - x[0]
    return x[is_first].mean(0) - x[~is_first].mean(0)


def logistic(x: Activations, is_first: Bool[np.ndarray, "prompt"]) -> Vector:
    """A linear probe's direction, as long as the sets' means differ along it."""
    from sklearn.linear_model import LogisticRegression  # Slow to import.

    # One scale for all coordinates, since the stream's axes have no meaning of their own.
    x = x.astype(np.float64) - x[0]
    scaled = (x - x.mean(0)) / (np.sqrt(x.var(0).mean()) or 1)
    probe = LogisticRegression(class_weight="balanced", max_iter=1000).fit(scaled, is_first)
    unit = unit_vector(probe.coef_[0])
    return unit * (unit @ mean_difference(x, is_first))


def singular(x: Activations, is_first: Bool[np.ndarray, "prompt"]) -> Vector:
    """The axis along which twins differ most, as long as they do on average.

    The rows are some pairs' clean prompts, and then their corrupt ones. `is_first` only gives the
    sign.
    """
    differences = np.subtract(*np.split(x.astype(np.float64), 2))
    unit = np.linalg.svd(differences, full_matrices=False)[2][0]
    backwards = is_first.any() and unit @ mean_difference(x, is_first) < 0
    return unit * np.abs(differences @ unit).mean() * (-1 if backwards else 1)


def cancels(differences: Float[np.ndarray, "pair width"], halves: Int[np.ndarray, "pair"]) -> bool:
    """Whether pairs lie along the other half's mean no more often than chance allows.

    A large difference that goes both ways, such as the letter of a multiple-choice answer, can hide
    a small one that goes one way. So this must hold without the largest axis too.
    """
    axis = np.linalg.svd(differences, full_matrices=False)[2][0]
    rest = differences - np.outer(differences @ axis, axis)
    has_more = np.linalg.norm(rest) > _ROUNDING * np.linalg.norm(differences)
    hidden = has_more and _agree(rest, halves)
    return bool(differences.any()) and not (_agree(differences, halves) or hidden)


def _agree(differences: Float[np.ndarray, "pair width"], halves: Int[np.ndarray, "pair"]) -> bool:
    means = np.stack([differences[halves != half].mean(0) for half in (0, 1)])
    along = np.einsum("pw,pw->p", differences, means[halves])
    along = along[along != 0]
    # Two standard errors of one half. A few pairs that all agree are believed too.
    return bool(len(along) and (along > 0).mean() >= min(1, 0.5 + np.sqrt(2 / len(along))))


def accuracy(
    x: Activations, samples: Samples, halves: Int[np.ndarray, "prompt"], vectors: Sequence[Vector]
) -> tuple[float, float]:
    """Of a threshold midway between the sets, with both weighted equally, and its standard error.

    Each half is tested with its own vector and a threshold, which come from the other half. The
    two tests err together, so the standard error is that of one.
    """
    tests = []
    for half, vector in enumerate(vectors):
        along, fitted = (x.astype(np.float64) - x[0]) @ vector, halves == 1 - half
        middle = np.mean([along[fitted & (samples.is_first == side)].mean() for side in (0, 1)])
        tests.append(samples.gap((along > middle).astype(float), halves == half))
    called_first_more_often, sem = np.mean(tests, 0)
    return 0.5 + called_first_more_often / 2, sem / 2


def shuffled_accuracy(
    x: Activations, samples: Samples, halves: Int[np.ndarray, "prompt"], fit: Fit, seed: int
) -> float:
    """`accuracy` when the labels are dealt at random within each half: what chance gives."""
    draw, order, found = (
        np.random.default_rng(seed),
        np.lexsort((samples.is_first, samples.rank)),
        [],
    )
    for _ in range(_SHUFFLES):
        labels = samples.is_first.copy()
        for half in (0, 1):
            own = order[halves[order] == half]
            labels[own] = draw.permutation(labels[own])
        vectors = for_each_half(fit, x, labels, halves)
        found.append(accuracy(x, replace(samples, is_first=labels), halves, vectors)[0])
    return float(np.mean(found))


def for_each_half(
    fit: Fit,
    x: Activations,
    is_first: Bool[np.ndarray, "prompt"],
    halves: Int[np.ndarray, "prompt"],
) -> list[Vector]:
    """The vector that each half is tested with, which is fitted on the other."""
    return [fit(x[halves == 1 - half], is_first[halves == 1 - half]) for half in (0, 1)]


def with_control(
    vectors: Float[np.ndarray, "row width"], seeds: Sequence[Sequence[int]]
) -> tuple[Float[np.ndarray, "row width"], Float[np.ndarray, "row width"]]:
    """The vectors, and for each a random one of its length, which is drawn from its own seed."""
    drawn = np.stack([np.random.default_rng(seed).normal(size=vectors.shape[1]) for seed in seeds])
    return vectors, unit_vector(drawn) * np.linalg.norm(vectors, axis=1, keepdims=True)


def unit_vector(x: Float[np.ndarray, "... width"]) -> Float[np.ndarray, "... width"]:
    """Zero stays zero."""
    return x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-300)
