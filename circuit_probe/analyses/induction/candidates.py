"""Which earlier heads may feed the induction heads, and so are worth a forward pass to ablate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.induction.direct_logits import HeadLogits, HeadPath
from circuit_probe.engine.places.ablation_values import Replacement
from circuit_probe.engine.row_positions import RowPositions
from circuit_probe.engine.runs.head_weights import INPUTS
from circuit_probe.engine.runs.next_token_loss import counted_positions
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.inputs.prompts.score_targets import induction_targets
from circuit_probe.labels import Head, by_layer
from circuit_probe.models.hooks.attention_hooks import Hook

SOURCES_PER_HEAD = 2
"""How many of a reader's strongest sources by K-composition are tested, whatever else is known."""

Evidence = dict[Head, dict[Head, tuple[float, float]]]
"""For each reading head and each earlier head, K-composition and the induction term."""


def candidates(
    previous: Sequence[Head],
    readers: Sequence[Head],
    effects: Mapping[Head, float],
    evidence: Evidence,
    min_drop: float,
) -> list[Head]:
    """The sources to test, most promising first.

    The previous-token heads alternate with the heads of the largest estimated `effects`. Both
    lists are needed, since heads that stand in for each other have small effects alone. Last come
    those that only the weights suggest, so that the result shows whether the weights mislead.
    """
    last_layer = max((head.layer for head in readers), default=0)
    measured = sorted((h for h in effects if effects[h] >= min_drop), key=lambda h: -effects[h])
    composing: list[Head] = []
    for head in readers:
        scores = {source: np.nan_to_num(k) for source, (k, _) in evidence.get(head, {}).items()}
        composing += sorted(scores, key=lambda source: -scores[source])[:SOURCES_PER_HEAD]
    earlier = [head for head in previous if head.layer < last_layer]
    turns = [head for turn in zip_longest(earlier, measured) for head in turn if head is not None]
    return list(dict.fromkeys(turns + composing))


def estimate_effects(
    session: Session,
    prompts: Prompts,
    readers: Mapping[Head, float],
    replacement: Replacement,
    path: HeadPath | None,
) -> dict[Head, float]:
    """Estimate from gradients what each earlier head's ablation would cost the readers.

    Through values, the cost is a share of a reader's direct logit, which `readers` gives (or NaN).
    Through queries and keys it is a share of the targets' lead over other keys before the softmax,
    because a sharp pattern has no gradient. Shares are summed over the readers, and the largest
    of the three inputs counts.
    """
    last_layer = max((head.layer for head in readers), default=0)
    sources = [head for head in session.all_heads() if head.layer < last_layer]
    if not sources:
        return {}
    layers, totals = by_layer(readers), torch.zeros(len(INPUTS), len(sources))
    for batch in session.batches(prompts, "Looking for sources"):
        at, seen = counted_positions(batch, prompts), Recording()
        direct = None if path is None else HeadLogits(path, batch, at, list(layers))
        # Each source is ablated by an amount of zero, whose gradient is the estimate.
        amounts = torch.zeros(last_layer, session.n_heads, requires_grad=True)
        ablate = partial(_ablated_by, amounts, replacement, batch)
        read = [Site(kind, layer) for layer in layers for kind in (*INPUTS, "view")]
        hooks: list[tuple[Site, Hook]] = [
            *((Site("z", layer), partial(ablate, layer)) for layer in by_layer(sources)),
            *((site, partial(seen.__setitem__, site)) for site in read),
        ]
        session.run(batch.tokens, hooks + (direct.hooks if direct else []), gradients=True)
        costs: list[list[tuple[Tensor, Tensor]]] = [[], [], []]
        for layer, heads in layers.items():
            with torch.enable_grad():
                inputs = [seen[Site(kind, layer)][:, :, heads].float() for kind in INPUTS]
            pulls = list(_lead_gradients(inputs[0].detach(), inputs[1].detach(), batch))
            if direct is not None:
                reader = direct.value_reader(layer, heads, seen[Site("view", layer)])
                whole = reader.new_tensor([readers[Head(layer, head)] for head in heads])
                pulls.append(reader / whole[:, None])
            for cost, x, pull in zip(costs, inputs, pulls, strict=False):
                if x.requires_grad:  # The first layer's inputs depend on no head.
                    cost.append((x, pull.nan_to_num(0, 0, 0).to(x)))
        for total, cost in zip(totals, costs, strict=True):
            if cost:
                xs, along = zip(*cost, strict=True)
                (found,) = torch.autograd.grad(xs, amounts, along, retain_graph=True)
                total += found[list(by_layer(sources))].flatten()
    return dict(zip(sources, (totals.abs().amax(0) / len(prompts)).tolist(), strict=True))


def _ablated_by(
    amounts: Float[Tensor, "layer head"], mean: Replacement, batch: Batch, layer: int, z: Tensor
) -> Tensor:
    rows = partial(RowPositions.of_batch, batch.tokens, batch.mask)
    removed = (z - mean(Site("z", layer), None, z, rows).to(z)).detach().float()
    return z - (amounts[layer, :, None].to(z.device) * removed).to(z)


def _lead_gradients(q: Tensor, k: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The gradients, by queries and by keys, of the log of the targets' lead over the mean key."""
    targets = induction_targets(batch.tokens, batch.mask)
    marks, count = targets.block(0, q.shape[1]).to(q), targets.count[..., None].to(q)
    earlier = torch.ones_like(marks[0]).tril()
    contrast = (marks / count - earlier / earlier.sum(1, keepdim=True)).where(count > 0, 0)
    by_query = torch.einsum("bqk,bkhe->bqhe", contrast, k)
    by_key = torch.einsum("bqk,bqhe->bkhe", contrast, q)
    lead = (q * by_query).sum((1, 3), keepdim=True)
    return by_query / lead, by_key / lead
