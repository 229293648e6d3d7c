"""The report on the circuit that does a task."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.circuits.find_circuit import find_circuit
from circuit_probe.errors import InputError
from circuit_probe.patching.activation_patching import patch
from circuit_probe.patching.paired_task import as_task
from circuit_probe.reports.report_patterns import PATTERN_BYTES, record
from circuit_probe.runtime.session import Session
from circuit_probe.tasks.task import Task
from circuit_probe.tasks.task_ids import TaskIds
from circuit_probe.viz.page_data import RecordedPair, RecordedPatterns, Section, start_of
from circuit_probe.viz.pages import task_page

_MOST_PATCHED_PAIRS = 64
_MOST_POSITIONS = 32
_MAPS = {
    "head": "Each head's output",
    "residual": "The stream, by position",
    "mlp": "Each MLP, by position",
}


def task_report(session: Session, given: Any) -> str:
    task = as_task(session, given)
    ids = task.encode(session.vocabulary, session.n_ctx, prepend_bos=session.options.prepend_bos)
    circuit = find_circuit(session, task)
    maps, patching = _maps(session, task, ids)
    pairs = _pairs(session, circuit, task, ids)
    heads = _by_interest(session, circuit, maps)
    recorded, attention = _attention(session, ids, pairs.table["prompt_index"].tolist(), *heads)
    about = f"{len(task)} pairs{f' of {task.name}' if task.name else ''}, by {task.metric_name}"
    notes = {"patching": patching, "attention": attention, "task": about}
    return task_page(circuit, [pairs, *_circuit_sections(circuit)], maps, recorded, notes)


def _circuit_sections(circuit: Any) -> list[Section]:
    checks = (
        "Faithfulness on the held-out pairs: of the circuit, of every edge but the circuit's, and "
        "of random connected circuits of its size. 1 is the whole model, and 0 is no edge at all."
    )
    edges = "The share of the gap that is lost when one edge is taken out of the circuit."
    nodes = (
        "position is where a node's effect is greatest, and attends_to where it looks from there."
    )
    curve = "On the held-out pairs. error is the mean size of a pair's miss, as a share of the gap."
    sections = [
        Section("checks", "The circuit and its controls", checks, circuit.checks),
        Section("edges", "Edges", edges, circuit.edges),
        Section("nodes", "Nodes", nodes, circuit.nodes),
        Section("curve", "Size and faithfulness", curve, circuit.curve),
    ]
    return [section.within() for section in sections if len(section.table)]


def _pairs(session: Session, circuit: Any, task: Task, ids: TaskIds) -> Section:
    """The worst first, so that a cut keeps the failures."""
    table = circuit.pairs.assign(miss=circuit.pairs["circuit"] - circuit.pairs["clean"])
    table = table.sort_values("miss", key=abs, ascending=False, kind="stable")
    for side in ("clean", "corrupt"):
        typed, rows = getattr(task, side), getattr(ids, side)
        table[f"{side}_prompt"] = [
            start_of(
                typed[i] if isinstance(typed[i], str) else session.vocabulary.text(rows[i].tolist())
            )
            for i in table["prompt_index"]
        ]
    about = "Each pair's metric. miss is the circuit's less the clean one; the largest come first."
    if not circuit.found:
        about, table = "Each pair's metric.", table.drop(columns=["circuit", "miss"])
    return Section("pairs", "Pairs", about, table).within()


def _maps(session: Session, task: Task, ids: TaskIds) -> tuple[list[Section], str]:
    count = min(len(task), _MOST_PATCHED_PAIRS)
    note = (
        "Each cell is the share of the gap that one clean activation restores in the corrupt run"
        + (f", on the first {count} of {len(task)} pairs." if count < len(task) else ".")
    )
    positions: Any = True
    # Where a name moves from pair to pair, an index means nothing.
    moving = any(np.ptp(places) for places in ids.positions.values())
    if moving or max(map(len, ids.clean)) > _MOST_POSITIONS:
        positions = sorted(ids.positions, key=lambda name: ids.positions[name].mean())
        note += " Only the task's named positions were patched."
    maps = []
    for site, title in _MAPS.items():
        if site == "mlp" and not any(part.kind == "mlp" for part in session.stream.sublayers):
            continue
        try:
            table = patch(session, task[:count], site, by_position=site != "head" and positions)
        except InputError as error:
            note += f" The map of the site {site!r} is missing. {error}"
            continue
        about = f"From cp.patch, at the site {site!r}."
        maps.append(Section(f"patch_{site}", title, about, table).within())
    return maps, note


def _by_interest(session: Session, circuit: Any, maps: list[Section]) -> tuple[list[str], int]:
    """Every head, with the circuit's first; and how many those are."""
    every = [head.label for head in session.all_heads()]

    def ranked(table: pd.DataFrame) -> list[str]:
        labels = table.sort_values("effect", key=abs, ascending=False)["label"]
        return list(labels[labels.isin(every)])

    own = ranked(circuit.nodes) if len(circuit.nodes) else []
    patched = [label for each in maps if each.name == "patch_head" for label in ranked(each.table)]
    return list(dict.fromkeys([*own, *patched, *every])), len(own)


def _attention(
    session: Session, ids: TaskIds, pairs: list[int], heads: list[str], n_own: int
) -> tuple[list[RecordedPair], str]:
    """Heads outside the circuit are left out first, then the pairs that it does best on."""
    lengths, n_heads = np.array([len(ids.clean[index]) for index in pairs]), len(heads)
    for n_heads in range(len(heads), -1, -1):
        n_pairs = int((2 * RecordedPatterns.size(lengths, n_heads).cumsum() <= PATTERN_BYTES).sum())
        if n_pairs == len(pairs) or (n_pairs and n_heads <= max(n_own, 1)):
            break
    if not (n_heads and n_pairs):
        return [], "The prompts are too long for this file to hold their attention." * bool(heads)
    kept, labels = pairs[:n_pairs], heads[:n_heads]
    clean, corrupt = (
        record(session, [side[i] for i in kept], labels) for side in (ids.clean, ids.corrupt)
    )
    recorded = [
        RecordedPair(
            index, one, other, {name: int(at[index]) for name, at in ids.positions.items()}
        )
        for index, one, other in zip(kept, clean, corrupt, strict=True)
    ]
    note = (
        f"To keep this file small, it has the attention of {n_heads} of {len(heads)} heads, the "
        "circuit's first"
        + (f", on the worst {n_pairs} of {len(ids)} pairs." if n_pairs < len(ids) else ".")
    )
    return recorded, note if n_heads < len(heads) or n_pairs < len(ids) else ""
