"""The one reader of `positions`, and the tokens of a prompt that each of them chooses.

A *position* counts a prompt's tokens from 0, with any BOS and without padding.

    written             chooses
    3, -1, slice(1, 4)  those tokens; a negative index counts from the prompt's end
    "end", "prompt"     the prompt's last token; all of its tokens
    "system", "user"    the text of a chat's system message; of its last user message
    "reply"             the answer's tokens, or else those of the chat's last assistant message
    "generated"         the positions that predict those tokens: the same, one earlier
    other text          the last token of its last occurrence as a whole word
    Span(text)          every token of that occurrence

`read_positions` checks what a user wrote. `find` turns one entry into a range of one prompt.
"""

from __future__ import annotations

import re
import unicodedata
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from circuit_probe.errors import InputError, check_integer, is_integer, known_options, nearest
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.inputs.prompts.chats import chat_text
from circuit_probe.inputs.prompts.containers import as_array
from circuit_probe.inputs.prompts.roles import Message, Roles
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

NAMES = ("end", "prompt", "system", "user", "reply", "generated")
ENDLESS = 2**31
"""The stop of a range that takes in every token still to be generated."""
_LONGEST_NOTE = 1000
"""pandas copies a table's `attrs` at every step, so longer lists are named by a checksum."""
_known_openers: WeakKeyDictionary[Any, dict[str, dict[str, str]]] = WeakKeyDictionary()


@dataclass(init=False, unsafe_hash=True)
class Span:
    """Every token of a text, wherever `positions` are taken. Plain text means only its last token.

    It is the text's last occurrence as a whole word, and in a chat its last in a message.

    Args:
        text: One text for all prompts, or a list with one for each. A word that is also a
            position's name, such as `"user"`, is only text here.

    Example:
        >>> found = cp.record("wired-2l", "abcde", "L1", positions=cp.Span("bcd"))
        >>> found.index["token"].tolist()
        ['b', 'c', 'd']
    """

    text: str | tuple[str, ...]

    @known_options
    def __init__(self, text: str | Iterable[str]) -> None:
        texts = list(text) if _is_several(text) and not isinstance(text, Set) else [text]
        if not texts or not all(isinstance(each, str) and each for each in texts):
            raise InputError(
                f"A Span was given {text!r:.60}, but takes text, or a list with one text for each "
                "prompt. For a stretch of indices, use slice(start, stop)."
            )
        self.text = str(texts[0]) if len(texts) == 1 else tuple(map(str, texts))

    def __repr__(self) -> str:
        return f"Span({self.text if isinstance(self.text, str) else list(self.text)!r})"


Position: TypeAlias = int | str | slice | Span
"""One entry of `positions`."""
PositionsLike: TypeAlias = Position | Iterable[Position] | Iterable[Iterable[Position]] | None
"""One entry; several for every prompt; or each prompt's own, as lists or as a boolean mask."""


@dataclass
class Prompt:
    """One prompt, with all that is needed to find a position in it."""

    ids: Ids
    vocabulary: Vocabulary
    number: int = 0
    """Its place among the prompts, for positions that are each prompt's own."""
    roles: Roles | None = None
    """Where its messages are, if it was given as a chat."""
    n_prompt: int | None = None
    """Where the reply starts, if an answer is appended to the prompt or is to be generated."""
    named: Mapping[str, range] = field(default_factory=dict)
    """A task's own names, each with its tokens in this prompt."""
    where: str = ""
    """What a message calls it, if not "Prompt 3"."""

    @property
    def length(self) -> int:
        """Without any answer."""
        return len(self.ids) if self.n_prompt is None else self.n_prompt

    @property
    def name(self) -> str:
        return self.where or f"Prompt {self.number}"

    @cached_property
    def chat(self) -> Roles | None:
        """Its roles; or if it came as text or ids, those that the template's markers show."""
        found = None if self.roles else roles_of_ids([self.ids[: self.length]], self.vocabulary)
        return found[0] if found else self.roles


def each_prompt(prompts: Prompts, vocabulary: Vocabulary) -> Iterator[Prompt]:
    """Prompts that have been read, ready to have positions found in them."""
    for number, ids in enumerate(prompts.ids):
        yield Prompt(ids, vocabulary, number, prompts.roles[number] if prompts.roles else None)


@dataclass(frozen=True)
class Positions:
    """Checked positions. Only one of `shared` and `own` is set."""

    shared: tuple[Position, ...] = ()
    """For every prompt."""
    own: tuple[tuple[Position, ...], ...] = ()
    """For each prompt."""
    flat: bool = False
    """Whether they came as a flat list of indices or spans, perhaps meant as one for each."""
    mask_width: int | None = None
    """How many columns they had, if they came as a boolean mask."""

    def __iter__(self) -> Iterator[Position]:
        """Every entry, whichever prompt it is for."""
        return iter(self.shared or [each for row in self.own for each in row])

    @property
    def n_own(self) -> int:
        """How many prompts they were written for; 0 if they suit any number."""
        spans = [x.text for x in self.shared if isinstance(x, Span) and isinstance(x.text, tuple)]
        return max(map(len, [self.own, *spans]))

    def of(self, number: int) -> tuple[Position, ...]:
        """One prompt's entries."""
        if number >= self.n_own > 0:
            self.check_count(number + 1)
        return tuple(_own(x, number) for x in (self.own[number] if self.own else self.shared))

    def for_prompts(self, numbers: Iterable[int]) -> Positions:
        """For some of the prompts, numbered afresh, once `check_count` has passed for them all."""
        return Positions(own=tuple(map(self.of, numbers))) if self.n_own else Positions(self.shared)

    def check_count(self, n_prompts: int) -> None:
        """Refuse positions for another number of prompts, or that can be read in two ways."""
        if self.n_own and self.n_own != n_prompts:
            raise InputError(
                f"positions was written for {self.n_own} prompt(s), but there are {n_prompts}. "
                "Give one entry for each prompt, or positions that are for all of them."
            )
        if self.flat and len(self.shared) == n_prompts:
            listed = list(self.shared)
            raise InputError(
                f"positions is {listed!r:.60}, and there are {n_prompts} prompts, so it can be "
                f"read in two ways. For one in each prompt, write "
                f"{[[index] for index in listed]!r:.80}. For all of them in every prompt, write "
                f"the set {{{str(listed)[1:-1]:.60}}}."
            )

    def fitted(self, prompts: Prompts, vocabulary: Vocabulary, given: object = None) -> Positions:
        """Checked against the prompts, as they were read and as the user had `given` them."""
        self.check_count(len(prompts))
        if self.mask_width is None:
            return self
        if isinstance(given, Mapping) and "attention_mask" in given:
            rows = [as_array(row) for row in given["attention_mask"]]
            if len({row.shape for row in rows}) == 1:
                return self.without_padding(np.atleast_2d(rows) != 0)
        lengths = set(map(len, prompts.ids))
        if len(lengths) > 1 and getattr(vocabulary.tokenizer, "padding_side", None) == "left":
            raise InputError(
                "positions is a mask, and the tokenizer pads on the left, so its columns may not "
                "be positions. Pass the tokenizer's output as the prompts, or lists of indices."
            )
        return self.without_padding(np.ones((len(prompts), max(lengths)), bool))

    def without_padding(self, real: np.ndarray) -> Positions:
        """A boolean mask has the padded batch's columns. `real` is `[prompt, column]`."""
        if self.mask_width is None:
            return self
        if real.shape != (len(self.own), self.mask_width):
            raise InputError(
                f"positions is a mask of shape {(len(self.own), self.mask_width)}, but the "
                f"prompts' tokens, with any BOS and padding, have the shape {real.shape}."
            )
        own = (
            np.flatnonzero(np.isin(np.flatnonzero(row), np.array(columns, int))).tolist()
            for row, columns in zip(real, self.own, strict=True)
        )
        return Positions(own=tuple(map(tuple, own)))

    def indices(self, prompt: Prompt) -> list[int]:
        """Every token that they choose in a prompt, which must have them all."""
        return sorted({index for each in self.of(prompt.number) for index in indices(each, prompt)})

    def by_name(self, prompts: Sequence[Prompt]) -> dict[int | str, list[list[int]]]:
        """For a table with a row for each entry: its name, and its tokens in each prompt."""
        if self.own:
            return {"own": [self.indices(prompt) for prompt in prompts]}
        return {name(x): [indices(x, prompt) for prompt in prompts] for x in self.shared}

    def plain(self) -> Any:
        """A short form that JSON can hold, for a table's `attrs` and for messages."""
        if not self.n_own:
            names = list(map(name, self.shared))
            return names[0] if len(names) == 1 and isinstance(names[0], str) else names
        rows = [list(map(name, self.of(number))) for number in range(self.n_own)]
        if all(len(row) == 1 and _is_text(row[0]) for row in rows):
            return [text for (text,) in rows]
        if len(text := repr(rows)) > _LONGEST_NOTE:
            return f"<each prompt's own, {zlib.crc32(text.encode()):08x}>"
        return rows


def read_positions(given: Any, names: Collection[str] = ()) -> Positions | None:
    """Check `positions` as far as can be done without a prompt. `None` is every token.

    With a task's `names`, entries may also be as a table shows them: `"3"`, `3.0` or `"span:a b"`.
    """
    if given is None or isinstance(given, Positions):
        return given
    given = given.tolist() if hasattr(given, "tolist") else given
    if not _is_several(given):
        return Positions((read_position(given, names),))
    listed = [x.tolist() if hasattr(x, "tolist") else x for x in given]
    if not listed:
        raise InputError("The list of positions is empty. Name some, or leave it out.")
    if all(map(_is_several, listed)):
        return _each_prompts_own([list(row) for row in listed], names)
    if all(isinstance(each, bool) for each in listed):
        return read_positions(set(np.flatnonzero(listed).tolist()))

    entries = [read_position(each, names) for each in listed]
    if isinstance(given, Set):
        entries.sort(key=lambda each: (0, each, "") if is_integer(each) else (1, 0, str(each)))
    texts = [each for each in entries if _is_text(each) and each not in names]
    if texts and len(entries) > 1 and all(isinstance(each, str) for each in entries):
        if len(texts) == len(entries) and not isinstance(given, Set):
            return Positions(own=tuple((text,) for text in texts))
        raise InputError(
            f"positions is {given!r:.80}, which may be one text for each prompt, or several "
            f"positions for all. {texts[0]!r:.40} is no position's name.{_hint(texts[0], names)} "
            "For each prompt's own, write a list of lists, in the prompts' order. For a text in "
            "all of them, or a word that is also a name, write cp.Span(text)."
        )
    if set(map(type, entries)) in ({int}, {Span}) and not isinstance(given, Set | range):
        return Positions(tuple(entries), flat=len(set(entries)) > 1)
    return Positions(tuple(entries))


def read_position(given: Any, names: Collection[str] = ()) -> Position:
    """Check one entry."""
    given = given.item() if getattr(given, "ndim", None) == 0 else given
    if names and isinstance(given, str) and given not in names:
        given = _from_text(given)
    if names and isinstance(given, float) and given.is_integer():
        given = int(given)
    if is_integer(given):
        return check_integer("A position", given, -ENDLESS, ENDLESS)
    if isinstance(given, slice):
        start, stop = (
            end if end is None else check_integer("A slice's end", end, -ENDLESS)
            for end in (given.start, given.stop)
        )
        step = given.step if given.step is None else check_integer("A slice's step", given.step)
        return slice(start, stop, step)
    if isinstance(given, Span) or (isinstance(given, str) and given):
        return given if isinstance(given, Span) else str(given)
    raise InputError(
        f"A position is {given!r:.60}, but must be an index, a slice, text to find, a cp.Span, or "
        f"one of {', '.join(dict.fromkeys([*names, *NAMES]))}."
    )


def one_for_each(given: Any, n_prompts: int, what: str) -> list[Position]:
    """For a name that a task gives: one entry for all prompts, or a list with one for each."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Span) and isinstance(given.text, tuple):
        given = [Span(text) for text in given.text]
    if isinstance(given, Set) and len(given) > 1:
        raise InputError(f"{what} is a set, but must be a list, in order.")
    listed: list[Any] = list(given) if _is_several(given) else [given] * n_prompts
    if len(listed) != n_prompts:
        raise InputError(
            f"{what} has {len(listed)} entries for {n_prompts} pairs. Give one for each pair, or "
            "one for all."
        )
    entries = []
    for number, each in enumerate(listed):
        is_wrapped = isinstance(each, list | tuple) and len(each) == 1
        try:
            entries.append(read_position(each[0] if is_wrapped else each))
        except InputError as error:
            raise InputError(f"{what}, in pair {number}: {error}") from None
    return entries


def from_flag(text: str) -> Positions:
    """From a command's flag, such as `3,end,user`, `1:4` or `span:Eiffel Tower`; for all prompts.

    Words with spaces, as in `Paris, France`, are one text to find.
    """
    entries = [_from_text(piece) for piece in text.split(",")]
    entries = [x.strip() if isinstance(x, str) and x.strip() in NAMES else x for x in entries]
    if any(isinstance(each, str) and not re.fullmatch(r"\S+", each) for each in entries):
        entries = [_from_text(text)]
    return Positions(tuple(map(read_position, entries)))


def name(position: Position) -> int | str:
    """An entry as a table shows it, and as a flag takes it."""
    if isinstance(position, Span):
        return f"span:{position.text}" if isinstance(position.text, str) else "span"
    if isinstance(position, slice):
        parts = (position.start, position.stop, position.step)[: 3 if position.step else 2]
        return ":".join("" if part is None else str(part) for part in parts)
    return position


def indices(position: Position, prompt: Prompt) -> list[int]:
    """The tokens that an entry chooses in a prompt. One that chooses none is refused."""
    found = find(position, prompt)
    stop = len(prompt.ids)
    if position == "generated" and found.start < stop - 1:
        stop -= 1  # The last token of an answer predicts none of it.
    if found.start < 0 or not (inside := range(found.start, min(found.stop, stop), found.step)):
        if position == "reply":
            raise InputError(
                f'{prompt.name} has no reply: "reply" means the tokens of an answer, or of a '
                "chat's last assistant message. For the word, write cp.Span('reply')."
            )
        raise InputError(
            f"{prompt.name} has {len(prompt.ids)} tokens, so it has no position {name(position)}. "
            "Positions count from 0, with any BOS."
        )
    return list(inside)


def find(position: Position, prompt: Prompt) -> range:
    """What an entry chooses. It may reach past the prompt, to tokens that are yet to come."""
    position, length = _own(position, prompt.number), prompt.length
    if isinstance(position, int):
        start = position + length if position < 0 else position
        return range(start, start + 1)
    if isinstance(position, slice):
        ends = position.start or 0, ENDLESS if position.stop is None else position.stop
        start, stop = (max(end + length, 0) if end < 0 else end for end in ends)
        return range(start, stop, position.step or 1)
    if isinstance(position, Span):
        return _find_text(str(position.text), prompt)
    if position in prompt.named:
        return prompt.named[position]
    if position in ("system", "user"):
        return _last_message(position, prompt)
    if position in ("reply", "generated"):
        messages = prompt.chat.messages if prompt.n_prompt is None and prompt.chat else ()
        is_written = any(message.role == "assistant" for message in messages)
        reply = (is_written and _last_message("assistant", prompt)) or range(length, ENDLESS)
        shift = position == "generated"
        return range(reply.start - shift, reply.stop - shift)
    if position == "prompt":
        return range(length)
    return (range(length) if position == "end" else _find_text(position, prompt))[-1:]


def _last_message(role: str, prompt: Prompt) -> range:
    chat = prompt.chat
    if chat is None or not (found := [each for each in chat.messages if each.role == role]):
        cause = "is not a chat" if chat is None else f"has no {role} message"
        raise InputError(
            f"{prompt.name} {cause}, so it has no position {role!r}. For the word, write "
            f"cp.Span({role!r})."
        )
    chat.require(prompt.name)
    return range(found[-1].start, found[-1].stop)


def _find_text(text: str, prompt: Prompt) -> range:
    """A chat's messages are searched before its template, and a prompt before its answer."""
    vocabulary, ids = prompt.vocabulary, prompt.ids.tolist()
    vocabulary.text_reader()  # It refuses a model with no tokenizer.
    pieces = _token_texts(ids, vocabulary)
    # The "end" in "<|endoftext|>" is not text, unless that whole token is asked for.
    for index, token in enumerate(ids):
        if token in vocabulary.special_ids and pieces[index] not in text:
            pieces[index] = "\0"
    roles = prompt.chat.names() if prompt.chat else []
    messages = ["\0" if role == "template" else x for x, role in zip(pieces, roles, strict=False)]
    for searched in (messages, pieces[: prompt.length], pieces):
        if found := _last_occurrence(text, searched):
            return found
    if text in "".join(pieces):
        raise InputError(
            f"{prompt.name} has {text!r:.200} only as part of a longer word. Its tokens are "
            f"{vocabulary.strings_in_context(ids)!r:.1500}. Give the whole word, or an index."
        )
    raise InputError(
        f"{prompt.name} does not contain {text!r:.200}. It is {vocabulary.text(ids)!r:.400}. Give "
        "text that is in it, with the same capitals and spaces, or an index."
        + _hint(text, prompt.named)
    )


def _token_texts(ids: list[int], vocabulary: Vocabulary) -> list[str]:
    """Each token's text. A character of several tokens goes with the last of them."""
    pieces = vocabulary.pieces(ids)
    for start, stop in vocabulary.split_characters(ids):
        pieces[start:stop] = [""] * (stop - start - 1) + [vocabulary.text(ids[start:stop])]
    return pieces


def _last_occurrence(text: str, pieces: list[str]) -> range | None:
    """As a whole word; failing that as whole tokens inside one, like the "32" of "1732"."""
    whole, ends = "".join(pieces), list(accumulate(map(len, pieces)))
    inside_a_word = None
    for start in reversed([x.start() for x in re.finditer(f"(?={re.escape(text)})", whole)]):
        stop = start + len(text)
        if stop not in ends and text.strip():
            stop = start + len(text.rstrip())  # Its last space starts the next word's token.
        tokens = _tokens_at(start, stop, ends)
        if not _splits_word(whole, start) and not _splits_word(whole, stop):
            return tokens
        skipped = whole[ends[tokens.start] - len(pieces[tokens.start]) : start]
        # Whoever asks for " cat" does not mean " cathedral", however that is tokenized.
        starts_word = (skipped + text)[0].isspace() and whole[stop : stop + 1].isalpha()
        if stop in ends and not skipped.strip() and not starts_word:
            inside_a_word = inside_a_word or tokens
    return inside_a_word


def roles_of_ids(rows: Iterable[Ids], vocabulary: Vocabulary) -> list[Roles] | None:
    """The messages of chats that the user put through the template; `None` unless all are chats.

    A message runs from what the template writes before it, to the next special token or marker.
    A system message that the template puts inside the user's turn counts as the user's.
    """
    if not (openers := _openers(vocabulary)):
        return None
    chats, pattern, n_tokens = [], "|".join(map(re.escape, openers)), vocabulary.n_tokens
    for ids in (row.tolist() for row in rows):
        # A quick look spares plain text the decoding of the whole vocabulary.
        roughly = "".join(vocabulary.text([i for i in ids if i < n_tokens]).split())
        if not any("".join(opener.split()) in roughly for opener in openers):
            return None
        pieces = _token_texts(ids, vocabulary)
        text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
        found, starts = list(re.finditer(pattern, text)), [0, *ends]
        special = [starts[at] for at, token in enumerate(ids) if token in vocabulary.special_ids]
        stops, messages = sorted({*special, *(each.start() for each in found), len(text)}), []
        for opener in found:
            start, stop = opener.end(), stops[bisect_left(stops, opener.end())]
            if start < stop:
                tokens = _tokens_at(start, stop, ends)
                messages.append(Message(openers[opener[0]], tokens.start, tokens.stop))
        if not any(message.role == "user" for message in messages):
            return None
        chats.append(Roles(len(ids), tuple(messages)))
    return chats


def _openers(vocabulary: Vocabulary) -> dict[str, str]:
    """What the template writes before a message, longest first, with that message's role."""
    if not (template := getattr(vocabulary.tokenizer, "chat_template", None)):
        return {}

    def around(*roles: str) -> list[str]:
        chat = [{"role": role, "content": "\ue000"} for role in roles]
        try:
            pieces = chat_text(chat, vocabulary).split("\ue000")
        except InputError:
            pieces = []
        return pieces if len(pieces) == len(roles) + 1 else [""] * (len(roles) + 1)

    known = _known_openers.setdefault(vocabulary.tokenizer, {})
    if (key := repr((template, vocabulary.chat_template_kwargs))) not in known:
        first, answer, again, last = around("user", "assistant", "user")
        user = next(again[i:] for i in range(len(again) + 1) if first.endswith(again[i:]))
        system, after_system, _ = around("system", "user")
        found = {system: "system"} if after_system.endswith(user) else {}
        found |= dict.fromkeys([first, again, user], "user")
        found |= dict.fromkeys([answer, last, around("user", "assistant")[1]], "assistant")
        known[key] = {x: found[x] for x in sorted(found, key=len, reverse=True) if x.strip()}
    return known[key]


def _tokens_at(start: int, stop: int, ends: list[int]) -> range:
    """The tokens that hold these characters, given where each token's text ends."""
    first = bisect_right(ends, start)
    first = bisect_left(ends, ends[first - 1]) + 1 if first and ends[first - 1] else 0
    return range(first, bisect_left(ends, stop) + 1)


def _splits_word(text: str, at: int) -> bool:
    """Chinese and Japanese, whose characters are wide, put no spaces between words."""
    around = text[max(at - 1, 0) : at + 1]
    narrow = all(unicodedata.east_asian_width(each) != "W" for each in around)
    return len(around) == 2 and around.isalnum() and narrow


def _each_prompts_own(rows: list[list[Any]], names: Collection[str]) -> Positions:
    values = [each for row in rows for each in row]
    if values and all(isinstance(each, bool | np.bool_) for each in values):
        own = tuple(tuple(np.flatnonzero(row).tolist()) for row in rows)
        rectangular = len(set(map(len, rows))) == 1
        found = Positions(own=own, mask_width=len(rows[0]) if rectangular else None)
    else:
        found = Positions(own=tuple(tuple(read_position(x, names) for x in row) for row in rows))
        if all(each in (0, 1) for each in values) and max(map(len, rows)) > 2:
            raise InputError(
                "positions holds only zeros and ones. If it is a mask, make it boolean. If they "
                "are indices, give each once."
            )
    if not any(found.own):
        raise InputError("positions chooses no token in any prompt. Choose some, or leave it out.")
    return found


def _from_text(text: str) -> Position:
    """The reverse of `name`."""
    if re.fullmatch(r"\s*-?\d+\s*", text):
        return int(text)
    if re.fullmatch(r"(-?\d+)?:(-?\d+)?(:\d+)?", text) and text != ":":
        return slice(*(int(part) if part else None for part in text.split(":")))
    return Span(text.removeprefix("span:")) if text.startswith("span:") else text


def _own(position: Position, number: int) -> Position:
    if not isinstance(position, Span) or isinstance(position.text, str):
        return position
    if number >= len(position.text):
        raise InputError(f"{position!r:.60} has no text for prompt {number}. Give one for each.")
    return Span(position.text[number])


def _hint(text: object, names: Collection[str]) -> str:
    listed = f" The task names {', '.join(names)}." if names else ""
    return listed + nearest(text, [*names, *NAMES])


def _is_text(position: object) -> bool:
    return isinstance(position, str) and position not in NAMES


def _is_several(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
