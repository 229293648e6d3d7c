"""The commands that hand over activations and change them: `record` and `generate`."""

import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import circuit_probe as cp
from circuit_probe.cli.flag_groups import given, listed
from circuit_probe.cli.output import Output
from circuit_probe.cli.shared_flags import ModelFlags, RequiredPromptFlags, RunFlags
from circuit_probe.cli.terminal import note, say
from circuit_probe.errors import InputError, first_line
from circuit_probe.labels import parse_place

if TYPE_CHECKING:
    import numpy as np

_CHANGES = ("add", "set", "scale", "remove")
_SHOWN = ("prompt", "text", "text_edited")
_EDIT_HELP = (
    'PLACE add|set|scale|remove VALUE, then optionally at POSITIONS: "L10N1318 set 0", or '
    '"L2 add 2*directions.parquet at -1". VALUE is a number, a .npy file, or a table from '
    "find-directions. Repeat for more."
)


def record(
    model: ModelFlags,
    prompts: RequiredPromptFlags,
    running: RunFlags,
    at: Annotated[list[str], Option(help="Places, such as L6,L3H0,L3N.")],
    out: Annotated[Path, Option(help="The folder. After a crash, the same command finishes it.")],
    positions: Annotated[
        str | None, Option(help="Indices, such as 0,-1, or text to find; all by default.")
    ] = None,
) -> None:
    """Record activations to a folder, for cp.read_activations."""
    options = given(prompts, running, model, positions=_positions(positions))
    found = cp.record(model.load(), at=listed(at) or [], out=out, **options)
    note(f"Wrote {found} to {out}")


def generate(
    model: ModelFlags,
    prompts: RequiredPromptFlags,
    running: RunFlags,
    output: Output,
    edit: Annotated[list[str] | None, Option(help=_EDIT_HELP)] = None,
    max_new_tokens: Annotated[int | None, Option(help="32 by default.")] = None,
    temperature: Annotated[float | None, Option(help="0, the default, is greedy.")] = None,
    seed: Annotated[int | None, Option(help="Of the sampling; 0 by default.")] = None,
) -> None:
    """Continue prompts, with and without edits."""
    edits = [_edit(text) for text in edit or []]
    sampling = given(max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
    options = given(prompts, running, model) | sampling
    table = cp.generate(model.load(), options.pop("prompts"), *edits, **options)
    if output.out is not None or not sys.stdout.isatty():
        output.emit(table)
        return
    for row in table.to_dict("records"):
        say("\n".join(f"{name:<12}{row[name]!r}" for name in _SHOWN if name in row) + "\n")


def _positions(text: str | None) -> list[int] | str | None:
    if text is not None and re.fullmatch(r"-?\d{1,9}(, *-?\d{1,9})*", text):
        return [int(part) for part in text.split(",")]
    return text


def _edit(text: str) -> "cp.Edit":
    words = []
    with suppress(ValueError):  # An unclosed quote.
        words = shlex.split(text.replace("\\", "\\\\"))
    if not (len(words) == 3 or words[3:-1] == ["at"]) or words[1] not in _CHANGES:
        raise InputError(f"--edit {text!r:.80} is not an edit. Write {_EDIT_HELP}")
    place, change, value = words[:3]
    is_quoted = text.rstrip()[-1] in "'\""
    positions = None if not words[3:] else words[4] if is_quoted else _positions(words[4])
    return cp.Edit(place, positions=positions, **{change: _value(value, place)})  # type: ignore[arg-type]


def _value(text: str, place: str) -> "float | np.ndarray":
    """A number; or a file's vector, perhaps after a factor and `*`."""
    import numpy as np

    with suppress(ValueError):
        return float(text)
    factor, name = 1.0, text
    with suppress(ValueError):
        number, rest = text.split("*", 1)
        factor, name = float(number), rest
    if name.lower().endswith(".npy"):
        try:
            return factor * np.load(Path(name).expanduser())
        except (OSError, ValueError, EOFError, TypeError) as error:
            raise InputError(f"Cannot read a vector from {name}: {first_line(error)}") from error
    table, label = cp.read_table(name), parse_place(place).label
    rows = table[table["label"] == label] if {"label", "effect", "vector"} <= set(table) else []
    if not len(rows):
        raise InputError(f"{name} is not a table from find-directions with a row for {label}.")
    best = table.loc[table["effect"].where(table["label"] == label).idxmax()]
    note(f"Using the direction of {label} at position {best['position']}, whose effect is largest.")
    return factor * np.array(best["vector"])
