"""Between text and ids, for a model that may or may not have a tokenizer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from circuit_probe.errors import InputError, is_integer
from circuit_probe.inputs.prompts.tokenizer_conventions import (
    chat_openings,
    is_outgrown,
    usual_start,
    with_byte_values,
)

# Decoding a whole vocabulary takes longer than scoring a toy, so it is done once per tokenizer.
_decoded: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()
_readable: WeakKeyDictionary[Any, tuple[int, list[int]]] = WeakKeyDictionary()

_LONGEST_RUN = 8  # The most tokens that are joined in search of whole characters.
_RAW_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")  # SentencePiece's name for a token of one byte.


@dataclass
class Vocabulary:
    size: int
    """Rows of the embedding, which may be more than the tokenizer has tokens."""
    tokenizer: Any = None
    config_bos_id: int | None = None
    """The beginning-of-sequence token (BOS), if the model's config names one."""
    config_special_ids: Sequence[int] = ()
    default_prepend_bos: bool | None = None
    """Whether text starts with a BOS, if a TransformerLens config says."""
    guessed: bool = False
    """Whether the tokenizer was fetched by the model's name, rather than given."""
    config_pad_id: int | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def with_template_options(self, options: Mapping[str, Any] | None) -> Vocabulary:
        """The same vocabulary, which gives these `chat_template_kwargs` to the chat template."""
        if options is not None and not isinstance(options, Mapping):
            raise InputError(
                f"chat_template_kwargs is {options!r:.60}, but must be a dictionary, such as "
                '{"enable_thinking": False}.'
            )
        same = options == self.chat_template_kwargs
        return self if same else replace(self, chat_template_kwargs=options)

    @cached_property
    def bos_id(self) -> int | None:
        named = (getattr(self.tokenizer, "bos_token_id", None), self.config_bos_id)
        return next((i for i in named if i is not None and 0 <= i < self.size), None)

    @property
    def eos_id(self) -> int | None:
        return getattr(self.tokenizer, "eos_token_id", None)

    @property
    def pad_id(self) -> int | None:
        pad = getattr(self.tokenizer, "pad_token_id", None)
        return self.eos_id if pad is None else pad

    @cached_property
    def pad_ids(self) -> set[int]:
        """The tokens that may have been used to pad a batch."""
        named = {i for i, token in self._special_tokens.items() if "pad" in token.lower()}
        return named | {i for i in (self.pad_id, self.eos_id, self.config_pad_id) if i is not None}

    @cached_property
    def special_ids(self) -> set[int]:
        """The tokens that stand for no text."""
        unknown = getattr(self.tokenizer, "unk_token_id", None)
        return self._special_tokens.keys() - {unknown} | self.pad_ids

    @property
    def n_tokens(self) -> int:
        """How many rows of the embedding stand for a token."""
        return self.size if self.tokenizer is None else min(self.size, len(self.tokenizer))

    def start(self, prepend_bos: bool | None) -> list[int]:
        """The ids that go before a prompt. `None` follows the model and its tokenizer."""
        if prepend_bos is None:
            return [] if self.default_prepend_bos is False else list(self._usual_start)
        return [self.bos_id] if prepend_bos and self.bos_id is not None else []

    def bos_settings(self, prepend_bos: bool | None) -> dict[str, Any]:
        """What `start` chose, for a table's `attrs`."""
        start = self.start(prepend_bos)
        return {"prepend_bos": bool(start), "bos_token_id": start[0] if start else None}

    def is_templated(self, text: str) -> bool:
        """Whether text was written by a chat template that does not start as other text does."""
        return text.startswith(self._bare_chat_openings)

    def encode(self, texts: Sequence[str], *, prepend_bos: bool | None) -> list[list[int]]:
        """Each text's ids, which begin with `start` exactly once, or as a chat's would."""
        tokenizer, start = self.text_reader(), self.start(prepend_bos)
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            near = error.object[max(0, error.start - 20) : error.end]
            raise InputError(f"{near!r} is not valid Unicode: {error.reason}.") from error
        encoded = tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return [
            ids if prepend_bos is None and self.is_templated(text) else _starting_with(start, ids)
            for text, ids in zip(texts, encoded["input_ids"], strict=True)
        ]

    def find(self, text: str) -> int | None:
        """The id of the one token with this text, if there is one."""
        ids = self.encode([text], prepend_bos=False)[0]
        if self.pieces(ids) == [text]:
            return ids[0]
        # Some tokenizers put a space before any text, which makes it another token.
        if not text or "\ufffd" in text or text not in self._all_strings:
            return None
        ids = [i for i, known in enumerate(self._all_strings) if known == text]
        # A raw byte decodes to "A" too, but is used only where there is no other token.
        return min(
            ids, key=lambda i: bool(_RAW_BYTE.match(self.tokenizer.convert_ids_to_tokens(i)))
        )

    def continuation(self, text: str) -> list[int]:
        """A text's ids after other text, where no tokenizer adds a space before it."""
        if (single := self.find(text)) is not None:
            return [single]
        for anchor in ("\n", "a"):  # One of them does not merge with the text's first character.
            before, after = self.encode([anchor, anchor + text], prepend_bos=False)
            if before and after[: len(before)] == before and len(after) > len(before):
                return after[len(before) :]
        if not (ids := self.encode([text], prepend_bos=False)[0]):
            raise InputError(f"The tokenizer gives no token for {text!r:.200}.")
        return ids

    def single_id(self, token: Any) -> int:
        """The id of a token that is given as an id, or as a string that is one token."""
        token = token.item() if getattr(token, "ndim", None) == 0 else token
        if isinstance(token, str):
            text, token = token, self.find(token)
            if token is None:
                pieces = self.strings(self.continuation(text)) if text else []
                whole = [
                    t for t in (" " + text, text.strip()) if t.strip() and self.find(t) is not None
                ]
                fix = f"{whole[0]!r} is one token." if whole else "Pass one of them, or its id."
                raise InputError(
                    f"{text!r:.200} is not one token: its pieces are {pieces!r:.400}. {fix}"
                )
        if not is_integer(token) or not 0 <= token < self.size:
            raise InputError(
                f"{token!r} is not a token. Pass a string, or an id from 0 to {self.size - 1}."
            )
        return int(token)

    def single_ids(self, tokens: Any) -> list[int]:
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        several = isinstance(tokens, Iterable) and not isinstance(tokens, str)
        ids = [self.single_id(_unwrapped(token)) for token in (tokens if several else [tokens])]
        if not ids:
            raise InputError("The list of tokens is empty. Name at least one.")
        return ids

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each id's text, as the tokenizer decodes it; `<id>` for one that has none."""
        known = self._all_strings
        return [known[i] if i < len(known) else f"<{i}>" for i in ids]

    def strings(self, ids: Iterable[int]) -> list[str]:
        """As `pieces`, with bytes that are no whole character as their values, like `<0xE6>`."""
        ids = list(ids)
        return [
            with_byte_values(self.tokenizer, int(i), piece) if "\ufffd" in piece else piece
            for i, piece in zip(ids, self.pieces(ids), strict=True)
        ]

    def strings_in_context(self, ids: Sequence[int]) -> list[str]:
        """As `strings`, but each piece of a character that spans tokens shows that character."""
        strings = self.strings(ids)
        for start, stop in self.split_characters(ids):
            strings[start:stop] = [self.text(ids[start:stop])] * (stop - start)
        return strings

    def text(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def ordinary_ids(self) -> list[int]:
        """The ids to draw random sequences from: printable, and not special.

        A model never saw some of the others, and its loss on them can be hundreds of nats.
        """
        ids = range(self.size) if self.tokenizer is None else self._readable_ids()
        special = {self.bos_id, *self.config_special_ids}
        return [i for i in ids if i < self.size and i not in special]

    def text_reader(self) -> Any:
        """The tokenizer, unless there is none or it seems not to be the model's own."""
        if self.tokenizer is None:
            raise InputError(
                "This model has no tokenizer, so it cannot read text. Pass tokenizer=, or ids."
            )
        if self._is_outgrown:
            raise InputError(
                f"The embedding has {self.size} rows, but the tokenizer found under the model's "
                f"name has {len(self.tokenizer)} tokens, and would split any that were added. Pass "
                f"your own as tokenizer=, or tokenizer={self.tokenizer.name_or_path!r} if it is "
                "the right one."
            )
        return self.tokenizer

    @cached_property
    def _usual_start(self) -> list[int]:
        if self.tokenizer is None:
            return self.start(True)
        return [i for i in usual_start(self.tokenizer) if i < self.size]

    @cached_property
    def _bare_chat_openings(self) -> tuple[str, ...]:
        if not (start := self.start(None)) or self.tokenizer is None:
            return ()
        return tuple(
            opening
            for opening in chat_openings(self.tokenizer)
            if self.tokenizer(opening, add_special_tokens=False)["input_ids"][: len(start)] != start
        )

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return {index: token.content for index, token in added.items() if token.special}

    @cached_property
    def _is_outgrown(self) -> bool:
        return self.guessed and is_outgrown(self.tokenizer, self.size)

    def split_characters(self, ids: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The start and stop of each run of tokens that are whole characters only together."""
        strings, start = self.pieces(ids), 0
        while start < len(ids):
            stop = start + 1
            if "\ufffd" in strings[start]:
                stops = range(start + 2, min(len(ids), start + _LONGEST_RUN) + 1)
                whole = (end for end in stops if "\ufffd" not in self.text(ids[start:end]))
                stop = next(whole, stop)
                if stop > start + 1:
                    yield start, stop
            start = stop

    def _readable_ids(self) -> list[int]:
        strings = self._all_strings
        if _readable.get(self.tokenizer, (0, []))[0] != len(strings):
            special = {*self.tokenizer.all_special_ids, *self._special_tokens}
            ids = [
                i
                for i, text in enumerate(strings)
                if text.strip() and text.isprintable() and "\ufffd" not in text and i not in special
            ]
            _readable[self.tokenizer] = (len(strings), ids)
        return _readable[self.tokenizer][1]

    @cached_property
    def _all_strings(self) -> list[str]:
        if self.tokenizer is None:
            return []
        if len(_decoded.get(self.tokenizer, ())) != len(self.tokenizer):
            # After an anchor, since some tokenizers drop the space at the start of a text.
            anchor = self.tokenizer("a", add_special_tokens=False)["input_ids"][-1:]
            pairs = [[*anchor, i] for i in range(len(self.tokenizer))]
            texts = self.tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
            start = self.text(anchor)
            _decoded[self.tokenizer] = [text.removeprefix(start) for text in texts]
        return _decoded[self.tokenizer]


def _starting_with(prefix: list[int], ids: list[int]) -> list[int]:
    while prefix and ids[: len(prefix)] == prefix:
        ids = ids[len(prefix) :]
    return prefix + ids


def _unwrapped(token: Any) -> Any:
    """A tokenizer gives each one-token answer as a row of its own."""
    token = token.tolist() if hasattr(token, "tolist") else token
    return token[0] if isinstance(token, list | tuple) and len(token) == 1 else token
