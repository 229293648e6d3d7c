"""What a figure may be given besides a table. Views cannot import the classes themselves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import pandas as pd

from circuit_probe.labels import HeadLike

if TYPE_CHECKING:
    from torch import Tensor


class ResultLike(Protocol):
    """Any `cp.Result`."""

    @property
    def tables(self) -> dict[str, pd.DataFrame]: ...


class PatternsLike(Protocol):
    """A `cp.Patterns` pass that has been run."""

    def matrix(self, head: HeadLike, prompt: int, /) -> Tensor: ...

    def table(self, top_k: int | None, /) -> pd.DataFrame: ...
