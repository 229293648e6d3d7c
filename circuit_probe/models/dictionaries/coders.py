"""The arithmetic of a dictionary: from an activation to its features, and back.

`WeightsCoder` computes the published architectures from their weights, so that it needs none of
their libraries and follows the model to any device. `ObjectCoder` calls a user's own object.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, runtime_checkable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuit_probe.errors import InputError

Input: TypeAlias = Float[Tensor, "... d_in"]
Features: TypeAlias = Float[Tensor, "... n_features"]
Output: TypeAlias = Float[Tensor, "... d_out"]

Sparsity: TypeAlias = Literal["relu", "jumprelu", "gated", "topk", "abstopk", "groupmax"]
"""The rule by which most features are set to zero."""
Normalising: TypeAlias = Literal["none", "constant_norm_rescale", "layer_norm"]
"""How each token's input is rescaled before it is encoded, in SAE Lens's words."""

_LAYER_NORM_EPS = 1e-5
"""SAE Lens adds this to the standard deviation, and does not add it on the way back."""


@runtime_checkable
class EncodesAndDecodes(Protocol):
    """A user's own dictionary. Both methods take and give a row for each token."""

    def encode(self, x: Tensor, /) -> Tensor: ...

    def decode(self, features: Tensor, /) -> Tensor: ...


@dataclass(eq=False)
class WeightsCoder:
    """`features = sparse(x @ W_enc + b_enc)`, and `output = features @ W_dec + b_dec`."""

    weights: dict[str, Tensor]
    """By SAE Lens's names, and in its layout. Any `b_in` is subtracted from the input."""
    sparsity: Sparsity
    k: int = 0
    """How many features stay on, under the rules that keep the largest."""
    normalising: Normalising = "none"
    restores_scale: bool = True
    """Whether the normalising is undone on the output. A transcoder's is not."""

    @property
    def widths(self) -> tuple[int, int]:
        """Of its input and its output."""
        return self.weights["W_enc"].shape[0], self.weights["W_dec"].shape[1]

    def encode(self, x: Input) -> Features:
        w = self._weights_for(x)
        if self.normalising != "none":
            mean, scale = self._mean_and_scale(x)
            x = (x - mean) / (scale + _LAYER_NORM_EPS * (self.normalising == "layer_norm"))
        product = (x - w["b_in"] if "b_in" in w else x) @ w["W_enc"]
        if self.sparsity == "gated":
            is_on = product + w["b_gate"] > 0
            return (product * w["r_mag"].exp() + w["b_mag"]).relu() * is_on
        before = product + w["b_enc"]
        if self.sparsity == "relu":
            return before.relu()
        if self.sparsity == "jumprelu":
            return before.relu() * (before > w["threshold"])
        if self.sparsity == "abstopk":
            return before * _among_largest(before.abs(), self.k)
        if self.sparsity == "groupmax":  # The largest in each of k equal groups.
            return before.relu() * _among_largest(before.unflatten(-1, (self.k, -1)), 1).flatten(-2)
        return before.relu() * _among_largest(before, self.k)

    def decode(self, features: Features, x: Input) -> Output:
        w = self._weights_for(x)
        output = features @ w["W_dec"] + w["b_dec"]
        if self.normalising != "none" and self.restores_scale:
            mean, scale = self._mean_and_scale(x)
            output = output * scale + mean
        return output + x @ w["W_skip"].T if "W_skip" in w else output

    def change(self, new: Features, old: Features, x: Input) -> Output:
        """`decode(new) − decode(old)`, in one product."""
        change = (new - old) @ self._weights_for(x)["W_dec"]
        rescales = self.normalising != "none" and self.restores_scale
        return change * self._mean_and_scale(x)[1] if rescales else change

    def _mean_and_scale(self, x: Input) -> tuple[Tensor | float, Float[Tensor, "... 1"]]:
        if self.normalising == "layer_norm":
            return x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
        scale = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
        return 0.0, scale.masked_fill(scale == 0, 1)

    def _weights_for(self, x: Tensor) -> dict[str, Tensor]:
        """They move to the input's device and type, and stay there."""
        weights = self.weights
        if (weights["W_enc"].device, weights["W_enc"].dtype) != (x.device, x.dtype):
            with torch.inference_mode(False):  # Or no later run could take a gradient.
                weights = self.weights = {
                    name: w.to(x.device, x.dtype) for name, w in weights.items()
                }
        return weights


def _among_largest(x: Tensor, k: int) -> Tensor:
    """1 at the `k` largest of each row, and 0 elsewhere."""
    largest = x.detach().topk(k, dim=-1, sorted=False).indices
    return torch.zeros_like(x).scatter(-1, largest, 1.0)


@dataclass(eq=False)
class ObjectCoder:
    """Calls an object's `encode` and `decode`, on the device and in the type of its weights."""

    given: EncodesAndDecodes

    def encode(self, x: Input) -> Features:
        features = self.given.encode(self._as_rows(x))
        if not isinstance(features, Tensor):
            raise TypeError(f"its encode gave a {type(features).__name__}, and not one tensor")
        return _shaped_like(features.to_dense() if features.is_sparse else features, x)

    def decode(self, features: Features, x: Input) -> Output:
        return _shaped_like(self.given.decode(self._as_rows(features)), x)

    def change(self, new: Features, old: Features, x: Input) -> Output:
        decoded = self.decode(new, x)
        if new.requires_grad and torch.is_grad_enabled() and not decoded.requires_grad:
            raise InputError(
                f"No gradient passes through the decode of {type(self.given).__name__}, so its "
                "features would seem to do nothing. Does it detach them, or run under no_grad?"
            )
        return decoded - self.decode(old, x)

    def _as_rows(self, x: Tensor) -> Float[Tensor, "token width"]:
        """A copy, since the object may write into what it is given."""
        given = self.given
        held = list(getattr(given, "__dict__", {}).values())
        if isinstance(given, nn.Module):
            held = [*given.parameters(), *given.buffers(), *held]
        weight = next((w for w in held if isinstance(w, Tensor) and w.is_floating_point()), x)
        return x.reshape(-1, x.shape[-1]).to(weight.device, weight.dtype, copy=True)


def _shaped_like(rows: Float[Tensor, "token width"], x: Input) -> Tensor:
    return rows.to(x.device, x.dtype).reshape(*x.shape[:-1], rows.shape[-1])


Coder: TypeAlias = WeightsCoder | ObjectCoder
