"""CSV and TSV files as people and spreadsheets save them.

The `csv` module splits the rows. What is ours is finding the separator and the header, and keeping
a spreadsheet from running text as a formula.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, tee
from pathlib import Path
from typing import Any, NamedTuple

from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.files.columns import matches
from circuit_probe.inputs.files.text import lines_of

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 10  # Further down, a cell that says "text" is surely data.
_SAMPLE_LINES = 1000  # Enough to judge a header by, and quick to read once for each separator.
_NUMBER = re.compile(r"\s*-?\d+(\.\d+)?\s*")
_FORMULA_START = re.compile(r"\s*[=+\-@'\t\r\n]")
_NUL = "\ud800"  # Stands in for NUL, at which Python 3.10's reader stops. No decoded text has it.


def escape(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run, or whose own it would drop."""
    return "'" + text if _FORMULA_START.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA_START.match(text, 1) else str(text)


def is_escaped(text: str) -> bool:
    """Whether `escape` could have written this."""
    return escape(unescape(text)) == text


class Unquoted(str):
    """A cell that was not in quotation marks, and so may be a number."""


class SheetRow(NamedTuple):
    line: int
    cells: list[str]
    source: str  # The row as it stands in the file.

    @property
    def width(self) -> int:
        """The number of cells, up to the last that is not blank."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)

    @property
    def is_prose(self) -> bool:
        """Whether a space follows a separator, as it does a comma in a sentence."""
        return any(cell.startswith(" ") for cell in self.cells[1:])

    def marked(self) -> list[str]:
        """The cells, each `Unquoted` unless it had quotation marks, which `csv` does not tell."""
        cells, at = [], 0
        for cell in self.cells or [""]:
            quoted = self.source.startswith('"', at)
            cells.append(cell if quoted else Unquoted(cell))
            at += len(cell) + 1 + quoted * (2 + cell.count('"'))
        return cells


def split_rows(
    lines: Iterable[str], delimiter: str, path: PathLike, first_line: int = 1, **dialect: Any
) -> Iterator[SheetRow]:
    """The rows of `csv.reader`, each with its line number and its source."""
    csv.field_size_limit(2**31 - 1)
    ahead, behind = tee(lines)
    safe = (line.replace("\0", _NUL) for line in ahead)
    reader, done = csv.reader(safe, delimiter=delimiter, **{"strict": True, **dialect}), 0
    try:
        for cells in reader:
            source = "".join(islice(behind, reader.line_num - done))
            yield SheetRow(first_line + done, [cell.replace(_NUL, "\0") for cell in cells], source)
            done = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first_line + done}: a quotation mark is unclosed or misplaced."
        ) from error


class Sheet:
    """A file whose header is the row that has one of these names. With none, `header` is empty.

    Line ends inside a cell become `\\n`, unless `keep_ends`: they mostly follow the system that
    saved the file, and not its author.
    """

    def __init__(
        self, data: bytes, path: PathLike, names: Sequence[str], keep_ends: bool = False
    ) -> None:
        delimiters = "\t" * (Path(path).suffix.lower() == ".tsv") + _DELIMITERS
        if declared := re.match(rb'"?sep=([ -~\t])"?[,;]*(?=[\r\n])', data, re.IGNORECASE):
            data, delimiters = data[declared.end() :], declared[1].decode()  # Excel's convention.
        self._data, self._keep_ends, self.path = data, keep_ends, path
        top = list(islice(lines_of(data, keep_ends), _SAMPLE_LINES))
        self.samples = {
            each: [row for row in split_rows(top, each, path, strict=False) if row.width]
            for each in delimiters
        }
        """The first rows that are not blank, as each separator splits them, the usual one first."""
        ranks = {
            (each, index): _header_rank(rows, index)
            for each, rows in self.samples.items()
            for index, row in enumerate(rows[: _TITLE_ROWS + 1])
            if matches(row.cells, names) and _lies_under_titles(rows, index, names)
        }
        self.delimiter, self.header, self.body_line = delimiters[0], list[str](), 1
        if ranks:
            self.delimiter, index = max(ranks, key=ranks.__getitem__)
            line, self.header, source = self.samples[self.delimiter][index]
            self.body_line = line + source.rstrip("\n").count("\n") + 1
            if index:
                warn(f"{path}: the {index} row(s) above the header on line {line} were skipped.")

    def body(self) -> Iterator[str]:
        """The lines under the header, of which the first is number `body_line`."""
        return islice(lines_of(self._data, self._keep_ends), self.body_line - 1, None)

    def rows(self, needed: Sequence[int]) -> Iterator[SheetRow]:
        """The rows that are not blank. One that lacks a `needed` column is refused."""
        header, short = self.header, []
        # A header with a space after each separator shows that such spaces belong to no cell.
        dialect: dict[str, Any] = {"skipinitialspace": all(n.startswith(" ") for n in header[1:])}
        if self.delimiter == "\t":
            dialect = {} if self.check_quoting() else {"quoting": csv.QUOTE_NONE}
        for row in split_rows(self.body(), self.delimiter, self.path, self.body_line, **dialect):
            if not (width := row.width) or row.cells == header:
                continue
            if len(row.cells) <= max(needed) or width > len(header):
                fix = f"Put double quotes around a cell that contains {self.delimiter!r}."
                raise InputError(
                    f"{self.path}, line {row.line}: {len(row.cells)} cells under a header of "
                    f"{len(header)}. {fix if width > len(header) else 'Complete the row.'}"
                )
            if any(map(str.strip, header[len(row.cells) :])):
                short.append(row.line)
            yield row
        if short:
            warn(
                f"{self.path}: {len(short)} row(s), first line {short[0]}, have fewer cells than "
                "the header. The missing ones were taken to be the last."
            )

    def check_quoting(self) -> bool:
        """Whether a tab-separated file quotes its cells as CSV does. Many have no quoting."""
        joined_at, text_types = None, set()
        try:
            for row in split_rows(self.body(), "\t", self.path, self.body_line):
                lines = [line.split("\t") for line in row.source.split("\n") if line.strip()]
                if len(lines) > 1 and all(len(c) == len(self.header) and c[0] for c in lines):
                    joined_at = joined_at or row.line
                else:
                    text_types |= {type(c) for c in row.marked() if c and not _NUMBER.fullmatch(c)}
        except InputError:
            return False
        # Where all other text is quoted too, the quotation marks are surely the writer's.
        if joined_at and text_types != {str}:
            doubt = (
                f"{self.path}, line {joined_at}: a quotation mark joins lines that each look "
                "like a row. Save the file as CSV or JSON, which leave no doubt."
            )
            if len(self.header) > 1:
                raise InputError(doubt)
            warn(doubt)
        return True


def _lies_under_titles(rows: list[SheetRow], index: int, names: Sequence[str]) -> bool:
    """Whether the rows above this one could be titles, rather than a header and its data."""
    row, above = rows[index], rows[:index]
    wide = [each for each in above if each.width > 1]
    if wide and any(map(_NUMBER.fullmatch, row.cells)):
        return False
    if any(matches(each.cells, names) and not each.is_prose for each in wide):
        return False
    top = rows[: _TITLE_ROWS + 2]
    blank_after = [b.line > a.line + a.source.count("\n") for a, b in pairwise(top)]
    set_apart = index > 0 and blank_after[index - 1] and not all(blank_after)
    narrower = all(each.width < row.width or each.is_prose for each in above)
    return narrower or set_apart or len(row.cells) == 1


def _header_rank(rows: list[SheetRow], index: int) -> tuple[bool, bool, bool, bool, int]:
    """How likely a row is to be the header: a title may say "Prompt", and a prompt ", text,".

    The earliest that fits every row under it wins, unless it reads as a title: a sentence, or a
    single cell above a header of several.
    """
    header, under = rows[index], rows[index + 1 :]
    width = header.width
    fitting = sum(row.width <= len(header.cells) and len(row.cells) >= width for row in under)
    fits_most = width == 1 or 2 * fitting >= len(under) > 0
    # A first row such as "id, prompt" is no sentence if every row under it is spaced likewise.
    is_sentence = header.is_prose and (index > 0 or not all(row.is_prose for row in under))
    return fits_most, not is_sentence, width > 1, fitting == len(under), -header.line
