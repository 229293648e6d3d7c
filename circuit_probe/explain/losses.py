"""Loss in nats a token: on prompts, on repeats, and late against early in the context."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.data.batches import Batch, Prompts
from circuit_probe.data.targets import has_target, induction_targets
from circuit_probe.errors import InputError, is_integer
from circuit_probe.loading.opening import adapt
from circuit_probe.models.taps import Listener
from circuit_probe.passes.base import Pass
from circuit_probe.runtime.inputs import prompts_for
from circuit_probe.runtime.session import Session, open_session
from circuit_probe.tables import make_table, mean_and_sem

Window = int | tuple[int, int] | range | None

# Olsson et al. compare tokens 50 and 500.
_EARLY, _LATE = (40, 60), (490, 510)
_SHORTEST = 10


def counted_positions(batch: Batch, prompts: Prompts) -> Bool[Tensor, "batch pos"]:
    """Positions with a next token; on random repeats, only those where induction can know it."""
    counted = torch.nn.functional.pad(batch.mask[:, 1:], (0, 1))
    if prompts.random:
        counted &= has_target(induction_targets(batch.tokens, batch.mask), batch.mask)
    return counted


def lacking_loss(prompts: Prompts) -> int | None:
    """The first prompt with no position that counts."""
    for index, ids in enumerate(prompts.ids):
        if len(ids) < 2 or (prompts.random and len(set(ids[:-1])) == len(ids) - 1):
            return index
    return None


def require_loss(prompts: Prompts) -> None:
    if (index := lacking_loss(prompts)) is not None:
        fix = "Lower period." if prompts.random else "Lengthen it."
        raise InputError(f"Prompt {index} has no token to predict, and so no loss. {fix}")


def per_sequence(losses: Float[Tensor, "batch pos"]) -> Float[np.ndarray, "batch"]:
    return losses.cpu().double().nanmean(1).numpy()


def sequence_losses(
    session: Session, prompts: Prompts, passes: Sequence[Pass] = ()
) -> Float[np.ndarray, "prompt"]:
    """Each prompt's loss. The passes watch the same forward passes."""
    require_loss(prompts)
    losses = np.empty(len(prompts))

    def forward(batch: Batch, reader: Listener) -> None:
        found = session.losses(batch, counted_positions(batch, prompts), reader)
        losses[batch.prompt_index.tolist()] = per_sequence(found)

    session.run_passes(prompts, passes, forward)
    return losses


def in_context_score(
    model: Any,
    prompts: Any,
    *,
    early: Window = None,
    late: Window = None,
    batch_size: int | None = None,
    prepend_bos: bool = True,
    truncate: bool = False,
    tokenizer: Any = None,
    dtype: Any = "float32",
) -> pd.DataFrame:
    """Loss late in the context less loss early in it. More negative is better.

    `early` and `late` are positions of predicted tokens: one, or `(start, stop)` without `stop`.
    By default they are 40–60 and 490–510, or in shorter prompts the second and the last tenth.
    """
    adapter = adapt(model, tokenizer, dtype)
    read = prompts_for(adapter, prompts, prepend_bos=prepend_bos, truncate=truncate)
    windows = [_windows(index, len(ids), early, late) for index, ids in enumerate(read.ids)]
    losses = np.empty((len(read), 2))
    with open_session(adapter, dtype, batch_size) as session:
        for batch in session.batches(read, "Measuring loss"):
            indices = batch.prompt_index.tolist()
            bounds = torch.tensor([windows[index] for index in indices], device=adapter.device)
            predicted = torch.arange(batch.tokens.shape[1], device=adapter.device) + 1
            inside = (predicted >= bounds[..., :1]) & (predicted < bounds[..., 1:])
            found = session.losses(batch, inside.any(1))
            for side in (0, 1):
                losses[indices, side] = per_sequence(found.where(inside[:, side], torch.nan))
    score, sem, _ = mean_and_sem(losses[:, 1] - losses[:, 0])
    columns = {
        "loss_early": [losses[:, 0].mean()],
        "loss_late": [losses[:, 1].mean()],
        "score": [score],
        "score_sem": [sem],
    }
    used = [[list(early), list(late)] for early, late in sorted(set(windows))]
    return make_table(columns, adapter.attrs(dtype, read.settings | {"windows": used}))


def _windows(index: int, length: int, early: Window, late: Window) -> tuple[tuple[int, int], ...]:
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
