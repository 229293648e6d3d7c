"""From a task to one model's ids, with errors that name the pair."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Int

from circuit_probe.errors import InputError, warn
from circuit_probe.prompts.batches import Ids
from circuit_probe.prompts.containers import is_chat
from circuit_probe.prompts.encoding import (
    PADDED,
    checked_ids,
    encode_texts,
    looks_padded,
    start_of_ids,
    token_count,
)
from circuit_probe.prompts.vocabulary import Vocabulary
from circuit_probe.tasks.task_checks import TaskFields
from circuit_probe.tasks.task_ids import TaskIds

# These match a prompt's last two characters, followed by the first two of an answer.
_NO_SPACE = re.compile(r"(?s).[A-Za-z,:][A-Za-z]")
_TWO_SPACES = re.compile(r"\S  \w")


def encode_task(
    task: TaskFields, vocabulary: Vocabulary, n_ctx: int | None, prepend_bos: bool | None
) -> TaskIds:
    if is_chat(task.clean[0]):
        prepend_bos = bool(prepend_bos)  # The template has a BOS if the model wants one.
    clean = _side("clean", task.clean, vocabulary, n_ctx, prepend_bos)
    corrupt = _side("corrupt", task.corrupt, vocabulary, n_ctx, prepend_bos)
    _check_twins(clean, corrupt, vocabulary)

    single_id = cache(vocabulary.single_id)
    answers = _token_ids("answers", task.answers, single_id)
    wrong = _token_ids("wrong", task.wrong, single_id)
    for index, (right, others) in enumerate(zip(answers or [], wrong or [], strict=False)):
        if both := sorted(set(right) & set(others)):
            raise InputError(
                f"Pair {index}: {vocabulary.strings(both)[0]!r} is both an answer and wrong. "
                "Take it out of one."
            )
    _check_spaces(task, cache(vocabulary.find))

    lengths = np.array([len(ids) for ids in clean])
    positions = {name: _from_start(name, at, lengths) for name, at in task.positions.items()}
    if isinstance(task.clean[0], str) or is_chat(task.clean[0]):
        start = vocabulary.bos_settings(prepend_bos)
    else:
        start = start_of_ids(clean, vocabulary, prepend_bos)
    return TaskIds(clean, corrupt, answers, wrong, task.metric, positions, start)


def _side(
    name: str,
    prompts: list[Any],
    vocabulary: Vocabulary,
    n_ctx: int | None,
    prepend_bos: bool | None,
) -> list[Ids]:
    if is_chat(prompts[0]):
        prompts = [vocabulary.chat_text(chat) for chat in prompts]
    is_text = isinstance(prompts[0], str)
    given = encode_texts(prompts, vocabulary, n_ctx, prepend_bos) if is_text else prompts
    rows = []
    for index, row in enumerate(given):
        where = f"Pair {index}: the {name} prompt"
        rows.append(checked_ids(row, where, vocabulary.size))
        if n_ctx is not None and len(row) > n_ctx:
            raise InputError(
                f"{where} has {token_count(rows[-1], n_ctx, is_text)} tokens, but the model's "
                f"context is {n_ctx}. Shorten it."
            )
    if not is_text and looks_padded(rows, vocabulary.pad_id):
        warn(f"{name}: {PADDED}")
    return rows


def _check_twins(clean: list[Ids], corrupt: list[Ids], vocabulary: Vocabulary) -> None:
    same = []
    for index, (one, other) in enumerate(zip(clean, corrupt, strict=True)):
        if len(one) != len(other):
            raise InputError(
                f"Pair {index}: the clean prompt has {len(one)} tokens and the corrupt one "
                f"{len(other)}, so their positions do not line up. Reword one, or remove the pair."
                f"\n  clean:   {vocabulary.strings(one.tolist())!r:.1500}"
                f"\n  corrupt: {vocabulary.strings(other.tolist())!r:.1500}"
            )
        if np.array_equal(one, other):
            same.append(index)
    if len(same) == len(clean):
        raise InputError(
            "In every pair the clean and corrupt prompts are the same tokens, so there is nothing "
            "to patch. Change what the answer depends on in the corrupt ones."
        )
    if same:
        warn(
            f"In {len(same)} pair(s), first pair {same[0]}, the clean and corrupt prompts are the "
            "same tokens, so nothing can have an effect there."
        )


def _token_ids(
    name: str, rows: list[list[Any]] | None, single_id: Callable[[Any], int]
) -> list[list[int]] | None:
    if rows is None:
        return None
    found = []
    for index, row in enumerate(rows):
        try:
            found.append(list(dict.fromkeys(map(single_id, row))))
        except InputError as error:
            raise InputError(f"Pair {index}, {name}: {error}") from error
    return found


def _check_spaces(task: TaskFields, find: Callable[[str], int | None]) -> None:
    """A word without its space is often a token too, but one that the model would not choose."""
    for name, rows in (("answer", task.answers), ("wrong token", task.wrong)):
        for index, (prompt, row) in enumerate(zip(task.clean, rows or [], strict=False)):
            words = [token for token in row if isinstance(token, str)]
            if not isinstance(prompt, str) or len(words) < len(row):
                continue
            joints = [prompt[-2:].rjust(2) + word[:2] for word in words]
            if all(map(_TWO_SPACES.match, joints)):
                return warn(
                    f"In pair {index} the prompt ends with a space, and the {name} {words[0]!r} "
                    "starts with another. Take the space off the prompts."
                )
            if all(map(_NO_SPACE.match, joints)) and find(" " + words[0]) is not None:
                return warn(
                    f"In pair {index} the {name} {words[0]!r} has no leading space, so it "
                    f"continues the prompt's last word. For a new word, write {' ' + words[0]!r}."
                )


def _from_start(
    name: str, places: list[int], lengths: Int[np.ndarray, "pair"]
) -> Int[np.ndarray, "pair"]:
    for index, (place, length) in enumerate(zip(places, lengths.tolist(), strict=True)):
        if not -length <= place < length:
            raise InputError(
                f"Pair {index}: the position {name!r} is {place}, outside its {length} tokens. "
                f"Use {-length} to {length - 1}; a BOS counts."
            )
        if name == "end" and place % length != length - 1:
            raise InputError(
                f"Pair {index}: the position 'end' is {place}, but always means the last token, "
                f"here {length - 1}. If the indices leave out the BOS, add 1 to each."
            )
    return np.array(places) % lengths
