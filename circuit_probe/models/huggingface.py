"""The adapter for a plain transformers causal language model."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from circuit_probe.data.vocabulary import Vocabulary
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.loading import hub
from circuit_probe.models import families
from circuit_probe.models.base import Adapter, Call, CallReader, read_tokens
from circuit_probe.models.layout import Layout


def check_causal(config: Any, name: str) -> None:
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

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        network: Any = self.network
        self.name = network.config.name_or_path or type(network).__name__
        check_causal(network.config, self.name)
        self._config = config = network.config.get_text_config()
        if getattr(config, "attn_logit_softcapping", 0) and config._attn_implementation == "sdpa":
            raise UnsupportedModelError(
                f"{self.name} has soft-capped attention scores, and sdpa leaves the cap out. Load "
                'it with attn_implementation="eager".'
            )
        self.revision = hub.revision_of(network)
        self.blocks, self.attentions = _find_layers(network, config, self.name)
        self.n_heads = config.num_attention_heads
        self.n_ctx = getattr(config, "max_position_embeddings", None) or getattr(
            config, "max_seq_len", None
        )
        self.embed, self.unembed = network.get_input_embeddings(), network.get_output_embeddings()
        self.resumable = config.model_type in families.FAMILIES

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
        return [*found, (self.embed, read_tokens)]

    def layout(self) -> Layout:
        self.require_unembed()
        return families.plain_layout(self.network, self.name)

    def _make_vocabulary(self, tokenizer: Any) -> Vocabulary:
        special = []
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            ids = getattr(self._config, name, None)
            special += ids if isinstance(ids, list) else [] if ids is None else [ids]
        return Vocabulary(
            len(next(self.embed.parameters())),
            self._own_tokenizer() if tokenizer is None else tokenizer,
            getattr(self._config, "bos_token_id", None),
            special,
        )

    def _own_tokenizer(self) -> Any:
        return hub.tokenizer_of(self.network)


def _read_call(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    given = dict(zip(names, args, strict=False)) | kwargs
    return Call(mask=given.get("attention_mask"), position_ids=given.get("position_ids"))


def _find_layers(network: Any, config: Any, name: str) -> tuple[list[nn.Module], list[nn.Module]]:
    """The stack of blocks, and each block's self-attention."""
    count = getattr(config, "num_hidden_layers", None)
    stacks = [
        list(module)
        for path, module in network.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count and "vis" not in path
    ]
    for blocks in stacks:
        attentions = [_self_attention(block) for block in blocks]
        found = [module for module in attentions if module is not None]
        if len(found) == len(blocks) == len(set(found)) and hasattr(config, "num_attention_heads"):
            return blocks, found
    raise UnsupportedModelError(
        f"{name} ({config.model_type}) does not have a softmax attention of its own in every "
        "layer. Pass a transformer that does, such as gpt2."
    )


def _self_attention(block: nn.Module) -> nn.Module | None:
    for name, child in block.named_children():
        if "Attention" in type(child).__name__ and "cross" not in name:
            return child
    return None
