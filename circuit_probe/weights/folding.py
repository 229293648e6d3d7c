"""One folded view of any model's weights.

Each norm's gain and bias are folded into the weights that read it, what LayerNorm centres is
centred, and `W_U` is centred over the vocabulary. All that is left of a norm is a scale for each
token. Layers are folded on demand, as copies, so a large model is never copied whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.errors import InputError, check_integer
from circuit_probe.loading.opening import adapt
from circuit_probe.models.base import Adapter
from circuit_probe.models.layout import NormWeights, Reader, Rotary
from circuit_probe.models.precision import cast, evaluating, parse_dtype
from circuit_probe.models.toy.positions import rotate

Stream = Float[Tensor, "... d_model"]
Reads = Float[Tensor, "head d_model d_head"]
HeadBias = Float[Tensor, "head d_head"]


def norm_scale(stream: Stream, norm: NormWeights | None) -> Float[Tensor, "... 1"]:
    """What a norm divides each vector by."""
    if norm is None:
        return torch.ones_like(stream[..., :1])
    if norm.centres:
        stream = stream - stream.mean(-1, keepdim=True)
    return (stream.pow(2).mean(-1, keepdim=True) + norm.eps).sqrt()


@dataclass
class FoldedLayer:
    """Keys and values that several heads share are repeated for each."""

    W_Q: Reads
    W_K: Reads
    W_V: Reads
    W_O: Float[Tensor, "head d_head d_model"]
    b_Q: HeadBias
    b_K: HeadBias
    b_V: HeadBias
    bias: Float[Tensor, "d_model"]
    """All that the layer writes whatever its input: `b_O`, and `b_V` through `W_O`."""
    position_readers: tuple[Reads, Reads]
    """The `W_Q` and `W_K` that positions meet. Shortformer positions skip the norm's gain."""
    norm: NormWeights | None
    scale: float
    rotary: Rotary | None
    window: int | None

    def turned(self, x: Float[Tensor, "... d_head"], positions: Any) -> Float[Tensor, "... d_head"]:
        """Queries or keys as they are at these positions: one for all, or one for each row."""
        if self.rotary is None:
            return x
        at = torch.atleast_1d(torch.as_tensor(positions, device=x.device))
        return rotate(x, self.rotary.turn(at), self.rotary.adjacent)


@dataclass
class FoldedUnembed:
    W_U: Float[Tensor, "d_model d_vocab"]
    b_U: Float[Tensor, "d_vocab"]
    mean_W_U: Float[Tensor, "d_model"]
    mean_b_U: Float[Tensor, ""]
    """With `mean_W_U`, what centring took out: the mean of the real logits."""


class FoldedWeights:
    def __init__(self, adapter: Adapter, dtype: Any = "float32") -> None:
        self.adapter, self.layout = adapter, adapter.layout()
        self.dtype = torch.promote_types(parse_dtype(dtype), torch.float32)
        self.d_model = self.layout.W_E.shape[1]
        # A write may be centred only if everything that reads it centres too.
        norms = [self.layout.final_norm]
        norms += [self.layout.layer(0).norm] if adapter.n_layers else []
        self._centred = all(norm is not None and norm.centres for norm in norms)

    @cached_property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        return self.written(self._copy(self.layout.W_E, "W_E"))

    @cached_property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"] | None:
        if self.layout.W_pos is None:
            return None
        W_pos = self._copy(self.layout.W_pos, "W_pos")
        return W_pos if self.layout.shortformer else self.written(W_pos)

    @cached_property
    def unembed(self) -> FoldedUnembed:
        layout = self.layout
        W_U, b_U = self._fold(self._copy(layout.W_U, "W_U"), layout.b_U, layout.final_norm)
        mean_W_U, mean_b_U = W_U.mean(1), b_U.mean()
        return FoldedUnembed(W_U.sub_(mean_W_U[:, None]), b_U - mean_b_U, mean_W_U, mean_b_U)

    def layer(self, index: int) -> FoldedLayer:
        raw, name = self.layout.layer(index), f"layer {index}"

        def per_head(x: Tensor) -> Tensor:
            return self._copy(x, name).repeat_interleave(len(raw.W_O) // len(x), dim=0)

        def fold(reader: Reader) -> tuple[Reads, HeadBias]:
            bias = None if reader.bias is None else per_head(reader.bias)
            return self._fold(per_head(reader.weight), bias, raw.norm)

        (W_Q, b_Q), (W_K, b_K), (W_V, b_V) = fold(raw.query), fold(raw.key), fold(raw.value)
        W_O = self.written(self._copy(raw.W_O, name))
        bias = b_V.flatten() @ W_O.flatten(0, 1)
        if raw.b_O is not None:
            bias += self.written(self._copy(raw.b_O, name))
        position_readers = (W_Q, W_K)
        if self.layout.shortformer:
            position_readers = (per_head(raw.query.weight), per_head(raw.key.weight))
        return FoldedLayer(
            *(W_Q, W_K, W_V, W_O, b_Q, b_K, b_V, bias, position_readers),
            *(raw.norm, raw.scale, raw.rotary, raw.window),
        )

    def effective_embedding(self) -> Float[Tensor, "d_vocab d_model"]:
        """`W_E + MLP₀(norm(W_E))`, through the model's own modules. With no MLP, `W_E`."""
        first = self.layout.layer(0) if self.adapter.n_layers else None
        if first is None or first.mlp is None or first.mlp_norm is None:
            return self.W_E
        W_E = self._copy(self.layout.W_E, "W_E")
        with evaluating(self.adapter, self.dtype), cast(self.adapter.blocks[0], self.dtype):
            for rows in W_E.split(1024):
                rows += first.mlp(first.mlp_norm(rows[None]))[0]
        return self.written(W_E)

    def normalized_tokens(self, norm: NormWeights | None) -> Float[Tensor, "d_vocab d_model"]:
        return self.W_E / norm_scale(self.W_E, norm)

    def written(self, x: Stream) -> Stream:
        return x - x.mean(-1, keepdim=True) if self._centred else x

    def check_offset(self, offset: Any) -> int:
        n_ctx = self.adapter.n_ctx
        return check_integer("offset", offset, 0, None if n_ctx is None else n_ctx - 1)

    def attrs(self, **settings: Any) -> dict[str, Any]:
        return self.adapter.attrs(self.dtype, settings)

    def _copy(self, weight: Tensor, name: str) -> Tensor:
        copy = weight.detach().to(self.adapter.device, self.dtype, copy=True)
        if not copy.sum().isfinite():
            raise InputError(f"The weights of {self.adapter.name} hold NaN or infinity in {name}.")
        return copy

    def _fold(
        self,
        weight: Float[Tensor, "... d_model out"],
        bias: Tensor | None,
        norm: NormWeights | None,
    ) -> tuple[Float[Tensor, "... d_model out"], Float[Tensor, "... out"]]:
        """`weight` is a copy, and is changed in place."""
        bias = torch.zeros_like(weight[..., 0, :]) if bias is None else self._copy(bias, "a bias")
        if norm is not None:
            if norm.bias is not None:
                bias += self._copy(norm.bias, "a norm") @ weight
            if norm.gain is not None:
                weight *= self._copy(norm.gain, "a norm")[:, None]
            if norm.centres:
                weight -= weight.mean(-2, keepdim=True)
        return weight, bias


def fold(model: Any, tokenizer: Any = None, dtype: Any = "float32") -> FoldedWeights:
    return FoldedWeights(adapt(model, tokenizer, dtype), dtype)
