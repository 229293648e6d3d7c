"""Recording as much attention as a report can hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circuit_probe.passes.patterns import Patterns
from circuit_probe.prompts.batches import Ids, Prompts
from circuit_probe.runtime.pass_runner import run_passes
from circuit_probe.runtime.session import Session
from circuit_probe.viz.page_data import RecordedPatterns

PATTERN_BYTES = 4_500_000
MAX_SHOWN_TOKENS = 256

_FEWEST_TOKENS = 32


def starts_that_fit(ids: Sequence[Ids], n_heads: int) -> list[Ids]:
    """The start of every prompt, or if those would be too short to read, of the first prompts.

    Attention looks back only, so a cut changes no number.
    """
    lengths = np.array([len(row) for row in ids])
    for limit in range(MAX_SHOWN_TOKENS, 0, -1):
        fitting = int(
            (
                RecordedPatterns.size(lengths.clip(max=limit), n_heads).cumsum() <= PATTERN_BYTES
            ).sum()
        )
        if fitting == len(ids) or (fitting and limit <= _FEWEST_TOKENS):
            break
    return [row[:limit] for row in ids[: max(fitting, 1)]]


def record(
    session: Session, ids: Sequence[Ids], heads: list[str] | None = None
) -> list[RecordedPatterns]:
    """They have no text, since a report stores each prompt's once."""
    patterns = Patterns(heads)
    run_passes(session, Prompts(list(ids)), [patterns])
    return [replace(patterns._recording(number), text="") for number in range(len(ids))]
