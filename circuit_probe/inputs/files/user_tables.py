"""The tables that users write, of prompts, pairs or edges: their limits, and their layouts."""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.inputs.files import parquet
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.files.columns import matches, nearest_column, require, standard_name
from circuit_probe.inputs.files.delimited import parse_cell
from circuit_probe.inputs.files.sheets import Sheet, is_escaped, unescape
from circuit_probe.inputs.files.text import json_lines, lines_of, parse_json, read_utf8

MAX_BYTES = 2**28  # A file is read whole, and takes several times its size in memory.
POSITION = "position_"  # What the column of a named position starts with.

Columns = dict[str, list[Any]]

_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
_MARKDOWN_FENCE = re.compile(rb"```\w*(\r?\n.*\n)```\s*", re.DOTALL)
_NUMBER = re.compile(r"\s*[-+]?\d[\d.eE+-]*\s*")
_LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)\s*,?""")


def read_user_table(path: PathLike, key_columns: Sequence[str]) -> pd.DataFrame:
    """A table of labels and numbers, such as edges, whose header has one of the `key_columns`.

    Names are in lower case. Spaces around a cell are dropped, and a cell that spells a number, a
    truth value or a list becomes one. A missing value is `None`.
    """
    columns = read_user_columns(path, "table", key_columns)
    if len(set(map(len, columns.values()))) > 1:
        raise InputError(f"{path}: the columns have different lengths. Give each row every cell.")
    if columns:
        require(list(columns), key_columns, str(path), "Give a column that name")
    for name in columns:
        if sum(standard_name(other) == standard_name(name) for other in columns) > 1:
            raise InputError(f"{path}: several columns are named {name!r}. Keep one.")
    return pd.DataFrame(
        {
            standard_name(name): pd.Series(list(map(_value_of, cells)), dtype=object)
            for name, cells in columns.items()
        }
    )


def read_user_columns(
    path: PathLike,
    kind: str,
    key_columns: Sequence[str],
    is_used: Callable[[str], bool] = lambda name: bool(name.strip()),
    fix: str = "Give a column that name",
) -> Columns:
    """Each column's cells, from any format. In CSV and TSV they are all text.

    The header is the row with one of the `key_columns`, and `fix` is the advice if there is none.
    Every row must have a cell for each column that `is_used`.
    """
    suffix = checked_suffix(path, kind, _SUFFIXES)
    if suffix in (".csv", ".tsv"):
        return _sheet_columns(read_input(path), path, key_columns, is_used, fix)
    if suffix != ".parquet":
        return _json_columns(read_input(path), path, key_columns, is_used)
    table = parquet.read(user_path(path))
    named = [name for name in table.index.names if name is not None and name not in table]
    table = table.reset_index(named) if named else table
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    return _columns_of([_flat(row) for row in rows]) or {str(name): [] for name in table}


def checked_suffix(path: PathLike, kind: str, suffixes: Sequence[str]) -> str:
    """The file's suffix in lower case. Another format, or too large a file, is refused."""
    file = user_path(path)
    if file.suffix.lower() not in suffixes:
        raise InputError(f"The {kind} file {path} must end in one of {', '.join(suffixes)}.")
    if os.path.isfile(file) and file.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Split it.")
    return file.suffix.lower()


def read_input(path: PathLike) -> bytes:
    """The file in UTF-8, without DOS's end mark, or the code fence of a pasted table."""
    data = read_utf8(path).removesuffix(b"\x1a")
    if b"\0" in data or data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} holds NUL or binary bytes. Save it as plain text or CSV.")
    fenced = user_path(path).suffix.lower() != ".txt" and _MARKDOWN_FENCE.fullmatch(data)
    return fenced[1] if fenced else data


def json_items(data: bytes, path: PathLike) -> tuple[Iterable[tuple[str, Any]], dict[str, Any]]:
    """Each item as (where it is, its value); and the object around the items, if there is one."""
    if _is_json_lines(data):
        return json_lines(lines_of(data), path), {}
    whole, around = parse_json(data.decode(), path), {}
    if isinstance(whole, dict):
        keys = list(whole)
        listing = [0] if len(keys) == 1 else matches(keys, ["prompts"])
        if listing and isinstance(whole[keys[listing[0]]], list):
            whole, around = whole[keys[listing[0]]], whole
    items = whole if isinstance(whole, list) else [whole]
    return ((f"{path}, item {number}", item) for number, item in enumerate(items, 1)), around


def list_in(cell: Any) -> Any:
    """The list that a cell spells, as JSON, Python or numpy prints one; or else the cell."""
    if hasattr(cell, "tolist"):  # Parquet gives an array.
        return cell.tolist()
    if isinstance(cell, str) and cell.startswith("["):
        # numpy writes no commas, and Python would join ['3' '4'] into one string.
        for parse, text in ((json.loads, cell), (ast.literal_eval, _LIST_ITEM.sub(r"\1,", cell))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text) or cell
    return cell


def _value_of(cell: object) -> object:
    return list_in(parse_cell(cell.strip()) if isinstance(cell, str) else cell)


def _sheet_columns(
    data: bytes, path: PathLike, keys: Sequence[str], is_used: Callable[[str], bool], fix: str
) -> Columns:
    # In a file with Unix line ends, any other inside a cell is meant.
    sheet = Sheet(data, path, keys, keep_ends=bool(re.match(rb"[^\r\n]*\n", data)))
    if not (header := sheet.header):
        first = max((rows[0].cells for rows in sheet.samples.values() if rows), key=len, default=[])
        raise InputError(
            f"{path} needs a header with the column {keys[0]}, but starts with {first!r:.200}. "
            f"{fix}.{nearest_column(first, keys)}"
        )
    used = [index for index, name in enumerate(header) if is_used(name)]
    for index in used:
        require(header, [header[index]], str(path), fix)
    rows = [row.cells + [""] * len(header) for row in sheet.rows(used)]
    # Apostrophes are our escape only if no other text lacks one where we would have put it.
    cells = (row[index] for row in rows for index in used)
    escaped = all(is_escaped(cell) or _NUMBER.fullmatch(cell) for cell in cells)
    return {
        name: [unescape(row[index]) if escaped else row[index] for row in rows]
        for index, name in enumerate(header)
        if name.strip()  # pandas writes its index under no name.
    }


def _json_columns(
    data: bytes, path: PathLike, keys: Sequence[str], is_used: Callable[[str], bool]
) -> Columns:
    """From an object for each row, or one object of columns. A lone value serves every row."""
    items, around = json_items(data, path)
    if len(around) == 1 and matches(list(around), keys):
        return around
    rows = []
    for where, item in items:
        if not isinstance(item, dict):
            what = "a pair" if "clean" in keys else "a row"
            raise InputError(f"{where}: {what} must be an object, with {keys[0]} among its keys.")
        rows.append(_flat(item))
    columns, n_rows = _columns_of(rows), len(rows)
    beside = {n: v for n, v in _flat(around).items() if is_used(n) and not _lists_objects(v)}
    if n_rows == 1 and (found := matches(list(columns), keys)):
        key_cell = list(rows[0].values())[found[0]]
        if isinstance(key_cell, dict):  # As pandas writes a table: each column by its index.
            by_index = {name: cells for name, cells in rows[0].items() if isinstance(cells, dict)}
            beside |= {name: value for name, value in rows[0].items() if name not in by_index}
            columns = {name: list(map(cells.get, key_cell)) for name, cells in by_index.items()}
            n_rows = len(key_cell)
        elif isinstance(key_cell, list) and all(isinstance(cell, str | list) for cell in key_cell):
            columns, beside, n_rows = {}, beside | rows[0], len(key_cell)
    return {
        name: value if isinstance(value, list) else [value] * n_rows
        for name, value in beside.items()
        if value is not None
    } | columns


def _lists_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _columns_of(rows: list[dict[str, Any]]) -> Columns:
    names = dict.fromkeys(name for row in rows for name in row)
    return {str(name): [row.get(name) for row in rows] for name in names}


def _flat(item: dict[str, Any]) -> dict[str, Any]:
    """The object, with a key `position_NAME` for each entry of its `positions`."""
    if not isinstance(named := item.get("positions"), dict):
        return item
    rest = {name: value for name, value in item.items() if name != "positions"}
    return rest | {POSITION + name: place for name, place in named.items()}


def _is_json_lines(data: bytes) -> bool:
    """People give either suffix to either layout, so the first two lines decide."""
    top = list(islice(filter(str.strip, lines_of(data)), 2))
    with suppress(ValueError, RecursionError):
        if len(top) == 2:
            json.loads(top[0])
        return len(top) != 1
    return False
