"""The one loop that intervenes: run a batch again with each of many sets of edits.

An edit changes nothing below its layer, and nothing before its position. So each run

1. resumes from a remembered run, at the lowest layer that it edits;
2. computes its costly modules only for the tokens from its first edit on; and
3. shares a forward pass with its neighbours, as copies of the batch one after another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from circuit_probe.engine.runs.edits import Activation, SiteEdit, as_hooks
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Fresh, Memory, Repeats, Shortcut, TokenIndex
from circuit_probe.engine.sites import Site
from circuit_probe.models.anatomy.parts import Sublayer
from circuit_probe.models.hooks.attention_hooks import Hook

Variant = Sequence[SiteEdit]
"""The edits that one run makes together. Their `where` is on the CPU."""

_SUBLAYER_OF = {
    **dict.fromkeys(("mlp", "mlp_input", "neuron"), "mlp"),
    **dict.fromkeys(("mixer", "mixer_input"), "mixer"),
    **dict.fromkeys(("attention", "projection", "head"), "attention"),
    **dict.fromkeys(("query", "key", "value", "pattern", "z"), "attention"),
}


@dataclass
class EditedRun:
    """One forward pass, for `session.run(tokens.repeat(copies, 1), hooks, shortcut=shortcut)`."""

    variants: slice
    """Which of the variants it makes, with a copy of the batch for each."""
    hooks: list[tuple[Site, Hook]]
    shortcut: Shortcut
    changed: Bool[Tensor, "copy batch pos"]
    """The tokens that can differ from the remembered run."""

    @property
    def copies(self) -> int:
        return self.shortcut.copies


@dataclass
class BaseRun:
    """A run of a batch that was made with `remember=memory`, from which edited runs start.

    Those have no gradients. Its masks are on the CPU, so that planning never waits for a GPU.
    """

    session: Session
    memory: Memory
    mask: Bool[Tensor, "batch pos"]
    """The real tokens."""
    read_at: Bool[Tensor, "batch pos"]
    """The tokens whose logits the caller reads. The last MLPs are computed only for these."""
    same: Repeats | None = None
    """Tokens that repeat others, as where two rows have one prompt. Edit both alike."""

    def edited(self, variants: Sequence[Variant], max_tokens: int = 0) -> Iterator[EditedRun]:
        """The forward passes that make these variants, in their order.

        Neighbours that start at one site share a pass, up to `max_tokens` to compute.
        """
        first = 0
        for (layer, site), group in groupby(variants, _start):
            alike = list(group)
            changed = torch.stack([self._changed_by(variant) for variant in alike])
            computed = changed.clone()
            if self.same is not None:
                computed.flatten(1)[:, self.same[0]] = False
            for some in self.stacks(computed.sum((1, 2)).tolist(), max_tokens):
                fresh = self.fresh(computed[some], site) if self.memory.sublayers else None
                shortcut = Shortcut(self.memory, layer, fresh, len(alike[some]), same=self.same)
                which = slice(first + some.start, first + some.stop)
                yield EditedRun(which, _stacked_hooks(alike[some]), shortcut, changed[some])
            first += len(alike)

    def onwards(self, chosen: Bool[Tensor, "... batch pos"]) -> Bool[Tensor, "... batch pos"]:
        """The real tokens of each row, from its first chosen one on."""
        return (chosen.cumsum(-1) > 0) & self.mask

    def flat(self, chosen: Bool[Tensor, "... batch pos"]) -> TokenIndex:
        return chosen.flatten().nonzero()[:, 0].to(self.session.device, non_blocking=True)

    def fresh(self, changed: Bool[Tensor, "copy batch pos"], edited: Site | None = None) -> Fresh:
        """What a run must compute again, if these tokens may differ from that site on."""
        tokens, read = self.flat(changed), self.flat(changed & self.read_at)
        own_kind = None if edited is None else _SUBLAYER_OF.get(edited.kind)

        def fresh(sublayer: Sublayer, projections: bool) -> TokenIndex:
            stream = self.session.stream
            index = stream.sublayers.index(sublayer)
            if edited and own_kind and edited.layer == sublayer.layer:
                own = [s.kind == own_kind and s.layer == edited.layer for s in stream.sublayers]
                before_edit = index < own.index(True)
                if before_edit or (own[index] and (projections or edited.kind == own_kind)):
                    return tokens[:0]
            # Once nothing moves information between positions, only those that are read matter.
            moves = projections or any(s.kind != "mlp" for s in stream.sublayers[index + 1 :])
            return tokens if moves else read

        return fresh

    def stacks(self, sizes: Sequence[int], max_tokens: int) -> Iterator[slice]:
        """Group runs that compute so many tokens each, so that matrix products are not thin."""
        # The unchanged tokens cost little time, but they take memory.
        most = max(1, 4 * max_tokens // self.mask.numel())
        if max_tokens and (batch_size := self.session.options.batch_size):
            most = max(1, batch_size // len(self.mask))
        start = 0
        while (left := len(sizes) - start) > 0:
            fit = int(np.searchsorted(np.cumsum(sizes[start : start + most]), max_tokens, "right"))
            n_stacks = -(-left // max(1, fit))
            size = -(-left // n_stacks)  # Even stacks, with no thin last one.
            yield slice(start, start + size)
            start += size

    def _changed_by(self, variant: Variant) -> Bool[Tensor, "batch pos"]:
        edited = torch.zeros_like(self.mask)
        for where in (edit.where for edit in variant):
            edited |= self.mask if where is None else where if where.ndim == 2 else where.any(2)
        return self.onwards(edited)


def _start(variant: Variant) -> tuple[int, Site | None]:
    """The lowest layer that it edits, and its site there if it has just one."""
    layer = min(edit.site.layer for edit in variant)
    sites = {edit.site for edit in variant if edit.site.layer == layer}
    return layer, sites.pop() if len(sites) == 1 else None


def _stacked_hooks(variants: Sequence[Variant]) -> list[tuple[Site, Hook]]:
    if len(variants) == 1:
        return as_hooks(variants[0])

    def edit_each_copy(site: Site, x: Activation) -> Activation:
        edited = x.clone()
        for copy, variant in zip(edited.chunk(len(variants)), variants, strict=True):
            for edit in variant:
                if edit.site == site:
                    edit.in_place(copy)
        return edited

    sites = dict.fromkeys(edit.site for variant in variants for edit in variant)
    return [(site, partial(edit_each_copy, site)) for site in sites]
