"""Recording as much attention as a report can hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circuit_probe.analyses.heads.patterns import Patterns
from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.runs.session import Session
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.views.pages.page_data import RecordedPatterns

PATTERN_BYTES = 4_500_000  # Attention's share of a report, which stays under 10 MB.

_MOST_TOKENS = 256  # Of one prompt.
_FEWEST_TOKENS = 32  # Rather than cut prompts shorter than this, later ones are left out.


def starts_that_fit(ids: Sequence[Ids], n_heads: int) -> list[Ids]:
    """The prompts, cut short or left out until their attention fits in a report.

    A token attends only to earlier ones, so a cut changes no number.
    """
    lengths = np.array([len(row) for row in ids])
    for limit in range(_MOST_TOKENS, 0, -1):
        sizes = RecordedPatterns.size(lengths.clip(max=limit), n_heads)
        fitting = int((sizes.cumsum() <= PATTERN_BYTES).sum())
        if fitting == len(ids) or (fitting and limit <= _FEWEST_TOKENS):
            break
    return [row[:limit] for row in ids[: max(fitting, 1)]]


def record(
    session: Session, prompts: Prompts, heads: list[str] | None = None
) -> list[RecordedPatterns]:
    """The heads' attention on each prompt, without its text, which a report stores elsewhere."""
    patterns = Patterns(heads)
    run_passes(session, Prompts(prompts.ids), [patterns])
    roles = [each.names() for each in prompts.roles or ()] or [[]] * len(prompts)
    return [replace(patterns._recording(n), text="", roles=roles[n]) for n in range(len(prompts))]
