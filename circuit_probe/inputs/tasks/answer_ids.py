"""From a task's answers to the ids that are scored."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from circuit_probe.argument_types import TokenLike
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.alignment import shared_length
from circuit_probe.inputs.tasks.answer_check import check_answers
from circuit_probe.inputs.tasks.task import Task

Spellings = list[list[int]]
"""The tokens of each answer that one pair lists."""


class PairAnswers(NamedTuple):
    """Alternatives for one token, or the tokens of whole answers. Empty if the task has none."""

    right: list[int]
    wrong: list[int]
    appended: list[int]  # What goes on the end of both prompts.


def encode_answers(
    task: Task, pairs: list[int], sides: list[Prompts], vocabulary: Vocabulary
) -> tuple[list[PairAnswers], bool]:
    """The answers of these pairs, and whether they are whole answers of several tokens."""
    single_id, pieces_of = cache(vocabulary.single_id), cache(vocabulary.continuation)

    def spellings(row: list[TokenLike]) -> Spellings:
        if task.long_answers == "refuse":
            return [[single_id(token)] for token in row]
        if any(isinstance(token, str) for token in row):
            return [pieces_of(t) if isinstance(t, str) else [single_id(t)] for t in row]
        ids = list(map(single_id, row))
        if task.long_answers is not None and ids:
            return [ids[1:] if len(ids) > 1 and ids[0] == vocabulary.bos_id else ids]
        if task.metric != "prob_diff":
            _refuse_spelled(ids, vocabulary)
        return [[token] for token in ids]

    found, first = {}, []
    for pair in pairs:
        right, wrong = (rows[pair] if rows else [] for rows in (task.answers, task.wrong))
        clean, corrupt = ((side.texts or side.ids)[pair] for side in sides)
        try:
            check_answers(vocabulary, clean, right)
            if isinstance(corrupt, str) and corrupt.endswith(" "):
                check_answers(vocabulary, corrupt, right)
            # Where the answer rightly has no space, neither needs its rival.
            if wrong and not all(isinstance(x, str) and x[0] != " " for x in right + wrong):
                check_answers(vocabulary, clean, wrong, "The wrong answer")
            found[pair] = spellings(right), spellings(wrong)
            first.append(_first_difference(*found[pair], vocabulary))
        except InputError as error:
            raise InputError(f"Pair {pair}: {error}") from None
    long = [(i, x) for i, (right, wrong) in found.items() for x in right + wrong if len(x) > 1]
    if not long or task.long_answers == "first":
        return first, False

    listing = [pair for pair in pairs if max(map(len, found[pair])) > 1]
    if listing or task.metric == "prob_diff":
        pair, ids = long[0]
        cause = f"pair {listing[0]} lists alternatives" if listing else "the metric is 'prob_diff'"
        raise InputError(
            f"Pair {pair}: {vocabulary.text(ids)!r:.200} is not one token: its pieces are "
            f"{vocabulary.strings(ids)!r:.400}. But {cause}, which is for single tokens only. To "
            'score only each first token, pass long_answers="first" (--long-answers first).'
        )
    return [whole_answer(right[0], *wrong) for right, wrong in found.values()], True


def whole_answer(right: list[int], wrong: list[int] | None = None) -> PairAnswers:
    """Its last token predicts nothing that is scored, so it is not run."""
    return PairAnswers(right, wrong or [], right[:-1])


def _first_difference(right: Spellings, wrong: Spellings, vocabulary: Vocabulary) -> PairAnswers:
    """Each answer's first token, after any that all the right and wrong ones start with."""
    spellings = right + wrong
    start = shared_length(spellings) if wrong else 0
    if start and start == min(map(len, spellings)):
        if start < max(map(len, spellings)):
            short, long = (vocabulary.text(pick(spellings, key=len)) for pick in (min, max))
            raise InputError(
                f"{short!r} is the start of {long!r}, so no token tells them apart. "
                "Add what follows the shorter, such as a full stop."
            )
        start -= 1  # They are all the same, which is refused below.
    ids, others = (list(dict.fromkeys(each[start] for each in side)) for side in (right, wrong))
    if both := sorted(set(ids) & set(others)):
        text = vocabulary.strings(both)[0]
        raise InputError(f"{text!r} is both an answer and wrong. Take it out of one.")
    return PairAnswers(ids, others, right[0][:start] if start else [])


def _refuse_spelled(ids: list[int], vocabulary: Vocabulary) -> None:
    """A list of ids means alternatives, but is also what tokenizing one long answer gives."""
    if len(ids) < 2 or vocabulary.tokenizer is None:
        return
    after_bos = ids[0] == vocabulary.bos_id
    pieces = vocabulary.pieces(ids[after_bos:])
    text = "".join(pieces) if "\ufffd" not in "".join(pieces) else vocabulary.text(ids[after_bos:])
    # " Mary" and "Mary" are two ways to write one answer, and "98" and "99" are two answers.
    words = {piece.strip().casefold() for piece in pieces}
    variants = len(words) == 1 and words != {"\ufffd"}
    if after_bos or not (variants or text.isdigit() or vocabulary.continuation(text) != ids):
        raise InputError(
            f"The ids {ids!r:.60} spell {text!r:.200}, but a list of tokens means alternatives. If "
            'they are one answer, give it as text, or pass long_answers="all". If they are '
            'alternatives, give each as text, or pass long_answers="refuse".'
        )
