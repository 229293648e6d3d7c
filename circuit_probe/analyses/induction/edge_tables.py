"""The tables of edges, and the conditions that an edge must meet.

A *drop* is what an induction head loses when a source is ablated for just one of its inputs: its
keys, its queries or its values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.analyses.induction.ablation_trials import Trial
from circuit_probe.analyses.induction.candidates import Evidence
from circuit_probe.labels import Head
from circuit_probe.tables import head_columns, mean_and_sem

STANDARD_ERRORS = 3
"""A drop must be this far above zero. Many edges are tested, so two would let some noise pass."""
KEY_TO_QUERY_RATIO = 2
"""An ablation that merely disturbs the stream harms queries and keys alike. An edge does not."""
_INPUTS = ("key", "query", "value")

Readers = Mapping[Head, float]
"""The heads that edges lead to, with each one's direct logit; NaN where that is not clear of 0."""


def edge_table(
    sources: Sequence[Trial], readers: Readers, evidence: Evidence, min_drop: float
) -> pd.DataFrame:
    pairs = [(t, head) for t in sources for head in sorted(readers) if ("key", head) in t.drops]
    read = [evidence.get(head, {}).get(trial.heads[0], (np.nan, np.nan)) for trial, head in pairs]
    k_composition, induction_term = np.array(read, dtype=float).reshape(-1, 2).T
    edges = pd.DataFrame(
        {
            **head_columns([trial.heads[0] for trial, _ in pairs], "source_"),
            **head_columns([head for _, head in pairs]),
            "k_composition": k_composition,
            "induction_term": induction_term,
            **_drops(pairs, readers),
        }
    )
    key, query, value = (_counted(edges, name, min_drop) for name in _INPUTS)
    # The paper's previous-token head feeds the keys in particular.
    verified = key >= KEY_TO_QUERY_RATIO * edges["query_drop"]
    edges.insert(len(edges.columns) - 2, "verified", verified)
    kinds = np.select([verified, value > query, query > -np.inf], ["k", "v", "q"], "")
    edges["kind"] = kinds.astype(object)
    return edges.sort_values("key_drop", ascending=False, kind="stable")


def joint_table(trial: Trial, readers: Readers) -> dict[str, Any]:
    heads = sorted(readers) if trial.heads else []
    return head_columns(heads) | _drops([(trial, head) for head in heads], readers)


def _counted(edges: pd.DataFrame, name: str, min_drop: float) -> pd.Series:
    """The drop through this input if it is large enough and clear of its noise; or else −∞."""
    drop, sem = edges[f"{name}_drop"], edges[f"{name}_drop_sem"]
    return drop.where((drop >= min_drop) & (drop >= STANDARD_ERRORS * sem), -np.inf)


def _drops(pairs: list[tuple[Trial, Head]], readers: Readers) -> dict[str, np.ndarray]:
    """The columns of drops. A head that comes before every ablated one loses nothing."""
    columns = {}
    for name in _INPUTS:
        drops = [
            trial.drops.get((name, head), np.zeros(2)) / (readers[head] if name == "value" else 1)
            for trial, head in pairs
        ]
        found = np.array([mean_and_sem(each)[:2] for each in drops], dtype=float).reshape(-1, 2)
        columns[f"{name}_drop"], columns[f"{name}_drop_sem"] = found.T
    return columns
