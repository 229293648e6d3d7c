"""The one loop that intervenes: run a batch again with each of many sets of edits.

An edit changes nothing below its layer, and nothing before its position. So each run

1. resumes from a remembered run, at the lowest layer that its pass edits;
2. computes its costly modules only for the tokens from its first edit on; and
3. shares a forward pass with its neighbours, as copies of the batch one after another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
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
FirstEdit = tuple[int, Site | None]
"""The lowest layer that a variant edits, and its site there if it has just one."""

_GRAPH_COST = 4
"""A token whose graph is kept for a backward pass takes about this many times the memory."""
_COSTLY_SITES = ("neuron", "feature", "error")
"""A hook on one of these makes an MLP or a dictionary compute every token of its pass."""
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
    max_tokens: int = 0
    """The most tokens to compute in one pass. With zero, each variant has a pass of its own."""
    same: Repeats | None = None
    """Tokens that repeat others, as where two rows have one prompt. Edit both alike."""

    def edited(self, variants: Sequence[Variant]) -> Iterator[EditedRun]:
        """The forward passes that make these variants, in their order."""
        firsts = list(map(_first_edit, variants))
        for some in self._passes(variants, firsts):
            changed = torch.stack([self._changed_by(variant) for variant in variants[some]])
            computed, lowest = self._computed(changed), min(layer for layer, _ in firsts[some])
            fresh = self.fresh(computed, firsts[some]) if self.memory.sublayers else None
            shortcut = Shortcut(self.memory, lowest, fresh, len(changed), same=self.same)
            yield EditedRun(some, _stacked_hooks(variants[some]), shortcut, changed)

    def onwards(self, chosen: Bool[Tensor, "... batch pos"]) -> Bool[Tensor, "... batch pos"]:
        """The real tokens of each row, from its first chosen one on."""
        return (chosen.cumsum(-1) > 0) & self.mask

    def flat(self, chosen: Bool[Tensor, "... batch pos"]) -> TokenIndex:
        return chosen.flatten().nonzero()[:, 0].to(self.session.device, non_blocking=True)

    def fresh(
        self, changed: Bool[Tensor, "copy batch pos"], firsts: Sequence[FirstEdit] = ((0, None),)
    ) -> Fresh:
        """What a run must compute again, if these tokens may differ from a copy's first edit on."""

        @cache
        def tokens(reached: tuple[bool, ...], moves: bool) -> TokenIndex:
            chosen = changed & torch.tensor(reached)[:, None, None]
            return self.flat(chosen if moves else chosen & self.read_at)

        def fresh(sublayer: Sublayer, projections: bool) -> TokenIndex:
            sublayers = self.session.stream.sublayers
            index = sublayers.index(sublayer)
            reached = {x: _reaches(x, sublayers, index, projections) for x in set(firsts)}
            # Once nothing moves information between positions, only those that are read matter.
            moves = projections or any(s.kind != "mlp" for s in sublayers[index + 1 :])
            return tokens(tuple(reached[first] for first in firsts), moves)

        return fresh

    def stacks(self, sizes: Sequence[int], *, gradients: bool = False) -> Iterator[slice]:
        """Group runs that compute so many tokens each, so that matrix products are not thin."""
        most, start = self._most_copies(), 0
        if gradients:  # Autograd keeps every layer's activations, and the skipped tokens' keys.
            keys = len(self.mask) * self.session.skipped // 4
            sizes = [_GRAPH_COST * size + keys for size in sizes]
        while (left := len(sizes) - start) > 0:
            fit = int((np.cumsum(sizes[start : start + most]) <= self.max_tokens).sum())
            n_stacks = -(-left // max(1, fit))
            size = -(-left // n_stacks)  # Even stacks, with no thin last one.
            yield slice(start, start + size)
            start += size

    def _passes(self, variants: Sequence[Variant], firsts: list[FirstEdit]) -> list[slice]:
        """Neighbours with one first edit are stacked. Then thin stacks join.

        A copy that starts at a later layer is carried through the earlier ones, at a small cost.
        """
        sizes = [int(self._computed(self._changed_by(variant)).sum()) for variant in variants]
        costly = any(edit.site.kind in _COSTLY_SITES for each in variants for edit in each)
        thin = min(self._most_copies(), self.max_tokens // self.mask.numel())
        thin = 0 if costly or not self.memory.sublayers else thin
        passes: list[slice] = []
        for _, group in groupby(range(len(variants)), firsts.__getitem__):
            alike = list(group)
            for some in self.stacks([sizes[index] for index in alike]):
                start, stop = alike[0] + some.start, alike[0] + some.stop
                joins = bool(passes) and stop - passes[-1].start <= thin
                passes.append(slice(passes.pop().start if joins else start, stop))
        return passes

    def _most_copies(self) -> int:
        """Unchanged tokens cost little time, but they take memory. Skipped ones have only keys."""
        (rows, width), batch_size = self.mask.shape, self.session.options.batch_size
        if self.max_tokens and batch_size:
            return max(1, batch_size // rows)
        return max(1, 4 * self.max_tokens // (rows * (width + self.session.skipped // 16)))

    def _computed(self, changed: Bool[Tensor, "... batch pos"]) -> Bool[Tensor, "... batch pos"]:
        """The changed tokens, less those that repeat others."""
        if self.same is None:
            return changed
        return changed.flatten(-2).index_fill(-1, self.same[0], False).view_as(changed)

    def _changed_by(self, variant: Variant) -> Bool[Tensor, "batch pos"]:
        edited = torch.zeros_like(self.mask)
        for where in (edit.where for edit in variant):
            edited |= self.mask if where is None else where if where.ndim == 2 else where.any(2)
        return self.onwards(edited)


def _first_edit(variant: Variant) -> FirstEdit:
    layer = min(edit.site.layer for edit in variant)
    sites = {edit.site for edit in variant if edit.site.layer == layer}
    return layer, sites.pop() if len(sites) == 1 else None


def _reaches(first: FirstEdit, sublayers: list[Sublayer], index: int, projections: bool) -> bool:
    """Whether an edit can change what a sublayer's projections, or the rest of it, compute."""
    layer, site = first
    if sublayers[index].layer != layer or site is None or site.kind not in _SUBLAYER_OF:
        return sublayers[index].layer >= layer
    kind = _SUBLAYER_OF[site.kind]
    own = [s.kind == kind and s.layer == layer for s in sublayers]
    return not (projections or site.kind == kind) if own[index] else index > own.index(True)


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
