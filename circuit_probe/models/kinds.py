"""Choosing the adapter for a live model."""

from __future__ import annotations

from typing import Any

from torch import nn

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.loading import hub
from circuit_probe.models.base import Adapter
from circuit_probe.models.bridge import BridgeAdapter
from circuit_probe.models.hooked import HookedAdapter
from circuit_probe.models.huggingface import TransformersAdapter

# By class name, since no one version of transformer-lens has all of these to import.
_ADAPTERS: dict[str, type[Adapter]] = {
    "AttentionOnlyTransformer": HookedAdapter,
    "HookedTransformer": HookedAdapter,
    "TransformerBridge": BridgeAdapter,
    "PreTrainedModel": TransformersAdapter,
}


def adapter_for(model: nn.Module, tokenizer: Any = None) -> Adapter:
    for kind in type(model).__mro__:
        if kind.__name__ in _ADAPTERS:
            return _ADAPTERS[kind.__name__](model, hub.as_tokenizer(tokenizer))
    raise UnsupportedModelError(
        f"A {type(model).__name__} is not a supported model. Pass a HookedTransformer, a "
        "TransformerBridge, a transformers causal language model, or a name or path. If this wraps "
        "such a model (compiled, parallel or PEFT), pass the model inside it."
    )
