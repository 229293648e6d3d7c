"""Reading a table that its user has filtered, grouped, or joined with others of its kind.

A joined table holds several *facets*: sets of rows, such as those of one model or training step.
Each gets its own panel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import pandas as pd
from matplotlib.axes import Axes

from circuit_probe.errors import InputError, nearest
from circuit_probe.tables import require_columns
from circuit_probe.views.lettering import plain

MOST_FACETS = 12  # More panels would be too small to read on a page.

FACET_TITLES = {"model": "{}", "step": "step {}", "seq_len": "length {}", "group": "{}"}
"""The columns that tell one facet's rows from another's, and how a title writes each."""


class ResultLike(Protocol):
    """Any `cp.Result`. Views cannot import the class itself."""

    @property
    def tables(self) -> dict[str, pd.DataFrame]: ...


def plain_table(
    table: pd.DataFrame | pd.Series, columns: Sequence[str], origin: str
) -> pd.DataFrame:
    """The table with any keys in its index as columns again, as before a `groupby`.

    It must have `columns`. `origin` is the function that makes such tables, for the error.
    """
    if isinstance(table, pd.Series):
        table = table.to_frame()
    if isinstance(table, pd.DataFrame):
        attrs = table.attrs
        keys = [name for name in table.index.names if name is not None and name not in table]
        table = (table.reset_index(keys) if keys else table).reset_index(drop=True)
        table.attrs = attrs
    require_columns(table, columns, origin)
    return table


def require_one_row(table: pd.DataFrame, thing: str, *keys: str) -> None:
    """Refuse rows that would be drawn as one: those alike in whichever `keys` the table has."""
    if table.duplicated([key for key in keys if key in table]).any():
        raise InputError(
            f"The table has {thing} twice. Draw each call's table on its own, or the whole result."
        )


def require_numbers(table: pd.DataFrame, name: str) -> None:
    numeric = list(table.select_dtypes(["number", "bool"]))
    if name not in numeric:
        raise InputError(
            f"The table has no column of numbers named {name!r}.{nearest(name, numeric)}"
        )


def was_estimated(table: pd.DataFrame) -> bool:
    """For a table from before the column `exact`. Beside an `estimate`, its `effect` was exact."""
    method = table.attrs.get("settings", {}).get("method")
    return method in ("gradient", "integrated") and not {"exact", "estimate"} & set(table)


def title_of(table: pd.DataFrame) -> str:
    """The model, or the two that were compared, and the head if the table is about one."""
    models = filter(None, map(table.attrs.get, ("model", "second_model")))
    head = table.attrs.get("settings", {}).get("head")
    return ", ".join(filter(None, [" against ".join(map(plain, models)), head]))


def facet_names(table: pd.DataFrame, keys: dict[str, str]) -> tuple[str, pd.Series]:
    """A title for what all rows share, and for each row a name for what they do not."""
    shared, names = ["" if "model" in table else title_of(table)], pd.Series("", table.index)
    for key in (key for key in keys if key in table and table[key].notna().any()):
        words = table[key].astype(object).map(keys[key].format, na_action="ignore").fillna("")
        if words.nunique() > 1:
            names = (names + ", " + words).str.removeprefix(", ").str.removesuffix(", ")
        elif key != "seq_len":
            shared.append(plain(words.iloc[0]))
    return ", ".join(filter(None, shared)), names


def facets(
    table: pd.DataFrame, keys: dict[str, str], ax: Axes | None
) -> tuple[str, dict[str, pd.DataFrame]]:
    """The title, and the rows of each facet that the table holds."""
    title, names = facet_names(table, keys)
    most = MOST_FACETS if ax is None else 1
    if names.nunique() > most:
        varying = [key for key in keys if key in table and table[key].nunique(dropna=False) > 1]
        raise InputError(
            f"The table holds {names.nunique()} sets of rows, by {' and '.join(varying)}, and this "
            f"figure has room for {most}. Select some, or average over them."
        )
    return title, dict(list(table.groupby(names, sort=False)))


def template_stretches(rows: pd.DataFrame) -> pd.Series:
    """By `position`, the one that stands for it: its own, or the first of its stretch of template.

    The last position is never folded away, since that is where a chat's answer is read.
    """
    roles = rows.assign(role=rows.get("role")).groupby("position", sort=False)["role"].first()
    if any(isinstance(position, str) for position in roles.index):
        return roles.index.to_series()
    roles = roles.loc[sorted(roles.index, key=lambda index: (index < 0, index))]
    folded = roles.isin(["template"]) & (roles.index != roles.index[-1])
    starts = ~(folded & folded.shift(fill_value=False))
    return roles.index.to_series().groupby(starts.cumsum()).transform("first")
