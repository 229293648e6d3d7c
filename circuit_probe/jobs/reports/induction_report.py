"""The report on a model's induction circuit, with the scores and attention on some prompts."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from circuit_probe.analyses.attribution.token_losses import token_loss_table
from circuit_probe.analyses.heads.head_scores import HeadScores
from circuit_probe.analyses.induction.account import InductionCircuit
from circuit_probe.analyses.induction.discovery import find_induction_circuit
from circuit_probe.analyses.weights.direct_path import bigrams
from circuit_probe.analyses.weights.trigrams import skip_trigrams
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.places.ablation_values import ablator
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.inputs.prompts.containers import list_prompts
from circuit_probe.inputs.prompts.encoding import read_prompts
from circuit_probe.jobs.reports.report_patterns import record, starts_that_fit
from circuit_probe.views.pages.induction_page import SCORES, induction_page
from circuit_probe.views.pages.page_data import ScoredPrompt, Section, start_of

_MOST_LOSSES = 3000  # Tokens whose loss is stored, at about 100 bytes each.
_TRIGRAMS_A_HEAD = 6
_MAX_SOURCES = 48  # The tokens that are tried where trying all would be slow.
_FULL_SEARCH_PAIRS = 2 * 10**9
"""Heads times vocabulary squared. Past this, a search over every source takes minutes."""
_DEFAULT_TEXT = "The wizard Harry Potter met a dragon. The wizard Harry Potter"
_DEFAULT_REPEAT = 37  # Tokens: a BOS and two blocks of 18, short enough to read.
_SCORE_BYTES = 1_800_000  # The share of a report that lists prompts and their scores.


@dataclass
class ReportPrompts:
    prompts: Prompts
    cut: set[int]
    """The indices of those that `truncate` cut to the model's context."""
    own: bool
    """Whether they are the user's, and not the defaults."""


def induction_report(session: Session, prompts: PromptsLike | None) -> str:
    given = _read(session, prompts)
    circuit = find_induction_circuit(session)
    sections: list[Section] = []
    texts = _texts_that_fit(session, given.prompts)
    shown = starts_that_fit(given.prompts.ids[: len(texts)], len(circuit.heads))
    recordings = record(session, replace(given.prompts, ids=shown)) if len(circuit.heads) else []
    scored: list[ScoredPrompt] = []
    if recordings:
        overall, scored = _score(session, given, texts, shown)
        if overall is not None:
            about = f"The head scores on your {len(given.prompts)} prompt(s)."
            sections.append(Section("prompt_scores", "Heads on your prompts", about, overall))
        sections += _token_losses(session, circuit, shown)
    notes = {"prompts": _coverage(given, len(texts), shown)}
    try:
        weights = _weights(session, shown)
        notes["trigrams"] = weights.description
        sections.append(weights)
    except UnsupportedModelError as error:
        notes["trigrams"] = str(error)
    return induction_page(circuit, sections, scored, recordings, notes)


def _read(session: Session, prompts: PromptsLike | None) -> ReportPrompts:
    vocabulary, n_ctx = session.vocabulary, session.n_ctx
    bos = session.options.prepend_bos
    if prompts is None:
        length = min(_DEFAULT_REPEAT, n_ctx or _DEFAULT_REPEAT)
        ids = list(session.with_options(n_sequences=1, seq_len=length).prompts(None).ids)
        if vocabulary.tokenizer is not None:
            (text,) = vocabulary.encode([_DEFAULT_TEXT], prepend_bos=bos)
            ids.insert(0, np.array(text[:n_ctx], np.int32))
        return ReportPrompts(Prompts(ids), set(), own=False)
    items = list_prompts(prompts)
    found, cut = session.own_prompts(items), set()
    if n_ctx is not None and session.options.truncate:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The reading above has given the same warnings.
            longer = read_prompts(items, vocabulary, n_ctx + 1, prepend_bos=bos, truncate=True)
        cut = {index for index, ids in enumerate(longer.ids) if len(ids) > n_ctx}
    return ReportPrompts(found, cut, own=True)


def _texts_that_fit(session: Session, prompts: Prompts) -> list[str]:
    """The texts of as many of the first prompts as the file has room to list, with their scores."""
    vocabulary, room = session.vocabulary, _SCORE_BYTES
    texts: list[str] = []
    for index, ids in enumerate(prompts.ids):
        words = ids[1:] if ids[0] == vocabulary.bos_id else ids
        text = start_of(prompts.texts[index] if prompts.texts else vocabulary.text(words.tolist()))
        room -= len(htmlsafe_json_dumps(text)) + 16 * len(session.all_heads()) + 200
        if room < 0 and texts:
            break
        texts.append(text)
    return texts


def _score(
    session: Session, given: ReportPrompts, texts: Sequence[str], shown: Sequence[Ids]
) -> tuple[pd.DataFrame | None, list[ScoredPrompt]]:
    """The scores over all of a user's prompts, and those of each prompt that is listed."""
    prompts, scores = given.prompts, HeadScores()
    run_passes(session, prompts, [scores])
    overall = scores.table() if given.own else None
    if len(texts) < len(prompts):
        scores.reset()
        run_passes(session, replace(prompts, ids=prompts.ids[: len(texts)]), [scores])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The page says, beside each prompt, why it lacks a score.
        each = scores.table(by_prompt=True)[SCORES].to_numpy().reshape(len(texts), -1, len(SCORES))
    return overall, [
        ScoredPrompt(text, _note(given, index, each[index], shown), each[index])
        for index, text in enumerate(texts)
    ]


def _coverage(given: ReportPrompts, n_listed: int, shown: Sequence[Ids]) -> str:
    """Sentences that say what the report leaves out of the prompts, if anything."""
    total, said = len(given.prompts), []
    if given.cut:
        length = len(given.prompts.ids[min(given.cut)])
        said.append(
            f"{len(given.cut)} of {total} prompt(s) were cut to the model's context of {length} "
            "tokens, and no score covers the rest of them."
        )
    partial = sum(
        len(start) < len(ids) for start, ids in zip(shown, given.prompts.ids, strict=False)
    )
    if partial or len(shown) < total:
        said.append(
            f"To keep this file small, it shows attention on {len(shown)} of {total} prompt(s)"
            + (f", {partial} of them only in part" if partial else "")
            + (f", and lists the first {n_listed}" if n_listed < total else "")
            + ". That changes no score."
        )
    return " ".join(said)


def _note(given: ReportPrompts, index: int, scores: np.ndarray, shown: Sequence[Ids]) -> str:
    length, said = len(given.prompts.ids[index]), []
    lacking = [
        name for name, values in zip(SCORES, scores.T, strict=True) if np.isnan(values).all()
    ]
    if lacking:
        names = " or ".join(name.replace("_", "-") for name in lacking)
        cause = "it is too short" if "previous_token" in lacking else "no token in it repeats"
        said.append(f"No {names} score: {cause}.")
    if index in given.cut:
        said.append(f"Cut to its first {length} tokens.")
    if index < len(shown) and len(shown[index]) < length:
        said.append(f"Attention is shown on {len(shown[index])} of its {length} tokens.")
    return " ".join(said)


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
