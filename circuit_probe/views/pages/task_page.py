"""The page of a task's circuit: the task in words, the circuit's figure, and the tables."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from circuit_probe.inputs.tasks.builtin_tasks import ABOUT
from circuit_probe.views.diagrams.edges import edge_drawing
from circuit_probe.views.diagrams.groups import group_drawing, has_groups
from circuit_probe.views.lettering import as_typed
from circuit_probe.views.pages.page_data import MOST_STOPS, RecordedPair, Section, render, start_of

_METRICS = {
    "logit_diff": "the answer's log-probability minus the wrong one's",
    "prob_diff": "the answers' probability minus the wrong ones'",
    "log_prob": "the answer's log-probability",
    "kl": "the negative KL divergence from the clean prediction",
}
_ANY_TASK = "Pairs of prompts, clean and corrupt, which the model should answer differently."
_POSITIONS = {
    "system": "the system message",
    "user": "the user's last message",
    "reply": "the reply's tokens",
    "end": "the prompt's last token",
}
_TABLES = {
    "checks": (
        "The circuit and its controls",
        "Faithfulness on held-out pairs: of the circuit, of every edge but the circuit's, of "
        "random connected circuits of its size, and of the circuit with each edge kept only where "
        "it acts. 1 is the whole model, and 0 is no edge at all.",
    ),
    "groups": (
        "Groups",
        "effect is lost when the whole group leaves the circuit, and model_effect when it takes "
        "its corrupt output in the whole model.",
    ),
    "group_edges": (
        "Connections between groups",
        "The figure draws the strongest, from position to target_position. effect is lost when all "
        "of a row's edges leave the circuit together.",
    ),
    "nodes": (
        "Nodes",
        "effect is in the circuit, and model_effect in the whole model. position is where a node "
        "matters most, and attends_to where it looks from there.",
    ),
    "edges": (
        "Edges",
        "effect is lost when that one edge leaves the circuit.",
    ),
    "left_out": ("Left out", "What matters in the whole model, and is not in the circuit."),
    "curve": (
        "Size and faithfulness",
        "On the held-out pairs. error is the mean size of a pair's miss, as a share of the gap.",
    ),
    "scores": (
        "Ranking of the edges",
        "rank is the search's estimate, with 1 the best. size is that of the smallest circuit that "
        "holds the edge.",
    ),
}
_NO_MODEL = (
    "This page was written with no model. For attention, effects by position and maps of "
    "patching, call cp.report(model, path, circuit=circuit)."
)
_NO_TASK = "This page was written with no model and no task, so it has only edges and their ranks."


@dataclass
class Measurements:
    """What a report measures on the model, beyond the circuit."""

    task: Any
    decode: Callable[[list[int]], str] = lambda ids: " ".join(map(str, ids))
    sections: list[Section] = field(default_factory=list)
    maps: list[Section] = field(default_factory=list)
    """Tables of `cp.patch`, which are drawn as well as listed."""
    attention: list[RecordedPair] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)


def task_page(circuit: Any, measured: Measurements | None = None) -> str:
    """With nothing `measured`, the page has only what the circuit holds."""
    stored = "" if measured else _NO_MODEL if len(circuit.pairs) else _NO_TASK
    measured = measured or Measurements(circuit.task)
    tables = circuit.tables | {"scores": circuit.scores[["source", "target", "rank", "size"]]}
    own = [Section(name, *words, tables[name]).within() for name, words in _TABLES.items()]
    sections = [_pairs(circuit, measured), *own, *measured.sections, *measured.maps]

    ends = pd.concat([circuit.edges["source"], circuit.edges["target"], circuit.scores["source"]])
    named = ends.drop_duplicates().astype(str).str.split(".").str[0]
    sentences, groups = circuit.sentences(), list(circuit.groups.itertuples())
    name, model = getattr(measured.task, "name", None), circuit.attrs.get("model")
    about, meanings = ABOUT.get(name or "", (_ANY_TASK, {}))
    meanings, example = _POSITIONS | meanings, circuit.example
    return render(
        "task.html",
        [section for section in sections if len(section.table)],
        {
            "example": _as_typed(example) if example else None,
            "modelNodes": list(circuit.attrs.get("model_nodes") or named),
            "groups": group_drawing(circuit).packed() if has_groups(circuit) else None,
            "stops": _stops(circuit),
            "maps": [section.name for section in measured.maps],
            "pairs": {pair.index: pair.packed() for pair in measured.attention},
            "notes": {"positions": measured.notes.get("positions", "")},
        },
        title=f"{model}: the circuit for {name or 'a task'}" if model else "A stored circuit",
        attrs=circuit.attrs,
        sentences=sentences,
        opens={s: row.group for s in sentences for row in groups if s.endswith(row.sentence)},
        positions={at: meanings[at] for at in example.get("names", ()) if at in meanings},
        maps=measured.maps,
        notes=measured.notes | _method(circuit) | {"task": about, "stored": stored},
    )


def worst_first(circuit: Any) -> pd.DataFrame:
    """The pairs, by how far the circuit falls short of the model. Doing better is no fault."""
    pairs = circuit.pairs.assign(miss=circuit.pairs["circuit"] - circuit.pairs["clean"])
    upright = circuit.attrs.get("clean", 1) >= circuit.attrs.get("corrupt", 0)
    return pairs.sort_values("miss", ascending=upright, kind="stable")


def _as_typed(example: dict[str, Any]) -> dict[str, Any]:
    """With whole characters for bytes, and with an answer that is a whole reply as one text."""
    typed = {side: as_typed(example[side]) for side in ("clean", "corrupt")}
    if len(example["names"]) > example["positions"].get("end", len(example["names"])) + 1:
        typed |= {n: ["".join(as_typed(example[n]))] for n in ("answers", "wrong") if example[n]}
    return example | typed


def _pairs(circuit: Any, measured: Measurements) -> Section:
    """The worst first, so that a cut keeps the failures."""

    def text(prompt: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        if isinstance(prompt[0], dict):
            return "\n".join(f"{message['role']}: {message['content']}" for message in prompt)
        return measured.decode(prompt)

    table = worst_first(circuit)
    for side in ("clean", "corrupt") if measured.task is not None else ():
        prompts = getattr(measured.task, side)
        texts = [start_of(text(prompts[index])) for index in table["prompt_index"]]
        table[f"{side}_prompt"] = pd.Series(texts, table.index, dtype=object)
    about = "Each pair's metric, the worst first. miss is the circuit's minus the whole model's."
    if not circuit.found:
        about, table = "Each pair's metric.", table.drop(columns=["circuit", "miss"])
    first = ("prompt_index", "clean_prompt", "miss")
    return Section("pairs", "Pairs", about, table, first).within()


def _method(circuit: Any) -> dict[str, str]:
    """The metric and its terms, for the top of the page; and the method, for its foot."""
    attrs, n_pairs = circuit.attrs, len(circuit.pairs)
    if not n_pairs:
        return {"method": "read from a file"}
    metric = attrs["settings"]["metric"]
    stated = (
        f"This is one of {n_pairs:,} pairs; its prompts differ where underlined. The metric, "
        f"{metric}, is {_METRICS.get(metric, 'a function that the task gives')}: on average "
        f"{attrs['clean']:.2f} on clean prompts and {attrs['corrupt']:.2f} on corrupt ones. The "
        f"gap is their difference, {attrs['clean'] - attrs['corrupt']:.2f}. Effects and "
        "faithfulness are shares of the gap: 0 is none of it, and 1 is all."
    )
    method = f"{n_pairs:,} pairs, by {metric}"
    if circuit.found:
        method += f"; effects are exact, on {attrs['n_effect_pairs']} held-out pairs"
    return {"metric": stated, "method": method}


def _stops(circuit: Any) -> list[dict[str, Any]]:
    """The sizes that the slider stops at, each with its drawing."""
    sizes, found = sorted(set(circuit.curve["size"]) - {0}), len(circuit.edges)
    stops = []
    for size in sorted({*sizes[:: -(-len(sizes) // MOST_STOPS) or 1], found} - {0}):
        exact = size == found and bool(circuit.edges["effect"].notna().all())
        edges = circuit.edges if exact else circuit.at(size)
        if size == found and not exact:
            edges = circuit.edges[["source", "target"]].merge(circuit.scores, how="left")
        # Where a node acts was measured in the circuit that was found, and in no other.
        drawing = edge_drawing(edges, circuit.nodes if exact else circuit.nodes[["label", "role"]])
        facts = {"size": int(size), "found": bool(size == found), "exact": bool(exact)}
        stops.append(facts | {"drawing": drawing.packed()})
    return stops
