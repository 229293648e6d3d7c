"""Estimating every patch at once, from the gradient of the metric."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from circuit_probe.patching.gradient_check import check_gradients
from circuit_probe.patching.pair_batch import PairBatch
from circuit_probe.runtime.shortcuts import Shortcut
from circuit_probe.runtime.sites import Site


def metric_gradients(batch: PairBatch, sites: Sequence[Site]) -> Sequence[Tensor]:
    """Each pair's gradient at each site, in the batch's base run."""
    check_gradients(batch.paired)
    watched: dict[Site, Tensor] = {}
    hooks = [(site, partial(watch, watched, site)) for site in sites]
    shortcut = Shortcut(batch.memory, sites[0].layer, batch.fresh(batch.live[None]))
    metric = batch.measure(batch.base.tokens, hooks, shortcut=shortcut, gradients=True)
    inputs = [watched.pop(site) for site in sites]
    return torch.autograd.grad(metric, inputs, torch.ones_like(metric), materialize_grads=True)


def watch(watched: dict[Site, Tensor], site: Site, x: Tensor) -> Tensor:
    """A hook that keeps the activation, so that a gradient can be taken there."""
    watched[site] = x.clone().requires_grad_()
    return watched[site].clone()
