"""A task as columns, and the files that hold them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from circuit_probe.errors import InputError, is_integer, warn
from circuit_probe.files import parquet
from circuit_probe.files.atomic import PathLike, user_path
from circuit_probe.files.columns import matches, nearest_column, require, standard_name
from circuit_probe.files.sheets import Sheet, is_escaped, unescape
from circuit_probe.files.user_tables import checked_suffix, json_items, list_in, read_input

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
FUNCTION = "function"
"""What stands for a metric that a file cannot hold."""

# Each argument of `Task`, and the names that its column may have.
_NAMES = {
    "clean": ("clean", "clean_ids", "clean_messages"),
    "corrupt": ("corrupt", "corrupted", "corrupt_ids", "corrupt_messages"),
    "answers": ("answers", "answer", "correct_idx"),
    "wrong": ("wrong", "wrong_answers", "wrong_answer", "incorrect_idx"),
    "metric": ("metric",),
}
_POSITION = "position_"
_INTEGER = re.compile(r"\s*[-+]?\d{1,18}(\.0+)?\s*")
_SPAN = re.compile(r".*\b(\d\d)(\d\d)\D+\1")  # As in "from 1732 to 17".

Columns = dict[str, list[Any]]


def task_columns(fields: Mapping[str, Any]) -> Columns:
    """Columns that mean the same in every format: a cell that looks like a number is in a list."""
    first = fields["clean"][0]
    form = "" if isinstance(first, str) else "_ids" if isinstance(first[0], int) else "_messages"
    columns = {side + form: fields[side] for side in ("clean", "corrupt")}
    if form == "_messages":
        columns = {name: list(map(json.dumps, chats)) for name, chats in columns.items()}
    for name in ("answers", "wrong"):
        if rows := fields[name]:
            if len({type(token) for row in rows for token in row}) > 1:
                columns[name] = list(map(json.dumps, rows))
            else:
                columns[name] = [row[0] for row in rows] if all(map(_is_word, rows)) else rows
    columns["metric"] = [fields["metric"]] * len(fields["clean"])
    return columns | {_POSITION + name: places for name, places in fields["positions"].items()}


def read_task_file(path: PathLike, metric: Any) -> dict[str, Any]:
    """The arguments of `Task`."""
    suffix = checked_suffix(path, "task", SUFFIXES)
    if suffix == ".parquet":
        columns = {
            str(name): cells.tolist() for name, cells in parquet.read(user_path(path)).items()
        }
    elif suffix in (".csv", ".tsv"):
        columns = _sheet_columns(read_input(path), path)
    else:
        columns = _json_columns(read_input(path), path)
    header, fields = list(columns), dict[str, Any]()
    if not any(columns.values()):
        raise InputError(f"{path} holds no pairs.")
    for field, names in _NAMES.items():
        if field in ("clean", "corrupt") or matches(header, names):
            name = header[require(header, names, str(path), "Give one column that name")]
            fields[field] = _values(name, columns[name], field, path)
            if field in ("answers", "wrong"):
                _check_numbers(name, columns[name], field, fields["clean"], path)
        elif field != "metric" and (hint := nearest_column(_unknown(header), names)):
            warn(f"{path} has no column named {names[0]}, so the task has none.{hint}")

    positions = {
        name.strip()[len(_POSITION) :]: list(map(_integer, cells))
        for name, cells in columns.items()
        if standard_name(name).startswith(_POSITION)
    }
    stored = {str(name).strip() for name in fields.pop("metric", []) if name}
    stored = _read_spans(fields, columns, path) or stored
    if metric is None and (len(stored) > 1 or FUNCTION in stored):
        raise InputError(
            f"{path} gives the metric as {' and '.join(sorted(stored))}. Pass metric=."
        )
    if metric is None and not stored and "answers" not in fields and _unknown(header):
        warn(
            f"{path} has no column named answers, only {_unknown(header)!r:.200}: the metric is kl."
        )
    metric = next(iter(stored), None) if metric is None else metric
    return fields | {"metric": metric, "positions": positions}


def _sheet_columns(data: bytes, path: PathLike) -> Columns:
    # In a file with Unix line ends, any other inside a cell is meant.
    sheet = Sheet(data, path, _NAMES["clean"], keep_ends=bool(re.match(rb"[^\r\n]*\n", data)))
    if not (header := sheet.header):
        first = max((rows[0].cells for rows in sheet.samples.values() if rows), key=len, default=[])
        raise InputError(
            f"{path} needs a header with the columns clean and corrupt, but starts with "
            f"{first!r:.200}.{nearest_column(first, ['clean'])}"
        )
    known = [index for index, name in enumerate(header) if not _unknown([name])]
    for index in known:
        require(header, [header[index]], str(path), "Keep one")
    rows = [row.cells + [""] * len(header) for row in sheet.rows(known)]
    cells = (row[index] for row in rows for index in known)
    escaped = all(is_escaped(cell) or _INTEGER.fullmatch(cell) for cell in cells)
    return {
        name: [unescape(row[index]) if escaped else row[index] for row in rows]
        for index, name in enumerate(header)
    }


def _json_columns(data: bytes, path: PathLike) -> Columns:
    items, around = json_items(data, path)
    rows = []
    for where, item in items:
        if not isinstance(item, dict):
            raise InputError(f"{where}: a pair must be an object, with clean and corrupt.")
        rows.append(_flat(item))
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = {name: [row.get(name) for row in rows] for name in names}
    shared = {name: value for name, value in _flat(around).items() if not _unknown([name])}
    found = matches(names, _NAMES["clean"])
    clean = columns[names[found[0]]][0] if found and len(rows) == 1 else None
    if isinstance(clean, list) and all(isinstance(prompt, str | list) for prompt in clean):
        # An object of columns, as the arguments of `Task` are.
        columns, shared, rows = {}, shared | rows[0], clean
    return {
        name: value if isinstance(value, list) else [value] * len(rows)
        for name, value in shared.items()
        if value is not None
    } | columns


def _flat(item: dict[str, Any]) -> dict[str, Any]:
    """The object, with a key `position_NAME` for each entry of its `positions`."""
    if isinstance(item.get("positions"), dict):
        item |= {_POSITION + name: place for name, place in item.pop("positions").items()}
    return item


def _values(name: str, cells: list[Any], field: str, path: PathLike) -> list[Any]:
    name = standard_name(name)
    if name.endswith(("_ids", "_idx", "_messages")):
        values = [_integer(list_in(cell)) for cell in cells]
        if odd := [index for index, value in enumerate(values) if isinstance(value, str)]:
            raise InputError(
                f"{path}: Pair {odd[0]}: {name} is {values[odd[0]]!r:.60}, but must hold token "
                f"ids. For text, name the column {field}."
            )
        return values
    return list(map(list_in, cells)) if field in ("answers", "wrong") else cells


def _check_numbers(name: str, cells: list[Any], field: str, clean: Any, path: PathLike) -> None:
    """After "1+1=", the answer 2 could be a text or an id."""
    start, ids = f"{path}: the numbers under {name} were read as", _NAMES[field][-1]
    if standard_name(name) == ids or not cells:
        return
    if all(isinstance(cell, str) and cell.isdecimal() for cell in cells):
        warn(f"{start} text, such as {cells[0]!r}. If they are token ids, name the column {ids}.")
    elif all(map(is_integer, cells)) and any(isinstance(prompt, str) for prompt in clean):
        warn(
            f"{start} token ids. If they are, name the column {ids}. If they are text, store "
            f'them as such: "{cells[0]}", or " {cells[0]}" with its space.'
        )


def _read_spans(fields: dict[str, Any], columns: Columns, path: PathLike) -> set[str]:
    """EAP-IG's greater-than file gives the first year's last two digits, in place of answers."""
    header = list(columns)
    found = matches(header, ("correct_idx", "label"))
    if "wrong" in fields or not found or matches(header, ("answers", "answer")):
        return set()
    years = list(map(_integer, columns[header[found[0]]]))
    spans = [_SPAN.fullmatch(text) if isinstance(text, str) else None for text in fields["clean"]]
    fits = [
        span is not None and is_integer(year) and year == int(span[2])
        for span, year in zip(spans, years, strict=False)
    ]
    if sum(fits) <= len(spans) / 2:
        return set()
    if not all(fits):
        odd = fits.index(False)
        raise InputError(
            f"{path}: Pair {odd}: {header[found[0]]} is {years[odd]!r:.60} for "
            f"{fields['clean'][odd]!r:.200}. In the other pairs it is the first year's last two "
            "digits, and the prompt ends with that century. Correct the pair, or remove it."
        )
    fields["answers"] = [[f"{later:02}" for later in range(year + 1, 100)] for year in years]
    fields["wrong"] = [[f"{rest:02}" for rest in range(year + 1)] for year in years]
    return {"prob_diff"}


def _unknown(header: list[str]) -> list[str]:
    known = {name for names in _NAMES.values() for name in names}
    return [
        n
        for n in header
        if standard_name(n) not in known and not standard_name(n).startswith(_POSITION)
    ]


def _is_word(row: list[Any]) -> bool:
    """Whether this is one token whose text would read back as text from any format."""
    token = row[0]
    plain = isinstance(token, str) and token.isprintable() and token.strip()
    return bool(len(row) == 1 and plain and not token.isdecimal() and list_in(token) is token)


def _integer(cell: Any) -> Any:
    whole = isinstance(cell, str | float) and _INTEGER.fullmatch(str(cell))
    return int(str(cell).partition(".")[0]) if whole else cell
