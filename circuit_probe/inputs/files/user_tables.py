"""The one reader of the tables that users write: of prompts, of pairs, or of edges.

A file is parsed once, by `csv`, `json` or pyarrow, into a `UserTable`. `prompt_files.py` and
`task_files.py` then say what its columns mean.
"""

from __future__ import annotations

import ast
import json
import math
import os
import re
from array import array
from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.inputs.files import parquet
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.files.columns import matches, require, standard_name
from circuit_probe.inputs.files.sheets import escape, read_sheet, unescape
from circuit_probe.inputs.files.text import json_lines, lines_of, parse_json, read_text

MAX_BYTES = 2**28  # A file is read whole, and takes several times its size in memory.
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")

Columns = dict[str, list[Any]]

_MARKDOWN_FENCE = re.compile(rb"```\w*(\r?\n.*\n)```\s*", re.DOTALL)
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)\s*,?""")
_CONSTANTS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
_MISSING = ("", "na", "n/a", "nan")


@dataclass
class UserTable:
    path: PathLike
    columns: Columns = field(default_factory=dict)
    """In CSV and TSV every cell is text, and is `Unquoted` if it had no quotation marks."""
    numbers: MutableSequence[int] = field(default_factory=lambda: array("q"))
    """Each row's number, as a user would count it."""
    unit: str = "line"
    separator: str | None = None
    beside: dict[str, Any] = field(default_factory=dict)
    """In JSON, the other values of the object that holds the rows."""

    def filled(
        self, rows: Iterable[tuple[int, Mapping[str, Any]]], only: Sequence[str] | None = None
    ) -> UserTable:
        """Add numbered rows. Where one lacks a name that another has, its cell is `None`."""
        kept: Columns = {}
        for number, row in rows:
            for name in [name for name in row if name not in self.columns]:
                self.columns[name] = []
                if only is None or matches([name], only):
                    kept[name] = self.columns[name] = [None] * len(self.numbers)
            for name, cells in kept.items():
                cells.append(row.get(name))
            self.numbers.append(number)
        return self

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.numbers[row]}"


def read_columns(
    path: PathLike,
    kind: str,
    keys: Sequence[str],
    fix: str,
    *,
    bare: bool = False,
    only: Sequence[str] | None = None,
) -> UserTable:
    """The table whose header has one of the `keys`. `fix` is the advice if there is none.

    With `bare`, a plain list is that one column: the lines of a `.txt` file, or strings in JSON.
    Given `only`, any other column of a text file is left empty, to save memory.
    """
    file, suffixes = user_path(path), (".txt",) * bare + SUFFIXES
    if (suffix := file.suffix.lower()) not in suffixes:
        raise InputError(f"The {kind} file {path} must end in one of {', '.join(suffixes)}.")
    if os.path.isfile(file) and file.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Split it.")
    if suffix == ".parquet":
        return _from_parquet(path)
    data = read_text(path).encode().removesuffix(b"\x1a")  # DOS's end mark.
    if b"\0" in data:
        raise InputError(f"{path} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    if suffix == ".txt":
        lines = (line.rstrip("\n") for line in lines_of(data))
        rows = ((number, {keys[0]: line}) for number, line in enumerate(lines, 1) if line.strip())
        return UserTable(path).filled(rows)
    data = fenced[1] if (fenced := _MARKDOWN_FENCE.fullmatch(data)) else data
    if suffix in (".csv", ".tsv"):
        return _from_sheet(data, path, keys, fix, bare, only)
    return _from_json(data, path, keys, bare, only)


def read_user_table(path: PathLike, key_columns: Sequence[str]) -> pd.DataFrame:
    """A table of labels and numbers, such as edges, whose header has one of the `key_columns`.

    Names are in lower case. Spaces around a cell are dropped, and a cell that spells a number, a
    truth value or a list becomes one. A missing value is `None`.
    """
    table = read_columns(path, "table", key_columns, fix := "Give a column that name")
    if len(set(map(len, table.columns.values()))) > 1:
        raise InputError(f"{path}: the columns have different lengths. Give each row every cell.")
    if table.columns:
        require(list(table.columns), key_columns, str(path), fix)
    columns = {}
    for name, cells in table.columns.items():
        if (standard := standard_name(name)) in columns:
            raise InputError(f"{path}: several columns are named {name!r}. Keep one.")
        # In a list of positions, "3,5" is no fraction. "1,234" is one only beside others.
        commas = [cell.strip() for cell in cells if isinstance(cell, str) and "," in cell]
        clear = table.separator == ";" or not all(map(_THOUSANDS.fullmatch, commas))
        decimal_comma = clear and not standard.startswith("pos")
        columns[standard] = pd.Series([_value_of(c, decimal_comma) for c in cells], dtype=object)
    return pd.DataFrame(columns)


def list_in(cell: Any) -> Any:
    """The list that a cell spells, as JSON, Python or numpy prints one; or else the cell."""
    if isinstance(cell, str) and cell.startswith("["):
        # numpy writes no commas, and Python would join ['3' '4'] into one string.
        python = cell if cell.startswith("[{") else _LIST_ITEM.sub(r"\1,", cell)
        for parse, text in ((json.loads, cell), (ast.literal_eval, python)):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return found if isinstance(found := parse(text), list) and found else cell
    return cell


def chat_in(cell: Any) -> Any:
    """The messages that a cell spells; or else the cell, with text as a plain `str`."""
    if not isinstance(cell, str):
        return cell
    found = list_in(cell) if cell.startswith("[{") else None
    is_chat = isinstance(found, list) and all(isinstance(m, dict) and "role" in m for m in found)
    return found if is_chat else str(cell)


def _value_of(cell: object, decimal_comma: bool) -> object:
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if _NUMBER.fullmatch(number := text.replace("−", "-")) and (decimal_comma or "," not in text):
        is_whole = re.fullmatch(r"[-+]?\d{1,18}", number)
        return int(number) if is_whole else float(number.replace(",", "."))
    return None if text.lower() in _MISSING else _CONSTANTS.get(text.lower(), list_in(text))


def _from_sheet(
    data: bytes,
    path: PathLike,
    keys: Sequence[str],
    fix: str,
    bare: bool,
    only: Sequence[str] | None,
) -> UserTable:
    header, rows, separator = read_sheet(data, path, keys, fix, header_needed=not bare)
    names = [name.strip() for name in header]
    for name in names:
        if name and names.count(name) > 1 and (only is None or matches([name], only)):
            raise InputError(f"{path}: {names.count(name)} columns are named {name!r}. Keep one.")
    numbered = ((row.line, dict(zip(names, row.cells, strict=False))) for row in rows)
    table = UserTable(path, separator=separator).filled(numbered, only)
    # pandas writes its index under no name.
    table.columns = {name: _unescaped(table.columns.get(name, [])) for name in names if name}
    return table


def _unescaped(cells: list[str]) -> list[str]:
    """Apostrophes are our escape only if no other text lacks one where we would have put it."""
    marked = any(cell.startswith("'") for cell in cells)
    if marked and all(escape(unescape(cell)) == cell or _NUMBER.fullmatch(cell) for cell in cells):
        return [unescape(cell) if cell.startswith("'") else cell for cell in cells]
    return cells


def _from_parquet(path: PathLike) -> UserTable:
    table = parquet.read(user_path(path))
    named = [name for name in table.index.names if name is not None and name not in table]
    table = table.reset_index(named) if named else table
    columns = {
        str(name): [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]
        for name, cells in table.astype(object).where(table.notna(), None).items()
    }
    return UserTable(path, columns, list(range(1, len(table) + 1)), "row")


def _from_json(
    data: bytes, path: PathLike, keys: Sequence[str], bare: bool, only: Sequence[str] | None
) -> UserTable:
    """From an object for each row, in lines or in a list; or from one object of columns."""
    table, numbered = UserTable(path), json_lines(lines_of(data), path)
    if not _is_json_lines(data):
        whole, table.unit = parse_json(data.decode(), path), "item"
        if isinstance(whole, dict):
            whole, table.beside = _rows_in(whole, keys)
        numbered = enumerate(whole if isinstance(whole, list) else [whole], 1)

    def as_object(number: int, row: object) -> dict[str, Any]:
        if not isinstance(row, dict) and not bare:
            raise InputError(
                f"{path}, {table.unit} {number} must be an object, with {keys[0]} among its keys."
            )
        return row if isinstance(row, dict) else {keys[0]: row}

    return table.filled(((number, as_object(number, row)) for number, row in numbered), only)


def _rows_in(whole: dict[str, Any], keys: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """The rows that one object holds, and its other values."""
    names = list(whole)
    if found := matches(names, keys):
        first = whole[names[found[0]]]
        if isinstance(first, dict):  # As pandas writes a table: each column by its index.
            fit = {n: v for n, v in whole.items() if isinstance(v, dict) and set(v) == set(first)}
            whole = whole | {n: list(map(cells.get, first)) for n, cells in fit.items()}
            first = list(first)
        if not isinstance(first, list) or not all(isinstance(cell, str | list) for cell in first):
            return [whole], {}
        columns = {n: v for n, v in whole.items() if isinstance(v, list) and len(v) == len(first)}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return rows, {name: value for name, value in whole.items() if name not in columns}
    if isinstance(header := whole.get("columns"), list) and isinstance(whole.get("data"), list):
        with suppress(TypeError, ValueError):  # As pandas writes with orient="split".
            return [dict(zip(map(str, header), row, strict=True)) for row in whole["data"]], {}
    lists = [name for name in names if isinstance(whole[name], list)]
    holders = [name for name in lists if standard_name(name) == "prompts" or len(names) == 1] or [
        name
        for name in lists
        if any(isinstance(row, dict) and matches(list(row), keys) for row in whole[name][:1])
    ]
    if len(holders) != 1:
        return [whole], {}
    return whole[holders[0]], {name: whole[name] for name in names if name != holders[0]}


def _is_json_lines(data: bytes) -> bool:
    """People give either suffix to either layout, so the first two lines decide."""
    top = list(islice(filter(str.strip, lines_of(data)), 2))
    with suppress(ValueError, RecursionError):
        if len(top) == 2:
            json.loads(top[0])
        return len(top) != 1
    return False
