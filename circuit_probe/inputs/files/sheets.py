"""CSV and TSV files as people and spreadsheets save them.

The `csv` module splits the rows. What is ours is finding the separator and the header, and keeping
a spreadsheet from running text as a formula.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise, tee
from pathlib import Path
from typing import Any, NamedTuple

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.files.columns import matches, nearest_column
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


class Unquoted(str):
    """A cell that was not in quotation marks, and so may be a number."""

    __slots__ = ()


class SheetRow(NamedTuple):
    line: int
    cells: list[str]  # Each is `Unquoted`, unless it had quotation marks.
    source: str  # The row as it stands in the file.

    @property
    def width(self) -> int:
        """The number of cells, up to the last that is not blank."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)

    @property
    def is_prose(self) -> bool:
        """Whether a space follows a separator, as it does a comma in a sentence."""
        return any(cell.startswith(" ") for cell in self.cells[1:])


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
            yield SheetRow(first_line + done, _as_written(cells, source, reader.dialect), source)
            done = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first_line + done}: a quotation mark is unclosed or misplaced."
        ) from error


def read_sheet(
    data: bytes, path: PathLike, names: Sequence[str], fix: str, header_needed: bool
) -> tuple[list[str], Iterator[SheetRow], str]:
    """The header, which has one of these names; the rows under it; and the separator.

    `fix` is the advice if there is no such header. Unless one is needed, a single column of
    sentences may do without it.
    """
    delimiters = "\t" * (Path(path).suffix.lower() == ".tsv") + _DELIMITERS
    if declared := re.match(rb'"?sep=([ -~\t])"?[,;]*(?=[\r\n])', data, re.IGNORECASE):
        data, delimiters = data[declared.end() :], declared[1].decode()  # Excel's convention.
    # Line ends inside a cell mostly follow the system. In a file with Unix's, any other is meant.
    keep_ends = bool(re.match(rb"[^\r\n]*\n", data))
    top = list(islice(lines_of(data, keep_ends), _SAMPLE_LINES))
    samples = {
        each: [r for r in split_rows(top, each, path, strict=False) if r.width]
        for each in delimiters
    }
    ranks = {
        (each, index): _header_rank(rows, index)
        for each, rows in samples.items()
        for index, row in enumerate(rows[: _TITLE_ROWS + 1])
        if matches(row.cells, names) and _lies_under_titles(rows, index, names)
    }
    if ranks:
        delimiter, index = max(ranks, key=ranks.__getitem__)
        line, header, source = samples[delimiter][index]
        start = line + source.rstrip("\n").count("\n")
    elif not header_needed and all(map(_are_sentences, samples.values())):
        delimiter, header, start = delimiters[0], [names[0]], 0
    else:
        first = max((rows[0].cells for rows in samples.values() if rows), key=len, default=[])
        raise InputError(
            f"{path} needs a header with the column {names[0]}, but starts with {first!r:.200}. "
            f"{fix}.{nearest_column(first, names)}"
        )
    lines, again = (islice(lines_of(data, keep_ends), start, None) for _ in range(2))
    # A header with a space after each separator shows that one such space belongs to no cell.
    dialect: dict[str, Any] = {"skipinitialspace": all(n.startswith(" ") for n in header[1:])}
    if delimiter == "\t":
        dialect = {"quoting": _tab_quoting(again, start + 1, len(header), path)}
    if len(header) == 1:
        return header, _one_column(lines, start + 1, delimiter, path), delimiter
    body = split_rows(lines, delimiter, path, start + 1, **dialect)
    return header, _complete(body, header, names, delimiter, path), delimiter


def _complete(
    rows: Iterable[SheetRow],
    header: list[str],
    names: Sequence[str],
    delimiter: str,
    path: PathLike,
) -> Iterator[SheetRow]:
    """The rows that are not blank, each with a cell for every column."""
    n_named, key_is_first = SheetRow(0, header, "").width, matches(header, names) == [0]
    bare_header = [name.strip() for name in header]
    for row in rows:
        if not (width := row.width) or [cell.strip() for cell in row.cells] == bare_header:
            continue
        # Any cell may be the one that a short row lacks, unless it has only the first.
        is_short = len(row.cells) < n_named and not (len(row.cells) == 1 and key_is_first)
        if is_short or width > len(header):
            fix = f"Put double quotes around a cell that contains {delimiter!r}."
            raise InputError(
                f"{path}, line {row.line}: {len(row.cells)} cells under a header of {len(header)}. "
                + ("Complete the row: an empty cell needs its separator too." if is_short else fix)
            )
        row.cells.extend([Unquoted()] * (len(header) - len(row.cells)))
        yield row


def _one_column(
    lines: Iterator[str], number: int, delimiter: str, path: PathLike
) -> Iterator[SheetRow]:
    """With one column, a line that is not one quoted cell is the cell as it stands."""
    for line in lines:
        row = SheetRow(number, [Unquoted(text := line.rstrip("\r\n"))], line)
        is_one_cell = re.fullmatch(r'"[^"]*(""[^"]*)*"', text.rstrip(delimiter))
        if line.startswith('"') and (is_one_cell or line.count('"') % 2):
            row = next(split_rows(chain([line], lines), delimiter, path, number))
            if row.width > 1:
                raise InputError(f"{path}, line {number}: a quotation mark is misplaced.")
        if text.strip(delimiter + " \t"):
            yield row
        number += row.source.count("\n")


def _as_written(cells: list[str], source: str, dialect: Any) -> list[str]:
    """Restore what `csv` does not tell: which cells had no quotes, and their own leading spaces."""
    if '"' not in source and "\0" not in source and not dialect.skipinitialspace:
        return list(map(Unquoted, cells))
    written, at = list[str](), 0
    for cell in cells:
        start = at
        while dialect.skipinitialspace and source.startswith(" ", at):
            at += 1
        quoted = dialect.quoting != csv.QUOTE_NONE and source.startswith('"', at)
        spaces, cell = source[start + bool(written) : at], cell.replace(_NUL, "\0")
        written.append(cell if quoted else Unquoted(spaces + cell))
        at += len(cell) + 1 + quoted * (2 + cell.count('"'))
    return written


def _tab_quoting(lines: Iterable[str], first_line: int, n_columns: int, path: PathLike) -> int:
    """Whether a tab-separated file quotes its cells as CSV does. Many have no quoting."""
    joined_at, text_types = None, set()
    try:
        for row in split_rows(lines, "\t", path, first_line):
            parts = [line.split("\t") for line in row.source.split("\n") if line.strip()]
            if len(parts) > 1 and all(len(cells) == n_columns and cells[0] for cells in parts):
                joined_at = joined_at or row.line
            else:
                text_types |= {type(c) for c in row.cells if c and not _NUMBER.fullmatch(c)}
    except InputError:
        return csv.QUOTE_NONE
    # Where all other text is quoted too, the quotation marks are surely the writer's.
    if joined_at and Unquoted in text_types:
        raise InputError(
            f"{path}, line {joined_at}: a quotation mark joins lines that each look like a row. "
            "Save the file as CSV or JSON, which leave no doubt."
        )
    return csv.QUOTE_MINIMAL


def _are_sentences(rows: list[SheetRow]) -> bool:
    """Whether these are one column of text, with nothing at the top that could be its name."""
    if not rows or 2 * sum(row.width > 1 and not row.is_prose for row in rows) > len(rows):
        return False
    first, *others = (len(row.source.split()) for row in rows[:3])
    return first > max(3, rows[0].width) and 1 not in others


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
    # A row of titles that each span several columns has gaps between them.
    narrower = all(
        each.width < row.width or each.is_prose or 2 * each.cells.count("") > row.width
        for each in above
    )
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
