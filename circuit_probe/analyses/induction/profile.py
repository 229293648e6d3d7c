"""How much of the context a head matches, how exactly, and from how far."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.options import SeededTaskOptions
from circuit_probe.engine.pass_protocol import AttentionView, NewBatch, Pass
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import warn
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.score_targets import Marked
from circuit_probe.tables import head_columns, make_table, mean_and_sem

COPIES = 4
"""In the tests of longer matches, a token has this many copies: the right one, and decoys."""
_FARTHEST = 512
"""The longest distance in the `far` test, whose cost grows with its square."""
_FAR_QUERIES = 32
"""The most tokens that the `far` test repeats."""


@dataclass
class _Case:
    """One sequence, without BOS."""

    ids: list[int]
    targets: list[tuple[int, int]]
    """Queries and their keys."""
    copies: list[tuple[int, int]] | None = None
    """If given, the score is a share of the attention on these."""


@analysis
def induction_profile(
    model: Model, *, n_sequences: int = 32, **options: Unpack[SeededTaskOptions]
) -> pd.DataFrame:
    """Test what each head matches: longer contexts, similar tokens, and distant ones.

    The test `exact` is the induction score. In `two_token` and `three_token`, a token has four
    earlier copies, and only one has the same tokens before it. In `fuzzy` the earlier token is
    only similar, and in `far` it is half the context away.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        n_sequences: How many random sequences each test has.
        **options: `seed`, `prepend_bos`, `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each head and `test`. `score` is the share of attention on the token after the
        right copy, and `chance` is that of a head which cannot tell.

    Example:
        >>> profile = cp.induction_profile("wired-2l", n_sequences=1)
        >>> profile.query("label == 'L1H0' and score > 0.9")["test"].tolist()
        ['exact', 'far']
    """
    session = open_session(model, n_sequences=n_sequences, **options)
    repeats = session.prompts(None)
    maker, heads = _CaseMaker(session), session.all_heads()
    tests: dict[str, Callable[[list[int]], _Case | None]] = {
        "exact": maker.exact,
        "two_token": partial(maker.longer, 2),
        "three_token": partial(maker.longer, 3),
        "fuzzy": maker.fuzzy,
        "far": maker.far,
    }
    found = np.full((3, len(heads), len(tests)), np.nan)
    for column, (name, make) in enumerate(tests.items() if heads else ()):
        cases = [case for ids in repeats.ids if (case := make(ids[len(maker.start) :].tolist()))]
        if not cases:
            warn(f"The context or the vocabulary is too small for {name}, so its scores are NaN.")
            continue
        scorer = _Scorer(cases, len(maker.start), session.layers(None), session.n_heads)
        ids = [np.array(maker.start + case.ids, np.int32) for case in cases]
        run_passes(session, Prompts(ids), [scorer])
        found[:2, :, column] = mean_and_sem(scorer.scores.reshape(len(cases), -1))[:2]
        found[2, :, column] = scorer.chance
    columns = {name: values.repeat(len(tests)) for name, values in head_columns(heads).items()}
    columns["test"] = np.tile(np.array(list(tests), object), len(heads))
    columns |= dict(zip(("score", "score_sem", "chance"), found.reshape(3, -1), strict=True))
    settings = repeats.settings | {"copies": COPIES, "distance": maker.distance}
    return make_table(columns, session.attrs(settings))


class _CaseMaker:
    """Has a method for each test, from a random repeat to a case, or `None` if none fits."""

    def __init__(self, session: Session) -> None:
        self._session, self._ordinary = session, sorted(session.vocabulary.ordinary_ids())
        self.start = session.vocabulary.start(session.options.prepend_bos)
        self.distance = min(_FARTHEST, (session.n_ctx or 2 * _FARTHEST) // 2)
        self._random = random.Random(session.options.seed)

    def exact(self, repeat: list[int]) -> _Case:
        period = len(set(repeat))
        queries = range(period, len(repeat))
        return _Case(repeat, [(q, k) for q in queries for k in range(q - period + 1, 0, -period)])

    def longer(self, n: int, repeat: list[int]) -> _Case | None:
        """Copies `[x] … [a] [b]` that differ in `x` and `b`, then one `[x] … [a]` again."""
        n_distinct = n - 1 + 2 * COPIES
        n_groups = min(len(repeat) // (COPIES * (n + 1) + n), len(self._ordinary) // n_distinct)
        tokens = iter(self._random.sample(self._ordinary, n_groups * n_distinct))
        shared = [[next(tokens) for _ in range(n - 1)] for _ in range(n_groups)]
        groups = list(range(n_groups)) * COPIES
        self._random.shuffle(groups)
        ids = [each for group in groups for each in (next(tokens), *shared[group], next(tokens))]
        targets, copies = [], []
        for group in range(n_groups):
            keys = [place * (n + 1) + n for place, own in enumerate(groups) if own == group]
            right = self._random.choice(keys)
            ids += ids[right - n : right]
            targets.append((len(ids) - 1, right))
            copies += [(len(ids) - 1, key) for key in keys]
        return _Case(ids, targets, copies) if n_groups else None

    def fuzzy(self, repeat: list[int]) -> _Case | None:
        """The repeat's block, then each token's nearest neighbour. No token occurs twice."""
        block = list(dict.fromkeys(repeat))
        rows = np.searchsorted(self._ordinary, block)
        similarity = self._directions[rows] @ self._directions.T
        similarity[range(len(rows)), rows] = -torch.inf
        pairs: list[tuple[int, int]] = []
        used: set[int] = set()
        for token, row in zip(block, similarity.argmax(1).tolist(), strict=True):
            if used.isdisjoint(pair := (token, self._ordinary[row])):
                pairs.append(pair)
                used.update(pair)
        n = min(len(pairs), len(repeat) // 2)
        ids = [pair[side] for side in (0, 1) for pair in pairs[:n]]
        return _Case(ids, [(n + i, i + 1) for i in range(n - 1)]) if n > 1 else None

    def far(self, repeat: list[int]) -> _Case | None:
        """A block, other tokens, and the block again."""
        block = list(dict.fromkeys(repeat))[: min(_FAR_QUERIES, self.distance // 2)]
        others = list(set(self._ordinary).difference(block))
        if not others:
            return None
        ids = block + self._random.choices(others, k=self.distance - len(block)) + block
        return _Case(ids, [(self.distance + i, i + 1) for i in range(len(block))])

    @cached_property
    def _directions(self) -> Float[Tensor, "ordinary d_model"]:
        session = self._session
        ids = torch.tensor([self._ordinary], device=session.device)
        return F.normalize(session.trial.quietly(lambda: session.anatomy.embed(ids))[0], dim=1)


class _Scorer(Pass):
    """Scores every head on one test's cases. `shift` is the number of tokens before each."""

    needs_values = False

    def __init__(self, cases: list[_Case], shift: int, layers: list[int], n_heads: int) -> None:
        self._cases, self._shift, self._layers = cases, shift, layers
        self.scores = np.empty((len(cases), len(layers), n_heads))
        self._queries = np.array([len(dict(case.targets)) for case in cases])
        uniform = [sum(1 / (query + shift + 1) for query, _ in case.targets) for case in cases]
        self.chance = 1 / COPIES if cases[0].copies else np.mean(uniform / self._queries)

    def on_batch(self, view: NewBatch) -> None:
        marks = view.mask.new_zeros(2, *view.mask.shape, view.mask.shape[1])
        for row, index in enumerate(view.prompt_index.tolist()):
            case = self._cases[index]
            for side, pairs in enumerate((case.targets, case.copies or case.targets)):
                queries, keys = torch.tensor(pairs).T + self._shift
                marks[side, row, queries, keys] = True
        self._marks = list(map(Marked, marks))

    def on_attention(self, view: AttentionView) -> None:
        rows = view.prompt_index.tolist()
        right, copies = view.attention_on(self._marks).cpu().double().sum(3)
        whole = copies if self._cases[0].copies else torch.tensor(self._queries[rows, None])
        self.scores[rows, self._layers.index(view.layer)] = (right / whole).numpy()
