"""Where in a corpus one head attends most to a score's targets."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from typing_extensions import Unpack

from circuit_probe.argument_types import PromptsLike
from circuit_probe.errors import InputError, check_integer, is_integer, warn
from circuit_probe.labels import Head, HeadLike, parse_head
from circuit_probe.passes.score_argument import ScoreLike, score_name, visible_targets
from circuit_probe.prompts.batches import Prompts
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import RunOptions
from circuit_probe.runtime.pass_protocol import AttentionView, Pass
from circuit_probe.runtime.pass_runner import run_passes
from circuit_probe.runtime.session import Session
from circuit_probe.tables import make_table

_PROMPTS_AT_ONCE = 1024
"""A streamed corpus is read in parts of this size, so that memory does not grow with it."""
_CONTEXT_TOKENS = 16
"""About a line of text."""


class _Example(NamedTuple):
    """Sorts strongest first, and then in the corpus's order."""

    negated_attention: float
    prompt_index: int
    position: int
    attended_position: int
    attended_id: int
    context: list[int]


@analysis
def top_examples(
    model: Model,
    head: HeadLike,
    prompts: PromptsLike,
    *,
    score: ScoreLike = "induction",
    top_k: int = 20,
    **options: Unpack[RunOptions],
) -> pd.DataFrame:
    """Find where in a corpus a head attends most to one of a score's targets.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        head: Such as `"L5H5"`.
        prompts: The corpus. A generator or a streamed dataset may be of any size.
        score: Which keys count as targets: a score's name, or a detector as in `cp.score_heads`.
        top_k: How many positions to keep.
        **options: `prepend_bos`, `truncate`, `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each position, strongest first: `prompt_index`, `position` and `token`; the
        target's `attended_position` and `attended_token`; the `attention` on it; and `context`,
        the text that ends at the position.

    Example:
        >>> best = cp.top_examples("wired-2l", "L1H0", ["abcd", "xyz xy"], top_k=1)
        >>> best["prompt_index"].item()
        1
    """
    session = open_session(model, **options)
    (chosen,), name = session.heads([parse_head(head)]), score_name(score)
    best, settings = _Best(chosen, score, check_integer("top_k", top_k)), {}
    for part in _parts(session, prompts):
        run_passes(session, part, [best])
        best.n_before += len(part)
        settings = part.settings | {"n_prompts": best.n_before}
    if not best.found:
        warn(f"No position of these prompts has a target for {name}, so the table is empty.")

    vocabulary, found = session.vocabulary, best.found

    def tokens(name: str, ids: list[int]) -> dict[str, np.ndarray]:
        strings = np.array(vocabulary.strings(ids), object)
        return {name: strings, f"{name}_id": np.array(ids, np.int64)}

    columns = {
        "prompt_index": np.array([each.prompt_index for each in found], np.int64),
        "position": np.array([each.position for each in found], np.int64),
        **tokens("token", [each.context[-1] for each in found]),
        "attended_position": np.array([each.attended_position for each in found], np.int64),
        **tokens("attended_token", [each.attended_id for each in found]),
        "attention": np.array([-each.negated_attention for each in found]),
        "context": np.array([vocabulary.text(each.context) for each in found], object),
    }
    settings |= {"head": chosen.label, "score": name, "top_k": best.top_k}
    return make_table(columns, session.attrs(settings))


class _Best(Pass):
    """Keeps the `top_k` strongest examples of all the parts that it has seen."""

    needs_values = False

    def __init__(self, head: Head, score: ScoreLike, top_k: int) -> None:
        self.layers, self._head, self._score, self.top_k = [head.layer], head.head, score, top_k
        self.found: list[_Example] = []
        self.n_before = 0

    def on_attention(self, view: AttentionView) -> None:
        pattern = view.pattern([self._head])[:, 0]
        targets = visible_targets(self._score, view.tokens, view.mask).to(pattern.device)
        # Rows go in the corpus's order, so that ties fall the same way in any batching.
        indices, order = view.prompt_index.cpu().sort()
        attention, keys = (x.cpu()[order] for x in pattern.masked_fill_(~targets, -1).max(2))
        tokens, new = view.tokens.cpu()[order], []
        for place in attention.flatten().argsort(descending=True, stable=True)[: self.top_k]:
            row, query = divmod(int(place), tokens.shape[1])
            if (weight := float(attention[row, query])) >= 0:
                index, key = self.n_before + int(indices[row]), int(keys[row, query])
                context = tokens[row, : query + 1][-_CONTEXT_TOKENS:].tolist()
                new.append(_Example(-weight, index, query, key, int(tokens[row, key]), context))
        self.found = list(islice(heapq.merge(self.found, new), self.top_k))


def _parts(session: Session, given: Any) -> Iterator[Prompts]:
    """The corpus, a part at a time. One that is already in memory is one part."""
    if hasattr(given, "__len__") or not hasattr(given, "__iter__"):
        yield session.own_prompts(given)
        return
    rest, done = iter(given), 0
    part = list(islice(rest, _PROMPTS_AT_ONCE))
    if not part or is_integer(part[0]):  # No prompt at all, or the ids of one.
        yield session.own_prompts(list(chain(part, rest)))
        return
    while part:
        try:
            read = session.own_prompts(part)
        except InputError as error:
            raise InputError(f"Counting from prompt {done}: {error}" if done else error) from None
        yield read
        done, part = done + len(part), list(islice(rest, _PROMPTS_AT_ONCE))
