"""Choosing the tensor that a dictionary was trained on, by trying it on each that could be meant.

One way to feed it is a *reading*. What its config says is believed, unless it explains another
reading clearly better. Where the config leaves several open, one must be clearly the best.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.errors import InputError, first_line
from circuit_probe.models.dictionaries.coders import WeightsCoder
from circuit_probe.models.dictionaries.dictionary import Dictionary

Rows: TypeAlias = Float[Tensor, "token width"]

LEAST_EXPLAINED = 0.1
"""Under this share of the variance, a fit is no evidence of what it was trained on."""
_SETTLES, _OVERRULES = 0.9, 0.7
"""The share of another's error that a reading may have, to settle a doubt or overrule a config."""
_ALIKE = 0.1
"""Between readings whose features differ by less than this share, the choice matters little."""
_ROUNDING = 0.02
"""How far a token's features may move with the size of the batch, in half precision."""
_HUGE = 4
"""A token this many times as far out as the median one, such as a document break, is left out."""


@dataclass(frozen=True)
class Reading:
    """`dictionary` encodes `x`, and should give back `target`."""

    dictionary: Dictionary
    x: Rows
    target: Rows
    name: str
    expected: bool = True
    """Whether it agrees with all that the config, or the user, says."""
    usable: bool = True
    """Whether the place's features can be computed from this tensor."""
    ignores_means: bool = False
    """Whether it is judged without each token's mean, as the centred reading beside it is."""

    def varied(self, how: str, *, expected: bool, usable: bool = True, **tensors: Rows) -> Reading:
        flags = {"expected": self.expected and expected, "usable": self.usable and usable}
        return replace(self, name=f"{self.name} {how}", **flags, **tensors)  # type: ignore[arg-type]

    def using(self, **settings: object) -> Reading:
        return replace(self, dictionary=replace(self.dictionary, **settings))  # type: ignore[arg-type]

    @cached_property
    def result(self) -> tuple[Rows, Rows]:
        """The features of a few tokens, and the output for all."""
        dictionary, x, target = self.dictionary, self.x.to(self.target.device), self.target
        try:
            features = dictionary.encode(x)
            alone = torch.cat([dictionary.encode(x[:1]), dictionary.encode(x[-1:])])
            dictionary.change(features[:1], features[:1], x[:1])
            output = dictionary.decode(features, x)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise InputError(
                f"it failed on rows that are {x.shape[1]:,} wide, as that place is: "
                f"{first_line(error)}"
            ) from error
        if output.shape != target.shape:
            raise InputError(
                f"its decode gives rows that are {output.shape[1]:,} wide, but that place is "
                f"{target.shape[1]:,} wide."
            )
        if self.expected and not output.isfinite().all():
            raise InputError("it gives NaN or infinite numbers.")
        together, is_ours = features[[0, -1]], isinstance(dictionary.coder, WeightsCoder)
        if not is_ours and (alone - together).norm() > _ROUNDING * together.norm():
            raise InputError(
                "a token's features depend on the other tokens in the batch, or on chance. Put it "
                "in eval mode; or if it is a BatchTopK, give the folder from save_inference_model."
            )
        return features[:: -(-len(x) // 64)].clone(), output

    @cached_property
    def explained(self) -> float:
        return self.variance_share(self.dictionary.centred or self.ignores_means)

    def variance_share(self, centred: bool) -> float:
        """The share of the target's variance that the output gives back, on ordinary tokens."""
        target, error = self.target.cpu(), (self.target - self.result[1]).cpu()
        if centred:
            target, error = (each - each.mean(1, keepdim=True) for each in (target, error))
        distance = (target - target.median(0).values).norm(dim=1)
        ordinary = distance <= (_HUGE * float(distance.median()) or torch.inf)
        target, error = target[ordinary], error[ordinary]
        share = 1 - error.square().sum() / (target - target.mean(0)).square().sum()
        return float(share.nan_to_num(-torch.inf, neginf=-torch.inf))

    @property
    def keeps_means(self) -> bool:
        """Whether it gives back each token's mean, as none that was trained centred can."""
        means = self.target.mean(1)
        return bool((means - self.result[1].mean(1)).abs().median() < means.abs().median() / 2)

    def beats(self, other: Reading, share: float = _SETTLES) -> bool:
        clearly = 1 - self.explained < share * (1 - other.explained) - 1e-4
        return clearly and self.explained >= LEAST_EXPLAINED

    def is_like(self, other: Reading) -> bool:
        mine, theirs = self.result[0], other.result[0]
        return bool((mine - theirs).norm() <= _ALIKE * mine.norm())

    def __str__(self) -> str:
        return f"{self.explained:.0%} {self.name}"


def choose(readings: Sequence[Reading], advice: str) -> Dictionary:
    """The dictionary of the right reading. `advice` says how the user can settle a doubt."""
    expected = [each for each in readings if each.expected]
    best = max(expected, key=lambda each: each.explained)
    rival = max(readings, key=lambda each: each.explained)
    if rival.beats(best, _OVERRULES):
        best = rival
    elif close := [each for each in expected if not (best.beats(each) or best.is_like(each))]:
        raise InputError(
            f"it is unclear what it was trained on: it explains {best}, and {close[0]}. {advice}"
        )
    elif not best.usable:  # One that can be used may be as good, with the same features.
        alike = (each for each in expected if best.is_like(each) and not best.beats(each))
        best = next((each for each in alike if each.usable), best)
    if not best.usable:
        raise InputError(
            f"it was trained on another tensor: it explains {best}, but only {readings[0]}. A "
            "dictionary must describe its place itself, and a transcoder must read what its MLP "
            f"does. Is this one meant for that place? {advice}"
        )
    found, n_features = best.dictionary, best.result[0].shape[1]
    explained = best.variance_share(found.centred)
    return replace(found, n_features=n_features, explained_variance=explained)
