"""Judging replies with no labels: how like the first set's they are, and how fluent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from circuit_probe.analyses.directions.fitting import mean_difference
from circuit_probe.analyses.directions.sets import Sets
from circuit_probe.analyses.directions.trials import Trial, read_replies, write_replies
from circuit_probe.analyses.steering.generation import continuation
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError
from circuit_probe.progress import Bar

FIT, CHOOSE, REPORT = range(3)
"""The parts into which each set is split."""
FLUENT_RISES = pd.Series({"surprise": 1.2, "repetition": 0.1})
"""How much higher each may be than with no edit, in replies that count as fluent."""
NO_EDIT = -1
"""The number that stands for a trial, in the rows of the sets' own replies."""
_MOST_REPLIES = 32
"""How many of each set's prompts in each part get replies."""

Judge = Callable[[str], float]


class Jury:
    """Holds the sets' own replies, and judges those of trials against them.

    A table of replies has a row for each `trial` and `prompt`, with the reply's `ids` and `text`.
    """

    def __init__(self, session: Session, sets: Sets, n_new: int, judge: Judge | None) -> None:
        self.session, self.sets, self.n_new, self.judge = session, sets, n_new, judge
        samples, n_prompts = sets.samples, len(sets.prompts)
        drawn = np.random.default_rng(session.options.seed).permutation(n_prompts)[samples.rank]
        # One prompt of each group, so that the replies are independent samples.
        queue = pd.DataFrame({"part": sets.parts, "set": samples.is_first, "group": samples.groups})
        queue = queue.iloc[np.argsort(drawn, kind="stable")].drop_duplicates()
        asked = np.sort(queue.groupby(["part", "set"]).head(_MOST_REPLIES).index)
        own = self._replies([Trial(0, np.zeros(1))], asked).assign(trial=NO_EDIT)

        fitted = own[(sets.parts[asked] == FIT) & own["surprise"].notna()]
        is_first = samples.is_first[fitted["prompt"]]
        self._line = np.full_like(own["stream"][0], np.nan)
        if is_first.any() and not is_first.all():
            self._line = mean_difference(np.stack(fitted["stream"]), is_first)
        self._own = own.assign(score=self._scores(own))
        scores = np.full(n_prompts, np.nan)
        scores[asked] = self._own["score"]
        # The prompts that gave the line would overstate the gap along it.
        self.gap, self.gap_sem = samples.gap(scores, (sets.parts != FIT) | (judge is not None))

    def try_out(self, trials: Sequence[Trial], part: int) -> pd.DataFrame:
        """The replies to one part of the second set, with no edit and in each trial."""
        asked = (self.sets.parts == part) & ~self.sets.samples.is_first
        own = self._own[asked[self._own["prompt"]]]
        edited = self._replies(trials, own["prompt"].to_numpy())
        replies = pd.concat([own, edited.assign(score=self._scores(edited))], ignore_index=True)
        plain = own.set_index("prompt").loc[replies["prompt"]].reset_index()
        shift = (replies["score"] - plain["score"]) / self.gap
        # An unchanged reply has no shift, whatever rounding says, and nor has an empty one.
        return replies.assign(shift=shift.where(replies["ids"] != plain["ids"]).fillna(0))

    def _replies(self, trials: Sequence[Trial], asked: Int[np.ndarray, "prompt"]) -> pd.DataFrame:
        session, prompts = self.session, self.sets.prompts.select(asked.tolist())
        with Bar("Writing replies", len(trials) * len(prompts) * self.n_new) as bar:
            written = write_replies(session, prompts, trials, self.n_new, bar)
        with Bar("Reading replies", (len(trials) + 1) * len(prompts)) as bar:
            streams, surprise = read_replies(session, prompts, written, bar)
        return pd.DataFrame(
            {
                "trial": trial,
                "prompt": asked[row],
                "ids": tuple(ids),
                "text": continuation(session.vocabulary, prompts.ids[row].tolist(), ids),
                "stream": streams[trial, row],
                "surprise": surprise[trial, row],
                "repetition": _repetition(ids),
            }
            for trial, replies in enumerate(written)
            for row, ids in enumerate(replies)
        )

    def _scores(self, replies: pd.DataFrame) -> Float[np.ndarray, "reply"]:
        if self.judge is None:
            return np.stack(replies["stream"]) @ self._line
        return np.array([_number(self.judge(text)) for text in replies["text"]])


def summary(replies: pd.DataFrame) -> pd.DataFrame:
    """A row for each trial, and first one for `NO_EDIT`."""
    table = replies.groupby("trial").agg(
        shift=("shift", "mean"),
        shift_sem=("shift", "sem"),
        surprise=("surprise", "mean"),
        repetition=("repetition", "mean"),
    )
    rises = (table - table.loc[NO_EDIT])[FLUENT_RISES.index]
    return table.assign(fluent=(rises <= FLUENT_RISES).all(axis=1))


def _repetition(reply: Sequence[int]) -> float:
    """The share of a reply's pairs of neighbouring tokens that came before."""
    pairs = list(pairwise(reply))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def _number(verdict: Any) -> float:
    try:
        if np.isfinite(float(verdict)) and not isinstance(verdict, str):
            return float(verdict)
    except (TypeError, ValueError):
        pass
    raise InputError(f"The judge returned {verdict!r:.60}, but must return a finite number.")
