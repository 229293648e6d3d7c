"""Lets a command take a group of flags as one argument, and parses the values of flags.

A group is a dataclass whose fields are typer options. `command` turns an argument of that type
into a flag for each field, and `given` turns the group back into keyword options.
"""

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
"""The flags that name a file to write."""


def flag(panel: str, text: str, *names: str, **options: Any) -> Any:
    """A typer option that `--help` lists under the heading `panel`."""
    return Option(*names, help=text, rich_help_panel=panel, **options)


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap a function for typer, with a flag for each field of each dataclass that it takes."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any]
    groups = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    flags = {
        name: inspect.signature(groups[name]).parameters if name in groups else {name: own[name]}
        for name in own
    }

    @functools.wraps(function)
    def call(**values: Any) -> None:
        _refuse_overwriting_inputs(values)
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
    """The flags that the user set, as keyword options. The rest keep the function's defaults."""
    for group in groups:
        values |= group.options() if hasattr(group, "options") else asdict(group)
    return {name: value for name, value in values.items() if value is not None}


def refuse(options: dict[str, Any], where: str) -> None:
    """Raise if any of these options was given, since it does not apply `where`."""
    for name in options:
        raise InputError(f"--{name.replace('_', '-')} does not apply {where}.")


def integers(name: str, text: str | None) -> list[int] | None:
    """Parse `0,1,2`."""
    if text is None:
        return None
    parts = [part.strip() for part in text.rstrip(", ").split(",")]
    if not all(part.isdecimal() and len(part) < 20 for part in parts):
        raise InputError(f"{name} is {text!r}, but must be whole numbers and commas, such as 0,1.")
    return list(map(int, parts))


def one_or_range(name: str, text: str | None) -> int | tuple[int, ...] | None:
    """Parse `40` as a number, and `25,50` as a pair."""
    found = integers(name, text)
    return None if found is None else found[0] if len(found) == 1 else tuple(found)


def listed(texts: list[str] | None) -> list[str] | None:
    """The names in a flag that may be repeated, and may hold commas."""
    return texts and [name.strip() for text in texts for name in text.split(",")]


def _refuse_overwriting_inputs(values: dict[str, Any]) -> None:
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
