"""The adapter: one way to call any kind of model, and to ask what it knows of its own parts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuit_probe.models.hooks.changes import Changes

TRIAL_LENGTH = 7
"""Tokens in each row of the trial run, from which a model's parts are found."""


@dataclass(eq=False)
class Call:
    """What is known of the forward pass in progress."""

    tokens: Tensor | None = None
    mask: Tensor | None = None
    position_ids: Tensor | None = None
    n_keys: int | None = None
    """More than the number of tokens when a key-value cache holds earlier ones."""
    layers: set[int] = field(default_factory=set)
    """The layers whose hooks have fired."""

    def learn(self, other: Call) -> None:
        """Fill in what is still unknown, from the arguments of an inner module."""
        for name in ("tokens", "mask", "position_ids"):
            if getattr(self, name) is None:
                setattr(self, name, getattr(other, name))


CallReader = Callable[[tuple[Any, ...], dict[str, Any]], Call]


def read_mask(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return Call(mask=kwargs.get("attention_mask"))


@dataclass
class InlineHeads:
    """The weights of an attention that has no linear modules, as in TransformerLens.

    Each comes with the hook point that its result passes through.
    """

    projections: list[tuple[nn.Module, Float[Tensor, "head d_model d_head"], Tensor]]
    """For queries, keys and values: the module, the weight and the bias."""
    output: tuple[nn.Module, Float[Tensor, "head d_head d_model"], Tensor]


class Adapter(ABC):
    """Wraps a live model. A part that is `None` here is left for the trial run to find."""

    name: str
    n_ctx: int | None = None
    blocks: Sequence[nn.Module] | None = None
    embed: nn.Module | None = None
    unembed: nn.Module | None = None
    gives_logits: bool = True
    needs_position_ids: bool = False
    length_matters: bool = False
    """Whether positions are encoded by the batch's length, so that padding changes the result."""
    query_key_positions: Float[Tensor, "n_ctx d_model"] | None = None
    """Shortformer positions, which are added to what queries and keys read, after the norm."""
    bos_id: int | None = None
    pad_id: int | None = None
    special_ids: Sequence[int] = ()
    default_prepend_bos: bool | None = None
    remembered: bool = True
    """Whether its anatomy depends on nothing but the model, and so can be kept between calls."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def call(self, tokens: Int[Tensor, "batch pos"]) -> Tensor:
        """The logits, with every token taken as real."""

    @abstractmethod
    def entries(self) -> list[tuple[nn.Module, CallReader]]:
        """Modules through which a forward pass goes, and how to read their arguments."""

    @property
    def network(self) -> nn.Module:
        """The module that holds every weight."""
        return self.model

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Every module, listed once: walking the tree is most of a small call's set-up."""
        inner = () if self.network is self.model else self.network.modules()
        return list(dict.fromkeys([*self.model.modules(), *inner]))

    def prepare(self, changes: Changes, dtype: torch.dtype) -> None:
        """Whatever the model needs for our own runs, beside eval mode and cast weights."""
        self.unfuse(changes)

    def unfuse(self, changes: Changes) -> None:
        """Turn off any fused path that would skip the model's own modules."""
        return None

    def advice(self, part: str | None) -> str:
        """A sentence on how the user can name a part that the trial run did not find."""
        return ""

    def check_watchable(self) -> None:
        """Refuse a model whose attention cannot be read in the user's own forward passes."""
        return None

    def inline_heads(self, layer: int) -> InlineHeads | None:
        return None

    def inline_neurons(self, layer: int) -> tuple[nn.Module, Tensor, Tensor] | None:
        """For an MLP with no linear modules: its neurons' hook point, and their weight and bias."""
        return None

    def skip_values(self, changes: Changes, layer: int) -> None:
        """Spare a run that ends at this layer's pattern the work of the layer's values."""
        return None
