"""Checking a sweep's arguments, so that what no model could take is refused before any work."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import pandas as pd

from circuit_probe.analyses.circuits.comparison import EdgeCircuitLike, as_circuit
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.argument_types import PromptsLike, TokenizerLike
from circuit_probe.errors import InputError, check_choice, check_integer
from circuit_probe.inputs.files.atomic import user_path
from circuit_probe.inputs.prompts.containers import list_prompts
from circuit_probe.inputs.tasks.task import Task
from circuit_probe.jobs.sweeps.task_source import TaskChoice
from circuit_probe.tables import make_table

_NO_EFFECT = "describes repeated random tokens, so it has no effect on {}. Leave it out."


def what_to_measure(
    prompts: PromptsLike | None,
    task: TaskLike | None,
    circuit: EdgeCircuitLike | None,
    patching: dict[str, Any],
    repeats: dict[str, Any],
    options: dict[str, Any],
) -> dict[str, Any]:
    """The arguments of the function in `measures.py` that each job calls.

    `patching` has the options that need a task, and `repeats` those of random repeats.
    A circuit that is tested on its own pairs sets `prepend_bos` in `options` as its search had it.
    """
    if circuit is not None:
        # As in `evaluate_circuit`, a bare table of edges may be tested on a model of any shape.
        bare = isinstance(circuit, pd.DataFrame)
        circuit = as_circuit(make_table(circuit, {}) if bare else circuit)
        _refuse({"prompts": prompts}, "does not apply to a circuit, which is tested on a task.")
        of_patching = {name: patching[name] for name in ("direction", "method")}
        _refuse(of_patching, "is for patching heads, and does not apply to a circuit.")
        if circuit.edges.empty:
            raise InputError("This circuit has no edges, so there is nothing to sweep.")
        if task is None:
            task = _held_out_task(circuit)
            if options["prepend_bos"] is None:
                options["prepend_bos"] = circuit.attrs["settings"]["prepend_bos"]
    if task is None:
        _refuse(patching, "applies only to a task. Add task=, or leave it out.")
        if prompts is not None:
            _refuse(repeats, _NO_EFFECT.format("your own prompts"))
        return {"prompts": None if prompts is None else list_prompts(prompts)}
    _refuse({"prompts": prompts}, "and task= each say what to measure. Give one of them.")
    direction, method = patching.pop("direction") or "denoise", patching.pop("method") or "exact"
    choice = TaskChoice.of(task, **patching)
    _refuse(repeats | ({"seeds": None} if choice.is_named else {}), _NO_EFFECT.format("this task"))
    if circuit is not None:  # Workers need only these of its tables.
        return {"task": choice, "circuit": Circuit(circuit.edges, groups=circuit.groups)}
    check_choice("direction", direction, ("denoise", "noise"))
    check_choice("method", method, ("exact", "gradient", "integrated"))
    return {"task": choice, "direction": direction, "method": method}


def distinct_integers(name: str, values: int | Iterable[int] | None, low: int) -> list[int] | None:
    if values is None:
        return None
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed:
        raise InputError(f"{name} is empty. Give at least one value.")
    return list(dict.fromkeys(check_integer(f"An entry of {name}", v, low) for v in listed))


def portable(tokenizer: TokenizerLike | None) -> TokenizerLike | None:
    """With a path made absolute, since workers start in other folders."""
    if isinstance(tokenizer, str | os.PathLike) and user_path(tokenizer).exists():
        return str(user_path(tokenizer).resolve())
    return tokenizer


def _held_out_task(circuit: Circuit) -> Task:
    """The pairs that the search did not learn from, since the others would flatter the circuit."""
    if circuit.task is None:
        raise InputError("This circuit has no task of its own. Add task=, to test it on.")
    return circuit.task[circuit.pairs.query("held_out")["prompt_index"].tolist()]


def _refuse(options: dict[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name}= {reason}")
