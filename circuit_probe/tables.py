"""The conventions that every result table shares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from circuit_probe.errors import InputError
from circuit_probe.labels import Head
from circuit_probe.version import __version__


@cache
def versions() -> dict[str, str]:
    libraries = ("torch", "transformer-lens", "transformers")
    return {"circuit-probe": __version__} | {name: metadata.version(name) for name in libraries}


def provenance(
    model: str, revision: str | None, dtype: object, settings: Mapping[str, object]
) -> dict[str, Any]:
    """How a table was made, for its `attrs`. Values are plain, so that they can be stored."""
    return {
        "model": model,
        "revision": revision,
        "settings": dict(settings),
        "seed": settings.get("seed"),
        "dtype": str(dtype).removeprefix("torch."),
        "versions": dict(versions()),
    }


def make_table(columns: Mapping[str, Any] | pd.DataFrame, attrs: Mapping[str, Any]) -> pd.DataFrame:
    """A DataFrame with a default index and float64 numbers, from arrays or tensors."""
    table = pd.DataFrame({name: _column(values) for name, values in columns.items()})
    table = table.reset_index(drop=True)
    table.attrs = dict(attrs)
    return table


def head_columns(heads: Iterable[tuple[int, int]], prefix: str = "") -> dict[str, np.ndarray]:
    """The columns `layer`, `head` and `label` of these heads."""
    listed = [Head(int(layer), int(head)) for layer, head in heads]
    return {
        f"{prefix}layer": np.array([head.layer for head in listed], dtype=np.int64),
        f"{prefix}head": np.array([head.head for head in listed], dtype=np.int64),
        f"{prefix}label": np.array([head.label for head in listed], dtype=object),
    }


def mean_and_sem(values: Float[np.ndarray, "sample ..."]) -> tuple[Any, Any, Any]:
    """Mean, standard error and count along the first axis, over the values that are not NaN."""
    values = np.asarray(values, dtype=np.float64)
    count = (~np.isnan(values)).sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(values, 0) / count
        sem = np.sqrt(np.nansum((values - mean) ** 2, 0) / (count - 1) / count)
    return mean, np.where(count > 1, sem, np.nan)[()], count


def margin(sem: Any, count: Any, level: float = 0.95) -> Any:
    """Half the width of a mean's confidence interval, by Student's t. NaN with one sample."""
    from scipy.special import stdtrit  # Slow to import, and most commands never need it.

    return sem * stdtrit(np.asarray(count, dtype=np.float64) - 1, (1 + level) / 2)


def require_columns(table: object, columns: Iterable[str], origin: str) -> None:
    """Refuse a table to draw that is not one from the function named `origin`."""
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"Expected the table from {origin}, not a {type(table).__name__}.")
    if missing := [name for name in columns if name not in table]:
        raise InputError(f"The table lacks the columns {missing}. Pass the table from {origin}.")
    if table.empty:
        raise InputError(f"The table from {origin} has no rows, so there is nothing to draw.")


def _column(values: Any) -> Any:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    return values.astype(np.float64) if getattr(values, "dtype", None) == np.float32 else values
