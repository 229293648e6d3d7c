"""Refusing ids that were padded, and came with no mask to say so."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Ids
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

_ASK_FOR_MASK = (
    'Pass the tokenizer\'s whole output, {"input_ids": …, "attention_mask": …}, or each '
    "prompt's ids without padding. If every token is meant, pass a mask of ones."
)


def refuse_padding(
    rows: Sequence[Ids], vocabulary: Vocabulary, *, name: str = "Prompt {}", fix: str = ""
) -> None:
    """Raise if rows that have no mask hold padding. `name` takes a row's number.

    The padding token is often also the BOS, and the break between packed documents. So it is
    padding only where a row's end has more of it than those uses explain.
    """
    special = vocabulary.special_ids
    # For each special token, how many times it stands at each row's start and at its end.
    runs: dict[int, dict[tuple[int, int], int]] = defaultdict(dict)
    for number, row in enumerate(rows):
        for end, inwards in ((0, row), (-1, row[::-1])):
            token = int(inwards[0])
            if (token in special or token == 0) and (run := int((inwards != token).argmax())):
                runs[token][number, end] = run
    for token, at_ends in runs.items():
        if (found := _padded_row(token, at_ends, rows, vocabulary)) is not None:
            (number, end), (text,) = found, vocabulary.strings([token])
            raise InputError(
                f"{name.format(number)} {'ends' if end else 'starts'} with {at_ends[found]} × "
                f"{text!r} (id {token}), which looks like padding, but there is no attention_mask, "
                f"so it would count as text. {fix or _ASK_FOR_MASK}"
            )


def _padded_row(
    token: int, at_ends: dict[tuple[int, int], int], rows: Sequence[Ids], vocabulary: Vocabulary
) -> tuple[int, int] | None:
    """The first row, and which end of it, where this token is padding."""
    if token not in vocabulary.special_ids:
        # `pad_sequence` pads with 0. In GPT-2 that is "!", which its tokenizer never writes twice.
        if vocabulary.tokenizer is None or max(at_ends.values()) < 2:
            return None
        twice = vocabulary.tokenizer(vocabulary.text([0, 0]), add_special_tokens=False)
        if twice["input_ids"][-1:] == [0]:
            return None
    pads, opens = token in vocabulary.pad_ids, token in (vocabulary.bos_id, *vocabulary.start(None))
    marks_text = opens or not pads or vocabulary.eos_id in (token, None)
    one_length = len(set(map(len, rows))) == 1

    def is_suspect(end: int, run: int) -> bool:
        in_some_rows = one_length and n_rows[end] < len(rows) and (end or not opens)
        return run > marks_text or bool(pads and in_some_rows)

    n_rows = {end: sum(at == end for _, at in at_ends) for end in (0, -1)}
    suspects = [place for place, run in at_ends.items() if is_suspect(place[1], run)]
    inside = _longest_run_inside(token, rows) if suspects else 0
    return next((place for place in suspects if at_ends[place] > inside), None)


def _longest_run_inside(token: int, rows: Sequence[Ids]) -> int:
    """How many times in a row the token stands between other tokens, as between documents.

    Rows that all open alike, as chats do, were not cut from packed documents.
    """
    if len(rows) > 1 and len({row[row != token][:2].tobytes() for row in rows}) == 1:
        return 0
    longest = 0
    for row in rows:
        runs = [hit * len(list(run)) for hit, run in groupby((row == token).tolist())]
        longest = max([longest, *runs[1:-1]])
    return longest
