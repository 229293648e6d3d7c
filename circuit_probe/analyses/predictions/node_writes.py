"""What a set of nodes writes to the residual stream, as a linear map that can be run both ways.

A write is made in two steps. A projection, such as an attention's output matrix, treats every
position alike. What follows it, such as a frozen norm, may differ from one position to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.engine.runs.session import Session
from circuit_probe.models.hooks.changes import Changes

Rows = Float[Tensor, "row width"]
"""On the CPU."""


@contextmanager
def calling_projections(session: Session) -> Iterator[None]:
    """For calling the model's projections directly, as every method of a `WriteMap` does."""
    with Changes() as changes, torch.enable_grad():
        session.trial.hush(changes)
        session.precision.apply(changes, gradients=True)
        yield


@dataclass
class WriteMap:
    """`projected` and `written` are tensors of one frozen run, whose graph is still there."""

    project: Callable[[Float[Tensor, "1 row width"], list[int]], Float[Tensor, "1 row d_model"]]
    """It is also told each row's position, by which a dictionary may scale its features."""
    sample: Float[Tensor, "width"]
    """One input of the projection, for its size, type and device."""
    projected: Float[Tensor, "... d_model"]
    written: Float[Tensor, "1 pos d_model"]

    def to_stream(self, changes: Rows, positions: Sequence[int]) -> Rows:
        """How the stream changes when the activation at each position changes by that row."""
        given = torch.cat([changes, torch.zeros_like(changes[:1])]).to(self.sample)
        outputs = self.project(given[None], [*positions, 0])[0].detach()
        rows = outputs[:-1] - outputs[-1]
        if not self._written_as_projected:
            probe = torch.zeros_like(self.written, requires_grad=True)
            (back,) = torch.autograd.grad(self.written, self.projected, probe, create_graph=True)
            rows = _through(back, probe, rows, positions)
        return rows.cpu()

    def from_stream(self, gradients: Rows, positions: Sequence[int]) -> Rows:
        """The gradient at the activation, from each gradient at the stream of that position."""
        if not self._written_as_projected:
            gradients = _through(self.written, self.projected, gradients, positions)
        given = self.sample.new_zeros(1, len(gradients), len(self.sample), requires_grad=True)
        outputs = self.project(given, list(positions))
        return torch.autograd.grad(outputs, given, gradients[None].to(outputs))[0][0].cpu()

    @cached_property
    def _written_as_projected(self) -> bool:
        return torch.equal(self.projected.flatten().to(self.written), self.written.flatten())


def _through(output: Tensor, given: Tensor, rows: Rows, positions: Sequence[int]) -> Rows:
    """Pass each row back from `output` to `given`, at its position, where positions do not mix."""
    width = rows.shape[1]
    found = torch.zeros(rows.shape, dtype=rows.dtype)
    if not output.requires_grad:  # An edit has replaced the whole write.
        return found
    waiting = list(enumerate(positions))
    while waiting:  # One backward pass serves one row at each position.
        row_at = {position: row for row, position in waiting}
        waiting = [(row, position) for row, position in waiting if row_at[position] != row]
        pushed = output.new_zeros(output.numel() // width, width)
        pushed[list(row_at)] = rows[list(row_at.values())].to(pushed)
        (back,) = torch.autograd.grad(output, given, pushed.view(output.shape), retain_graph=True)
        found[list(row_at.values())] = back.reshape(-1, width)[list(row_at)].to(found)
    return found
