"""Choosing how many edges a circuit gets: the fewest that are faithful enough.

The pairs that were learned on flatter a circuit. Those kept from the learning do not, but are few:
alone, their noise would pick a size ten times too large about as often as the right one. So a size
must satisfy both sets together with a standard error to spare, and the second to within one. Then
it grows by up to a quarter, until the second set alone is satisfied with half an error to spare.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from jaxtyping import Int

from circuit_probe.analyses.circuits.edges.measuring import Runners, metric_of, summarise
from circuit_probe.analyses.circuits.search.learning import Learner
from circuit_probe.analyses.patching.paired_task import PairValues

_WORKING, _CAREFUL_STEP = 1 / 3, 1.2
"""Sizes double up to this faithfulness, and then grow by this ratio. Faithfulness may fall again as
opposing heads join, so a longer step could pass over every small size that will do."""
_FINEST_STEP = 1.05
"""Sizes nearer than this ratio are not told apart."""
_GROWTH = (1, 1.06, 1.12, 1.18, 1.25)
"""The multiples of the first size that will do, which are tried on the unlearned pairs alone."""
_ROUNDING = 1e-4
"""Every edge together has a faithfulness this near to 1."""


class SizeChooser:
    def __init__(
        self,
        learner: Learner,
        runners: Runners,
        unlearned: list[int],
        sizes: Int[np.ndarray, "target source"],
    ) -> None:
        """`runners` holds the `unlearned` pairs, and `sizes` is from `joining_sizes`."""
        self._paired, self._sizes, self._unlearned = runners.paired, sizes, unlearned
        self._batches = [(runners, unlearned)]
        self._batches += [(learner.runners, part) for part in learner.minibatches]
        self.pairs = sorted({pair for _, part in self._batches for pair in part})
        """All that the search has seen."""
        self._metrics: dict[int, PairValues] = {}

    def smallest(self, allowed: Int[np.ndarray, "size"], tolerance: float) -> int | None:
        """Sizes grow until one will do, and are then bisected. Failing that, with no margin."""
        for margin in (1, 0):
            will_do, low = partial(self._will_do, tolerance=tolerance, margin=margin), -1
            for high in self._growing(allowed):
                if not will_do(allowed[high]):
                    low = high
                    continue
                while high - low > 1 and (low < 0 or allowed[high] > _FINEST_STEP * allowed[low]):
                    middle = (low + high) // 2
                    low, high = (low, middle) if will_do(allowed[middle]) else (middle, high)
                larger = np.searchsorted(allowed, allowed[high] * np.array(_GROWTH), "right") - 1
                sizes = allowed[larger].tolist()
                sure = (n for n in sizes if self._within(n, self._unlearned, tolerance, 0.5))
                grown = next(sure, sizes[-1])
                return grown if will_do(grown) else sizes[0]
        return None

    def metrics(self, size: int, pairs: list[int]) -> PairValues:
        """The metric of the circuit of this size, on some of the search's pairs."""
        known = self._metrics.setdefault(size, np.full(len(self._paired), np.nan))
        for runners, part in self._batches:
            if np.isnan(known[part]).any() and not set(part).isdisjoint(pairs):
                known[part] = metric_of(runners, part, self._sizes <= size)
        return known[pairs]

    def faithfulness(self, size: int, pairs: list[int]) -> tuple[float, float]:
        """With its standard error, which is 0 if there is none."""
        found = summarise(self._paired, pairs, self.metrics(size, pairs), np.zeros(1))
        return found["faithfulness"], float(np.nan_to_num(found["faithfulness_sem"]))

    def _growing(self, allowed: Int[np.ndarray, "size"]) -> Iterator[int]:
        """Indices of ever larger sizes, from the first to the last."""
        index, size = -1, 1.0
        while index < len(allowed) - 1:
            index = max(index + 1, int(np.searchsorted(allowed, size, "right")) - 1)
            yield index
            working = self.faithfulness(allowed[index], self._unlearned)[0] >= _WORKING
            size = allowed[index] * (_CAREFUL_STEP if working else 2)

    def _will_do(self, size: int, tolerance: float, margin: int) -> bool:
        sets = ((self._unlearned, -1), (self.pairs, margin))
        return all(self._within(size, pairs, tolerance, spare) for pairs, spare in sets)

    def _within(
        self, size: int, pairs: list[int], tolerance: float, errors_to_spare: float
    ) -> bool:
        kept, sem = self.faithfulness(size, pairs)
        return abs(kept - 1) + errors_to_spare * sem <= tolerance + _ROUNDING


def curve_sizes(possible: Int[np.ndarray, "size"], found: int) -> list[int]:
    """From the smallest circuit to four times the one found, each about twice the last."""
    indices = np.searchsorted(possible, found * 2.0 ** np.arange(-8, 3), "right") - 1
    return np.unique(possible[indices.clip(min=0)]).tolist()
