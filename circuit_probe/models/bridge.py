"""The adapter for a `TransformerBridge`, which wraps the parts of a transformers model."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models import families
from circuit_probe.models.base import CallReader
from circuit_probe.models.hooked import read_lens_call
from circuit_probe.models.huggingface import TransformersAdapter
from circuit_probe.models.layout import Layout


class BridgeAdapter(TransformersAdapter):
    needs_position_ids = False

    def __init__(self, model: Any, tokenizer: Any) -> None:
        if not hasattr(type(model.original_model), "from_pretrained"):
            raise UnsupportedModelError(
                "This TransformerBridge does not wrap a transformers model. For an attention-only "
                "toy, pass its state dict and config to cp.load."
            )
        super().__init__(model, tokenizer)

    @property
    def network(self) -> nn.Module:
        return self.model.original_model

    def call(self, tokens: Int[Tensor, "batch pos"]) -> Tensor:
        return self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)

    def entries(self) -> list[tuple[nn.Module, CallReader]]:
        return [(self.model, partial(read_lens_call, self.model)), *super().entries()]

    def layout(self) -> Layout:
        return families.bridge_layout(self.model, self.name)

    def _own_tokenizer(self) -> Any:
        return self.model.tokenizer
