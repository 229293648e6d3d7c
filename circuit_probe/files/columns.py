"""Finding a column by its name."""

from __future__ import annotations

from collections.abc import Sequence

from circuit_probe.errors import InputError, nearest


def folded(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def matches(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """The columns with the first of these names that occurs, in any letter case."""
    for name in names:
        if exact := [index for index, cell in enumerate(header) if cell == name]:
            return exact
        if loose := [i for i, cell in enumerate(header) if folded(cell) == folded(name)]:
            return loose
    return []


def require(header: Sequence[str], names: Sequence[str], where: str, fix: str) -> int:
    found = matches(header, names)
    if len(found) != 1:
        raise InputError(
            f"{where}: {len(found) or 'no'} columns are named {' or '.join(map(repr, names))} "
            f"among {list(header)!r:.200}. {fix}.{'' if found else nearest_column(header, names)}"
        )
    return found[0]


def nearest_column(header: Sequence[str], names: Sequence[str]) -> str:
    short = [cell for cell in header[:1000] if len(cell) < 100]
    return next(filter(None, (nearest(name, short) for name in names)), "")
