"""Finding a column by its name."""

from __future__ import annotations

from collections.abc import Sequence

from circuit_probe.errors import InputError, nearest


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
        raise InputError(
            f"{where}: {len(found) or 'no'} columns are named {' or '.join(map(repr, names))} "
            f"among {list(header)!r:.200}. {fix}.{'' if found else nearest_column(header, names)}"
        )
    return found[0]


def nearest_column(header: Sequence[str], names: Sequence[str]) -> str:
    """A hint for a message, if a column looks like one of these names, mistyped."""
    short = [cell for cell in header[:1000] if len(cell) < 100]  # Comparing long ones is slow.
    return next(filter(None, (nearest(name, short) for name in names)), "")
