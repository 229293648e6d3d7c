"""The adapters for a transformers causal language model, plain or inside a `TransformerBridge`."""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Int
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from circuit_probe.errors import UnsupportedModelError, is_integer
from circuit_probe.models.adapters.base import Adapter, Call, CallReader
from circuit_probe.models.adapters.hooked import read_lens_call
from circuit_probe.models.hooks.changes import Changes, has_hooks, this_thread
from circuit_probe.models.toys.transformer import PER_HEAD_FLAGS

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_READABLE = (None, "sdpa", "eager")
"""The attention implementations whose patterns can be read; flash and flex hide theirs."""
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def check_causal(config: PretrainedConfig, name: str) -> None:
    """Refuse a model whose config says that it is not causal, before its weights are fetched."""
    kind = config.model_type
    masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if getattr(config, "is_encoder_decoder", False):
        cause = "an encoder-decoder model"
    elif (masked and not getattr(config, "is_decoder", False)) or (
        getattr(config, "use_bidirectional_attention", False) in (True, "all")
        or getattr(config, "is_causal", True) is False
    ):
        cause = "a bidirectional model"
    elif (
        kind in modeling_auto.MODEL_MAPPING_NAMES
        and kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ):
        cause = "not a causal language model"
    else:
        return
    raise UnsupportedModelError(
        f"{name} ({kind}) is {cause}. Pass a causal, decoder-only language model, such as gpt2."
    )


class TransformersAdapter(Adapter):
    needs_position_ids = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        network: Any = self.network
        self.name = network.config.name_or_path or type(network).__name__
        with suppress(NotImplementedError, AttributeError):
            self.embed = network.get_input_embeddings()
        self.unembed = network.get_output_embeddings()
        self.gives_logits = self.unembed is not None
        if not (self.gives_logits and type(network).__name__.endswith("ForCausalLM")):
            check_causal(network.config, self.name)
        self._config = config = network.config.get_text_config(decoder=True)
        self._implementation = config._attn_implementation
        if _has_soft_cap(config) and self._implementation == "sdpa":
            raise UnsupportedModelError(
                f"{self.name} has soft-capped attention scores, and sdpa leaves the cap out. Load "
                'it with attn_implementation="eager".'
            )
        if any(getattr(config, "pruned_heads", {}).values()):
            raise UnsupportedModelError(
                f"{self.name} has pruned heads, so the rest have lost their numbers. Load it "
                "whole, and remove those heads with cp.ablated(model, heads, method='zero')."
            )
        sizes = (getattr(config, name, None) for name in _CONTEXT_FIELDS)
        self.n_ctx = next((size for size in sizes if isinstance(size, int) and size > 0), None)
        kinds = [str(vars(module).get("rope_type", "")) for module in self.modules]
        self.length_matters = any("dynamic" in kind or "longrope" in kind for kind in kinds)
        self.bos_id = getattr(config, "bos_token_id", None)
        self.pad_id = pad if is_integer(pad := getattr(config, "pad_token_id", None)) else None
        self.special_ids = []
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            ids = getattr(config, name, None)
            self.special_ids += ids if isinstance(ids, list) else [] if ids is None else [ids]

    def call(self, tokens: Int[Tensor, "batch pos"]) -> Tensor:
        mask = torch.ones_like(tokens)
        return self.model(input_ids=tokens, attention_mask=mask, use_cache=False)[0]

    def entries(self) -> list[tuple[nn.Module, CallReader]]:
        # Users call inner models too, and OPT skips the one in the middle.
        found: list[tuple[nn.Module, CallReader]] = []
        for module in self.network.modules():
            if hasattr(module, "main_input_name") and hasattr(type(module), "from_pretrained"):
                names = list(inspect.signature(type(module).forward).parameters)[1:]
                found.append((module, partial(_read_call, names)))
        return found

    def prepare(self, changes: Changes, dtype: torch.dtype) -> None:
        if self._config._attn_implementation not in _READABLE:
            changes.set(self._config, "_attn_implementation", self._readable())

    def _readable(self) -> str:
        fused = getattr(self.network, "_supports_sdpa", False) and not _has_soft_cap(self._config)
        return "sdpa" if fused else "eager"

    def check_watchable(self) -> None:
        if (kind := self._implementation) not in _READABLE:
            raise UnsupportedModelError(
                f"{self.name} computes attention with {kind}, which shows no pattern. Load it with "
                f'attn_implementation="{self._readable()}". cp.run switches by itself.'
            )


class BridgeAdapter(TransformersAdapter):
    needs_position_ids = False

    def __init__(self, model: Any) -> None:
        if not hasattr(type(model.original_model), "from_pretrained"):
            raise UnsupportedModelError(
                "This TransformerBridge does not wrap a transformers model. For an attention-only "
                "toy, pass its state dict and config to cp.load."
            )
        super().__init__(model)
        self.default_prepend_bos = getattr(model.cfg, "default_prepend_bos", None)

    @property
    def network(self) -> nn.Module:
        return self.model.original_model

    def prepare(self, changes: Changes, dtype: torch.dtype) -> None:
        super().prepare(changes, dtype)
        # With one of these on, the bridge uses a projection's weights and never calls it.
        for flag, names in PER_HEAD_FLAGS.items():
            if not getattr(self.model.cfg, flag, False):
                continue
            points = [m._modules.get(name) for m in self.modules for name in names]
            if this_thread.in_trial or not has_hooks(filter(None, points)):
                changes.later(switch := getattr(self.model, f"set_{flag}"), True)
                switch(False)

    def call(self, tokens: Int[Tensor, "batch pos"]) -> Tensor:
        return self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)

    def entries(self) -> list[tuple[nn.Module, CallReader]]:
        return [(self.model, partial(read_lens_call, self.model)), *super().entries()]


def _has_soft_cap(config: PretrainedConfig) -> bool:
    return bool(getattr(config, "attn_logit_softcapping", 0))


def _read_call(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    given = dict(zip(names, args, strict=False)) | kwargs
    return Call(mask=given.get("attention_mask"), position_ids=given.get("position_ids"))
