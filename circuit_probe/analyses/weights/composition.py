"""How strongly each head's queries, keys and values read what each earlier head writes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.weights.algebra import (
    all_products,
    eigenvalue_positivity,
    frobenius,
    gram,
    qr,
    reduced,
    unit_norm,
)
from circuit_probe.analyses.weights.folding import FoldedLayer, FoldedWeights, Reads, fold
from circuit_probe.engine.options import WeightOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.progress import track
from circuit_probe.tables import head_columns, make_table

KINDS = ("Q", "K", "V")
_ROUNDING = 1e-6
"""A product this small beside its factors is rounding error, and its eigenvalues mean nothing."""

PairScores = Float[Tensor, "source head"]


@analysis
def composition_scores(
    model: Model, *, induction_term: bool = True, **options: Unpack[WeightOptions]
) -> pd.DataFrame:
    """Measure how strongly each head's queries, keys and values read each earlier head's write.

    The score is `‖A B‖ / (‖A‖ ‖B‖)`, where `A` is the earlier head's `W_OV`, and `B` is the later
    head's `W_QK`, its transpose, or its `W_OV`.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        induction_term: Whether to fill that column, which takes most of the time.
        **options: `dtype`.

    Returns:
        A row for each earlier head (`source_label`), later head (`label`) and `kind`: Q, K or V.
        `baseline` is the `score` of random matrices, and `excess` is the difference. On the K
        rows, an `induction_term` near 1 means that a query matches the key to which the earlier
        head moved the same token.

    Example:
        >>> keys = cp.composition_scores("toy-2l").query("kind == 'K' and label == 'L1H2'")
        >>> keys.nlargest(1, "score")["source_label"].item()
        'L0H5'
    """
    session = open_session(model, **options)
    weights = fold(session)
    composer, layers = Composer(weights), session.layers(None)
    heads = session.all_heads()
    pairs, scores, terms = [np.zeros((2, 0), int)], [torch.zeros(0)], [torch.zeros(0)]
    for index in track(layers[1:], "Reading composition"):
        layer, first = weights.layer(index), layers.index(index) * session.n_heads
        by_kind, term = torch.full((2, first, session.n_heads, 3), torch.nan, dtype=weights.dtype)
        for place, kind in enumerate(KINDS):
            if kind == "K" and induction_term:
                by_kind[..., place], term[..., place] = composer.key_scores_and_terms(index, layer)
            else:
                by_kind[..., place] = composer.scores(index, layer, kind)
        pairs.append(np.mgrid[:first, first : first + session.n_heads].reshape(2, -1))
        scores.append(by_kind.flatten())
        terms.append(term.flatten())

    source, target = np.concatenate(pairs, axis=1).repeat(len(KINDS), axis=1)
    score, baseline = torch.cat(scores).double(), session.stream.embedded.shape[-1] ** -0.5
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
        self._moves: dict[int, tuple[Reads, Reads]] = {}

    def scores(self, index: int, layer: FoldedLayer, kind: str) -> PairScores:
        """The composition score of each earlier head into this kind of input of each head."""
        factors = {
            "Q": (layer.W_Q, layer.W_K),
            "K": (layer.W_K, layer.W_Q),
            "V": (layer.W_V, layer.W_O.mT),
        }
        reads = _packed(unit_norm(reduced(*factors[kind])))
        found = [
            frobenius(all_products(self._written(source), reads)) for source in self._before(index)
        ]
        return torch.cat(found).cpu()

    def key_scores_and_terms(
        self, index: int, layer: FoldedLayer, heads: Sequence[int] | slice = slice(None)
    ) -> tuple[PairScores, PairScores]:
        """K-composition, and the induction term: `Σλ / Σ|λ|` of `W_E W_QK² W_OV¹ᵀ W_Eᵀ`.

        That matrix is as large as the vocabulary squared, but `A B` and `B A` share their nonzero
        eigenvalues. Factor the earlier `W_V¹` and the later `W_Q²` as orthogonal × triangular. The
        triangular parts give `into_keys`, whose norm is the score. The orthogonal parts, through
        `W_Eᵀ W_E`, give `into_queries`. Their product is small, and has those eigenvalues.
        """
        queries, triangle = qr(layer.W_Q[heads])
        queries, keys = _packed(queries), _packed(unit_norm(layer.W_K[heads] @ triangle.mT))
        scores, terms = [], []
        for source in self._before(index):
            writes, embeds = self._moved(source)
            into_keys, into_queries = all_products(writes, keys), all_products(embeds, queries)
            scores.append(frobenius(into_keys))
            square = into_keys.mT @ into_queries
            real = frobenius(square) > _ROUNDING * scores[-1] * frobenius(into_queries)
            terms.append(eigenvalue_positivity(square.where(real[..., None, None], 0)))
        return torch.cat(scores).cpu(), torch.cat(terms)

    def _before(self, index: int) -> list[int]:
        return [layer for layer in self._weights.session.layers(None) if layer < index]

    def _written(self, index: int) -> Reads:
        if index not in self._writes:
            layer = self._weights.layer(index)
            self._writes[index] = unit_norm(reduced(layer.W_O.mT, layer.W_V)).mT.contiguous().mT
        return self._writes[index]

    def _moved(self, index: int) -> tuple[Reads, Reads]:
        """An earlier layer's two factors: what its heads write, and which tokens they read."""
        if index not in self._moves:
            layer = self._weights.layer(index)
            values, triangle = qr(layer.W_V)
            self._moves[index] = (unit_norm((triangle @ layer.W_O).mT), (values.mT @ self._gram).mT)
        return self._moves[index]

    @cached_property
    def _gram(self) -> Float[Tensor, "d_model d_model"]:
        return gram(self._weights.W_E)


def _packed(reads: Reads) -> Reads:
    """Laid out so that `all_products` need not copy it each time."""
    return reads.transpose(0, 1).contiguous().transpose(0, 1)
