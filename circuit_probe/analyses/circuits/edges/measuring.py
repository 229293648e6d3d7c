"""Exact measurements of circuits of edges on some pairs: as a whole, and without each part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from circuit_probe.analyses.circuits.edges.circuit_runner import EdgePositions
from circuit_probe.analyses.circuits.edges.faithfulness import kl_divergence, summarise
from circuit_probe.analyses.circuits.edges.runner_cache import Runners
from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.nodes import Edges, Flags
from circuit_probe.analyses.patching.paired_task import PairValues
from circuit_probe.progress import Bar


class Measured(NamedTuple):
    """One circuit's results. The arrays are in the order of the pairs that were asked for."""

    metric: PairValues
    kl: PairValues
    summary: dict[str, float]


def measure_circuits(
    runners: Runners,
    pairs: list[int],
    circuits: Sequence[Edges],
    only_at: EdgePositions | None = None,
) -> list[Measured]:
    readout, paired = runners.graph.readout, runners.paired
    found = np.empty((len(circuits), 2, len(paired)))
    with Bar("Running circuits", len(pairs) * len(circuits)) as bar:
        for runner in runners.of(pairs):
            clean = readout.logits(runner.clean_final)
            for values, edges in zip(found, circuits, strict=True):
                logits = readout.logits(runner.run(edges, only_at).final)
                both = torch.stack([runner.metric(logits), kl_divergence(clean, logits)])
                values[:, runner.indices] = runner.metric.finite(both).numpy()
                bar.advance(len(runner))
    return [
        Measured(metric, kl, summarise(paired, pairs, metric, kl))
        for metric, kl in found[:, :, pairs]
    ]


def metric_of(runners: Runners, pairs: list[int], edges: Edges) -> PairValues:
    """Only the metric, which often needs just two logits."""
    found = np.empty(len(runners.paired))
    for runner in runners.of(pairs):
        metric = runner.measure(runner.run(edges).final)
        found[runner.indices] = runner.metric.finite(metric).numpy()
    return found[pairs]


def falls_without(
    runners: Runners, pairs: list[int], edges: Edges, parts: Sequence[Flags]
) -> Shares:
    """How far the circuit's metric falls without each part, which has a flag for each edge."""
    shares = Shares(runners.paired.groups)
    with Bar("Taking out each part", len(pairs) * len(parts)) as bar:
        for runner in runners.of(pairs):
            whole = runner.run(edges)
            metric = runner.measure(whole.final)
            falls = metric.new_zeros(len(parts), len(runner))
            # Parts in a chain leave the same circuit, which is run once.
            known: dict[bytes, Tensor] = {}
            # Early parts cost the most. In order, they would make the time left look far too long.
            for index in np.random.default_rng(0).permutation(len(parts)).tolist():
                rest = edges.copy()
                rest[edges] = ~parts[index]
                if (key := runner.carrying(rest)[edges].tobytes()) not in known:
                    known[key] = metric - runner.measure(runner.run(rest, like=whole).final)
                falls[index] = known[key]
                bar.advance(len(runner))
            shares.add(runner.metric.finite(falls), runner.gaps, runner.indices)
    return shares
