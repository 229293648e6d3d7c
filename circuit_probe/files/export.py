"""`cp.export` and `cp.read_table`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from circuit_probe.errors import InputError, first_line
from circuit_probe.files import delimited
from circuit_probe.files.atomic import PathLike, replacing
from circuit_probe.files.formulas import unescape
from circuit_probe.files.text import check_format_version, json_lines, read_text

FORMAT_VERSION = 1
SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl")

_METADATA = b"circuit_probe"
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# What a column is when its cells cannot say: they are all missing, or have lost their quotes.
_TEXT_COLUMNS = {
    *("prompt", "token", "next_token", "query_token", "key_token", "source", "destination"),
    *("output", "label", "source_label", "model", "path"),
}
_INTEGER_COLUMNS = {
    "layer",
    "head",
    "source_layer",
    "source_head",
    "order",
    "step",
    "seed",
    "seq_len",
}


def export(table: pd.DataFrame, path: PathLike) -> None:
    """Write a table as `.parquet` (lossless, with `attrs`), `.csv`, `.tsv` or `.jsonl`."""
    suffix = table_format(path)
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"table is a {type(table).__name__}, but must be a pandas DataFrame.")
    if table.columns.has_duplicates or table.columns.nlevels > 1:
        raise InputError("The table's columns have repeated or nested names. Give each its own.")
    if suffix != ".parquet" and (any(table.index.names) or table.index.dtype.kind not in "iu"):
        table = table.reset_index(drop=table.empty)  # Such an index is data, as after a groupby.
    if suffix == ".jsonl" and table.empty:
        raise InputError(f"A table with no rows would lose its columns in {path}. Use .csv.")
    with replacing(path) as draft:
        if suffix == ".parquet":
            _write_parquet(table, draft)
        else:
            with draft.open("w", encoding="utf-8", newline="") as file:
                file.writelines(text_lines(table, suffix))


def read_table(path: PathLike) -> pd.DataFrame:
    """Read a table that `export` wrote."""
    suffix = table_format(path)
    if suffix == ".parquet":
        return _read_parquet(Path(path).expanduser())
    text = read_text(path)
    columns = _json_columns(text, path) if suffix == ".jsonl" else _text_columns(text, suffix, path)
    return pd.DataFrame({name: _typed(name, values) for name, values in columns.items()})


def table_format(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} must end in one of {', '.join(SUFFIXES)}.")
    return suffix


def text_lines(table: pd.DataFrame, suffix: str) -> Iterator[str]:
    if suffix != ".jsonl":
        yield from delimited.format_lines(table, _DELIMITERS[suffix])
        return
    names = list(map(str, table.columns))
    for row in table.astype(object).where(table.notna(), None).itertuples(index=False, name=None):
        yield json.dumps(dict(zip(names, row, strict=True)), default=_plain) + "\n"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _write_parquet(table: pd.DataFrame, path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    bare = table.copy(deep=False)
    bare.attrs = {}
    try:
        arrow = pyarrow.Table.from_pandas(bare)
    except pyarrow.ArrowException as error:
        raise InputError(f"Parquet needs one type in each column: {first_line(error)}") from error
    ours = json.dumps({"format_version": FORMAT_VERSION, "attrs": table.attrs}, default=_plain)
    arrow = arrow.replace_schema_metadata({**arrow.schema.metadata, _METADATA: ours})
    pyarrow.parquet.write_table(arrow, path)


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            arrow = pyarrow.parquet.ParquetFile(file).read()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from error
    table = arrow.to_pandas()
    if stored := (arrow.schema.metadata or {}).get(_METADATA):
        ours = json.loads(stored)
        check_format_version(path, ours.get("format_version"), FORMAT_VERSION)
        table.attrs = ours["attrs"]
    return table


def _json_columns(text: str, path: PathLike) -> dict[str, list[Any]]:
    rows = []
    for line, row in json_lines(text, path):
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {line}: each line must be a JSON object.")
        rows.append(row)
    names = dict.fromkeys(name for row in rows for name in row)
    if not names:
        raise InputError(f"{path} is empty.")
    return {name: [row.get(name) for row in rows] for name in names}


def _text_columns(text: str, suffix: str, path: PathLike) -> dict[str, list[Any]]:
    delimiter = _DELIMITERS[suffix]
    rows = list(delimited.parse_rows(text, delimiter, str(path)))
    if not rows:
        raise InputError(f"{path} is empty.")
    if delimited.is_all_quoted(rows):
        rows[1:] = [list(map(delimited.Bare, row)) for row in rows[1:]]
    header, *body = rows
    if any(isinstance(name, delimited.Bare) and name != name.strip() for name in header):
        raise InputError(f"{path} has spaces beside its separators, as in {header}. Remove them.")
    if len(header) == 1 and isinstance(header[0], delimited.Bare) and set(header[0]) & set(";,\t|"):
        raise InputError(
            f"{path} is not separated by {delimiter!r}. Save it so, or export it again."
        )
    if len(set(header)) < len(header):
        raise InputError(f"{path}: the first row must name each column once, but is {header}.")
    if len(header) > 1:
        body = [
            row for row in body if any(c.strip() or not isinstance(c, delimited.Bare) for c in row)
        ]
    for number, row in enumerate(body, start=2):
        if len(row) != len(header):
            raise InputError(
                f"{path}, row {number}: {len(row)} cells, but the first row has {len(header)}."
            )
    return {
        unescape(name): delimited.parse_column(
            [row[index] for row in body], name in _TEXT_COLUMNS, f"{path}, column {name!r},"
        )
        for index, name in enumerate(header)
    }


def _typed(name: str, values: list[Any]) -> pd.Series:
    kinds = {type(value) for value in values} - {type(None)}
    missing = None in values
    if kinds == {int} or (not kinds and name in _INTEGER_COLUMNS):
        return pd.Series(values, dtype="Int64" if missing else None if values else "int64")
    if kinds == {bool}:
        return pd.Series(values, dtype="boolean" if missing else "bool")
    if kinds <= {int, float} and (kinds or name not in _TEXT_COLUMNS):
        return pd.Series(values, dtype="float64")
    return pd.Series(values)
