"""`cp.generate`: continue prompts, with and without edits, from the same random draws.

The model's own `generate` does the work where it has one, always choosing the largest logit. To
sample, Gumbel noise is added to the logits first, which draws exactly from their softmax. Each
prompt has its own stream of noise, so its text does not depend on its batch or on the device, and
the edited text differs from the plain one only because of the edits.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.steering.edit import Edit
from circuit_probe.analyses.steering.edited import block_of_edits, list_edits, locate_edits
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.chosen_positions import COUNTING
from circuit_probe.engine.following.user_runs import hook_user_runs
from circuit_probe.engine.open_blocks import OpenBlock, watched
from circuit_probe.engine.options import SeededRunOptions
from circuit_probe.engine.runs.entry import Model, analysis, force_eager, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Args, Kwargs
from circuit_probe.engine.user_calls import Generation
from circuit_probe.errors import InputError, check_integer, check_number, is_integer
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.positions import Positions, each_prompt, find
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.models.adapters.huggingface import BridgeAdapter, TransformersAdapter
from circuit_probe.models.adapters.plain import PlainAdapter
from circuit_probe.models.hooks.changes import Changes, Forward, has_hooks, this_thread, unwatched
from circuit_probe.models.hooks.module_io import first_tensor, replaced
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table

MAX_NEW_TOKENS = 100_000


@analysis
def generate(
    model: Model,
    prompts: PromptsLike,
    *edits: Edit | Sequence[Edit],
    max_new_tokens: int = 32,
    temperature: float = 0,
    **options: Unpack[SeededRunOptions],
) -> pd.DataFrame:
    """Continue each prompt, and with edits continue it again, to compare the two.

    Args:
        model: A live model, or a name or path to load.
        prompts: Text, ids or chats. A chat gets the assistant's reply, or the rest of it.
        *edits: Changes to make in the second continuation.
        max_new_tokens: The most tokens to add. A continuation also ends at an end-of-text token.
        temperature: 0 takes the likeliest token. Above 0, tokens are drawn from the whole
            distribution at that temperature, with the same random draws for both continuations.
        **options: `seed`, `prepend_bos`, `truncate`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A row for each prompt: `prompt_index, prompt`, and the continuation as `text, text_ids`.
        With edits, also `text_edited, text_edited_ids`.

    Example:
        >>> no_induction = cp.Edit("L1H0", set=0)
        >>> table = cp.generate("wired-2l", "abcdeab", no_induction, max_new_tokens=3)
        >>> table["text"].item(), table["text_edited"].item() == "cde"
        ('cde', False)
    """
    listed = list_edits(edits)
    n_new = check_integer("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS)
    temperature = check_number("temperature", temperature, 0, 1e6)
    session = open_session(model, **options)
    session.require_logits()
    read = session.own_prompts(prompts)
    _check_context(session, read, n_new)
    positions = [
        _checked_positions(session, edit, f"Edit {number}", read, prompts, n_new)
        for number, edit in enumerate(listed)
    ]
    located = locate_edits(session, listed)

    def edits_for(indices: list[int]) -> OpenBlock:
        own = [each and each.for_prompts(indices) for each in positions]
        block = block_of_edits(session, listed, located, own)
        for chosen in block.chosen:
            chosen.announce(read.select(indices))
        return block

    columns: dict[str, object] = {"prompt_index": np.arange(len(read))}
    columns["prompt"] = session.texts(read)
    with Bar("Generating", len(read) * n_new * (2 if listed else 1)) as bar:
        writer = _Writer(session, read, n_new, temperature, bar)
        columns["text"], columns["text_ids"] = writer.continue_all(lambda indices: None)
        if listed:
            columns["text_edited"], columns["text_edited_ids"] = writer.continue_all(edits_for)
    settings = {
        "max_new_tokens": n_new,
        "temperature": temperature,
        "seed": session.options.seed,
        "edits": [edit._note() for edit in listed],
    }
    return make_table(columns, session.attrs(read.settings | settings))


def _check_context(session: Session, prompts: Prompts, n_new: int) -> None:
    for number, ids in enumerate(prompts.ids):
        if session.n_ctx is not None and len(ids) + n_new - 1 > session.n_ctx:
            raise InputError(
                f"Prompt {number} has {len(ids)} tokens, and the model's context is {session.n_ctx}"
                f", so at most {session.n_ctx + 1 - len(ids)} can follow. Lower max_new_tokens."
            )


def _checked_positions(
    session: Session, edit: Edit, called: str, prompts: Prompts, given: object, n_new: int
) -> Positions | None:
    """Refuse an edit that would pass a prompt by, since it would seem to have no effect there."""
    if edit._positions is None:
        return None
    positions = edit._positions.fitted(prompts, session.vocabulary, given)
    for prompt in each_prompt(prompts, session.vocabulary):
        prompt.n_prompt, entries = len(prompt.ids), positions.of(prompt.number)
        ever_run = range(prompt.length + n_new - 1)
        missed = [x for x in entries if not (at := find(x, prompt)) or at.start not in ever_run]
        if missed and (len(missed) == len(entries) or any(map(is_integer, missed))):
            raise InputError(
                f"{called} cannot reach prompt {prompt.number}, which has {prompt.length} tokens, "
                f"at position {missed[0]!r}. {COUNTING}"
            )
    return positions


def continuation(vocabulary: Vocabulary, prompt: list[int], new: list[int]) -> str:
    """Decoded after the prompt, since some tokenizers drop the space that starts a text."""
    if vocabulary.tokenizer is None:
        return vocabulary.text(new)
    start, whole = vocabulary.text(prompt), vocabulary.text(prompt + new)
    return whole[len(start) :] if whole.startswith(start) else vocabulary.text(new)


def end_ids(session: Session) -> list[int]:
    """The tokens that end a text."""
    config = getattr(session.adapter.network, "generation_config", None)
    named = [getattr(x, "eos_token_id", None) for x in (config, session.vocabulary.tokenizer)]
    listed = (np.ravel(ids).tolist() for ids in named if ids is not None)
    return sorted({i for ids in listed for i in ids if i < session.d_vocab})


def pads_safely(session: Session) -> bool:
    """Whether left padding, with a mask and a transformers cache, surely changes nothing."""
    adapter = session.adapter
    return (
        type(adapter) is TransformersAdapter
        and "position_ids" in inspect.signature(type(adapter.network).forward).parameters
        and len(session.anatomy.attention) == session.n_layers
        and not adapter.length_matters
        and not has_hooks(adapter.modules)
    )


class _Writer:
    """Continues batches of the prompts."""

    def __init__(
        self, session: Session, prompts: Prompts, n_new: int, temperature: float, bar: Bar
    ) -> None:
        self.session, self.prompts, self.n_new = session, prompts, n_new
        self.temperature, self.bar, self.adapter = temperature, bar, session.adapter
        self.ends = end_ids(session)

    def continue_all(
        self, edits_for: Callable[[list[int]], OpenBlock | None]
    ) -> tuple[list[str], list[list[int]]]:
        """Each prompt's continuation, as text and as ids. `edits_for` gives each batch's edits."""
        written: dict[int, list[int]] = {}
        for indices in self._plan():
            written |= self._write(indices, edits_for(indices))
        new, vocabulary = [written[i] for i in range(len(written))], self.session.vocabulary
        pairs = zip(self.prompts.ids, new, strict=True)
        return [continuation(vocabulary, prompt.tolist(), ids) for prompt, ids in pairs], new

    def _plan(self) -> list[list[int]]:
        """Prompts of unlike length share a batch only where padding surely changes nothing."""
        session, adapter, pads = self.session, self.adapter, pads_safely(self.session)
        longest = max(map(len, self.prompts.ids)) + self.n_new
        rows = session.options.batch_size or max(1, session.batch_tokens(longest) // longest)
        opened = watched.get(id(adapter.network))
        if opened is None or all(block.notes for block in opened.blocks):
            return list(self.prompts.plan(0, rows, one_length=not pads))
        # An attached pass numbers the prompts as they come, so they must come in their order.
        ids = self.prompts.ids
        runs = [list(run) for _, run in groupby(range(len(ids)), lambda i: pads or len(ids[i]))]
        return [run[start : start + rows] for run in runs for start in range(0, len(run), rows)]

    def _write(self, indices: list[int], edits: OpenBlock | None) -> dict[int, list[int]]:
        """Each prompt's new ids, up to any end-of-text token."""
        session, reversed_ids = self.session, [self.prompts.ids[i][::-1] for i in indices]
        batch = Prompts(reversed_ids).batch(range(len(indices)), session.device)
        tokens, mask = batch.tokens.flip(1), batch.mask.flip(1)  # Padded on the left.
        done, chooser = self.bar.n + len(indices) * self.n_new, _Chooser(self, indices)
        # With no edits of ours, a block is still opened to tell the user's own what the prompt is.
        block = edits or OpenBlock(lambda rows: [])
        follow = edits is not None or id(self.adapter.network) in watched
        with hook_user_runs(session, block) if follow else nullcontext((None, None)) as (_, calls):
            generation = Generation(tokens, mask, ends=self.ends, caller="cp.generate")
            with Changes() as changes, calls.generating(generation) if calls else nullcontext():
                changes.set(this_thread, "own_run", False)
                session.precision.apply(changes)
                session.room.note(tokens)
                new = self._run(changes, tokens, mask, chooser).tolist()
        self.bar.advance(done - self.bar.n)
        rows = [list(takewhile(lambda token: token not in self.ends, row)) for row in new]
        for index, row, finite in zip(indices, rows, chooser.finite(), strict=True):
            if not finite[: len(row) + 1].all():
                raise InputError(
                    f"On prompt {index}{'' if edits is None else ' with the edits'}, the logits "
                    "hold NaN or an infinity, so there is no token to choose. Does an edit or a "
                    "hook divide by zero, or is a value too large for the model's type?"
                )
        return dict(zip(indices, rows, strict=True))

    def _run(
        self,
        changes: Changes,
        tokens: Int[Tensor, "batch pos"],
        mask: Bool[Tensor, "batch pos"],
        chooser: _Chooser,
    ) -> Int[Tensor, "batch new"]:
        adapter, model = self.adapter, self.adapter.model
        if not self._has_own_generate():
            return self._step_by_step(tokens, chooser)
        changes.wrap(model, chooser.around_forward)
        options: dict[str, object]
        if type(adapter) is TransformersAdapter:
            # Its own settings hold penalties and banned tokens. Only its kind of cache is needed.
            own = model.generation_config
            plain = type(own)(cache_implementation=own.cache_implementation)
            changes.set(model, "generation_config", plain)
            if own.cache_implementation:  # With a static cache, it would compile its steps.
                plain.disable_compile = True
                changes.share(force_eager)
            options = {"attention_mask": mask.long(), "eos_token_id": self.ends or None}
            options |= {"pad_token_id": self.ends[0] if self.ends else 0, "use_cache": True}
        else:
            options = {"do_sample": False, "verbose": False, "return_type": "tokens"}
            options |= {"stop_at_eos": bool(self.ends), "eos_token_id": self.ends or None}
        return model.generate(tokens, max_new_tokens=self.n_new, **options)[:, tokens.shape[1] :]

    def _has_own_generate(self) -> bool:
        """Whether it has one whose arguments we know, and that gives what the model would."""
        adapter, model = self.adapter, self.adapter.model
        if isinstance(adapter, PlainAdapter) or not hasattr(model, "generate"):
            return False
        if isinstance(adapter, BridgeAdapter | TransformersAdapter):
            return True
        # A HookedTransformer's finds padding in ids that are all zero, and misplaces these.
        pad = getattr(model.tokenizer, "pad_token_id", 0)
        return bool(pad) and adapter.query_key_positions is None

    def _step_by_step(
        self, tokens: Int[Tensor, "batch pos"], chooser: _Chooser
    ) -> Int[Tensor, "batch new"]:
        """With no cache: the whole text is run for each new token."""
        n_prompt, ends = tokens.shape[1], tokens.new_tensor(self.ends)
        for _ in range(self.n_new):
            logits = chooser.noisy(self.adapter.call(tokens)[:, -1])
            tokens = torch.cat([tokens, logits.argmax(1, keepdim=True).to(tokens)], dim=1)
            if (tokens[:, n_prompt:, None] == ends).flatten(1).any(1).all():
                break
        return tokens[:, n_prompt:]


class _Chooser:
    """Turns one batch's logits into scores whose largest is the token to take."""

    def __init__(self, writer: _Writer, indices: list[int]) -> None:
        self._temperature, self._bar = writer.temperature, writer.bar
        seed = writer.session.options.seed
        self._draws = [np.random.default_rng([seed, index]) for index in indices]
        self._largest: list[Tensor] = []

    def finite(self) -> Bool[Tensor, "batch step"]:
        """Where there was a token to choose. It is read once, so that no step waits for a GPU."""
        return torch.stack(self._largest, 1).isfinite().cpu()

    def noisy(self, logits: Tensor) -> Tensor:
        self._bar.advance(len(logits))
        with unwatched():
            self._largest.append(logits.amax(1))
            if not self._temperature:
                return logits
            noise = np.stack([draw.gumbel(size=logits.shape[1]) for draw in self._draws])
            scaled = self._temperature * torch.from_numpy(noise).float().to(logits.device)
            return logits.float() + scaled

    def around_forward(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        result = forward(*args, **kwargs)
        logits = first_tensor(result)
        assert logits is not None
        last = logits[:, -1]
        if (scores := self.noisy(last)) is last:
            return result
        return replaced(result, logits, scores[:, None])
