"""Watching the forward passes that a user's own script makes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from circuit_probe.argument_types import TokenizerLike
from circuit_probe.engine.chosen_positions import ChosenPositions
from circuit_probe.engine.following.pass_runner import ATTACHED, PassRunner, check_passes
from circuit_probe.engine.following.user_runs import hook_user_runs
from circuit_probe.engine.open_blocks import CurrentRows, OpenBlock
from circuit_probe.engine.options import Options
from circuit_probe.engine.pass_protocol import Pass
from circuit_probe.engine.runs.entry import LiveModel, in_session
from circuit_probe.engine.runs.next_token_loss import has_next, next_token_losses
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Args, Kwargs, Site
from circuit_probe.engine.user_calls import UserCalls, UserPass, in_backward
from circuit_probe.errors import InputError, known_options, warn
from circuit_probe.inputs.prompts.batches import Batch
from circuit_probe.inputs.prompts.positions import roles_of_ids
from circuit_probe.models.hooks.attention import Attention
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.models.hooks.changes import Forward, this_thread
from circuit_probe.models.hooks.module_io import first_tensor
from circuit_probe.models.loading.live import take_live


@known_options
@contextmanager
def attach(
    model: LiveModel, *passes: Pass, tokenizer: TokenizerLike | None = None
) -> Iterator[None]:
    """Let passes watch the forward passes that your own code makes inside a `with` block.

    They see each activation after your own hooks and edits. Outputs and gradients are unchanged,
    and nothing stays on the model.

    Args:
        model: The live model that your code calls.
        *passes: The measurements to make, such as `cp.HeadScores()`. They keep the results.
        tokenizer: A tokenizer, or its name or folder, for a model that has none of its own.

    Returns:
        A context manager.

    Example:
        >>> model, scores = cp.load("wired-2l"), cp.HeadScores()
        >>> with cp.attach(model, scores):
        ...     logits = model("abcabc")
        >>> scores.table().nlargest(1, "induction")["label"].item()
        'L1H0'
    """
    check_passes(passes)
    subject = take_live(model, "cp.attach", tokenizer)
    adapter = subject.adapter
    if any(ATTACHED.get(id(each), adapter.model) is not adapter.model for each in passes):
        raise InputError("That pass is attached to another model. Give each model its own.")
    # A pass that an enclosing block has attached already must not count twice.
    fresh = [each for each in passes if id(each) not in ATTACHED]

    def start(session: Session) -> _Observer:
        dtype = next(session.anatomy.embed.parameters()).dtype
        return _Observer(session, PassRunner(session, fresh, None, dtype))

    observer = in_session(subject, Options(), start)
    with hook_user_runs(observer.session, OpenBlock(observer.hooks)) as (changes, calls):
        observer.calls = calls
        for key in map(id, fresh):
            changes.later(ATTACHED.pop, key, None)
            ATTACHED[key] = adapter.model
        if observer.runner.of_loss:
            changes.wrap(adapter.network, observer.read_loss)
        yield
    observer.finish()


class _Observer:
    """Makes a batch of each forward pass, or says why it cannot."""

    calls: UserCalls

    def __init__(self, session: Session, runner: PassRunner) -> None:
        self.session, self.runner = session, runner
        self._batches: WeakKeyDictionary[UserPass, Batch | None] = WeakKeyDictionary()
        self._z: WeakKeyDictionary[UserPass, Tensor] = WeakKeyDictionary()
        self._shown: Counter[int] = Counter()
        self._tokens = ChosenPositions("The pass", None, lambda: session.vocabulary)
        self._n_prompts = 0
        self._warn_once = cache(warn)

    def hooks(self, rows: CurrentRows) -> list[tuple[Site, Hook]]:
        hooks = []
        for reader in self.runner.of_places:
            hooks += reader._hooks(rows, lambda: self.calls.current)
        # The first layer counts the prompts, even of a forward pass that reaches no other.
        first = list(self.session.anatomy.attention)[:1] if self.runner.of_batches else []
        for layer in {*first, *self.runner.layers}:
            hooks.append((Site("output", layer), self._keep_output))
            hooks.append((Site("view", layer), partial(self._read, layer)))
        return hooks

    def _keep_output(self, z: Tensor) -> None:
        self._z[self.calls.current] = z

    def _read(self, layer: int, attention: Attention) -> None:
        call = self.calls.current
        z = self._z.pop(call, None)
        if in_backward():  # A layer that gradient checkpointing repeats must not be counted again.
            return
        if call not in self._batches:
            self._batches[call] = self._make_batch(call, attention.shape)
        if (batch := self._batches[call]) is not None and layer in self.runner.layers:
            self._shown[layer] += len(batch.tokens)
            if attention.v.dtype.itemsize < 4:
                self._warn_once(
                    f"This forward pass ran in {attention.v.dtype}, and is scored as it ran. Half "
                    "precision can distort attention; cp.score_heads computes in float32."
                )
            with torch.no_grad(), torch.autocast(attention.v.device.type, enabled=False):
                self.runner.show(layer, batch, attention, z)

    def read_loss(self, forward: Forward, args: Args, kwargs: Kwargs) -> object:
        result = forward(*args, **kwargs)
        call, watched = self.calls.last, not this_thread.own_run
        if watched and not self.session.anatomy.attention and call.tokens is not None:
            rows, n = call.tokens.shape
            self._batches[call] = self._make_batch(call, (rows, 0, n, n))
        batch = self._batches.pop(call, None) if watched else None
        if batch is not None:
            logits = getattr(result, "logits", None)
            logits = first_tensor(result) if logits is None else logits
            if logits is None or logits.ndim != 3 or logits.shape[:2] != batch.tokens.shape:
                raise InputError(
                    "This forward pass did not return every position's logits, so the passes "
                    "cannot be shown its loss. Have the model return its logits, and run it once "
                    "on any text that it generates."
                )
            at = has_next(batch.mask)
            chosen = logits.detach()[at.to(logits.device)].float().to(at.device)
            self.runner.show_loss(batch, next_token_losses(chosen, batch, at))
        return result

    def finish(self) -> None:
        for reader in self.runner.of_places:
            reader._finish()
        if missed := sorted(i for i in self.runner.layers if self._shown[i] < self._n_prompts):
            warn(f"Some forward passes stopped before layers {missed}, which did not see them.")

    def _make_batch(self, call: UserPass, shape: tuple[int, ...]) -> Batch | None:
        rows, _, queries, keys = shape
        generation, tokens = call.generation, call.tokens
        if queries != keys or (generation is not None and generation.first is not call):
            self._warn_once(
                "Forward passes that continue a text, from a key-value cache or in generate, were "
                "skipped. To measure generated text, run the model once on the finished tokens."
            )
            return None
        if generation is not None and call.size is not None:
            tokens = call.rows.tokens
        if tokens is None or tokens.shape != (rows, queries):
            raise InputError(
                "This forward pass starts from embeddings or from a later layer, so its tokens "
                "are unknown. Pass the model ids, or run it outside the cp.attach block."
            )
        tokens, real = tokens.clone(), self._tokens.mask(call.rows, queries).to(tokens.device)
        if not real.any(1).all():
            raise InputError("A row of attention_mask has no real token. Remove that prompt.")
        batch = Batch(tokens, real, torch.arange(rows, device=tokens.device) + self._n_prompts)
        if self.runner.of_loss:
            batch.roles = roles_of_ids(batch.rows(), self.session.vocabulary)
        self._n_prompts += rows
        self.runner.begin(batch)
        return batch
