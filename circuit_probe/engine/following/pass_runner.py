"""Showing a model's forward passes to the passes that want them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from circuit_probe.engine.open_blocks import CurrentRows, open_edit_notes
from circuit_probe.engine.pass_protocol import AttentionView, LossView, NewBatch, Pass, Start
from circuit_probe.engine.row_positions import RowPositions
from circuit_probe.engine.runs.next_token_loss import has_next, run_losses
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.engine.user_calls import UserPass
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.models.hooks.attention import Attention
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.models.hooks.changes import Changes
from circuit_probe.progress import Bar

ATTACHED: dict[int, nn.Module] = {}
"""By a pass's id, the model that it is attached to."""


class PlaceReader(Pass, ABC):
    """A pass of ours that reads places by hooks of its own, and is shown no attention."""

    @abstractmethod
    def _start(self, session: Session, prompts: Prompts | None, attrs: dict[str, object]) -> None:
        """Called before a run, or with no `prompts` as a `with cp.attach` block begins."""

    @abstractmethod
    def _hooks(
        self, rows: CurrentRows, user_pass: Callable[[], UserPass] | None = None
    ) -> list[tuple[Site, Hook]]:
        """For one of our batches; or with `user_pass`, for all of the user's forward passes."""

    @abstractmethod
    def _finish(self) -> None:
        """Called after the last forward pass."""


class PassRunner:
    """Some passes, sorted by what they want to see."""

    def __init__(
        self,
        session: Session,
        passes: Sequence[Pass],
        prompts: Prompts | None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if any(id(each) in ATTACHED for each in passes):
            raise InputError("That pass is attached to a model just now. Give cp.run another.")
        distinct = {id(each): each for each in passes}.values()
        self.of_places = [each for each in distinct if isinstance(each, PlaceReader)]
        self.of_batches = [each for each in distinct if not isinstance(each, PlaceReader)]
        self.of_loss = [each for each in self.of_batches if _defines(each, "on_loss")]
        self._of_attention = [
            (each, session.layers(each.layers))
            for each in self.of_batches
            if _defines(each, "on_attention") or not _defines(each, "on_loss")
        ]
        self.layers = {layer for _, layers in self._of_attention for layer in layers}
        self.needs_values = any(each.needs_values for each, _ in self._of_attention)
        if self.of_loss:
            session.require_logits()
        subject, self._adapter = session.subject, session.adapter
        name = (session.name, subject.revision) if subject.loaded_by_name else None
        attrs = session.attrs({} if prompts is None else prompts.settings, dtype)
        for reader in self.of_places:
            reader._start(session, prompts, attrs)
        for each in self.of_batches:
            model = (session.adapter.model, name, session.layers(each.layers), session.n_heads)
            each.on_start(Start(*model, session.heads, session.vocabulary, prompts, attrs))

    def begin(self, batch: Batch) -> None:
        notes = open_edit_notes(self._adapter)
        for each in self.of_batches:
            each.on_batch(NewBatch(batch, notes.get("ablated", []), notes.get("edited", [])))

    def show(self, layer: int, batch: Batch, attention: Attention, z: Tensor | None) -> None:
        check_finite(layer, attention, batch)
        view = AttentionView(layer, batch, attention, z)
        for each, layers in self._of_attention:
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

        hooks: list[tuple[Site, Hook]] = []
        for layer in self.layers:
            hooks.append((Site("z", layer), partial(z.__setitem__, layer)))
            hooks.append((Site("view", layer), partial(show, layer)))
        if self.of_places:
            rows = RowPositions.of_batch(batch.tokens, batch.mask, batch.prompt_index.tolist())
            hooks += [hook for reader in self.of_places for hook in reader._hooks(lambda: rows)]
        return hooks


def run_passes(
    session: Session,
    prompts: Prompts,
    passes: Sequence[Pass],
    forward: Callable[[Batch, list[tuple[Site, Hook]]], object] | None = None,
    bar: Bar | None = None,
) -> None:
    """Run the prompts in batches, and show them to the passes.

    `forward` runs one batch with the passes' hooks, for a caller who wants more of it. `bar` is the
    progress bar of a larger job.
    """
    runner = PassRunner(session, passes, prompts)
    only_patterns = not (forward or runner.needs_values or runner.of_loss or runner.of_places)
    with Changes() as changes:
        if runner.layers and only_patterns and not open_edit_notes(session.adapter):
            session.adapter.skip_values(changes, max(runner.layers))
        label = "Reading attention" if runner.of_batches else "Recording"
        for batch in session.batches(prompts, label if bar is None else bar):
            hooks = runner.hooks(batch)
            if forward is not None:
                forward(batch, hooks)
            elif runner.of_loss:
                runner.show_loss(batch, run_losses(session, batch, has_next(batch.mask), hooks))
            else:
                session.run(batch.tokens, hooks)
    for reader in runner.of_places:
        reader._finish()


def check_passes(passes: Sequence[object]) -> None:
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
    """Whether a pass overrides that method of `Pass`."""
    return getattr(getattr(each, method), "__func__", None) is not getattr(Pass, method)
