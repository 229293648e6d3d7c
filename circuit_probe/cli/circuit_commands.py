"""The commands that score edges, and find or test a circuit."""

from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import circuit_probe as cp
from circuit_probe.cli.flag_groups import flag, given, refuse
from circuit_probe.cli.output import Output, Plot, ResultOutput
from circuit_probe.cli.shared_flags import (
    ModelFlags,
    OptionalTaskFlags,
    RepeatFlags,
    RunFlags,
    TaskFlags,
)
from circuit_probe.errors import InputError

_TASK_TABLES = ("edges", "nodes", "curve", "checks", "groups", "group_edges", "left_out", "scores")
_INDUCTION_TABLES = ("edges", "heads", "joint", "losses")

_TABLE_HELP = (
    f"edges (the default), heads, joint or losses; with --task, {', '.join(_TASK_TABLES[1:])}."
)

CircuitTable = Enum(  # type: ignore[misc]
    "CircuitTable", {name: name for name in _INDUCTION_TABLES + _TASK_TABLES}, type=str
)


def score_edges(
    model: ModelFlags,
    task: TaskFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    method: Annotated[
        str | None, Option(help="integrated (the default), gradient or exact.")
    ] = None,
    steps: Annotated[int | None, Option(help="Of the integral; 5 by default.")] = None,
    only: Annotated[Path | None, Option(help="A table of the edges to score.")] = None,
) -> None:
    """Score every edge between a model's nodes on a task."""
    options = given(model, running, method=method, steps=steps, only=only and _read(only))
    table = cp.score_edges(*task.arguments(model, running), **options)
    output.emit(table)
    plot.draw("plot_effects", table)


def evaluate_circuit(
    circuit: Annotated[
        Path, Option(help="A table of edges (source, target) or nodes (label), or a saved circuit.")
    ],
    model: ModelFlags,
    task: TaskFlags,
    running: RunFlags,
    output: Output,
    method: Annotated[
        str | None, Option(help="What replaces the rest: corrupt (the default) or corrupt_mean.")
    ] = None,
    by_position: Annotated[
        bool, Option("--by-position", help="Keep each edge or node only at its acts_at.")
    ] = False,
) -> None:
    """Measure how much of a task a given circuit does."""
    kept, options = _read(circuit), given(model, running, method=method, by_position=by_position)
    output.emit(cp.evaluate_circuit(*task.arguments(model, running), kept, **options))


def circuit(
    model: ModelFlags,
    task: OptionalTaskFlags,
    repeats: RepeatFlags,
    running: RunFlags,
    output: ResultOutput,
    plot: Plot,
    table: Annotated[CircuitTable | None, flag("Output", _TABLE_HELP, metavar="NAME")] = None,
    faithfulness: Annotated[float | None, flag("Task", "The aim; 0.9 by default.")] = None,
    max_edges: Annotated[int | None, flag("Task", "The most edges to keep.")] = None,
    objective: Annotated[str | None, flag("Task", "metric (the default) or kl.")] = None,
    effort: Annotated[float | None, flag("Task", "Multiplies the search's steps.")] = None,
    min_score: Annotated[float | None, flag("Induction", "For a role; 0.3 by default.")] = None,
    min_drop: Annotated[float | None, flag("Induction", "For an edge; 0.05 by default.")] = None,
    max_sources: Annotated[int | None, flag("Induction", "Heads to test; 16 by default.")] = None,
) -> None:
    """Find and test the circuit of a task, or without one the induction circuit."""
    from circuit_probe.analyses.circuits.find_circuit import pairs_needed

    name, has_task = "edges" if table is None else table.value, task.task is not None
    search = given(faithfulness=faithfulness, max_edges=max_edges)
    search |= given(objective=objective, effort=effort)
    induction = given(repeats, min_score=min_score, min_drop=min_drop, max_sources=max_sources)
    options = given(model, running, seed=induction.pop("seed", None))
    where = "with --task" if has_task else "without --task"
    refuse(induction if has_task else search, where)
    if name not in (tables := _TASK_TABLES if has_task else _INDUCTION_TABLES):
        raise InputError(f"--table is {name}, but {where} it is one of {', '.join(tables)}.")
    if output.is_whole and not has_task:
        raise InputError("--out FILE.json needs --task. Write one table, such as to a .csv file.")
    loaded = model.load()
    found: Any
    if has_task:
        if task.choice.is_named and task.n_pairs is None:
            task.choice = replace(task.choice, n_pairs=pairs_needed(loaded))
        pairs = task.fitted(loaded, running, repeats.seed)
        found = cp.find_circuit(loaded, pairs, **search, **options)
    else:
        found = cp.find_induction_circuit(loaded, **induction, **options)
    output.tell(found, getattr(found, name), asked=table is not None)
    plot.draw("plot_faithfulness" if name == "curve" else "plot_circuit", found)


def _read(path: Path) -> Any:
    """Read the file now, so that a fault in it shows before the model is loaded."""
    from circuit_probe.analyses.circuits.circuit_argument import read_circuit_file

    return read_circuit_file(path)
