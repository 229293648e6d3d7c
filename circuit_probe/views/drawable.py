"""What figures and pages read from the results that are more than one table.

The results' own classes are in the layers above, which this folder may not import.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeGuard

import pandas as pd

from circuit_probe.labels import HeadLike

if TYPE_CHECKING:
    from torch import Tensor


class ResultLike(Protocol):
    """Any `cp.Result`."""

    kind: ClassVar[str]

    @property
    def attrs(self) -> dict[Hashable, Any]: ...

    def sentences(self) -> list[str]: ...


class ExplanationLike(ResultLike, Protocol):
    """The result of `cp.explain_prediction`."""

    nodes: pd.DataFrame
    edges: pd.DataFrame
    tokens: pd.DataFrame
    checks: pd.DataFrame
    examples: pd.DataFrame


class TaskCircuitLike(ResultLike, Protocol):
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

    def at(self, n_edges: int, /) -> pd.DataFrame: ...


class CurveResult(Protocol):
    """A result with a curve of size against faithfulness: a circuit of edges, or of neurons."""

    nodes: pd.DataFrame
    curve: pd.DataFrame
    checks: pd.DataFrame


class InductionCircuitLike(ResultLike, Protocol):
    """The result of `cp.find_induction_circuit`."""

    heads: pd.DataFrame
    edges: pd.DataFrame


class PatternsLike(Protocol):
    """A `cp.Patterns` pass that has been run."""

    def matrix(self, head: HeadLike, prompt: int, /) -> Tensor: ...

    def table(self, top_k: int | None, /) -> pd.DataFrame: ...


def is_induction_circuit(result: object) -> TypeGuard[InductionCircuitLike]:
    return hasattr(result, "heads")
