"""Many prompts' ids in one array. An array each would take more room than the ids do."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from circuit_probe.inputs.prompts.batches import Ids

_FEW = 10_000  # Up to this many prompts, an array each takes little room.


class Packed(Sequence[Ids]):
    def __init__(self, rows: Iterable[Ids]) -> None:
        flat, self._bounds = array("i"), array("q", [0])
        for row in rows:
            flat.frombytes(row.astype(np.int32, copy=False).tobytes())
            self._bounds.append(len(flat))
        self._flat = np.frombuffer(flat, np.int32)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[one] for one in chosen]
        return self._flat[self._bounds[chosen] : self._bounds[chosen + 1]]


def pack(rows: Iterable[Ids]) -> Any:
    """A sequence of the rows: a plain list, which is quicker to index, if they are few."""
    packed = Packed(rows)
    return list(packed) if len(packed) <= _FEW else packed
