"""Choosing the adapter for a live model, inside whatever wraps it."""

from __future__ import annotations

from typing import Any

from torch import nn

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.adapters.base import Adapter
from circuit_probe.models.adapters.hooked import HookedAdapter
from circuit_probe.models.adapters.huggingface import BridgeAdapter, TransformersAdapter
from circuit_probe.models.adapters.plain import NamedParts, PlainAdapter
from circuit_probe.models.dictionaries.dictionary import ModelWithFeatures

# By class name, since no one version of transformer-lens has all of these to import.
_ADAPTERS: dict[str, type[Adapter]] = {
    "AttentionOnlyTransformer": HookedAdapter,
    "HookedTransformer": HookedAdapter,
    "TransformerBridge": BridgeAdapter,
    "PreTrainedModel": TransformersAdapter,
}


def is_live(model: object) -> bool:
    return isinstance(model, nn.Module | NamedParts | ModelWithFeatures)


def adapter_for(model: object) -> Adapter:
    if isinstance(model, ModelWithFeatures):
        return adapter_for(model.original)
    if isinstance(model, NamedParts):
        return PlainAdapter(model)
    if not isinstance(model, nn.Module):
        raise UnsupportedModelError(
            f"A {type(model).__name__} is not a model. Pass a live model, a name or a path."
        )
    kinds = [kind.__name__ for kind in type(model).__mro__]
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return adapter_for(model.module)
    if "OptimizedModule" in kinds:
        return adapter_for(next(model.children()))
    if "PeftModel" in kinds or "PeftMixedModel" in kinds:
        return adapter_for(_inside_peft(model))
    known = next((_ADAPTERS[name] for name in kinds if name in _ADAPTERS), None)
    return PlainAdapter(NamedParts(model)) if known is None else known(model)


def _inside_peft(model: Any) -> nn.Module:
    """The model inside a PEFT wrapper. An adapter that the wrapper itself applies is refused."""
    for config in (model.peft_config[name] for name in model.active_adapters):
        outside = config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)
        if outside or config.peft_type.value in ("XLORA", "POLY"):
            raise UnsupportedModelError(
                f"This {config.peft_type.value} adapter acts from outside the model's layers, so "
                "its heads cannot be read with it active. To study the model without it, pass "
                "model.get_base_model()."
            )
    return model.base_model.model
