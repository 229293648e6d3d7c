"""Skip-trigrams, "source … destination → output": what one head's QK and OV circuits say together.

Both circuits are as large as the vocabulary squared. They stay as thin factors, and are multiplied
out a block at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.weights.folding import FoldedWeights, fold
from circuit_probe.analyses.weights.token_tables import BLOCK_ELEMENTS, check_rows, token_columns
from circuit_probe.argument_types import TokenLike
from circuit_probe.engine.options import TokenTableOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import InputError, check_integer
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.labels import HeadsLike, by_layer
from circuit_probe.progress import Bar
from circuit_probe.tables import head_columns, make_table

FREQUENCY_POWER = 0.1
"""Without some weight on frequency, rare tokens fill the table."""

_TILE = 512
"""A square of this side fits a CPU's cache."""

Frequencies: TypeAlias = (
    Sequence[float] | np.ndarray | Tensor | Mapping[int, float] | Mapping[str, float]
)
Factor = Float[Tensor, "token d_head"]


@analysis
def skip_trigrams(
    model: Model,
    heads: HeadsLike | None = None,
    *,
    sources: TokenLike | Iterable[TokenLike] | None = None,
    top_k: int = 10,
    frequencies: Frequencies | None = None,
    offset: int = 1,
    **options: Unpack[TokenTableOptions],
) -> pd.DataFrame:
    """Read each head's strongest skip-trigrams, "source … destination → output".

    In one, the destination token attends to the source token, which raises the output's logit.
    Earlier layers are left out, so this describes layer 0 best.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        heads: The heads to read. All, if left out.
        sources: Give the `top_k` triples of each of these tokens. If left out, give each head's
            `top_k` sources, with one triple each.
        top_k: See `sources`.
        frequencies: A count for each id, or a mapping from tokens to counts. Common tokens rank
            higher. The toys know their own.
        offset: The distance from source to destination. It matters only with rotary positions.
        **options: `tokenizer` and `dtype`.

    Returns:
        A row for each triple: the head, `source`, `destination` and `output`; `qk`, the attention
        score beyond that on BOS; `ov`, the rise in the logit; and `score`, their product weighted
        by frequency. With rotary positions, `offset` too.

    Example:
        >>> cp.skip_trigrams("toy-1l", "L0H6", sources=" try", top_k=1)["output"].item()
        ' except'
    """
    session = open_session(model, **options)
    weights = fold(session)
    vocabulary, chosen = session.vocabulary, session.heads(heads)
    k = min(check_integer("top_k", top_k), vocabulary.n_tokens)
    given = None if sources is None else torch.tensor(vocabulary.single_ids(sources))
    check_rows(len(chosen) * k * (1 if given is None else len(given)))
    offset = weights.check_offset(offset)
    frequencies = session.token_frequencies if frequencies is None else frequencies
    prior = _prior(frequencies, vocabulary).to(weights.dtype).to(session.device)
    if given is not None and given.max() >= len(prior):
        raise InputError(f"The id {int(given.max())} is no token: they end at {len(prior) - 1}.")

    owners, found = [], [[torch.zeros(0).long()] * 3 + [torch.zeros(0)] * 3]
    with Bar("Reading skip-trigrams", len(chosen)) as bar:
        for layer, indices in by_layer(chosen).items():
            for head, factors in _factors(weights, layer, indices, offset):
                circuit = _HeadCircuits(prior, *factors)
                if given is None:
                    triples = circuit.triples(circuit.best_sources(k), 1)
                else:
                    triples = circuit.triples(given.to(session.device), k)
                found.append([part.cpu() for part in triples])
                owners += [(layer, head)] * len(triples[0])
                bar.advance()
    source, destination, output, qk, ov, score = map(torch.cat, zip(*found, strict=True))
    columns = {
        **head_columns(owners),
        **token_columns("source", source, vocabulary),
        **token_columns("destination", destination, vocabulary),
        **token_columns("output", output, vocabulary),
        **{"qk": qk, "ov": ov, "score": score},
    }
    rotary = any(each.rotary for each in weights.geometries.values())
    if rotary:
        columns["offset"] = np.full(len(score), offset)
    attrs = weights.attrs(
        top_k=k, offset=offset if rotary else None, frequencies=frequencies is not None
    )
    return make_table(columns, attrs)


def _factors(
    weights: FoldedWeights, index: int, heads: list[int], offset: int
) -> Iterator[tuple[int, tuple[Factor, Factor, Factor, Factor]]]:
    """For each head, `qk = queries keysᵀ` and `ov = values outputsᵀ`, over the real tokens."""
    vocabulary, layer = weights.session.vocabulary, weights.layer(index)
    n, bos = vocabulary.n_tokens, vocabulary.bos_id
    tokens = weights.normalized_tokens(layer.wiring.norm)
    turned, scale = layer.geometry.turned, layer.geometry.scale
    for head in heads:
        queries = turned(tokens[:n] @ layer.W_Q[head] + layer.b_Q[head], 0, offset) * scale
        keys = turned(tokens @ layer.W_K[head], 1, 0)
        keys = keys[:n] - (keys[:n].mean(0) if bos is None else keys[bos])
        outputs = (layer.W_O[head] @ weights.unembed.W_U[:, :n]).T
        yield head, (queries, keys, tokens[:n] @ layer.W_V[head], outputs)


class _HeadCircuits:
    """One head's QK and OV circuits as factors, with `prior`, each token's weight in a score."""

    def __init__(
        self, prior: Tensor, queries: Factor, keys: Factor, values: Factor, outputs: Factor
    ) -> None:
        self.queries, self.keys, self.values, self.outputs = queries, keys, values, outputs
        self.prior, self.weighted_queries = prior, queries * prior[:, None]

    def best_sources(self, k: int) -> Int[Tensor, "k"]:
        """The score is a product, so a source's best is its best `qk` times its best `ov`."""
        qk = _row_maxima(self.keys, self.weighted_queries)
        ov = _row_maxima(self.values, self.outputs)
        scores, best = (qk * ov * self.prior).topk(k)
        return best[scores > 0]

    def triples(self, sources: Int[Tensor, "source"], k: int) -> list[Tensor]:
        """Each source's `k` best triples, among those with positive `qk` and `ov`."""
        # The i-th destination with the j-th output can be in the top k only if i × j ≤ k.
        per_rank = k // torch.arange(1, k + 1, device=sources.device)
        i = torch.repeat_interleave(per_rank)
        j = torch.arange(len(i), device=i.device) - (per_rank.cumsum(0) - per_rank)[i]
        found = []
        for block in sources.split(max(1, BLOCK_ELEMENTS // max(len(i), len(self.keys)))):
            weighted, destinations = (self.keys[block] @ self.weighted_queries.T).topk(k)
            ov, outputs = (self.values[block] @ self.outputs.T).topk(k)
            strength, best = (weighted.clamp(min=0)[:, i] * ov.clamp(min=0)[:, j]).topk(k)
            destination = destinations.gather(1, i[best])
            qk = weighted.gather(1, i[best]) / self.prior[destination]
            triple = block[:, None].expand_as(best), destination, outputs.gather(1, j[best])
            numbers = qk, ov.gather(1, j[best]), strength * self.prior[block, None]
            found.append([part[strength > 0] for part in (*triple, *numbers)])
        return [torch.cat(part) for part in zip(*found, strict=True)]


def _row_maxima(left: Factor, right: Factor) -> Float[Tensor, "token"]:
    """The largest entry of each row of `left rightᵀ`, or 0, in tiles that fit the cache."""
    size = _TILE if left.device.type == "cpu" else 16 * _TILE
    tiles = [tile.T for tile in right.contiguous().split(size)]
    maxima = []
    for rows in left.split(size):
        maxima.append(torch.stack([(rows @ tile).amax(1) for tile in tiles]).amax(0))
    return torch.cat(maxima).clamp(min=0)


def _prior(frequencies: Frequencies | None, vocabulary: Vocabulary) -> Float[Tensor, "token"]:
    """Each token's share of the text, to the power `FREQUENCY_POWER`."""
    n = vocabulary.n_tokens
    if frequencies is None:
        return torch.ones(n)
    try:
        if isinstance(frequencies, Mapping | pd.Series):
            counts = torch.zeros(n, dtype=torch.float64)
            for token, count in frequencies.items():
                counts[vocabulary.single_id(token)] += count
        else:
            counts = torch.as_tensor(frequencies).cpu().double()
    except (TypeError, RuntimeError, IndexError) as error:
        raise InputError(f"frequencies must be numbers: {error}") from error
    fits = counts.shape in ((n,), (vocabulary.size,))
    if not (fits and counts.isfinite().all() and counts.min() >= 0 and counts.sum() > 0):
        raise InputError(
            f"frequencies (shape {tuple(counts.shape)}) must hold a count of 0 or more for each "
            f"of the {n} ids, or map tokens to counts."
        )
    return (counts / counts.sum())[:n] ** FREQUENCY_POWER
