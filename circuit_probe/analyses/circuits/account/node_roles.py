"""Where a head looks from the position at which it acts, and the role that this gives it.

A head is a *mover* if it looks at another position and writes the answer straight to the logits,
and a *suppressor* if it writes against the answer. Any other role says where it looks, as the
scores of `cp.score_heads` do.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from circuit_probe.analyses.circuits.account.positions import ByPosition, Positions
from circuit_probe.analyses.circuits.result import Position
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.sites import Site
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.score_targets import SCORES
from circuit_probe.models.hooks.attention import Attention

MIN_ATTENTION = 0.3
"""This much on a score's targets gives that role, as in `find_induction_circuit`."""
MIN_FAVOURITE = 0.1
"""So does this much, if no other position gets more."""
MIN_LOOK = 0.05
"""With less attention than this on any one position, a head is not said to look there."""
MIN_DIRECT = 0.01
"""The share of the gap that a mover's edge to the logits carries, or a suppressor's takes."""


class HeadRole(NamedTuple):
    attends_to: Position | None = None
    role: str = ""


def describe_heads(
    paired: PairedTask,
    positions: Positions,
    pairs: list[int],
    acts_at: Mapping[int, Position],
    direct: Mapping[int, float],
) -> dict[int, HeadRole]:
    """For each head among the nodes of `acts_at`, from its attention on these clean prompts.

    `direct` has the effect of a node's edge to the logits, where that is its main effect.
    """
    session, nodes = paired.session, paired.session.once(Nodes)
    heads = {s: head for s in acts_at if (head := nodes.heads[s]) is not None}
    # By position: its attention on itself, on the other tokens, and on each score's targets.
    looks = {source: np.zeros((2 + len(SCORES), len(positions.names))) for source in heads}
    named = positions.tokens(list(paired.ids.positions))

    def read(layer: int, indices: list[int], marks: list[Tensor], attention: Attention) -> None:
        rows, patterns = torch.arange(len(indices)), attention.pattern()
        pair, key = np.meshgrid(indices, np.arange(patterns.shape[3]), indexing="ij")
        for source in (source for source in heads if nodes.layers[source] == layer):
            query = paired.position(acts_at[source])[indices]
            row = patterns[rows, heads[source], torch.tensor(query)].cpu().numpy()
            row[:, 0] *= named[indices, 0]  # Idle heads rest on the first token.
            own = key == query[:, None]
            parts = row * np.stack([own, ~own, *(mark.numpy()[rows, query] for mark in marks)])
            by_token = parts.reshape(len(parts), -1) / len(pairs)
            looks[source] += positions.totals(by_token, pair.ravel(), key.ravel())

    layers = {layer for source in heads if (layer := nodes.layers[source]) is not None}
    for indices in paired.plan(pairs):
        batch = Prompts(paired.ids.clean).batch(indices, session.device)
        n = batch.tokens.shape[1]
        marks = [find(batch.tokens, batch.mask).block(0, n).cpu() for find in SCORES.values()]
        hooks = [(Site("view", layer), partial(read, layer, indices, marks)) for layer in layers]
        session.run(batch.tokens, hooks)
    return {s: _role(positions, look, direct.get(s, 0.0)) for s, look in looks.items()}


def _role(positions: Positions, looks: ByPosition, direct: float) -> HeadRole:
    """The role and the position come from the same attention, so that they cannot disagree."""
    own, others, on_targets = looks[0], looks[1], looks[2:]
    best = int(on_targets.sum(1).argmax())
    total = on_targets[best].sum()
    # A head that looks at itself and elsewhere is of interest for the latter.
    role, look = "", others if others.max() >= max(MIN_LOOK, own.max() / 3) else own
    if direct <= -MIN_DIRECT:
        role = "suppressor"
    elif total >= MIN_ATTENTION or total >= max(MIN_FAVOURITE, 0.9 * look.max()):
        role, look = list(SCORES)[best], on_targets[best]
    elif direct >= MIN_DIRECT and others.sum() >= MIN_LOOK:
        role, look = "mover", others
    return HeadRole(positions.strongest(look) if look.max() >= MIN_LOOK else None, role)
