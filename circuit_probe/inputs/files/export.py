"""`cp.export` and `cp.read_table`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import pandas as pd

from circuit_probe.errors import InputError, nearest
from circuit_probe.inputs.files import delimited, parquet
from circuit_probe.inputs.files.atomic import PathLike, replacing, user_path
from circuit_probe.inputs.files.text import json_lines, json_value, lines_of, read_text
from circuit_probe.inputs.files.user_tables import from_objects

SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl")

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# A column with no values shows no type, so its name decides. Any other is of floats.
_TEXT_IF_EMPTY = delimited.TEXT_COLUMNS | {
    *("target", "site", "role", "condition", "attends_to", "context", "test", "analysis", "reason")
}
_INTEGER_IF_EMPTY = {
    *("layer", "head", "source_layer", "source_head", "order", "step", "seed", "seq_len")
}
# JSON has no word for infinity, but a number too large to hold reads back as it.
_VALID_JSON = {"NaN": "null", "Infinity": "1e999"}
_STRING_OR_CONSTANT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|NaN|Infinity')


@runtime_checkable
class Storable(Protocol):
    """A `cp.Result`, which writes its own file."""

    def write_to(self, path: PathLike, format: str | None = None) -> None: ...


def export(table: pd.DataFrame | Storable, path: PathLike, *, format: str | None = None) -> None:
    """Write a table, or a result such as a circuit, to a file, whole or not at all.

    Args:
        table: Any DataFrame, for `read_table`; an index with names or labels is kept. Or any
            `cp.Result`, for `read_circuit`.
        path: The file. A table's suffix gives its format: `.parquet`, which alone keeps `attrs`,
            `.csv`, `.tsv` or `.jsonl`. A result's is `.json`, or `.html` for its page. Missing
            folders are made.
        format: `"mib"` writes a circuit as the graph that EAP-IG and the MIB benchmark read.

    Example:
        >>> cp.export(cp.score_heads("wired-2l"), "scores.csv")
    """
    if not isinstance(table, pd.DataFrame):
        if isinstance(table, Storable):
            return table.write_to(path, format)
        raise InputError(
            f"table is a {type(table).__name__}, but must be a pandas DataFrame, or a result such "
            "as a circuit. For a task, pass its .table()."
        )
    suffix = table_format(path)
    if format is not None:
        raise InputError(f"format={format!r} is for a circuit. A table's suffix gives its format.")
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
    """Read a table that `export` wrote. Text such as "007" or "NA" stays text.

    Args:
        path: A `.parquet`, `.csv`, `.tsv` or `.jsonl` file.

    Returns:
        The table as it was, with its `attrs` if the file is Parquet.

    Example:
        >>> cp.export(cp.score_heads("wired-2l"), "scores.parquet")
        >>> cp.read_table("scores.parquet").attrs["model"]
        'wired-2l'
    """
    suffix = table_format(path)
    if suffix == ".parquet":
        return parquet.read(user_path(path))
    data = read_text(path).encode()
    if suffix == ".jsonl":
        columns = from_objects(json_lines(lines_of(data), path), path, "line").columns
    else:
        columns = delimited.read_columns(data, _DELIMITERS[suffix], path)
    if not columns:
        raise InputError(f"{path} is empty.")
    return pd.DataFrame({name: _typed(name, values) for name, values in columns.items()})


def table_format(path: PathLike) -> str:
    """The path's suffix, which must be one that we write."""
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
        line = json.dumps(dict(zip(map(str, table.columns), row, strict=True)), default=json_value)
        yield _STRING_OR_CONSTANT.sub(lambda m: _VALID_JSON.get(m[0], m[0]), line) + "\n"


def _typed(name: str, values: list[object]) -> pd.Series:
    """A column of the type that its values have. A missing one turns no integer into a float."""
    kinds, missing = set(map(type, values)) - {type(None)}, None in values
    if kinds == {int} or (not kinds and name in _INTEGER_IF_EMPTY):
        return pd.Series(values, dtype="Int64" if missing else None if values else "int64")
    if kinds == {bool}:
        return pd.Series(values, dtype="boolean" if missing else "bool")
    floats = kinds <= {int, float} and (kinds or name not in _TEXT_IF_EMPTY)
    return pd.Series(values, dtype="float64" if floats else None)
