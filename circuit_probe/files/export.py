"""`cp.export` and `cp.read_table`."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from circuit_probe.errors import InputError, nearest
from circuit_probe.files import delimited, parquet
from circuit_probe.files.atomic import PathLike, replacing, user_path
from circuit_probe.files.cells import plain, typed
from circuit_probe.files.text import json_lines, lines_of, read_utf8

SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl")

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def export(table: pd.DataFrame, path: PathLike) -> None:
    """Write a table as `.parquet` (lossless, with `attrs`), `.csv`, `.tsv` or `.jsonl`."""
    suffix = table_format(path)
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"table is a {type(table).__name__}, but must be a pandas DataFrame.")
    if table.columns.has_duplicates or table.columns.nlevels > 1:
        raise InputError("The table's columns have repeated or nested names. Give each its own.")
    if suffix != ".parquet" and (any(table.index.names) or table.index.dtype.kind not in "iu"):
        # Such an index is data, as after a groupby.
        try:
            table = table.reset_index(drop=table.empty)
        except ValueError as error:
            raise InputError(
                "The table's index has the name of a column. Pass table.reset_index(drop=True), "
                "or rename the index."
            ) from error
    if suffix == ".jsonl" and table.empty:
        raise InputError(f"A table with no rows would lose its columns in {path}. Use .csv.")
    try:
        with replacing(path) as draft:
            if suffix == ".parquet":
                parquet.write(table, draft)
            else:
                with draft.open("w", encoding="utf-8", newline="") as file:
                    file.writelines(text_lines(table, suffix))
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 20) : error.end]
        raise InputError(f"The table holds {near!r}, which is not valid Unicode.") from error


def read_table(path: PathLike) -> pd.DataFrame:
    """Read a table that `export` wrote."""
    suffix = table_format(path)
    if suffix == ".parquet":
        return parquet.read(user_path(path))
    lines = lines_of(read_utf8(path), keep_ends=True)
    if suffix == ".jsonl":
        columns = _json_columns(lines, path)
    else:
        columns = delimited.read_columns(lines, _DELIMITERS[suffix], path)
    if not columns:
        raise InputError(f"{path} is empty.")
    return pd.DataFrame({name: typed(name, values) for name, values in columns.items()})


def table_format(path: PathLike) -> str:
    suffix = user_path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(
            f"{path} must end in one of {', '.join(SUFFIXES)}.{nearest(suffix, SUFFIXES)}"
        )
    return suffix


def text_lines(table: pd.DataFrame, suffix: str) -> Iterator[str]:
    if suffix != ".jsonl":
        yield from delimited.format_lines(table, _DELIMITERS[suffix])
        return
    for row in table.astype(object).where(table.notna(), None).itertuples(index=False, name=None):
        yield _json(dict(zip(table.columns, row, strict=True))) + "\n"


def _json(value: Any) -> str:
    """JSON has no word for infinity, but a number too large to hold reads back as it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(str(k))}: {_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null" if math.isnan(value) else "1e999" if value > 0 else "-1e999"
    return json.dumps(value) if isinstance(value, str | int | float | None) else _json(plain(value))


def _json_columns(lines: Iterator[str], path: PathLike) -> dict[str, list[Any]]:
    rows = []
    for where, row in json_lines(lines, path):
        if not isinstance(row, dict):
            raise InputError(f"{where}: each line must be a JSON object.")
        rows.append(row)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
