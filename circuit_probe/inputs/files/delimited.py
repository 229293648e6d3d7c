"""Our own tables as CSV or TSV, in which text stays text.

Text is always quoted and numbers never are, so `"007"` and `"NA"` read back as text, and an empty
cell is a missing value. pandas and pyarrow ignore the quotes when they choose a column's type.
"""

from __future__ import annotations

import json
import numbers
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.files.sheets import Quoted, escape, split_rows, unescape
from circuit_probe.inputs.files.text import json_value

TEXT_COLUMNS = {
    *("prompt", "token", "next_token", "query_token", "key_token", "source", "destination"),
    *("output", "label", "source_label", "model", "path"),
    *("attended_token", "query_source", "key_source", "reply_token"),
}
"""These hold text even where a spreadsheet has dropped the quotes around a "7"."""

_INDICES_OR_NAMES = {"position", "attends_to"}  # These may hold both 3 and "end".
# These hold lists, as JSON. In any other column, "[1]" may be a token or a prompt.
_LIST_COLUMNS = {"vector", "acts_at", "promotes", "nodes", "text_ids", "text_edited_ids"}
_PLAIN_NAME = re.compile(r"\w+")
_INTEGER = re.compile(r"-?(0|[1-9]\d*)")
_FLOAT = re.compile(r"-?((0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|inf)")
_CONSTANTS = {"": None, "True": True, "False": False, "TRUE": True, "FALSE": False}
_WITH_COMMA = re.compile(r"-?[\d.]+,[\d,.]+([eE][+-]?\d+)?")
_MISSING = {"NA", "NaN", "nan"}  # What R and others write for a missing number.
_ROWS_AT_ONCE = 50_000  # So that a large table is never all in memory as text.


def format_lines(table: pd.DataFrame, delimiter: str) -> Iterator[str]:
    yield delimiter.join(_format_name(str(name), cells) for name, cells in table.items()) + "\n"
    for start in range(0, len(table), _ROWS_AT_ONCE):
        chunk = table.iloc[start : start + _ROWS_AT_ONCE]
        columns = [map(_format, column.tolist()) for _, column in chunk.items()]
        yield "".join(delimiter.join(row) + "\n" for row in zip(*columns, strict=True))


def read_columns(data: bytes, delimiter: str, path: PathLike) -> dict[str, list[object]]:
    numbered = {line: cells or [""] for line, cells in split_rows(data, delimiter, path)}
    header, rows = numbered.pop(1, []), []
    _check_header(header, delimiter, path)
    for line, row in numbered.items():
        if len(header) > 1 and not any(isinstance(cell, Quoted) or cell.strip() for cell in row):
            continue
        if len(row) != len(header):
            raise InputError(
                f"{path}, line {line}: {len(row)} cells, but the first row has {len(header)}."
            )
        rows.append(row)
    # If even a plain name and every cell are quoted, another program has quoted the numbers too.
    quoted = (isinstance(cell, Quoted) for row in [header, *rows] for cell in row if cell)
    if any(map(_PLAIN_NAME.fullmatch, header)) and all(quoted):
        header, *rows = (list(map(str, row)) for row in (header, *rows))
    return {
        unescape(name): _parse_column([row[index] for row in rows], name, path)
        for index, name in enumerate(header)
    }


def _parse_cell(cell: str) -> object:
    """The number, truth value or missing value that a cell spells; or else the cell."""
    if _INTEGER.fullmatch(cell):
        return int(cell)
    return float(cell) if _FLOAT.fullmatch(cell) else _CONSTANTS.get(cell, cell)


def _check_header(header: list[str], delimiter: str, path: PathLike) -> None:
    unquoted = [name for name in header if not isinstance(name, Quoted)]
    if any(name != name.strip() for name in unquoted):
        raise InputError(f"{path} has spaces beside its separators, as in {header}. Remove them.")
    if len(header) == len(unquoted) == 1 and set(header[0]) & set(";,\t|"):
        raise InputError(
            f"{path} is not separated by {delimiter!r}. Save it so, or export it again."
        )
    if len(set(header)) < len(header):
        raise InputError(f"{path}: the first row must name each column once, but is {header}.")


def _parse_column(cells: list[str], name: str, path: PathLike) -> list[object]:
    """A column in which a spreadsheet has dropped the quotes is text if any cell is."""
    if name in _LIST_COLUMNS and all(cell.startswith("[") for cell in cells if cell):
        with suppress(ValueError, RecursionError):
            return [json.loads(cell) if cell else None for cell in cells]
    values = [cell if isinstance(cell, Quoted) else _parse_cell(cell) for cell in cells]
    kinds = set(map(type, values))  # `str` is that of a word with no quotes.
    is_text = name in TEXT_COLUMNS and not isinstance(name, Quoted)
    if kinds & {int, float} and not is_text:
        words = [value for value in values if type(value) is str and value not in _MISSING]
        if not words:
            values = [None if type(value) is str else value for value in values]
        is_text = bool(words) and name not in _INDICES_OR_NAMES
        # Words among integers are likely tokens. Among measurements, they are damage.
        few = words if is_text and 2 * len(words) <= len(cells) else []
        if float in kinds and (damaged := few or list(filter(_WITH_COMMA.fullmatch, cells))):
            raise InputError(
                f"{path}, column {name!r}, has {damaged[0]!r:.40} among numbers. Write a number "
                "such as 1234.5, leave the cell empty, or put every cell of the column in quotes."
            )
    else:
        is_text |= str in kinds
    return [
        unescape(cell) if isinstance(value, str) or (is_text and value is not None) else value
        for cell, value in zip(cells, values, strict=True)
    ]


def _format_name(name: str, cells: pd.Series) -> str:
    """Quotes around the name of a column that is usually text say that its numbers are meant."""
    numeric = name in TEXT_COLUMNS and any(
        isinstance(cell, numbers.Real | np.bool_) for cell in cells.dropna()
    )
    return name if _PLAIN_NAME.fullmatch(name) and not numeric else _format(name)


def _format(value: object) -> str:
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, numbers.Real | np.bool_):
        return str(value) if value == value else ""
    if isinstance(value, list | np.ndarray):
        value = json.dumps(value, default=json_value)
    return '"' + escape(str(value)).replace('"', '""') + '"'
