"""A batch of pairs: its clean and corrupt runs, and the patched runs that start from them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.analyses.patching.metrics import Metric, Parts
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.runs.edited_runs import BaseRun
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Memory, Shortcut
from circuit_probe.engine.sites import Hooks, Recording, Site
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Batch, Ids, Prompts
from circuit_probe.inputs.tasks.task_ids import TaskTokens
from circuit_probe.models.anatomy.trial_run import differ

CpuMask = Bool[Tensor, "row pos"]
"""Kept on the CPU, so that planning a run never waits for a GPU."""
SideName = Literal["clean", "corrupt"]

_BYTES_PER_FEATURE = 16
"""For one token: both sides, and a gradient run's value and gradient. They can fill a device."""


@dataclass
class Side:
    """One run of a batch's clean prompts, or of its corrupt ones."""

    tokens: Int[Tensor, "row pos"]
    memory: Memory
    at: Recording
    parts: Float[Tensor, "token pair"]
    """The metric, for each token of the answers."""

    @property
    def metric(self) -> Float[Tensor, "pair"]:
        return self.parts.sum(0)


class PairBatch(BaseRun):
    """Runs both sides of some pairs, and records them at `sites`.

    The `base` is the side that is run again with patches. The other, the `donor`, supplies them.
    Every mask and activation has the base's positions. So where twins are `aligned`, the donor's
    recording holds each base token's twin, and its tokens and memory are the base's.

    Its first rows are the pairs. The rest are those of wrong answers, as `metrics.py` explains.
    With `skip_start`, it leaves out the first `offset` tokens, in which no twins differ.
    Its own `session` knows those. So run the rest only there, as whole copies of the batch.
    """

    def __init__(
        self,
        paired: PairedTask,
        indices: list[int],
        sites: Collection[Site] = (),
        base: SideName = "clean",
        *,
        skip_start: bool = False,
        metric: Metric | None = None,
    ) -> None:
        self.paired, self.indices, ids = paired, indices, paired.ids
        self.metric = metric or Metric(ids, indices, paired.session.device)
        forked = [row for row, pair in enumerate(indices) if pair in ids.forks]
        self.owner = torch.tensor([*range(len(indices)), *forked])
        self.pairs: Int[np.ndarray, "row"] = np.array(indices)[self.owner.numpy()]
        """Each row's pair, counted within the batch and within the task."""
        self.session = paired.starts.session(self.pairs.tolist()) if skip_start else paired.session
        self.offset, self.max_tokens = self.session.skipped, 2 * paired.budget
        clean, corrupt = self._prompts(ids.clean), self._prompts(ids.corrupt)
        in_clean = base == "clean"
        ours, theirs = (clean, corrupt) if in_clean else (corrupt, clean)
        self.mask: CpuMask = ours.mask
        self.read_at = self._reads(ours.mask)
        # Up to its first read, a wrong answer's row repeats its pair's.
        row, column = (self.mask & ~self.read_at)[len(indices) :].nonzero().T
        row, width = row + len(indices), self.mask.shape[1]
        self.same = (row * width + column, self.owner[row] * width + column) if forked else None

        twins = ids.twin_in_corrupt if in_clean else ids.twin_in_clean
        lengths = (self.mask.sum(1) + self.offset).tolist()
        rows = [twins[pair][:n] - self.offset for pair, n in zip(self.pairs, lengths, strict=True)]
        twin = self._padded(rows).tokens
        index = torch.arange(twin.shape[1]).expand_as(twin)
        self._clean_position = (index if in_clean else twin) + self.offset
        moved = (twin != index) & self.mask
        self.aligned = bool(moved.any()) or not torch.equal(clean.mask, corrupt.mask)
        differs = moved | (ours.tokens != theirs.tokens.gather(1, twin))
        self.live: CpuMask = (
            self.onwards(differs | self.read_at) if paired.same_start else self.mask
        )
        """From a pair's first difference on. Before it, the two runs are the same."""

        # The clean side runs first, since the metric `kl` compares every other run with it.
        if not self.aligned:
            self.clean = self.side(clean.tokens, sites)
            shared_start = Shortcut(self.clean.memory, fresh=self.fresh(self.live[None]))
            self.corrupt = self.side(corrupt.tokens, sites, shortcut=shared_start)
        elif in_clean:
            self.clean = self.side(clean.tokens, sites)
            at, parts = self._at_twins(corrupt, sites, twin)
            self.corrupt = replace(self.clean, at=at, parts=parts)
        else:
            at, parts = self._at_twins(clean, sites, twin)
            self.corrupt = self.side(corrupt.tokens, sites)
            self.clean = replace(self.corrupt, at=at, parts=parts)
        self.base, self.donor = (self.clean, self.corrupt)[:: 1 if in_clean else -1]
        self.memory = self.base.memory
        self.gaps = self.clean.metric - self.corrupt.metric
        paired.note(indices, self.clean.metric.numpy(), self.corrupt.metric.numpy())

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, chosen: Int[np.ndarray, "pair"] | TaskTokens) -> CpuMask:
        """The tokens that stand for some clean ones, which are given for every pair of the task."""
        own = torch.from_numpy(chosen[self.pairs])
        if own.ndim == 1:
            return (self._clean_position == own[:, None]) & self.mask
        return own.gather(1, self._clean_position) & self.mask

    def per_pair(self, x: Float[Tensor, "... row"]) -> Float[Tensor, "... pair"]:
        """Add each wrong answer's row to its pair's."""
        extra = self.owner[len(self) :].to(x.device)
        return x[..., : len(self)].index_add(-1, extra, x[..., len(self) :]) if len(extra) else x

    def side(
        self, tokens: Tensor, sites: Collection[Site], edits: Hooks = (), **options: Any
    ) -> Side:
        """Run some prompts of this batch's shape. The options are those of `session.run`."""
        tokens, kept = tokens.to(self.session.device), Recording()
        memory = self.session.memory(tokens=not self.paired.alone)
        values = self.by_token(tokens, [*edits, *kept.hooks(sites)], remember=memory, **options)[0]
        return Side(tokens, memory, kept, self.metric.finite(values))

    def measure(self, tokens: Tensor, hooks: Hooks, **options: Any) -> Float[Tensor, "copy pair"]:
        """`by_token`, summed."""
        with torch.set_grad_enabled(options.get("gradients", False)):
            return self.by_token(tokens, hooks, **options).sum(1)

    def by_token(
        self,
        tokens: Tensor,
        hooks: Hooks,
        *,
        copies: int = 1,
        read_at: CpuMask | None = None,
        **options: Any,
    ) -> Parts:
        """The metric in one forward pass, of so many copies of these prompts."""
        session, readout, tokens = self.session, self.paired.readout, tokens.repeat(copies, 1)
        reads = self.flat((self.read_at if read_at is None else read_at).repeat(copies, 1))
        with torch.set_grad_enabled(options.get("gradients", False)):
            if readout is None:
                return self.metric.by_token(session.run(tokens, hooks, logits_at=reads, **options))
            finals: list[Tensor] = []
            keep_final = (Site("residual", session.n_layers), finals.append)
            session.run(tokens, [*hooks, keep_final], **options)
            stream = finals[0].flatten(0, 1)[reads.to(finals[0].device)]
            return self.metric.by_token(stream.to(session.device, session.trial.dtype), readout)

    def _prompts(self, side: list[Ids]) -> Batch:
        wrong = [self.paired.ids.with_wrong(side, pair) for pair in self.pairs[len(self) :]]
        return self._padded([side[pair] for pair in self.indices] + wrong)

    def _padded(self, rows: list[Ids]) -> Batch:
        cut = Prompts([row[self.offset :] for row in rows])
        return cut.batch(range(len(rows)), torch.device("cpu"))

    def _reads(self, mask: CpuMask) -> CpuMask:
        first = mask.sum(1) - self.metric.n_reads
        return mask & (torch.arange(mask.shape[1]) >= first[:, None])

    def _at_twins(
        self, donor: Batch, sites: Collection[Site], twin: Int[Tensor, "row pos"]
    ) -> tuple[Recording, Float[Tensor, "token pair"]]:
        """Run the donor's prompts as they are, and keep each base token's twin."""
        kept, rows = Recording(), torch.arange(len(twin))[:, None]
        tokens = donor.tokens.to(self.session.device)
        values = self.by_token(tokens, kept.hooks(sites), read_at=self._reads(donor.mask))[0]
        for site, x in kept.items():
            kept[site] = x[rows.to(x.device), twin.to(x.device)]
        return kept, self.metric.finite(values)


def pair_batches(
    paired: PairedTask,
    sites: Collection[Site] = (),
    base: SideName = "clean",
    among: Sequence[int] | None = None,
    *,
    skip_start: bool = False,
) -> Iterator[PairBatch]:
    """The batches of all pairs, or of some. Delete each before the next, or two are held."""
    features = [site.dictionary for site in sites if site.kind == "feature"]
    if width := sum(each.n_features for each in features if each is not None):
        fitting = paired.session.room.bytes // (_BYTES_PER_FEATURE * width)
        paired.budget = max(1, min(paired.budget, fitting))
    skip_start &= not any(site.kind in ("key", "value", "pattern") for site in sites)
    for indices in paired.plan(among, skip_start=skip_start):
        yield PairBatch(paired, indices, sites, base, skip_start=skip_start)


def require_twins(paired: PairedTask, sites: Sequence[Site]) -> None:
    """Refuse an activation that has a meaning only at its own position."""
    if not paired.ids.aligned:
        return
    if any(site.kind == "pattern" for site in sites):
        cause = "A pattern has a weight for each token of its own prompt"
    elif _rotated(paired.session, [site for site in sites if site.kind in ("query", "key")]):
        cause = f"{paired.session.name} rotates each query and key by its position"
    else:
        return
    raise InputError(
        f"{cause}, so it cannot be moved between twins whose tokens do not line up. Patch the "
        'heads or their values, use cp.patch_paths, or make the task with unequal="drop".'
    )


def _rotated(session: Session, sites: list[Site]) -> bool:
    """Whether the model rotates these queries or keys by their position.

    Every position is given the same stream, so only a rotation can make them differ. Taking the
    difference between two prompts cancels any positional embedding that is added to them.
    """

    def same_everywhere(x: Tensor) -> Tensor:
        return x[:, -1:].expand_as(x).clone()

    kept = Recording()
    same_stream = [(Site("residual", site.layer), same_everywhere) for site in sites]
    session.run_bare(session.trial.tokens, [*same_stream, *kept.hooks(sites)])
    changes = (x[0] - x[1] for x in kept.values())
    return any(differ(change, change[:1].expand_as(change)) for change in changes)
