"""What a write to the residual stream adds to the logits *directly*, through no later layer.

With the last norm's scale held fixed, that is linear in the write. `DirectPath` is this map. It
gives the tokens that a write promotes, and `HeadLogits` each head's part in a repeated token.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.analyses.weights.folding import fold
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import unembedding
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.inputs.prompts.batches import Batch
from circuit_probe.models.hooks.attention import Attention

Streams = Float[Tensor, "row d_model"]
Outputs = Float[Tensor, "batch pos head d_head"]

_COLUMNS = 8192
"""The unembedding is read this many tokens at a time, so that it is never copied whole."""
_NO_RISE = 1e-6
"""A write that raises a logit by less than this does not promote its token."""


class DirectPath:
    """From the stream to the logits. It refuses a model in which that is not linear."""

    def __init__(self, session: Session) -> None:
        self.session, self.end = session, session.once(unembedding)
        self._weight, self._dtype = self.end.affine.weight, session.trial.dtype

    def directions(self, ids: Int[Tensor, "row"]) -> Streams:
        """A write times these, over the norm's scale, is each token's logit minus the mean one."""
        columns = self._weight.T[ids.to(self._weight.device)].to(self._dtype)
        return self.end.norm.centred(self._with_gains(columns - self._mean_column))

    def promoted(self, writes: Streams, count: int) -> list[list[int]]:
        """The tokens whose logits each write raises most above the rest."""
        read = self._with_gains(self.end.norm.centred(writes.to(self._weight.device, self._dtype)))
        real = self._weight[:, : self.session.vocabulary.n_tokens]
        logits = torch.cat([read @ part.to(read) for part in real.split(_COLUMNS, 1)], 1).cpu()
        top = logits.topk(min(count, logits.shape[1]))
        raised = top.values > logits.mean(1, keepdim=True) + _NO_RISE
        return [ids[kept].tolist() for ids, kept in zip(top.indices, raised, strict=True)]

    def _with_gains(self, rows: Streams) -> Streams:
        norm_gain = 1.0 if self.end.norm.gain is None else self.end.norm.gain.to(rows)
        return rows * norm_gain * self.end.gain * self.end.scale

    @cached_property
    def _mean_column(self) -> Float[Tensor, "d_model"]:
        sums = [part.sum(1, dtype=self._dtype) for part in self._weight.split(_COLUMNS, 1)]
        return torch.stack(sums).sum(0) / self._weight.shape[1]


class HeadPath(DirectPath):
    """The same from the heads' outputs. It also refuses a model whose heads cannot be read."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.weights = fold(session)
        self.value_biases: dict[int, Float[Tensor, "head d_head"] | float] = {}
        for index in session.layers(None):
            layer = self.weights.layer(index)
            _ = layer.wiring.output, layer.wiring.after  # Each refuses if it cannot be read.
            self.value_biases[index] = layer.constant_values()


class HeadLogits:
    """What heads add to the next token's logit, `at` some tokens. Run with `hooks`, then ask."""

    def __init__(
        self, path: HeadPath, batch: Batch, at: Bool[Tensor, "batch pos"], layers: list[int]
    ) -> None:
        self._path, self._batch, self._at, self._kept = path, batch, at, Recording()
        sites = [Site("residual", path.session.n_layers)]
        for layer in layers:
            folded = path.weights.layer(layer)
            sites.append(Site("head", layer))
            if folded.wiring.heads.gated:  # The gate is the ratio of a head's output to this.
                sites.append(Site("z", layer))
            if folded.has_sink:  # Attention that goes to no token carries no value bias.
                sites.append(Site("view", layer))
        self.hooks = self._kept.hooks(sites)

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
        path, at = self._path, self._at
        layer, z = path.weights.layer(index), self._here("head", index)
        wiring, outputs = layer.wiring, z[at].flatten(1)
        last_norm = path.end.norm.scale(self._here("residual", path.session.n_layers)[at])
        written = outputs if wiring.heads.after is None else wiring.output(outputs)
        own_norm = wiring.after.scale(written)
        n_counted = at.sum(1, keepdim=True).expand_as(at)[at][:, None]
        directions = path.directions(self._batch.tokens.roll(-1, dims=1)[at]).to(z)
        reader = torch.zeros_like(z)
        scaled = directions / (last_norm * own_norm * n_counted)
        reader[at] = torch.einsum("td,hed->the", scaled, layer.W_O)
        return reader

    def _here(self, kind: str, layer: int) -> Tensor:
        return self._kept[Site(kind, layer)].to(self._at.device, self._path.weights.dtype)
