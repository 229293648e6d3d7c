"""From a batch's targets and one layer's attention to each sequence's scores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.data.targets import Pairs, has_target, real_positions
from circuit_probe.models.attention import Attention


class BatchScorer:
    """Made once for a batch, and used for each of its layers."""

    def __init__(self, targets: Sequence[Pairs], mask: Bool[Tensor, "batch pos"]) -> None:
        self._pairs = pairs = Pairs.join(targets)
        self._shape = (len(mask), len(targets))
        slots = [each.row * len(targets) + score for score, each in enumerate(targets)]
        self._slot = torch.cat(slots).cpu()
        queries = torch.stack([has_target(each, mask).sum(1) for each in targets], dim=1)
        self.queries: Int[np.ndarray, "batch score"] = queries.cpu().numpy()
        uniform = (pairs.key <= pairs.query) / (real_positions(mask)[pairs.row, pairs.query] + 1)
        self.chance: Float[np.ndarray, "batch score"] = self._average(uniform[:, None])[..., 0]

    def scores(self, attention: Attention) -> Float[np.ndarray, "batch score head"]:
        return self._average(attention.on(self._pairs))

    def _average(self, values: Float[Tensor, "pair head"]) -> Float[np.ndarray, "batch score head"]:
        """The sum over each query's targets, averaged over the queries that have one."""
        total = torch.zeros(self.queries.size, values.shape[1], dtype=torch.float64)
        total.index_add_(0, self._slot, values.cpu().double())
        with np.errstate(invalid="ignore"):
            return total.numpy().reshape(*self._shape, -1) / self.queries[..., None]
