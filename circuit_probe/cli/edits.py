"""Edits and vectors as the command line writes them."""

from __future__ import annotations

import shlex
from contextlib import suppress
from typing import Any

import circuit_probe as cp
from circuit_probe.cli.terminal import note
from circuit_probe.errors import InputError, first_line
from circuit_probe.labels import parse_place

EDIT_HELP = (
    'PLACE add|set|scale|remove VALUE, then optionally at POSITIONS: "L10N1318 set 0", or '
    '"L2 add 2*directions.parquet at -1". VALUE is a number, a .npy, .pt or .safetensors file, or '
    "a table from find-directions. Or just the .json file from find-steering. Repeat for more."
)
_CHANGES = ("add", "set", "scale", "remove")
_TENSOR_FILES = (".npy", ".pt", ".pth", ".safetensors")


def read_edit(text: str) -> cp.Edit:
    from circuit_probe.inputs.prompts.positions import from_flag

    if text.lower().endswith(".json"):
        if not isinstance(stored := cp.read_circuit(text), cp.Steering):
            raise InputError(
                f"--edit {text} holds a {stored.kind}, and not find-steering's result."
            )
        return stored.edit
    words = []
    with suppress(ValueError):  # An unclosed quote.
        words = shlex.split(text.replace("\\", "\\\\"))
    if not (len(words) == 3 or words[3:-1] == ["at"]) or words[1] not in _CHANGES:
        raise InputError(f"--edit {text!r:.80} is not an edit. Write {EDIT_HELP}")
    place, change, value = words[:3]
    is_quoted = text.rstrip()[-1] in "'\"" and not words[-1].startswith("span:")
    positions: Any = None if not words[3:] else words[4] if is_quoted else from_flag(words[4])
    return cp.Edit(place, positions=positions, **{change: _value(value, place)})


def read_vector(name: str) -> Any:
    """The one tensor in a file. No code in it is run."""
    import numpy as np

    from circuit_probe.inputs.files.atomic import user_path
    from circuit_probe.models.loading.state_files import read_tensors

    path = user_path(name)
    try:
        found = np.load(path) if path.suffix.lower() == ".npy" else read_tensors(path)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read a vector from {name}: {first_line(error)}") from error
    tensors = list(found.values()) if isinstance(found, dict) else [found]
    if len(tensors) != 1 or not hasattr(tensors[0], "shape"):
        raise InputError(f"{name} must hold just one tensor. Save the vector in a file of its own.")
    return tensors[0]


def _value(text: str, place: str) -> Any:
    """A number; or a file's vector, perhaps after a factor and `*`."""
    import numpy as np

    from circuit_probe.inputs.files.export import SUFFIXES

    with suppress(ValueError):
        return float(text)
    factor, name = 1.0, text
    with suppress(ValueError):
        number, rest = text.split("*", 1)
        factor, name = float(number), rest
    if name.lower().endswith(_TENSOR_FILES):
        return factor * read_vector(name)
    if not name.lower().endswith(SUFFIXES):
        endings = ", ".join((*_TENSOR_FILES, *SUFFIXES))
        raise InputError(f"{name!r} must be a number, or a file that ends in one of {endings}.")
    table, label = cp.read_table(name), parse_place(place).label
    rows = table[table["label"] == label] if {"label", "effect", "vector"} <= set(table) else []
    if not len(rows):
        raise InputError(f"{name} is not a table from find-directions with a row for {label}.")
    best = table[table["label"] == label].sort_values("effect", ascending=False).iloc[0]
    if len(rows) > 1:
        if np.isnan(best["effect"]):
            raise InputError(
                f"{name} has no effect to choose a position of {label} by. Keep one row."
            )
        note(f"Using the direction at position {best['position']}, whose effect is largest.")
    return factor * np.array(best["vector"])
