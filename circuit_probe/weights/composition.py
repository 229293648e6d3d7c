"""How strongly each head's queries, keys and values read what each earlier head writes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.progress import track
from circuit_probe.runtime.entry import analysis
from circuit_probe.runtime.session import Session
from circuit_probe.tables import head_columns, make_table
from circuit_probe.weights.algebra import all_products, eigenvalue_positivity, frobenius, reduced
from circuit_probe.weights.folding import FoldedLayer, FoldedWeights, Reads, fold

KINDS = ("Q", "K", "V")

PairScores = Float[Tensor, "source head"]
Chosen = Sequence[int] | slice


@analysis("dtype")
def composition_scores(session: Session, *, induction_term: bool = True) -> pd.DataFrame:
    """`‖A B‖ / (‖A‖ ‖B‖)` for each pair of heads and each kind, against random matrices.

    The K rows also have `induction_term`, which takes most of the time; turn it off for NaN.
    """
    weights = fold(session)
    composer, layers = Composer(weights), session.layers(None)
    heads = session.all_heads()
    pairs, scores, terms = [np.zeros((2, 0), int)], [torch.zeros(0)], [torch.zeros(0)]
    for index in track(layers[1:], "Reading composition"):
        layer, first = weights.layer(index), layers.index(index) * session.n_heads
        by_kind = torch.stack([composer.scores(index, layer, kind) for kind in KINDS], dim=-1)
        term = torch.full_like(by_kind, torch.nan)
        if induction_term:
            term[..., 1] = composer.induction_terms(index, layer)
        pairs.append(np.mgrid[:first, first : first + session.n_heads].reshape(2, -1))
        scores.append(by_kind.flatten())
        terms.append(term.flatten())

    source, target = np.concatenate(pairs, axis=1).repeat(len(KINDS), axis=1)
    score, baseline = torch.cat(scores).double(), weights.d_model**-0.5
    columns = {
        **{name: values[source] for name, values in head_columns(heads, "source_").items()},
        **{name: values[target] for name, values in head_columns(heads).items()},
        "kind": np.resize(np.array(KINDS, dtype=object), len(score)),
        "score": score,
        "baseline": np.full(len(score), baseline),
        "excess": score - baseline,
        "induction_term": torch.cat(terms),
    }
    return make_table(columns, weights.attrs(induction_term=induction_term))


class Composer:
    """Scores a layer's heads against every head before it, in the order of `all_heads`."""

    def __init__(self, weights: FoldedWeights) -> None:
        self._weights = weights
        self._writes: dict[int, Reads] = {}
        self._shifts: dict[int, tuple[Reads, Reads]] = {}

    def scores(
        self, index: int, layer: FoldedLayer, kind: str, heads: Chosen = slice(None)
    ) -> PairScores:
        factors = {
            "Q": (layer.W_Q, layer.W_K),
            "K": (layer.W_K, layer.W_Q),
            "V": (layer.W_V, layer.W_O.mT),
        }
        reads = _unit(reduced(*(factor[heads] for factor in factors[kind])))
        reads = reads.transpose(0, 1).contiguous().transpose(0, 1)  # Or each product would copy it.
        found = [
            frobenius(all_products(self._written(source), reads)) for source in self._before(index)
        ]
        return torch.cat(found).cpu()

    def induction_terms(
        self, index: int, layer: FoldedLayer, heads: Chosen = slice(None)
    ) -> PairScores:
        """`Σλ / Σ|λ|` of `W_E W_QK² W_OV¹ᵀ W_Eᵀ`: does the shifted key match the same token?"""
        found = []
        for source in self._before(index):
            writes, embeds = self._shift(source)
            into_keys = all_products(writes, layer.W_K[heads])
            found.append(
                eigenvalue_positivity(into_keys.mT @ all_products(embeds, layer.W_Q[heads]))
            )
        return torch.cat(found)

    def _before(self, index: int) -> list[int]:
        return [layer for layer in self._weights.session.layers(None) if layer < index]

    def _written(self, index: int) -> Reads:
        if index not in self._writes:
            layer = self._weights.layer(index)
            self._writes[index] = _unit(reduced(layer.W_O.mT, layer.W_V)).mT.contiguous().mT
        return self._writes[index]

    def _shift(self, index: int) -> tuple[Reads, Reads]:
        if index not in self._shifts:
            layer = self._weights.layer(index)
            self._shifts[index] = (layer.W_O.mT, self._gram @ layer.W_V)
        return self._shifts[index]

    @cached_property
    def _gram(self) -> Float[Tensor, "d_model d_model"]:
        return self._weights.W_E.T @ self._weights.W_E


def _unit(factors: Reads) -> Reads:
    return factors / frobenius(factors)[:, None, None]
