"""The rows of a CSV or TSV file, from the standard reader, with their lines and their quoting."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from itertools import tee
from typing import Any, NamedTuple

from circuit_probe.errors import InputError
from circuit_probe.files.atomic import PathLike

# The reader of Python 3.10 stops at a NUL. A lone surrogate is never in decoded text.
_NUL = "\ud800"


class Bare(str):
    """A cell that was not in quotes."""


class Record(NamedTuple):
    line: int
    cells: list[str]
    source: str

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def marked(self) -> list[str]:
        """The cells, each `Bare` unless it was quoted, which the reader itself does not tell."""
        cells, at = [], 0
        for cell in self.cells or [""]:
            quoted = self.source.startswith('"', at)
            cells.append(cell if quoted else Bare(cell))
            at += len(cell) + 1 + quoted * (2 + cell.count('"'))
        return cells


def records(
    lines: Iterable[str], delimiter: str, path: PathLike, first_line: int = 1, **dialect: Any
) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    ahead, behind = tee(lines)
    safe = (line.replace("\0", _NUL) for line in ahead)
    reader, done = csv.reader(safe, delimiter=delimiter, **{"strict": True, **dialect}), 0
    try:
        for cells in reader:
            source = "".join([next(behind) for _ in range(reader.line_num - done)])
            if "\0" in source:
                cells = [cell.replace(_NUL, "\0") for cell in cells]
            yield Record(first_line + done, cells, source)
            done = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first_line + done}: a quotation mark is unclosed or misplaced."
        ) from error
