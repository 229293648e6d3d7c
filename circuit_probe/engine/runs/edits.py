"""The one way to change an activation. Ablation, patching and steering are all made of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.engine.sites import Site
from circuit_probe.models.hooks.attention_hooks import Hook

Activation = Float[Tensor, "batch pos ..."]


@dataclass(frozen=True, eq=False)
class SiteEdit:
    """New values for a slice of one site, at some tokens. Calling it edits an activation."""

    site: Site
    new: Activation | Callable[[Activation], Activation]
    """Another run's whole activation, from which the same slice is taken; or a function from the
    slice to its replacement. Either may be smaller, if it broadcasts."""
    units: list[int] | None = None
    """The heads, neurons or features to change, on the third axis. `None` is all of it."""
    where: Bool[Tensor, "batch pos"] | Bool[Tensor, "batch pos unit"] | None = None
    """The tokens to change, or for each token which of the units. `None` is every token."""

    def __call__(self, x: Activation) -> Activation:
        new = self._new_slice(x)
        is_own = new is not self.new and new._base is None
        if self.units is None and new.shape == x.shape and is_own:
            return new
        # A fresh tensor, since the model may go on to write into it.
        return self._write(new, x.clone())

    def in_place(self, x: Activation) -> None:
        """For an activation that is already our own copy, in a run with no gradients."""
        self._write(self._new_slice(x), x)

    def _new_slice(self, x: Activation) -> Activation:
        old = self._slice(x)
        new = (self._slice(self.new) if isinstance(self.new, Tensor) else self.new(old)).to(x)
        if self.where is None:
            return new
        where = self.where.to(x.device, non_blocking=self.where.is_cpu)
        return torch.where(where[(..., *[None] * (x.ndim - where.ndim))], new, old)

    def _write(self, new: Activation, x: Activation) -> Activation:
        x[:, :, self._index] = new
        return x

    def _slice(self, x: Activation) -> Activation:
        return x if self.units is None else x[:, :, self._index]

    @property
    def _index(self) -> slice | list[int]:
        """One unit is a slice, which needs no copy and no index on the device."""
        if self.units is None:
            return slice(None)
        return slice(self.units[0], self.units[0] + 1) if len(self.units) == 1 else self.units


def as_hooks(edits: Iterable[SiteEdit]) -> list[tuple[Site, Hook]]:
    """For `session.run`. Edits of one site act in the order given."""
    return [(edit.site, edit) for edit in edits]
