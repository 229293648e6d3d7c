"""A dictionary at one place of a model, and a model that carries some.

A dictionary writes an activation as a sum of a few learned directions, called features, and an
error. A *sparse autoencoder* finds the features from that activation itself. A *transcoder* finds
the features of what an MLP writes from what the MLP reads.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.labels import Place
from circuit_probe.models.dictionaries.coders import Coder, Features, Input, Output

_GIVE_THE_MODEL_BACK = {
    *("to", "cpu", "cuda", "float", "double", "half", "bfloat16"),
    *("eval", "train", "requires_grad_"),
}
"""Methods of a module, after which `model = model.to(device)` must still have its features."""


@dataclass(frozen=True, eq=False)
class Dictionary:
    """Its methods take `x`, the activation that it reads, as the model has it."""

    place: Place
    coder: Coder = field(repr=False)
    is_transcoder: bool = False
    centred: bool = False
    """Whether it was trained on activations from which each token's mean had been subtracted."""
    undone_norm: tuple[Float[Tensor, "d_in"], Float[Tensor, "d_in"]] | None = field(
        default=None, repr=False
    )
    """The gain and bias of the MLP's norm, for a transcoder that reads from before them."""
    multiplier: float = 1.0
    """The place is this many times the tensor that it was trained to give, as in Granite."""
    source: str = ""
    """Its folder or hub name, or the class of the object that it came from."""
    n_features: int = 0
    explained_variance: float = float("nan")
    """The share of the activation's variance that it gave back, on the text of its check."""

    def note(self) -> dict[str, object]:
        """For a table's `attrs`, since a feature's number means nothing without its dictionary."""
        kept = ("source", "n_features", "is_transcoder", "centred", "explained_variance")
        return {"place": self.place.label} | {name: getattr(self, name) for name in kept}

    def encode(self, x: Input) -> Features:
        return self.coder.encode(self._as_trained(x))

    def decode(self, features: Features, x: Input) -> Output:
        """Affine in the features. `x` gives a skip connection its input, and a token its scale."""
        x = self._as_trained(x)
        return self._scaled(self.coder.decode(features.to(x.dtype), x))

    def change(self, new: Features, old: Features, x: Input) -> Output:
        """`decode(new, x) − decode(old, x)`, which is exactly zero where they are equal."""
        return self._scaled(self.coder.change(new, old, self._as_trained(x)))

    def _scaled(self, output: Output) -> Output:
        return output if self.multiplier == 1 else output * self.multiplier

    def _as_trained(self, x: Input) -> Input:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.undone_norm is not None:
            gain, bias = (each.to(x.device, x.dtype) for each in self.undone_norm)
            return (x - bias) / gain.masked_fill(gain == 0, 1)
        if self.is_transcoder:  # Centring and a multiplier change only what its MLP writes.
            return x
        x = x if self.multiplier == 1 else x / self.multiplier
        return x - x.mean(-1, keepdim=True) if self.centred else x


class ModelWithFeatures:
    """What `cp.with_features` gives: a model, and its dictionaries. Pass it wherever a model goes.

    Calling it calls the model, and its other attributes, such as `generate`, are the model's.

    Attributes:
        original: The model itself, which is not changed.
        dictionaries: One for each place. Each has `place`, `source`, `n_features`,
            `is_transcoder` and `explained_variance`.

    Example:
        >>> from types import SimpleNamespace
        >>> axes = SimpleNamespace(encode=lambda x: x, decode=lambda features: features)
        >>> model = cp.with_features("wired-2l", {"L1": axes})
        >>> model.dictionaries[0].n_features == model.cfg.d_model
        True
    """

    original: Any
    dictionaries: tuple[Dictionary, ...]

    def __init__(self, original: Any, dictionaries: tuple[Dictionary, ...]) -> None:
        vars(self).update(original=original, dictionaries=dictionaries)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Copying and pickling look for special methods, before there is an `original` to ask.
        if name == "original" or name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.original, name)
        if name not in _GIVE_THE_MODEL_BACK:
            return found
        return lambda *args, **kwargs: ModelWithFeatures(found(*args, **kwargs), self.dictionaries)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.original, name, value)

    def __repr__(self) -> str:
        lines = [
            f"  {each.place.label}.F: {each.n_features:,} features of a "
            f"{'transcoder' if each.is_transcoder else 'sparse autoencoder'}, which explain "
            f"{each.explained_variance:.0%} of the variance"
            for each in self.dictionaries
        ]
        return "\n".join([f"{type(self.original).__name__} with features", *lines])
