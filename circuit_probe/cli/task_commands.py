"""The commands that patch activations between the clean and corrupt prompts of a task."""

import sys
from dataclasses import dataclass
from enum import Enum
from typing import Annotated

from typer import Option

import circuit_probe as cp
from circuit_probe.cli.flag_groups import flag, given, listed
from circuit_probe.cli.output import Output, Plot
from circuit_probe.cli.shared_flags import ModelFlags, RunFlags, TaskFlags
from circuit_probe.cli.terminal import note

OnlyFlag = Annotated[
    list[str] | None,
    Option(help="Try only these, such as L9H9,MLP0,L0N780 or a layer's number; or a table's file."),
]
DirectionFlag = Annotated[str | None, flag("Task", "denoise (the default) or noise.")]
MethodFlag = Annotated[str | None, flag("Task", "exact (the default), gradient or integrated.")]

_SITES = "head (the default), residual, attention, mlp, query, key, value, pattern or neuron."


class NeuronTable(str, Enum):
    nodes = "nodes"
    curve = "curve"
    checks = "checks"


@dataclass
class SplitTaskFlags(TaskFlags):
    """For a command that holds out some pairs, so that a task file has a use for a seed too."""

    seed: Annotated[int | None, flag("Task", "Seed of a named task, and of the split.")] = None

    def __post_init__(self) -> None:
        seed, self.seed = self.seed, None
        super().__post_init__()
        self.seed = seed


def patch(
    model: ModelFlags,
    task: TaskFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    site: Annotated[str | None, Option(help=_SITES)] = None,
    by_position: Annotated[bool, Option("--by-position", help="Each position apart.")] = False,
    positions: Annotated[
        list[str] | None, Option(help="Only these positions apart, such as 3,-2,end.")
    ] = None,
    direction: DirectionFlag = None,
    method: MethodFlag = None,
    only: OnlyFlag = None,
    by_prompt: Annotated[bool, Option("--by-prompt", help="Rows for each pair.")] = False,
    window: Annotated[
        int | None, Option(help="Patch so many neighbouring layers together.")
    ] = None,
    steps: Annotated[int | None, Option(help="Of --method integrated; 5 by default.")] = None,
) -> None:
    """Patch activations between a task's clean and corrupt prompts."""
    where = _indices_or_names(positions) or by_position
    options = given(model, running, site=site, direction=direction, method=method)
    options |= given(by_position=where, only=_only(only), by_prompt=by_prompt)
    options |= given(window=window, steps=steps)
    table = cp.patch(*task.arguments(model, running), **options)
    output.emit(table, best_by="effect")
    plot.draw("plot_effects", table)


def patch_paths(
    targets: Annotated[
        list[str], Option("--targets", "--target", help="Such as L9H9.q,L9H6.q or logits.")
    ],
    model: ModelFlags,
    task: TaskFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    position: Annotated[str | None, Option(help="An index, or a name from the task.")] = None,
    only: OnlyFlag = None,
) -> None:
    """Patch each earlier head along its paths to some targets."""
    options = given(model, running, position=position, only=_only(only))
    table = cp.patch_paths(*task.arguments(model, running), listed(targets) or [], **options)
    output.emit(table, best_by="effect")
    plot.draw("plot_effects", table)


def find_directions(
    model: ModelFlags,
    task: SplitTaskFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    at: Annotated[
        list[str] | None, Option(help="Places, such as L3,MLP0; each layer's stream by default.")
    ] = None,
    positions: Annotated[list[str] | None, Option(help="Such as 3,-2,end; all by default.")] = None,
) -> None:
    """Find the direction that carries a task at each place, and test it on held-out pairs."""
    options = given(model, running, at=listed(at) or None, seed=task.seed)
    options |= given(positions=_indices_or_names(positions))
    table = cp.find_directions(*task.arguments(model, running), **options)
    on_screen = output.out is None and sys.stdout.isatty()
    output.emit(table.drop(columns="vector") if on_screen else table, best_by="effect")
    if on_screen:
        note("For the vectors, use --out.")
    plot.draw("plot_effects", table)


def find_neurons(
    model: ModelFlags,
    task: SplitTaskFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    top_k: Annotated[int | None, Option(help="How many to keep; 50 by default.")] = None,
    table: Annotated[
        NeuronTable | None, flag("Output", "nodes (the default), curve or checks.", metavar="NAME")
    ] = None,
) -> None:
    """Find the neurons that carry a task, and test them on held-out pairs."""
    options = given(model, running, top_k=top_k, seed=task.seed)
    found = cp.find_neurons(*task.arguments(model, running), **options)
    name = (table or NeuronTable.nodes).value
    output.tell(str(found), getattr(found, name), asked=table is not None)
    if name == "nodes":
        plot.draw("plot_effects", found.nodes)
    else:
        plot.draw("plot_faithfulness", found)


def _only(texts: list[str] | None) -> int | str | list[int | str] | None:
    """One name is passed on alone, since it may be a file's."""
    names = _indices_or_names(texts)
    return names[0] if names and len(names) == 1 else names


def _indices_or_names(texts: list[str] | None) -> list[int | str] | None:
    names = listed(texts) or []
    return [int(name) if name.removeprefix("-").isdecimal() else name for name in names] or None
