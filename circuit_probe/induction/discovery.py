"""`cp.find_induction_circuit`: pick heads by their scores, then test them on fresh sequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.data.heads import Head, by_layer
from circuit_probe.errors import UnsupportedModelError, check_integer, check_number
from circuit_probe.induction.account import InductionCircuit
from circuit_probe.induction.verification import Trial, run_trials
from circuit_probe.passes.head_scores import HeadScores
from circuit_probe.passes.replacements import Means
from circuit_probe.runtime.audience import run_passes
from circuit_probe.runtime.entry import analysis
from circuit_probe.runtime.losses import (
    require_loss,
)
from circuit_probe.runtime.options import COMPUTE, REPEATS
from circuit_probe.runtime.session import Session
from circuit_probe.tables import head_columns, make_table, mean_and_sem
from circuit_probe.weights.composition import Composer
from circuit_probe.weights.copying import copying_table
from circuit_probe.weights.folding import fold

STANDARD_ERRORS = 3
KEY_TO_QUERY_RATIO = 2
SOURCES_PER_HEAD = 2

Evidence = dict[Head, dict[Head, tuple[float, float]]]
"""For each induction head and each earlier head, K-composition and the induction term."""


@analysis(*REPEATS, "prepend_bos", "tokenizer", *COMPUTE, n_sequences=32)
def find_induction_circuit(
    session: Session,
    *,
    min_score: float = 0.3,
    min_drop: float = 0.05,
    max_sources: int = 16,
) -> InductionCircuit:
    """Which heads do induction, which heads feed them, and the ablations that show it."""
    thresholds = {
        "min_score": check_number("min_score", min_score, 0, 1),
        "min_drop": check_number("min_drop", min_drop, 0, 1),
        "max_sources": check_integer("max_sources", max_sources, low=0),
    }
    n, seed = (
        check_integer(
            "n_sequences",
            32 if session.options.n_sequences is None else session.options.n_sequences,
            low=2,
        ),
        session.options.seed,
    )
    session.require_logits()
    drawn = session.with_options(n_sequences=2 * n).prompts(None)
    require_loss(drawn)
    drawn.settings |= {"n_sequences": n, **thresholds}
    # Testing heads on the sequences that chose them would flatter them.
    choosing, fresh = replace(drawn, ids=drawn.ids[:n]), replace(drawn, ids=drawn.ids[n:])

    scores, means = HeadScores(), Means(session.layers(None), session.vocabulary.bos_id)
    run_passes(
        session,
        choosing,
        [scores],
        lambda batch, hooks: session.run(batch.tokens, [*hooks, *means.hooks(batch)]),
    )
    heads = scores.table()
    heads["role"] = _roles(heads, min_score)
    previous, induction = _with_role(heads, "previous_token"), _with_role(heads, "induction")
    heads["copying"], evidence, unreadable = _read_weights(session, induction)

    candidates = _candidates(previous, induction, evidence)
    sources = [Trial.of([head], n, drops=True) for head in candidates[:max_sources]]
    conditions = {
        "previous_token_ablated": Trial.of(previous, n, drops=True, loss=True),
        "induction_ablated": Trial.of(induction, n, loss=True),
        "control": Trial.of(
            _controls(session, {*previous, *induction}, induction, seed), n, loss=True
        ),
    }
    trials = [*sources, *conditions.values()]
    clean = run_trials(session, fresh, trials, induction, means.replace)

    attrs = session.attrs(drawn.settings)
    return InductionCircuit(
        heads=heads,
        edges=make_table(_edges(sources, evidence, min_drop), attrs),
        joint=make_table(_joint(conditions["previous_token_ablated"], induction), attrs),
        losses=make_table(_losses(clean, conditions), attrs),
        _untested=len(candidates) - len(sources),
        _unreadable=unreadable,
    )


def _roles(heads: pd.DataFrame, min_score: float) -> np.ndarray:
    higher = np.where(heads["induction"] >= heads["previous_token"], "induction", "previous_token")
    reached = np.maximum(heads["induction"], heads["previous_token"]) >= min_score
    return np.where(reached, higher, "").astype(object)


def _with_role(heads: pd.DataFrame, role: str) -> list[Head]:
    """Strongest first."""
    chosen = heads[heads["role"] == role].sort_values(role, ascending=False, kind="stable")
    return [Head(*pair) for pair in chosen[["layer", "head"]].to_numpy().tolist()]


def _read_weights(session: Session, induction: Sequence[Head]) -> tuple[Any, Evidence, str | None]:
    """Copying scores, evidence for edges, and the reason if the weights cannot be read."""
    evidence: Evidence = {}
    copying: Any = np.nan
    try:
        weights = fold(session)
        copying = copying_table(weights)["copying"]
        composer, earlier, first = (
            Composer(weights),
            session.all_heads(),
            min(session.layers(None), default=0),
        )
        for index, chosen in by_layer(head for head in induction if head.layer > first).items():
            layer = weights.layer(index)
            scores = composer.scores(index, layer, "K", chosen).T.tolist()
            terms = composer.induction_terms(index, layer, chosen).T.tolist()
            for head, score, term in zip(chosen, scores, terms, strict=True):
                pairs = zip(score, term, strict=True)
                evidence[Head(index, head)] = dict(zip(earlier, pairs, strict=False))
        return copying, evidence, None
    except UnsupportedModelError as error:
        return copying, {}, str(error)


def _candidates(previous: list[Head], induction: list[Head], evidence: Evidence) -> list[Head]:
    last_layer = max((head.layer for head in induction), default=0)
    found = [head for head in previous if head.layer < last_layer]
    for head in induction:
        scores = {source: np.nan_to_num(k) for source, (k, _) in evidence.get(head, {}).items()}
        found += sorted(scores, key=lambda source: -scores[source])[:SOURCES_PER_HEAD]
    return list(dict.fromkeys(found))


def _controls(session: Session, busy: set[Head], induction: list[Head], seed: int) -> list[Head]:
    """Heads with no role: in each layer as many as it has induction heads, or all that it has."""
    random, controls = np.random.RandomState(seed % 2**32), []
    for layer, chosen in by_layer(induction).items():
        shuffled = [Head(layer, int(head)) for head in random.permutation(session.n_heads)]
        controls += [head for head in shuffled if head not in busy][: len(chosen)]
    return controls


def _edges(sources: list[Trial], evidence: Evidence, min_drop: float) -> pd.DataFrame:
    pairs = [(trial, head) for trial in sources for head in trial.key_drops]
    read = [evidence.get(head, {}).get(trial.heads[0], (np.nan, np.nan)) for trial, head in pairs]
    k_composition, induction_term = np.array(read, dtype=float).reshape(-1, 2).T
    edges = pd.DataFrame(
        {
            **head_columns([trial.heads[0] for trial, _ in pairs], "source_"),
            **head_columns([head for _, head in pairs]),
            "k_composition": k_composition,
            "induction_term": induction_term,
            **_drops(pairs),
        }
    )
    bars = [STANDARD_ERRORS * edges["key_drop_sem"], KEY_TO_QUERY_RATIO * edges["query_drop"]]
    edges["verified"] = edges["key_drop"] >= np.maximum(np.maximum(*bars), min_drop)
    return edges.sort_values("key_drop", ascending=False, kind="stable")


def _joint(trial: Trial, induction: list[Head]) -> dict[str, Any]:
    heads = sorted(induction) if trial.heads else []
    return head_columns(heads) | _drops([(trial, head) for head in heads])


def _drops(pairs: list[tuple[Trial, Head]]) -> dict[str, np.ndarray]:
    """A head that comes before every ablated one loses nothing."""
    columns = {}
    for name in ("key_drop", "query_drop"):
        drops = [getattr(trial, f"{name}s").get(head, np.zeros(2)) for trial, head in pairs]
        found = np.array([mean_and_sem(each)[:2] for each in drops], dtype=float).reshape(-1, 2)
        columns[name], columns[f"{name}_sem"] = found.T
    return columns


def _losses(clean: np.ndarray, conditions: dict[str, Trial]) -> dict[str, Any]:
    loss, sem, _ = mean_and_sem(np.stack([clean, *(t.losses for t in conditions.values())], axis=1))
    ablated = [" ".join(head.label for head in sorted(t.heads)) for t in conditions.values()]
    return {
        "condition": ["clean", *conditions],
        "loss": loss,
        "loss_sem": sem,
        "ablated": ["", *ablated],
    }
