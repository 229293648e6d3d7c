"""A task as a sweep or a command is given it: a `Task`, a file, or a name to fit to each model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from circuit_probe.analyses.patching.task_argument import TaskLike, make_task
from circuit_probe.engine.runs.entry import Model
from circuit_probe.errors import InputError, check_choice, check_integer, nearest
from circuit_probe.inputs.files.atomic import user_path
from circuit_probe.inputs.tasks.builtin_tasks import MAX_PAIRS, TASK_NAMES
from circuit_probe.inputs.tasks.task import Task, read_task
from circuit_probe.inputs.tasks.task_checks import Unequal
from circuit_probe.inputs.tasks.task_ids import METRICS


@dataclass(frozen=True)
class TaskChoice:
    task: Task | str
    n_pairs: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    """For a name, the arguments of `_changed`."""

    @classmethod
    def of(
        cls,
        task: TaskLike,
        *,
        n_pairs: int | None = None,
        columns: Mapping[str, str] | str | None = None,
        chat: bool | None = None,
        **options: Any,
    ) -> TaskChoice:
        """Check the arguments, and read a file, with no need for a model.

        `options` are keywords of `Task`, such as `metric`, which replace the task's own unless
        they are `None`. `chat` makes each text a user's message.
        """
        given = {name: value for name, value in options.items() if value is not None}
        if "metric" in given and not callable(given["metric"]):
            check_choice("metric", given["metric"], METRICS)
        if isinstance(task, str) and task in TASK_NAMES:
            if columns is not None or "long_answers" in given:
                raise InputError(
                    "columns and long_answers describe your own pairs, so they do not apply to "
                    f"the built-in task {task!r}. Leave them out."
                )
            check_choice("unequal", given.get("unequal"), (None, *get_args(Unequal)))
            n_pairs = None if n_pairs is None else check_integer("n_pairs", n_pairs, 1, MAX_PAIRS)
            return cls(task, n_pairs, given | ({"chat": True} if chat else {}))
        if isinstance(task, Task):
            if columns is not None:
                raise InputError("columns names the columns of a task's file, and this is a Task.")
        elif isinstance(task, str | os.PathLike) and user_path(task).suffix:
            task, given = read_task(task, columns=columns, **given), {}
        else:
            raise InputError(
                f"The task is {task!r:.60}, but must be a Task, a file of pairs, or one of "
                f"{', '.join(TASK_NAMES)}.{nearest(task, TASK_NAMES)}"
            )
        if n_pairs is not None:
            raise InputError("n_pairs applies to a named task. Yours has its pairs already.")
        return cls(_changed(task, bool(chat), **given))

    @property
    def is_named(self) -> bool:
        return isinstance(self.task, str)

    @property
    def identity(self) -> object:
        """Its part of a job's key. `None` if the metric is a function, which no key can cover."""
        if isinstance(self.task, Task):
            return self.task.digest()
        return None if callable(self.changes.get("metric")) else self.settings

    @property
    def settings(self) -> dict[str, Any]:
        """For a table's `attrs`."""
        if isinstance(self.task, Task):
            options = {k: v for k, v in self.task.arguments().items() if isinstance(v, str | int)}
            return options | {"task": self.task.name, "metric": self.task.metric_name}
        changes = {k: "function" if callable(v) else v for k, v in self.changes.items()}
        return {"task": self.task, "metric": None, "n_pairs": self.n_pairs} | changes

    def fitted(self, model: Model, **options: Any) -> Task:
        """The task, drawn for this model if it is a name. `options` are those of `make_task`."""
        if isinstance(self.task, Task):
            return self.task
        options |= {} if self.n_pairs is None else {"n": self.n_pairs}
        return _changed(make_task(self.task, model, **options), **self.changes)


def _changed(task: Task, chat: bool = False, **options: Any) -> Task:
    """The same pairs with other options. The model's own replies replace any answers."""
    if "reply_tokens" in options:
        kept = {} if task.wrong is None and task.answers else {"metric": None}
        options = kept | {"answers": None, "wrong": None, "long_answers": None} | options
    if chat and isinstance(task.clean[0], str):
        for side in ("clean", "corrupt"):
            options[side] = [[{"role": "user", "content": text}] for text in getattr(task, side)]
    elif chat and isinstance(task.clean[0][0], int):
        raise InputError("--chat makes each text a user's message, but this task holds token ids.")
    if not options:
        return task
    changed = Task(**task.arguments() | options)
    changed.name = task.name
    return changed
