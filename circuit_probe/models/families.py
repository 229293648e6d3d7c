"""Where each transformers family keeps its weights. A new family is one more `Family`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.layout import LayerWeights, Layout, NormWeights, Reader, Rotary
from circuit_probe.models.toy.positions import Turn

Affine = tuple[Float[Tensor, "d_in d_out"], Float[Tensor, "d_out"] | None]
Projections = Callable[[Any, int], list[Reader]]
"""From an attention module and `d_head` to its query, key and value projections."""


def _affine(module: Any) -> Affine:
    module = getattr(module, "original_component", module)
    # An adapter's or a quantised layer's `weight` is not the whole of what it computes.
    if type(module).__name__ not in ("Linear", "Conv1D") or module.weight.is_meta:
        raise UnsupportedModelError(
            f"Weights cannot be read from a {type(module).__name__} that is quantised, adapted or "
            "offloaded. Pass the model with plain, merged weights in memory."
        )
    return module.weight.T if isinstance(module, nn.Linear) else module.weight, module.bias


def _heads(affine: Affine, d_head: int) -> Reader:
    weight, bias = affine
    by_head = weight.unflatten(1, (-1, d_head)).transpose(0, 1)
    return Reader(by_head, None if bias is None else bias.unflatten(0, (-1, d_head)))


def _separate(*names: str) -> Projections:
    return lambda attn, d_head: [_heads(_affine(getattr(attn, name)), d_head) for name in names]


def _fused(name: str, interleaved: bool) -> Projections:
    """One matrix: all queries, then keys, then values; or the three of each head in turn."""

    def split(attn: Any, d_head: int) -> list[Reader]:
        whole = _heads(_affine(getattr(attn, name)), d_head)
        n = len(whole.weight) // 3
        parts = [slice(i, None, 3) if interleaved else slice(i * n, i * n + n) for i in range(3)]
        return [
            Reader(whole.weight[p], None if whole.bias is None else whole.bias[p]) for p in parts
        ]

    return split


def _gpt2_scale(config: Any, layer: int, d_head: int) -> float:
    scale = d_head**-0.5 if config.scale_attn_weights else 1.0
    return scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale


@dataclass(frozen=True)
class Family:
    """Attribute names, from the base model and from a block."""

    blocks: str
    final_norm: str
    attention: str
    projections: Projections
    output: str
    eps: str
    centres: bool = True
    norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    positions: str | None = None
    """The learned position embedding. Without one, positions are rotary."""
    scale: Callable[[Any, int, int], float] = lambda config, layer, d_head: d_head**-0.5


_LLAMA = Family(
    blocks="layers",
    final_norm="norm",
    attention="self_attn",
    projections=_separate("q_proj", "k_proj", "v_proj"),
    output="o_proj",
    eps="rms_norm_eps",
    centres=False,
)

FAMILIES = {
    "gpt2": Family(
        blocks="h",
        final_norm="ln_f",
        attention="attn",
        projections=_fused("c_attn", interleaved=False),
        output="c_proj",
        eps="layer_norm_epsilon",
        norm="ln_1",
        mlp_norm="ln_2",
        positions="wpe",
        scale=_gpt2_scale,
    ),
    "gpt_neox": Family(
        blocks="layers",
        final_norm="final_layer_norm",
        attention="attention",
        projections=_fused("query_key_value", interleaved=True),
        output="dense",
        eps="layer_norm_eps",
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
}


def plain_layout(network: Any, name: str) -> Layout:
    if hasattr(network.get_input_embeddings(), "original_component"):
        raise UnsupportedModelError(f"A TransformerBridge has taken over {name}. Pass the bridge.")
    return _layout(network, _family(network, name))


def bridge_layout(bridge: Any, name: str) -> Layout:
    """A bridge runs its own split copies of a fused projection, and may have processed them."""
    network = bridge.original_model
    family = replace(_family(network, name), projections=_separate("q", "k", "v"), output="o")
    return _layout(network, family)


def _family(network: Any, name: str) -> Family:
    kind = network.config.model_type
    if kind not in FAMILIES:
        raise UnsupportedModelError(
            f"The weights of {name} ({kind}) cannot be read: the families known here are "
            f"{', '.join(FAMILIES)}. Pass it instead as a HookedTransformer (transformer-lens 2 or "
            "3). Scores, patterns and ablations work on it as it is."
        )
    return FAMILIES[kind]


def _layout(network: Any, family: Family) -> Layout:
    base, config = network.base_model, network.config
    d_head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary = None if family.positions else _rotary(base.rotary_emb)

    def norm(module: Any) -> NormWeights:
        module = getattr(module, "original_component", module)
        eps = getattr(config, family.eps)
        return NormWeights(family.centres, eps, module.weight, getattr(module, "bias", None))

    def layer(index: int) -> LayerWeights:
        block = attrgetter(family.blocks)(base)[index]
        attn = getattr(block, family.attention)
        query, key, value = family.projections(attn, d_head)
        W_O, b_O = _affine(getattr(attn, family.output))
        return LayerWeights(
            norm=norm(getattr(block, family.norm)),
            query=query,
            key=key,
            value=value,
            W_O=W_O.unflatten(0, (-1, d_head)),
            b_O=b_O,
            scale=family.scale(config, index, d_head),
            rotary=rotary,
            window=_window(config, index),
            mlp_norm=getattr(block, family.mlp_norm),
            mlp=block.mlp,
        )

    W_U, b_U = _affine(network.get_output_embeddings())
    final = getattr(base, family.final_norm)
    return Layout(
        W_E=network.get_input_embeddings().weight,
        W_pos=getattr(base, family.positions).weight if family.positions else None,
        shortformer=False,
        layer=layer,
        final_norm=norm(final),
        final=final,
        W_U=W_U,
        b_U=b_U,
    )


def _window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[layer] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _rotary(module: Any) -> Rotary:
    module = getattr(module, "original_component", module)
    if "dynamic" in module.rope_type or module.rope_type == "longrope":
        raise UnsupportedModelError(
            f"With {module.rope_type} rotary positions, the QK circuit depends on the prompt's "
            "length, so it cannot be read from the weights. Scores and ablations still work."
        )

    def turn(positions: Int[Tensor, "pos"]) -> Turn:
        half = positions[:, None] * module.inv_freq.to(positions.device, torch.float32)
        angles = torch.cat([half, half], dim=-1)
        return angles.cos() * module.attention_scaling, angles.sin() * module.attention_scaling

    return Rotary(turn)
