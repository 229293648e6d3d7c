"""Loss in nats a token: on each token, and late against early in the context."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.weights.token_tables import token_columns
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.options import ScoringOptions, SeededRunOptions
from circuit_probe.engine.places.ablation_values import AblationMethod, ablator
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.next_token_loss import (
    TokenMask,
    has_next,
    per_sequence,
    predicted_tokens,
    predicting,
    require_loss,
    run_losses,
)
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.engine.sites import Hooks
from circuit_probe.errors import InputError, is_integer
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.inputs.prompts.positions import (
    Positions,
    PositionsLike,
    Prompt,
    Span,
    each_prompt,
    read_position,
    read_positions,
)
from circuit_probe.inputs.prompts.score_targets import Matches, preceding
from circuit_probe.labels import HeadsLike
from circuit_probe.tables import make_table, mean_and_sem

Window = int | tuple[int, int] | range | slice | str | Span | None

_EARLY, _LATE = (40, 60), (490, 510)
"""The default windows, around the tokens 50 and 500 that Olsson et al. compare."""
_SHORTEST = 10
"""In a shorter prompt the default windows are tenths, and a tenth must hold a token."""


@analysis
def token_losses(
    model: Model,
    prompts: PromptsLike | None,
    *,
    positions: PositionsLike = None,
    ablate: HeadsLike | None = None,
    method: AblationMethod = "mean",
    reference: PromptsLike | None = None,
    **options: Unpack[ScoringOptions],
) -> pd.DataFrame:
    """List the loss on each token, and how it changes without some heads.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompts: Text, ids, or what holds them. `None` means `cp.repeated_tokens`.
        positions: The tokens whose loss is listed, such as `"reply"`; all if left out. Each is a
            row's `next_token`.
        ablate: Heads to ablate together.
        method: What replaces their output, as in `cp.ablate_heads`.
        reference: The prompts that the replacement comes from. By default, `prompts`.
        **options: `n_sequences`, `seq_len`, `period`, `seed`, `prepend_bos`, `truncate`,
            `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each `prompt_index` and `position`, with its `token`, the `next_token`, and the
        `loss` on that in nats. `induction_predicts` is true if the same two tokens came earlier
        in the prompt. Chats add the `role` of the next token, whose loss it is. `ablate` adds
        `loss_ablated` and `loss_change`.

    Example:
        >>> losses = cp.token_losses("wired-2l", "abcd abc")
        >>> losses.query("induction_predicts and loss < 0.1")["next_token"].tolist()
        ['b', 'c']
    """
    session = open_session(model, **options)
    session.require_logits()
    read = session.prompts(prompts)
    tokens, settings = chosen_tokens(session, read, positions, prompts)
    hooks, ablation = ablator(session, ablate, method, reference, read)
    return token_loss_table(session, read, hooks, settings | ablation, tokens)


def chosen_tokens(
    session: Session, read: Prompts, positions: PositionsLike, given: object
) -> tuple[list[TokenMask] | None, dict[str, Any]]:
    """For a loss's option `positions`: each prompt's chosen tokens, if any, and the settings."""
    if (chosen := read_positions(positions)) is None:
        return None, {}
    chosen = chosen.fitted(read, session.vocabulary, given)
    tokens = [predicted_tokens(chosen, each) for each in each_prompt(read, session.vocabulary)]
    return tokens, {"positions": chosen.plain()}


def token_loss_table(
    session: Session,
    read: Prompts,
    hooks: Callable[[Batch], Hooks] | None,
    settings: dict[str, Any],
    tokens: list[TokenMask] | None = None,
) -> pd.DataFrame:
    """The table of `token_losses`. `hooks` gives each batch's ablation, if there is one."""
    # These arrays have an entry for every token of every prompt, one prompt after another.
    ids, starts = np.concatenate(list(read.ids)), np.cumsum([0, *map(len, read.ids)])
    losses = np.full((1 + (hooks is not None), len(ids)), np.nan)
    predicts = np.zeros(len(ids), dtype=bool)
    for batch in session.batches(read, "Measuring loss"):
        if (at := has_next(batch.mask) if tokens is None else predicting(batch, tokens)).any():
            row, position = at.nonzero().T
            places = starts[batch.prompt_index[row].cpu().numpy()] + position.cpu().numpy()
            losses[:, places] = _both_losses(session, batch, at, hooks).cpu()[:, at.cpu()].numpy()
            predicts[places] = induction_predicts(batch)[at].cpu().numpy()
    rows = np.flatnonzero(~np.isnan(losses[0]))
    prompt_index = starts.searchsorted(rows, "right") - 1
    token, next_token = (torch.from_numpy(ids[at]).long() for at in (rows, rows + 1))
    columns = {
        "prompt_index": prompt_index,
        "position": rows - starts[prompt_index],
        **token_columns("token", token, session.vocabulary),
        **token_columns("next_token", next_token, session.vocabulary),
    }
    if read.roles:
        roles = np.array([role for each in read.roles for role in each.names()], object)
        columns["role"] = roles[rows + 1]
    columns |= {"loss": losses[0, rows], "induction_predicts": predicts[rows]}
    if hooks is not None:
        columns["loss_ablated"] = losses[1, rows]
        columns["loss_change"] = losses[1, rows] - losses[0, rows]
    return make_table(columns, session.attrs(read.settings | settings))


def induction_predicts(batch: Batch) -> Bool[Tensor, "batch pos"]:
    """Where the next token followed the present one earlier in the prompt."""
    tokens, mask = batch.tokens, batch.mask
    pairs = preceding(tokens, mask) * (tokens.max() + 1) + tokens
    labels = pairs.unique(return_inverse=True)[1]
    seen_before = Matches(labels, labels, mask, gap=1).count > 0
    return seen_before.roll(-1, dims=1) & has_next(mask)


@analysis
def in_context_score(
    model: Model,
    prompts: PromptsLike,
    *,
    early: Window = None,
    late: Window = None,
    ablate: HeadsLike | None = None,
    method: AblationMethod = "mean",
    reference: PromptsLike | None = None,
    **options: Unpack[SeededRunOptions],
) -> pd.DataFrame:
    """Measure how much the model learns from its context: late loss minus early loss.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompts: Text, ids, or what holds them.
        early: The first window: a predicted token's position, `(start, stop)` without `stop`, a
            role or a `cp.Span`. By default 40–60, or in a shorter prompt its second tenth. In a
            chat with a reply, indices and the default take in only the assistant's tokens.
        late: The second window. By default 490–510, or the last tenth.
        ablate: Heads to ablate together.
        method: What replaces their output, as in `cp.ablate_heads`.
        reference: The prompts that the replacement comes from. By default, `prompts`.
        **options: `seed`, `prepend_bos`, `truncate`, `tokenizer`, `batch_size` and `dtype`.

    Returns:
        One row: `loss_early`, `loss_late`, and their difference `score`, in nats. More negative
        is better. `ablate` adds `score_ablated` and `score_change`.

    Example:
        >>> cp.in_context_score("wired-2l", "abcdefghij" * 3)["score"].item() < -1
        True
    """
    session = open_session(model, **options)
    read = session.own_prompts(prompts)
    require_loss(read)
    windows = [_windows(prompt, early, late) for prompt in each_prompt(read, session.vocabulary)]
    sides = list(zip(*windows, strict=True))
    hooks, settings = ablator(session, ablate, method, reference, read)
    losses = np.empty((1 + (hooks is not None), len(read), 2))  # [run, prompt, window]
    for batch in session.batches(read, "Measuring loss"):
        indices = batch.prompt_index.tolist()
        inside = torch.stack([predicting(batch, side) for side in sides], dim=1)
        for run, found in enumerate(_both_losses(session, batch, inside.any(1), hooks)):
            for side in (0, 1):
                losses[run, indices, side] = per_sequence(found.where(inside[:, side], torch.nan))
    scores = losses[..., 1] - losses[..., 0]
    score, sem, _ = mean_and_sem(scores[0])
    columns = {
        "loss_early": [losses[0, :, 0].mean()],
        "loss_late": [losses[0, :, 1].mean()],
        "score": [score],
        "score_sem": [sem],
    }
    if hooks is not None:
        change, sem, _ = mean_and_sem(scores[1] - scores[0])
        columns["score_ablated"] = [scores[1].mean()]
        columns |= {"score_change": [change], "score_change_sem": [sem]}
    extents = {tuple(map(_extent, pair)) for pair in windows}
    used = [[list(early), list(late)] for early, late in sorted(extents)]
    return make_table(columns, session.attrs(read.settings | {"windows": used} | settings))


def _both_losses(
    session: Session,
    batch: Batch,
    at: Bool[Tensor, "batch pos"],
    hooks: Callable[[Batch], Hooks] | None,
) -> Float[Tensor, "run batch pos"]:
    """The clean run's, then the ablated run's if there is one."""
    if hooks is None:
        return run_losses(session, batch, at)[None]
    memory, edits = session.memory(), list(hooks(batch))
    clean = run_losses(session, batch, at, remember=memory)
    resume = Shortcut(memory, min(site.layer for site, _ in edits))
    return torch.stack([clean, run_losses(session, batch, at, edits, shortcut=resume)])


def _windows(prompt: Prompt, early: Window, late: Window) -> tuple[TokenMask, TokenMask]:
    """The tokens of the early and the late window."""
    counted = prompt.roles.counted() if prompt.roles else np.ones(len(prompt.ids), dtype=bool)
    n_counted, rank = int(counted.sum()), counted.cumsum() - 1
    if n_counted < _SHORTEST and (early is None or late is None):
        raise InputError(
            f"{prompt.name} has {n_counted} tokens{'' if counted.all() else ' of the assistant'}, "
            f"and the default windows need {_SHORTEST}. Lengthen it, or pass early= and late=."
        )
    tenth = n_counted // 10
    tenths = (tenth, 2 * tenth), (n_counted - tenth, n_counted)
    defaults = (_EARLY, _LATE) if n_counted >= _LATE[1] else tenths

    def window(name: str, given: Window, default: tuple[int, int]) -> TokenMask:
        if given is None:
            return counted & (default[0] <= rank) & (rank < default[1])
        if isinstance(given, str | Span):
            return predicted_tokens(Positions((read_position(given),)), prompt)
        if not (found := counted & _between(name, given, prompt)).any():
            raise InputError(
                f"{name} is {given!r}, where prompt {prompt.number} has none of the assistant's "
                'tokens, which alone count in a chat. Move it, or name a role such as "user".'
            )
        return found

    first, second = map(window, ("early", "late"), (early, late), defaults)
    if first.argmax() >= second.argmax():
        raise InputError(
            f"In prompt {prompt.number}, early {_extent(first)} must start before late "
            f"{_extent(second)}."
        )
    return first, second


def _between(name: str, given: Any, prompt: Prompt) -> TokenMask:
    """A window that is given by indices."""
    length, bounds = len(prompt.ids), given
    if isinstance(given, slice):
        bounds = range(length)[read_position(given)]  # type: ignore[index]
    if isinstance(bounds, range) and bounds.step == 1:
        bounds = (bounds.start, bounds.stop)
    elif is_integer(bounds):
        start = bounds + length if bounds < 0 else bounds
        bounds = (start, start + 1)
    pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not (pair and all(map(is_integer, bounds)) and 1 <= bounds[0] < bounds[1] <= length):
        raise InputError(
            f"{name} is {given!r}, but prompt {prompt.number} has {length} tokens. Give a "
            f"position, or (start, stop), within 1 to {length - 1}."
        )
    return (bounds[0] <= np.arange(length)) & (np.arange(length) < bounds[1])


def _extent(window: TokenMask) -> tuple[int, int]:
    """Its start and its stop."""
    inside = np.flatnonzero(window)
    return int(inside[0]), int(inside[-1]) + 1
