"""A batch of pairs: its clean and corrupt runs, and the patched runs that start from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.anatomy.parts import Sublayer
from circuit_probe.patching.metrics import Metric
from circuit_probe.prompts.batches import Prompts
from circuit_probe.runtime.shortcuts import Fresh, Memory, Shortcut, TokenIndex
from circuit_probe.runtime.sites import Hooks, Recording, Site

if TYPE_CHECKING:
    from circuit_probe.patching.paired_task import PairedTask

CpuMask = Bool[Tensor, "batch pos"]
"""Kept on the CPU, so that planning a run never waits for a GPU."""


@dataclass
class Side:
    tokens: Int[Tensor, "batch pos"]
    memory: Memory
    at: Recording
    metric: Float[Tensor, "pair"]


class PairBatch:
    def __init__(self, paired: PairedTask, indices: list[int], sites: Sequence[Site]) -> None:
        self.paired, self.session, self.indices = paired, paired.session, indices
        clean, corrupt = (
            Prompts(ids).batch(indices, torch.device("cpu"))
            for ids in (paired.ids.clean, paired.ids.corrupt)
        )
        self.mask: CpuMask = clean.mask
        self.end = self.at(paired.lengths - 1)
        self.live: CpuMask = self.onwards(clean.tokens != corrupt.tokens) | self.end
        """From a pair's first difference on. Before it, the two runs are the same."""
        self.metric = Metric(paired.ids, indices, self.session.device)
        self.clean = self.side(clean.tokens, sites)
        shared = Shortcut(self.clean.memory, fresh=self.fresh(self.live[None]))
        self.corrupt = self.side(corrupt.tokens, sites, shortcut=shared)
        self.gaps = self.clean.metric - self.corrupt.metric
        paired.note(self)

    def __len__(self) -> int:
        return len(self.indices)

    def at(self, position: Int[np.ndarray, "pair"]) -> CpuMask:
        return torch.arange(self.mask.shape[1]) == torch.tensor(position[self.indices])[:, None]

    def onwards(self, chosen: Bool[Tensor, "... batch pos"]) -> Bool[Tensor, "... batch pos"]:
        return (chosen.cumsum(-1) > 0) & self.mask

    def flat(self, chosen: Bool[Tensor, "... batch pos"]) -> TokenIndex:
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
            stream = finals[0].flatten(0, 1)[ends.to(finals[0].device)].to(session.trial.dtype)
            return self.metric.of_tokens(readout.logits_of(stream, ids)).view(copies, -1)

    def fresh(self, changed: Bool[Tensor, "copy batch pos"], edited: Site | None = None) -> Fresh:
        """What a run must compute again, if these tokens may differ from that site on."""
        tokens, ends = self.flat(changed), self.flat(changed & self.end)

        def fresh(sublayer: Sublayer, projections: bool) -> TokenIndex:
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
