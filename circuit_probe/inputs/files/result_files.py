"""The JSON file that holds a whole result, such as a circuit: its kind, its tables and its attrs.

This module knows nothing of what the tables mean. Each kind of result turns itself into a
`StoredResult`, and is rebuilt from one.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from circuit_probe.errors import InputError, first_line
from circuit_probe.inputs.files.atomic import PathLike, user_path, write_text
from circuit_probe.inputs.files.text import check_format_version

FORMAT, FORMAT_VERSION = "circuit-probe result", 2

_NOT_FINITE = "$float"
"""JSON has no NaN or infinity, so they are written as `{"$float": "nan"}`."""
_DTYPES = re.compile(r"(u?int|U?Int)(8|16|32|64)|[fF]loat(32|64)|bool|boolean|str|object")
"""The types that a column keeps. Any other is stored as `object`."""


@dataclass
class StoredResult:
    kind: str
    """Which class rebuilds it, such as `"circuit"`."""
    tables: dict[str, pd.DataFrame]
    """Cells are numbers, text, booleans, missing values, or lists of those."""
    attrs: dict[Hashable, Any]
    """Where the result came from. A table's own `attrs` are stored too, if they differ."""
    values: dict[str, Any] = field(default_factory=dict)
    """Whatever else the result holds, as plain JSON values. A tuple comes back as a list."""
    version: int = FORMAT_VERSION
    """Of the file that it was read from."""

    def require(self, columns: Mapping[str, Iterable[str]]) -> None:
        """Refuse a file that lacks one of these tables, or one of their columns."""
        for name, wanted in columns.items():
            if name not in self.tables:
                raise InputError(f"it has no table {name!r}")
            if missing := [column for column in wanted if column not in self.tables[name]]:
                raise InputError(f"its table {name!r} has no column {missing[0]!r}")


def write_result(result: StoredResult, path: PathLike) -> None:
    attrs = _encoded(result.attrs)
    content = {
        "kind": result.kind,
        "attrs": attrs,
        "values": _encoded(result.values),
        "tables": {name: _encoded_table(table, attrs) for name, table in result.tables.items()},
    }
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "sha256": _checksum(content)}
    write_text(path, json.dumps(header | content) + "\n")


def parse_result(document: Mapping[str, Any], path: PathLike) -> StoredResult:
    """From the JSON object that `write_result` wrote to `path`."""
    if document.get("format") != FORMAT:
        raise InputError(f"{path} is not a result that cp.export wrote.")
    check_format_version(path, document.get("format_version"), FORMAT_VERSION)
    try:
        content = {name: document[name] for name in ("kind", "attrs", "values", "tables")}
        intact = document["sha256"] == _checksum(content)
        attrs = dict(_decoded(content["attrs"]))
        tables = {name: _decoded_table(each, attrs) for name, each in content["tables"].items()}
        values = dict(_decoded(content["values"]))
    except KeyError as error:
        raise damaged(path, f"it has no {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged(path, first_line(error)) from error
    if not intact:
        raise damaged(path, "its content has changed since it was written")
    return StoredResult(content["kind"], tables, attrs, values, document["format_version"])


def check_json_path(path: PathLike) -> None:
    if user_path(path).suffix.lower() != ".json":
        raise InputError(
            f"{path} must end in .json to hold a whole result. For one of its tables, export that "
            "table, such as its .edges."
        )


def damaged(path: PathLike, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause.rstrip('.')}. Export it again.")


def _encoded_table(table: pd.DataFrame, shared_attrs: object) -> dict[str, Any]:
    columns = {
        name: {
            "dtype": str(column.dtype) if _DTYPES.fullmatch(str(column.dtype)) else "object",
            "values": _encoded(column.astype(object).where(column.notna(), None).tolist()),
        }
        for name, column in table.items()
    }
    attrs = _encoded(table.attrs)
    return {"columns": columns} | ({} if attrs == shared_attrs else {"attrs": attrs})


def _decoded_table(stored: Mapping[str, Any], shared_attrs: dict[Hashable, Any]) -> pd.DataFrame:
    columns = {}
    for name, column in stored["columns"].items():
        cells, dtype = _decoded(column["values"]), column["dtype"]
        if not _DTYPES.fullmatch(dtype):
            raise ValueError(f"the column {name!r} has the unknown type {dtype!r}")
        # Left to itself, pandas gives text the type that its version uses for that.
        inferred = dtype == "str" and any(cell is not None for cell in cells)
        columns[name] = pd.Series(cells, dtype=None if inferred else dtype)
    table = pd.DataFrame(columns)
    table.attrs = _decoded(stored["attrs"]) if "attrs" in stored else shared_attrs
    return table


def _encoded(value: Any) -> Any:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {_NOT_FINITE: str(float(value))}
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _encoded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_encoded, value))
    return _encoded(value.tolist()) if hasattr(value, "tolist") else str(value)


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {_NOT_FINITE}:
        return float(value[_NOT_FINITE])
    return {key: _decoded(each) for key, each in value.items()}


def _checksum(content: Mapping[str, Any]) -> str:
    """Of the values and not the bytes, so that a file may be indented or get other line endings."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
