"""The `circuit-probe` command."""

import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from circuit_probe.cli import circuits, heads, induction, jobs, weights
from circuit_probe.cli.flags import command
from circuit_probe.cli.terminal import note, tolerate_any_encoding
from circuit_probe.errors import InputError
from circuit_probe.version import __version__

_PANELS: dict[str, list[Callable[..., None]]] = {
    "A model": [heads.score, weights.weights, circuits.circuit, heads.report, heads.check],
    "A task": [
        circuits.patch,
        circuits.patch_paths,
        circuits.score_edges,
        circuits.evaluate_circuit,
    ],
    "Heads in depth": [
        induction.ablate_heads,
        induction.token_losses,
        induction.in_context_score,
        induction.explain_attention,
        induction.induction_profile,
        induction.top_examples,
    ],
    "Long jobs": [jobs.sweep, jobs.train],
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
    """Find, read and test the attention circuits of a language model."""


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
