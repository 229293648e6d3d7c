"""The report on a model's induction circuit."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from circuit_probe.analyses.attribution.token_losses import token_loss_table
from circuit_probe.analyses.induction.account import InductionCircuit
from circuit_probe.analyses.induction.discovery import find_induction_circuit
from circuit_probe.analyses.weights.direct_path import bigrams
from circuit_probe.analyses.weights.trigrams import skip_trigrams
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.places.ablation_values import ablator
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.jobs.reports import report_prompts as listing
from circuit_probe.jobs.reports.report_patterns import record, starts_that_fit
from circuit_probe.views.pages.induction_page import induction_page
from circuit_probe.views.pages.page_data import ScoredPrompt, Section

_MOST_LOSSES = 3000  # Tokens whose loss is stored, at about 100 bytes each.
_TRIGRAMS_A_HEAD = 6
_MAX_SOURCES = 48  # The tokens that are tried where trying all would be slow.
_FULL_SEARCH_PAIRS = 2 * 10**9
"""Heads times vocabulary squared. Past this, a search over every source takes minutes."""


def induction_report(session: Session, prompts: PromptsLike | None) -> str:
    given = listing.read(session, prompts)
    circuit = find_induction_circuit(session)
    sections: list[Section] = []
    texts = listing.texts_that_fit(session, given.prompts)
    shown = starts_that_fit(given.prompts.ids[: len(texts)], len(circuit.heads))
    recordings = record(session, replace(given.prompts, ids=shown)) if len(circuit.heads) else []
    scored: list[ScoredPrompt] = []
    if recordings:
        overall, scored = listing.score(session, given, texts, shown)
        if overall is not None:
            about = f"The head scores on your {len(given.prompts)} prompt(s)."
            sections.append(Section("prompt_scores", "Heads on your prompts", about, overall))
        sections += _token_losses(session, circuit, shown)
    notes = {"prompts": listing.coverage(given, len(texts), shown)}
    try:
        weights = _weights(session, shown)
        notes["trigrams"] = weights.description
        sections.append(weights)
    except UnsupportedModelError as error:
        notes["trigrams"] = str(error)
    return induction_page(circuit, sections, scored, recordings, notes)


def _token_losses(session: Session, circuit: InductionCircuit, shown: list[Ids]) -> list[Section]:
    count = int((np.cumsum([len(ids) for ids in shown]) <= _MOST_LOSSES).sum())
    if not any(len(ids) > 1 for ids in shown[:count]):
        return []
    heads = circuit.heads.loc[circuit.heads["role"] == "induction", "label"].tolist()
    read = Prompts(shown[:count])
    table = token_loss_table(session, read, *ablator(session, heads or None, "mean", None, read))
    about = f"Nats in predicting next_token, on the part shown of the first {count} prompt(s)."
    if heads:
        about += " The ablation replaces all induction heads by their mean over those."
    return [Section("token_losses", "Loss by token", about, table)]


def _weights(session: Session, shown: list[Ids]) -> Section:
    """What is read from the weights: skip-trigrams, or with no attention, bigrams."""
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
