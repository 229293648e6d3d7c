"""Where in a corpus a head attends most to its targets, or a neuron or a feature is most active."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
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
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.labels import Head, Place, PlacesLike, one_or_many, parse_places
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


class _Part(NamedTuple):
    """Some of the corpus, and how many prompts come before it."""

    prompts: Prompts
    n_before: int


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
    search: _AttentionSearch | _ActivationSearch
    if [place.kind for place in places] == ["head"]:
        search = _AttentionSearch(session, session.heads(labels)[0], score, top_k)
    elif name != "induction":
        raise InputError(
            "score= chooses a head's targets. For a neuron or a feature, leave it out."
        )
    else:
        search = _ActivationSearch(session, places, top_k)

    n_prompts, settings = 0, {}
    for part in session.prompts_in_parts(prompts):
        search.read(_Part(part, n_prompts))
        n_prompts += len(part)
        settings = part.settings | {"n_prompts": n_prompts}
    columns = search.columns()
    return make_table(columns, session.attrs(settings | search.settings | {"top_k": top_k}))


class _Best:
    """The strongest examples of one head, neuron or feature so far."""

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        self.examples: list[_Example] = []

    def add(
        self,
        batch: Batch | AttentionView,
        part: _Part,
        strength: Float[Tensor, "batch pos"],
        keys: Int[Tensor, "batch pos"] | None = None,
    ) -> None:
        """A strength of −∞ is no example."""
        # Rows go in the corpus's order, so that ties fall the same way in any batching.
        indices, order = batch.prompt_index.cpu().sort()
        tokens, strength = batch.tokens.cpu()[order], strength.cpu()[order]
        ranked = strength.flatten().sort(descending=True, stable=True)
        new = []
        for value, place in zip(*(x[: self._top_k].tolist() for x in ranked), strict=True):
            if value > -math.inf:
                row, at = divmod(place, tokens.shape[1])
                key = at if keys is None else int(keys[int(order[row]), at])
                context = tokens[row, : at + 1][-_CONTEXT_TOKENS:].tolist()
                index, roles = int(indices[row]), part.prompts.roles
                where = part.n_before + index, at, context, key, int(tokens[row, key])
                new.append(_Example(-value, *where, roles[index].names()[at] if roles else None))
        self.examples = list(islice(heapq.merge(self.examples, new), self._top_k))


class _AttentionSearch(Pass):
    needs_values = False

    def __init__(self, session: Session, head: Head, score: ScoreLike, top_k: int) -> None:
        self._session, self._head, self._score, self._best = session, head, score, _Best(top_k)
        self.layers = [head.layer]
        self.settings = {"head": head.label, "score": score_name(score)}

    def read(self, part: _Part) -> None:
        self._part = part
        run_passes(self._session, part.prompts, [self])

    def on_attention(self, view: AttentionView) -> None:
        pattern = view.pattern([self._head.head])[:, 0]
        targets = visible_targets(self._score, view.tokens, view.mask).to(pattern.device)
        attention, keys = pattern.masked_fill_(~targets, -math.inf).max(2)
        self._best.add(view, self._part, attention, keys.cpu())

    def columns(self) -> dict[str, object]:
        found, vocabulary = self._best.examples, self._session.vocabulary
        if not found:
            name = self.settings["score"]
            warn(f"No position of these prompts has a target for {name}, so the table is empty.")
        measures = {
            "attended_position": np.array([each.attended_position for each in found], np.int64),
            **token_columns("attended_token", [each.attended_id for each in found], vocabulary),
            "attention": np.array([-each.negated_strength for each in found]),
        }
        return _columns(found, measures, vocabulary)


class _ActivationSearch:
    def __init__(self, session: Session, places: list[Place], top_k: int) -> None:
        for place in places:
            if place.kind not in ("neuron", "feature") or place.unit is None:
                raise InputError(
                    f"top_examples cannot rank {place.label} here. Name one head alone, or single "
                    'neurons and features, such as "L0N780". cp.record gives any other place.'
                )
        self._session = session
        self._best = {located: _Best(top_k) for located in locate(session, places)}
        self.settings = {"places": [place.label for place in places]}

    def read(self, part: _Part) -> None:
        for batch in self._session.batches(part.prompts, "Reading the corpus"):
            counted = batch.mask.cpu().clone()
            # At a BOS an activation is the same in every prompt, and often huge.
            if (bos := self._session.vocabulary.bos_id) is not None:
                counted[:, 0] &= batch.tokens[:, 0].cpu() != bos
            keep = partial(self._keep, batch, part, counted)
            self._session.run(batch.tokens, [(at.site, partial(keep, at)) for at in self._best])

    def _keep(
        self,
        batch: Batch,
        part: _Part,
        counted: Bool[Tensor, "batch pos"],
        at: Located,
        x: Float[Tensor, "batch pos unit"],
    ) -> None:
        activation = at.of(x)[..., 0].cpu().double()
        if not activation[counted].isfinite().all():
            raise InputError(
                f"{at.place.label} of {self._session.name} is NaN or infinite on these prompts. "
                "Do its weights hold such values, or is dtype too narrow?"
            )
        strength = activation.where(counted & (activation != 0), -math.inf)
        self._best[at].add(batch, part, strength)

    def columns(self) -> dict[str, object]:
        by_label = {at.place.label: best.examples for at, best in self._best.items()}
        if idle := [label for label, found in by_label.items() if not found]:
            warn(f"These are never active on these prompts, and have no rows: {', '.join(idle)}.")
        found = [each for examples in by_label.values() for each in examples]
        measures = {"activation": np.array([-each.negated_strength for each in found])}
        labels = np.array([label for label, examples in by_label.items() for _ in examples], object)
        return _columns(found, measures, self._session.vocabulary) | {"label": labels}


def _columns(
    found: list[_Example], measures: Mapping[str, object], vocabulary: Vocabulary
) -> dict[str, object]:
    roles = [each.role for each in found]
    return {
        "prompt_index": np.array([each.prompt_index for each in found], np.int64),
        "position": np.array([each.position for each in found], np.int64),
        **token_columns("token", [each.context[-1] for each in found], vocabulary),
        **measures,
        "context": np.array([vocabulary.text(each.context) for each in found], object),
        **({"role": np.array(roles, object)} if any(roles) else {}),
    }
