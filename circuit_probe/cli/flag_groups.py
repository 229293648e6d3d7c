"""Letting a command take a group of flags as one argument."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from typer import Option

from circuit_probe.errors import InputError

_OUTPUTS = ("out", "plot")


def flag(panel: str, text: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **options)


def command(function: Callable[..., None]) -> Callable[..., None]:
    """For typer, each argument whose type is a dataclass becomes a flag for each of its fields."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any]
    groups = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    flags = {
        name: inspect.signature(groups[name]).parameters if name in groups else {name: own[name]}
        for name in own
    }

    @functools.wraps(function)
    def call(**values: Any) -> None:
        _keep_inputs(values)
        built = {
            name: group(**{field: values.pop(field) for field in flags[name]})
            for name, group in groups.items()
        }
        function(**built, **values)

    flat = [p.replace(kind=p.KEYWORD_ONLY) for group in flags.values() for p in group.values()]
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call


def given(*groups: Any, **values: Any) -> dict[str, Any]:
    """Options for a function. What the user left out is left to that function's default."""
    for group in groups:
        values |= group.options() if hasattr(group, "options") else asdict(group)
    return {name: value for name, value in values.items() if value is not None}


def refuse(options: dict[str, Any], where: str) -> None:
    for name in options:
        raise InputError(f"--{name.replace('_', '-')} does not apply {where}.")


def integers(name: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.rstrip(", ").split(",")]
    if not all(part.isdecimal() and len(part) < 20 for part in parts):
        raise InputError(f"{name} is {text!r}, but must be whole numbers and commas, such as 0,1.")
    return list(map(int, parts))


def one_or_range(name: str, text: str | None) -> int | tuple[int, ...] | None:
    found = integers(name, text)
    return None if found is None else found[0] if len(found) == 1 else tuple(found)


def listed(texts: list[str] | None) -> list[str] | None:
    """The names in a flag that may be repeated, and may hold commas."""
    return texts and [name.strip() for text in texts for name in text.split(",")]


def _keep_inputs(values: dict[str, Any]) -> None:
    """No output may be a file that the command reads, by any name or link."""
    files = {
        name: os.path.expanduser(value)
        for name, value in values.items()
        if isinstance(value, str | Path) and os.path.isfile(os.path.expanduser(value))
    }
    for output in files.keys() & _OUTPUTS:
        for name in files.keys() - _OUTPUTS:
            if os.path.samefile(files[output], files[name]):
                raise InputError(
                    f"--{output} {values[output]} is the input given as {name}, which would be "
                    "overwritten. Choose another file."
                )
