"""The `with cp.edited`, `cp.ablated` and `cp.attach` blocks that are open on each model.

Edits act in the order in which their blocks were opened, and passes read what they leave. They
reach a forward pass in one of two ways: the user's own passes go through the wrappers of
`user_runs.py`, and ours are given the edits as ordinary hooks, by `forward_pass.run`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from jaxtyping import Int
from torch import Tensor

from circuit_probe.engine.row_positions import RowPositions
from circuit_probe.engine.sites import Site
from circuit_probe.engine.user_calls import UserCalls
from circuit_probe.errors import InputError
from circuit_probe.models.adapters.base import Adapter
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.models.hooks.changes import Changes

CurrentRows = Callable[[], RowPositions]
"""Gives the positions of the forward pass in progress. They are worked out only if it is called."""
Description = Mapping[str, object]


@dataclass(eq=False)
class OpenBlock:
    hooks: Callable[[CurrentRows], list[tuple[Site, Hook]]]
    notes: Callable[[], Mapping[str, Sequence[Description]]] | None = None
    """Says what its edits are, under their key in a table's `attrs`. `None` if it only reads."""
    by_position: bool = False
    """Whether it edits only some tokens."""
    own_run_refusal: str = ""
    """Why it cannot act in an analysis."""


@dataclass
class Watched:
    """One model with open blocks."""

    blocks: dict[OpenBlock, list[tuple[Site, Hook]]] = field(default_factory=dict)
    """Each block's hooks for the user's own forward passes."""
    hooks: dict[Site, Hook] = field(default_factory=dict)
    """All of those, joined into one for each site."""
    calls: UserCalls = field(default_factory=UserCalls)
    wrappers: Changes = field(default_factory=partial(Changes, every_thread=True))
    wrapped: set[object] = field(default_factory=set)
    """The sites and attention layers that have a wrapper. They stay until the last block ends."""


watched: dict[int, Watched] = {}
"""By the id of a model's network."""


def editing_blocks(adapter: Adapter) -> list[OpenBlock]:
    found = watched.get(id(adapter.network))
    return [block for block in list(found.blocks) if block.notes] if found else []


def open_edit_hooks(adapter: Adapter, tokens: Int[Tensor, "batch pos"]) -> list[tuple[Site, Hook]]:
    """The user's open edits, for one of our own runs of these tokens."""
    rows, hooks = cache(partial(RowPositions.of_batch, tokens)), []
    for block in editing_blocks(adapter):
        if block.own_run_refusal:
            raise InputError(block.own_run_refusal)
        hooks += block.hooks(rows)
    return hooks


def open_edit_notes(adapter: Adapter) -> dict[str, list[dict[str, object]]]:
    """For a table's `attrs`: `"ablated"` and `"edited"`, where there are any."""
    found: dict[str, list[dict[str, object]]] = {}
    for block in editing_blocks(adapter):
        for key, notes in block.notes().items() if block.notes else ():
            found.setdefault(key, []).extend(map(dict, notes))
    return found
