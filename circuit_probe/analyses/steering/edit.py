"""`cp.Edit`: one change to an activation, as a user describes it."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.engine.places.places import Located
from circuit_probe.errors import InputError, first_line, known_options
from circuit_probe.inputs.prompts.positions import PositionsLike, read_positions
from circuit_probe.labels import PlacesLike, parse_places

VectorLike: TypeAlias = float | Tensor | np.ndarray | Sequence[float] | Sequence[Sequence[float]]
RowFunction: TypeAlias = Callable[[Float[Tensor, "row width"]], Float[Tensor, "row width"]]

_INDEPENDENT = 1e-5
"""Directions to remove that differ by less than this angle are taken to be one."""


class Edit:
    """One change to an activation, for `cp.edited` or `cp.generate`.

    Give exactly one of `add`, `set`, `scale`, `remove` and `apply`. A tensor may be on any device
    and of any type. It is read at each use and gradients reach it, so a vector can be trained.

    Args:
        at: The place to change, such as `"L6"`, `"L3H0"` or `"L3N589"`; or several places.
        add: A vector to add, as wide as the place; or a number.
        set: A vector or a number that replaces the activation.
        scale: A number or a vector to multiply it by.
        remove: A direction to project out, or several as the rows of a matrix.
        apply: A function from the chosen tokens' activations, `[row, width]`, to new ones.
        positions: Which tokens; `None` is all. An index counts any BOS, or if negative counts from
            the prompt's end. Text means its last token, and a `cp.Span` all of them. The names are
            `"end"`, `"prompt"`, `"system"`, `"user"`, `"reply"`, and `"generated"`: each position
            that predicts a token of the reply. A set, range or slice is for every prompt. A list
            of lists or of texts, or a boolean `[batch, position]` mask, is each prompt's own.

    Example:
        >>> cp.Edit("L0H5", scale=0, positions="generated")
        Edit('L0H5', scale=0, positions='generated')
    """

    @known_options
    def __init__(
        self,
        at: PlacesLike,
        *,
        add: VectorLike | None = None,
        set: VectorLike | None = None,
        scale: VectorLike | None = None,
        remove: VectorLike | None = None,
        apply: RowFunction | None = None,
        positions: PositionsLike = None,
    ) -> None:
        if isinstance(positions, range) and positions and min(positions.start, positions.step) >= 0:
            positions = slice(positions.start, positions.stop, positions.step)  # It may run over.
        self._places, self._positions = parse_places(at), read_positions(positions)
        values = {"add": add, "set": set, "scale": scale, "remove": remove, "apply": apply}
        given = [name for name, value in values.items() if value is not None]
        if len(given) != 1:
            raise InputError(
                f"An Edit takes exactly one of {', '.join(values)}, but was given "
                f"{' and '.join(given) or 'none'}. For two changes, make two edits."
            )
        if apply is not None:
            _check_function(apply)
        self._change, self._function = given[0], apply
        self._value = (
            torch.zeros(()) if apply is not None else _as_tensor(given[0], values[given[0]])
        )

    def __repr__(self) -> str:
        note = self._note()
        given = self._positions and (self._positions.shared or note["positions"])
        if isinstance(given, tuple):
            given = given[0] if len(given) == 1 else list(given)
        where = "" if given is None else f", positions={given!r}"
        at = note["at"] if len(self._places) > 1 else self._places[0].label
        return f"Edit({at!r}, {self._change}={note[self._change]}{where})"

    def _note(self) -> dict[str, object]:
        """For a table's `attrs`. A vector is named by its size and a checksum."""
        value: object = getattr(self._function, "__name__", type(self._function).__name__)
        if self._function is None:
            numbers = self._value.detach().cpu().double()
            checksum = hashlib.sha256(numbers.contiguous().numpy().tobytes()).hexdigest()[:8]
            value = f"<{list(numbers.shape)} of norm {numbers.norm():.4g}, {checksum}>"
            if numbers.numel() == 1:
                value = int(number) if (number := float(numbers)).is_integer() else number
        labels = [place.label for place in self._places]
        positions = self._positions and self._positions.plain()
        return {"at": labels, self._change: value, "positions": positions}

    def _check_width(self, located: Located) -> None:
        shape = self._value.shape
        is_number = self._value.numel() == 1 and self._change != "remove"
        if self._function is None and not is_number and shape[-1:] != (located.width,):
            raise InputError(
                f"{self._change} has the shape {tuple(shape)}, but {located.place.label} has "
                f"{located.width:,} numbers for each token. Pass a vector of that width."
            )

    def _changed(self, x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        """The new activations. Those of `set` are left to broadcast."""
        if self._function is not None:
            new = self._function(x.clone())  # It may well write into what it is given.
            if not isinstance(new, Tensor) or new.shape != x.shape:
                got = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
                raise InputError(
                    f"apply was given activations of shape {tuple(x.shape)}, and returned {got}. "
                    "It must return a tensor of the same shape."
                )
            return new
        if self._change == "remove":
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            directions, duals = (_beside(each, wide) for each in _with_duals(self._value.clone()))
            return wide - (wide @ duals.T) @ directions
        value = _beside(self._value.reshape(-1), x)
        return (
            x + value if self._change == "add" else x * value if self._change == "scale" else value
        )


def _check_function(apply: RowFunction) -> None:
    try:
        inspect.signature(apply).bind("activations")
    except TypeError as error:
        raise InputError(
            f"apply is {apply!r:.60}, but must be a function of one argument: the activations, "
            f"[row, width] ({error}). For a hook f(x, hook), write lambda x: f(x, None)."
        ) from None
    except ValueError:  # Torch's own functions show no signature.
        pass


def _beside(value: Tensor, like: Tensor) -> Tensor:
    """Moved at each use, since the user may have written into it in ways that leave no trace."""
    if value.is_inference() and torch.is_grad_enabled():
        value = value.clone()  # Autograd cannot keep a tensor that was made in inference mode.
    # The type first, since a Mac's GPU cannot hold float64.
    return value.to(like.dtype).to(like.device, non_blocking=like.is_cuda)


def _with_duals(directions: Tensor) -> tuple[Tensor, Tensor]:
    """Unit rows, and the rows that read off how much of each a vector holds."""
    rows = torch.atleast_2d(directions)
    rows = (
        rows.cpu().double()
        if len(rows) > 1
        else rows.to(torch.promote_types(rows.dtype, torch.float32))
    )
    rows = rows / rows.norm(dim=1, keepdim=True)
    # With the pseudo-inverse, directions need be neither orthogonal nor independent.
    return rows, rows if len(rows) == 1 else torch.linalg.pinv(rows, rtol=_INDEPENDENT).T


def _as_tensor(name: str, given: object) -> Tensor:
    if isinstance(given, Tensor):
        value = given
    else:
        try:
            if isinstance(given, list | tuple) and any(isinstance(x, Tensor) for x in given):
                value = torch.stack(list(given))
            else:
                value = torch.from_numpy(np.array(given, np.float64))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{name} is {given!r:.60}, but must be a number or a vector ({first_line(error)})."
            ) from error
    several = value.numel() != value.shape[-1:].numel()
    if (
        not value.numel()
        or value.is_complex()
        or (several and (name != "remove" or value.ndim > 2))
    ):
        allowed = "a vector, or a matrix of them" if name == "remove" else "a number or one vector"
        raise InputError(f"{name} has the shape {tuple(value.shape)}, but must be {allowed}.")
    if not value.isfinite().all():
        raise InputError(f"{name} holds NaN or an infinity.")
    if name == "remove" and not (value.ndim and (value != 0).any(-1).all()):
        raise InputError("remove is a number or holds a vector of zeros, which is no direction.")
    return value
