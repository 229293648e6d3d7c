"""What every kind of model offers to the rest of the package."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuit_probe.data.heads import Head, parse_heads, parse_layers
from circuit_probe.data.vocabulary import Vocabulary
from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.models.layout import Layout
from circuit_probe.tables import provenance


@dataclass(eq=False)
class Call:
    """What is known of the forward pass in progress."""

    tokens: Tensor | None = None
    mask: Tensor | None = None
    position_ids: Tensor | None = None
    n_keys: int | None = None
    """More than the number of tokens when a key-value cache holds earlier ones."""

    def learn(self, other: Call) -> None:
        for field in fields(self):
            if getattr(self, field.name) is None:
                setattr(self, field.name, getattr(other, field.name))


CallReader = Callable[[tuple[Any, ...], dict[str, Any]], Call]


class Adapter(ABC):
    """A view of a live model. It holds no state of the model's, and never changes it."""

    name: str
    revision: str | None = None
    n_heads: int
    n_ctx: int | None
    blocks: list[nn.Module]
    attentions: list[nn.Module]
    embed: nn.Module
    unembed: nn.Module | None
    resumable: bool = True
    """Whether blocks pass on nothing but the stream, so that a run can start midway."""
    needs_position_ids: bool = False
    loaded_by_name: bool = False
    token_frequencies: Float[Tensor, "d_vocab"] | None = None

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self._tokenizer = model, tokenizer

    @abstractmethod
    def call(self, tokens: Int[Tensor, "batch pos"]) -> Tensor:
        """The logits, with every token taken as real."""

    @abstractmethod
    def entries(self) -> list[tuple[nn.Module, CallReader]]:
        """Modules through which a forward pass goes, and how to read their arguments."""

    @abstractmethod
    def layout(self) -> Layout:
        """Where the weights are. Raises `UnsupportedModelError` if they cannot be read."""

    @abstractmethod
    def _make_vocabulary(self, tokenizer: Any) -> Vocabulary: ...

    def computing_in(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        """Whatever the model needs, beside cast weights, to compute in this type."""
        return nullcontext()

    def without_values(self, layer: int) -> AbstractContextManager[Any]:
        """A run that ends at this layer's pattern may be spared the layer's values."""
        return nullcontext()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self._make_vocabulary(self._tokenizer)

    @property
    def network(self) -> nn.Module:
        """The module that holds every weight."""
        return self.model

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def device(self) -> torch.device:
        return next(self.embed.parameters()).device

    def all_heads(self) -> list[Head]:
        return [Head(layer, head) for layer in range(self.n_layers) for head in range(self.n_heads)]

    def heads(self, given: Any) -> list[Head]:
        """The heads that the user named, checked against the model. `None` means all."""
        heads = self.all_heads() if given is None else parse_heads(given)
        for head in heads:
            if head.layer >= self.n_layers or head.head >= self.n_heads:
                raise InputError(f"{self.name} has no head {head.label}: {self._extent()}.")
        return heads

    def layers(self, given: Iterable[int] | None) -> list[int]:
        layers = parse_layers(given) or list(range(self.n_layers))
        if layers and layers[-1] >= self.n_layers:
            raise InputError(f"{self.name} has no layer {layers[-1]}: {self._extent()}.")
        return layers

    def require_unembed(self) -> nn.Module:
        if self.unembed is None:
            raise UnsupportedModelError(
                f"{type(self.model).__name__} has no output layer, so it gives no logits. Load it "
                "with AutoModelForCausalLM."
            )
        return self.unembed

    def attrs(self, dtype: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
        return provenance(self.name, self.revision, dtype, settings)

    def _extent(self) -> str:
        return f"it has {self.n_layers} layers of {self.n_heads} heads, counted from 0"


def read_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The reader for an embedding module."""
    tokens = next(iter((*args, *kwargs.values())), None)
    return Call(tokens=tokens if isinstance(tokens, Tensor) and tokens.ndim == 2 else None)
