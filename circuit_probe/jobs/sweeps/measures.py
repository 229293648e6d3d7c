"""What one job measures on a prepared model: head scores, head effects, or a circuit."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.analyses.circuits.evaluation import group_effects
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.heads.head_scores import HeadScores
from circuit_probe.analyses.patching.activation_patching import patch
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.runs.next_token_loss import (
    counted_positions,
    lacking_loss,
    per_sequence,
    run_losses,
)
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Hooks
from circuit_probe.inputs.prompts.batches import Batch
from circuit_probe.jobs.sweeps.task_source import TaskChoice
from circuit_probe.tables import make_table

GAP_COLUMNS = ("clean", "corrupt", "does_task", "gap", "gap_sem")
"""A model does the task if the gap between its two metrics is two standard errors above zero."""


def head_scores(session: Session, prompts: PromptsLike | None) -> pd.DataFrame:
    """The score table. Its `attrs` have the loss on repeats, from the same runs if possible."""
    scores, repeats = HeadScores(), session.prompts(None)
    has_loss = session.adapter.gives_logits and lacking_loss(repeats) is None
    losses: list[float] = []

    def with_loss(batch: Batch, hooks: Hooks) -> None:
        at = counted_positions(batch, repeats)
        losses.extend(per_sequence(run_losses(session, batch, at, hooks)))

    if prompts is not None or not has_loss:
        run_passes(session, session.prompts(prompts), [scores])
    if has_loss:
        run_passes(session, repeats, [scores] if prompts is None else [], with_loss)
    result = scores.table()
    result.attrs["loss_on_repeats"] = math.fsum(losses) / len(losses) if has_loss else math.nan
    return result


def head_effects(session: Session, task: TaskChoice, **patching: Any) -> pd.DataFrame:
    """The patch table, with whether the model does the task at all."""
    pairs = task.fitted(session, seed=session.options.seed)
    return _with_gap(patch(session, pairs, **patching))


def circuit_effects(session: Session, task: TaskChoice, circuit: Circuit) -> pd.DataFrame:
    """A row for the circuit, with its faithfulness, and then one with each group's effect."""
    groups = group_effects(session, task.fitted(session, seed=session.options.seed), circuit)
    no_value = [math.nan] * len(groups)
    columns = {
        "group": np.array([None, *groups["group"]], object),
        "name": ["circuit", *circuit.groups["name"]],
        **{name: [groups.attrs[name], *no_value] for name in ("faithfulness", "faithfulness_sem")},
        **{name: [math.nan, *groups[name]] for name in ("effect", "effect_sem")},
    }
    return _with_gap(make_table(columns, groups.attrs))


def _with_gap(result: pd.DataFrame) -> pd.DataFrame:
    attrs = result.attrs
    attrs["gap"] = attrs["clean"] - attrs["corrupt"]
    attrs["does_task"] = bool(attrs["gap"] > 2 * np.nan_to_num(attrs["gap_sem"]))
    for name in GAP_COLUMNS:
        result[name] = attrs[name]
    return result


MEASURES: dict[str, Callable[..., pd.DataFrame]] = {
    "prompts": head_scores,
    "task": head_effects,
    "circuit": circuit_effects,
}
