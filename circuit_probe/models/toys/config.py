"""The attention-only model's settings, under `HookedTransformerConfig`'s field names."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch

from circuit_probe.errors import (
    InputError,
    UnsupportedModelError,
    check_choice,
    check_integer,
    check_number,
    nearest,
)

NORMS = (None, "LN", "LNPre", "RMS", "RMSPre")
POSITIONS = ("standard", "shortformer", "rotary")

_SIZES = ("d_model", "d_head", "n_ctx", "d_vocab")
# A state dict does not tell LNPre from no norm, or shortformer from standard positions, and a
# wrong guess loads cleanly. So these two have no default.
_REQUIRED = ("n_layers", *_SIZES, "normalization_type", "positional_embedding_type")

_OLD_NAMES = {
    "normalization": "normalization_type",
    "ln_eps": "eps",
    "shortformer_pos": "positional_embedding_type",
}

# Fields that this model does not implement, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attn_only": (True,),
    "attention_dir": ("causal",),
    "use_qk_norm": (False, None),
    "post_embedding_ln": (False, None),
    "use_normalization_before_and_after": (False, None),
    "rotary_scaling_factor": (1, None),
    "load_in_4bit": (False, None),
    "attn_scores_soft_cap": (-1, 0, None),
    "output_logits_soft_cap": (-1, 0, None),
}

# Configs also carry training settings, so an unknown field is ignored, unless it is set and its
# name speaks of the computation. `_PARAMETERS` matter only if a refused setting is also on.
_COMPUTATION = re.compile(
    r"rope|rotary|alibi|soft_?cap|window|qk|logit|multiplier|quantiz|^use_.*(attn|attention)"
)
_PARAMETERS = re.compile(r"NTK_|yarn_")


@dataclass
class ModelConfig:
    n_layers: int
    d_model: int
    d_head: int
    n_ctx: int
    d_vocab: int
    normalization_type: str | None
    positional_embedding_type: str
    n_heads: int = -1
    eps: float = 1e-5
    final_rms: bool = False
    use_attn_scale: bool = True
    attn_scale: float = -1.0
    scale_attn_by_inverse_layer_idx: bool = False
    rotary_dim: int | None = None
    rotary_base: float = 10000
    rotary_adjacent_pairs: bool = False
    use_local_attn: bool = False
    window_size: int | None = None
    attn_types: list[str] | None = None
    use_attn_result: bool = False
    use_split_qkv_input: bool = False
    use_attn_in: bool = False
    use_hook_tokens: bool = False
    default_prepend_bos: bool = True
    bos_token_id: int | None = None
    tokenizer_name: str | None = None
    model_name: str = "custom"

    def __post_init__(self) -> None:
        self.n_layers = check_integer("n_layers", self.n_layers, low=0)
        for name in _SIZES:
            setattr(self, name, check_integer(name, getattr(self, name)))
        n_heads = self.d_model // self.d_head if self.n_heads == -1 else self.n_heads
        self.n_heads = check_integer("n_heads", n_heads)
        for field in fields(self):
            if field.type == "bool":
                check_choice(field.name, getattr(self, field.name), (True, False))
        check_choice("normalization_type", self.normalization_type, NORMS)
        if self.positional_embedding_type not in POSITIONS:
            raise UnsupportedModelError(
                f"positional_embedding_type is {self.positional_embedding_type!r}, but the "
                f"attention-only model implements only {', '.join(POSITIONS)}."
                + nearest(self.positional_embedding_type, POSITIONS)
            )
        self.eps = check_number("eps", self.eps, 0, 1)
        if self.attn_scale == -1:
            self.attn_scale = math.sqrt(self.d_head)
        self.attn_scale = check_number("attn_scale", self.attn_scale, 1e-12, 1e12)
        if self.bos_token_id is not None:
            check_integer("bos_token_id", self.bos_token_id, 0, self.d_vocab - 1)
        self.model_name = str(self.model_name or "custom")
        if not isinstance(self.tokenizer_name, str | None):
            raise InputError(f"tokenizer_name is {self.tokenizer_name!r}, but must be text.")
        if self.positional_embedding_type == "rotary":
            self._check_rotary()
        if self.use_local_attn:
            self._check_windows()

        # Not settings of ours, but tutorial code and ActivationCache read them.
        self.attn_only, self.d_vocab_out = True, self.d_vocab
        self.device, self.dtype = "cpu", torch.float32

    def _check_rotary(self) -> None:
        self.rotary_dim = self.d_head if self.rotary_dim is None else self.rotary_dim
        check_number("rotary_base", self.rotary_base, 1, 1e15)
        if check_integer("rotary_dim", self.rotary_dim, 2, self.d_head) % 2:
            raise InputError(f"rotary_dim is {self.rotary_dim}, but must be even.")

    def _check_windows(self) -> None:
        check_integer("window_size", self.window_size)
        if not isinstance(self.attn_types, list) or len(self.attn_types) < self.n_layers:
            raise InputError('attn_types must list "global" or "local" for each layer.')
        for kind in self.attn_types:
            check_choice("An entry of attn_types", kind, ("global", "local"))

    @classmethod
    def from_fields(cls, given: Mapping[str, Any]) -> ModelConfig:
        """Read a TransformerLens config. A setting that this model lacks is refused."""
        values = _with_current_names(given)
        ours = [field.name for field in fields(cls)]
        if missing := [name for name in _REQUIRED if name not in values]:
            raise InputError(
                f"The config lacks {', '.join(missing)}. The weights cannot settle this, and a "
                "wrong guess would load cleanly. Give the values that the model was trained with."
            )
        config = cls(**{name: values[name] for name in ours if name in values})
        neutral = _NEUTRAL | {
            "n_key_value_heads": (None, config.n_heads),
            "d_vocab_out": (-1, None, config.d_vocab),
        }
        for name, value in values.items():
            if name in neutral:
                refused = value not in neutral[name]
            elif name in ours or _PARAMETERS.match(name):
                refused = False
            elif near := difflib.get_close_matches(name.strip().lower(), ours, n=1, cutoff=0.9):
                raise InputError(f"The config has an unknown field {name!r}. Is it {near[0]!r}?")
            else:
                refused = bool(_COMPUTATION.search(name) and value)
            if refused:
                raise UnsupportedModelError(
                    f"The config has {name}={value!r}, which the attention-only model does not "
                    "implement. Build the model in TransformerLens and pass the live model."
                )
        return config

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def window(self, layer: int) -> int | None:
        """How many keys a query sees, itself included; `None` for all."""
        local = self.use_local_attn and self.attn_types and self.attn_types[layer] == "local"
        return self.window_size if local else None


def merge_fields(inside: Mapping[str, Any], beside: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's own config and its folder's, which must describe the same model."""
    inside, beside = _with_current_names(inside), _with_current_names(beside)
    for name in (*_REQUIRED, "eps", "final_rms", "use_attn_scale", "use_local_attn"):
        if name in inside and name in beside and inside[name] != beside[name]:
            raise InputError(
                f"{name} is {beside[name]!r} here, but {inside[name]!r} in the checkpoint's own "
                "config. Pass the right one as config=."
            )
    return inside | beside


def _with_current_names(given: Mapping[str, Any]) -> dict[str, Any]:
    values = {str(name): value for name, value in given.items()}
    if "shortformer_pos" in values:
        others = values.get("positional_embedding_type") == "rotary"
        otherwise = "rotary" if others else "standard"
        values["shortformer_pos"] = "shortformer" if values["shortformer_pos"] else otherwise
    for old, new in _OLD_NAMES.items():
        if old in values and values.setdefault(new, values[old]) != values.pop(old):
            raise InputError(f"The config's {old} and {new} disagree. Remove one of them.")
    return values
