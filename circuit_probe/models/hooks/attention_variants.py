"""Other ways to write attention, turned into the products and softmax that we recognise."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from torch import Tensor


def as_product(
    multiply: Callable[[Tensor, Tensor], Tensor], equation: Any, *operands: Any
) -> Tensor | None:
    """Compute an einsum by `multiply` if it is one batched matrix product, or else give `None`."""
    operands = operands[0] if operands and not isinstance(operands[0], Tensor) else operands
    equation = str(equation).replace(" ", "")
    if "..." in equation and operands:  # No equation can have digits of its own.
        n_named = len(equation.split(",")[0].replace("...", ""))
        equation = equation.replace("...", "0123"[: max(0, operands[0].ndim - n_named)])
    letters = re.fullmatch(r"(\w+),(\w+)->(\w+)", equation)
    if letters is None or {len(set(part)) for part in letters.groups()} not in ({3}, {4}):
        return None
    (first, second, out), (a, b) = letters.groups(), operands
    if not a.ndim == b.ndim == len(first) == len(second) == len(out):
        return None
    rows, columns = [x for x in first if x not in second], [x for x in second if x not in first]
    if len(rows) != 1 or len(columns) != 1 or not {*rows, *columns} <= set(out):
        return None
    if out.index(rows[0]) > out.index(columns[0]):
        first, second, a, b, rows, columns = second, first, b, a, columns, rows
    shared = [x for x in first if x in second and x in out]
    summed = [x for x in first if x not in out]
    a = a.permute([first.index(x) for x in (*shared, *rows, *summed)])
    b = b.permute([second.index(x) for x in (*shared, *summed, *columns)])
    order = [*shared, *rows, *columns]
    return multiply(a, b).permute([order.index(x) for x in out])


@cache
def with_visible_body(function: Any) -> Any:
    """Copy a torch function, so that a `TorchFunctionMode` sees the calls inside it."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)
