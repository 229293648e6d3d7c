"""CSV and TSV files as people and spreadsheets save them.

The `csv` module splits the rows. What is ours is finding the separator and the header, and keeping
a spreadsheet from running text as a formula.
"""

from __future__ import annotations

import csv
import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.files.columns import Columns, UserTable, matches, nearest_column
from circuit_probe.inputs.files.text import lines_of

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 10  # Further down, a cell that says "text" is surely data.
_SAMPLE_LINES = 1000  # Enough to judge a header by, and quick to read once for each separator.
_NUMBER = re.compile(r"\s*-?\d+(\.\d+)?\s*")
_FORMULA_START = re.compile(r"\s*[=+\-@'\t\r\n]")
_IN_QUOTES = r'"([^"]*(?:""[^"]*)*)"'
# What may head a column of prompts: one word (a short one, in scripts with no spaces), or two such
# as "input text".
_USUAL_NAME = r"(prompt|text|sentence|input|question|query|example|message)s?"
_NAME = rf"[a-z_À-ӿ][\w-]*|[^\W\d]{{1,4}}|\w+ {_USUAL_NAME}|{_USUAL_NAME} \w+"


def escape(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run, or whose own it would drop."""
    return "'" + text if _FORMULA_START.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA_START.match(text, 1) else str(text)


class Quoted(str):
    """A cell that was in quotation marks, and so is text even if it spells a number."""

    __slots__ = ()


def split_rows(
    data: bytes, separator: str, path: PathLike, first_line: int = 1, spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells. If `spaced`, one space after a separator belongs to no cell.

    `csv` does not say which cells were quoted, and in Python 3.10 it stops at a NUL. So each is
    first given a byte that UTF-8 never has.
    """
    if changed := spaced or b'"' in data or b"\0" in data:
        between, marked, done = re.escape(separator), bytearray(), 0
        quoted = f" *{_IN_QUOTES}|(?<={between}) " if spaced else _IN_QUOTES
        for found in re.finditer(rf"(?<![^{between}\r\n]){quoted}".encode(), data):
            marked += data[done : found.start()]
            marked += b"" if found[1] is None else b'"\xff%b"' % found[1]
            done = found.end()
        data = bytes(marked + data[done:]).replace(b"\0", b"\xfe")
        del marked

    def as_written(cell: str) -> str:
        cell = cell.replace("\udcfe", "\0")
        return Quoted(cell[1:]) if cell[:1] == "\udcff" else cell

    csv.field_size_limit(2**31 - 1)
    reader, line = csv.reader(lines_of(data), delimiter=separator, strict=True), first_line
    try:
        for cells in reader:
            yield line, list(map(as_written, cells)) if changed else cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quotation mark is unclosed or misplaced."
        ) from error


def read_sheet(
    data: bytes,
    path: PathLike,
    keys: Sequence[str],
    fix: str,
    bare: bool,
    only: Sequence[str] | None,
) -> UserTable:
    """As `user_tables.read_columns`, for CSV and TSV."""
    separators = "\t" * (Path(path).suffix.lower() == ".tsv") + _SEPARATORS
    if declared := re.match(rb'"?sep=([ -~\t])"?[,;]*(?=[\r\n])', data, re.IGNORECASE):
        data, separators = data[declared.end() :], declared[1].decode()  # Excel's convention.
    # Line ends inside a cell mostly follow the system. In a file with Unix's, any other is meant.
    if not re.match(rb"[^\r\n]*\n", data):
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    top = list(islice(lines_of(data), _SAMPLE_LINES))
    separator, header = _find_header(top, separators, path, keys, fix, bare)
    body = data[len("".join(top[: header.last_line]).encode()) :]
    names = header.names
    if len(names) == 1:
        cells = list(_one_column(body.decode(), separator, path))
        columns, numbers, unit = {names[0]: cells}, range(1, len(cells) + 1), "row"
        return UserTable(path, _unescaped(columns), numbers, unit, separator)

    if separator == "\t":
        rows = _tab_rows(body, path, header.last_line + 1, len(names))
    else:
        spaced = all(cell.startswith(" ") for cell in header.cells[1:])
        rows = split_rows(body, separator, path, header.last_line + 1, spaced)
    columns = {name: [] for name in names if name}  # pandas writes its index under no name.
    wanted = [name for name in columns if only is None or matches([name], only)]
    for name in wanted:
        if names.count(name) > 1:
            raise InputError(f"{path}: {names.count(name)} columns are named {name!r}. Keep one.")
    kept, lines = [(names.index(name), columns[name]) for name in wanted], array("q")
    blank_or_header = ("", "".join(names))  # Files that were joined repeat their header.
    for line, cells in rows:
        if "".join(cells).strip() not in blank_or_header:
            if len(cells) != len(names):
                cells = _completed(cells, header, keys, separator, f"{path}, line {line}")
            lines.append(line)
            for index, column in kept:
                column.append(cells[index])
    return UserTable(path, _unescaped(columns), lines, "line", separator)


class _Row(NamedTuple):
    cells: list[str]
    last_line: int = 0

    @property
    def names(self) -> list[str]:
        return [cell.strip().strip('"') for cell in self.cells]

    @property
    def width(self) -> int:
        """The number of cells, up to the last that is not blank."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)

    @property
    def is_prose(self) -> bool:
        """Whether a space follows a separator, as it does a comma in a sentence."""
        return any(cell.startswith(" ") for cell in self.cells[1:])


def _find_header(
    lines: list[str], separators: str, path: PathLike, keys: Sequence[str], fix: str, bare: bool
) -> tuple[str, _Row]:
    """The separator, and the row near the top that has one of the `keys`."""
    csv.field_size_limit(2**31 - 1)
    samples, found = [], []
    for separator in separators:
        reader = csv.reader(lines, delimiter=separator)
        rows = [_Row(cells, reader.line_num) for cells in reader if "".join(cells).strip()]
        samples.append(rows)
        for index, row in enumerate(rows[: _TITLE_ROWS + 1]):
            if matches(row.names, keys) and _lies_under_titles(rows, index, keys):
                found.append((_header_rank(rows, index), separator, row))
    if found:
        return max(found, key=lambda each: each[0])[1:]
    if bare and all(map(_is_bare_column, samples)):
        return separators[0], _Row([keys[0]])
    first = max((rows[0].cells for rows in samples if rows), key=len, default=[])
    raise InputError(
        f"{path} needs a header with the column {keys[0]}, but starts with {first!r:.200}. "
        f"{fix}.{nearest_column(first, keys)}"
    )


def _lies_under_titles(rows: list[_Row], index: int, keys: Sequence[str]) -> bool:
    """Whether the rows above this one could be titles, rather than a header and its data."""
    row, wide = rows[index], [each for each in rows[:index] if each.width > 1]
    if not wide:
        return True
    has_header = any(matches(each.names, keys) and not each.is_prose for each in wide)
    if has_header or any(map(_NUMBER.fullmatch, row.cells)):
        return False
    steps = [below.last_line - above.last_line for above, below in pairwise(rows)]
    set_apart = steps[index - 1] > 1 == min(steps)  # By a blank line, which other rows lack.
    # A row of titles that each span several columns has gaps between them.
    narrower = all(
        each.width < row.width or each.is_prose or 2 * each.cells.count("") > row.width
        for each in wide
    )
    return narrower or set_apart or len(row.cells) == 1


def _header_rank(rows: list[_Row], index: int) -> tuple[int, ...]:
    """How likely a row is to be the header: a title may say "Prompt", and a prompt ", text,".

    The earliest that fits every row under it wins, unless it reads as a title: a sentence, or a
    single cell above a header of several.
    """
    header, under, width = rows[index], rows[index + 1 :], rows[index].width
    fitting = sum(row.width <= len(header.cells) and len(row.cells) >= width for row in under)
    fits_most = width == 1 or 2 * fitting >= len(under) > 0
    # A first row such as "id, prompt" is no sentence if every row under it is spaced likewise.
    is_sentence = header.is_prose and (index > 0 or not all(row.is_prose for row in under))
    return fits_most, not is_sentence, width > 1, fitting == len(under), -header.last_line


def _is_bare_column(rows: list[_Row]) -> bool:
    """Whether these are one column of text, with nothing at the top that could be its name."""
    if not rows or 2 * sum(row.width > 1 and not row.is_prose for row in rows) > len(rows):
        return False
    first = rows[0].names[: rows[0].width]
    named = all(re.fullmatch(_NAME, name, re.IGNORECASE) for name in first)
    if named and all(row.width >= len(first) for row in rows):
        return False
    return not any(re.fullmatch(_USUAL_NAME, row.names[0], re.IGNORECASE) for row in rows[1:3])


def _one_column(text: str, separator: str, path: PathLike) -> Iterator[str]:
    """With one column, a line that is not one quoted cell is the cell as it stands."""
    for found in re.finditer(rf"{_IN_QUOTES}{re.escape(separator)}*(?![^\r\n])|([^\r\n]+)", text):
        quoted, line = found.groups()
        if line and line[0] == '"' and line.count('"') % 2:
            raise InputError(f"{path}: a quotation mark is unclosed or misplaced in {line!r:.60}.")
        if (cell := line or quoted.replace('""', '"')).strip(separator + " \t"):
            yield cell


def _tab_rows(
    data: bytes, path: PathLike, first_line: int, n_columns: int
) -> Iterator[tuple[int, list[str]]]:
    """A tab-separated file may quote its cells as CSV does, but many have no quoting."""
    joined_at, has_bare_text = None, False
    try:
        for line, cells in split_rows(data if b'"' in data else b"", "\t", path, first_line):
            parts = [each.split("\t") for each in "\t".join(cells).split("\n") if each.strip()]
            if len(parts) > 1 and all(len(part) == n_columns and part[0] for part in parts):
                joined_at = joined_at or line
            elif any(c and not isinstance(c, Quoted) and not _NUMBER.fullmatch(c) for c in cells):
                has_bare_text = True
    except InputError:
        return enumerate((x.rstrip("\r\n").split("\t") for x in lines_of(data)), first_line)
    if joined_at and has_bare_text:  # If all other text is quoted, the marks are the writer's.
        raise InputError(
            f"{path}, line {joined_at}: a quotation mark joins lines that each look like a row. "
            "Save the file as CSV or JSON, which leave no doubt."
        )
    return split_rows(data, "\t", path, first_line)


def _completed(
    cells: list[str], header: _Row, keys: Sequence[str], separator: str, where: str
) -> list[str]:
    """Any cell may be the one that a short row lacks, unless it has only the first."""
    n_columns = len(header.cells)
    if len(cells) < header.width and not (len(cells) == 1 and matches(header.names, keys) == [0]):
        fix = "Complete the row: an empty cell needs its separator too."
    elif _Row(cells).width > n_columns:
        fix = f"Put double quotes around a cell that contains {separator!r}."
    else:
        return cells + [""] * (n_columns - len(cells))
    raise InputError(f"{where}: {len(cells)} cells under a header of {n_columns}. {fix}")


def _unescaped(columns: Columns) -> Columns:
    """Apostrophes are our escape only if no other text lacks one where we would have put it."""
    for cells in columns.values():
        marked = any(cell[:1] == "'" for cell in cells)
        if marked and all(escape(unescape(c)) == c or _NUMBER.fullmatch(c) for c in cells):
            cells[:] = [unescape(cell) if cell[:1] == "'" else cell for cell in cells]
    return columns
