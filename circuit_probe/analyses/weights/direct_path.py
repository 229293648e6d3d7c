"""Bigrams: what the embedding says of the next token, with no attention."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd
import torch
from typing_extensions import Unpack

from circuit_probe.analyses.weights.folding import fold
from circuit_probe.analyses.weights.token_tables import BLOCK_ELEMENTS, check_rows, token_columns
from circuit_probe.argument_types import TokenLike
from circuit_probe.engine.options import TokenTableOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import check_integer
from circuit_probe.progress import track
from circuit_probe.tables import make_table


@analysis
def bigrams(
    model: Model,
    tokens: TokenLike | Iterable[TokenLike] | None = None,
    *,
    top_k: int = 10,
    **options: Unpack[TokenTableOptions],
) -> pd.DataFrame:
    """Read which tokens follow each token on the direct path, from embedding to unembedding.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        tokens: The tokens to look up. The whole vocabulary, if left out.
        top_k: How many next tokens to give for each.
        **options: `tokenizer` and `dtype`.

    Returns:
        `token`, `next_token`, its centred `logit` and its `probability`, likeliest first.

    Example:
        >>> cp.bigrams("toy-0l", " is", top_k=2)["next_token"].tolist()
        [' not', ' None']
    """
    session = open_session(model, **options)
    weights = fold(session)
    vocabulary = session.vocabulary
    n = vocabulary.n_tokens
    ids = torch.tensor(range(n) if tokens is None else vocabulary.single_ids(tokens))
    k = min(check_integer("top_k", top_k), n)
    check_rows(len(ids) * k)
    embedded = weights.normalized_tokens(weights.final.norm)
    found = []
    for block in track(ids.split(max(1, BLOCK_ELEMENTS // vocabulary.size)), "Reading bigrams"):
        logits = weights.logits(embedded[block])
        best = logits[:, :n].topk(k)
        found.append((best.indices, best.values, logits.softmax(1).gather(1, best.indices)))
    following, logit, probability = (torch.cat(part).flatten() for part in zip(*found, strict=True))
    columns = {
        **token_columns("token", ids.repeat_interleave(k), vocabulary),
        **token_columns("next_token", following, vocabulary),
        "logit": logit,
        "probability": probability,
    }
    return make_table(columns, weights.attrs(top_k=k))
