"""Showing a model's forward passes to the passes that want them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from circuit_probe.errors import InputError
from circuit_probe.hooks.attention import Attention
from circuit_probe.hooks.attention_hooks import Hook
from circuit_probe.hooks.changes import Changes
from circuit_probe.prompts.batches import Batch, Prompts
from circuit_probe.runtime.next_token_loss import has_next, run_losses
from circuit_probe.runtime.pass_protocol import AttentionView, LossView, NewBatch, Pass, Start
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.sites import Site
from circuit_probe.runtime.user_runs import ablations_of

ATTACHED: dict[int, Any] = {}
"""By a pass's id, the model that it is attached to."""


class PassRunner:
    def __init__(
        self, session: Session, passes: Sequence[Pass], prompts: Prompts | None, dtype: Any = None
    ) -> None:
        if any(id(each) in ATTACHED for each in passes):
            raise InputError("That pass is attached to a model just now. Give cp.run another.")
        self._all = list({id(each): each for each in passes}.values())
        self.of_loss = [each for each in self._all if _defines(each, "on_loss")]
        self._layers = [
            (each, session.layers(each.layers))
            for each in self._all
            if _defines(each, "on_attention") or not _defines(each, "on_loss")
        ]
        self.layers = {layer for _, layers in self._layers for layer in layers}
        self.needs_values = any(each.needs_values for each, _ in self._layers)
        if self.of_loss:
            session.require_logits()
        subject, self._adapter = session.subject, session.adapter
        name = (session.name, subject.revision) if subject.loaded_by_name else None
        attrs = session.attrs({} if prompts is None else prompts.settings, dtype)
        for each in self._all:
            model = (session.adapter.model, name, session.layers(each.layers), session.n_heads)
            each.on_start(Start(*model, session.heads, session.vocabulary, prompts, attrs))

    def begin(self, batch: Batch) -> None:
        for each in self._all:
            each.on_batch(NewBatch(batch, ablations_of(self._adapter)))

    def show(self, layer: int, batch: Batch, attention: Attention, z: Tensor | None) -> None:
        check_finite(layer, attention, batch)
        view = AttentionView(layer, batch, attention, z)
        for each, layers in self._layers:
            if layer in layers:
                each.on_attention(view)

    def show_loss(self, batch: Batch, losses: Tensor) -> None:
        for each in self.of_loss:
            each.on_loss(LossView(batch, losses))

    def hooks(self, batch: Batch) -> list[tuple[Site, Hook]]:
        """For one of our own runs of this batch, which begins now."""
        self.begin(batch)
        z: dict[int, Tensor] = {}

        def show(layer: int, attention: Attention) -> None:
            self.show(layer, batch, attention, z.pop(layer))

        kept = [(Site("z", layer), partial(z.__setitem__, layer)) for layer in self.layers]
        return [*kept, *((Site("view", layer), partial(show, layer)) for layer in self.layers)]


def run_passes(
    session: Session,
    prompts: Prompts,
    passes: Sequence[Pass],
    forward: Callable[[Batch, list[tuple[Site, Hook]]], Any] | None = None,
) -> None:
    """`forward` runs one batch with the passes' hooks, for a caller who wants more of it."""
    audience = PassRunner(session, passes, prompts)
    with Changes() as changes:
        if audience.layers and not (forward or audience.needs_values or audience.of_loss):
            session.adapter.skip_values(changes, max(audience.layers))
        for batch in session.batches(prompts, "Reading attention"):
            hooks = audience.hooks(batch)
            if forward is not None:
                forward(batch, hooks)
            elif audience.of_loss:
                audience.show_loss(batch, run_losses(session, batch, has_next(batch.mask), hooks))
            else:
                session.run(batch.tokens, hooks)


def check_passes(passes: Sequence[Any]) -> None:
    if not passes:
        raise InputError("No pass was given. Add one, such as cp.HeadScores().")
    for each in passes:
        if not isinstance(each, Pass):
            raise InputError(
                f"{each!r:.80} is not a pass. Give instances of cp.Pass, such as cp.HeadScores(), "
                "as separate arguments."
            )


def check_finite(layer: int, attention: Attention, batch: Batch) -> None:
    broken = (~attention.finite().to(batch.mask.device) & batch.mask).any(1)
    if broken.any():
        raise InputError(
            f"The attention of layer {layer} is not finite on prompt "
            f"{int(batch.prompt_index[broken][0])}. Half precision can overflow, so compute in "
            "float32; if it already does, check the weights and your hooks for NaN."
        )


def _defines(each: Pass, method: str) -> bool:
    return getattr(getattr(each, method), "__func__", None) is not getattr(Pass, method)
