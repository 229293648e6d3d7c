"""The `circuit-probe` command."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

from circuit_probe.cli import analyses, jobs
from circuit_probe.cli.output import note
from circuit_probe.errors import InputError
from circuit_probe.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    analyses.score,
    analyses.weights,
    analyses.circuit,
    analyses.report,
    jobs.sweep,
    jobs.train,
):
    app.command()(command)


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Tokens can be in any script.
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="circuit-probe")
        except (InputError, OSError) as error:
            note(f"Error: {error}")
            sys.exit(2)
