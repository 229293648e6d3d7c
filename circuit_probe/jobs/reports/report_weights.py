"""What a report reads from the weights: skip-trigrams, or with no attention, bigrams."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from circuit_probe.analyses.weights.direct_path import bigrams
from circuit_probe.analyses.weights.trigrams import skip_trigrams
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.inputs.prompts.batches import Ids
from circuit_probe.views.pages.page_data import Section

_TRIGRAMS_A_HEAD = 6
_MAX_SOURCES = 48  # The tokens that are tried where trying all would be slow.
_FULL_SEARCH_PAIRS = 2 * 10**9
"""Heads times vocabulary squared. Past this, a search over every source takes minutes."""


def weights_section(session: Session, shown: Sequence[Ids]) -> Section:
    vocabulary = session.vocabulary
    seen = dict.fromkeys(np.concatenate(shown).tolist())
    tokens = [i for i in seen if i != vocabulary.bos_id and i < vocabulary.n_tokens]
    if not session.all_heads():
        if session.token_frequencies is not None:
            tokens = session.token_frequencies.argsort(descending=True).tolist()
        table = bigrams(session, tokens[:_MAX_SOURCES] or None, top_k=3)
        about = (
            "With no attention, the model is this table: each token's likeliest successors. It "
            f"has {table['token_id'].nunique()} of the {vocabulary.n_tokens:,} tokens."
        )
        return Section("bigrams", "Bigrams", about, table)

    heads = [head for head in session.all_heads() if head.layer == 0]
    if not heads:
        raise UnsupportedModelError("Skip-trigrams are read in layer 0, which has no attention.")
    about = "Read from the weights: the destination attends to the source, which raises the output."
    if len(heads) * vocabulary.n_tokens**2 <= _FULL_SEARCH_PAIRS:
        table = skip_trigrams(session, heads, top_k=_TRIGRAMS_A_HEAD)
    else:
        sources = tokens[:_MAX_SOURCES] or [0]
        about += (
            f" Of the {vocabulary.n_tokens:,} tokens, only the first {len(sources)} different ones "
            "in the prompts were tried as sources; cp.skip_trigrams tries all."
        )
        table = skip_trigrams(session, heads, sources=sources, top_k=1)
        table = table.sort_values(["head", "score"], ascending=[True, False])
        table = table.groupby("label").head(_TRIGRAMS_A_HEAD)
    if "offset" in table:
        about += " Positions are rotary, and the source is taken to be one position back."
    return Section("skip_trigrams", "Skip-trigrams of layer 0", about, table)
