"""Loss in nats a token: late against early in the context."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch

from circuit_probe.errors import InputError, is_integer
from circuit_probe.runtime.entry import analysis
from circuit_probe.runtime.losses import (
    per_sequence,
    run_losses,
)
from circuit_probe.runtime.options import COMPUTE, TEXT
from circuit_probe.runtime.session import Session
from circuit_probe.tables import make_table, mean_and_sem

Window = int | tuple[int, int] | range | None

# Olsson et al. compare tokens 50 and 500.
_EARLY, _LATE = (40, 60), (490, 510)
_SHORTEST = 10


@analysis(*TEXT, *COMPUTE)
def in_context_score(
    session: Session,
    prompts: Any,
    *,
    early: Window = None,
    late: Window = None,
) -> pd.DataFrame:
    """Loss late in the context less loss early in it. More negative is better.

    `early` and `late` are positions of predicted tokens: one, or `(start, stop)` without `stop`.
    By default they are 40–60 and 490–510, or in shorter prompts the second and the last tenth.
    """
    read = session.own_prompts(prompts)
    windows = [_windows(index, len(ids), early, late) for index, ids in enumerate(read.ids)]
    losses = np.empty((len(read), 2))
    for batch in session.batches(read, "Measuring loss"):
        indices = batch.prompt_index.tolist()
        bounds = torch.tensor([windows[index] for index in indices], device=session.device)
        predicted = torch.arange(batch.tokens.shape[1], device=session.device) + 1
        inside = (predicted >= bounds[..., :1]) & (predicted < bounds[..., 1:])
        found = run_losses(session, batch, inside.any(1))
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
    return make_table(columns, session.attrs(read.settings | {"windows": used}))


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
