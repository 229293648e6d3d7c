"""A user's table as columns, and finding one by its name."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike

Columns = dict[str, list[Any]]


@dataclass
class UserTable:
    path: PathLike
    columns: Columns
    numbers: Sequence[int]
    """Each row's number, as a user would count it, in the `unit` of a line, a row or an item."""
    unit: str = "line"
    separator: str | None = None
    """That of a CSV or TSV file, in which every cell is text."""
    beside: dict[str, Any] = field(default_factory=dict)
    """In JSON, the other values of the object that holds the rows."""

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.numbers[row]}"


def standard_name(name: str) -> str:
    """A column's name in lower case, with underscores for its spaces."""
    return name.strip().casefold().replace(" ", "_")


def matches(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """The indices of the columns that have the first of these names to occur, in any case."""
    for name in names:
        for spelling in (str, standard_name):
            if found := [i for i, cell in enumerate(header) if spelling(cell) == spelling(name)]:
                return found
    return []


def require(header: Sequence[str], names: Sequence[str], where: str, fix: str) -> int:
    """The index of the one column with such a name."""
    found = matches(header, names)
    if len(found) != 1:
        fix = "Keep one" if found else fix
        raise InputError(
            f"{where}: {len(found) or 'no'} columns are named {' or '.join(map(repr, names))} "
            f"among {list(header)!r:.200}. {fix}.{'' if found else nearest_column(header, names)}"
        )
    return found[0]


def nearest_column(header: Sequence[str], names: Sequence[str]) -> str:
    """A sentence to end a message with, if a column looks like one of these names, mistyped.

    A looser match would offer `clean_answer` for `wrong_answer`, which is worse than no hint.
    """
    standard = list(map(standard_name, names))
    for cell in header[:1000]:
        if difflib.get_close_matches(standard_name(cell[:100]), standard, cutoff=0.8):
            return f" Did you mean {cell!r}?"
    return ""
