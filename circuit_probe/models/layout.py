"""A model's unfolded weights in one layout: row vectors, and TransformerLens's shapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor, nn

from circuit_probe.models.toy.positions import Turn


@dataclass
class NormWeights:
    centres: bool
    """True for LayerNorm, false for RMSNorm."""
    eps: float
    gain: Float[Tensor, "d_model"] | None = None
    bias: Float[Tensor, "d_model"] | None = None


@dataclass
class Reader:
    """A query, key or value projection. Keys and values may have fewer heads than queries."""

    weight: Float[Tensor, "head d_model d_head"]
    bias: Float[Tensor, "head d_head"] | None


@dataclass
class Rotary:
    turn: Callable[[Int[Tensor, "pos"]], Turn]
    adjacent: bool = False


@dataclass
class LayerWeights:
    norm: NormWeights | None
    query: Reader
    key: Reader
    value: Reader
    W_O: Float[Tensor, "head d_head d_model"]
    b_O: Float[Tensor, "d_model"] | None
    scale: float
    """What the query-key product is multiplied by."""
    rotary: Rotary | None = None
    window: int | None = None
    mlp_norm: nn.Module | None = None
    mlp: nn.Module | None = None


@dataclass
class Layout:
    """The tensors are the model's own, or views of them, and must not be written to."""

    W_E: Float[Tensor, "d_vocab d_model"]
    W_pos: Float[Tensor, "n_ctx d_model"] | None
    shortformer: bool
    layer: Callable[[int], LayerWeights]
    final_norm: NormWeights | None
    final: nn.Module
    """The module that the stream enters after the last layer."""
    W_U: Float[Tensor, "d_model d_vocab"]
    b_U: Float[Tensor, "d_vocab"] | None
