"""From a function's parameter to a flag, and from the flag's text back to an argument.

A parameter's annotation decides both. Nothing here imports torch or pandas until a flag is read.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.markup import escape

from circuit_probe.cli.edits import read_edit, read_vector
from circuit_probe.cli.signatures import Parameter, choices
from circuit_probe.errors import InputError

_OUTPUTS = ("out", "plot")
"""The flags that name a file to write."""


class Flag(NamedTuple):
    parameter: Parameter
    panel: str | None = None
    """Its heading in `--help`."""
    spellings: tuple[str, ...] = ()
    """How it is typed, if not as the parameter's name."""
    positional: bool = False

    @property
    def typed(self) -> str:
        return (*self.spellings, f"--{self.parameter.name.replace('_', '-')}")[0]

    def for_typer(self) -> inspect.Parameter:
        """A flag that is left out is `None`, so that the function's own default holds."""
        name, annotation, meaning, default = self.parameter
        kind, names = _kind(annotation), self.spellings or (self.typed,)
        if kind.type is bool and default != "False":
            names = (f"{self.typed}/--no-{self.typed[2:]}",)
        shown = default not in (None, "None", "False") and str(default).strip("'(,)")
        allowed = f"One of {', '.join(listed)}." if (listed := choices(annotation)) else ""
        text = escape(" ".join(filter(None, [allowed, meaning.replace("`", ""), kind.hint])))
        options: dict[str, Any] = {"help": text, "show_default": shown}
        info = (
            typer.Argument(**options)
            if self.positional
            else typer.Option(*names, rich_help_panel=self.panel, **options)
        )
        return inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if default is None else None,
            annotation=Annotated[kind.type | None, info],
        )


class Given:
    """The flags that the user set. Whatever no one has read by the end does not apply."""

    def __init__(self, flags: dict[str, Flag], values: dict[str, Any]) -> None:
        self.flags, self._read = flags, set[str]()
        self._values = {
            name: value
            for name, value in values.items()
            if value not in (None, [])
            and (value, flags[name].parameter.default) != (False, "False")
        }
        self._refuse_overwriting_inputs()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        """A flag's value, as its function takes it."""
        if name not in self:
            return default
        self._read.add(name)
        flag = self.flags[name]
        value, annotation = self._values[name], flag.parameter.annotation
        turns_off = annotation.endswith("None") and flag.parameter.default not in (None, "None")
        if turns_off and str(value).lower() == "none":
            return None
        return _kind(annotation).read(value, flag.typed)

    def some(self, *names: str) -> dict[str, Any]:
        """Those of these flags that were set, as keywords."""
        return {name: self.get(name) for name in names if name in self}

    def refuse_unread(self, where: str) -> None:
        for name in self._values:
            if name not in self._read:
                raise InputError(f"{self.flags[name].typed} does not apply {where}.")

    def _refuse_overwriting_inputs(self) -> None:
        """No output may be a file that the command reads, by any name or link."""
        outputs = [name for name in _OUTPUTS if name in self and _is_file(self._values[name])]
        for output, name in product(outputs, self._values.keys() - _OUTPUTS):
            value, target = self._values[name], os.path.expanduser(self._values[output])
            texts = list(map(str, value if isinstance(value, list) else [value]))
            if name == "edits":  # Its file stands among other words.
                texts += [word for text in texts for word in re.split(r"[\s*'\"]", text)]
            if any(
                os.path.samefile(os.path.expanduser(x), target) for x in filter(_is_file, texts)
            ):
                raise InputError(
                    f"--{output} {self._values[output]} is the input given as {name}, which would "
                    "be overwritten. Choose another file."
                )


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(os.path.expanduser(path))


def has_flag(parameter: Parameter) -> bool:
    """A function, or a list with an entry for each prompt, cannot be typed."""
    return not re.search(r"^Callable|Detector|Iterable\[Hashable|GroupsLike", parameter.annotation)


def _numbers(text: str, flag: str, number: type = int) -> list[Any]:
    try:
        return [number(part) for part in text.rstrip(", ").split(",")]
    except ValueError:
        what = "whole numbers" if number is int else "numbers"
        raise InputError(
            f"{flag} is {text!r}, but must be {what} and commas, such as 1,2."
        ) from None


def _one_or_range(text: str, flag: str) -> int | tuple[int, ...]:
    first, *rest = _numbers(text, flag)
    return (first, *rest) if rest else first


def _window(text: str, flag: str) -> Any:
    return (
        _one_or_range(text, flag) if re.fullmatch(r"[\d, -]+", text) else _positions([text], flag)
    )


def _names(texts: list[str], flag: str) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",")]


def _only(texts: list[str], flag: str) -> Any:
    """One name is passed on alone, since it may be a file's."""
    names = [int(name) if name.isdecimal() else name for name in _names(texts, flag)]
    return names[0] if len(names) == 1 else names


def _positions(texts: list[str], flag: str) -> Any:
    from circuit_probe.inputs.prompts.positions import from_flag

    found = from_flag(",".join(texts))
    return found.shared[0] if len(found.shared) == 1 else found


def _prompt_file(path: Path, flag: str) -> Any:
    from circuit_probe.inputs.files.user_tables import read_prompt_file

    return read_prompt_file(path).prompts


def _circuit_file(path: Path, flag: str) -> Any:
    from circuit_probe.analyses.circuits.circuit_argument import read_circuit_file

    return read_circuit_file(path)


def _json_file(path: Path, flag: str) -> Any:
    from circuit_probe.inputs.files.text import read_json

    return read_json(path)


def _json_or_text(text: str, flag: str) -> Any:
    from circuit_probe.inputs.files.text import parse_json

    return parse_json(text, flag) if text.lstrip().startswith("{") else text


class _Kind(NamedTuple):
    type: Any
    read: Callable[[Any, str], Any] = lambda value, flag: value
    hint: str = ""


_KINDS = {
    r"^bool( \| None)?$": _Kind(bool),
    r"^int( \| None)?$": _Kind(int),
    r"^float( \| None)?$": _Kind(float),
    r"^PathLike": _Kind(Path),
    r"^(Iterable|Sequence)\[int\]": _Kind(str, _numbers, "Such as 0,1."),
    r"^Iterable\[float\]": _Kind(str, lambda text, flag: _numbers(text, flag, float)),
    r"^Period": _Kind(str, _one_or_range, "Such as 40, or 25,50."),
    r"^Window": _Kind(str, _window, "Such as 50, or 40,60, or user."),
    r"^(HeadsLike|PlacesLike)": _Kind(list[str], _names, "Separate several with commas."),
    r"^OnlyLike": _Kind(list[str], _only),
    r"Position": _Kind(list[str], _positions, "Such as 3,end,user or 'span:Eiffel Tower'."),
    r"Iterable\[(TokenLike|Model)\]|^list\[str\]": _Kind(list[str], hint="Repeat for more."),
    r"^PromptsLike": _Kind(Path, _prompt_file, "A file of prompts."),
    r"Circuit": _Kind(Path, _circuit_file, "Give it as a file."),
    r"^Frequencies": _Kind(Path, _json_file, "A JSON file."),
    r"^(DeviceMap|Mapping\[str, Any\] \| None)": _Kind(
        str, _json_or_text, "Write it as JSON, with true and false."
    ),
    r"^Edit": _Kind(list[str], lambda texts, flag: list(map(read_edit, texts))),
    r"^Tensor": _Kind(str, lambda text, flag: read_vector(text), "A .npy, .pt or .safetensors."),
}
"""By the first pattern that a parameter's annotation matches. Any other flag is plain text."""


def _kind(annotation: str) -> _Kind:
    return next((kind for key, kind in _KINDS.items() if re.search(key, annotation)), _Kind(str))
