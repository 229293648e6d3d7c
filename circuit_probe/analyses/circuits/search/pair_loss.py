"""How far a circuit's outputs are from the model's, without computing every logit."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.circuits.edges.edge_graph import Graph, StreamRows, kl_divergence
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.models.anatomy.read_weights import Affine

LIKELY_TOKENS = 2048
"""Only so many logits of a batch are computed. They hold nearly all probability."""


class PairLoss:
    """How far one batch's outputs are from its clean ones, as a function of the final stream."""

    def __init__(self, graph: Graph, batch: PairBatch) -> None:
        self._graph, self._metric, self._kind = graph, batch.metric, batch.paired.ids.metric
        reads, self._ids = batch.flat(batch.read_at), None
        clean, corrupt = (graph.rows(x.at[graph.last], reads) for x in (batch.clean, batch.corrupt))
        self._clean, self._clean_metric = clean, batch.clean.metric.to(clean)
        # A user's own metric may read any logit.
        if callable(self._kind) or len(graph.readout.affine.bias) <= 2 * LIKELY_TOKENS:
            return
        blocks = torch.cat([clean, corrupt]).split(64)
        chances = torch.stack([graph.readout.logits(x).softmax(1).amax(0) for x in blocks]).amax(0)
        chances[batch.metric.ids] = 2  # Above any probability, so that these are always kept.
        self._ids = chances.topk(max(LIKELY_TOKENS, int((chances == 2).sum()))).indices
        self._metric = copy.copy(batch.metric)
        """The same metric, of the likely logits followed by one for all the rest."""
        slots = torch.zeros_like(chances, dtype=torch.long)
        slots[self._ids] = torch.arange(len(self._ids), device=slots.device)
        self._metric.ids = slots[batch.metric.ids]
        self._logits = torch.cat([self._gathered(graph.readout.logits(x)) for x in clean.split(64)])

    def __call__(self, final: StreamRows) -> tuple[Float[Tensor, "pair"], Float[Tensor, "pair"]]:
        """The metric minus its clean value, and the KL divergence from the clean prediction."""
        copies, graph, readout = len(final) // len(self._clean), self._graph, self._graph.readout
        clean_metric = self._clean_metric.repeat(copies)
        if self._ids is None:
            error = graph.measure(self._metric, final) - clean_metric
            return error, graph.divergence(self._metric, self._clean, final)
        weight, bias = readout.affine.weight.T, readout.affine.bias
        few = Affine(weight[self._ids.to(weight.device)].T, bias[self._ids.to(bias.device)])
        clean, likely = self._logits.repeat(copies, 1), replace(readout, affine=few).logits(final)
        # All other logits move together, as the less likely of these do.
        shift = (likely - clean[:, :-1])[:, -LIKELY_TOKENS // 2 :].mean(1, keepdim=True)
        logits = torch.cat([likely, clean[:, -1:] + shift], 1)
        kl = self._metric.per_pair(kl_divergence(clean, logits))
        return -kl if self._kind == "kl" else self._metric(logits) - clean_metric, kl

    def _gathered(self, logits: Float[Tensor, "read d_vocab"]) -> Float[Tensor, "read likely+1"]:
        assert self._ids is not None
        rest = logits.index_fill(1, self._ids, -torch.inf).logsumexp(1, keepdim=True)
        return torch.cat([logits[:, self._ids], rest], 1)
