"""`cp.find_circuit`: search on half of a task's pairs, and test on the other half."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from typing_extensions import Unpack

from circuit_probe.circuits.edge_scores import check_size, checked_graph, largest_first
from circuit_probe.circuits.held_out import HeldOut
from circuit_probe.circuits.result import Circuit
from circuit_probe.circuits.search import LARGEST, Attempt, Search
from circuit_probe.errors import InputError, check_integer, check_number
from circuit_probe.patching.nodes import Nodes
from circuit_probe.patching.pair_batch import PairBatch
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.progress import track
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import SeededTaskOptions
from circuit_probe.tables import make_table, mean_and_sem

MIN_PAIRS, MAX_SIZE = 4, 20_000
STANDARD_ERRORS = 3
"""The gap must be so many of them, or the search would explain noise."""

_CURVE_POINTS = 8
_COLUMNS = {
    "edges": ["source", "target", "effect", "effect_sem"],
    "nodes": ["label", "layer", "head", "effect", "position", "attends_to", "role", "effect_sem"],
    "curve": ["size", "faithfulness", "faithfulness_sem", "error"],
    "checks": ["condition", "faithfulness", "faithfulness_sem"],
    "positions": ["label", "position", "effect"],
}


@analysis
def find_circuit(
    model: Model,
    task: Any,
    *,
    faithfulness: float = 0.9,
    max_edges: int | None = None,
    **options: Unpack[SeededTaskOptions],
) -> Circuit:
    """The smallest circuit of edges found whose faithfulness is within `1 − faithfulness` of 1.

    `seed` chooses the half of the pairs that is held out, and the random controls.
    """
    session = open_session(model, **options)
    wanted, seed = check_number("faithfulness", faithfulness, 0.01, 1), session.options.seed
    max_edges = None if max_edges is None else check_integer("max_edges", max_edges, 1, MAX_SIZE)
    paired, nodes = PairedTask(session, task), session.once(Nodes)
    check_size(nodes)
    seen, unseen = _halves(paired, seed)
    graph = checked_graph(paired)
    for indices in track(paired.plan(), "Running the task"):
        PairBatch(paired, indices)
    attrs = paired.attrs(faithfulness=wanted, max_edges=max_edges, seed=seed)
    attrs["n_edges"] = int(nodes.edges.sum())
    tables: dict[str, Any] = {name: pd.DataFrame(columns=c) for name, c in _COLUMNS.items()}
    metrics, stops = np.full(len(paired), np.nan), {}

    if not (why_none := _why_no_search(paired, (seen, unseen))):
        best, curve, metrics = _search(Search(graph, paired, seen, 1 - wanted), max_edges)
        edges = np.zeros_like(nodes.edges) if best is None else best.edges
        tested = HeldOut(graph, paired, unseen, edges, [each.edges for each in curve], seed)
        rows = [
            {"size": int(a.edges.sum())} | tested.faithfulness(i + 1) for i, a in enumerate(curve)
        ]
        tables["curve"] = pd.DataFrame(rows, columns=_COLUMNS["curve"])
        for each in curve:
            estimates = nodes.table(each.edges) | {"effect": each.ranking.effect(each.edges)}
            stops[int(each.edges.sum())] = largest_first(make_table(estimates, attrs))
        if best is None:
            why_none = (
                f"No circuit of at most {max_edges or LARGEST:,} edges was found within "
                f"{1 - wanted:.2g} of full faithfulness. Raise max_edges, or lower faithfulness; "
                ".curve has those that were tried."
            )
        else:
            attrs["search_faithfulness"], metrics[unseen] = (
                float(best.faithfulness),
                tested.metrics[unseen],
            )
            tables["checks"] = pd.DataFrame(tested.checks(), columns=_COLUMNS["checks"])
            tables |= {"edges": tested.edge_columns(), "nodes": tested.node_columns()}
            tables["positions"] = tested.position_columns()

    pairs = {
        "prompt_index": np.arange(len(paired)),
        "held_out": np.isin(np.arange(len(paired)), unseen),
        **{"clean": paired.clean, "corrupt": paired.corrupt, "circuit": metrics},
    }
    made = {name: make_table(columns, attrs) for name, columns in tables.items()}
    return Circuit(
        *(largest_first(made["edges"]), made["nodes"], made["curve"], made["checks"]),
        *(make_table(pairs, attrs), stops, made["positions"], why_none),
    )


def _search(
    search: Search, max_edges: int | None
) -> tuple[Attempt | None, list[Attempt], np.ndarray]:
    """The best circuit, those for the curve, and each pair's metric. Its batch is then freed."""
    best, metrics = search.run(max_edges), np.full(len(search.paired), np.nan)
    if best is not None:
        for runner in search.runners:
            metrics[runner.batch.indices] = runner.run(best.edges).metric.cpu()
    return best, _spaced(search.attempts, best), metrics


def _halves(paired: PairedTask, seed: int) -> tuple[list[int], list[int]]:
    """Pairs of the same two prompts, either way round, stay together: or nothing is held out."""
    alike: dict[frozenset[bytes], list[int]] = {}
    for index, sides in enumerate(zip(paired.ids.clean, paired.ids.corrupt, strict=True)):
        alike.setdefault(frozenset(ids.tobytes() for ids in sides), []).append(index)
    if len(paired) < MIN_PAIRS or len(alike) < 2:
        raise InputError(
            f"The search holds out half of the pairs, so it needs at least {MIN_PAIRS}, not all of "
            f"the same prompts. This task has {len(paired)}. Add more, or use cp.score_edges."
        )
    groups, halves = list(alike.values()), ([], [])  # type: ignore[var-annotated]
    for index in np.random.RandomState(seed % 2**32).permutation(len(groups)):
        min(halves, key=len).extend(groups[index])
    return sorted(halves[0]), sorted(halves[1])


def _why_no_search(paired: PairedTask, halves: tuple[list[int], list[int]]) -> str:
    gaps = paired.clean - paired.corrupt
    gap, sem, _ = mean_and_sem(gaps)
    if gap > STANDARD_ERRORS * sem and all(gaps[half].mean() > 0 for half in halves):
        return ""
    return (
        f"It does not clearly do this task: the gap is {gap:.3g} ± {sem:.2g}. A search needs it to "
        f"be {STANDARD_ERRORS} standard errors above zero, and positive in each half of the pairs."
    )


def _spaced(attempts: list[Attempt], best: Attempt | None) -> list[Attempt]:
    """For the curve: the circuit found, and the best attempts at sizes from least to most."""
    ranked = sorted(attempts, key=lambda each: -abs(each.faithfulness - 1))
    by_size = {each.size: each for each in ranked}
    sizes = sorted(by_size)
    picks = np.linspace(0, len(sizes) - 1, min(len(sizes), _CURVE_POINTS)).round().astype(int)
    chosen = [*(by_size[sizes[index]] for index in picks)]
    chosen = [each for each in chosen if best is None or each.size != best.size]
    distinct = {int(each.edges.sum()): each for each in [*chosen, *([best] if best else [])]}
    return [distinct[size] for size in sorted(distinct)]
