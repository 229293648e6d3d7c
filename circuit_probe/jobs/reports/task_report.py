"""The report on the circuit that does a task: the circuit's own tables, and the task in words."""

from __future__ import annotations

import pandas as pd

from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.engine.runs.session import Session
from circuit_probe.inputs.tasks.task import Task
from circuit_probe.jobs.reports.task_measurements import Measurements, measure
from circuit_probe.views.pages.page_data import Section, start_of
from circuit_probe.views.pages.task_page import task_page

_METRICS = {
    "logit_diff": "the answer's logit minus the wrong one's",
    "prob_diff": "the answers' probability minus the wrong ones'",
    "log_prob": "the answer's log-probability",
    "kl": "the negative KL divergence from the clean prediction",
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
        "effect is lost when all those edges leave the circuit together.",
    ),
    "nodes": (
        "Nodes",
        "effect is in the circuit, and model_effect in the whole model. position is where a node "
        "matters most, and attends_to where it looks from there.",
    ),
    "edges": ("Edges", "effect is lost when that one edge leaves the circuit."),
    "left_out": ("Left out", "What matters in the whole model, and is not in the circuit."),
    "curve": (
        "Size and faithfulness",
        "On the held-out pairs. error is the mean size of a pair's miss, as a share of the gap.",
    ),
}
_NO_MODEL = (
    "This page was written with no model. For attention, effects by position and maps of "
    "patching, call cp.report(model, path, circuit=circuit)."
)
_NO_TASK = "This page was written with no model and no task, so it has only edges and their scores."


def task_report(circuit: Circuit, task: Task | None, session: Session | None) -> str:
    """With no session, the page has only what the circuit holds."""
    pairs = _pairs(circuit, task, session)
    sections = [pairs] + [
        Section(name, *words, getattr(circuit, name)).within() for name, words in _TABLES.items()
    ]
    if session is None or task is None:
        measured = Measurements()
    else:
        measured = measure(session, circuit, task, pairs.table["prompt_index"].tolist())
    stored = "" if session is not None else _NO_MODEL if len(circuit.pairs) else _NO_TASK
    notes = measured.notes | _about(circuit, task) | {"stored": stored}
    filled = [each for each in (*sections, *measured.sections) if len(each.table)]
    return task_page(circuit, filled, measured.maps, measured.attention, notes)


def _about(circuit: Circuit, task: Task | None) -> dict[str, str]:
    """The task and its terms, for the top of the page; and the method, for its foot."""
    attrs, n_pairs = circuit.attrs, len(circuit.pairs)
    if not n_pairs:
        return {"task": "", "method": "read from a file"}
    metric = attrs["settings"]["metric"]
    named = f" of the task {task.name}" if task is not None and task.name else ""
    stated = (
        f"This is one of {n_pairs:,} pairs{named}; its prompts differ where underlined. The metric "
        f"is {_METRICS.get(metric, 'a function that the task gives')}: on average "
        f"{attrs['clean']:.2f} on clean prompts and {attrs['corrupt']:.2f} on corrupt ones. The "
        f"gap is their difference, {attrs['clean'] - attrs['corrupt']:.2f}. Effects and "
        "faithfulness are shares of the gap: 0 is none of it, and 1 is all."
    )
    method = f"{n_pairs:,} pairs{named}, by {metric}"
    if circuit.found:
        method += f"; the circuit's effects are exact, on {attrs['n_effect_pairs']} held-out pairs"
    return {"task": stated, "method": method}


def _pairs(circuit: Circuit, task: Task | None, session: Session | None) -> Section:
    """The worst first, so that a cut keeps the failures."""
    table = circuit.pairs.assign(miss=circuit.pairs["circuit"] - circuit.pairs["clean"])
    table = table.sort_values("miss", key=abs, ascending=False, kind="stable")
    for side in ("clean", "corrupt") if task is not None else ():
        prompts = getattr(task, side)
        texts = [start_of(_text(prompts[index], session)) for index in table["prompt_index"]]
        table[f"{side}_prompt"] = pd.Series(texts, table.index, dtype=object)
    about = "Each pair's metric. miss is the circuit's minus the clean one, and sorts by its size."
    if not circuit.found:
        about, table = "Each pair's metric.", table.drop(columns=["circuit", "miss"])
    return Section(
        "pairs", "Pairs", about, table, ("prompt_index", "clean_prompt", "miss")
    ).within()


def _text(prompt: str | list[int], session: Session | None) -> str:
    if isinstance(prompt, str):
        return prompt
    are_ids = session is not None and all(isinstance(each, int) for each in prompt)
    return session.vocabulary.text(prompt) if session and are_ids else " ".join(map(str, prompt))
