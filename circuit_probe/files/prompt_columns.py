"""Choosing the columns of a prompt file that hold its prompts and their groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from circuit_probe.errors import InputError
from circuit_probe.files.atomic import PathLike

_NAMES = ("prompt", "text")


@dataclass
class Wanted:
    path: PathLike
    column: str | None
    group_column: str | None

    @property
    def names(self) -> Sequence[str]:
        return _NAMES if self.column is None else [self.column]


def matches(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """The columns with the first of these names that occurs, in any letter case."""
    for name in names:
        if exact := [index for index, cell in enumerate(header) if cell == name]:
            return exact
        folded = name.strip().casefold()
        if loose := [i for i, cell in enumerate(header) if cell.strip().casefold() == folded]:
            return loose
    return []


def require(
    header: Sequence[str], names: Sequence[str], where: str, flag: str, other_fix: str = ""
) -> int:
    found = matches(header, names)
    if len(found) != 1:
        raise InputError(
            f"{where}: {len(found) or 'no'} columns are named {' or '.join(map(repr, names))} "
            f"among {list(header)!r:.200}. Choose one with {flag}{other_fix}."
        )
    return found[0]


def group_name(value: Any, where: str) -> str:
    if value is None or not str(value).strip():
        raise InputError(f"{where}: the prompt has no group. Give it one.")
    return str(value).strip()
