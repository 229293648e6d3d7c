"""A batch of pairs: its clean and corrupt runs, and the patched runs that start from them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.analyses.patching.metrics import Metric
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.runs.edited_runs import BaseRun, Variant
from circuit_probe.engine.runs.shortcuts import Memory, Shortcut
from circuit_probe.engine.sites import Hooks, Recording, Site
from circuit_probe.inputs.prompts.batches import Batch, Ids, Prompts

CpuMask = Bool[Tensor, "batch pos"]
"""Kept on the CPU, so that planning a run never waits for a GPU."""
SideName = Literal["clean", "corrupt"]

_BYTES_PER_FEATURE = 16
"""For one token: both sides, and a gradient run's value and gradient. They can fill a device."""


@dataclass
class Side:
    """One run of a batch's clean prompts, or of its corrupt ones."""

    tokens: Int[Tensor, "batch pos"]
    memory: Memory
    at: Recording
    metric: Float[Tensor, "pair"]


class PairBatch(BaseRun):
    """Runs both sides of some pairs, and records them at `sites`.

    The `base` is the side that is run again with patches. The other, the `donor`, supplies them.
    Every mask and activation has the base's positions. So where twins are `aligned`, the donor's
    recording holds each base token's twin, and its tokens and memory are the base's.
    """

    def __init__(
        self,
        paired: PairedTask,
        indices: list[int],
        sites: Collection[Site] = (),
        base: SideName = "clean",
    ) -> None:
        self.paired, self.session, self.indices = paired, paired.session, indices
        ids, self.metric = paired.ids, Metric(paired.ids, indices, paired.session.device)
        self.max_tokens = 2 * paired.budget
        """The most tokens to compute in one forward pass of stacked patches."""
        clean, corrupt = self._padded(ids.clean), self._padded(ids.corrupt)
        self.own_corrupt_tokens, in_clean = corrupt.tokens, base == "clean"
        ours, theirs = (clean, corrupt) if in_clean else (corrupt, clean)
        self.mask: CpuMask = ours.mask
        self.end = self.read_at = _last(ours.mask)

        twin = self._padded(ids.twin_in_corrupt if in_clean else ids.twin_in_clean).tokens
        index = torch.arange(twin.shape[1]).expand_as(twin)
        self._clean_position, moved = index if in_clean else twin, (twin != index) & self.mask
        self.aligned = bool(moved.any()) or not torch.equal(clean.mask, corrupt.mask)
        differs = moved | (ours.tokens != theirs.tokens.gather(1, twin))
        self.live: CpuMask = self.onwards(differs) | self.end if paired.same_start else self.mask
        """From a pair's first difference on. Before it, the two runs are the same."""

        # The clean side runs first, since the metric `kl` compares every other run with it.
        if not self.aligned:
            self.clean = self.side(clean.tokens, sites)
            shared_start = Shortcut(self.clean.memory, fresh=self.fresh(self.live[None]))
            self.corrupt = self.side(corrupt.tokens, sites, shortcut=shared_start)
        elif in_clean:
            self.clean = self.side(clean.tokens, sites)
            at, metric = self._at_twins(corrupt, sites, twin)
            self.corrupt = replace(self.clean, at=at, metric=metric)
        else:
            at, metric = self._at_twins(clean, sites, twin)
            self.corrupt = self.side(corrupt.tokens, sites)
            self.clean = replace(self.corrupt, at=at, metric=metric)
        self.base, self.donor = (self.clean, self.corrupt)[:: 1 if in_clean else -1]
        self.memory = self.base.memory
        self.gaps = self.clean.metric - self.corrupt.metric
        paired.note(indices, self.clean.metric.numpy(), self.corrupt.metric.numpy())

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, position: Int[np.ndarray, "pair"]) -> CpuMask:
        """The tokens that stand for a clean position, which is given for every pair of the task."""
        return (self._clean_position == torch.tensor(position[self.indices])[:, None]) & self.mask

    def stacks(self, sizes: Sequence[int], max_tokens: int = 0) -> Iterator[slice]:
        return super().stacks(sizes, max_tokens or self.max_tokens)

    def side(
        self, tokens: Tensor, sites: Collection[Site], edits: Hooks = (), **options: Any
    ) -> Side:
        """Run some prompts of this batch's shape. The options are those of `session.run`."""
        tokens, kept = tokens.to(self.session.device), Recording()
        memory, hooks = (
            self.session.memory(tokens=not self.paired.alone),
            [*edits, *kept.hooks(sites)],
        )
        values = self.measure(tokens, hooks, remember=memory, **options)[0]
        return Side(tokens, memory, kept, self.metric.finite(values))

    def patched(self, variants: Sequence[Variant]) -> Iterator[Float[Tensor, "copy pair"]]:
        """The metric of the base with each variant's edits, for a few variants at a time."""
        for run in self.edited(variants, self.max_tokens):
            yield self.measure(
                self.base.tokens, run.hooks, copies=run.copies, shortcut=run.shortcut
            )

    def measure(
        self,
        tokens: Tensor,
        hooks: Hooks,
        *,
        copies: int = 1,
        end: CpuMask | None = None,
        **options: Any,
    ) -> Float[Tensor, "copy pair"]:
        """The metric in one forward pass, of so many copies of these prompts."""
        session, readout = self.session, self.paired.readout
        tokens, ends = (
            tokens.repeat(copies, 1),
            self.flat((self.end if end is None else end).repeat(copies, 1)),
        )
        with torch.set_grad_enabled(options.get("gradients", False)):
            if readout is None:
                logits = session.run(tokens, hooks, logits_at=ends, **options)
                return self.metric(logits).view(copies, -1)
            finals: list[Tensor] = []
            keep_final = (Site("residual", session.n_layers), finals.append)
            session.run(tokens, [*hooks, keep_final], **options)
            stream = finals[0].flatten(0, 1)[ends.to(finals[0].device)].to(session.trial.dtype)
            ids = self.metric.tokens(len(ends))
            assert ids is not None
            return self.metric.of_tokens(readout.logits_of(stream, ids)).view(copies, -1)

    def _padded(self, rows: list[Ids]) -> Batch:
        return Prompts(rows).batch(self.indices, torch.device("cpu"))

    def _at_twins(
        self, donor: Batch, sites: Collection[Site], twin: Int[Tensor, "batch pos"]
    ) -> tuple[Recording, Float[Tensor, "pair"]]:
        """Run the donor's prompts as they are, and keep each base token's twin."""
        kept, rows = Recording(), torch.arange(len(self))[:, None]
        tokens = donor.tokens.to(self.session.device)
        values = self.measure(tokens, kept.hooks(sites), end=_last(donor.mask))[0]
        for site, x in kept.items():
            kept[site] = x[rows.to(x.device), twin.to(x.device)]
        return kept, self.metric.finite(values)


def _last(mask: CpuMask) -> CpuMask:
    return torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1


def pair_batches(
    paired: PairedTask,
    sites: Collection[Site] = (),
    base: SideName = "clean",
    among: Sequence[int] | None = None,
) -> Iterator[PairBatch]:
    """The batches of all pairs, or of some. Delete each before the next, or two are held."""
    features = [site.dictionary for site in sites if site.kind == "feature"]
    if width := sum(each.n_features for each in features if each is not None):
        fitting = paired.session.room.bytes // (_BYTES_PER_FEATURE * width)
        paired.budget = max(1, min(paired.budget, fitting))
    for indices in paired.plan(among):
        yield PairBatch(paired, indices, sites, base)
