"""`cp.Task`: pairs of prompts that differ in what a model should answer."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, get_args

import numpy as np
import pandas as pd
import torch

from circuit_probe.argument_types import PromptsLike, TokenLike
from circuit_probe.errors import InputError, check_choice, check_integer, is_integer, known_options
from circuit_probe.inputs.files import task_files
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.prompts.positions import Position
from circuit_probe.inputs.tasks import task_checks
from circuit_probe.inputs.tasks.task_checks import LongAnswers, Unequal
from circuit_probe.inputs.tasks.task_ids import MetricLike as MetricLike
from circuit_probe.inputs.tasks.task_ids import metric_on

AnswersLike: TypeAlias = TokenLike | Iterable[TokenLike | Iterable[TokenLike]] | torch.Tensor
"""One answer for all pairs; or for each pair an answer, or a list of tokens that count alike."""

_SHOWN = 3  # How many pairs a printed task shows.
_ALWAYS_STORED = ("clean", "corrupt", "answers", "wrong", "metric")
_DEFAULTS = {
    "unequal": "refuse",
    "long_answers": None,
    "reply_tokens": None,
    "chat_template_kwargs": None,
}


class Task:
    """A behaviour, as pairs of prompts: a clean one, and a corrupt twin that changes the answer.

    `len(task)` counts the pairs, and `task[:8]` is a task of some of them.

    Args:
        clean: The prompts that show the behaviour, as text, chats or token ids.
        corrupt: A twin for each, with as many tokens unless `unequal` allows otherwise.
        answers: What should follow each clean prompt: a token, or text of any length, such as a
            whole reply. A list of single tokens means alternatives.
        wrong: What to compare the answers with, in the same form.
        metric: The number that is read from the logits that predict the answer: `"logit_diff"`
            (the default with `wrong`), `"prob_diff"`, `"log_prob"` (with only answers), `"kl"`
            (with neither), or a function `(logits [row, vocab], prompt_index [row]) → [row]`. For
            answers of several tokens, its logits are `[row, token, vocab]`.
        positions: Names for tokens of the clean prompts, each with one value, or one for each
            pair. An index counts any BOS, or if negative counts from the prompt's end. Text means
            the last token of its last occurrence, and a `cp.Span` or a role all of its tokens.
            A name such as `"end"` is text if every prompt has that word and no answer is whole.
        unequal: What to do with twins of different lengths: `"refuse"` them, `"align"` their
            tokens, or `"drop"` those pairs with a warning.
        long_answers: How to score an answer of several tokens. `"all"`, the default, scores each
            token given those before it. `"first"` scores the first; with `wrong`, the first at
            which they differ, after adding what they share to both prompts. If either is given,
            a list of ids is one answer. `"refuse"` allows only single tokens.
        reply_tokens: In place of `answers`, take the model's own greedy reply to each clean
            prompt, up to its end or this many tokens.
        chat_template_kwargs: Options of the chat template, such as `{"enable_thinking": False}`.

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
        positions: Mapping[str, Position | Iterable[Position]] | None = None,
        unequal: Unequal = "refuse",
        long_answers: LongAnswers | None = None,
        reply_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.clean, self.corrupt = task_checks.sides(clean, corrupt)
        self.answers = task_checks.tokens("answers", answers, len(self))
        self.wrong = task_checks.tokens("wrong", wrong, len(self))
        if reply_tokens is not None:
            reply_tokens = check_integer("reply_tokens", reply_tokens)
            if answers is not None or long_answers not in (None, "all"):
                raise InputError(
                    "reply_tokens makes the model's own whole replies the answers, so it cannot go "
                    "with answers or long_answers. Leave out one or the other."
                )
            if wrong is not None or metric in ("logit_diff", "prob_diff"):
                raise InputError("With reply_tokens there are no wrong answers. Use 'log_prob'.")
        self.metric = task_checks.metric(metric, self.answers or reply_tokens, self.wrong)
        self.positions = task_checks.positions(positions, len(self))
        check_choice("unequal", unequal, get_args(Unequal))
        check_choice("long_answers", long_answers, (*get_args(LongAnswers), None))
        self.unequal, self.long_answers, self.reply_tokens = unequal, long_answers, reply_tokens
        self.chat_template_kwargs = task_checks.template_options(chat_template_kwargs)
        self.name: str | None = None
        """A built-in task's name, or the file's."""
        if self.answers and metric is None and wrong is None:
            task_checks.refuse_right_and_wrong(self.answers, long_answers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self.arguments() == other.arguments()

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, chosen: int | slice | Sequence[int] | np.ndarray) -> Task:
        """The task of some pairs, chosen by an index, a slice, a list or a mask."""
        try:
            indices = np.atleast_1d(np.arange(len(self))[chosen]).tolist()
        except (IndexError, TypeError, ValueError) as error:
            if is_integer(chosen):  # A loop over the task ends on an IndexError.
                raise IndexError(f"The task has {len(self)} pairs, and no pair {chosen}.") from None
            raise InputError(
                f"task[{chosen!r:.60}] must choose among the {len(self)} pairs, by an index, a "
                "slice, a list or a mask. For a column, use task.clean, task.answers or "
                "task.table()."
            ) from error
        if not indices:
            raise InputError(f"{chosen!r:.60} chooses none of the task's {len(self)} pairs.")

        def some(values: Sequence[Any] | None) -> Any:
            return None if values is None else [values[index] for index in indices]

        task = Task(
            *map(some, (self.clean, self.corrupt, self.answers, self.wrong)),
            metric=metric_on(self.metric, indices),
            positions={name: some(places) for name, places in self.positions.items()},
            **options_of(self),
        )
        task.name = self.name
        return task

    def __repr__(self) -> str:
        lines = [
            f"Task of {len(self)} pair{'s' * (len(self) != 1)}; metric {self.metric_name}; "
            f"positions {', '.join(self.positions)}"
            + "".join(f"; {name} {value}" for name, value in options_of(self).items())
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
            `position_NAME` for each position; then each other option that was set.

        Example:
            >>> list(cp.Task("a b a", "c b a", " b").table())
            ['clean', 'corrupt', 'answers', 'metric', 'position_end']
        """
        return pd.DataFrame(
            task_files.task_columns(self.arguments() | {"metric": self.metric_name})
        )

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
        return hashlib.sha256(json.dumps(self.arguments(), sort_keys=True).encode()).hexdigest()

    def arguments(self) -> dict[str, Any]:
        """List what the task was made from, to store it or to make one like it.

        Returns:
            The keywords of `Task`, as plain values unless the metric is a function. The options
            from `unequal` on are there only if they were set.

        Example:
            >>> task = cp.Task("a b a", "c b a", " b")
            >>> cp.Task(**task.arguments() | {"metric": "kl"}).metric
            'kl'
        """
        given = {name: getattr(self, name) for name in _ALWAYS_STORED}
        positions = {name: list(map(task_checks.stored, at)) for name, at in self.positions.items()}
        return given | {"positions": positions} | options_of(self)


def options_of(task: Task) -> dict[str, Any]:
    """Those that were set."""
    found = {name: getattr(task, name) for name in _DEFAULTS}
    return {name: value for name, value in found.items() if value != _DEFAULTS[name]}


@known_options
def read_task(
    path: PathLike,
    *,
    metric: MetricLike | None = None,
    columns: Mapping[str, str] | str | None = None,
    unequal: Unequal | None = None,
    long_answers: LongAnswers | None = None,
    reply_tokens: int | None = None,
) -> Task:
    """Read a task from a file with a row, or a JSON object, for each pair.

    Args:
        path: A `.csv`, `.tsv`, `.json`, `.jsonl` or `.parquet` file, with the columns `clean` and
            `corrupt`, and any of `answers`, `wrong` and `position_NAME`.
        metric: As for `Task`. `None` takes the file's column of that name, or else the default.
        columns: The file's own name for any of those columns, as `{"clean": "prefix"}` or
            `"clean=prefix,answers=target"`. `"options[0]"` takes one item from a column of lists.
        unequal: As for `Task`, in place of the file's.
        long_answers: As for `Task`, in place of the file's.
        reply_tokens: As for `Task`, in place of the file's.

    Returns:
        The task, named after the file.

    Example:
        >>> cp.export(cp.Task("a b a", "c b a", " b").table(), "task.csv")
        >>> cp.read_task("task.csv").answers
        [[' b']]
    """
    settings = {"metric": metric, "unequal": unequal, "long_answers": long_answers}
    arguments = task_files.read_task_file(path, columns, settings | {"reply_tokens": reply_tokens})
    try:
        task = Task(**arguments)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    task.name = str(path)
    return task


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 88 else f"{text[:40]} … {text[-45:]}"
