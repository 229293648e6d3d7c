"""The pass protocol: what a measurement is shown, once for each layer and batch."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.data.batches import Batch
from circuit_probe.data.targets import Pairs
from circuit_probe.errors import InputError
from circuit_probe.models.attention import Attention


class AttentionView:
    """One layer's attention on one batch: detached, float32, and zero on padding."""

    def __init__(self, layer: int, batch: Batch, attention: Attention) -> None:
        self.layer = layer
        self.tokens: Int[Tensor, "batch pos"] = batch.tokens
        self.mask: Bool[Tensor, "batch pos"] = batch.mask
        self.prompt_index: Int[Tensor, "batch"] = batch.prompt_index
        self._batch, self._attention = batch, attention

    def pattern(self) -> Float[Tensor, "batch head query key"]:
        pattern = self._attention.pattern()
        return pattern.masked_fill_(~self._real_pairs()[:, None].to(pattern.device), 0)

    def attention_on(
        self, targets: Bool[Tensor, "batch query key"]
    ) -> Float[Tensor, "batch head query"]:
        """Each query's total attention on its targets, with no need for the whole pattern."""
        batch, heads, queries, keys = self._attention.shape
        shapes = [(batch, queries, keys), (1, queries, keys), (queries, keys)]
        if not (
            isinstance(targets, Tensor) and targets.dtype == torch.bool and targets.shape in shapes
        ):
            raise InputError(f"targets must be a boolean tensor [batch, query, key]: {shapes[0]}.")
        pairs = Pairs(*(targets.to(self.mask.device) & self._real_pairs()).nonzero(as_tuple=True))
        attention = self._attention.on(pairs)
        total = attention.new_zeros(batch * queries, heads)
        total.index_add_(0, (pairs.row * queries + pairs.query).to(total.device), attention)
        return total.view(batch, queries, heads).transpose(1, 2)

    def _real_pairs(self) -> Bool[Tensor, "batch query key"]:
        return self.mask[:, :, None] & self.mask[:, None, :]


class Pass:
    """A measurement. Subclass it, and give instances to `cp.attach` or `cp.run`."""

    layers: Iterable[int] | None = None
    """The layers to see, or `None` for all. `cp.run` stops the model after the last."""
    _reads_values = False

    def on_attention(self, view: AttentionView) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define on_attention(self, view).")
