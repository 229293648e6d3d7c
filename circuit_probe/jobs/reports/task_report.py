"""The report on a task's circuit, with what it measures on the model: patching, and attention."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import cast

import numpy as np
import pandas as pd

from circuit_probe.analyses.circuits.account.words import UNNAMED, split_positions
from circuit_probe.analyses.circuits.find_circuit import find_circuit
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.patching.activation_patching import patch
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.patch_sites import SiteName
from circuit_probe.analyses.patching.task_argument import TaskLike, as_task
from circuit_probe.argument_types import PositionLike
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.tasks.task import Task
from circuit_probe.inputs.tasks.task_ids import TaskIds
from circuit_probe.jobs.reports.report_patterns import PATTERN_BYTES, record
from circuit_probe.labels import parse_place
from circuit_probe.views.pages.page_data import RecordedPair, RecordedPatterns, Section
from circuit_probe.views.pages.task_page import Measurements, task_page, worst_first

MAP_PAIRS = 64  # The first so many pairs are patched for the maps.
POSITION_PAIRS = 32  # And so many for each node's effect by position, which takes more runs.
_RECORDED_PAIRS = 64  # More would leave no room for the attention of heads outside the circuit.
_MOST_POSITIONS = 32  # In a longer prompt, the maps have only the task's named positions.
# How far rounding may move one pair's metric, as a share of the size of a pair's two metrics.
_ROUNDING, _HALF_ROUNDING = 0.01, 0.2
_MAPS: dict[SiteName, str] = {
    "head": "Each head's output",
    "residual": "The stream, by position",
    "mlp": "Each MLP, by position",
}
_NODE_SITES: dict[str, SiteName] = {"head": "head", "mlp": "mlp", "mixer": "mixer"}


def task_report(session: Session, circuit: Circuit | None, given: TaskLike | None) -> str:
    """The page of a circuit that was found in this model; or else of the task's, found now."""
    searching = circuit is None
    circuit = circuit or find_circuit(session, cast(TaskLike, given))
    task = circuit.task
    if given is not None and not searching:
        task = as_task(session, given, len(circuit.pairs) or 1)
    if task is None or circuit.pairs.empty:
        hint = "Pass it as task=, or call" if len(circuit.pairs) else "Call"
        raise InputError(
            f"This circuit was stored without its task. {hint} cp.report(circuit, path)."
        )
    with warnings.catch_warnings():
        # The search has said these once, of all the task's pairs.
        warnings.filterwarnings("ignore", ".*(does not do this task|and were left out)")
        paired = PairedTask(session, task, needs_gap=False)
        if not searching:
            _require_same_tokens(paired.ids, circuit)
            _require_same_metrics(paired, circuit, task)
        by_position = _position_effects(session, circuit, task[:POSITION_PAIRS])
        maps, patching = _maps(session, circuit, task, paired.ids)
    heads = _by_interest(session, circuit, maps)
    recorded, attention = _attention(session, paired.ids, _telling_pairs(circuit), *heads)
    notes = {"patching": patching, "attention": attention, "positions": by_position.description}
    measured = Measurements(task, session.vocabulary.text, [by_position], maps, recorded, notes)
    return task_page(circuit, measured)


def _require_same_metrics(paired: PairedTask, circuit: Circuit, task: Task) -> None:
    """A page must not mix one model's circuit with another's attention, or other prompts.

    Each pair's metric is compared, since other pairs of the same kind have nearly the same mean.
    """
    # Any task but the circuit's own may differ in a single pair.
    own = (digest := task.digest()) and digest == circuit.attrs["settings"].get("task_digest")
    session, rows = paired.session, list(range(len(paired)))[: POSITION_PAIRS if own else None]
    for indices in paired.plan(rows):
        PairBatch(paired, indices)
    ours = np.stack([paired.clean, paired.corrupt], axis=1)[rows]
    theirs = circuit.pairs[["clean", "corrupt"]].to_numpy(float)[rows]
    dtypes = {session.attrs({})["dtype"], circuit.attrs["dtype"]}
    share = _ROUNDING if dtypes <= {"float32", "float64"} else _HALF_ROUNDING
    misses = np.abs(ours - theirs)
    if not misses.max() <= share * np.abs(theirs).sum(1).mean():
        row, side = np.unravel_index(misses.argmax(), misses.shape)
        raise InputError(
            f"The circuit was found in {circuit.attrs['model']}, whose metric on the "
            f"{('clean', 'corrupt')[side]} prompt of pair {paired.ids.pair_index[row]} was "
            f"{theirs[row, side]:.3g}. Here {session.name} gives {ours[row, side]:.3g}. Pass the "
            "same model, task and options, or only the circuit."
        )


def _require_same_tokens(ids: TaskIds, circuit: Circuit) -> None:
    """A BOS may leave the metric as it is, and still moves every position."""
    if ids.pair_index.tolist() != circuit.pairs["prompt_index"].tolist():
        raise InputError(
            f"The circuit was found on {len(circuit.pairs)} pairs, and this task has {len(ids)} "
            "others. Pass the task that it was found on."
        )
    index, theirs = circuit.example["prompt_index"], len(circuit.example["clean"])
    ours = len(ids.clean[int(np.searchsorted(ids.pair_index, index))])
    if ours != theirs:
        raise InputError(
            f"Pair {index} had {theirs} tokens when the circuit was found, and has {ours} here. "
            "Pass the same task, tokenizer and prepend_bos, which was "
            f"{circuit.attrs['settings']['prepend_bos']}."
        )


def _positions(circuit: Circuit) -> list[PositionLike]:
    """The one name of each of the example's tokens, but not the index of a template's."""
    names, roles = circuit.example["names"], circuit.example["roles"] or ()
    folded = {at for at, role in zip(names, roles, strict=False) if role == "template"}
    hidden = {UNNAMED, *(at for at in folded if not isinstance(at, str))}
    return [at for at in dict.fromkeys(names) if at not in hidden]


def _position_effects(session: Session, circuit: Circuit, task: Task) -> Section:
    """Each node at the task's named positions, and at every other one where it is said to act."""
    wanted: dict[tuple[SiteName, tuple[PositionLike, ...]], list[str]] = defaultdict(list)
    names = tuple(at for at in _positions(circuit) if isinstance(at, str))
    for node in (*circuit.nodes.itertuples(), *circuit.left_out.itertuples()):
        site = _NODE_SITES.get(parse_place(node.label).kind, "residual")
        cited = [node.position, *split_positions(getattr(node, "acts_at", ""))]
        indices = {int(at) for at in cited if pd.notna(at) and not isinstance(at, str)}
        wanted[site, names].append(node.label)
        for index in sorted(indices):
            wanted[site, (index,)].append(node.label)
    tables = []
    for (site, positions), labels in wanted.items():
        only = [0] if site == "residual" else labels  # The stream into layer 0 is the embedding.
        table = patch(session, task, site, by_position=positions, direction="noise", only=only)
        tables.append(table.assign(label="embed") if site == "residual" else table)
    columns = ["label", "position", "effect", "effect_sem"]
    rows = [row for table in tables for row in table[columns].itertuples(index=False)]
    about = (
        "Lost when the node takes its corrupt output at that position alone. Exact, from "
        f'cp.patch with direction="noise" on the first {len(task)} pairs.'
    )
    table = pd.DataFrame(rows, columns=columns).sort_values("label", kind="stable")
    return Section("position_effects", "Effects by position", about, table).within()


def _maps(
    session: Session, circuit: Circuit, task: Task, ids: TaskIds
) -> tuple[list[Section], str]:
    count = min(len(task), MAP_PAIRS)
    note = (
        "Each cell is the share of the gap that one clean activation restores in the corrupt run"
        + (f", on the first {count} of {len(task)} pairs." if count < len(task) else ".")
    )
    positions = _positions(circuit)
    # Where a name moves from pair to pair, an index means nothing.
    moving = any(np.ptp(places) for places in ids.positions.values())
    if moving or len(positions) > _MOST_POSITIONS:
        positions = [at for at in positions if isinstance(at, str)]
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
    gap = maps[0].table.attrs if maps else None
    if gap and abs(gap["clean"] - gap["corrupt"]) <= 2 * gap["gap_sem"]:
        note += " The gap is itself within its error, so even a strong cell is a share of noise."
    return maps, note


def _by_interest(session: Session, circuit: Circuit, maps: list[Section]) -> tuple[list[str], int]:
    """Every head, with those of the figure first; and how many those are."""
    every = [head.label for head in session.all_heads()]

    def ranked(table: pd.DataFrame, column: str = "effect") -> list[str]:
        labels = table.sort_values(column, key=abs, ascending=False)["label"]
        return list(labels[labels.isin(every)])

    own = ranked(circuit.nodes) + ranked(circuit.left_out, "model_effect")
    patched = [label for each in maps if each.name == "patch_head" for label in ranked(each.table)]
    return list(dict.fromkeys([*own, *patched, *every])), len(own)


def _telling_pairs(circuit: Circuit) -> list[int]:
    """The example; then by turns those with the largest shortfall, and with the lowest metric."""
    worst, lowest = worst_first(circuit), circuit.pairs.sort_values("circuit", kind="stable")
    by_turns = np.stack([worst["prompt_index"], lowest["prompt_index"]], axis=1).ravel().tolist()
    return list(dict.fromkeys([circuit.example["prompt_index"], *by_turns]))[:_RECORDED_PAIRS]


def _attention(
    session: Session, ids: TaskIds, pairs: list[int], heads: list[str], n_own: int
) -> tuple[list[RecordedPair], str]:
    """To fit the file, heads outside the figure are left out first, and then the last pairs."""
    rows = np.searchsorted(ids.pair_index, pairs).tolist()  # A task may drop some of its pairs.
    lengths = np.array([[len(ids.clean[row]), len(ids.corrupt[row])] for row in rows])
    for n_heads in range(len(heads), -1, -1):
        sizes = RecordedPatterns.size(lengths, n_heads).sum(1)
        n_pairs = int((sizes.cumsum() <= PATTERN_BYTES).sum())
        if n_pairs == len(pairs) or (n_pairs and n_heads <= max(n_own, 1)):
            break
    if not (n_heads and n_pairs):
        return [], "The prompts are too long for this file to hold their attention." * bool(heads)
    kept, labels = rows[:n_pairs], heads[:n_heads]
    sides = Prompts(ids.clean, roles=ids.roles), Prompts(ids.corrupt, roles=ids.corrupt_roles)
    clean, corrupt = (record(session, side.select(kept), labels) for side in sides)
    last = {name: span.cumsum(1).argmax(1) for name, span in ids.spans.items()}
    recorded = [
        RecordedPair(
            index=int(ids.pair_index[row]),
            clean=one,
            corrupt=other,
            positions={name: int(at[row]) for name, at in (last | ids.positions).items()},
            twins={
                "clean": ids.twin_in_clean[row].tolist(),
                "corrupt": ids.twin_in_corrupt[row].tolist(),
            },
        )
        for row, one, other in zip(kept, clean, corrupt, strict=True)
    ]
    cuts = [f"of {n_heads} of {len(heads)} heads, the circuit's first"] * (n_heads < len(heads))
    cuts += [f"on {n_pairs} of {len(ids)} pairs, the example and the worst"] * (n_pairs < len(ids))
    note = f"To keep this file small, it has the attention {', and '.join(cuts)}."
    return recorded, note if cuts else ""
