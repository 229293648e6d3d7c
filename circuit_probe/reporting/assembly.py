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
from circuit_probe.loading.opening import adapt
from circuit_probe.models.base import Adapter
from circuit_probe.passes.head_scores import HeadScores
from circuit_probe.passes.patterns import Patterns
from circuit_probe.runtime.inputs import prompts_for
from circuit_probe.runtime.session import open_session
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


def report(
    model: Any,
    path: PathLike,
    prompts: Any = None,
    *,
    seed: int = 0,
    prepend_bos: bool = True,
    truncate: bool = False,
    tokenizer: Any = None,
    dtype: Any = "float32",
) -> Path:
    """Write one HTML file that works offline, and return its path.

    Without prompts, it shows attention on one short repeated text and one random repeat.
    """
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{path} must be the name of a file that ends in .html.")
    adapter = adapt(model, tokenizer, dtype)
    if prompts is None:
        read = _default_prompts(adapter, seed, prepend_bos)
    else:
        read = prompts_for(adapter, prompts, prepend_bos=prepend_bos, truncate=truncate)
    common: Any = {"tokenizer": adapter.vocabulary.tokenizer, "dtype": dtype}
    circuit = find_induction_circuit(adapter.model, seed=seed, prepend_bos=prepend_bos, **common)
    sections = _circuit_sections(circuit)

    shown, prompt_note = _fitting(read, len(adapter.all_heads()))
    patterns, scores = Patterns(), HeadScores()
    with open_session(adapter, dtype) as session:
        session.run_passes(shown, [patterns])
        if prompts is not None:
            session.run_passes(read, [scores])
            about = f"The head scores on your {len(read)} prompt(s)."
            sections.append(
                Section("prompt_scores", "Heads on your prompts", about, scores.table())
            )
    try:
        sections.append(_weights_section(adapter, shown, common))
        trigram_note = sections[-1].description
    except UnsupportedModelError as error:
        trigram_note = str(error)

    recordings = [patterns._recording(n) for n in range(len(shown)) if adapter.n_layers]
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


def _default_prompts(adapter: Adapter, seed: int, prepend_bos: bool) -> Prompts:
    seq_len = min(37, adapter.n_ctx or 37)
    options: Any = {"seed": seed, "prepend_bos": prepend_bos}
    ids = prompts_for(adapter, None, n_sequences=1, seq_len=seq_len, **options).ids
    if adapter.vocabulary.tokenizer is not None:
        text = adapter.vocabulary.encode([_TEXT], prepend_bos=prepend_bos)[0][: adapter.n_ctx]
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


def _weights_section(adapter: Adapter, shown: Prompts, options: Any) -> Section:
    vocabulary = adapter.vocabulary
    seen = dict.fromkeys(np.concatenate(shown.ids).tolist())
    tokens = [i for i in seen if i != vocabulary.bos_id and i < vocabulary.n_tokens][:_MAX_SOURCES]
    if not adapter.n_layers:
        if adapter.token_frequencies is not None:
            tokens = adapter.token_frequencies.argsort(descending=True)[:_MAX_SOURCES].tolist()
        about = "With no attention, the model is this table: each token's likeliest successors."
        table = bigrams(adapter.model, tokens or None, top_k=3, **options)
        return Section("bigrams", "Bigrams", about, table)

    about = "Read from the weights: the destination attends to the source, which raises the output."
    if len(adapter.all_heads()) * vocabulary.n_tokens**2 <= _FULL_SEARCH_PAIRS:
        table = skip_trigrams(adapter.model, top_k=_TRIGRAMS_A_HEAD, **options)
    else:
        about += " Only tokens of the prompts shown here were tried as sources."
        table = skip_trigrams(adapter.model, sources=tokens or [0], top_k=1, **options)
        table = table.sort_values(["layer", "head", "score"], ascending=[True, True, False])
        table = table.groupby("label").head(_TRIGRAMS_A_HEAD)
    if "offset" in table:
        about += " Positions are rotary, and the source is taken to be one position back."
    if adapter.n_layers > 1:
        about += " This leaves out all that earlier layers write, so it describes layer 0 best."
    return Section("skip_trigrams", "Skip-trigrams", about, table)
