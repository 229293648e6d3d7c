"""Every edge's effect at once, from gradients of the model as it is.

No head gets its own copy of the stream. Gradients are taken at the projections' outputs, and
carried back through each head's weights and the norm afterwards.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.circuits.edge_graph import Graph, Taps
from circuit_probe.patching.gradients import watch
from circuit_probe.patching.nodes import Stage
from circuit_probe.patching.pair_batch import PairBatch
from circuit_probe.runtime.shortcuts import Shortcut, TokenIndex
from circuit_probe.runtime.sites import Recording, Site

AtSteps = dict[Site, Float[Tensor, "step token ..."]]


def edge_scores(
    graph: Graph, batch: PairBatch, fractions: list[float]
) -> Float[Tensor, "target source pair"]:
    """Gradients are averaged over runs whose embeddings lie so far from corrupt to clean."""
    tokens, nodes = batch.flat(batch.live), graph.nodes
    streams, gradients = _at_steps(graph, batch, tokens, fractions)

    def both(site: Site) -> tuple[Tensor, Tensor]:
        return graph.rows(batch.clean.at[site], tokens), graph.rows(batch.corrupt.at[site], tokens)

    embed = torch.sub(*both(graph.first))
    writes = embed.new_empty(len(nodes.sources), *embed.shape)
    writes[0] = embed
    for stage in nodes.stages:
        writes[stage.sources] = graph.difference(stage, *both(stage.site))
    scores = embed.new_zeros(*nodes.edges.shape, len(batch))
    rows = tokens // batch.mask.shape[1]

    def score(targets: slice, n_readable: int, gradient: Tensor) -> None:
        terms = gradient.transpose(0, 1) @ writes[:n_readable].permute(1, 2, 0)
        totals = terms.new_zeros(len(batch), *terms.shape[1:]).index_add_(0, rows, terms)
        scores[targets, :n_readable] = totals.permute(1, 2, 0) / len(fractions)

    score(slice(-1, None), len(writes), gradients[graph.last].sum(0, keepdim=True))
    for stage in nodes.stages:
        score(stage.targets, stage.n_readable, _at_inputs(graph, stage, streams, gradients))
    return scores


def _at_steps(
    graph: Graph, batch: PairBatch, tokens: TokenIndex, fractions: list[float]
) -> tuple[Recording, AtSteps]:
    streams: dict[Site, list[Tensor]] = defaultdict(list)
    gradients: dict[Site, list[Tensor]] = defaultdict(list)
    clean, corrupt = batch.clean.at[graph.first], batch.corrupt.at[graph.first]

    def at_tokens(x: Tensor) -> Float[Tensor, "copy token ..."]:
        found = x.detach().reshape(-1, batch.mask.numel(), *x.shape[2:])[:, tokens.to(x.device)]
        return found.to(tokens.device, graph.session.trial.dtype)

    # A graph of every layer is kept, so fewer are stacked than for patches.
    for some in batch.stacks([4 * len(tokens)] * len(fractions)):
        copies, taps = len(fractions[some]), Taps()
        leaves: dict[Site, Tensor] = {}
        start = torch.cat([corrupt.lerp(clean, fraction) for fraction in fractions[some]])
        taps.hooks.append((graph.first, lambda _, start=start: start))  # type: ignore[misc]
        for site in graph.stream_sites():
            taps.hooks.append((site, lambda x, site=site: streams[site].append(at_tokens(x))))  # type: ignore[misc]
        taps.hooks.append((graph.last, partial(watch, leaves, graph.last)))
        for stage in graph.nodes.stages:
            sites = graph.inputs(stage)
            if stage.attends:
                graph.split(taps, stage, partial(_members, leaves, sites, graph.heads(stage).group))
            else:
                taps.hooks.append((sites[0], partial(watch, leaves, sites[0])))
        fresh = batch.fresh(batch.live.expand(copies, -1, -1))
        shortcut = Shortcut(batch.clean.memory, 0, fresh, copies)
        options = {"copies": copies, "shortcut": shortcut, "around": taps.around}
        metric = batch.measure(batch.clean.tokens, taps.hooks, gradients=True, **options)  # type: ignore[arg-type]
        inputs, ones = list(leaves.values()), torch.ones_like(metric)
        for site, found in zip(
            leaves, torch.autograd.grad(metric, inputs, ones, materialize_grads=True), strict=True
        ):
            gradients[site].append(
                at_tokens(found.movedim(0, 2) if site.kind == "projection" else found)
            )
    return Recording(_joined(streams)), _joined(gradients)


def _joined(parts: dict[Site, list[Tensor]]) -> AtSteps:
    """Each site's parts are dropped once joined, so that they are not all held twice."""
    return {site: torch.cat(parts.pop(site)) for site in list(parts)}


def _members(
    leaves: dict[Site, Tensor], sites: list[Site], group: int, part: int, y: Tensor
) -> Tensor:
    leaves[sites[part]] = y.expand(group, *y.shape).requires_grad_()
    return leaves[sites[part]]


def _at_inputs(
    graph: Graph, stage: Stage, streams: Recording, gradients: AtSteps
) -> Float[Tensor, "target token d_model"]:
    """The gradient at the stream that each target reads, summed over the steps."""
    sites, norm = graph.inputs(stage), graph.wiring.norm(stage.sublayer)
    steps, n = gradients[sites[0]].shape[:2]
    x = graph.stream(streams, stage, torch.arange(steps * n)).view(steps, n, -1)
    scale = norm.scale(x)
    unit, gain = norm.centred(x) / scale, 1 if norm.gain is None else norm.gain.to(x)
    # A norm's scale takes back what a gradient has along the stream itself.
    along = 0 if norm.eps is None else 1 / x.shape[-1]
    if not stage.attends:
        pull = gradients[sites[0]] * gain / scale
        return (norm.centred(pull) - along * unit * (unit * pull).sum(2, keepdim=True)).sum(0)[None]
    wiring, found = graph.heads(stage), []
    for kind, wire in enumerate(wiring.wires):
        pull = wire.of(gradients[sites[wire.projection]]) / scale[..., None, None]
        pull = (pull if kind else pull[:, :, :1]).transpose(
            2, 3
        )  # [step, token, head, member, width]
        weight = norm.centred(wiring.reader(kind)[0].mT.to(x) * gain)  # [head, width, d_model]
        inward = torch.einsum("nhmw,hwd->hmnd", pull.sum(0), weight).flatten(0, 1)
        if along:
            made = (unit @ weight.flatten(0, 1).T).view(steps, n, len(weight), 1, -1)
            inward -= torch.einsum("knh,knd->hnd", along * (made * pull).sum(4).flatten(2), unit)
        found.append(inward)
    return torch.cat(found)
