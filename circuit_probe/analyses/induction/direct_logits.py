"""What each head adds directly to the logit of the token that induction predicts."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.analyses.weights.folding import fold
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.inputs.prompts.batches import Batch
from circuit_probe.models.hooks.attention import Attention
from circuit_probe.models.hooks.attention_hooks import Hook

Outputs = Float[Tensor, "batch pos head d_head"]


class DirectPath:
    """The weights from heads' outputs to the logits. Refuses a model where they are not linear."""

    def __init__(self, session: Session) -> None:
        self.session, self.weights = session, fold(session)
        self.value_biases: dict[int, Float[Tensor, "head d_head"] | float] = {}
        for index in session.layers(None):
            layer = self.weights.layer(index)
            _ = layer.wiring.output, layer.wiring.after  # Each refuses if it cannot be read.
            self.value_biases[index] = layer.constant_values()


class DirectLogits:
    """The direct logits of one batch of repeats. Run the batch with `hooks`, and then ask."""

    def __init__(
        self, path: DirectPath, batch: Batch, at: Bool[Tensor, "batch pos"], layers: list[int]
    ) -> None:
        self._path, self._batch, self._at, self._kept = path, batch, at, Recording()
        sites = [Site("residual", path.session.n_layers)]
        for layer in layers:
            folded = path.weights.layer(layer)
            sites += [Site("head", layer), *[Site("z", layer)] * folded.wiring.heads.gated]
            if folded.has_sink:
                sites.append(Site("view", layer))
        self.hooks: list[tuple[Site, Hook]] = self._kept.hooks(sites)

    def of_heads(self, layer: int) -> Float[np.ndarray, "batch head"]:
        """Each head's mean direct logit. As in `attribute_logits`, its value bias is left out."""
        bias = self._path.value_biases[layer]
        if (view := self._kept.get(Site("view", layer))) is not None:
            bias = view.pattern().sum(3).mT[..., None].to(self._at.device) * bias
        shares = (self._here("head", layer) - bias) * self._reader(layer)
        return shares.sum((1, 3)).cpu().double().numpy()

    def value_reader(self, layer: int, heads: list[int], attention: Attention) -> Outputs:
        """With the pattern held, these heads' direct logits are their values times this."""
        reader = self._reader(layer)
        if Site("z", layer) in self._kept:
            reader *= (self._here("head", layer) / self._here("z", layer)).nan_to_num(0, 0, 0)
        pattern = attention.of_heads(heads).pattern().to(reader)
        return torch.einsum("bhqk,bqhe->bkhe", pattern, reader[:, :, heads])

    def _reader(self, index: int) -> Outputs:
        """The vectors whose products with the heads' outputs sum to their mean direct logits."""
        weights, at = self._path.weights, self._at
        layer, z = weights.layer(index), self._here("head", index)
        wiring, chosen = layer.wiring, z[at].flatten(1)
        scale = weights.final.norm.scale(self._here("residual", weights.session.n_layers)[at])
        scale *= wiring.after.scale(chosen if wiring.heads.after is None else wiring.output(chosen))
        scale *= at.sum(1, keepdim=True).expand_as(at)[at][:, None]
        direction = weights.unembed.W_U.T[self._batch.tokens.roll(-1, dims=1)[at]] / scale
        reader = torch.zeros_like(z)
        reader[at] = torch.einsum("td,hed->the", direction, layer.W_O)
        return reader

    def _here(self, kind: str, layer: int) -> Tensor:
        return self._kept[Site(kind, layer)].to(self._at.device, self._path.weights.dtype)
