"""A task as a sweep or a command is given it: a `Task`, a file, or a name to fit to each model."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from circuit_probe.errors import InputError, check_choice, check_integer, nearest
from circuit_probe.files.atomic import user_path
from circuit_probe.patching.task_argument import TaskLike, make_task
from circuit_probe.runtime.entry import Model
from circuit_probe.tasks.builtin_tasks import MAX_PAIRS, TASK_NAMES
from circuit_probe.tasks.task import MetricLike, Task, read_task
from circuit_probe.tasks.task_ids import METRICS


@dataclass(frozen=True)
class TaskChoice:
    task: Task | str
    metric: MetricLike | None = None
    n_pairs: int | None = None

    @classmethod
    def of(cls, task: TaskLike, metric: MetricLike | None, n_pairs: int | None) -> TaskChoice:
        """Check the arguments, and read a file, with no need for a model."""
        if not (metric is None or callable(metric)):
            check_choice("metric", metric, METRICS)
        if isinstance(task, str) and task in TASK_NAMES:
            n_pairs = None if n_pairs is None else check_integer("n_pairs", n_pairs, 1, MAX_PAIRS)
            return cls(task, metric, n_pairs)
        if isinstance(task, Task):
            task = _with_metric(task, metric)
        elif isinstance(task, str | os.PathLike) and user_path(task).suffix:
            task = read_task(task, metric=metric)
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
        return None if callable(self.metric) else [self.task, self.metric, self.n_pairs]

    @property
    def settings(self) -> dict[str, Any]:
        """For a table's `attrs`."""
        if isinstance(self.task, Task):
            return {"task": self.task.name, "metric": self.task.metric_name}
        metric = "function" if callable(self.metric) else self.metric
        return {"task": self.task, "metric": metric, "n_pairs": self.n_pairs}

    def fitted(self, model: Model, **options: Any) -> Task:
        """The task, drawn for this model if it is a name. `options` are those of `make_task`."""
        if isinstance(self.task, Task):
            return self.task
        options |= {} if self.n_pairs is None else {"n": self.n_pairs}
        return _with_metric(make_task(self.task, model, **options), self.metric)


def _with_metric(task: Task, metric: MetricLike | None) -> Task:
    if metric is None:
        return task
    pairs = (task.clean, task.corrupt, task.answers, task.wrong)
    changed = Task(*pairs, metric=metric, positions=task.positions)
    changed.name = task.name
    return changed
