"""Prompts from a CSV or TSV file, as people and spreadsheets write them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from circuit_probe.errors import InputError, warn
from circuit_probe.files.atomic import PathLike
from circuit_probe.files.formulas import escape, unescape
from circuit_probe.files.prompt_columns import Wanted, group_name, matches, require
from circuit_probe.files.text import split_lines

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 10

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


def table_prompts(text: str, wanted: Wanted) -> list[tuple[str, Any]]:
    usual = "\t" if Path(wanted.path).suffix.lower() == ".tsv" else ","
    delimiters = usual + _DELIMITERS.replace(usual, "")
    if declared := re.match(r'"?sep=(.)"?[,;]*(?=[\r\n])', text, re.IGNORECASE):
        text, delimiters = text[declared.end() :], declared[1]
    # Line ends inside a quoted prompt follow the system that saved the file, not its author.
    text = "\n".join(split_lines(text))

    for delimiter in delimiters:
        rows = _rows(text, delimiter, wanted.path, strict=False)[: _TITLE_ROWS + 1]
        if (index := _header_index(rows, wanted.names)) is not None:
            return _unescaped(_under_header(text, delimiter, rows[: index + 1], wanted))
    return _headless(text, delimiters, wanted)


def _header_index(rows: list[Row], names: Sequence[str]) -> int | None:
    """A title may itself say "Prompt", and a cell of data may say "text"."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    prose = [any(cell.startswith(" ") for cell in cells[1:]) for _, cells in rows]

    def under_titles(index: int) -> bool:
        after_blank = index and rows[index][0] - rows[index - 1][0] > 1
        shorter = all(filled[i] < filled[index] or prose[i] for i in range(index))
        return bool(shorter or after_blank or len(rows[index][1]) == 1)

    found = [i for i, (_, cells) in enumerate(rows) if matches(cells, names) and under_titles(i)]
    return max(found, key=lambda index: (not prose[index], filled[index]), default=None)


def _unescaped(rows: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Take off the escape against formulas, if every prompt is as `export` would write it."""
    if all(escape(unescape(prompt)) == prompt for prompt, _ in rows):
        return [(unescape(prompt), group) for prompt, group in rows]
    return rows


def _under_header(
    text: str, delimiter: str, top: list[Row], wanted: Wanted
) -> list[tuple[str, Any]]:
    """`top` is the header, after any titles."""
    *titles, (header_line, header) = top
    path, where = wanted.path, f"{wanted.path}, line {header_line}"
    column = require(header, wanted.names, where, "--column")
    group = None
    if wanted.group_column:
        group = require(header, [wanted.group_column], where, "--group-column")
    if count := len(titles):
        warn(f"{path}: the {count} row(s) above the header on line {header_line} were skipped.")
    if len(header) == 1:
        return [(p, None) for line, p in _one_column(text, delimiter, path) if line > header_line]

    # A header with a space after each delimiter shows that such spaces belong to no cell.
    spaced = all(cell.startswith(" ") for cell in header[1:])
    body = _rows(
        "\n" * header_line + _after_line(text, header_line), delimiter, path, spaced=spaced
    )
    found = []
    for line, cells in body:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. Put "
                f"double quotes around a prompt that contains {delimiter!r}."
            )
        cells = cells + [""] * (len(header) - len(cells))
        if cells[column].strip() and cells != header:
            name = None if group is None else group_name(cells[group], f"{path}, line {line}")
            found.append((cells[column], name))
    return found


def _after_line(text: str, line: int) -> str:
    return "".join(text.split("\n", line)[line:])


def _headless(text: str, delimiters: str, wanted: Wanted) -> list[tuple[str, Any]]:
    path = wanted.path
    for delimiter in delimiters:
        rows = _rows(text, delimiter, path, strict=False)
        # In prose a comma or semicolon is followed by a space. Between columns it is not, unless
        # the first row is a list of short names.
        columns = [len(cells) > 1 and not cells[1].startswith(" ") for _, cells in rows]
        even = len(rows) > 1 and len({len(cells) for _, cells in rows}) == 1 < len(rows[0][1])
        named = even and all(re.fullmatch(r" ?[a-z_\d]+", cell) for cell in rows[0][1])
        if named or sum(columns) > len(rows) / 2:
            require(rows[0][1], wanted.names, str(path), "--column", ", or use a .txt file")
    prompts = _one_column(text, delimiters[0], path)
    if prompts and (wanted.column or wanted.group_column):
        raise InputError(f"{path} has no column {wanted.column or wanted.group_column!r}.")
    if prompts:
        warn(
            f"{path} has no header named prompt or text, so every row is a prompt, the first "
            f"({prompts[0][1]!r:.40}) too."
        )
    return [(prompt, None) for _, prompt in prompts]


def _one_column(text: str, delimiter: str, path: PathLike) -> list[tuple[int, str]]:
    """With one column, a line that is not one quoted cell is a prompt as it stands."""
    cell = re.compile(rf'"([^"]*(?:""[^"]*)*)"{re.escape(delimiter)}*(?:\n|\Z)|([^\n]*)\n?')
    found, line = [], 1
    for match in cell.finditer(text):
        quoted, bare = match.groups()
        if quoted is None and bare.startswith('"') and bare.count('"') % 2:
            raise InputError(f"{path}, line {line}: a quotation mark is never closed.")
        prompt = bare if quoted is None else quoted.replace('""', '"')
        if quoted is not None or prompt.strip(delimiter):
            found.append((line, prompt))
        line += match[0].count("\n")
    return found


def _rows(
    text: str, delimiter: str, path: PathLike, *, strict: bool = True, spaced: bool = False
) -> list[Row]:
    """The rows that are not empty."""
    # Tab-separated files are as often written with no quoting at all as with CSV's.
    attempts: list[dict[str, Any]] = [{"strict": strict, "skipinitialspace": spaced}]
    if delimiter == "\t":
        attempts = [{"strict": True}, {"quoting": csv.QUOTE_NONE}]
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for options in attempts:
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, **options)
            rows, line = [], 1
            with suppress(csv.Error):
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        rows.append((line, cells))
                    line = reader.line_num + 1
                return rows
    finally:
        csv.field_size_limit(limit)
    raise InputError(f"{path}, line {line}: a quotation mark is unclosed or misplaced.")
