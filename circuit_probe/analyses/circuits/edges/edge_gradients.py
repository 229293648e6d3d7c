"""The gradient of the mask of every edge at once, in the model as it is.

It is what `CircuitRunner.mask_gradient` gives for a mask of ones, but no head gets its own copy of
the stream, so it costs little more than one backward pass. Gradients are taken at the projections'
outputs, and carried back through each head's weights and the norm afterwards.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.circuits.edges.edge_graph import Graph, Objective, Taps
from circuit_probe.analyses.patching.gradients import watch
from circuit_probe.analyses.patching.nodes import Stage
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.engine.runs.head_weights import AttentionWiring
from circuit_probe.engine.runs.shortcuts import Shortcut, TokenIndex
from circuit_probe.engine.sites import Recording, Site

Fractions = Float[Tensor, "step pair"]
"""How far each run's embeddings lie along the way from the corrupt prompt's to the clean one's."""
_AtSteps = dict[Site, Float[Tensor, "step token ..."]]


class Estimates(NamedTuple):
    """Changes in the metric, to first order."""

    edges: Float[Tensor, "target source pair"]
    nodes: Float[Tensor, "source row pos"]


def estimate_effects(
    graph: Graph, batch: PairBatch, fractions: Fractions, objective: Objective | None = None
) -> Estimates:
    """(clean − corrupt write) · (the mean gradient at the target), of the metric by default."""
    tokens, nodes = batch.flat(batch.live), graph.nodes
    by_row = fractions.expand(-1, len(batch))[:, batch.owner]
    streams, gradients = _run_steps(graph, batch, tokens, by_row, objective)

    def both(site: Site) -> tuple[Tensor, Tensor]:
        return graph.rows(batch.clean.at[site], tokens), graph.rows(batch.corrupt.at[site], tokens)

    embed = torch.sub(*both(graph.first))
    writes = embed.new_empty(len(nodes.sources), *embed.shape)
    writes[0] = embed
    for stage in nodes.stages:
        writes[stage.sources] = graph.difference(stage, *both(stage.site))
    by_pair = embed.new_zeros(*nodes.edges.shape, len(batch))
    by_token = embed.new_zeros(batch.mask.numel(), len(writes))
    pairs = batch.owner.to(tokens.device)[tokens // batch.mask.shape[1]]

    def along(vectors: Tensor, n_readable: int) -> Float[Tensor, "token vector source"]:
        return vectors.transpose(0, 1) @ writes[:n_readable].permute(1, 2, 0)

    def add(targets: slice, terms: Float[Tensor, "token target source"]) -> None:
        terms, n_readable = terms / len(fractions), terms.shape[2]
        totals = terms.new_zeros(len(batch), *terms.shape[1:]).index_add_(0, pairs, terms)
        by_pair[targets, :n_readable] = totals.permute(1, 2, 0)
        by_token[tokens, :n_readable] += terms.sum(1)

    add(slice(-1, None), along(gradients[graph.last].sum(0, keepdim=True), len(writes)))
    for stage in nodes.stages:
        dot = partial(along, n_readable=stage.n_readable)
        add(stage.targets, _terms(graph, stage, streams, gradients, dot))
    return Estimates(by_pair, by_token.T.unflatten(1, batch.mask.shape))


def _run_steps(
    graph: Graph,
    batch: PairBatch,
    tokens: TokenIndex,
    fractions: Fractions,
    objective: Objective | None,
) -> tuple[Recording, _AtSteps]:
    """At each step, the streams that the stages read, and the gradients at their inputs."""
    streams = Recording()
    gradients: _AtSteps = {}
    clean, corrupt = batch.clean.at[graph.first], batch.corrupt.at[graph.first]

    def keep(kept: _AtSteps, steps: slice, site: Site, x: Tensor) -> None:
        found = x.detach().reshape(-1, batch.mask.numel(), *x.shape[2:])[:, tokens.to(x.device)]
        if site not in kept:  # One tensor for all steps, or the allocator would hold their pieces.
            shape, dtype = (len(fractions), *found.shape[1:]), graph.session.trial.dtype
            kept[site] = torch.empty(shape, dtype=dtype, device=tokens.device)
        kept[site][steps] = found

    def run(steps: slice) -> None:
        along = fractions[steps]
        copies, taps = len(along), Taps()
        leaves: dict[Site, Tensor] = {}
        start = corrupt.lerp(clean, along[..., None, None].to(clean)).flatten(0, 1)
        taps.hooks.append((graph.first, lambda _: start))
        taps.hooks += [(site, partial(keep, streams, steps, site)) for site in graph.stream_sites()]
        taps.hooks.append((graph.last, partial(watch, leaves, graph.last)))
        for stage in graph.nodes.stages:
            sites = graph.inputs(stage)
            if stage.attends:
                wiring = graph.heads(stage)
                turns = [head % wiring.group for head in range(stage.n_nodes)]
                graph.split(taps, stage, partial(_watch_each_turn, leaves, sites, wiring), turns)
            else:
                taps.hooks.append((sites[0], partial(watch, leaves, sites[0])))
        fresh = batch.fresh(batch.live.expand(copies, -1, -1))
        shortcut = Shortcut(batch.clean.memory, 0, fresh, copies)
        options: dict[str, Any] = {"shortcut": shortcut, "around": taps.around, "gradients": True}
        if objective is None:
            values = batch.measure(batch.clean.tokens, taps.hooks, copies=copies, **options)
        else:
            batch.session.run(batch.clean.tokens.repeat(copies, 1), taps.hooks, **options)
            reads = batch.flat(batch.read_at.repeat(copies, 1))
            with torch.enable_grad():
                values = objective(graph.rows(leaves[graph.last], reads))
        inputs, ones = list(leaves.values()), torch.ones_like(values)
        found = torch.autograd.grad(values, inputs, ones, materialize_grads=True)
        for site, gradient in zip(leaves, found, strict=True):
            by_token = gradient.movedim(0, 2) if site.kind == "projection" else gradient
            keep(gradients, steps, site, by_token)

    for some in batch.stacks([len(tokens)] * len(fractions), gradients=True):
        run(some)
    return streams, gradients


def _watch_each_turn(
    leaves: dict[Site, Tensor], sites: list[Site], wiring: AttentionWiring, part: int, y: Tensor
) -> Tensor:
    """Heads that share keys and values each get a copy, so that their gradients stay apart."""
    shared = any(wire.projection == part for wire in wiring.wires[1:])
    leaves[sites[part]] = y.expand(wiring.group if shared else 1, *y.shape).requires_grad_()
    return leaves[sites[part]]


def _terms(
    graph: Graph,
    stage: Stage,
    streams: Recording,
    gradients: _AtSteps,
    dot_writes: Callable[[Tensor], Tensor],
) -> Float[Tensor, "token target source"]:
    """Each source's write times the gradient at each target's stream, summed over the steps."""
    sites, norm = graph.inputs(stage), graph.wiring.norm(stage.sublayer)
    steps, n = gradients[sites[0]].shape[:2]
    x = graph.stream(streams, stage, torch.arange(steps * n)).view(steps, n, -1)
    scale = norm.scale(x)
    unit, gain = norm.centred(x) / scale, 1 if norm.gain is None else norm.gain.to(x)
    # A norm's scale takes back what a gradient has along the stream itself.
    back = 0 if norm.eps is None else 1 / x.shape[-1]
    if not stage.attends:
        pull = gradients[sites[0]] * gain / scale
        pull = norm.centred(pull) - back * unit * (unit * pull).sum(2, keepdim=True)
        return dot_writes(pull.sum(0, keepdim=True))
    # Reading the writes takes longer than multiplying them, so all vectors meet them at once.
    vectors = x.new_empty(steps + stage.n_inputs * stage.n_nodes, *x.shape[1:])
    vectors[:steps], by_kind = unit, vectors[steps:].chunk(stage.n_inputs)
    wiring, alignments = graph.heads(stage), []
    for kind, wire in enumerate(wiring.wires):
        pull = wire.of(gradients[sites[wire.projection]]) / scale[..., None, None]
        # From here on it is [step, token, head, turn, width]. No two heads share a query.
        pull = (pull if kind else pull[:, :, :1]).transpose(2, 3)
        weight = norm.centred(wiring.reader(kind)[0].mT.to(x) * gain)  # [head, width, d_model]
        by_kind[kind].copy_(torch.einsum("nhmw,hwd->hmnd", pull.sum(0), weight).flatten(0, 1))
        made = (unit @ weight.flatten(0, 1).T).view(steps, n, len(weight), 1, -1)
        alignments.append((made * pull).sum(4).flatten(2))
    terms = dot_writes(vectors)
    return terms[:, steps:] - back * torch.cat(alignments, 2).permute(1, 2, 0) @ terms[:, :steps]
