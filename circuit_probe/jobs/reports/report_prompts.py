"""The prompts of an induction report: each one's scores, and what was cut from it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from circuit_probe.analyses.heads.head_scores import HeadScores
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.runs.session import Session
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.inputs.prompts.containers import list_prompts
from circuit_probe.inputs.prompts.encoding import read_prompts
from circuit_probe.views.pages.induction_page import SCORES
from circuit_probe.views.pages.page_data import ScoredPrompt, start_of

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


def read(session: Session, prompts: PromptsLike | None) -> ReportPrompts:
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


def texts_that_fit(session: Session, prompts: Prompts) -> list[str]:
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


def score(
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


def coverage(given: ReportPrompts, n_listed: int, shown: Sequence[Ids]) -> str:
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
