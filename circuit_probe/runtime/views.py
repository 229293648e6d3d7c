"""Showing one layer's attention to the passes that want it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from circuit_probe.data.batches import Batch, Prompts
from circuit_probe.errors import InputError
from circuit_probe.models.attention import Attention
from circuit_probe.models.base import Adapter
from circuit_probe.passes.base import AttentionView, Pass
from circuit_probe.passes.recorder import Recorder

ATTACHED: dict[int, Any] = {}
"""By a pass's id, the model that it is attached to."""


class Audience:
    def __init__(
        self, adapter: Adapter, passes: Sequence[Pass], dtype: Any, prompts: Prompts | None
    ) -> None:
        if any(id(each) in ATTACHED for each in passes):
            raise InputError("That pass is attached to a model just now. Give cp.run another.")
        unique = {id(each): each for each in passes}.values()
        self._passes = [(each, set(adapter.layers(each.layers))) for each in unique]
        self.layers = {layer for _, layers in self._passes for layer in layers}
        for each in unique:
            if isinstance(each, Recorder):
                each._start(adapter, dtype, prompts)

    def show(self, layer: int, attention: Attention, batch: Batch) -> None:
        check_finite(layer, attention, batch)
        view = AttentionView(layer, batch, attention)
        for each, layers in self._passes:
            if layer in layers:
                each.on_attention(view)


def check_passes(passes: Sequence[Any]) -> None:
    if not passes:
        raise InputError("No pass was given. Add one, such as cp.HeadScores().")
    for each in passes:
        if not isinstance(each, Pass):
            raise InputError(
                f"{each!r:.80} is not a pass. Give instances of cp.Pass, such as cp.HeadScores(), "
                "as separate arguments."
            )


def check_finite(layer: int, attention: Attention, batch: Batch) -> None:
    broken = (~attention.finite().to(batch.mask.device) & batch.mask).any(1)
    if broken.any():
        raise InputError(
            f"The attention of layer {layer} is not finite on prompt "
            f"{int(batch.prompt_index[broken][0])}. Half precision can overflow, so compute in "
            "float32; if it already does, check the weights and your hooks for NaN."
        )
