"""Where in a corpus a head attends most to its targets, or a neuron or a feature is most active."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.heads.scoring import ScoreLike, score_name, visible_targets
from circuit_probe.analyses.weights.token_tables import token_columns
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.options import RunOptions
from circuit_probe.engine.pass_protocol import AttentionView, Pass
from circuit_probe.engine.places.places import Located, locate
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError, check_integer, warn
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.labels import Head, PlacesLike, one_or_many, parse_places
from circuit_probe.tables import make_table

_CONTEXT_TOKENS = 16
"""About a line of text."""


class _Example(NamedTuple):
    """Sorts strongest first, and then in the corpus's order."""

    negated_strength: float
    prompt_index: int
    position: int
    context: list[int]
    attended_position: int
    attended_id: int
    role: str | None


_Keep = Callable[..., None]
"""Is given a label, a batch, and the rest of `_strongest`'s arguments."""


@analysis
def top_examples(
    model: Model,
    head: PlacesLike,
    prompts: PromptsLike,
    *,
    score: ScoreLike = "induction",
    top_k: int = 20,
    **options: Unpack[RunOptions],
) -> pd.DataFrame:
    """Find where in a corpus a head attends most to its targets, or a neuron is most active.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        head: One head, such as `"L5H5"`. Or neurons and features, such as `"L0N780"` or
            `["L0N780", "L3.F17"]`, which share one pass over the corpus.
        prompts: The corpus. A generator or a streamed dataset may be of any size.
        score: For a head, which keys count as its targets: a score's name, or a detector as in
            `cp.score_heads`.
        top_k: How many positions to keep for each.
        **options: `prepend_bos`, `truncate`, `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each position, strongest first, with `prompt_index`, `position`, `token`, and
        `context`, the text that ends there. A head's rows have the target's `attended_position`
        and `attended_token`, and the `attention` on it. The others have the `activation` and
        their `label`; a BOS is left out, and so is an activation of exactly zero. Chats add the
        token's `role`.

    Example:
        >>> best = cp.top_examples("wired-2l", "L1H0", ["abcd", "xyz xy"], top_k=1)
        >>> best["prompt_index"].item()
        1
    """
    session = open_session(model, **options)
    top_k, name = check_integer("top_k", top_k), score_name(score)
    labels = one_or_many(head)
    places = parse_places(labels)
    is_head = [place.kind for place in places] == ["head"]
    if is_head:
        (chosen,) = session.heads(labels)
        settings: dict[str, object] = {"head": chosen.label, "score": name}
    elif name != "induction":
        raise InputError(
            "score= chooses a head's targets. For a neuron or a feature, leave it out."
        )
    elif other := [p for p in places if p.kind not in ("neuron", "feature") or p.unit is None]:
        raise InputError(
            f"top_examples cannot rank {other[0].label} here. Name one head alone, or single "
            'neurons and features, such as "L0N780". cp.record gives any other place.'
        )
    else:
        units, settings = locate(session, places), {"places": [place.label for place in places]}

    best: dict[str, list[_Example]] = {place.label: [] for place in places}

    def keep(label: str, batch: Batch | AttentionView, *measured: Tensor) -> None:
        new = islice(_strongest(part, n_before, batch, *measured), top_k)
        best[label] = list(islice(heapq.merge(best[label], new), top_k))

    n_before = 0
    for part in session.prompts_in_parts(prompts):
        if is_head:
            run_passes(session, part, [_AttentionOnTargets(chosen, score, keep)])
        else:
            _read_activations(session, part, units, keep)
        n_before += len(part)

    idle = [label for label, found in best.items() if not found]
    if idle and is_head:
        warn(f"No position of these prompts has a target for {name}, so the table is empty.")
    elif idle:
        warn(f"These are never active on these prompts, and have no rows: {', '.join(idle)}.")
    settings = part.settings | {"n_prompts": n_before} | settings | {"top_k": top_k}
    return make_table(_columns(session, best, is_head), session.attrs(settings))


def _strongest(
    part: Prompts,
    n_before: int,
    batch: Batch | AttentionView,
    strength: Float[Tensor, "batch pos"],
    keys: Int[Tensor, "batch pos"] | None = None,
) -> Iterator[_Example]:
    """A batch's examples in order, where `n_before` prompts precede its part. −∞ is no example."""
    # Rows go in the corpus's order, so that ties fall the same way in any batching.
    indices, order = batch.prompt_index.cpu().sort()
    tokens, strength = batch.tokens.cpu()[order], strength.cpu()[order]
    ranked = strength.flatten().sort(descending=True, stable=True).indices
    for place in ranked[: int((strength > -math.inf).sum())].numpy():
        row, at = divmod(int(place), tokens.shape[1])
        index, key = int(indices[row]), at if keys is None else int(keys[int(order[row]), at])
        context = tokens[row, : at + 1][-_CONTEXT_TOKENS:].tolist()
        role = part.roles[index].names()[at] if part.roles else None
        where = n_before + index, at, context, key, int(tokens[row, key])
        yield _Example(-float(strength[row, at]), *where, role)


class _AttentionOnTargets(Pass):
    needs_values = False

    def __init__(self, head: Head, score: ScoreLike, keep: _Keep) -> None:
        self._head, self._score, self._keep, self.layers = head, score, keep, [head.layer]

    def on_attention(self, view: AttentionView) -> None:
        pattern = view.pattern([self._head.head])[:, 0]
        targets = visible_targets(self._score, view.tokens, view.mask).to(pattern.device)
        attention, keys = pattern.masked_fill_(~targets, -math.inf).max(2)
        self._keep(self._head.label, view, attention, keys.cpu())


def _read_activations(session: Session, part: Prompts, units: list[Located], keep: _Keep) -> None:
    def read(batch: Batch, at: Located, x: Float[Tensor, "batch pos unit"]) -> None:
        activation, counted = at.of(x)[..., 0].cpu().double(), batch.mask.cpu().clone()
        # At a BOS an activation is the same in every prompt, and often huge.
        if (bos := session.vocabulary.bos_id) is not None:
            counted[:, 0] &= batch.tokens[:, 0].cpu() != bos
        if not activation[counted].isfinite().all():
            raise InputError(
                f"{at.place.label} of {session.name} is NaN or infinite on these prompts. "
                "Do its weights hold such values, or is dtype too narrow?"
            )
        keep(at.place.label, batch, activation.where(counted & (activation != 0), -math.inf))

    for batch in session.batches(part, "Reading the corpus"):
        session.run(batch.tokens, [(at.site, partial(read, batch, at)) for at in units])


def _columns(session: Session, best: dict[str, list[_Example]], is_head: bool) -> dict[str, object]:
    found, vocabulary = [each for some in best.values() for each in some], session.vocabulary
    columns = {
        "prompt_index": np.array([each.prompt_index for each in found], np.int64),
        "position": np.array([each.position for each in found], np.int64),
        **token_columns("token", [each.context[-1] for each in found], vocabulary),
    }
    if is_head:
        columns["attended_position"] = np.array([e.attended_position for e in found], np.int64)
        columns |= token_columns("attended_token", [e.attended_id for e in found], vocabulary)
    strengths = [-each.negated_strength for each in found]
    columns["attention" if is_head else "activation"] = np.array(strengths)
    # Either end of a context may cut a character of several tokens in two.
    contexts = [vocabulary.text(each.context).strip("\ufffd") for each in found]
    columns["context"] = np.array(contexts, object)
    if any(roles := [each.role for each in found]):
        columns["role"] = np.array(roles, object)
    if not is_head:
        columns["label"] = np.array([label for label, some in best.items() for _ in some], object)
    return columns
