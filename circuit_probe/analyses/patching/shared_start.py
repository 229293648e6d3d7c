"""Computing only once the tokens that come before twins differ, since no patch can change them.

Their keys and values are kept in the model's own cache, which later runs read and never add to. A
start that all prompts share, such as a system prompt, is run once for the task. Where each pair has
a long one of its own, such as a passage, that is run once for its batch.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Args, Hooks, Kwargs
from circuit_probe.inputs.prompts.batches import Ids
from circuit_probe.inputs.tasks.alignment import shared_length
from circuit_probe.inputs.tasks.task_ids import TaskIds
from circuit_probe.models.adapters.huggingface import TransformersAdapter
from circuit_probe.models.anatomy.find_attention import remembered
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.hooks.changes import Forward, this_thread, unwatched
from circuit_probe.models.hooks.device_memory import is_out_of_memory

_SHORTEST = 8
"""With fewer tokens in a start, joining their keys to the rest costs more than it saves."""

HeadVectors = Float[Tensor, "batch head pos d_head"]
_Held = dict[int, list[HeadVectors]]
"""By layer, the keys and the values of some starts."""


class Starts:
    """Which tokens a task's batches leave out. With no `may_skip`, that is none."""

    def __init__(self, session: Session, ids: TaskIds, may_skip: bool) -> None:
        self._session, self._ids = session, ids
        all_attend = len(session.anatomy.attention) == session.n_layers
        self.may_skip = may_skip and all_attend and type(session.adapter) is TransformersAdapter
        self._checked: dict[int, bool] = {}

    @cached_property
    def shared(self) -> int:
        """How many are left out of every prompt."""
        ids = self._ids
        n = int(min(ids.prompt_lengths.min(), shared_length([*ids.clean, *ids.corrupt]))) - 1
        twins = (*ids.twin_in_corrupt, *ids.twin_in_clean)
        moved = ((row[:n] != np.arange(n)).any() or row[n:].min() < n for row in twins)
        return n if n >= _SHORTEST and not any(moved) and self._can_resume(n) else 0

    def length(self, pairs: Sequence[int]) -> int:
        """How many are left out of a batch.

        Its own start repeats the shared one in each row, and takes a forward pass. So it must add
        as many tokens as are shared, and as many as follow it.
        """
        n, longest = int(self._own[list(pairs)].min()), self._ids.lengths[list(pairs)].max()
        worth_it = n - self.shared >= max(_SHORTEST, self.shared, longest - n)
        # One check serves all batches. It leaves two tokens, since one would need no causal mask.
        latest = int(min(self._own.max(), self._ids.lengths.max() - 2))
        return n if worth_it and self._can_resume(latest) else self.shared

    def session(self, pairs: Sequence[int]) -> Session:
        """The one to run a batch in, whose rows are of these pairs."""
        if (n := self.length(pairs)) > self.shared:
            return AfterStart(self._session, [self._ids.clean[pair][:n] for pair in pairs])
        return self._after_shared if n else self._session

    def n_bytes(self, session: Session) -> int:
        """What a batch's session holds for that batch alone. Its cache has a second copy."""
        if not isinstance(session, AfterStart) or session.skipped == self.shared:
            return 0
        return 2 * sum(x.nbytes for both in session.held.values() for x in both)

    @cached_property
    def _after_shared(self) -> AfterStart:
        return AfterStart(self._session, [self._ids.clean[0][: self.shared]])

    @cached_property
    def _own(self) -> Int[np.ndarray, "pair"]:
        """The tokens before each pair's first difference, and before its prompt's last token."""
        ids = self._ids
        same = [shared_length(twins) for twins in zip(ids.clean, ids.corrupt, strict=True)]
        in_line = not ids.aligned and [*map(len, ids.clean)] == [*map(len, ids.corrupt)]
        return np.minimum(same, ids.prompt_lengths - 1) * in_line

    def _can_resume(self, n: int) -> bool:
        if self.may_skip and n not in self._checked:
            session, longest = self._session, max(self._ids.clean, key=len)
            fact = f"resumes at {n} of {len(longest)} in {session.dtype}"
            check = partial(_resumes_exactly, session, longest, n)
            self._checked[n] = remembered(session.trial, fact, check)
        return self.may_skip and self._checked[n]


class AfterStart(Session):
    """A session whose runs are given only the tokens that follow some starts of one length.

    A run has a row for each start, in one copy or several. Its activations have only the later
    positions too, but for keys, values and patterns.
    """

    def __init__(self, session: Session, starts: list[Ids]) -> None:
        vars(self).update(vars(session))
        tokens = torch.tensor(np.stack(starts), dtype=torch.long, device=session.device)
        self.skipped, self.held = tokens.shape[1], _Held()

        def keep_cache(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            result = forward(*args, **kwargs | {"use_cache": True})
            self._cache = result.past_key_values
            return result

        around = [(self.adapter.model, keep_cache)]
        session.run(tokens, logits_at=tokens.new_zeros(1), around=around)
        spare = copy.copy(self._cache)
        spare.layers = list(map(copy.copy, self._cache.layers))
        # No method of ours, or a cycle of references would keep the cache after its batch.
        self._cache.update = partial(_joined, self.held, spare, len(starts))

    def run(
        self, tokens: Tensor, hooks: Hooks = (), *, around: Iterable[Any] = (), **options: Any
    ) -> Any:
        cached = [] if this_thread.in_trial else [(self.adapter.model, self._with_cache)]
        return super().run(tokens, hooks, around=[*around, *cached], **options)

    def _with_cache(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        rows, width = kwargs["attention_mask"].shape
        mask = kwargs["attention_mask"].new_ones(rows, self.skipped + width)
        cached = {"past_key_values": self._cache, "use_cache": True, "attention_mask": mask}
        return forward(*args, **kwargs | cached)


@unwatched()
def _joined(
    held: _Held,
    spare: Any,
    n_rows: int,
    k: HeadVectors,
    v: HeadVectors,
    layer: int,
    *args: Any,
    **kwargs: Any,
) -> tuple[HeadVectors, ...]:
    """What a cache's own `update` would return. A spare shows that once, for each layer."""

    def join(old: HeadVectors, new: HeadVectors) -> HeadVectors:
        copies = new.unflatten(0, (-1, n_rows))
        return torch.cat([old.expand(len(copies), *old.shape), copies], 3).flatten(0, 1)

    if layer not in held:
        both = spare.update(k[:n_rows], v[:n_rows], layer, *args, **kwargs)
        held[layer] = [x[:, :, : -k.shape[2]].detach() for x in both]
    return tuple(map(join, held[layer], (k, v)))


def _resumes_exactly(session: Session, prompt: Ids, n: int) -> bool:
    """Whether the model gives the same logits, if it is run after a start of `n` tokens."""
    tokens = torch.tensor(prompt, dtype=torch.long, device=session.device)[None]
    width = len(prompt) - n
    ends = torch.tensor([width - 1, 2 * width - 1], device=session.device)
    try:
        after = AfterStart(session, [prompt[:n]])
        for _ in range(2):  # A model with a state of its own beside the cache fails the second.
            found = after.run(tokens[:, n:].repeat(2, 1), logits_at=ends)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
    whole = session.run(tokens, logits_at=ends[:1] + n).repeat(2, 1)
    return not differ(found, whole, rounding(session))


def rounding(session: Session) -> float:
    """How far two ways of computing the same logits may differ."""
    return max(1e-4, 4 * torch.finfo(session.dtype).eps)
