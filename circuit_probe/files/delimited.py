"""Tables as CSV or TSV, in which text stays text.

Text is always quoted and numbers never are, so `"007"` and `"NA"` read back as text, and an empty
cell is a missing value.
"""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.errors import InputError, warn
from circuit_probe.files.formulas import escape, unescape

_PLAIN_NAME = re.compile(r"\w+")
_INTEGER = re.compile(r"-?(0|[1-9]\d*)")
_FLOAT = re.compile(r"-?((0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|inf)")
_BOOLEANS = {"True": True, "False": False, "TRUE": True, "FALSE": False}
_MISSING = {"NA", "NaN", "nan"}
_CHUNK = 50_000


class Bare(str):
    """A cell that was not in quotes."""


def format_lines(table: pd.DataFrame, delimiter: str) -> Iterator[str]:
    names = [escape(str(name)) for name in table.columns]
    yield delimiter.join(n if _PLAIN_NAME.fullmatch(n) else _quote(n) for n in names) + "\n"
    for start in range(0, len(table), _CHUNK):
        chunk = table.iloc[start : start + _CHUNK]
        columns = [map(_format, column.tolist()) for _, column in chunk.items()]
        yield "".join(delimiter.join(row) + "\n" for row in zip(*columns, strict=True))


def parse_rows(text: str, delimiter: str, source: str) -> Iterator[list[str]]:
    """The standard reader cannot tell quoted cells from bare ones before Python 3.12."""
    cell = re.compile(rf'(?:"([^"]*(?:""[^"]*)*)"|([^"{delimiter}\r\n]*))({delimiter}|\r\n?|\n|\Z)')
    row: list[str] = []
    at = 0
    while at < len(text) or row:
        match = cell.match(text, at)
        if match is None:
            line = text.count("\n", 0, at) + 1
            raise InputError(f"{source}, line {line}: a quotation mark is unclosed or misplaced.")
        row.append(Bare(match[2]) if match[1] is None else match[1].replace('""', '"'))
        at = match.end()
        if match[3] != delimiter:
            yield row
            row = []


def is_all_quoted(rows: list[list[str]]) -> bool:
    """Whether another program has quoted every cell. We never quote a plain column name."""
    plain_name = any(map(_PLAIN_NAME.fullmatch, rows[0]))
    return plain_name and not any(isinstance(cell, Bare) and cell for row in rows for cell in row)


def parse_column(cells: list[str], is_text: bool, where: str) -> list[Any]:
    """A column in which a spreadsheet has dropped the quotes is text if any cell is."""
    values = [_parse(cell) if isinstance(cell, Bare) else unescape(cell) for cell in cells]
    words = [value for value in values if isinstance(value, Bare)]
    if words and not is_text and any(type(value) in (int, float) for value in values):
        if set(words) <= _MISSING:
            return [None if isinstance(value, Bare) else value for value in values]
        odd = next(word for word in words if word not in _MISSING)
        warn(f"{where} has {odd!r:.40} among numbers, so the whole column was read as text.")
    if is_text or words:
        return [None if v is None else unescape(c) for c, v in zip(cells, values, strict=True)]
    return values


def _quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _format(value: Any) -> str:
    if (
        value is None
        or value is pd.NA
        or value is pd.NaT
        or (isinstance(value, float) and value != value)
    ):
        return ""
    if isinstance(value, numbers.Real | np.bool_):
        return str(value)
    return _quote(escape(str(value)))


def _parse(cell: Bare) -> Any:
    if not cell:
        return None
    if _INTEGER.fullmatch(cell):
        return int(cell)
    return float(cell) if _FLOAT.fullmatch(cell) else _BOOLEANS.get(cell, cell)
