"""`cp.report`: run the analyses that the HTML report shows, and write it."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from circuit_probe.data.batches import Prompts
from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.files.atomic import PathLike, write_text
from circuit_probe.induction.discovery import find_induction_circuit
from circuit_probe.passes.head_scores import HeadScores
from circuit_probe.passes.patterns import Patterns
from circuit_probe.runtime.audience import run_passes
from circuit_probe.runtime.entry import analysis
from circuit_probe.runtime.options import TEXT
from circuit_probe.runtime.session import Session
from circuit_probe.viz.pages import Section, report_page
from circuit_probe.weights.direct_path import bigrams
from circuit_probe.weights.trigrams import skip_trigrams

MAX_SHOWN_PROMPTS = 12
MAX_SHOWN_TOKENS = 256

_TEXT = "The wizard Harry Potter met a dragon. The wizard Harry Potter"
_PATTERN_BYTES = 5_500_000
_TRIGRAMS_A_HEAD = 6
_MAX_SOURCES = 48
_FULL_SEARCH_PAIRS = 2 * 10**9
"""Heads times vocabulary squared. Past this, a search over every source takes minutes."""


@analysis("seed", *TEXT, "dtype")
def report(
    session: Session,
    path: PathLike,
    prompts: Any = None,
) -> Path:
    """Write one HTML file that works offline, and return its path.

    Without prompts, it shows attention on one short repeated text and one random repeat.
    """
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{path} must be the name of a file that ends in .html.")
    read = _default_prompts(session) if prompts is None else session.own_prompts(prompts)
    circuit = find_induction_circuit(session)
    sections = _circuit_sections(circuit)

    shown, prompt_note = _fitting(read, len(session.all_heads()))
    patterns, scores = Patterns(), HeadScores()
    run_passes(session, shown, [patterns])
    if prompts is not None:
        run_passes(session, read, [scores])
        about = f"The head scores on your {len(read)} prompt(s)."
        sections.append(Section("prompt_scores", "Heads on your prompts", about, scores.table()))
    try:
        sections.append(_weights_section(session, shown))
        trigram_note = sections[-1].description
    except UnsupportedModelError as error:
        trigram_note = str(error)

    recordings = [patterns._recording(n) for n in range(len(shown)) if session.n_layers]
    filled = [section for section in sections if len(section.table)]
    notes = {"prompts": prompt_note, "trigrams": trigram_note}
    write_text(target, report_page(circuit, circuit._sentences(), filled, recordings, notes))
    return target


def _circuit_sections(circuit: Any) -> list[Section]:
    edges = (
        "key_drop is the fall in induction score when only the keys come from a run without the "
        "source. query_drop, the control, is the same for the queries."
    )
    losses = "Nats a token where induction can know the answer, with heads replaced by their mean."
    joint = "The same falls, with all previous-token heads ablated together."
    return [
        Section("edges", "Edges", edges, circuit.edges),
        Section("losses", "Loss on repeats", losses, circuit.losses.dropna(subset="loss")),
        Section("joint", "Joint ablation", joint, circuit.joint),
        Section("heads", "Heads", "The head scores on repeated random tokens.", circuit.heads),
    ]


def _default_prompts(session: Session) -> Prompts:
    seq_len = min(37, session.n_ctx or 37)
    ids = session.with_options(n_sequences=1, seq_len=seq_len).prompts(None).ids
    if session.vocabulary.tokenizer is not None:
        text = session.vocabulary.encode([_TEXT], prepend_bos=session.options.prepend_bos)[0][
            : session.n_ctx
        ]
        ids.insert(0, np.array(text, dtype=np.int32))
    return Prompts(ids)


def _fitting(prompts: Prompts, n_heads: int) -> tuple[Prompts, str]:
    """As much as keeps the file small. Attention looks back only, so a cut changes no number."""
    # In base 64, a prompt of n tokens takes 4/3 × (n² + 5n) bytes a head, and some overhead.
    room = 0.75 * _PATTERN_BYTES / max(1, n_heads)
    kept: list[np.ndarray] = []
    for ids in prompts.ids[:MAX_SHOWN_PROMPTS]:
        length = min(len(ids), MAX_SHOWN_TOKENS, math.isqrt(max(0, int(room))) - 3)
        if kept and length < min(len(ids), 32):
            break
        kept.append(ids[: max(1, length)])
        room -= length**2 + 5 * length + 50
    cut = sum(len(short) < len(ids) for short, ids in zip(kept, prompts.ids, strict=False))
    note = ""
    if cut or len(kept) < len(prompts):
        note = (
            f"To keep this file small, it shows the first {len(kept)} of {len(prompts)} prompt(s)"
            + (f", {cut} of them only in part" if cut else "")
            + ". The scores cover all of them in full."
        )
    return replace(prompts, ids=kept), note


def _weights_section(session: Session, shown: Prompts) -> Section:
    vocabulary = session.vocabulary
    seen = dict.fromkeys(np.concatenate(shown.ids).tolist())
    tokens = [i for i in seen if i != vocabulary.bos_id and i < vocabulary.n_tokens][:_MAX_SOURCES]
    if not session.n_layers:
        if session.token_frequencies is not None:
            tokens = session.token_frequencies.argsort(descending=True)[:_MAX_SOURCES].tolist()
        about = "With no attention, the model is this table: each token's likeliest successors."
        table = bigrams(session, tokens or None, top_k=3)
        return Section("bigrams", "Bigrams", about, table)

    about = "Read from the weights: the destination attends to the source, which raises the output."
    if len(session.all_heads()) * vocabulary.n_tokens**2 <= _FULL_SEARCH_PAIRS:
        table = skip_trigrams(session, top_k=_TRIGRAMS_A_HEAD)
    else:
        about += " Only tokens of the prompts shown here were tried as sources."
        table = skip_trigrams(session, sources=tokens or [0], top_k=1)
        table = table.sort_values(["layer", "head", "score"], ascending=[True, True, False])
        table = table.groupby("label").head(_TRIGRAMS_A_HEAD)
    if "offset" in table:
        about += " Positions are rotary, and the source is taken to be one position back."
    if session.n_layers > 1:
        about += " This leaves out all that earlier layers write, so it describes layer 0 best."
    return Section("skip_trigrams", "Skip-trigrams", about, table)
