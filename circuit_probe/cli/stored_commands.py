"""The command that works on stored circuits, with no model."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import circuit_probe as cp
from circuit_probe.cli.output import Output, Plot

CircuitFile = Annotated[Path, Argument(help="A stored circuit, a MIB graph, or a table of edges.")]


def compare_circuits(first: CircuitFile, second: CircuitFile, output: Output, plot: Plot) -> None:
    """List the edges of two circuits side by side, and how far they overlap."""
    table = cp.compare_circuits(first, second)
    shared = (table["in_first"] & table["in_second"]).sum()
    finding = (
        f"They share {shared:,} of {len(table):,} edges: an overlap of "
        f"{table.attrs['overlap']:.2f}, where chance is {table.attrs['chance']:.2f}."
    )
    output.tell(finding, table, asked=True)
    plot.draw("plot_circuit", table)
