"""A task on one model: its batches, and the clean and corrupt runs that every patch starts from."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.causal.metrics import Metric
from circuit_probe.data.batches import Prompts
from circuit_probe.data.builtin_tasks import TASK_NAMES, build_task
from circuit_probe.data.task import Task, read_task
from circuit_probe.errors import InputError, UnsupportedModelError, is_integer, nearest, warn
from circuit_probe.models.anatomy import Sublayer
from circuit_probe.models.changes import has_hooks
from circuit_probe.runtime.entry import analysis
from circuit_probe.runtime.readout import Unembedding, unembedding
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.shortcuts import Fresh, Memory, Shortcut, Tokens
from circuit_probe.runtime.sites import Hooks, Recording, Site
from circuit_probe.tables import mean_and_sem

MAX_PATCHES, MAX_PATCHED_PROMPTS = 20_000, 5_000_000

Mask = Bool[Tensor, "batch pos"]
"""Kept on the CPU, so that planning a run never waits for a GPU."""


@analysis("prepend_bos", "tokenizer")
def _build(session: Session, name: str, n: int, seed: int) -> Task:
    options = {"n": n, "seed": seed, "prepend_bos": session.options.prepend_bos}
    return build_task(name, session.vocabulary, session.n_ctx, **options)  # type: ignore[arg-type]


def make_task(
    name: str,
    model: Any,
    *,
    n: int = 64,
    seed: int = 0,
    prepend_bos: bool | None = None,
    tokenizer: Any = None,
) -> Task:
    """`"ioi"`, `"greater-than"` or `"induction"`, fitted to the model's tokenizer."""
    if not isinstance(name, str) or name not in TASK_NAMES:
        raise InputError(
            f"{name!r:.60} is not a built-in task: they are {', '.join(TASK_NAMES)}. The name "
            f"comes first, and then the model.{nearest(name, TASK_NAMES)}"
        )
    given = {"prepend_bos": prepend_bos, "tokenizer": tokenizer}
    return _build(model, name, n, seed, **{k: v for k, v in given.items() if v is not None})


def as_task(session: Session, task: Any) -> Task:
    if isinstance(task, str) and task in TASK_NAMES:
        return make_task(task, session)
    if isinstance(task, os.PathLike) or (isinstance(task, str) and "." in task):
        return read_task(task)
    if not isinstance(task, Task):
        raise InputError(
            f"task is {task!r:.60}, but must be a cp.Task, its file, or one of "
            f"{', '.join(TASK_NAMES)}.{nearest(task, TASK_NAMES)}"
        )
    return task


class Paired:
    def __init__(self, session: Session, task: Any) -> None:
        session.require_logits()
        self.session, prepend_bos = session, session.options.prepend_bos
        self.ids = as_task(session, task).encode(
            session.vocabulary, session.n_ctx, prepend_bos=prepend_bos
        )
        self.lengths = np.array([len(ids) for ids in self.ids.clean])
        self.one_length = len(set(self.lengths.tolist())) == 1
        self.clean, self.corrupt = np.full((2, len(self)), np.nan)
        """Each pair's metric, once its batch has been run."""
        # Two runs are remembered, and more are stacked, so a batch is half of the usual.
        self.budget = max(1, session.batch_tokens(int(self.lengths.max())) // 2)

    def __len__(self) -> int:
        return len(self.lengths)

    def plan(self, among: Sequence[int] | None = None) -> list[list[int]]:
        among = range(len(self)) if among is None else among
        prompts = Prompts([self.ids.clean[index] for index in among])
        return [[among[i] for i in rows] for rows in self.session.plan(prompts, self.budget)]

    def batches(self, sites: Sequence[Site] = ()) -> Iterator[PairBatch]:
        """Both runs of each record these sites."""
        for indices in self.plan():
            yield self.batch(indices, sites)

    def batch(self, indices: list[int], sites: Sequence[Site] = ()) -> PairBatch:
        return PairBatch(self, indices, sites)

    def note(self, batch: PairBatch) -> None:
        unknown = np.isnan(self.clean).any()
        self.clean[batch.indices] = batch.clean.metric.numpy()
        self.corrupt[batch.indices] = batch.corrupt.metric.numpy()
        if unknown and not np.isnan(self.clean).any():
            self.check_gap()

    def check_gap(self) -> None:
        gap, sem, _ = mean_and_sem(self.clean - self.corrupt)
        size = np.abs([self.clean, self.corrupt]).mean()
        if abs(gap) <= 1e-6 * size:
            raise InputError(
                f"{self.session.name} gives the same metric on the clean and the corrupt prompts "
                f"({self.clean.mean():.4g}), so there is no gap for an effect to be a share of."
            )
        if abs(gap) <= 2 * sem:
            warn(
                f"{self.session.name} does not do this task: the gap between its clean and corrupt "
                f"metrics is {gap:.3g} ± {sem:.2g}. Shares of that gap mean little."
            )
        elif gap < 0:
            warn(
                f"The metric is higher on the corrupt prompts, by {-gap:.3g}. Are the sides, or the "
                "answers and the wrong ones, the other way round?"
            )

    def attrs(self, **settings: Any) -> dict[str, Any]:
        metrics = {"clean": float(self.clean.mean()), "corrupt": float(self.corrupt.mean())}
        return self.session.attrs(self.ids.settings | settings) | metrics

    def position(self, given: Any) -> Int[np.ndarray, "pair"]:
        """From a name or an index, to each pair's index from the start."""
        named = self.ids.positions
        if isinstance(given, str) and given in named:
            return named[given]
        if isinstance(given, str) and given.removeprefix("-").isdecimal():
            given = int(given)
        if isinstance(given, float) and given.is_integer():  # As from a column with gaps.
            given = int(given)
        if not is_integer(given):
            raise InputError(
                f"The position {given!r:.60} is no index, and the task names only "
                f"{', '.join(named)}.{nearest(given, named)}"
            )
        if (outside := np.flatnonzero((given >= self.lengths) | (given < -self.lengths))).size:
            raise InputError(
                f"Pair {outside[0]} has {self.lengths[outside[0]]} tokens, so it has no position "
                f"{given}. Positions count from 0, with any BOS."
            )
        return given % self.lengths

    def refuse_above_limit(self, patches: int, cheaper: str) -> None:
        if patches > MAX_PATCHES or patches * len(self) > MAX_PATCHED_PROMPTS:
            raise InputError(
                f"{self.estimate(patches)}, and the limit is {MAX_PATCHES:,} patches, or "
                f"{MAX_PATCHED_PROMPTS:,} patched prompts. {cheaper}"
            )

    def estimate(self, patches: int) -> str:
        return (
            f"This is {patches:,} exact patches of {len(self):,} pairs, which is up to "
            f"{patches // 2:,} forward passes of the task"
        )

    @cached_property
    def readout(self) -> Unembedding | None:
        """Our own arithmetic for the logits, where that is surely the model's."""
        session = self.session
        with suppress(UnsupportedModelError):
            outside = set(session.probe.modules).difference(
                *(block.modules() for block in session.anatomy.blocks)
            )
            if self.ids.metric == "logit_diff" and not has_hooks(iter(outside)):
                return session.once(unembedding)
        return None


@dataclass
class Side:
    tokens: Int[Tensor, "batch pos"]
    memory: Memory
    at: Recording
    metric: Float[Tensor, "pair"]


class PairBatch:
    def __init__(self, paired: Paired, indices: list[int], sites: Sequence[Site]) -> None:
        self.paired, self.session, self.indices = paired, paired.session, indices
        clean, corrupt = (
            Prompts(ids).batch(indices, torch.device("cpu"))
            for ids in (paired.ids.clean, paired.ids.corrupt)
        )
        self.mask: Mask = clean.mask
        self.end = self.at(paired.lengths - 1)
        self.live: Mask = self.onwards(clean.tokens != corrupt.tokens) | self.end
        """From a pair's first difference on. Before it, the two runs are the same."""
        self.metric = Metric(paired.ids, indices, self.session.device)
        self.clean = self.side(clean.tokens, sites)
        shared = Shortcut(self.clean.memory, fresh=self.fresh(self.live[None]))
        self.corrupt = self.side(corrupt.tokens, sites, shortcut=shared)
        self.gaps = self.clean.metric - self.corrupt.metric
        paired.note(self)

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, position: Int[np.ndarray, "pair"]) -> Mask:
        return torch.arange(self.mask.shape[1]) == torch.tensor(position[self.indices])[:, None]

    def onwards(self, chosen: Bool[Tensor, "... batch pos"]) -> Bool[Tensor, "... batch pos"]:
        return (chosen.cumsum(-1) > 0) & self.mask

    def flat(self, chosen: Bool[Tensor, "... batch pos"]) -> Tokens:
        return chosen.flatten().nonzero()[:, 0].to(self.session.device, non_blocking=True)

    def side(
        self, tokens: Tensor, sites: Sequence[Site], edits: Hooks = (), **options: Any
    ) -> Side:
        tokens, kept = tokens.to(self.session.device), Recording()
        memory, hooks = self.session.memory(tokens=True), [*edits, *kept.hooks(sites)]
        values = self.measure(tokens, hooks, remember=memory, **options)[0]
        return Side(tokens, memory, kept, self.metric.finite(values))

    def measure(
        self, tokens: Tensor, hooks: Hooks, *, copies: int = 1, **options: Any
    ) -> Float[Tensor, "copy pair"]:
        """The metric of one run of some copies of these prompts."""
        session, ends = self.session, self.flat(self.end.repeat(copies, 1))
        tokens, readout, ids = tokens.repeat(copies, 1), self.paired.readout, None
        finals: list[Tensor] = []
        if readout is None:
            logits = session.run(tokens, hooks, logits_at=ends, **options)
        else:
            final = (Site("residual", session.n_layers), finals.append)
            session.run(tokens, [*hooks, final], **options)
            ids = self.metric.tokens(len(ends))
        with torch.set_grad_enabled(options.get("gradients", False)):
            if readout is None or ids is None:
                return self.metric(logits).view(copies, -1)
            stream = finals[0].flatten(0, 1)[ends.to(finals[0].device)].to(session.probe.dtype)
            return self.metric.of_tokens(readout.logits_of(stream, ids)).view(copies, -1)

    def fresh(self, changed: Bool[Tensor, "copy batch pos"], edited: Site | None = None) -> Fresh:
        """What a run must compute again, if these tokens may differ from that site on."""
        tokens, ends = self.flat(changed), self.flat(changed & self.end)

        def fresh(sublayer: Sublayer, projections: bool) -> Tokens:
            sublayers = self.session.stream.sublayers
            index = sublayers.index(sublayer)
            if edited is not None and edited.kind != "residual" and edited.layer == sublayer.layer:
                kind = {"neuron": "mlp"}.get(edited.kind, edited.kind.removesuffix("_input"))
                kind = kind if kind in ("mlp", "mixer") else "attention"
                own = sublayers.index(self.session.stream.find(kind, edited.layer))  # type: ignore[arg-type]
                if index < own or (index == own and (projections or edited.kind == kind)):
                    return tokens[:0]
            # Once nothing moves information between positions, only the last one matters.
            moves = projections or any(later.kind != "mlp" for later in sublayers[index + 1 :])
            return tokens if moves else ends

        return fresh

    def stacks(self, sizes: Sequence[int]) -> Iterator[slice]:
        """Patches that change so many tokens each, in runs thick enough to multiply well."""
        budget, start = 2 * self.paired.budget, 0
        most = max(1, 4 * budget // self.mask.numel())
        if self.session.options.batch_size is not None:
            most = max(1, self.session.options.batch_size // len(self))
        while start < len(sizes):
            fit = int(np.searchsorted(np.cumsum(sizes[start : start + most]), budget, "right"))
            left = len(sizes) - start
            size = -(-left // -(-left // max(1, fit)))  # Even runs, with no thin last one.
            yield slice(start, start + size)
            start += size
