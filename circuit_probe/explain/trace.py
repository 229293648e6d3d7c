"""One forward pass, with what a decomposition freezes: patterns, norm scales and MLP outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.data.batches import Batch
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.attention import Attention, HeadVectors
from circuit_probe.models.base import Call
from circuit_probe.models.taps import Listener
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.views import check_finite
from circuit_probe.weights.folding import FoldedWeights, norm_scale

Stream = Float[Tensor, "batch pos d_model"]

# How far a sum may be from the model's own number: a fixed part, and a part of its size, since
# float32 holds a logit of 1000 only to about 1e-4.
_ABSOLUTE, _RELATIVE = 1e-3, 1e-5


@dataclass
class Trace:
    weights: FoldedWeights
    starts: dict[str, Stream]
    """`embed`, and `position` where positions enter the stream."""
    streams: list[Stream]
    """Entering each layer, and leaving the last."""
    attention: dict[int, Attention]
    z: dict[int, HeadVectors]
    mlp: dict[int, Stream]
    logits: Float[Tensor, "chosen d_vocab"]
    tolerance_scale: float

    @property
    def final_scale(self) -> Float[Tensor, "batch pos 1"]:
        return norm_scale(self.streams[-1], self.weights.layout.final_norm)

    def constants(
        self, at: Bool[Tensor, "batch pos"], tokens: Int[Tensor, "chosen"]
    ) -> dict[str, Float[Tensor, "chosen"]]:
        """The two terms of a logit that belong to no path."""
        unembed, norm = self.weights.unembed, self.weights.layout.final_norm
        final = self.streams[-1][at].cpu().double()
        if norm is not None and norm.centres:
            final = final - final.mean(-1, keepdim=True)
        normalized = final / self.final_scale[at].cpu()
        mean = normalized @ unembed.mean_W_U.cpu().double() + unembed.mean_b_U.cpu()
        return {"unembed.bias": unembed.b_U[tokens].cpu().double(), "logit_mean": mean}

    def check(self, what: str, ours: Tensor, real: Tensor) -> None:
        """Refuse a decomposition that does not add up to what the model really computed."""
        allowed = (_ABSOLUTE + _RELATIVE * self.logits.abs().max()) * self.tolerance_scale
        gap = (ours - real).abs().max()
        if not gap <= allowed:
            raise UnsupportedModelError(
                f"{what} is {gap:.3g} from the real output of {self.weights.adapter.name}, so it "
                "would be wrong. Does a hook or an ablation change the model's activations?"
            )


def record_trace(
    session: Session, weights: FoldedWeights, batch: Batch, at: Bool[Tensor, "batch pos"]
) -> Trace:
    adapter, layout = session.adapter, weights.layout
    layers = range(adapter.n_layers)
    attention: dict[int, Attention] = {}
    z: dict[int, HeadVectors] = {}

    def read(layer: int, found: Attention, call: Call) -> None:
        check_finite(layer, found, batch)
        attention[layer] = found

    def keep(layer: int, outputs: HeadVectors, call: Call) -> HeadVectors:
        z[layer] = outputs.to(adapter.device, weights.dtype, copy=True)
        return outputs

    readers = dict(enumerate([*adapter.blocks, layout.final]))
    mlps: dict[int, Any] = {i: m for i in layers if (m := layout.layer(i).mlp) is not None}
    with (
        session.recording(mlps, inputs=False) as mlp,
        session.logits_at(at) as run,
        session.recording(readers, inputs=True) as streams,
    ):
        logits = run(batch, Listener(layers, read, keep))

    def here(stream: Tensor) -> Stream:
        return stream.to(adapter.device, weights.dtype)

    starts = {"embed": weights.W_E[batch.tokens]}
    if weights.W_pos is not None and not layout.shortformer:
        starts["position"] = weights.W_pos[: batch.tokens.shape[1]].expand_as(starts["embed"])
    coarse = max(1.0, torch.finfo(session.dtype).eps / 1e-5)
    return Trace(
        weights,
        starts,
        [here(streams[index]) for index in readers],
        attention,
        z,
        {layer: here(output) for layer, output in mlp.items()},
        logits,
        coarse,
    )
