"""`cp.Task`: pairs of prompts that differ in what a model should answer."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from circuit_probe.argument_types import PromptsLike, TokenLike
from circuit_probe.errors import InputError, known_options
from circuit_probe.files import task_files
from circuit_probe.files.atomic import PathLike
from circuit_probe.prompts.vocabulary import Vocabulary
from circuit_probe.tasks import task_checks
from circuit_probe.tasks.task_encoding import encode_task
from circuit_probe.tasks.task_ids import MetricLike as MetricLike
from circuit_probe.tasks.task_ids import TaskIds

AnswersLike: TypeAlias = TokenLike | Iterable[TokenLike | Iterable[TokenLike]] | torch.Tensor
"""One token for all pairs; or for each pair a token, or a list of tokens that count alike."""

_SHOWN = 3  # How many pairs a printed task shows.


class Task(task_checks.TaskFields):
    """A behaviour, as pairs of prompts: a clean one, and a corrupt twin that changes the answer.

    `len(task)` counts the pairs, and `task[:8]` is a task of some of them.

    Args:
        clean: The prompts that show the behaviour, as text, chats or token ids.
        corrupt: A twin for each, with as many tokens.
        answers: The right next token of each clean prompt, or a list of right ones.
        wrong: The tokens to compare the answers with, in the same form.
        metric: The number that is read from the last position's logits: `"logit_diff"` (the
            default with `wrong`), `"prob_diff"`, `"log_prob"` (with only `answers`), `"kl"` (with
            neither), or a function `(logits [row, vocab], prompt_index [row]) → [row]`.
        positions: Names for tokens of the clean prompts, each with one index, or one for each
            pair. A BOS counts, and a negative index counts from the end.

    Example:
        >>> task = cp.Task(["a b c d a", "e f g h e"], ["c b a d a", "g f e h e"], [" b", " f"])
        >>> len(task), task.metric
        (2, 'log_prob')
    """

    @known_options
    def __init__(
        self,
        clean: PromptsLike,
        corrupt: PromptsLike,
        answers: AnswersLike | None = None,
        wrong: AnswersLike | None = None,
        *,
        metric: MetricLike | None = None,
        positions: Mapping[str, int | Iterable[int]] | None = None,
    ) -> None:
        self.clean, self.corrupt = task_checks.sides(clean, corrupt)
        self.answers = task_checks.tokens("answers", answers, len(self))
        self.wrong = task_checks.tokens("wrong", wrong, len(self))
        self.metric = task_checks.metric(metric, self.answers, self.wrong)
        self.positions = task_checks.positions(positions, len(self))
        self.name: str | None = None
        """A built-in task's name, or the file's."""

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, chosen: int | slice | Sequence[int] | np.ndarray) -> Task:
        """The task of some pairs, chosen by an index, a slice, a list or a mask."""
        indices = np.atleast_1d(np.arange(len(self))[chosen]).tolist()
        if not indices:
            raise InputError(f"{chosen!r:.60} chooses none of the task's {len(self)} pairs.")

        def some(values: Sequence[Any] | None) -> Any:
            return None if values is None else [values[index] for index in indices]

        task = Task(
            *map(some, (self.clean, self.corrupt, self.answers, self.wrong)),
            metric=_Renumbered(self.metric, indices) if callable(self.metric) else self.metric,
            positions={name: some(places) for name, places in self.positions.items()},
        )
        task.name = self.name
        return task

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
        """The metric's name, or `"function"`."""
        return task_files.FUNCTION if callable(self.metric) else self.metric

    def table(self) -> pd.DataFrame:
        """Lay the task out as a table, which `cp.export` stores and `cp.read_task` reads back.

        Returns:
            A row for each pair: `clean`, `corrupt`, any `answers` and `wrong`, `metric`, and
            `position_NAME` for each position.

        Example:
            >>> list(cp.Task("a b a", "c b a", " b").table())
            ['clean', 'corrupt', 'answers', 'metric', 'position_end']
        """
        return pd.DataFrame(task_files.task_columns(self._fields() | {"metric": self.metric_name}))

    def digest(self) -> str | None:
        """Give the task a fingerprint, by which a sweep knows its finished jobs.

        Returns:
            A hash that equal tasks share in every process; `None` if the metric is a function.

        Example:
            >>> cp.Task("a b", "c b").digest() == cp.Task(["a b"], ["c b"]).digest()
            True
        """
        if callable(self.metric):
            return None
        return hashlib.sha256(json.dumps(self._fields(), sort_keys=True).encode()).hexdigest()

    def encode(
        self, vocabulary: Vocabulary, n_ctx: int | None, *, prepend_bos: bool | None
    ) -> TaskIds:
        """Turn the task into one model's ids, with every check that needs a model.

        Args:
            vocabulary: The model's tokens.
            n_ctx: The longest prompt that it takes, if it has a limit.
            prepend_bos: Whether text starts with a BOS. `None` follows the model.

        Returns:
            What the analyses run. They call this themselves.

        Example:
            >>> from circuit_probe.prompts.vocabulary import Vocabulary
            >>> cp.Task([1, 2], [3, 2]).encode(Vocabulary(9), 9, prepend_bos=None).positions
            {'end': array([1])}
        """
        ids = encode_task(self, vocabulary, n_ctx, prepend_bos)
        about = {"task": self.name, "task_digest": self.digest(), "n_pairs": len(ids)}
        ids.settings = about | {"metric": self.metric_name} | ids.settings
        return ids

    def _fields(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


@known_options
def read_task(path: PathLike, *, metric: MetricLike | None = None) -> Task:
    """Read a task from a file with a row, or a JSON object, for each pair.

    Args:
        path: A `.csv`, `.tsv`, `.json`, `.jsonl` or `.parquet` file, with the columns `clean` and
            `corrupt`, and any of `answers`, `wrong`, `metric` and `position_NAME`.
        metric: As for `Task`, in place of the file's.

    Returns:
        The task, named after the file.

    Example:
        >>> cp.export(cp.Task("a b a", "c b a", " b").table(), "task.csv")
        >>> cp.read_task("task.csv").answers
        [[' b']]
    """
    arguments = task_files.read_task_file(path, metric)
    try:
        task = Task(**arguments)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    task.name = str(path)
    return task


@dataclass
class _Renumbered:
    """A user's metric on some of a task's pairs. It is still given their numbers in the whole."""

    metric: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    indices: list[int]

    def __call__(self, logits: torch.Tensor, prompt_index: torch.Tensor) -> torch.Tensor:
        numbers = torch.tensor(self.indices, device=prompt_index.device)
        return self.metric(logits, numbers[prompt_index])


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 88 else f"{text[:40]} … {text[-45:]}"
