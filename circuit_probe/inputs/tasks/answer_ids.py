"""From a task's answers to the ids that are scored, with warnings for the usual slips."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from circuit_probe.argument_types import TokenLike
from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.prompts.containers import is_chat
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.alignment import shared_length
from circuit_probe.inputs.tasks.task_checks import TaskFields

_OPTION = 'long_answers="first" (--long-answers first)'
# These match a prompt's last two characters, followed by the first two of an answer.
_NO_SPACE = re.compile(r"(?s).[A-Za-z,:][A-Za-z]")
_TWO_SPACES = re.compile(r"\S  \w")


class PairAnswers(NamedTuple):
    right: list[int]
    wrong: list[int]
    shared: list[int]  # What long answers all start with. It goes on the end of both prompts.


def encode_answers(task: TaskFields, pairs: list[int], vocabulary: Vocabulary) -> list[PairAnswers]:
    """The answers of these pairs. The lists are empty where the task has none."""
    single_id, pieces_of = cache(vocabulary.single_id), cache(vocabulary.continuation)

    def spellings(row: list[TokenLike]) -> list[list[int]]:
        """The tokens of each answer in a row."""
        if task.long_answers == "refuse":
            return [[single_id(token)] for token in row]
        if any(isinstance(token, str) for token in row):
            return [pieces_of(t) if isinstance(t, str) else [single_id(t)] for t in row]
        ids = list(map(single_id, row))
        return [ids[1:] if len(ids) > 1 and ids[0] == vocabulary.bos_id else ids]

    found, refusals = [], []
    for index in pairs:
        sides = []
        for name, rows in (("answers", task.answers), ("wrong", task.wrong)):
            try:
                sides.append(spellings(rows[index]) if rows else [])
            except InputError as error:
                refusals.append(f"Pair {index}, {name}: {error}")
                break
        else:
            found.append(_first_difference(sides[0], sides[1], index, vocabulary))
    if refusals:
        count = f" {len(refusals)} of the {len(pairs)} pairs have such a token."
        option = f" To score a long answer by its first token, pass {_OPTION}."
        is_long = "not one token" in refusals[0]
        raise InputError(refusals[0] + count * (len(refusals) > 1) + option * is_long)
    find = cache(vocabulary.find)
    _check_spaces(task, pairs, find)
    if vocabulary.tokenizer is not None:
        _check_pieces(task, pairs, vocabulary, find)
    return found


def _first_difference(
    right: list[list[int]], wrong: list[list[int]], index: int, vocabulary: Vocabulary
) -> PairAnswers:
    """Each answer's first token, after any that all the right and wrong ones start with."""
    spellings = right + wrong
    start = shared_length(spellings) if wrong else 0
    if start and start == min(map(len, spellings)):
        if start < max(map(len, spellings)):
            short, long = (vocabulary.text(pick(spellings, key=len)) for pick in (min, max))
            raise InputError(
                f"Pair {index}: {short!r} is the start of {long!r}, so no token tells them apart. "
                "Add what follows the shorter, such as a full stop."
            )
        start -= 1  # They are all the same, which is refused below.
    ids, others = (list(dict.fromkeys(each[start] for each in side)) for side in (right, wrong))
    if both := sorted(set(ids) & set(others)):
        raise InputError(
            f"Pair {index}: {vocabulary.strings(both)[0]!r} is both an answer and wrong. "
            "Take it out of one."
        )
    return PairAnswers(ids, others, right[0][:start] if start else [])


def _check_spaces(task: TaskFields, pairs: list[int], find: Callable[[str], int | None]) -> None:
    """A word without its space is often a token too, but one that the model would not choose."""
    for name, rows in (("answer", task.answers), ("wrong token", task.wrong)):
        for index in pairs:
            row, prompt = rows[index] if rows else [], task.clean[index]
            if is_chat(prompt) and prompt[-1]["role"] == "assistant":
                prompt = prompt[-1]["content"]
            words = [token for token in row if isinstance(token, str)]
            if not row or len(words) < len(row) or not isinstance(prompt, str):
                continue
            joints = [prompt[-2:].rjust(2) + word[:2] for word in words]
            if all(map(_TWO_SPACES.match, joints)):
                return warn(
                    f"In pair {index} the prompt ends with a space, and the {name} {words[0]!r} "
                    "starts with another. Take the space off the prompts."
                )
            if all(map(_NO_SPACE.match, joints)) and (
                find(" " + words[0]) is not None or find(words[0]) is None
            ):
                return warn(
                    f"In pair {index} the {name} {words[0]!r} has no leading space, so it "
                    f"continues the prompt's last word. For a new word, write {' ' + words[0]!r}."
                )


def _check_pieces(
    task: TaskFields, pairs: list[int], vocabulary: Vocabulary, find: Callable[[str], int | None]
) -> None:
    """A list of tokens means alternatives, but is easily made by tokenizing one long answer."""
    checked = set()
    for name, rows in (("answers", task.answers), ("wrong tokens", task.wrong)):
        for index in pairs:
            row = rows[index] if rows else []
            if len(row) < 2 or tuple(row) in checked:
                continue
            checked.add(tuple(row))
            as_ids = not any(isinstance(token, str) for token in row)
            if as_ids and task.long_answers == "first":
                continue
            found = (find(token) if isinstance(token, str) else token for token in row)
            ids = [token for token in found if token is not None]
            if len(ids) == len(row) and (text := _text_spelled(ids, as_ids, vocabulary)):
                return warn(
                    f"In pair {index} the {len(row)} {name} spell {text!r}, but count as "
                    f"alternatives. If they are one answer, give it as that text, with {_OPTION}."
                    + " If they are alternatives, give each as text."
                    * as_ids
                )


def _text_spelled(ids: list[int], as_ids: bool, vocabulary: Vocabulary) -> str | None:
    """The word or name that the tokenizer would split into just these tokens, if there is one."""
    after_bos = as_ids and ids[0] == vocabulary.bos_id
    ids = ids[after_bos:]
    pieces = vocabulary.strings(ids)
    text = "".join(pieces) if "\ufffd" not in "".join(pieces) else vocabulary.text(ids)
    # " Mary" and "Mary" are two ways to write one answer, and "98" and "99" are two answers.
    variants = len({piece.strip().casefold() for piece in pieces}) < len(pieces)
    starts_word = re.match(r" \w", text) or (text[:1].isupper() and text[1:2].islower())
    in_word = any(a[-1:].isalnum() and b[:1].isalnum() for a, b in pairwise(pieces))
    joins = starts_word and not variants and (in_word or (as_ids and text.istitle()))
    in_character = "\ufffd" in "".join(pieces) and "\ufffd" not in text
    if after_bos or in_character:
        return text
    return text if joins and vocabulary.continuation(text) == ids else None
