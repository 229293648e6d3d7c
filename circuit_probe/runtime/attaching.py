"""Watching the forward passes that a user's own script makes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from circuit_probe.data.batches import Batch
from circuit_probe.data.prompts import looks_padded
from circuit_probe.errors import InputError, warn
from circuit_probe.loading.opening import adapt_live
from circuit_probe.models.attention import Attention
from circuit_probe.models.base import Adapter, Call
from circuit_probe.models.taps import Listener, listening
from circuit_probe.passes.base import Pass
from circuit_probe.runtime.session import OWN_RUN
from circuit_probe.runtime.views import ATTACHED, Audience, check_passes


@contextmanager
def attach(model: Any, *passes: Pass, tokenizer: Any = None) -> Iterator[None]:
    """Show every forward pass inside the block to the passes, after the user's own hooks.

    Outputs and gradients are unchanged.
    """
    check_passes(passes)
    adapter = adapt_live(model, "cp.attach", tokenizer)
    if any(ATTACHED.get(id(each), model) is not model for each in passes):
        raise InputError("That pass is attached to another model. Give each model its own.")
    # A pass that an enclosing block has attached already must not count twice.
    fresh = {id(each): each for each in passes if id(each) not in ATTACHED}
    dtype = next(adapter.embed.parameters()).dtype
    audience = Audience(adapter, list(fresh.values()), dtype, None)
    ATTACHED.update(dict.fromkeys(fresh, model))
    observer = _Observer(adapter, audience)
    try:
        # Layer 0 counts the prompts, even of a forward pass that reaches no other.
        with listening(adapter, Listener({0, *audience.layers}, observer.read)):
            yield
        observer.finish()
    finally:
        for key in fresh:
            del ATTACHED[key]


class _Observer:
    """Makes a batch of each forward pass, or says once why it cannot."""

    def __init__(self, adapter: Adapter, audience: Audience) -> None:
        self._adapter, self._audience = adapter, audience
        self._batches: WeakKeyDictionary[Call, Batch | None] = WeakKeyDictionary()
        self._shown: Counter[int] = Counter()
        self._n_prompts = 0
        self._warned: set[str] = set()

    def read(self, layer: int, attention: Attention, call: Call) -> None:
        if OWN_RUN.get():
            return
        if call not in self._batches:
            self._batches[call] = self._make_batch(call, attention)
        if (batch := self._batches[call]) is not None and layer in self._audience.layers:
            self._shown[layer] += len(batch.tokens)
            if attention.v.dtype.itemsize < 4:
                self._warn_once(
                    f"This forward pass ran in {attention.v.dtype}, and is scored as it ran. Half "
                    "precision can distort attention; cp.score_heads computes in float32."
                )
            self._audience.show(layer, attention, batch)

    def finish(self) -> None:
        if missed := sorted(i for i in self._audience.layers if self._shown[i] < self._n_prompts):
            warn(f"Some forward passes stopped before layers {missed}, which did not see them.")

    def _make_batch(self, call: Call, attention: Attention) -> Batch | None:
        rows, _, queries, keys = attention.shape
        tokens, mask = call.tokens, call.mask
        if mask is not None and isinstance(mask, torch.Tensor):
            mask = torch.atleast_2d(mask)
        usable_mask = mask is None or getattr(mask, "shape", None) == (rows, keys)
        if tokens is None or tokens.shape != (rows, queries) or queries != keys or not usable_mask:
            self._warn_once(
                "Some forward passes were skipped: those that continue from a key-value cache (as "
                "generate does), start from embeddings, or have a mask that is not [batch, pos]. "
                "To measure generated text, run the model once on the finished tokens."
            )
            return None
        tokens = tokens.detach().clone()
        real = torch.ones_like(tokens).bool() if mask is None else mask.to(tokens.device) != 0
        if not real.any(1).all():
            raise InputError("A row of attention_mask has no real token. Remove that prompt.")
        if _is_packed(call, real):
            self._warn_once(
                "Forward passes whose position_ids start again within a row were skipped. Give "
                "each prompt a row of its own."
            )
            return None
        index = torch.arange(rows, device=tokens.device) + self._n_prompts
        self._n_prompts += rows
        batch = Batch(tokens, real, index)

        shifted = bool((real[:, 1:] & ~real[:, :-1]).any())
        if shifted and call.position_ids is None and self._adapter.needs_position_ids:
            self._warn_once(
                "This batch has left padding but no position_ids, which can shift its positions. "
                "It is scored as it ran. Pass position_ids, or pad on the right."
            )
        if mask is None and looks_padded(batch.rows(), self._adapter.vocabulary.pad_id):
            self._warn_once(
                "This batch looks padded but has no attention_mask, so its padding is scored like "
                "any token. Pass the mask."
            )
        return batch

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


def _is_packed(call: Call, real: torch.Tensor) -> bool:
    if call.position_ids is None or call.position_ids.ndim != 2:
        return False
    steps = call.position_ids.to(real.device).diff(dim=1)
    return bool(((steps < 0) & real[:, 1:] & real[:, :-1]).any())
