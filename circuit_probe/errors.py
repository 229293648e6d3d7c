"""Errors, warnings, and the checks of plain arguments that raise them."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = str(Path(__file__).parent)
_SWITCHES = {"bool": (True, False), "bool | None": (True, False, None)}

held_warnings: ContextVar[list[str] | None] = ContextVar("held_warnings", default=None)
"""Where `warn` puts its messages instead, while a sweep runs a job. The sweep adds the step."""


class InputError(ValueError):
    """The caller's input is wrong. The message names the value, the cause and the fix.

    Example:
        >>> try:
        ...     cp.read_table("scores.xlsx")
        ... except cp.InputError as error:
        ...     print(error)
        scores.xlsx must end in one of .parquet, .csv, .tsv, .jsonl.
    """


class UnsupportedModelError(InputError):
    """An analysis cannot treat this model correctly. `cp.check` lists those that can.

    Example:
        >>> issubclass(cp.UnsupportedModelError, cp.InputError)
        True
    """


class UnknownOption(InputError, TypeError):
    """A keyword that the function lacks. It is a `TypeError` too, as Python's own would be."""


def known_options(function: F) -> F:
    """Answer a mistyped option with the nearest right one, and check those that are switches.

    Python would take the text `"False"` as true.
    """
    parameters = inspect.signature(function).parameters
    names = [name for name, each in parameters.items() if each.kind != each.VAR_POSITIONAL]
    called = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name, value in kwargs.items():
            if name not in parameters:
                others = ", ".join(each for each in names if each != "self")
                hint = nearest(name, names) or f" It takes {others}."
                raise UnknownOption(f"{called} has no option {name!r}.{hint}")
            if name not in names:
                raise UnknownOption(f"{called} takes its {name} as arguments with no keyword.")
            if choices := _SWITCHES.get(str(parameters[name].annotation)):
                check_choice(name, value, choices)
        return function(*args, **kwargs)

    return cast(F, checked)


def warn(message: str) -> None:
    """Warn at the first line outside this package, so that the user sees their own call."""
    if (held := held_warnings.get()) is not None:
        held.append(message)
        return
    frame, level, ours = inspect.currentframe(), 1, (_PACKAGE, contextlib.__file__)
    while frame is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for use inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_integer(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    if not is_integer(value) or value < low or (high is not None and value > high):
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise InputError(f"{name} is {value!r}, but must be an integer {allowed}.")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not low <= value <= high:
        raise InputError(f"{name} is {value!r}, but must be a number from {low:g} to {high:g}.")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if getattr(value, "ndim", 0) or value not in list(choices):
        listed = ", ".join(map(repr, choices))
        raise InputError(
            f"{name} is {value!r:.80}, but must be one of {listed}.{nearest(value, choices)}"
        )


def nearest(typed: object, names: Iterable[object]) -> str:
    """A sentence to end a message with, if one of the names is close to what was typed."""
    folded = {str(name).casefold(): name for name in names}
    close = difflib.get_close_matches(str(typed).casefold(), list(folded), n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""
