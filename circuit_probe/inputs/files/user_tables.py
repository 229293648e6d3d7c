"""The one reader of the tables that users write: of prompts, of pairs, or of edges.

A file is parsed once, by `csv`, `json` or pyarrow, into a `UserTable`. Here and in `task_files.py`
we then say what its columns mean.
"""

from __future__ import annotations

import ast
import json
import math
import os
import re
import sys
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.inputs.files import parquet
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.files.columns import Columns, UserTable, matches, require, standard_name
from circuit_probe.inputs.files.sheets import read_sheet
from circuit_probe.inputs.files.text import json_lines, lines_of, parse_json, read_text

MAX_BYTES = 2**28  # A file is read whole, and takes several times its size in memory.
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")

_MARKDOWN_FENCE = re.compile(rb"```\w*(\r?\n.*\n)```\s*", re.DOTALL)
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)\s*,?""")
_CONSTANTS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
_MISSING = ("", "na", "n/a", "nan")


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

    With `bare`, a plain list is that one column: the lines of a text file, or strings in JSON.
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
        lines = [line.rstrip("\r\n") for line in lines_of(data) if not line.isspace()]
        return UserTable(path, {keys[0]: lines}, range(1, len(lines) + 1), "row")
    data = fenced[1] if (fenced := _MARKDOWN_FENCE.fullmatch(data)) else data
    if suffix in (".csv", ".tsv"):
        return read_sheet(data, path, keys, fix, bare, only)
    bare_name = keys[0] if bare else None
    if _is_json_lines(data):
        return from_objects(json_lines(lines_of(data), path), path, "line", bare_name, only)
    whole = parse_json(data.decode(), path)
    if isinstance(whole, dict) and (table := _from_lists(whole, path, keys)):
        return table
    items, beside = _rows_in(whole, keys)
    return replace(from_objects(enumerate(items, 1), path, "item", bare_name, only), beside=beside)


class PromptFile(NamedTuple):
    prompts: list[Any]  # Text, or chats.
    groups: list[str] | None  # Each prompt's group, if a column of them was named.


def read_prompt_file(
    path: PathLike,
    column: str | None = None,
    group_column: str | None = None,
    fix: str = "Choose one with --column",
) -> PromptFile:
    """Blank lines are skipped. Spaces in and around a prompt are kept: they change its tokens.

    `fix` is the advice for a file with no column of prompts.
    """
    is_plain = user_path(path).suffix.lower() == ".txt"
    if is_plain and (column or group_column):
        raise InputError(f"{path} has one prompt a line, and no columns to choose from.")
    names = ("prompt", "text", "messages") if column is None else (column,)
    fix += ". If it has no header, put the line prompt at its top, or name it .txt"
    wanted = [*names, group_column] if group_column else names
    table = read_columns(path, "prompt", names, fix, bare=column is None, only=wanted)
    if not table.numbers:
        raise InputError(f"{path} holds no prompts.")
    header, columns = list(table.columns), list(table.columns.values())
    require(header, names, str(path), fix)
    # In JSON, each row may use another of the names.
    prompts, *others = (columns[index] for name in names for index in matches(header, [name]))
    for other in others:
        prompts = [b if a is None else a for a, b in zip(prompts, other, strict=True)]
    for row, cell in enumerate(() if is_plain else prompts):
        prompt = prompts[row] = chat_in(cell)
        is_text = isinstance(prompt, str) and prompt.strip()
        if not is_text and not (isinstance(prompt, list) and prompt and type(prompt[0]) is dict):
            found = "missing" if prompt is None else repr(prompt)
            raise InputError(
                f"{table.where(row)}: the prompt is {found:.60}, but must be a chat, or text that "
                "is not blank. Fill it in or remove it: to skip it would renumber the others."
            )
    if not group_column:
        return PromptFile(prompts, None)
    cells = columns[require(header, [group_column], str(path), "Name one of these")]
    groups = [sys.intern(str("" if cell is None else cell).strip()) for cell in cells]
    if "" in groups:
        where = table.where(groups.index(""))
        raise InputError(f"{where}: the prompt has no {group_column}. Give it one.")
    return PromptFile(prompts, groups)


def read_user_table(path: PathLike, key_columns: Sequence[str]) -> pd.DataFrame:
    """A table of labels and numbers, such as edges, whose header has one of the `key_columns`.

    Names are in lower case. Spaces around a cell are dropped, and a cell that spells a number, a
    truth value or a list becomes one. A missing value is `None`.
    """
    table = read_columns(path, "table", key_columns, fix := "Give a column that name")
    if table.columns:
        require(list(table.columns), key_columns, str(path), fix)
    if table.unit == "row":  # As in pandas, a lone value serves every row.
        if any(isinstance(value, list | dict) for value in table.beside.values()):
            raise InputError(f"{path}: the columns differ in length. Give each row every cell.")
        table.columns |= {name: [x] * len(table.numbers) for name, x in table.beside.items()}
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


def from_objects(
    rows: Iterable[tuple[int, Any]],
    path: PathLike,
    unit: str,
    bare_name: str | None = None,
    only: Sequence[str] | None = None,
) -> UserTable:
    """From a numbered JSON object for each row. Any other value is a cell under `bare_name`."""
    columns: Columns = {}
    kept, numbers = [], array("q")
    for number, row in rows:
        if not isinstance(row, dict) and not bare_name:
            raise InputError(f"{path}, {unit} {number} must be an object of names and values.")
        row = row if isinstance(row, dict) else {bare_name: row}
        for name in [name for name in row if name not in columns]:
            is_wanted = only is None or bool(matches([name], only))
            columns[name] = [None] * len(numbers) * is_wanted
            kept += [name] * is_wanted
        for name in kept:
            columns[name].append(row.get(name))
        numbers.append(number)
    return UserTable(path, columns, numbers, unit)


def _value_of(cell: object, decimal_comma: bool) -> object:
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if _NUMBER.fullmatch(number := text.replace("−", "-")) and (decimal_comma or "," not in text):
        is_whole = re.fullmatch(r"[-+]?\d{1,18}", number)
        return int(number) if is_whole else float(number.replace(",", "."))
    return None if text.lower() in _MISSING else _CONSTANTS.get(text.lower(), list_in(text))


def _from_parquet(path: PathLike) -> UserTable:
    table = parquet.read(user_path(path))
    named = [name for name in table.index.names if name is not None and name not in table]
    table = table.reset_index(named) if named else table
    columns = {
        str(name): [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]
        for name, cells in table.astype(object).where(table.notna(), None).items()
    }
    return UserTable(path, columns, range(1, len(table) + 1), "row")


def _from_lists(whole: dict[str, Any], path: PathLike, keys: Sequence[str]) -> UserTable | None:
    """From one JSON object of columns, if that is what this is."""
    found = matches(list(whole), keys)
    first = list(whole.values())[found[0]] if found else None
    if isinstance(first, dict):  # As pandas writes a table: each column by its index.
        fit = {n: v for n, v in whole.items() if isinstance(v, dict) and set(v) == set(first)}
        whole = whole | {name: list(map(cells.get, first)) for name, cells in fit.items()}
    elif not isinstance(first, list) or not all(isinstance(cell, str | list) for cell in first):
        return None
    columns = {n: v for n, v in whole.items() if isinstance(v, list) and len(v) == len(first)}
    beside = {name: value for name, value in whole.items() if name not in columns}
    return UserTable(path, columns, range(1, len(first) + 1), "row", beside=beside)


def _rows_in(whole: Any, keys: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """The rows that one JSON value holds, and its other values. An object or a chat may be one."""
    if isinstance(whole, list):
        is_chat = whole and isinstance(whole[0], dict) and set(whole[0]) == {"role", "content"}
        return [whole] if is_chat and not matches(list(whole[0]), keys) else whole, {}
    if not isinstance(whole, dict) or matches(list(whole), keys):
        return [whole], {}
    lists = {name: value for name, value in whole.items() if isinstance(value, list)}
    with suppress(KeyError, TypeError, ValueError):  # As pandas writes with orient="split".
        header = list(map(str, lists["columns"]))
        return [dict(zip(header, row, strict=True)) for row in lists["data"]], {}
    holders = [name for name in lists if standard_name(name) == "prompts" or len(whole) == 1] or [
        name
        for name in lists
        if any(isinstance(row, dict) and matches(list(row), keys) for row in lists[name][:1])
    ]
    return (whole.pop(holders[0]), whole) if len(holders) == 1 else ([whole], {})


def _is_json_lines(data: bytes) -> bool:
    """People give either suffix to either layout, so the first two lines decide."""
    top = list(islice(filter(str.strip, lines_of(data)), 2))
    with suppress(ValueError, RecursionError):
        if len(top) == 2:
            json.loads(top[0])
        return len(top) != 1
    return False
