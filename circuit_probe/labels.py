"""Naming heads and layers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from circuit_probe.errors import InputError, is_integer

_NAME = re.compile(r"L(\d+)H(\d+)|(\d+)\.(\d+)", re.IGNORECASE)

HeadLike: TypeAlias = str | tuple[int, int]
"""`"L5H10"`, `"5.10"` or `(5, 10)`."""
HeadsLike: TypeAlias = HeadLike | Iterable[HeadLike]
PlaceLike: TypeAlias = HeadLike
"""The label of a place, such as `"L3"`, `"MLP3"`, `"L3H0.q"` or `"L3N589"`."""


class Head(NamedTuple):
    layer: int
    head: int

    @property
    def label(self) -> str:
        return f"L{self.layer}H{self.head}"


def parse_head(value: Any) -> Head:
    """Read `(5, 10)`, `"L5H10"` or `"5.10"`."""
    value = _plain(value)
    if isinstance(value, str) and (match := _NAME.fullmatch(value.strip())):
        return Head(*(int(part) for part in match.groups() if part is not None))
    if _is_pair(value) and min(value) >= 0:
        return Head(int(value[0]), int(value[1]))
    cause = ": as a float, 5.10 is 5.1" if isinstance(value, float) else ""
    raise InputError(f'{value!r} is not a head{cause}. Write (5, 10), "L5H10" or "5.10".')


def parse_heads(values: Any) -> list[Head]:
    """Read one head or a list of them, keeping the order and dropping repeats."""
    values = _plain(values)
    if isinstance(values, str) or _is_pair(values) or not isinstance(values, Iterable):
        values = [values]
    heads = list(dict.fromkeys(parse_head(value) for value in values))
    if not heads:
        raise InputError('heads is empty. Name at least one, such as ["L1H2"].')
    return heads


def parse_layers(values: Any) -> list[int] | None:
    """Read one layer or a list of them. `None` stands for all."""
    if values is None:
        return None
    values = _plain(values)
    layers = list(values) if isinstance(values, Iterable) else [values]
    if not layers or not all(is_integer(layer) and layer >= 0 for layer in layers):
        raise InputError(f"layers is {values!r}, but must list layer numbers, such as [0, 1].")
    return sorted({int(layer) for layer in layers})


def by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    grouped: dict[int, list[int]] = {}
    for layer, head in sorted(heads):
        grouped.setdefault(layer, []).append(head)
    return grouped


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(is_integer, value))
