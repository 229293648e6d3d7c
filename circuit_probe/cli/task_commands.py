"""The commands that patch activations between the clean and corrupt prompts of a task."""

from typing import Annotated

from typer import Option

import circuit_probe as cp
from circuit_probe.cli.circuit_commands import circuit, evaluate_circuit, score_edges  # noqa: F401
from circuit_probe.cli.flag_groups import flag, given, listed
from circuit_probe.cli.output import Output, Plot
from circuit_probe.cli.shared_flags import ModelFlags, RunFlags, TaskFlags

OnlyFlag = Annotated[
    list[str] | None, Option(help="Try only these nodes or layers, such as L9H9,MLP0.")
]
DirectionFlag = Annotated[str | None, flag("Task", "denoise (the default) or noise.")]
MethodFlag = Annotated[str | None, flag("Task", "exact (the default) or gradient.")]

_SITES = "head (the default), residual, attention, mlp, query, key, value, pattern or neuron."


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
) -> None:
    """Patch activations between a task's clean and corrupt prompts."""
    places = _indices_or_names(positions) or by_position
    options = given(model, running, site=site, direction=direction, method=method)
    options |= given(by_position=places, only=_indices_or_names(only), by_prompt=by_prompt)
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
    options = given(model, running, position=position, only=_indices_or_names(only))
    table = cp.patch_paths(*task.arguments(model, running), listed(targets) or [], **options)
    output.emit(table, best_by="effect")
    plot.draw("plot_effects", table)


def _indices_or_names(texts: list[str] | None) -> list[int | str] | None:
    names = listed(texts) or []
    return [int(name) if name.removeprefix("-").isdecimal() else name for name in names] or None
