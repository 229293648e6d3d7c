"""The labels of places in a model, and the one parser that reads them.

| label | place |
| --- | --- |
| `embed` | what the embedding writes to the residual stream |
| `L3`, `final` | the stream that enters layer 3; the stream after the last layer |
| `ATTN3`, `MLP3`, `MIX3` | what that sublayer writes to the stream |
| `L3H0`, `L3H0.q`, `.k`, `.v` | a head's output; its query, key and value |
| `L3N589`, `L3N` | one neuron of an MLP; all of that layer's |
| `L3.F17`, `L3.F`, `L3.error` | a feature of the dictionary at `L3`; all; what they leave out |
| `logits` | the model's output, as the target of an edge |

This file knows no model. To add a kind of place, give it a label here, and say which activation
it is in `engine/places/places.py`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from circuit_probe.errors import InputError, is_integer

HeadLike: TypeAlias = str | tuple[int, int]
"""`"L5H10"`, `"5.10"` or `(5, 10)`."""
HeadsLike: TypeAlias = HeadLike | Iterable[HeadLike]
PlaceLike: TypeAlias = HeadLike
"""The label of a place, such as `"L3"`, `"MLP3"`, `"L3H0.q"` or `"L3N589"`."""
PlacesLike: TypeAlias = PlaceLike | Iterable[PlaceLike]

_LABELS = {
    "embed": "embed",
    "final": "final",
    "logits": "logits",
    "residual": "L{layer}",
    "attention": "ATTN{layer}",
    "mlp": "MLP{layer}",
    "mixer": "MIX{layer}",
    "head": "L{layer}H{unit}",
    "query": "L{layer}H{unit}.q",
    "key": "L{layer}H{unit}.k",
    "value": "L{layer}H{unit}.v",
    "neuron": "L{layer}N{unit?}",
    "feature": "{of}.F{unit?}",
    "error": "{of}.error",
}
"""How each kind of place is written. `{unit?}` is left out to mean all of them."""

_LENS_HEAD = ("head", "{layer}.{unit}")
"""How TransformerLens and most papers write a head. It is read, and never written."""


def _pattern(spelling: str) -> re.Pattern[str]:
    fields = {
        "layer": r"(?P<layer>\d{1,9})",
        "unit": r"(?P<unit>\d{1,9})",
        "unit?": r"(?P<unit>\d{1,9})?",
        "of": r"(?P<of>[\w.]{1,30})",
    }
    filled = re.sub(r"\{(.*?)\}", lambda field: fields[field[1]], spelling.replace(".", r"\."))
    return re.compile(filled, re.IGNORECASE)


_PATTERNS = [(kind, _pattern(spelling)) for kind, spelling in (*_LABELS.items(), _LENS_HEAD)]


@dataclass(frozen=True)
class Place:
    """A parsed label."""

    kind: str
    layer: int | None = None
    unit: int | None = None
    """Which head, neuron or feature. `None` is the whole activation."""
    of: Place | None = None
    """For a feature or an error, the place whose activation the dictionary describes."""

    @property
    def label(self) -> str:
        unit = "" if self.unit is None else self.unit
        spelling = _LABELS[self.kind].replace("?", "")
        return spelling.format(layer=self.layer, unit=unit, of=self.of and self.of.label)


class Head(NamedTuple):
    layer: int
    head: int

    @property
    def label(self) -> str:
        return f"L{self.layer}H{self.head}"


def as_place(value: object) -> Place | None:
    """The place that a label names, in either case, or `None` if it names none."""
    value = _plain(value)
    if isinstance(value, Place):
        return value
    if (pair := _two_integers(value)) and min(pair) >= 0:
        return Place("head", *pair)
    for kind, pattern in _PATTERNS if isinstance(value, str) else ():
        if match := pattern.fullmatch(str(value).strip()):
            parts = match.groupdict()
            layer, unit = (int(parts[x]) if parts.get(x) else None for x in ("layer", "unit"))
            if "of" not in parts:
                return Place(kind, layer, unit)
            of = as_place(parts["of"])
            return Place(kind, of.layer, unit, of) if of and of.of is None else None
    return None


def parse_place(value: object) -> Place:
    """`as_place`, with an error that shows how places are written."""
    if place := as_place(value):
        return place
    raise InputError(
        f'{value!r:.60} is not a place{_float_trap(value)}. Write one like "L3" (the stream '
        'into layer 3), "MLP3", "L3H0" (a head), "L3H0.q", "L3N589" (a neuron) or "final".'
    )


def parse_places(values: object) -> list[Place]:
    """Read one place or a list of them, keeping the order and dropping repeats."""
    if isinstance(listed := _plain(values), list) and (two := _two_integers(listed)):
        raise InputError(
            f'{listed} could be two layers or one head. Write ["L{two[0]}", "L{two[1]}"] for the '
            f'stream into those layers, or "L{two[0]}H{two[1]}" for the head.'
        )
    places = list(dict.fromkeys(map(parse_place, one_or_many(values))))
    if not places:
        raise InputError('The list of places is empty. Name at least one, such as ["L1"].')
    return places


def parse_head(value: object) -> Head:
    """Read `(5, 10)`, `"L5H10"` or `"5.10"`."""
    place = as_place(value)
    if place is None or place.kind != "head" or place.layer is None or place.unit is None:
        raise InputError(
            f"{_plain(value)!r} is not a head{_float_trap(value)}. "
            'Write (5, 10), "L5H10" or "5.10".'
        )
    return Head(place.layer, place.unit)


def parse_heads(values: object) -> list[Head]:
    """Read one head or a list of them, keeping the order and dropping repeats."""
    heads = list(dict.fromkeys(map(parse_head, one_or_many(values))))
    if not heads:
        raise InputError('heads is empty. Name at least one, such as ["L1H2"].')
    return heads


def parse_layers(values: object) -> list[int] | None:
    """Read one layer or a list of them. `None` stands for all."""
    if values is None:
        return None
    values = _plain(values)
    layers: list[Any] = list(values) if isinstance(values, Iterable) else [values]
    if not layers or not all(is_integer(layer) and layer >= 0 for layer in layers):
        raise InputError(f"layers is {values!r}, but must list layer numbers, such as [0, 1].")
    return sorted({int(layer) for layer in layers})


def one_or_many(values: object) -> list[object]:
    """One label, or several, as a list. Two integers are one head."""
    values = _plain(values)
    if isinstance(values, str) or _two_integers(values) or not isinstance(values, Iterable):
        return [values]
    return list(values)


def by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    grouped: dict[int, list[int]] = {}
    for layer, head in sorted(heads):
        grouped.setdefault(layer, []).append(head)
    return grouped


def _plain(value: object) -> object:
    """An array, a tensor or a table's column as Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _two_integers(value: object) -> tuple[int, int] | None:
    if isinstance(value, tuple | list) and len(value) == 2 and all(map(is_integer, value)):
        return int(value[0]), int(value[1])
    return None


def _float_trap(value: object) -> str:
    return ": as a float, 5.10 is 5.1" if isinstance(_plain(value), float) else ""
