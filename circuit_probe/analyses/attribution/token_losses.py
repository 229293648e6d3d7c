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
from circuit_probe.engine.runs.next_token_loss import has_next, per_sequence, run_losses
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.engine.sites import Hooks
from circuit_probe.errors import InputError, is_integer
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.inputs.prompts.score_targets import Matches, preceding
from circuit_probe.labels import HeadsLike
from circuit_probe.tables import make_table, mean_and_sem

Window = int | tuple[int, int] | range | None

_EARLY, _LATE = (40, 60), (490, 510)
"""The default windows, around the tokens 50 and 500 that Olsson et al. compare."""
_SHORTEST = 10
"""In a shorter prompt the default windows are tenths, and a tenth must hold a token."""


@analysis
def token_losses(
    model: Model,
    prompts: PromptsLike | None,
    *,
    ablate: HeadsLike | None = None,
    method: AblationMethod = "mean",
    reference: PromptsLike | None = None,
    **options: Unpack[ScoringOptions],
) -> pd.DataFrame:
    """List the loss on each token, and how it changes without some heads.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompts: Text, ids, or what holds them. `None` means `cp.repeated_tokens`.
        ablate: Heads to ablate together.
        method: What replaces their output, as in `cp.ablate_heads`.
        reference: The prompts that the replacement comes from. By default, `prompts`.
        **options: `n_sequences`, `seq_len`, `period`, `seed`, `prepend_bos`, `truncate`,
            `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each `prompt_index` and `position`, with its `token`, the `next_token`, and the
        `loss` on that in nats. `induction_predicts` is true if the same two tokens came earlier
        in the prompt. `ablate` adds `loss_ablated` and `loss_change`.

    Example:
        >>> losses = cp.token_losses("wired-2l", "abcd abc")
        >>> losses.query("induction_predicts and loss < 0.1")["next_token"].tolist()
        ['b', 'c']
    """
    session = open_session(model, **options)
    session.require_logits()
    read = session.prompts(prompts)
    return token_loss_table(session, read, *ablator(session, ablate, method, reference, read))


def token_loss_table(
    session: Session,
    read: Prompts,
    hooks: Callable[[Batch], Hooks] | None,
    settings: dict[str, Any],
) -> pd.DataFrame:
    """The table of `token_losses`. `hooks` gives each batch's ablation, if there is one."""
    starts = np.cumsum([0, *(len(ids) - 1 for ids in read.ids)])
    losses = np.empty((1 + (hooks is not None), starts[-1]))
    tokens, predicts = torch.empty(2, starts[-1], dtype=torch.long), np.empty(starts[-1], bool)
    for batch in session.batches(read, "Measuring loss"):
        if (at := has_next(batch.mask)).any():
            row, position = at.nonzero().T
            places = starts[batch.prompt_index[row].cpu().numpy()] + position.cpu().numpy()
            losses[:, places] = _both_losses(session, batch, at, hooks).cpu()[:, at.cpu()].numpy()
            tokens[:, places] = torch.stack([batch.tokens[row, position + i] for i in (0, 1)]).cpu()
            predicts[places] = induction_predicts(batch)[at].cpu().numpy()
    prompt_index = np.arange(len(read)).repeat(np.diff(starts))
    columns = {
        "prompt_index": prompt_index,
        "position": np.arange(starts[-1]) - starts[prompt_index],
        **token_columns("token", tokens[0], session.vocabulary),
        **token_columns("next_token", tokens[1], session.vocabulary),
        "loss": losses[0],
        "induction_predicts": predicts,
    }
    if hooks is not None:
        columns |= {"loss_ablated": losses[1], "loss_change": losses[1] - losses[0]}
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
        early, late: The position of a predicted token, or `(start, stop)` without `stop`. By
            default 40–60 and 490–510, or in a shorter prompt its second and its last tenth.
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
    windows = [_windows(index, len(ids), early, late) for index, ids in enumerate(read.ids)]
    hooks, settings = ablator(session, ablate, method, reference, read)
    losses = np.empty((1 + (hooks is not None), len(read), 2))  # [run, prompt, window]
    for batch in session.batches(read, "Measuring loss"):
        indices = batch.prompt_index.tolist()
        bounds = torch.tensor([windows[index] for index in indices], device=session.device)
        predicted = torch.arange(batch.tokens.shape[1], device=session.device) + 1
        inside = (predicted >= bounds[..., :1]) & (predicted < bounds[..., 1:])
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
    used = [[list(early), list(late)] for early, late in sorted(set(windows))]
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


def _windows(index: int, length: int, early: Window, late: Window) -> tuple[tuple[int, int], ...]:
    """The early and the late `(start, stop)` for the prompt with this index."""
    if length < _SHORTEST and (early is None or late is None):
        raise InputError(
            f"Prompt {index} has {length} tokens, and the default windows need {_SHORTEST}. "
            "Lengthen it, or pass early= and late=."
        )
    tenth = length // 10
    long = length >= _LATE[1]
    defaults = (_EARLY, _LATE) if long else ((tenth, 2 * tenth), (length - tenth, length))
    found = []
    for name, given, default in zip(("early", "late"), (early, late), defaults, strict=True):
        bounds: Any = default if given is None else given
        if isinstance(bounds, range) and bounds.step == 1:
            bounds = (bounds.start, bounds.stop)
        elif is_integer(bounds):
            bounds = (bounds, bounds + 1)
        pair = isinstance(bounds, tuple | list) and len(bounds) == 2
        if not (pair and all(map(is_integer, bounds)) and 1 <= bounds[0] < bounds[1] <= length):
            raise InputError(
                f"{name} is {given!r}, but prompt {index} has {length} tokens. Give a position, or "
                f"(start, stop), within 1 to {length - 1}."
            )
        found.append((int(bounds[0]), int(bounds[1])))
    if found[0][0] >= found[1][0]:
        raise InputError(f"In prompt {index}, early {found[0]} must start before late {found[1]}.")
    return tuple(found)
