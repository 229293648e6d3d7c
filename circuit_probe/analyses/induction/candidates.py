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
    totals = torch.zeros(len(INPUTS), len(sources))
    for batch in session.batches(prompts, "Looking for sources"):
        layers, at = by_layer(readers), counted_positions(batch, prompts)
        direct = None if path is None else HeadLogits(path, batch, at, list(layers))
        run = _GradientRun(
            session, batch, list(by_layer(sources)), list(layers), replacement, direct
        )
        # For queries, keys and values: the gradient of the cost at each reader's input.
        pulls: list[dict[Site, Tensor]] = [{}, {}, {}]
        for layer, heads in layers.items():
            q, k, v = (run.inputs[Site(kind, layer)].detach() for kind in INPUTS)
            found = list(_lead_gradients(q[:, :, heads].float(), k[:, :, heads].float(), batch))
            if direct is not None:
                reader = direct.value_reader(layer, heads, run.views[Site("view", layer)])
                whole = reader.new_tensor([readers[Head(layer, head)] for head in heads])
                found.append(reader / whole[:, None])
            for kind, x, pull, gradient in zip(INPUTS, (q, k, v), pulls, found, strict=False):
                pull[Site(kind, layer)] = torch.zeros_like(x)
                pull[Site(kind, layer)][:, :, heads] = gradient.nan_to_num(0, 0, 0).to(x)
        for total, pull in zip(totals, pulls, strict=True):
            total += run.effects(pull)
    return dict(zip(sources, (totals.abs().amax(0) / len(prompts)).tolist(), strict=True))


class _GradientRun:
    """A forward pass whose readers' inputs can be differentiated by every earlier head's output."""

    def __init__(
        self,
        session: Session,
        batch: Batch,
        source_layers: list[int],
        reader_layers: list[int],
        replacement: Replacement,
        direct: HeadLogits | None,
    ) -> None:
        self.inputs: dict[Site, Tensor] = {}
        self.views = Recording()
        self._leaves: dict[int, Tensor] = {}
        self._removed: dict[int, Tensor] = {}
        rows = RowPositions.of_batch(batch.tokens, batch.mask)

        def open_up(layer: int, z: Tensor) -> Tensor:
            mean = replacement(Site("z", layer), None, z, lambda: rows)
            self._removed[layer] = z.detach() - mean.to(z)
            self._leaves[layer] = torch.zeros_like(z, requires_grad=True)
            return z + self._leaves[layer]

        hooks = self.views.hooks(Site("view", layer) for layer in reader_layers)
        hooks += [(Site("z", layer), partial(open_up, layer)) for layer in source_layers]
        for site in (Site(kind, layer) for layer in reader_layers for kind in INPUTS):
            hooks.append((site, partial(self.inputs.__setitem__, site)))
        session.run(batch.tokens, hooks + (direct.hooks if direct else []), gradients=True)

    def effects(self, pulls: dict[Site, Tensor]) -> Float[Tensor, "source"] | float:
        """Carry these gradients back to each source, and multiply by what ablation removes."""
        # The first layer's inputs depend on no head.
        if not (sites := [site for site in pulls if self.inputs[site].requires_grad]):
            return 0.0
        gradients = torch.autograd.grad(
            [self.inputs[site] for site in sites],
            list(self._leaves.values()),
            [pulls[site] for site in sites],
            retain_graph=True,
            materialize_grads=True,
        )
        pairs = zip(gradients, self._removed.values(), strict=True)
        return torch.cat([(a * b).float().sum((0, 1, 3)).cpu() for a, b in pairs])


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
