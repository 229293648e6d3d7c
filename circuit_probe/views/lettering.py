"""Names and tokens as a figure writes them: as typed, and with nothing invisible."""

from __future__ import annotations

import unicodedata
from functools import cache
from typing import Any, TypeAlias

from matplotlib import font_manager

Style: TypeAlias = dict[str, Any]
"""Keyword arguments for matplotlib."""

LITERAL: Style = {"parse_math": False, "usetex": False}
"""Text options under which `$` and `\\` are characters, not mathematics."""

_MARKS = {" ": "␣", "\n": "↵", "\t": "⇥"}
# Tokens are drawn in the first of these that is installed and has the character.
_FONTS = (
    *("DejaVu Sans Mono", "DejaVu Sans", "Noto Sans CJK JP", "Noto Sans CJK SC"),
    *("PingFang SC", "Microsoft YaHei", "Arial Unicode MS"),
)


def titled(name: str) -> str:
    """A column's name as a title: `previous_token` is "Previous-token"."""
    return str(name).replace("_token", "-token").replace("_", " ").capitalize()


def visible(token: str) -> str:
    """Whitespace as marks, and as an escape any character that no installed font can draw."""
    drawable = _drawable()

    def shown(character: str) -> str:
        if character in _MARKS:
            return _MARKS[character]
        inked = character.isprintable() and ord(character) in drawable and not _blank(character)
        return character if inked else character.encode("unicode_escape").decode()

    spaces = len(token) - len(token.rstrip(" "))
    if spaces > 4:
        return visible(token.rstrip(" ")) + f"␣×{spaces}"
    return "".join(map(shown, token)) or "∅"


def plain(text: object, length: int = 44) -> str:
    """A user's name or prompt on one line. Of a long one, the last `length` characters."""
    whole = str(text)
    kept = whole if len(whole) <= length else "…" + whole[1 - length :]
    return " ".join(visible(word) if word else "" for word in kept.split(" "))


def token_style() -> Style:
    return {"fontfamily": token_fonts(), **LITERAL}


def _blank(character: str) -> bool:
    """Whether a character draws nothing, though Python calls it printable."""
    name = unicodedata.name(character, "")
    return any(word in name for word in ("VARIATION SELECTOR", "FILLER", "BLANK", "JOINER"))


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
