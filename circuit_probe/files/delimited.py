"""Tables as CSV or TSV, in which text stays text.

Text is always quoted and numbers never are, so `"007"` and `"NA"` read back as text, and an empty
cell is a missing value.
"""

from __future__ import annotations

import json
import numbers
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.errors import InputError, warn
from circuit_probe.files.atomic import PathLike
from circuit_probe.files.cells import TEXT_COLUMNS, plain
from circuit_probe.files.formulas import escape, unescape
from circuit_probe.files.records import Bare, records

_PLAIN_NAME = re.compile(r"\w+")
_INTEGER = re.compile(r"-?(0|[1-9]\d*)")
_FLOAT = re.compile(r"-?((0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|inf)")
_BOOLEANS = {"True": True, "False": False, "TRUE": True, "FALSE": False}
_MISSING = {"NA", "NaN", "nan"}
_INDICES_OR_NAMES = {"position", "attends_to"}
_CHUNK = 50_000


def format_lines(table: pd.DataFrame, delimiter: str) -> Iterator[str]:
    yield delimiter.join(_format_name(str(name), cells) for name, cells in table.items()) + "\n"
    for start in range(0, len(table), _CHUNK):
        chunk = table.iloc[start : start + _CHUNK]
        columns = [map(_format, column.tolist()) for _, column in chunk.items()]
        yield "".join(delimiter.join(row) + "\n" for row in zip(*columns, strict=True))


def read_columns(lines: Iterator[str], delimiter: str, path: PathLike) -> dict[str, list[Any]]:
    numbered = {row.line: row.marked() for row in records(lines, delimiter, path)}
    if not numbered:
        return {}
    header = numbered.pop(1)
    _check_header(header, delimiter, path)
    rows = []
    for line, row in numbered.items():
        if len(header) > 1 and not any(cell.strip() or not isinstance(cell, Bare) for cell in row):
            continue
        if len(row) != len(header):
            raise InputError(
                f"{path}, line {line}: {len(row)} cells, but the first row has {len(header)}."
            )
        rows.append(row)
    # Another program has quoted every cell. We quote a plain name only above bare numbers.
    bare = (cell for row in [header, *rows] for cell in row if isinstance(cell, Bare))
    if any(map(_PLAIN_NAME.fullmatch, header)) and not any(bare):
        for row in (header, *rows):
            row[:] = map(Bare, row)
    return {
        unescape(name): _parse_column([row[index] for row in rows], name, path)
        for index, name in enumerate(header)
    }


def _check_header(header: list[str], delimiter: str, path: PathLike) -> None:
    if any(isinstance(name, Bare) and name != name.strip() for name in header):
        raise InputError(f"{path} has spaces beside its separators, as in {header}. Remove them.")
    if len(header) == 1 and isinstance(header[0], Bare) and set(header[0]) & set(";,\t|"):
        raise InputError(
            f"{path} is not separated by {delimiter!r}. Save it so, or export it again."
        )
    if len(set(header)) < len(header):
        raise InputError(f"{path}: the first row must name each column once, but is {header}.")


def _parse_column(cells: list[str], name: str, path: PathLike) -> list[Any]:
    """A column in which a spreadsheet has dropped the quotes is text if any cell is."""
    values = [_parse(cell) if isinstance(cell, Bare) else unescape(cell) for cell in cells]
    words = [value for value in values if isinstance(value, Bare)]
    is_text = isinstance(name, Bare) and name in TEXT_COLUMNS
    if words and not is_text and any(type(value) in (int, float) for value in values):
        if set(words) <= _MISSING:
            return [None if isinstance(value, Bare) else value for value in values]
        if name in _INDICES_OR_NAMES:
            return [unescape(value) if isinstance(value, Bare) else value for value in values]
        odd: str = next(word for word in words if word not in _MISSING)
        warn(
            f"{path}, column {name!r}, has {odd!r:.40} among numbers, so the whole column was "
            "read as text."
        )
    elif not words and {float, str} <= set(map(type, values)):
        odd = next(value for value in values if isinstance(value, str))
        warn(f"{path}, column {name!r}, has the text {odd!r:.40} among numbers.")
    if is_text or words:
        return [None if v is None else unescape(c) for c, v in zip(cells, values, strict=True)]
    return values


def _format_name(name: str, cells: pd.Series) -> str:
    """Quotes around the name of a column that is usually text say that its numbers are meant."""
    numeric = name in TEXT_COLUMNS and any(
        isinstance(cell, numbers.Real | np.bool_) for cell in cells.dropna()
    )
    return name if _PLAIN_NAME.fullmatch(name) and not numeric else _quote(escape(name))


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
    if isinstance(value, list | np.ndarray):
        value = json.dumps(value, default=plain)
    return _quote(escape(str(value)))


def _parse(cell: Bare) -> Any:
    if not cell:
        return None
    if _INTEGER.fullmatch(cell):
        return int(cell)
    return float(cell) if _FLOAT.fullmatch(cell) else _BOOLEANS.get(cell, cell)
