"""`cp.Task`: pairs of prompts that differ in what a model should answer."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from circuit_probe.errors import InputError, known_options
from circuit_probe.files import task_files
from circuit_probe.files.atomic import PathLike
from circuit_probe.prompts.vocabulary import Vocabulary
from circuit_probe.tasks import task_checks
from circuit_probe.tasks.task_encoding import encode_task
from circuit_probe.tasks.task_ids import TaskIds

MetricLike = str | Callable[..., Any]

_SHOWN = 3


class Task:
    """Clean prompts, each with a corrupt twin of the same length, as text or as token ids.

    `answers` and `wrong` give each pair a token, or a list of tokens. `metric` is `"logit_diff"`,
    `"prob_diff"`, `"log_prob"`, `"kl"`, or a function `(logits [batch, vocab], prompt_index
    [batch]) → [batch]` of the last position's logits. `positions` maps a name to one index, or to
    one for each pair; BOS counts, and a negative index counts from the end.
    """

    @known_options
    def __init__(
        self,
        clean: Any,
        corrupt: Any,
        answers: Any = None,
        wrong: Any = None,
        *,
        metric: MetricLike | None = None,
        positions: Mapping[str, Any] | None = None,
    ) -> None:
        self.clean, self.corrupt = task_checks.sides(clean, corrupt)
        self.answers = task_checks.tokens("answers", answers, len(self))
        self.wrong = task_checks.tokens("wrong", wrong, len(self))
        self.metric: MetricLike = task_checks.metric(metric, self.answers, self.wrong)
        self.positions = task_checks.positions(positions, len(self))
        self.name: str | None = None
        """A built-in task's name, or the file's."""

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, chosen: Any) -> Task:
        """The task of some pairs, chosen by an index, a slice, a list or a mask."""
        indices = np.atleast_1d(np.arange(len(self))[chosen]).tolist()
        if not indices:
            raise InputError(f"{chosen!r:.60} chooses none of the task's {len(self)} pairs.")

        def some(values: Sequence[Any] | None) -> list[Any] | None:
            return None if values is None else [values[index] for index in indices]

        task = Task(
            *map(some, (self.clean, self.corrupt, self.answers, self.wrong)),
            metric=_Renumbered(self.metric, indices) if callable(self.metric) else self.metric,
            positions={name: some(places) for name, places in self.positions.items()},
        )
        task.name = self.name
        return task

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self._fields() == other._fields()

    def __repr__(self) -> str:
        lines = [
            f"Task of {len(self)} pair{'s' * (len(self) != 1)}; metric {self.metric_name}; "
            f"positions {', '.join(self.positions)}"
        ]
        for index in range(min(len(self), _SHOWN)):
            lines.append(f"{index}  clean    {_short(self.clean[index])}")
            lines.append(f"   corrupt  {_short(self.corrupt[index])}")
            for name, tokens in (("answers", self.answers), ("wrong", self.wrong)):
                if tokens is not None:
                    lines.append(f"   {name:<9}{_short(tokens[index])}")
        return "\n".join(lines + [f"and {len(self) - _SHOWN} more"] * (len(self) > _SHOWN))

    @property
    def metric_name(self) -> str:
        return task_files.FUNCTION if callable(self.metric) else self.metric

    def table(self) -> pd.DataFrame:
        """A row for each pair. Once exported, `read_task` reads it back."""
        return pd.DataFrame(task_files.task_columns(self._fields() | {"metric": self.metric_name}))

    def digest(self) -> str | None:
        """The same for equal tasks in every process; `None` if the metric is a function."""
        if callable(self.metric):
            return None
        return hashlib.sha256(json.dumps(self._fields(), sort_keys=True).encode()).hexdigest()

    def encode(
        self, vocabulary: Vocabulary, n_ctx: int | None, *, prepend_bos: bool | None
    ) -> TaskIds:
        """The task as one model sees it. Every check that needs a model is made here."""
        return encode_task(self, vocabulary, n_ctx, prepend_bos)

    def _fields(self) -> dict[str, Any]:
        names = ("clean", "corrupt", "answers", "wrong", "metric", "positions")
        return {name: getattr(self, name) for name in names}


@known_options
def read_task(path: PathLike, *, metric: MetricLike | None = None) -> Task:
    """Read a task from `.csv`, `.tsv`, `.json`, `.jsonl` or `.parquet`."""
    fields = task_files.read_task_file(path, metric)
    try:
        task = Task(**fields)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    task.name = str(path)
    return task


@dataclass
class _Renumbered:
    """A user's metric looks things up by `prompt_index`, so a slice must pass on the first ones."""

    metric: Callable[..., Any]
    indices: list[int]

    def __call__(self, logits: torch.Tensor, prompt_index: torch.Tensor) -> Any:
        first = torch.tensor(self.indices, device=prompt_index.device)
        return self.metric(logits, first[prompt_index])


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 88 else f"{text[:40]} … {text[-45:]}"
