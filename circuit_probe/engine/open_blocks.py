"""The `with cp.edited`, `cp.ablated` and `cp.attach` blocks that are open on each model.

Edits act in the order in which their blocks were opened, and passes read what they leave. They
reach a forward pass in one of two ways: the user's own passes go through the wrappers of
`user_runs.py`, and ours are given the edits as ordinary hooks, by `forward_pass.run`.

An edit that reaches nothing would look like one that has no effect, so that is refused here.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial

from jaxtyping import Int
from torch import Tensor

from circuit_probe.engine.chosen_positions import ChosenPositions
from circuit_probe.engine.row_positions import RowPositions
from circuit_probe.engine.sites import Site
from circuit_probe.engine.user_calls import UserCalls
from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.prompts.batches import Prompts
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
    saw_analysis: bool = False
    saw_error: bool = False
    """Whether its edits have acted; and whether an analysis has ended, or a call failed, in it."""

    def hooks(self, rows: CurrentRows) -> list[tuple[Site, Hook]]:
        def fire(hook: Hook, x: Tensor) -> Tensor | None:
            self.has_run = True
            return hook(x)

        return [(site, partial(fire, hook)) for site, hook in self.make_hooks(rows)]

    def check_reached(self) -> None:
        """Called as the user's block ends."""
        never_ran = (
            "No forward pass of this model reached the edits, so they changed nothing. Inside the "
            "block, run the same object that it was given, as far as the edited place. Analyses "
            "of weights ignore edits."
        )
        if not self.has_run and self.saw_analysis:
            raise InputError(never_ran)
        if not self.has_run and not self.saw_error:
            warn(never_ran)  # Perhaps nothing was run at all.
        for number, chosen in enumerate(self.chosen):
            chosen.check_reached(f"Edit {number}")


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
    _refuse_own_positions(adapter)
    return [hook for block in editing_blocks(adapter) for hook in block.hooks(rows)]


def announce(adapter: Adapter, prompts: Prompts, *, answered: bool = False) -> None:
    """Tell the open edits of prompts that an analysis will run, which show them only ids.

    With `answered`, a row may go on past its prompt: the rest is the reply.
    """
    _refuse_own_positions(adapter)
    for chosen in (each for block in editing_blocks(adapter) for each in block.chosen):
        if chosen.positions is not None:
            chosen.positions.check_count(len(prompts))
            chosen.announce(prompts, answered=answered)


@contextmanager
def edits_must_reach(analysis: str) -> Iterator[None]:
    """Around an analysis: refuse its result if an edit was run, and chose nothing that counts."""
    blocks = [block for _, block in _edits_of_this_thread()]
    edits = [(number, chosen) for block in blocks for number, chosen in enumerate(block.chosen)]
    before = [(chosen.n_hits, dict(chosen.answered)) for _, chosen in edits]
    try:
        yield
    except Exception:
        for block in blocks:
            block.saw_error = True
        raise
    finally:
        for (_, chosen), (_, answered) in zip(edits, before, strict=True):
            chosen.answered = answered
    for (number, chosen), (n_hits, _) in zip(edits, before, strict=True):
        if chosen.positions and chosen.missed_since(n_hits):
            raise InputError(
                f"Edit {number}, at positions={chosen.positions.written()!r:.60}, reaches nothing "
                f"that cp.{analysis} measures: those tokens are not there, or come after the last "
                'prediction that counts. ("generated" starts at a text\'s last token, and in a '
                "chat just before its reply.) Choose earlier positions, or pass prompt_length to "
                "cp.edited."
            )
    for block in blocks:
        block.saw_analysis = True


@contextmanager
def preparing(adapter: Adapter) -> Iterator[None]:
    """Around runs that measure nothing, as for a mean: what edits reach there does not count."""
    before = {each: each.n_hits for block in editing_blocks(adapter) for each in block.chosen}
    yield
    for chosen, n_hits in before.items():
        chosen.n_hits = n_hits


def refuse_copy(name: str) -> None:
    """For a model that an analysis has just loaded by its name."""
    if any(model.name == name for model, _ in _edits_of_this_thread()):
        raise InputError(
            f"This call loads its own copy of {name}, which the open cp.edited or cp.ablated block "
            "does not change. Pass it the model that the block was given. For the unedited "
            "result, call it outside the block."
        )


def _edits_of_this_thread() -> list[tuple[Watched, OpenBlock]]:
    opened = [(model, block) for model in list(watched.values()) for block in list(model.blocks)]
    return [
        (x, block) for x, block in opened if block.notes and block.thread == threading.get_ident()
    ]


def _refuse_own_positions(adapter: Adapter) -> None:
    chosen = (each.positions for block in editing_blocks(adapter) for each in block.chosen)
    if any(positions.n_own for positions in chosen if positions):
        raise InputError(
            "An open edit has each prompt's own positions, but an analysis makes batches of its "
            "own. Give positions that are for all prompts, or pass that edit to cp.generate itself."
        )


def open_edit_notes(adapter: Adapter) -> dict[str, list[dict[str, object]]]:
    """For a table's `attrs`: `"ablated"` and `"edited"`, where there are any."""
    found: dict[str, list[dict[str, object]]] = {}
    for block in editing_blocks(adapter):
        for key, notes in block.notes().items() if block.notes else ():
            found.setdefault(key, []).extend(map(dict, notes))
    return found
