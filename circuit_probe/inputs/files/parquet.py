"""Tables as Parquet, with their `attrs`."""

from __future__ import annotations

import json
from pathlib import Path

import pandas as pd

from circuit_probe.errors import InputError, first_line
from circuit_probe.inputs.files.text import check_format_version, json_value, parse_json

FORMAT_VERSION = 2
"""Version 2 stores a column of both integers and names as JSON. Other tables are version 1."""

_METADATA = b"circuit_probe"  # Our key in the file's metadata.


def write(table: pd.DataFrame, path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    bare = table.copy(deep=False)
    bare.attrs = {}
    mixed = [index for index in range(table.shape[1]) if _is_mixed(table.iloc[:, index])]
    for index in mixed:
        cells = [None if pd.isna(cell) else cell for cell in table.iloc[:, index]]
        bare.isetitem(index, [json.dumps(cell, default=json_value) for cell in cells])
    try:
        arrow = pyarrow.Table.from_pandas(bare)
    except pyarrow.ArrowException as error:
        raise InputError(f"Parquet needs one type in each column: {first_line(error)}") from error
    ours = {"format_version": 2, "json_columns": mixed} if mixed else {"format_version": 1}
    stored = json.dumps(ours | {"attrs": table.attrs}, default=json_value)
    arrow = arrow.replace_schema_metadata({**arrow.schema.metadata, _METADATA: stored})
    pyarrow.parquet.write_table(arrow, path, write_page_checksum=True)


def read(path: Path) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            arrow = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True).read()
        table = arrow.to_pandas()
        if stored := (arrow.schema.metadata or {}).get(_METADATA):
            ours = parse_json(stored.decode(), path)
            check_format_version(path, ours.get("format_version"), FORMAT_VERSION)
            for index in ours.get("json_columns", []):
                table.isetitem(index, [json.loads(cell) for cell in table.iloc[:, index]])
            table.attrs = ours["attrs"]
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from error
    return table


def _is_mixed(cells: pd.Series) -> bool:
    """Whether a column holds both integers and names, which Parquet has no type for."""
    values = cells.dropna() if cells.dtype == object else []
    others = [value for value in values if not isinstance(value, str)]
    return 0 < len(others) < len(values) and all(map(pd.api.types.is_integer, others))
