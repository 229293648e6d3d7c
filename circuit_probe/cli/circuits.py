"""The commands that trace a behaviour: patching, edges and circuits."""

from enum import Enum
from typing import Annotated

import circuit_probe as cp
from circuit_probe.cli import options as o
from circuit_probe.cli.flags import flag, given
from circuit_probe.cli.output import Output, Plot

_INDUCTION_TABLES = ("edges", "heads", "joint", "losses")

_TABLE_HELP = "edges (the default), heads, joint or losses."

CircuitTable = Enum(  # type: ignore[misc]
    "CircuitTable", {name: name for name in _INDUCTION_TABLES}, type=str
)


def circuit(
    model: o.Model,
    repeats: o.Repeats,
    running: o.Running,
    output: Output,
    plot: Plot,
    table: Annotated[
        CircuitTable | None,
        flag("Output", _TABLE_HELP, metavar="NAME"),
    ] = None,
    min_score: Annotated[float | None, flag("Induction", "For a role; 0.3 by default.")] = None,
    min_drop: Annotated[float | None, flag("Induction", "For an edge; 0.05 by default.")] = None,
    max_sources: Annotated[int | None, flag("Induction", "Heads to test; 16 by default.")] = None,
) -> None:
    """Find and test the circuit of a task, or without one the induction circuit."""
    name = "edges" if table is None else table.value
    limits = given(min_score=min_score, min_drop=min_drop, max_sources=max_sources)
    found = cp.find_induction_circuit(model.load(), **given(model, repeats, running), **limits)
    output.tell(str(found), getattr(found, name), asked=table is not None)
    plot.draw("plot_faithfulness" if name == "curve" else "plot_circuit", found)
