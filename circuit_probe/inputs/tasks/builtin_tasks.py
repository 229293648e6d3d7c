"""The built-in tasks, fitted to a model's tokenizer."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from circuit_probe.errors import InputError, check_choice, check_integer
from circuit_probe.inputs.prompts.chats import chat_text
from circuit_probe.inputs.prompts.positions import Position, Span
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks import task_words
from circuit_probe.inputs.tasks.task import Task

T = TypeVar("T")

ABOUT: dict[str, tuple[str, dict[str, str]]] = {
    "ioi": (
        "Indirect object identification: of two names, give the one that was not repeated.",
        {
            "io": "the indirect object",
            "s1": "the subject's first mention",
            "s1+1": "the token after that mention",
            "s2": "the subject's second mention",
        },
    ),
    "greater-than": (
        "Given the year in which something began, end it in a later year.",
        {"century": "the first year's century", "year": "the digits after that century"},
    ),
    "induction": (
        "In random tokens [a][b] … [c][d] … [a], give the token that followed [a] before.",
        {"a": "the first [a]", "b": "the answer", "c": "what [a] swaps with", "d": "its follower"},
    ),
    "agreement": (
        "Give a verb the number of its subject.",
        {"subject": "the noun that the verb agrees with"},
    ),
    "capitals": ("Give a country's capital.", {"subject": "the country's last token"}),
    "chat-capitals": (
        "Asked in a chat for a country's capital, reply with a sentence that names both.",
        {"subject": "the country's name"},
    ),
}
"""Each built-in task in a sentence, and what the names of its positions mean."""
TASK_NAMES = tuple(ABOUT)
MAX_PAIRS = 100_000  # More would take minutes to draw.

_INDUCTION_LENGTH = 20  # Tokens: room for many distances between the two copies.
_CENTURIES = range(11, 18)  # Tokenizers keep later years whole, since they are common.
_REDRAWS = 20  # How often a pair is drawn again before a repeat is accepted.
_ENOUGH_CAPITALS = 30  # With fewer that are one token, the longer ones are used too.
_CAPITALS = dict(x.split(": ") for x in re.split(r"\s*[;\n]\s*", task_words.CAPITALS.strip()))


class Pair(NamedTuple):
    clean: Any  # Text, a chat or ids.
    corrupt: Any
    answers: list[str] | list[int]
    wrong: list[str] | list[int]
    positions: Mapping[str, Position]
    """Text, or counted from the end, so that they hold with or without a BOS."""


class Dice:
    """Seeded draws from `random()` alone, which gives the same numbers in every Python."""

    def __init__(self, seed: int) -> None:
        self._draw = random.Random(seed).random

    def one(self, items: Sequence[T]) -> T:
        return items[int(self._draw() * len(items))]

    def several(self, items: Sequence[T], count: int) -> list[T]:
        chosen: dict[T, None] = {}
        while len(chosen) < count:
            chosen[self.one(items)] = None
        return list(chosen)


def build_task(
    name: str,
    vocabulary: Vocabulary,
    n_ctx: int | None,
    *,
    n: int,
    seed: int,
    prepend_bos: bool | None,
) -> Task:
    check_choice("task", name, TASK_NAMES)
    n, dice = check_integer("n", n, 1, MAX_PAIRS), Dice(check_integer("seed", seed, 0))
    if name == "induction":
        draw = _induction(vocabulary, dice, n_ctx, vocabulary.start(prepend_bos))
    elif vocabulary.tokenizer is None:
        raise InputError(
            f"The task {name!r} is text, and this model has no tokenizer. Pass tokenizer=, or use "
            "the task 'induction'."
        )
    else:
        drawers = {"ioi": _ioi, "greater-than": _greater_than, "agreement": _agreement}
        draw = drawers.get(name, partial(_capitals, chat=name == "chat-capitals"))(vocabulary, dice)

    pairs, seen = [], set()
    for _ in range(n):
        # A pair drawn twice could be searched on and held out too.
        for _ in range(_REDRAWS):
            if repr((pair := draw()).clean) not in seen:
                break
        pairs.append(pair)
        seen.add(repr(pair.clean))
    clean, corrupt, answers, wrong, places = zip(*pairs, strict=True)
    metric = "prob_diff" if name == "greater-than" else "logit_diff"
    positions = {key: [place[key] for place in places] for key in places[0]}
    task = Task(clean, corrupt, answers, wrong, metric=metric, positions=positions)
    task.unequal = "align" if name.endswith("capitals") else "refuse"
    if name == "capitals" and None in map(vocabulary.find, {row[0] for row in answers + wrong}):
        task.long_answers = "first"
    task.name = name
    return task


def _ioi(vocabulary: Vocabulary, dice: Dice) -> Callable[[], Pair]:
    """The indirect object: "When Ann and Tom got to the park, Tom handed a pen to" → " Ann"."""
    names = _whole_words(vocabulary, task_words.NAMES)
    if len(names) < 8:
        raise InputError(
            f"The task 'ioi' needs 8 first names that are one token each, and this tokenizer has "
            f"{len(names)}. Use the task 'induction', or write a Task of your own."
        )
    places, things = (_short_words(vocabulary, w) for w in (task_words.PLACES, task_words.THINGS))
    orders: list[bool] = []

    def draw() -> Pair:
        orders[:] = orders or dice.several([True, False], 2)  # Each order as often as the other.
        subject_first, template = orders.pop(), dice.one(task_words.IOI_TEMPLATES)
        subject, other, *unrelated = dice.several(names, 5)
        scene = {"place": dice.one(places), "thing": dice.one(things)}
        first, second = (subject, other) if subject_first else (other, subject)
        clean, corrupt = (
            template.format(first=a, second=b, subject=c, **scene)
            for a, b, c in ((first, second, subject), unrelated)
        )
        # The twins differ at the three names and nowhere else.
        one, two, s2 = _differences(vocabulary, clean, corrupt, 3)
        s1, io = (one, two) if subject_first else (two, one)
        positions = {"io": io, "s1": s1, "s1+1": s1 + 1, "s2": s2}
        return Pair(clean, corrupt, [f" {other}"], [f" {subject}"], positions)

    return draw


def _greater_than(vocabulary: Vocabulary, dice: Dice) -> Callable[[], Pair]:
    """A later year: "The war lasted from the year 1732 to the year 17" → "33" to "99"."""
    events = _short_words(vocabulary, task_words.EVENTS)
    # Where each digit is a token, the next one gives the decade, and the same decade is undecided.
    for width, allowed in ((2, range(2, 99)), (1, range(10, 90))):
        years = [(c, yy) for c in _CENTURIES for yy in allowed if _splits(vocabulary, c, yy, width)]
        if len(years) >= len(allowed):
            break
    else:
        raise InputError(
            "The task 'greater-than' needs a year such as 1732 to be split after its century, as "
            f"17, 32 or digit by digit, and this tokenizer gives {_pieces(vocabulary, ' 1732')}. "
            "Use another task, or write a Task of your own."
        )
    endings = [f"{number:0{width}}" for number in range(10**width)]
    endings = [ending for ending in endings if vocabulary.find(ending) is not None]

    def draw() -> Pair:
        event, (century, yy) = dice.one(events), dice.one(years)
        clean, corrupt = (
            task_words.SPAN_TEMPLATE.format(event=event, year=100 * century + end, century=century)
            for end in (yy, 1)
        )
        start = f"{yy:02}"[:width]
        later = [ending for ending in endings if ending > start]
        rest = [ending for ending in endings if ending < start or (ending == start and width == 2)]
        year = _differences(vocabulary, clean, corrupt)[0]
        return Pair(clean, corrupt, later, rest, {"century": year - 1, "year": year})

    return draw


def _agreement(vocabulary: Vocabulary, dice: Dice) -> Callable[[], Pair]:
    """A verb's number: "The keys near the cabinet" → " are". The twin has "key"."""
    forms = [tuple(noun.split("/")) for noun in task_words.NOUNS.split()]
    nouns = [noun for noun in forms if _whole_words(vocabulary, " ".join(noun)) == list(noun)]
    if len(nouns) < 8 or len(_whole_words(vocabulary, "is are")) < 2:
        raise InputError(
            "The task 'agreement' needs 'is', 'are' and 8 nouns that are one token both in the "
            f"singular and in the plural, and this tokenizer has {len(nouns)} such nouns. Use the "
            "task 'induction', or write a Task of your own."
        )
    prepositions = _short_words(vocabulary, task_words.PREPOSITIONS)
    numbers: list[tuple[int, int]] = []

    def draw() -> Pair:
        # Subject and distractor are singular (0) and plural (1) equally often, in all four ways.
        numbers[:] = numbers or dice.several([(0, 0), (0, 1), (1, 0), (1, 1)], 4)
        (number, other_number), (subject, distractor) = numbers.pop(), dice.several(nouns, 2)
        scene = {"preposition": dice.one(prepositions), "distractor": distractor[other_number]}
        clean, corrupt = (
            task_words.AGREEMENT_TEMPLATE.format(subject=subject[each], **scene)
            for each in (number, 1 - number)
        )
        (position,) = _differences(vocabulary, clean, corrupt, 1)
        verbs = (" is", " are")
        return Pair(clean, corrupt, [verbs[number]], [verbs[1 - number]], {"subject": position})

    return draw


def _capitals(vocabulary: Vocabulary, dice: Dice, chat: bool) -> Callable[[], Pair]:
    """A fact: "The capital of New Zealand is" → " Wellington". The twin has another country.

    In a chat: "What is the capital of Peru?" → "The capital of Peru is Lima.".
    """
    if chat:
        chat_text([{"role": "user", "content": "Hello"}], vocabulary)  # It needs a template.
    short = [name for name, city in _CAPITALS.items() if len(_pieces(vocabulary, f" {city}")) == 1]
    countries = list(_CAPITALS) if chat or len(short) < _ENOUGH_CAPITALS else short
    templates = task_words.CAPITAL_QUESTIONS if chat else task_words.CAPITAL_TEMPLATES
    answer = "The capital of {0} is {1}." if chat else " {1}"
    dealt = _deal(dice, templates, countries)

    def draw() -> Pair:
        template, twins = next(dealt)
        texts = (template.format(country=each) for each in twins)
        clean, corrupt = ([{"role": "user", "content": text}] if chat else text for text in texts)
        right, wrong = ([answer.format(each, _CAPITALS[each])] for each in twins)
        return Pair(clean, corrupt, right, wrong, {"subject": Span(twins[0]) if chat else twins[0]})

    return draw


def _deal(
    dice: Dice, templates: Sequence[str], countries: list[str]
) -> Iterator[tuple[str, list[str]]]:
    """A template and two countries. No prompt is used twice until all have been."""
    while True:
        undealt = {template: list(countries) for template in templates}
        while undealt:
            template = dice.one(list(undealt))
            twins = dice.several(undealt[template], 2)
            undealt[template] = [each for each in undealt[template] if each not in twins]
            if len(undealt[template]) < 2:
                del undealt[template]
            yield template, twins


def _induction(
    vocabulary: Vocabulary, dice: Dice, n_ctx: int | None, start: list[int]
) -> Callable[[], Pair]:
    """Random tokens: [a][b] … [c][d] … [a] → [b]. In the twin, the first [a] and [c] swap."""
    ordinary = vocabulary.ordinary_ids()
    length = _INDUCTION_LENGTH if n_ctx is None else min(_INDUCTION_LENGTH, n_ctx - len(start))
    if length < 8 or len(ordinary) < 5:
        raise InputError(
            f"The task 'induction' needs a context of {8 + len(start)} and 5 ordinary tokens, and "
            f"this model has {n_ctx} and {len(ordinary)}. Write a Task of your own."
        )
    # Idle heads rest on the first position, and a token right before the end needs no induction.
    firsts = range(1 - length, -3)
    slots = [(a, c) for a in firsts for c in firsts if abs(a - c) > 1]

    def draw() -> Pair:
        a, b, c, d, *others = dice.several(ordinary, min(length - 1, len(ordinary)))
        at_a, at_c = dice.one(slots)
        placed = {at_a: a, at_a + 1: b, at_c: c, at_c + 1: d, -1: a}
        filler = iter(others * length)
        clean = start + [placed[i] if i in placed else next(filler) for i in range(-length, 0)]
        corrupt = list(clean)
        corrupt[at_a], corrupt[at_c] = c, a
        return Pair(clean, corrupt, [b], [d], {"a": at_a, "b": at_a + 1, "c": at_c, "d": at_c + 1})

    return draw


def _pieces(vocabulary: Vocabulary, text: str) -> list[str]:
    """A text's tokens in the middle of a sentence."""
    before, after = vocabulary.encode(["the", "the" + text], prepend_bos=False)
    return vocabulary.strings(after[len(before) :] if after[: len(before)] == before else after)


def _whole_words(vocabulary: Vocabulary, words: str) -> list[str]:
    return [word for word in words.split() if _pieces(vocabulary, f" {word}") == [f" {word}"]]


def _short_words(vocabulary: Vocabulary, words: str) -> list[str]:
    """The words that are one token each; or all of them, if none is."""
    return _whole_words(vocabulary, words) or words.split()


def _splits(vocabulary: Vocabulary, century: int, yy: int, width: int) -> bool:
    """Whether the year and its corrupt twin are the century's tokens, then tokens of this width."""
    start = _pieces(vocabulary, f" {century}")
    return all(
        _pieces(vocabulary, f" {century}{end}") == start + ([end] if width == 2 else list(end))
        for end in (f"{yy:02}", "01")
    )


def _differences(
    vocabulary: Vocabulary, clean: str, corrupt: str, count: int | None = None
) -> list[int]:
    """Where the twins differ, from the end. There must be `count` such places, if it is given."""
    one, other = vocabulary.encode([clean, corrupt], prepend_bos=False)
    found = [i - len(one) for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b]
    if len(one) != len(other) or len(found) != (count or len(found) or 1):
        raise InputError(
            f"This tokenizer splits {clean!r} and {corrupt!r} so that they do not line up. Use "
            "the task 'induction', or write a Task of your own."
        )
    return found
