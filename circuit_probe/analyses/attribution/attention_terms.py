"""The paper's expansion of the QK circuit: why a head attends where it does.

1. The stream is a sum of *sources*: the embedding, positions, earlier heads, MLPs and biases.
2. With the norm's scale held fixed, so are a head's query and its key.
3. Their product, the score, is then a sum over pairs of a query's source and a key's source.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.attribution.frozen_run import LIKELY_CAUSE, FrozenRun, allowed_error
from circuit_probe.analyses.heads.scoring import ScoreLike, score_name, visible_targets
from circuit_probe.analyses.weights.folding import fold
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.options import ScoringOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import InputError, UnsupportedModelError, warn
from circuit_probe.inputs.prompts.batches import Batch
from circuit_probe.labels import Head, HeadLike, parse_head
from circuit_probe.tables import make_table

Parts = Float[Tensor, "source batch pos d_head"]


@analysis
def explain_attention(
    model: Model,
    head: HeadLike,
    prompts: PromptsLike | None = None,
    *,
    score: ScoreLike = "induction",
    **options: Unpack[ScoringOptions],
) -> pd.DataFrame:
    """Explain why a head attends to its targets, by the sources of its queries and its keys.

    A source is `embed`, `position`, `bias`, or an earlier head or MLP.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        head: Such as `"L1H2"`.
        prompts: Text, ids, or what holds them. `None` means `cp.repeated_tokens`.
        score: Which keys count as targets: a score's name, or a detector as in `cp.score_heads`.
        **options: `n_sequences`, `seq_len`, `period`, `seed`, `prepend_bos`, `truncate`,
            `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each `query_source` and `key_source`, largest first. `contribution` is the pair's
        score before the softmax, on the targets, minus its mean over all visible keys. The rows
        sum to the real figure, `attrs["total"]`.

    Example:
        >>> terms = cp.explain_attention("toy-2l", "L1H2", n_sequences=2)
        >>> terms["key_source"][0]  # The previous-token head.
        'L0H5'
    """
    session = open_session(model, **options)
    (chosen,), name = session.heads([parse_head(head)]), score_name(score)
    read = session.prompts(prompts)
    expansion = _Expansion(session, chosen, max(map(len, read.ids)))
    count, totals = 0, torch.zeros(())
    for batch in session.batches(read, "Explaining attention"):
        sources, terms = expansion.terms(batch, score)
        # Running sums, since each prompt has a term for every pair of sources.
        count, totals = count + len(terms), totals + torch.stack([terms, terms**2]).sum(1)
    if not count:
        raise InputError(
            f"No query of these prompts has a target for {name} that {chosen.label} can see. The "
            "induction and duplicate_token scores need a token that repeats."
        )
    if count < len(read):
        warn(f"{len(read) - count} prompt(s) have no target for {name}, and are left out.")
    mean, square = totals.flatten(1) / count
    sem = ((square - mean**2).clamp(min=0) / (count - 1)).sqrt() if count > 1 else mean * torch.nan
    order = mean.abs().argsort(descending=True, stable=True)
    query, key = np.array(sources, object)[np.stack(divmod(order.numpy(), len(sources)))]
    columns = {"query_source": query, "key_source": key}
    columns |= {"contribution": mean[order], "contribution_sem": sem[order]}
    attrs = session.attrs(read.settings | {"head": chosen.label, "score": name})
    return make_table(columns, attrs | {"total": float(mean.sum())})


class _Expansion:
    """One head's terms. Its query and key go side by side, as one vector of twice the width."""

    def __init__(self, session: Session, head: Head, longest: int) -> None:
        self._session, self._head, self._weights = session, head, fold(session)
        self._layer = layer = self._weights.layer(head.layer)
        self._reader = torch.cat([layer.W_Q[head.head], layer.W_K[head.head]], dim=1)
        self._bias = torch.cat([layer.b_Q[head.head], layer.b_K[head.head]])
        self._turns = [_exact(layer.geometry.turns(side, 0, longest)) for side in (0, 1)]

    def terms(
        self, batch: Batch, score: ScoreLike
    ) -> tuple[list[str], Float[Tensor, "prompt source source"]]:
        """The sources, and the terms of the prompts that have a target."""
        frozen = FrozenRun(self._session, batch, batch.mask.cumsum(1) == 1)
        parts = dict(self._parts(frozen))
        sides = _exact(torch.stack([*parts.values()])).chunk(2, dim=3)
        queries, keys = map(self._turned, sides, (0, 1))
        idle = self._idle_pattern(batch)
        visible = (idle > 0) & batch.mask.cpu()[:, :, None]
        targets = visible_targets(score, batch.tokens, batch.mask).cpu() & visible
        counted = targets.any(2, keepdim=True)
        # Weights on the scores: the mean over targets minus that over keys, averaged over queries.
        contrast = (_shares(targets) - _shares(visible)) * _shares(counted.mT).mT
        geometry = self._layer.geometry
        terms = geometry.scale * torch.einsum("sbqd,tbqd->bst", queries, contrast @ keys)

        view = frozen.kept[Site("view", self._head.layer)].of_heads([self._head.head])
        q, k = _exact(view.q[:, 0]) * geometry.scale / geometry.prescale, _exact(view.k[:, 0])
        gap = (terms.sum((1, 2)) - (q * (contrast @ k)).sum((1, 2))).abs()
        size = (q.abs() * (contrast.abs() @ k.abs())).sum((1, 2))  # Rounding depends on this.
        if not (gap <= allowed_error(size, self._session.dtype)).all():
            raise UnsupportedModelError(
                f"The terms sum to {gap.max():.3g} from the real score of {self._head.label} in "
                f"{self._session.name}, so they would be wrong. {LIKELY_CAUSE}"
            )

        # A bias by distance, as in ALiBi, counts as the pair (position, position).
        place = list(parts).index("position")
        terms[:, place, place] += (contrast * idle.where(visible, 1).log()).sum((1, 2))
        return list(parts), terms[counted.any(1)[:, 0]]

    def _parts(self, frozen: FrozenRun) -> Iterator[tuple[str, Float[Tensor, "batch pos width"]]]:
        """Each source's part of the query and key, before they are turned by position."""
        session, index, reader = self._session, self._head.layer, self._reader
        scale = self._layer.wiring.norm.scale(frozen.stream(index))
        starts = {name: start @ reader / scale for name, start in frozen.starts().items()}
        position = starts.get("position", torch.zeros_like(starts["embed"]))
        if session.adapter.query_key_positions is not None and self._weights.W_pos is not None:
            readers = torch.cat([W[self._head.head] for W in self._layer.position_readers], dim=1)
            position = position + self._weights.W_pos[: scale.shape[1]] @ readers
        yield from (starts | {"position": position}).items()
        bias = self._bias.expand(*scale.shape[:2], -1)
        for earlier in range(index):
            if frozen.has_heads(earlier):
                layer = self._weights.layer(earlier)
                z, constant, _ = frozen.heads(layer)
                parts = torch.einsum("bphe,hew->hbpw", z / scale[..., None], layer.W_O @ reader)
                yield from ((Head(earlier, head).label, part) for head, part in enumerate(parts))
                bias = bias + constant @ reader / scale
            for name, write in (*frozen.writes(earlier), *frozen.edits(earlier)):
                yield name, write @ reader / scale
        yield "bias", bias

    def _turned(self, parts: Parts, side: int) -> Parts:
        turns = self._turns[side]
        if turns.shape[1] == 1:
            return parts @ turns[:, 0]
        return torch.einsum("sbpw,wpd->sbpd", parts, turns[:, : parts.shape[2]])

    def _idle_pattern(self, batch: Batch) -> Float[Tensor, "batch query key"]:
        """With no queries, all that is left is the mask and any bias by distance, as in ALiBi."""
        (layer, head), kept = self._head, Recording()
        hooks = [(Site("query", layer), torch.zeros_like), *kept.hooks([Site("view", layer)])]
        self._session.run_bare(batch.tokens, hooks, shortcut=self._session.only(layer))
        return _exact(kept[Site("view", layer)].of_heads([head]).pattern()[:, 0])


def _shares(marks: Tensor) -> Tensor:
    """Equal weights on the marks of each row, which sum to 1."""
    return marks.double() / marks.sum(2, keepdim=True).clamp(min=1)


def _exact(x: Tensor) -> Tensor:
    """In float64, because large terms cancel when one mean is taken from another."""
    return x.cpu().double()
