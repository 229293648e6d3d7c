"""A tiny random model of any causal type in transformers, made by shrinking its default config."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

TYPES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VOCABULARY = 96
MAX_WEIGHTS = 20_000_000  # A larger model has a size under a name that is not listed here.

# Each small size, and the names under which configs hold such a size.
_SIZES = {
    64: "hidden_size d_model n_embd emb_dim dim embed_dim word_embed_proj_dim embedding_size "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size embedding_dim "
    "hidden_dim d_embed",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
    "num_local_experts num_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "linear_num_key_heads linear_num_heads index_n_heads zero_expert_num swa_num_attention_heads",
    2: "num_key_value_heads num_kv_heads kv_n_heads num_experts_per_tok moe_topk moe_k moe_top_k "
    "attn_layer_period top_k_experts "
    "num_global_key_value_heads swa_num_key_value_heads num_query_groups",
    1: "n_group topk_group mamba_n_groups n_groups mamba_ngroups first_k_dense_replace "
    "num_dense_layers n_shared_experts attn_layer_offset",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    16: "head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank "
    "linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim index_head_dim "
    "mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim mamba_headdim "
    "hidden_size_per_layer_input qk_head_dim swa_head_dim attention_head_dim",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_n_heads mamba_num_heads laurel_rank "
    "mamba_chunk_size chunk_size",
    48: "intermediate_size ffn_dim n_inner d_inner dff d_ff dim_ff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "shared_intermediate_size expert_ffn_hidden_size dense_intermediate_size "
    "moe_shared_expert_intermediate_size",
    6: "sliding_window window_size attention_window_size",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")


class Unbuildable(Exception):
    """No way of shrinking this type gave a model that runs."""


def build(kind: str) -> Any:
    """With eager attention. Several ways to shrink are tried, until a model runs."""
    errors = []
    for config in _configs(kind, errors):
        try:
            return _model(config)
        except Exception as error:  # A config that no longer fits can fail in any way.
            errors.append(error)
    raise Unbuildable(f"{type(errors[0]).__name__}: {errors[0]}".splitlines()[0][:150])


def _configs(kind: str, errors: list[Exception]) -> Iterator[Any]:
    ungrouped = {name: 4 for name in _SMALL if "key_value_heads" in name or "kv_" in name[:7]}
    ungrouped.pop("kv_lora_rank"), ungrouped.pop("kv_channels")
    for depth in (4, None):
        for changed in ({}, ungrouped, ungrouped | {"head_dim": 8}):
            for lists in ("cut", "default"):
                try:
                    config = transformers.AutoConfig.for_model(kind)
                    yield _shrunk(config, _SMALL | changed, depth, lists)
                except Exception as error:
                    errors.append(error)


def _shrunk(config: Any, sizes: dict[str, int], depth: int | None, lists: str) -> Any:
    """A small config, made anew from its arguments so that what it derives from them follows.

    `lists` says what becomes of a list with an entry for each layer: "cut" shortens it, and
    "default" leaves it to the config.
    """
    if dataclasses.is_dataclass(config):
        names = [field.name for field in dataclasses.fields(config) if field.init]
    else:
        names = list(inspect.signature(type(config)).parameters)
    given = {name: copy.deepcopy(vars(config)[name]) for name in names if name in vars(config)}
    before = next((given[name] for name in _DEPTHS if isinstance(given.get(name), int)), None)
    for name, value in list(given.items()):
        if isinstance(value, transformers.PretrainedConfig):
            given[name] = _shrunk(value, sizes, depth, lists)
        elif name in _DEPTHS and depth:
            given[name] = depth
        elif isinstance(value, list | tuple) and len(value) == before and depth:
            given[name] = _some_of_each(value, depth)
            if name in sizes:
                given[name] = [sizes[name]] * depth
            if lists == "default":
                del given[name]
            elif set(map(str, given[name])) == {"linear_attention"}:
                given[name][1] = "full_attention"
        elif name == "attn_layer_indices":
            given[name] = [1]
        elif name in sizes and (isinstance(value, int) or (value is None and _needed(name))):
            given[name] = sizes[name]
        elif name.endswith(("token_id", "_index")) and isinstance(value, int | list):
            given[name] = None if name == "pad_token_id" and lists == "default" else 0
            if name.startswith(("image", "video", "audio", "vision", "bo", "eo")):
                given[name] = VOCABULARY - 1
        elif name == "layer_types" and value is None and lists == "cut":
            given[name] = ["full_attention"] * (depth or before)
        elif name == "is_decoder":
            given[name] = True
    return type(config)(**given)


def _needed(name: str) -> bool:
    return name in ("num_key_value_heads", "head_dim") or "expert" in name or "lora" in name


def _some_of_each(layers: Any, depth: int) -> list[Any]:
    kinds = [each for index, each in enumerate(layers) if each not in layers[:index]]
    return (kinds * depth)[:depth]


def _model(config: Any) -> Any:
    make = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        size = sum(weight.numel() for weight in make(copy.deepcopy(config)).parameters())
    if size > MAX_WEIGHTS:
        raise Unbuildable(f"{size:,} weights")
    torch.manual_seed(0)
    model = make(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                # A vector stays near its own start, which for a gain may be 1 or 0.
                weight.copy_(0.12 * torch.randn_like(weight) + (weight if weight.ndim < 2 else 0))
        if not model(torch.arange(2, 13)[None], use_cache=False).logits.isfinite().all():
            raise Unbuildable("its logits are not finite")
    return model
