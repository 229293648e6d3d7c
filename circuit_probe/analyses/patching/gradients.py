"""Estimating every patch at once, from the gradient of the metric."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from circuit_probe.analyses.patching.gradient_check import check_gradients
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.engine.sites import Hooks, Site

EMBEDDING = Site("residual", 0)
MAX_STEPS = 200
"""Of an integral. More would cost as much as many exact patches, and change nothing."""

_ALL = slice(None)


def base_gradients(
    batch: PairBatch, sites: Sequence[Site], tokens: slice = _ALL, embeddings: Tensor | None = None
) -> Sequence[Tensor]:
    """The gradient at each site in the batch's base run, of these `tokens` of the answers.

    With `embeddings`, for some copies of the batch, the run starts from those instead.
    """
    check_gradients(batch.paired)
    watched: dict[Site, Tensor] = {}
    hooks: Hooks = [(site, partial(watch, watched, site)) for site in sites]
    start, copies = min(site.layer for site in sites), 1
    if embeddings is not None:
        hooks = [(EMBEDDING, lambda _: embeddings), *hooks]
        start, copies = 0, len(embeddings) // len(batch.mask)
    shortcut = Shortcut(batch.memory, start, batch.fresh(batch.live.expand(copies, -1, -1)), copies)
    metric = batch.by_token(
        batch.base.tokens, hooks, copies=copies, shortcut=shortcut, gradients=True
    )
    inputs, weights = [watched.pop(site) for site in sites], torch.zeros_like(metric)
    weights[:, tokens] = 1
    return torch.autograd.grad(metric, inputs, weights, materialize_grads=True)


def integrated_gradients(
    batch: PairBatch,
    sites: Sequence[Site],
    steps: int,
    tokens: slice = _ALL,
    on_steps: Callable[[int], None] = lambda _: None,
) -> list[Tensor]:
    """The mean gradient over runs whose embeddings lie `k / steps` of the way to the clean ones.

    The batch must have recorded `EMBEDDING`. `on_steps` is told whenever so many more are done.
    """
    clean, corrupt = batch.clean.at[EMBEDDING], batch.corrupt.at[EMBEDDING]
    means: dict[Site, Tensor] = {}
    for some in batch.stacks([int(batch.live.sum())] * steps, gradients=True):
        starts = [corrupt.lerp(clean, k / steps) for k in range(steps)[some]]
        gradients = base_gradients(batch, sites, tokens, torch.cat(starts))
        for site, found in zip(sites, gradients, strict=True):
            means[site] = means.get(site, 0) + found.unflatten(0, (len(starts), -1)).sum(0) / steps
        on_steps(len(starts))
    return list(means.values())


def watch(watched: dict[Site, Tensor], site: Site, x: Tensor) -> Tensor:
    """A hook that keeps the activation, so that a gradient can be taken there."""
    watched[site] = x.clone().requires_grad_()
    return watched[site].clone()
