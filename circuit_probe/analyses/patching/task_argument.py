"""`cp.make_task`, and whatever else an analysis takes as its task."""

from __future__ import annotations

import os
from typing import TypeAlias

from typing_extensions import Unpack

from circuit_probe.engine.options import TokenizingOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError, nearest
from circuit_probe.inputs.tasks.builtin_tasks import TASK_NAMES, build_task
from circuit_probe.inputs.tasks.task import Task, read_task

TaskLike: TypeAlias = Task | str | os.PathLike[str]
"""A `Task`, its file, or the name of a built-in one."""


@analysis
def make_task(
    name: str, model: Model, *, n: int = 64, seed: int = 0, **options: Unpack[TokenizingOptions]
) -> Task:
    """Draw the pairs of a built-in task, from the words that suit a model's tokenizer.

    Args:
        name: `"ioi"` (the indirect object), `"greater-than"`, `"induction"`, `"agreement"` (a
            verb's number), `"capitals"` (a country's capital) or `"chat-capitals"` (the same, as a
            chat model's whole reply).
        model: The model that the task is for, or its name.
        n: How many pairs to draw.
        seed: Fixes the draw.
        **options: `tokenizer` and `prepend_bos`.

    Returns:
        A `Task` with answers, wrong tokens and named positions.

    Example:
        >>> list(cp.make_task("induction", "toy-2l", n=8).positions)
        ['a', 'b', 'c', 'd', 'end']
    """
    if not isinstance(name, str) or name not in TASK_NAMES:
        raise InputError(
            f"{name!r:.60} is not a built-in task: they are {', '.join(TASK_NAMES)}. The name "
            f"comes first, and then the model.{nearest(name, TASK_NAMES)}"
        )
    session = open_session(model, **options)
    prepend_bos = session.options.prepend_bos
    return build_task(
        name, session.vocabulary, session.n_ctx, n=n, seed=seed, prepend_bos=prepend_bos
    )


def as_task(session: Session, task: TaskLike, n: int = 64) -> Task:
    """The task that an analysis was given, as a `Task`. A built-in one has `n` pairs."""
    if isinstance(task, str) and task in TASK_NAMES:
        return make_task(task, session, n=n)
    if isinstance(task, os.PathLike) or (isinstance(task, str) and "." in task):
        return read_task(task)
    if not isinstance(task, Task):
        raise InputError(
            f"task is {task!r:.60}, but must be a cp.Task, its file, or one of "
            f"{', '.join(TASK_NAMES)}.{nearest(task, TASK_NAMES)}"
        )
    return task
