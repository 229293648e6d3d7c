"""Where each node of a circuit acts, where it looks from there, and what that makes it."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from circuit_probe.hooks.attention import Attention
from circuit_probe.patching.nodes import Nodes
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.prompts.batches import Prompts
from circuit_probe.prompts.score_targets import SCORES
from circuit_probe.runtime.sites import Site

MIN_ATTENTION = 0.3
"""On a score's targets, for that role: the bar of `find_induction_circuit`."""
MIN_DIRECT = 0.01
"""The share of the gap that a mover's edge to the logits carries, or a suppressor's takes."""
MIN_LOOK = 0.05
"""With less attention than this on any one position, a head is not said to look there."""

Position = int | str


def positions_of(paired: PairedTask) -> dict[Position, np.ndarray]:
    """The task's names, then every index: from the end, where pairs differ in length."""
    shortest = int(paired.lengths.min())
    indices = range(shortest) if paired.one_length else range(-shortest, 0)
    return {name: paired.position(name) for name in (*paired.ids.positions, *indices)}


def strongest(values: Float[np.ndarray, "position"], positions: list[Position]) -> Position:
    """A name, unless some index is clearly stronger."""
    favoured = np.abs(values) * [1.1 if isinstance(name, str) else 1 for name in positions]
    return positions[int(favoured.argmax())]


def describe_heads(
    paired: PairedTask,
    nodes: Nodes,
    pairs: list[int],
    at: dict[int, Position],
    direct: dict[int, float],
) -> dict[int, tuple[Any, str]]:
    """By source, `attends_to` and `role`, from its attention on these pairs' clean prompts."""
    session, positions = paired.session, positions_of(paired)
    places = torch.from_numpy(np.stack(list(positions.values()), axis=1))  # [pair, position]
    heads = [source for source in at if nodes.heads[source] is not None]
    looks = {source: np.zeros(len(positions)) for source in heads}
    scores = {source: np.zeros(len(SCORES) + 1) for source in heads}

    def read(layer: int, indices: list[int], marks: list[Any], attention: Attention) -> None:
        rows = torch.arange(len(indices))
        for source in (source for source in heads if nodes.layers[source] == layer):
            query = torch.from_numpy(positions[at[source]][indices])
            row = attention.of_heads([nodes.heads[source]]).pattern()[:, 0].cpu()[rows, query]  # type: ignore[list-item]
            row[:, 0] = 0  # Where idle heads rest.
            looks[source] += row.gather(1, places[indices]).sum(0).numpy()
            on = [(row * mark[rows, query]).sum() for mark in marks]
            scores[source] += np.array([*on, row.sum() - row[rows, query].sum()])

    for indices in paired.plan(pairs):
        batch = Prompts(paired.ids.clean).batch(indices, session.device)
        n = batch.tokens.shape[1]
        marks = [find(batch.tokens, batch.mask).block(0, n).cpu() for find in SCORES.values()]
        layers: Any = {nodes.layers[source] for source in heads}
        session.run(
            batch.tokens, [(Site("view", i), partial(read, i, indices, marks)) for i in layers]
        )

    found = {}
    for source in heads:
        look, (*on, elsewhere) = looks[source] / len(pairs), scores[source] / len(pairs)
        role, effect = "", direct.get(source, 0.0)
        if effect <= -MIN_DIRECT:
            role = "suppressor"
        elif max(on) >= MIN_ATTENTION:
            role = list(SCORES)[int(np.argmax(on))]
        elif effect >= MIN_DIRECT and elsewhere >= MIN_LOOK:
            role = "mover"
        found[source] = (strongest(look, list(positions)) if look.max() >= MIN_LOOK else None, role)
    return found
