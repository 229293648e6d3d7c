"""Fitting the work into a device's memory.

1. A batch is sized from the memory that is free when the call begins, by a rough cost for a token.
2. If memory still runs out, the batch is halved, and the call starts again on the same prepared
   model. The longest prompts go first, so little is lost, and no loop has to undo half a batch.
3. If one prompt at a time does not fit either, the error says what would help.
"""

from __future__ import annotations

import gc
import io
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor

from circuit_probe.engine.pass_protocol import Pass
from circuit_probe.errors import InputError, first_line
from circuit_probe.models.anatomy.parts import Anatomy
from circuit_probe.models.anatomy.trial_run import TrialRun
from circuit_probe.models.hooks.changes import this_thread
from circuit_probe.models.hooks.device_memory import free_bytes, is_out_of_memory
from circuit_probe.models.hooks.stored_weights import devices_of

T = TypeVar("T")

_CPU_TOKENS = 1024
"""A larger batch is no faster on a CPU, since it falls out of the cache."""
_NARROW_STREAM = 512
"""A model this narrow does so little with a token that it takes batches four times as large."""
_CPU_PATTERN_ENTRIES = 2**26
"""The most entries in one layer's pattern on a CPU: 256 MB."""
_CPU_LOGITS = 2**28
"""The most logits in one batch on a CPU: 1 GB."""
_CPU_BYTES = 2**29
"""What an analysis may keep for one batch on a CPU, whose free memory others may take."""
_ACCELERATOR_TOKENS = 2**15
"""Enough to keep the largest accelerator busy."""
_VECTORS_PER_LAYER = 24
"""About how many vectors as wide as the stream a gradient run keeps, for each token and layer."""
_REPLAYED_ITEMS = 2**11
"""How many items of a generator are kept, in case the call has to start again."""
_ADVICE = (
    'Free some memory, load the model with dtype="auto" to keep half-precision weights, or with '
    'device="auto" to spread it over more devices.'
)


class DoesNotFit(InputError, torch.OutOfMemoryError):
    """Also what torch itself raises, so that a user's handler for that still sees it."""


class Room:
    """How much work fits at once, for one session."""

    def __init__(self, trial: TrialRun, anatomy: Anatomy) -> None:
        self._trial, self._anatomy = trial, anatomy
        self._on_cpu = trial.device.type == "cpu"
        self._halvings, self._ceiling = 0, _ACCELERATOR_TOKENS
        self._last_token_budget = 0
        self.most_rows = self._most_tokens = 0

    @cached_property
    def _free(self) -> int:
        free = [free_bytes(each) for each in devices_of(self._trial.modules) if each.type != "cpu"]
        # Rounded down to a power of two, so that a call usually gets the same batches twice.
        return 1 << max(1, min(free or [free_bytes(self._trial.device)])).bit_length() - 1

    @property
    def bytes(self) -> int:
        """What an analysis may keep for one batch, beside the model's own activations."""
        return (_CPU_BYTES if self._on_cpu else self._free // 4) >> self._halvings

    def tokens(self, longest: int) -> int:
        """How many tokens a batch may hold, if its longest prompt has this many."""
        d_vocab, width = next(self._anatomy.embed.parameters()).shape[:2]
        pattern = self._anatomy.n_heads * longest
        if self._on_cpu:
            usual = _CPU_TOKENS * (4 if width <= _NARROW_STREAM else 1)
            tokens = min(usual, _CPU_PATTERN_ENTRIES // pattern, _CPU_LOGITS // d_vocab)
        else:
            kept = _VECTORS_PER_LAYER * width * len(self._anatomy.blocks)
            # Logits and patterns are each held up to four times over, on the way to a result.
            numbers = kept + 4 * (d_vocab + pattern)
            tokens = self._free // (numbers * self._trial.dtype.itemsize)
        self._last_token_budget = max(1, min(tokens, self._ceiling))
        return self._last_token_budget

    def note(self, tokens: Int[Tensor, "batch pos"]) -> None:
        """Record the size of a forward pass, which is what `halve` will halve."""
        if not this_thread.in_trial:
            self.most_rows = max(self.most_rows, len(tokens))
            self._most_tokens = max(self._most_tokens, tokens.numel())

    def halve(self) -> bool:
        """Make later batches half as large, and say whether that can help."""
        if self.most_rows == 1 or self._last_token_budget <= 1:
            return False
        self._ceiling = (
            min(self._last_token_budget, self._most_tokens or self._last_token_budget) // 2
        )
        self._halvings += 1
        self._last_token_budget = self.most_rows = self._most_tokens = 0
        return True


opened_sessions: ContextVar[list[tuple[object, Any]]] = ContextVar("opened_sessions")
"""Where `open_session` leaves each model of the innermost analysis, with the session it made."""


def within_memory(analysis: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    """Call an analysis, and again with half the batch for as long as it runs out of memory."""
    given: dict[Any, Any] = {  # By place or by name.
        key: _Replay(x) if isinstance(x, Iterator) and not isinstance(x, io.IOBase) else x
        for key, x in chain(enumerate(args), kwargs.items())
    }
    # A pass that has seen half a batch must forget it, which only one that began empty can do.
    began_empty = all(getattr(x, "is_empty", False) for x in given.values() if isinstance(x, Pass))
    outer = opened_sessions.set(opened := list[tuple[object, Any]]())
    try:
        while True:
            fresh = {key: iter(x) if isinstance(x, _Replay) else x for key, x in given.items()}
            try:
                return analysis(*[fresh.pop(place) for place in range(len(args))], **fresh)
            except (RuntimeError, MemoryError) as error:
                if isinstance(error, DoesNotFit) or not is_out_of_memory(error):
                    raise
                cause = first_line(error)
            gc.collect()  # The error's frames held the batch's tensors.
            _halve_batches(given, opened, began_empty, cause)
            opened.clear()
    finally:
        opened_sessions.reset(outer)


def _halve_batches(
    given: dict[Any, Any], opened: list[tuple[object, Any]], began_empty: bool, cause: str
) -> None:
    """Put each model's session in its place among the arguments, or say why that cannot help."""
    if not opened:
        raise DoesNotFit(f"The model leaves no memory to run in. {_ADVICE} ({cause})")
    (model, first), rooms = opened[0], {session.room for _, session in opened}
    rows = max(room.most_rows for room in rooms)
    if not sum(room.halve() for room in rooms):
        raise DoesNotFit(
            f"{first.name} runs out of memory on {first.device}, even with one prompt at a time. "
            f"Use shorter prompts. {_ADVICE} ({cause})"
        )
    is_whole = all(x.is_whole for x in given.values() if isinstance(x, _Replay))
    if not (began_empty and is_whole and any(x is model for x in given.values())):
        raise DoesNotFit(
            f"{first.name} ran out of memory on {first.device}, too late for this call to start "
            f"again. Call it again with batch_size={max(1, rows // 2)}. ({cause})"
        )
    for each in given.values():
        if isinstance(each, Pass):
            each.reset()  # type: ignore[attr-defined]
    given.pop("batch_size", None)  # The sessions carry it from now on.
    for model, session in opened:
        if (size := session.options.batch_size) is not None:
            session = session.with_options(batch_size=max(1, min(size, rows) // 2))
        given |= {key: session for key, x in given.items() if x is model}


class _Replay:
    """Gives a generator's items from the first on, each time that it is iterated."""

    def __init__(self, items: Iterator[object]) -> None:
        self._items, self._seen = items, list[object]()
        self.is_whole = True

    def __iter__(self) -> Iterator[object]:
        return chain(self._seen.copy(), map(self._keep, self._items))

    def _keep(self, item: object) -> object:
        self.is_whole = self.is_whole and len(self._seen) < _REPLAYED_ITEMS
        if self.is_whole:
            self._seen.append(item)
        else:
            self._seen.clear()
        return item
