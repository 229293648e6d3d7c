"""What type a table's cells have, in the formats that do not store it."""

from __future__ import annotations

from typing import Any

import pandas as pd

TEXT_COLUMNS = {
    *("prompt", "token", "next_token", "query_token", "key_token", "source", "destination"),
    *("output", "label", "source_label", "model", "path"),
    *("attended_token", "query_source", "key_source"),
}
"""Text even where a spreadsheet has dropped the quotes around what looks like a number."""

_TEXT_IF_EMPTY = TEXT_COLUMNS | {
    *("target", "site", "role", "condition", "attends_to", "context", "test", "analysis", "reason")
}
_INTEGER_IF_EMPTY = {
    *("layer", "head", "source_layer", "source_head", "order", "step", "seed", "seq_len")
}


def typed(name: str, values: list[Any]) -> pd.Series:
    kinds = {type(value) for value in values} - {type(None)}
    missing = None in values
    if kinds == {int} or (not kinds and name in _INTEGER_IF_EMPTY):
        return pd.Series(values, dtype="Int64" if missing else None if values else "int64")
    if kinds == {bool}:
        return pd.Series(values, dtype="boolean" if missing else "bool")
    if kinds <= {int, float} and (kinds or name not in _TEXT_IF_EMPTY):
        return pd.Series(values, dtype="float64")
    return pd.Series(values)


def plain(value: Any) -> Any:
    """What JSON can hold, for a value that it cannot."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
