"""The `circuit-probe` command."""

import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from circuit_probe.cli import (
    circuit_commands,
    head_commands,
    job_commands,
    model_commands,
    prediction_commands,
    steering_commands,
    stored_commands,
    task_commands,
    weights_command,
)
from circuit_probe.cli.flag_groups import command
from circuit_probe.cli.terminal import note, tolerate_any_encoding
from circuit_probe.errors import InputError
from circuit_probe.version import __version__

_PANELS: dict[str, list[Callable[..., None]]] = {
    "A model": [
        prediction_commands.explain,
        model_commands.score,
        weights_command.weights,
        circuit_commands.circuit,
        model_commands.report,
        model_commands.check,
    ],
    "A task": [
        task_commands.patch,
        task_commands.patch_paths,
        circuit_commands.score_edges,
        circuit_commands.evaluate_circuit,
        stored_commands.compare_circuits,
        task_commands.find_neurons,
    ],
    "Activations": [
        steering_commands.record,
        task_commands.find_directions,
        steering_commands.generate,
    ],
    "Heads in depth": [
        head_commands.ablate_heads,
        head_commands.token_losses,
        head_commands.in_context_score,
        head_commands.explain_attention,
        head_commands.induction_profile,
        head_commands.top_examples,
    ],
    "Long jobs": [job_commands.sweep, job_commands.train],
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for panel, functions in _PANELS.items():
    for function in functions:
        app.command(rich_help_panel=panel)(command(function))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"circuit-probe {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find, read, test and steer the circuits of a language model."""


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    note(f"Warning: {message}")


def main(arguments: list[str] | None = None) -> None:
    tolerate_any_encoding()
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="circuit-probe")
        except (InputError, OSError) as error:
            note(f"Error: {error}")
            sys.exit(2)
