"""The `with cp.edited`, `cp.ablated` and `cp.attach` blocks that are open on each model.

Edits act in the order in which their blocks were opened, and passes read what they leave. They
reach a forward pass in one of two ways: the user's own passes go through the wrappers of
`user_runs.py`, and ours are given the edits as ordinary hooks, by `forward_pass.run`.

An edit that reaches nothing would look like one that has no effect, so that is refused here.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial

from jaxtyping import Int
from torch import Tensor

from circuit_probe.engine.chosen_positions import ChosenPositions
from circuit_probe.engine.row_positions import RowPositions
from circuit_probe.engine.sites import Site
from circuit_probe.engine.user_calls import UserCalls
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.positions import Positions
from circuit_probe.models.adapters.base import Adapter
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.models.hooks.changes import Changes

CurrentRows = Callable[[], RowPositions]
"""Gives the positions of the forward pass in progress. They are worked out only if it is called."""
Description = Mapping[str, object]


@dataclass(eq=False)
class OpenBlock:
    make_hooks: Callable[[CurrentRows], list[tuple[Site, Hook]]]
    notes: Callable[[], Mapping[str, Sequence[Description]]] | None = None
    """Says what its edits are, under their key in a table's `attrs`. `None` if it only reads."""
    chosen: Sequence[ChosenPositions] = ()
    """The tokens of each of its edits."""
    by_position: bool = False
    """Whether it would treat padding as part of a prompt."""
    thread: int = field(default_factory=threading.get_ident)
    has_run: bool = False
    saw_error: bool = False
    """Whether its edits have acted; and whether a call in it has failed, and so said why not."""

    def hooks(self, rows: CurrentRows) -> list[tuple[Site, Hook]]:
        def fire(hook: Hook, x: Tensor) -> Tensor | None:
            self.has_run = True
            return hook(x)

        return [(site, partial(fire, hook)) for site, hook in self.make_hooks(rows)]

    def check_reached(self) -> None:
        """Called as the user's block ends."""
        if not self.has_run and not self.saw_error:
            raise InputError(
                "No forward pass of this model reached the edits, so they changed nothing. Inside "
                "the block, run the same object that it was given, as far as the edited place. "
                "Analyses of weights ignore edits."
            )
        for chosen in self.chosen:
            chosen.check_reached()


@dataclass
class Watched:
    """One model with open blocks."""

    blocks: dict[OpenBlock, list[tuple[Site, Hook]]] = field(default_factory=dict)
    """Each block's hooks for the user's own forward passes."""
    hooks: dict[Site, Hook] = field(default_factory=dict)
    """All of those, joined into one for each site."""
    calls: UserCalls = field(default_factory=UserCalls)
    name: str = ""
    wrappers: Changes = field(default_factory=partial(Changes, every_thread=True))
    wrapped: set[object] = field(default_factory=set)
    """The sites and attention layers that have a wrapper. They stay until the last block ends."""


watched: dict[int, Watched] = {}
"""By the id of a model's network."""


def editing_blocks(adapter: Adapter) -> list[OpenBlock]:
    found = watched.get(id(adapter.network))
    return [block for block in list(found.blocks) if block.notes] if found else []


def open_edit_hooks(
    adapter: Adapter, tokens: Int[Tensor, "batch pos"], logits_at: Tensor | None = None
) -> list[tuple[Site, Hook]]:
    """The user's open edits, for one of our own runs of these tokens."""
    rows = cache(partial(RowPositions.of_batch, tokens, logits_at=logits_at))
    _shared_positions(adapter)
    return [hook for block in editing_blocks(adapter) for hook in block.hooks(rows)]


def announce(adapter: Adapter, prompts: Prompts, *, answered: bool = False) -> None:
    """Tell the open edits of prompts that an analysis will run, which show them only ids.

    With `answered`, a row may go on past its prompt: the rest is the reply.
    """
    for chosen, positions in _shared_positions(adapter):
        positions.check_count(len(prompts))
        chosen.announce(prompts, answered=answered)


@contextmanager
def edits_must_reach(analysis: str | None) -> Iterator[None]:
    """Around an analysis: refuse its result if an edit was run, and missed what it measures.

    `None` is for runs that measure nothing, as for a mean. What edits reach there does not count.
    """
    blocks = [block for _, block in _edits_of_this_thread()]
    try:
        with ExitStack() as stack:
            for chosen in (each for block in blocks for each in block.chosen):
                stack.enter_context(chosen.apart(analysis))
            yield
    except Exception:
        for block in blocks:
            block.saw_error = True
        raise


def refuse_copy(name: str) -> None:
    """For a model that an analysis has just loaded by its name."""
    for model, block in _edits_of_this_thread():
        if model.name == name:
            block.saw_error = True
            raise InputError(
                f"This call loads its own copy of {name}, which the open cp.edited or cp.ablated "
                "block does not change. Pass it the model that the block was given. For the "
                "unedited result, call it outside the block."
            )


def _edits_of_this_thread() -> list[tuple[Watched, OpenBlock]]:
    opened = [(model, block) for model in list(watched.values()) for block in list(model.blocks)]
    return [
        (x, block) for x, block in opened if block.notes and block.thread == threading.get_ident()
    ]


def _shared_positions(adapter: Adapter) -> list[tuple[ChosenPositions, Positions]]:
    """Those of the open edits. Each prompt's own are refused."""
    found = [(x, x.positions) for b in editing_blocks(adapter) for x in b.chosen if x.positions]
    if any(positions.n_own for _, positions in found):
        raise InputError(
            "An open edit has each prompt's own positions, but an analysis makes batches of its "
            "own. Give positions that are for all prompts, or pass that edit to cp.generate itself."
        )
    return found


def open_edit_notes(adapter: Adapter) -> dict[str, list[dict[str, object]]]:
    """For a table's `attrs`: `"ablated"` and `"edited"`, where there are any."""
    found: dict[str, list[dict[str, object]]] = {}
    for block in editing_blocks(adapter):
        for key, notes in block.notes().items() if block.notes else ():
            found.setdefault(key, []).extend(map(dict, notes))
    return found
