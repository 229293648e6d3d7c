"""Computing only once the tokens that all of a task's prompts start with, such as a system prompt.

Their keys and values are kept in the model's own cache, which later runs read and never add to.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Args, Hooks, Kwargs
from circuit_probe.inputs.tasks.alignment import shared_length
from circuit_probe.inputs.tasks.task_ids import TaskIds
from circuit_probe.models.adapters.huggingface import TransformersAdapter
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.hooks.changes import Forward, this_thread, unwatched
from circuit_probe.models.hooks.device_memory import is_out_of_memory

_SHORTEST = 8
"""With fewer shared tokens, joining their keys to the rest costs more than it saves."""

HeadVectors = Float[Tensor, "batch head pos d_head"]


class AfterStart(Session):
    """A session whose runs are given only the tokens that follow a start of `length` tokens.

    Its activations have only those positions too, but for keys, values and patterns.
    """

    def __init__(self, session: Session, start: Int[Tensor, "1 pos"]) -> None:
        vars(self).update(vars(session))
        self.length = start.shape[1]
        self._held: dict[int, list[HeadVectors]] = {}

        def keep_cache(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            result = forward(*args, **kwargs | {"use_cache": True})
            self._cache = result.past_key_values
            return result

        session.run(start, logits_at=start.new_zeros(1), around=[(self.adapter.model, keep_cache)])
        self._spare = copy.copy(self._cache)
        self._spare.layers = list(map(copy.copy, self._cache.layers))
        self._cache.update = self._joined

    def run(
        self, tokens: Tensor, hooks: Hooks = (), *, around: Iterable[Any] = (), **options: Any
    ) -> Any:
        cached = [] if this_thread.in_trial else [(self.adapter.model, self._with_cache)]
        return super().run(tokens, hooks, around=[*around, *cached], **options)

    def _with_cache(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        rows, width = kwargs["attention_mask"].shape
        mask = kwargs["attention_mask"].new_ones(rows, self.length + width)
        cached = {"past_key_values": self._cache, "use_cache": True, "attention_mask": mask}
        return forward(*args, **kwargs | cached)

    def _joined(
        self, keys: HeadVectors, values: HeadVectors, layer: int, *args: Any, **kwargs: Any
    ) -> tuple[HeadVectors, ...]:
        """What the cache's own `update` would return. A spare shows that once, for each layer."""
        with unwatched():
            if layer not in self._held:
                both = self._spare.update(keys[:1], values[:1], layer, *args, **kwargs)
                self._held[layer] = [x[:, :, : -keys.shape[2]].detach() for x in both]
            pairs = zip(self._held[layer], (keys, values), strict=True)
            return tuple(torch.cat([old.expand(len(x), -1, -1, -1), x], 2) for old, x in pairs)


def after_start(session: Session, ids: TaskIds) -> AfterStart | None:
    """`None` if the start is short, or if the model gives other logits when it is run this way."""
    n = min(ids.prompt_lengths.min(), shared_length([*ids.clean, *ids.corrupt])) - 1
    twins = (*ids.twin_in_corrupt, *ids.twin_in_clean)
    all_attend = len(session.anatomy.attention) == session.n_layers
    if n < _SHORTEST or type(session.adapter) is not TransformersAdapter or not all_attend:
        return None
    if any((row[:n] != np.arange(n)).any() or row[n:].min() < n for row in twins):
        return None
    tokens = torch.tensor(max(ids.clean, key=len), dtype=torch.long, device=session.device)[None]
    width = tokens.shape[1] - n
    ends = torch.tensor([width - 1, 2 * width - 1], device=session.device)
    try:
        after = AfterStart(session, tokens[:, :n])
        for _ in range(2):  # A model with a state of its own beside the cache fails the second.
            found = after.run(tokens[:, n:].repeat(2, 1), logits_at=ends)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return None
    whole = session.run(tokens, logits_at=ends[:1] + n).repeat(2, 1)
    return None if differ(found, whole, rounding(session)) else after


def rounding(session: Session) -> float:
    """How far two ways of computing the same logits may differ."""
    return max(1e-4, 4 * torch.finfo(session.dtype).eps)
