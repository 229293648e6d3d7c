"""Whatever a public function was given as `model`, as a live model with its name and tokenizer."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import nn

from circuit_probe.argument_types import DtypeLike, TokenizerLike
from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.inputs.prompts.tokenizer_conventions import is_outgrown
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.models.adapters.base import Adapter
from circuit_probe.models.adapters.huggingface import TransformersAdapter
from circuit_probe.models.adapters.selection import adapter_for, is_live
from circuit_probe.models.dictionaries.dictionary import Dictionary, ModelWithFeatures
from circuit_probe.models.loading import hub
from circuit_probe.models.loading.opening import load

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass
class Subject:
    """The model under study, with what is known of where it came from."""

    adapter: Adapter
    tokenizer: PreTrainedTokenizerBase | None
    """The tokenizer that the caller gave, if any."""
    compiled: bool = False
    loaded_by_name: bool = False
    replicated: bool = False
    """Whether `DataParallel` runs copies of it on several GPUs."""
    dictionaries: tuple[Dictionary, ...] = ()
    """Those that `cp.with_features` gave it."""

    def check_watchable(self) -> None:
        """Refuse a model whose forward passes cannot be followed as the user makes them."""
        self.adapter.check_watchable()
        if self.replicated:
            raise UnsupportedModelError(
                "DataParallel runs copies of the model, which cannot be followed. Pass "
                "model.module, and run that."
            )

    @property
    def revision(self) -> str | None:
        if isinstance(self.adapter, TransformersAdapter):
            return hub.revision_of(self.adapter.network)
        revision = getattr(self.adapter.model, "revision", None)
        return revision if isinstance(revision, str) else None

    def vocabulary(self, size: int) -> Vocabulary:
        adapter, tokenizer = self.adapter, self.tokenizer
        own = getattr(adapter.model, "tokenizer", None)
        if tokenizer is None and hasattr(own, "all_special_ids"):
            tokenizer = own
        guessed = tokenizer is None and type(adapter) is TransformersAdapter
        if guessed:
            tokenizer = hub.tokenizer_of(adapter.network)
            guessed = not (self.loaded_by_name or _was_given(tokenizer, adapter.network, size))
        return Vocabulary(
            *(size, tokenizer, adapter.bos_id, adapter.special_ids, adapter.default_prepend_bos),
            guessed=guessed,
            config_pad_id=adapter.pad_id,
        )


def _was_given(
    tokenizer: PreTrainedTokenizerBase | None, network: PreTrainedModel, size: int
) -> bool:
    """Whether a resized model's tokenizer came from the user, and not from under its name."""
    if tokenizer is None or not is_outgrown(tokenizer, size):
        return False
    stored = hub.optional_tokenizer(network.config.name_or_path)
    return stored is None or len(stored) != len(tokenizer)


def take(
    model: Any, tokenizer: TokenizerLike | None = None, dtype: DtypeLike = "float32"
) -> Subject:
    """Load the model unless it is live already, and choose its adapter."""
    if isinstance(model, ModelWithFeatures):
        return replace(take(model.original, tokenizer, dtype), dictionaries=model.dictionaries)
    if not is_live(model):
        loaded = load(model, tokenizer=tokenizer, dtype=dtype)
        return Subject(adapter_for(loaded), None, loaded_by_name=not isinstance(model, Mapping))
    adapter = adapter_for(model)
    wrapped = isinstance(model, nn.Module) and model is not adapter.model
    compiled = any(
        hasattr(module.forward, "_torchdynamo_orig_callable")
        or type(module).__name__ == "OptimizedModule"
        or vars(module).get("_compiled_call_impl")
        for module in (model.modules() if wrapped else adapter.modules)
    )
    replicated = isinstance(model, nn.DataParallel) and len(model.device_ids) > 1
    return Subject(adapter, hub.as_tokenizer(tokenizer), compiled, replicated=replicated)


def take_live(model: Any, caller: str, tokenizer: TokenizerLike | None = None) -> Subject:
    """For calls that act on the user's own forward passes, where a name would be of no use."""
    if isinstance(model, str | os.PathLike):
        raise InputError(
            f"{caller} acts on your own forward passes, so it needs the model itself. Call "
            f"model = cp.load({os.fspath(model)!r}) first."
        )
    subject = take(model, tokenizer)
    subject.check_watchable()
    # The model may be called from a compiled function, of which it shows no sign.
    subject.compiled = "torch._dynamo" in sys.modules
    return subject
