"""Where a head looks from the positions at which it acts, and the role that this gives it.

A head is a *mover* if it looks at another position and writes the answer straight to the logits,
and a *suppressor* if it writes against the answer. Any other role says where it looks, as the
scores of `cp.score_heads` do. Attention counts only if it is clearly more than even attention.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
from jaxtyping import Bool, Float

from circuit_probe.analyses.circuits.account.positions import ByPosition, Positions
from circuit_probe.analyses.circuits.account.words import UNNAMED, Position
from circuit_probe.analyses.induction.head_roles import clear_of_chance
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.sites import Site
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.score_targets import SCORES
from circuit_probe.models.hooks.attention import Attention
from circuit_probe.progress import track

MIN_ATTENTION = 0.3
"""This much on a score's targets gives that role, as in `find_induction_circuit`."""
MIN_FAVOURITE = 0.1
"""So does this much, if no other position gets more."""
MIN_LOOK = 0.05
"""With less attention than this on any one position, a head is not said to look there."""
MIN_DIRECT = 0.01
"""The share of the gap that a mover's edge to the logits carries, or a suppressor's takes."""
MIN_CARRIED = 0.25
"""A mover is said to look where its values carry most, if that is this share of its effect."""

_PATTERNS = ("previous_token", "duplicate_token", "induction")
"""The scores that give a role."""

Look = Float[np.ndarray, "2 keys position"]
"""A head's mean attention from one position, and then what even attention would give. The keys
are the query's own token, all the others, and the targets of each score."""
_Marks = Bool[np.ndarray, "keys row query key"]


def measure_looks(
    paired: PairedTask, positions: Positions, pairs: list[int], at: Mapping[int, list[Position]]
) -> dict[int, dict[Position, Look]]:
    """For each head among the nodes of `at`, from each of its positions, on these clean prompts."""
    session, nodes = paired.session, paired.session.once(Nodes)
    shape = 2, 2 + len(_PATTERNS), len(positions.names)
    heads = {source: head for source in at if (head := nodes.heads[source]) is not None}
    looks = {source: {name: np.zeros(shape) for name in at[source]} for source in heads}
    is_named = np.array([isinstance(name, str) and name != UNNAMED for name in positions.names])
    # A wrong answer that is longer than the right one has positions that these prompts lack.
    lengths = np.array([[len(ids)] for ids in paired.ids.clean])
    all_columns = np.where(np.arange(paired.lengths.max()) < lengths, positions.column, -1)

    def read(layer: int, indices: list[int], marks: _Marks, attention: Attention) -> None:
        sources = [source for source in heads if nodes.layers[source] == layer]
        patterns = attention.of_heads([heads[source] for source in sources]).pattern().cpu().numpy()
        columns = all_columns[indices, : patterns.shape[3]]
        for source, pattern in zip(sources, patterns.swapaxes(0, 1), strict=True):
            for name, look in looks[source].items():
                here = positions.names.index(name)
                row, query = np.nonzero(columns == here)
                keys = np.arange(pattern.shape[2])
                counted = keys <= query[:, None]
                counted[:, 0] = is_named[columns[row, 0]]  # Idle heads rest on the first token.
                given = pattern[row, query] * counted
                # A sliding window hides some keys, which then get exactly none.
                n_seen = np.maximum((given > 0).sum(1), counted.sum(1).clip(1, 2))
                even = counted * (given.sum(1) / n_seen)[:, None]
                parts = np.stack([given, even])[:, None] * marks[:, row, query]
                tokens = np.array(indices)[row].repeat(len(keys)), np.tile(keys, len(row))
                totals = positions.totals(parts.reshape(*shape[:2], -1), *tokens)
                look += totals / max(1, (all_columns[pairs] == here).sum())

    layers = {layer for source in heads if (layer := nodes.layers[source]) is not None}
    for indices in track(paired.plan(pairs) if heads else [], "Reading attention"):
        batch = Prompts(paired.ids.clean).batch(indices, session.device)
        n = batch.tokens.shape[1]
        targets = [SCORES[name](batch.tokens, batch.mask).block(0, n).cpu() for name in _PATTERNS]
        own = np.broadcast_to(np.eye(n, dtype=bool), targets[0].shape)
        marks = np.stack([own, ~own, *targets])
        hooks = [(Site("view", layer), partial(read, layer, indices, marks)) for layer in layers]
        session.run(batch.tokens, hooks)
    return looks


def head_role(
    positions: Positions, at: Position, look: Look, direct: float, carried: ByPosition
) -> tuple[Position | None, str]:
    """The position that a head looks at from `at`, and its role.

    `direct` is the effect of its edge to the logits, if that is its main effect, and otherwise 0.
    `carried` is the share of its effect that its values carry, at each position.
    """
    given, even = look
    nameable = positions.seen_from(at) & np.array([name != UNNAMED for name in positions.names])
    own, others, *on_targets = given * (clear_of_chance(given, even) & nameable)
    totals = given[2:].sum(1) * clear_of_chance(given[2:].sum(1), even[2:].sum(1))
    best = int(totals.argmax())
    # A head that looks at itself and elsewhere is of interest for the latter.
    role, where = "", others if others.max() >= max(MIN_LOOK, own.max() / 3) else own
    if direct <= -MIN_DIRECT:
        role = "suppressor"
    elif totals[best] >= min(MIN_ATTENTION, max(MIN_FAVOURITE, 0.9 * where.max())):
        role, where = _PATTERNS[best], on_targets[best]
    elif direct >= MIN_DIRECT and given[1].sum() >= MIN_LOOK:
        role, where = "mover", others
    # Much attention may rest on a token that is the same in both twins, and carries nothing.
    if role in ("mover", "suppressor") and carried.max() >= MIN_CARRIED:
        where = carried * (nameable & (carried == carried.max()))
        own_token = (positions.column == carried.argmax()).sum(1).max() == 1
        if role == "mover" and own_token and positions.names[carried.argmax()] == at:
            role = ""  # It moves nothing from another position.
    return positions.names[int(where.argmax())] if where.max() >= MIN_LOOK else None, role
