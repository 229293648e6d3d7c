"""The `circuit-probe` command."""

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from circuit_probe.cli.commands import PANELS, Command
from circuit_probe.cli.flags import Given
from circuit_probe.cli.signatures import signature
from circuit_probe.cli.terminal import note, tolerate_any_encoding
from circuit_probe.errors import InputError
from circuit_probe.version import __version__


def _for_typer(command: Command) -> Callable[..., None]:
    """Typer takes a command's flags from a function's signature."""
    flags = command.flags()

    def run(**values: Any) -> None:
        command.run(command.function, Given(flags, values))

    parameters = [flag.for_typer() for flag in flags.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    run.__doc__ = command.summary or signature(command.function).summary.replace("`", "")
    return run


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for panel, commands in PANELS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(_for_typer(command))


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
