"""How a circuit's tables and sentences write a position."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from circuit_probe.analyses.results import listing

Position = int | str
"""A name from the task, or else a token's index: from the end, where prompts differ in length."""
UNNAMED = "unnamed"
"""The position of the tokens that have no name, and no index that is theirs in every pair."""
SPANS = {"system": "the system message", "user": "the user's last message", "reply": "the answer"}
"""The positions that a chat or a whole answer brings, with what they mean."""


def join_positions(positions: Sequence[Position]) -> str:
    """A cell of `acts_at`. It is text, so that it survives any file."""
    return ", ".join(map(str, positions))


def split_positions(text: str) -> list[Position]:
    names = filter(None, (name.strip() for name in text.split(",")))
    return [int(name) if name.removeprefix("-").isdecimal() else name for name in names]


def position_words(position: Position, example: Mapping[str, Any]) -> str:
    """A name as it is, and an index with the example's token there."""
    if isinstance(position, str):
        return "unnamed tokens" if position == UNNAMED else position
    prompt = example["clean"][: example["positions"]["end"] + 1]
    return f"token {int(position)} {prompt[int(position)]!r}"


def some(words: Sequence[str], most: int) -> str:
    """Such as `a, b and 3 more`."""
    return listing([*words[:most], f"{len(words) - most} more"] if len(words) > most else words)
