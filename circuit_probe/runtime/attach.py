"""Watching the forward passes that a user's own script makes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from circuit_probe.adapters.base import Call
from circuit_probe.errors import InputError, known_options, warn
from circuit_probe.hooks.attention import Attention
from circuit_probe.hooks.changes import Forward, this_thread
from circuit_probe.hooks.module_io import first_tensor
from circuit_probe.loading.live import take_live
from circuit_probe.prompts.batches import Batch
from circuit_probe.prompts.encoding import looks_padded
from circuit_probe.runtime.entry import in_session, uncompiled
from circuit_probe.runtime.next_token_loss import has_next, next_token_losses
from circuit_probe.runtime.options import Options
from circuit_probe.runtime.pass_protocol import Pass
from circuit_probe.runtime.pass_runner import ATTACHED, PassRunner, check_passes
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.sites import Site
from circuit_probe.runtime.user_runs import CallHook, Calls, hook_user_runs, in_backward


@known_options
@contextmanager
def attach(model: Any, *passes: Pass, tokenizer: Any = None) -> Iterator[None]:
    """Show every forward pass inside the block to the passes, after the user's own hooks.

    Outputs and gradients are unchanged.
    """
    check_passes(passes)
    subject = take_live(model, "cp.attach", tokenizer)
    adapter = subject.adapter
    if any(ATTACHED.get(id(each), adapter.model) is not adapter.model for each in passes):
        raise InputError("That pass is attached to another model. Give each model its own.")
    # A pass that an enclosing block has attached already must not count twice.
    fresh = {id(each): each for each in passes if id(each) not in ATTACHED}
    session = in_session(subject, Options(), lambda session: session)
    dtype = next(session.anatomy.embed.parameters()).dtype
    observer = _Observer(session, PassRunner(session, list(fresh.values()), None, dtype))
    with hook_user_runs(adapter, session.anatomy, observer.hooks(), own_runs=False) as (
        changes,
        calls,
    ):
        for key in fresh:
            changes.later(ATTACHED.pop, key, None)
            ATTACHED[key] = adapter.model
        uncompiled(changes, subject)
        if observer.audience.of_loss:
            changes.wrap(adapter.network, partial(observer.read_loss, calls))
        yield
    observer.finish()


class _Observer:
    """Makes a batch of each forward pass, or says once why it cannot."""

    def __init__(self, session: Session, audience: PassRunner) -> None:
        self._session, self.audience = session, audience
        self._batches: WeakKeyDictionary[Call, Batch | None] = WeakKeyDictionary()
        self._z: WeakKeyDictionary[Call, Tensor] = WeakKeyDictionary()
        self._shown: Counter[int] = Counter()
        self._n_prompts = 0
        self._warned: set[str] = set()

    def hooks(self) -> dict[Site, CallHook]:
        # The first layer counts the prompts, even of a forward pass that reaches no other.
        layers = {*list(self._session.anatomy.attention)[:1], *self.audience.layers}
        hooks: dict[Site, CallHook] = {Site("output", i): self._z.__setitem__ for i in layers}
        return hooks | {Site("view", i): partial(self._read, i) for i in layers}

    def _read(self, layer: int, call: Call, attention: Attention) -> None:
        z = self._z.pop(call, None)
        if in_backward():  # A layer that is repeated must not be counted again.
            return
        if call not in self._batches:
            self._batches[call] = self._make_batch(call, attention.shape)
        if (batch := self._batches[call]) is not None and layer in self.audience.layers:
            self._shown[layer] += len(batch.tokens)
            if attention.v.dtype.itemsize < 4:
                self._warn_once(
                    f"This forward pass ran in {attention.v.dtype}, and is scored as it ran. Half "
                    "precision can distort attention; cp.score_heads computes in float32."
                )
            with torch.no_grad(), torch.autocast(attention.v.device.type, enabled=False):
                self.audience.show(layer, batch, attention, z)

    def read_loss(self, calls: Calls, forward: Forward, args: Any, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        call, watched = calls.last, not this_thread.own_run
        if watched and not self._session.anatomy.attention and call.tokens is not None:
            rows, n = call.tokens.shape
            self._batches[call] = self._make_batch(call, (rows, 0, n, n))
        batch = self._batches.pop(call, None) if watched else None
        if batch is not None:
            logits = getattr(result, "logits", None)
            logits = first_tensor(result) if logits is None else logits
            if logits is None or logits.ndim != 3 or logits.shape[:2] != batch.tokens.shape:
                self._warn_once(
                    "Some forward passes did not return every position's logits, so the passes "
                    "were not shown their loss. Have the model return its logits."
                )
            else:
                at = has_next(batch.mask)
                chosen = logits.detach()[at.to(logits.device)].float().to(at.device)
                self.audience.show_loss(batch, next_token_losses(chosen, batch, at))
        return result

    def finish(self) -> None:
        if missed := sorted(i for i in self.audience.layers if self._shown[i] < self._n_prompts):
            warn(f"Some forward passes stopped before layers {missed}, which did not see them.")

    def _make_batch(self, call: Call, shape: tuple[int, ...]) -> Batch | None:
        rows, _, queries, keys = shape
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
        if shifted and call.position_ids is None and self._session.adapter.needs_position_ids:
            self._warn_once(
                "This batch has left padding but no position_ids, which can shift its positions. "
                "It is scored as it ran. Pass position_ids, or pad on the right."
            )
        if mask is None and looks_padded(batch.rows(), self._session.vocabulary.pad_id):
            self._warn_once(
                "This batch looks padded but has no attention_mask, so its padding is scored like "
                "any token. Pass the mask."
            )
        self.audience.begin(batch)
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
