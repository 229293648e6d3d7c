"""What figures and pages read from the results that are more than one table.

The results' own classes are in the layers above, which this folder may not import.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import pandas as pd

from circuit_probe.labels import HeadLike

if TYPE_CHECKING:
    from torch import Tensor


class TaskCircuitLike(Protocol):
    """The result of `cp.find_circuit`."""

    edges: pd.DataFrame
    nodes: pd.DataFrame
    curve: pd.DataFrame
    checks: pd.DataFrame
    groups: pd.DataFrame
    group_edges: pd.DataFrame
    left_out: pd.DataFrame
    scores: pd.DataFrame
    example: dict[str, Any]

    @property
    def attrs(self) -> dict[Hashable, Any]: ...

    def at(self, n_edges: int, /) -> pd.DataFrame: ...

    def sentences(self) -> list[str]: ...


class CurveResult(Protocol):
    """A result with a curve of size against faithfulness: a circuit of edges, or of neurons."""

    nodes: pd.DataFrame
    curve: pd.DataFrame
    checks: pd.DataFrame


class InductionCircuitLike(Protocol):
    """The result of `cp.find_induction_circuit`."""

    heads: pd.DataFrame
    edges: pd.DataFrame

    def _sentences(self) -> list[str]: ...


class PatternsLike(Protocol):
    """A `cp.Patterns` pass that has been run."""

    _value_weighted: bool

    def matrix(self, head: HeadLike, prompt: int, /) -> Tensor: ...

    def tokens(self, prompt: int, /) -> list[str]: ...


def is_induction_circuit(result: object) -> TypeGuard[InductionCircuitLike]:
    return hasattr(result, "heads")
