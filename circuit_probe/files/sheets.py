"""A header and its rows, in a CSV or TSV file as people and spreadsheets write them."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from circuit_probe.errors import InputError, warn
from circuit_probe.files.atomic import PathLike
from circuit_probe.files.columns import matches
from circuit_probe.files.records import Bare, Record, records
from circuit_probe.files.text import lines_of

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 10
_SAMPLE_LINES = 1000
_NUMBER = re.compile(r"\s*-?\d+(\.\d+)?\s*")


@dataclass
class Sheet:
    data: bytes
    path: PathLike
    delimiters: str
    """The likeliest first."""
    keep_ends: bool = False
    """Line ends inside a quoted cell mostly follow the system that saved it, not its author."""

    @classmethod
    def of(cls, data: bytes, path: PathLike) -> Sheet:
        if declared := re.match(rb'"?sep=([ -~\t])"?[,;]*(?=[\r\n])', data, re.IGNORECASE):
            return cls(data[declared.end() :], path, declared[1].decode())
        usual = "\t" if Path(path).suffix.lower() == ".tsv" else ","
        return cls(data, path, usual + _DELIMITERS.replace(usual, ""))

    def lines(self, skip: int = 0) -> Iterator[str]:
        return islice(lines_of(self.data, self.keep_ends), skip, None)

    def sample(self, delimiter: str) -> list[Record]:
        """The first rows that are not empty, read leniently."""
        top = islice(self.lines(), _SAMPLE_LINES)
        return [row for row in records(top, delimiter, self.path, strict=False) if row.filled]

    def grid(self, names: Sequence[str]) -> Grid | None:
        """What lies under the header that has one of these names."""
        for delimiter in self.delimiters:
            rows = self.sample(delimiter)[: _TITLE_ROWS + 2]
            if (index := _header_index(rows, names)) is not None:
                if index:
                    warn(
                        f"{self.path}: the {index} row(s) above the header on line "
                        f"{rows[index].line} were skipped."
                    )
                return Grid(self, delimiter, rows[index])
        return None


@dataclass
class Grid:
    sheet: Sheet
    delimiter: str
    header: Record

    def rows(self, needed: Sequence[int]) -> Iterator[Record]:
        """The rows that are not empty. Each has the `needed` columns."""
        names, path, short = self.header.cells, self.sheet.path, []
        # A header with a space after each delimiter shows that such spaces belong to no cell.
        dialect: dict[str, Any] = {"skipinitialspace": all(n.startswith(" ") for n in names[1:])}
        if self.delimiter == "\t":
            dialect = {} if self.check_quoting() else {"quoting": csv.QUOTE_NONE}
        for row in self._records(**dialect):
            if not row.filled or row.cells == names:
                continue
            if len(row.cells) <= max(needed) or any(map(str.strip, row.cells[len(names) :])):
                fix = f"Put double quotes around a cell that contains {self.delimiter!r}."
                raise InputError(
                    f"{path}, line {row.line}: {len(row.cells)} cells under a header of "
                    f"{len(names)}. {fix if len(row.cells) > len(names) else 'Complete the row.'}"
                )
            if any(map(str.strip, names[len(row.cells) :])):
                short.append(row.line)
            yield row
        if short:
            warn(
                f"{path}: {len(short)} row(s), first line {short[0]}, have fewer cells than the "
                "header. The missing ones were taken to be the last."
            )

    def check_quoting(self) -> bool:
        """Whether cells are quoted as in CSV. Tab-separated files as often have no quoting."""
        merged, kinds = None, set()
        try:
            for row in self._records():
                if self._is_several_rows(row):
                    merged = merged or row.line
                else:
                    kinds |= {type(c) for c in row.marked() if c and not _NUMBER.fullmatch(c)}
        except InputError:
            return False
        # Where all other text is quoted too, the quotation marks are the writer's.
        if merged and (Bare in kinds or not kinds):
            doubt = (
                f"{self.sheet.path}, line {merged}: a quotation mark joins lines that each look "
                "like a row. Save the file as CSV or JSON, which leave no doubt."
            )
            if len(self.header.cells) > 1:
                raise InputError(doubt)
            warn(doubt)
        return True

    def body(self) -> tuple[int, Iterator[str]]:
        """The number of the first line under the header, and the lines from there on."""
        last = self.header.line + self.header.source.rstrip("\n").count("\n")
        return last + 1, self.sheet.lines(last)

    def _records(self, **dialect: Any) -> Iterator[Record]:
        first, lines = self.body()
        return records(lines, self.delimiter, self.sheet.path, first, **dialect)

    def _is_several_rows(self, row: Record) -> bool:
        lines = [line.split("\t") for line in row.source.split("\n") if line.strip()]
        width = len(self.header.cells)
        return len(lines) > 1 and all(len(cells) == width and cells[0] for cells in lines)


def _header_index(rows: list[Record], names: Sequence[str]) -> int | None:
    """A title may itself say "Prompt", and a cell of data may say "text"."""
    width = [max(i for i, cell in enumerate(row.cells) if cell.strip()) + 1 for row in rows]
    prose = [any(cell.startswith(" ") for cell in row.cells[1:]) for row in rows]
    spaced = [b.line > a.line + a.source.count("\n") for a, b in pairwise(rows)]

    def under_titles(index: int) -> bool:
        above = range(index)
        if any(map(_NUMBER.fullmatch, rows[index].cells)) and any(width[i] > 1 for i in above):
            return False
        if any(matches(rows[i].cells, names) and width[i] > 1 and not prose[i] for i in above):
            return False
        set_apart = index and spaced[index - 1] and not all(spaced)
        narrower = all(width[i] < width[index] or prose[i] for i in above)
        return bool(narrower or set_apart or len(rows[index].cells) == 1)

    top = range(min(len(rows), _TITLE_ROWS + 1))
    found = [index for index in top if matches(rows[index].cells, names) and under_titles(index)]
    return max(found, key=lambda index: (not prose[index], width[index]), default=None)
