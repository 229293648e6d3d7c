"""A batch of pairs: its clean and corrupt runs, and the patched runs that start from them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.patching.metrics import Metric
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.prompts.batches import Prompts
from circuit_probe.runtime.edited_runs import BaseRun, Variant
from circuit_probe.runtime.shortcuts import Memory, Shortcut
from circuit_probe.runtime.sites import Hooks, Recording, Site

CpuMask = Bool[Tensor, "batch pos"]
"""Kept on the CPU, so that planning a run never waits for a GPU."""
SideName = Literal["clean", "corrupt"]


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
    """

    def __init__(
        self,
        paired: PairedTask,
        indices: list[int],
        sites: Collection[Site] = (),
        base: SideName = "clean",
    ) -> None:
        self.paired, self.session, self.indices = paired, paired.session, indices
        clean, corrupt = (
            Prompts(ids).batch(indices, torch.device("cpu"))
            for ids in (paired.ids.clean, paired.ids.corrupt)
        )
        self.mask: CpuMask = clean.mask
        self.end = self.read_at = self.at(paired.lengths - 1)
        differs = self.mask if paired.alone else clean.tokens != corrupt.tokens
        self.live: CpuMask = self.onwards(differs) | self.end
        """From a pair's first difference on. Before it, the two runs are the same."""
        self.max_tokens = 2 * paired.budget
        """The most tokens to compute in one forward pass of stacked patches."""
        self.metric = Metric(paired.ids, indices, self.session.device)
        self.clean = self.side(clean.tokens, sites)
        shared_start = Shortcut(self.clean.memory, fresh=self.fresh(self.live[None]))
        self.corrupt = self.side(corrupt.tokens, sites, shortcut=shared_start)
        self.base, self.donor = (self.clean, self.corrupt)[:: 1 if base == "clean" else -1]
        self.memory = self.base.memory
        self.gaps = self.clean.metric - self.corrupt.metric
        paired.note(indices, self.clean.metric.numpy(), self.corrupt.metric.numpy())

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, position: Int[np.ndarray, "pair"]) -> CpuMask:
        """The tokens at a position, which is given for every pair of the task."""
        return torch.arange(self.mask.shape[1]) == torch.tensor(position[self.indices])[:, None]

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
        self, tokens: Tensor, hooks: Hooks, *, copies: int = 1, **options: Any
    ) -> Float[Tensor, "copy pair"]:
        """The metric in one forward pass, of so many copies of these prompts."""
        session, readout = self.session, self.paired.readout
        tokens, ends = tokens.repeat(copies, 1), self.flat(self.end.repeat(copies, 1))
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


def pair_batches(
    paired: PairedTask,
    sites: Collection[Site] = (),
    base: SideName = "clean",
    among: Sequence[int] | None = None,
) -> Iterator[PairBatch]:
    """The batches of all pairs, or of some. Delete each before the next, or two are held."""
    for indices in paired.plan(among):
        yield PairBatch(paired, indices, sites, base)
