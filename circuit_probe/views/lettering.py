"""Names, tokens and prompts as a figure writes them: as typed, and with nothing invisible."""

from __future__ import annotations

import codecs
import itertools
import re
import unicodedata
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

import pandas as pd
from matplotlib import font_manager
from matplotlib.textpath import text_to_path

Style: TypeAlias = dict[str, Any]
"""Keyword arguments for matplotlib."""

LITERAL: Style = {"parse_math": False, "usetex": False}
"""Text options under which `$` and `\\` are characters, not mathematics."""
FOLDED = "⋯"
"""Stands for a stretch of a chat's template."""

_MARKS = {" ": "␣", "\n": "↵", "\t": "⇥"}
_BYTE = re.compile(rb"<0x([0-9A-F]{2})>")
# Tokens are drawn in the first of these that is installed and has the character.
_FONTS = (
    *("DejaVu Sans Mono", "DejaVu Sans", "Noto Sans CJK JP", "Noto Sans CJK SC"),
    *("PingFang SC", "Microsoft YaHei", "Arial Unicode MS"),
)


class Prompt:
    """A prompt under a diagram, where some tokens have boxes and the rest is running text.

    `on_paper` is as in `visible`. Tokens before `start`, such as a BOS, are not running text.
    """

    def __init__(
        self, tokens: Sequence[str], roles: Sequence[str] | None, on_paper: bool, start: int = 0
    ) -> None:
        self._tokens, self._typed, self._on_paper = tokens, as_typed(tokens), on_paper
        self._folded = [role == "template" for role in roles or [""] * len(tokens)]
        self._skipped = set(range(start))

    def __len__(self) -> int:
        return len(self._tokens)

    def word(self, text: str, length: int = 14, spaced: bool = True) -> str:
        """Any text, cut to `length`. Unless `spaced`, its leading space is dropped."""
        kept = text if spaced or not text.strip() else text.removeprefix(" ")
        return cut(visible(kept, self._on_paper), length)

    def quoted(self, token: str) -> str:
        space = " " * (token[:1] == " " and bool(token.strip()))
        return f'"{space}{self.word(token, spaced=False)}"'

    def token(self, index: int, spaced: bool = True) -> str:
        return self.word(self._typed[index] or self._tokens[index], spaced=spaced)

    def span(self, first: int, last: int, length: int) -> str:
        """The text for one box of these tokens, which then leave the running text."""
        self._skipped |= set(range(first, last))
        return self.word("".join(self._typed[first : last + 1]) or self._tokens[last], length)

    def between(self, boxed: Sequence[int], length: int) -> list[str]:
        """The text before each boxed token, and after the last: as much of its ends as fits."""
        texts = []
        for before, stop in itertools.pairwise([-1, *boxed, len(self)]):
            own = [i for i in range(before + 1, stop) if i not in self._skipped]
            runs = itertools.groupby(own, self._folded.__getitem__)
            words = [
                word
                for folded, run in runs
                for word in ([f" {FOLDED} "] if folded else [self._typed[i] for i in run])
            ]
            for kept in range(min(len(words), length), -1, -1):
                ends = [*words[: kept // 2], " …", *words[len(words) - (kept + 1) // 2 :]]
                joined = "".join(words if kept == len(words) else ends).strip(" ")
                if len(text := plain(joined, len(joined), self._on_paper)) <= length:
                    break
            texts.append(text[:length])
        return texts


def as_typed(tokens: Sequence[str]) -> list[str]:
    """Each token's text, where a character in pieces, such as `<0xE6>`, belongs to the last."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    data = (_BYTE.sub(lambda byte: bytes([int(byte[1], 16)]), each.encode()) for each in tokens)
    return list(map(decoder.decode, data))


def titled(name: str) -> str:
    """A column's name as a title: `previous_token` is "Previous-token"."""
    return str(name).replace("_token", "-token").replace("_", " ").capitalize()


def number(value: float, signed: bool = False) -> str:
    """To two places, with a true minus sign. One that is missing is blank."""
    text = "" if pd.isna(value) else f"{round(value, 2) + 0:{'+' * signed}.2f}"
    return text.replace("-", "−")


def visible(value: object, on_paper: bool = True) -> str:
    """Whitespace as marks, and as an escape any character with no ink.

    On paper, so is one that no installed font can draw. A browser has fonts of its own.
    """
    token = "" if value is None or value != value else str(value)  # pandas may read "1" or "NA".
    spaces = len(token) - len(token.rstrip(" "))
    kept, count = (token[:-spaces], f"␣×{spaces}") if spaces > 4 else (token, "")
    return "".join(_inked(character, on_paper) for character in kept) + count or "∅"


@cache
def _inked(character: str, on_paper: bool) -> str:
    name = unicodedata.name(character, "")
    blank = any(word in name for word in ("VARIATION SELECTOR", "FILLER", "BLANK", "JOINER"))
    if blank or not character.isprintable() or (on_paper and ord(character) not in _drawable()):
        return _MARKS.get(character, character.encode("unicode_escape").decode())
    return _MARKS.get(character, character)


def plain(text: object, length: int = 44, on_paper: bool = True) -> str:
    """A user's name or prompt on one line. Of a long one, the last `length` characters."""
    whole = str(text)
    kept = whole if len(whole) <= length else "…" + whole[1 - length :]
    return " ".join(visible(word, on_paper) if word else "" for word in kept.split(" "))


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def token_style() -> Style:
    return {"fontfamily": token_fonts(), **LITERAL}


def font(bold: bool, mono: bool) -> Style:
    """DejaVu comes with matplotlib, so text has the same width on every machine."""
    family = token_fonts() if mono else ["DejaVu Sans", *token_fonts()]
    return {"family": family, "weight": "bold" if bold else "normal"}


@lru_cache(4096)
def text_width(text: str, bold: bool, mono: bool) -> float:
    """At a size of one point. A character that no installed font has is taken to be square."""
    known = "".join(character for character in text if ord(character) in _drawable())
    properties = font_manager.FontProperties(size=1, **font(bold, mono))
    width, _, _ = text_to_path.get_text_width_height_descent(known, properties, ismath=False)
    return width + len(text) - len(known)


@cache
def token_fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [name for name in _FONTS if name in installed]


@cache
def _drawable() -> set[int]:
    paths = [
        font_manager.findfont(font_manager.FontProperties(family=[name])) for name in token_fonts()
    ]
    return {code for path in paths for code in font_manager.get_font(path).get_charmap()}
