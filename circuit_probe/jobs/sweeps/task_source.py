"""A task as a sweep or a command is given it: a `Task`, a file, or a name to fit to each model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from circuit_probe.analyses.patching.task_argument import TaskLike, make_task
from circuit_probe.engine.runs.entry import Model
from circuit_probe.errors import InputError, check_choice, check_integer, nearest
from circuit_probe.inputs.files.atomic import user_path
from circuit_probe.inputs.tasks.builtin_tasks import MAX_PAIRS, TASK_NAMES
from circuit_probe.inputs.tasks.task import MetricLike, Task, read_task
from circuit_probe.inputs.tasks.task_checks import LongAnswers, Unequal
from circuit_probe.inputs.tasks.task_ids import METRICS


@dataclass(frozen=True)
class TaskChoice:
    task: Task | str
    metric: MetricLike | None = None
    n_pairs: int | None = None
    unequal: Unequal | None = None

    @classmethod
    def of(
        cls,
        task: TaskLike,
        metric: MetricLike | None = None,
        n_pairs: int | None = None,
        columns: Mapping[str, str] | str | None = None,
        unequal: Unequal | None = None,
        long_answers: LongAnswers | None = None,
    ) -> TaskChoice:
        """Check the arguments, and read a file, with no need for a model.

        `metric`, `unequal` and `long_answers` replace the task's own.
        """
        given: dict[str, Any] = {"metric": metric, "unequal": unequal, "long_answers": long_answers}
        if not (metric is None or callable(metric)):
            check_choice("metric", metric, METRICS)
        if isinstance(task, str) and task in TASK_NAMES:
            if columns is not None or long_answers is not None:
                raise InputError(
                    "columns and long_answers describe your own pairs, so they do not apply to "
                    f"the built-in task {task!r}. Leave them out."
                )
            check_choice("unequal", unequal, (None, *get_args(Unequal)))
            n_pairs = None if n_pairs is None else check_integer("n_pairs", n_pairs, 1, MAX_PAIRS)
            return cls(task, metric, n_pairs, unequal)
        if isinstance(task, Task):
            if columns is not None:
                raise InputError("columns names the columns of a task's file, and this is a Task.")
            task = _changed(task, **given)
        elif isinstance(task, str | os.PathLike) and user_path(task).suffix:
            task = read_task(task, columns=columns, **given)
        else:
            raise InputError(
                f"The task is {task!r:.60}, but must be a Task, a file of pairs, or one of "
                f"{', '.join(TASK_NAMES)}.{nearest(task, TASK_NAMES)}"
            )
        if n_pairs is not None:
            raise InputError("n_pairs applies to a named task. Yours has its pairs already.")
        return cls(task)

    @property
    def is_named(self) -> bool:
        return isinstance(self.task, str)

    @property
    def identity(self) -> object:
        """Its part of a job's key. `None` if the metric is a function, which no key can cover."""
        if isinstance(self.task, Task):
            return self.task.digest()
        newer = [] if self.unequal is None else [self.unequal]  # Stored jobs keep their keys.
        return None if callable(self.metric) else [self.task, self.metric, self.n_pairs, *newer]

    @property
    def settings(self) -> dict[str, Any]:
        """For a table's `attrs`."""
        if isinstance(self.task, Task):
            options = {k: v for k, v in self.task.arguments().items() if isinstance(v, str)}
            return options | {"task": self.task.name, "metric": self.task.metric_name}
        metric = "function" if callable(self.metric) else self.metric
        unequal = {} if self.unequal is None else {"unequal": self.unequal}
        return {"task": self.task, "metric": metric, "n_pairs": self.n_pairs} | unequal

    def fitted(self, model: Model, **options: Any) -> Task:
        """The task, drawn for this model if it is a name. `options` are those of `make_task`."""
        if isinstance(self.task, Task):
            return self.task
        options |= {} if self.n_pairs is None else {"n": self.n_pairs}
        drawn = make_task(self.task, model, **options)
        return _changed(drawn, metric=self.metric, unequal=self.unequal)


def _changed(task: Task, **options: Any) -> Task:
    """The same pairs, with those of these options that are not `None`."""
    if not (given := {name: value for name, value in options.items() if value is not None}):
        return task
    changed = Task(**task.arguments() | given)
    changed.name = task.name
    return changed
