"""A task on one model: its positions, its batches, and the gap between its two sides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from circuit_probe.analyses.patching.custom_code import must_run_alone
from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.pair_groups import group_pairs
from circuit_probe.analyses.patching.task_argument import TaskLike, as_task
from circuit_probe.argument_types import PositionLike
from circuit_probe.engine.following.user_runs import ablations_of
from circuit_probe.engine.runs.custom_forwards import custom_forwards
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import Unembedding, unembedding
from circuit_probe.errors import InputError, UnsupportedModelError, nearest, warn
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.models.hooks.changes import has_hooks

MAX_PATCHES = 20_000
"""Each exact patch is a run of the task, so this many take hours on all but the smallest models."""
MAX_PATCHED_PROMPTS = 5_000_000
"""The same limit, for a task of many pairs."""

PairValues = Float[np.ndarray, "pair"]
Positions = dict[PositionLike, Int[np.ndarray, "pair"]]
"""Each position as the user named it, with its index in every clean prompt."""


class PairedTask:
    """A task's ids on one model. Its pairs are run by `PairBatch`."""

    def __init__(self, session: Session, task: TaskLike) -> None:
        session.require_logits()
        if any(each["method"] == "resample" for each in ablations_of(session.adapter)):
            raise InputError(
                'Inside cp.ablated(method="resample"), the two prompts of a pair get different '
                'donors, which would count as part of every effect. Use "mean" or "zero".'
            )
        self.session, prepend_bos = session, session.options.prepend_bos
        self.ids = as_task(session, task).encode(
            session.vocabulary, session.n_ctx, prepend_bos=prepend_bos
        )
        self.lengths = np.array([len(ids) for ids in self.ids.clean])
        """Of the clean prompts."""
        self._longer = [
            max(two, key=len) for two in zip(self.ids.clean, self.ids.corrupt, strict=True)
        ]
        self.one_length = len({*map(len, self.ids.clean), *map(len, self.ids.corrupt)}) == 1
        self.groups, self.n_distinct = group_pairs(self.ids.clean, self.ids.corrupt)
        self.customised = session.is_altered or bool(session.once(custom_forwards))
        """Whether the model runs any hook, edit or forward of the user's."""
        self.gradients_checked = False
        self.alone = must_run_alone(session, self.ids.clean[self.lengths.argmax()])
        """Whether each forward pass is of one prompt, with every token computed."""
        if self.alone:
            self.session = session.with_options(batch_size=1)
        # Code that edits the last position would edit a shorter prompt's padding.
        self._unpadded = self.customised or session.adapter.length_matters
        shifted = self._unpadded and self.ids.aligned
        self.same_start = not (self.alone or shifted or session.edits_by_position)
        """Whether twins surely have the same activations up to their first different token."""
        self.clean, self.corrupt = np.full((2, len(self)), np.nan)
        """Each pair's metric, once its batch has been run."""
        self.budget = max(1, session.batch_tokens(max(map(len, self._longer))) // 2)
        """The most tokens in a batch: half of the usual, since both sides are held at once."""

    def __len__(self) -> int:
        return len(self.lengths)

    def count_distinct(self, pairs: Iterable[int]) -> int:
        """How many of these pairs there are, if copies count once."""
        return len({(self.ids.clean[i].tobytes(), self.ids.corrupt[i].tobytes()) for i in pairs})

    def plan(self, among: Sequence[int] | None = None) -> list[list[int]]:
        """Cut the pairs, or some of them, into batches."""
        # A group's pairs stay close, so that its sums are not held for long.
        among = sorted(range(len(self)) if among is None else among, key=self.groups.__getitem__)
        alike: dict[tuple[int, int] | None, list[int]] = {}
        for pair in among:
            shape = len(self.ids.clean[pair]), len(self.ids.corrupt[pair])
            alike.setdefault(shape if self._unpadded else None, []).append(pair)
        plan = [
            [pairs[row] for row in rows]
            for pairs in alike.values()
            for rows in self.session.plan(Prompts([self._longer[i] for i in pairs]), self.budget)
        ]
        # The longest go first, so that a batch that cannot fit fails at once.
        return sorted(plan, key=lambda pairs: -len(self._longer[pairs[0]]))

    def split(
        self, seed: int, among: Sequence[int] | None = None, share: float = 0.5
    ) -> tuple[list[int], list[int]]:
        """Part the pairs at random, with about `share` in the first list, and no group in both."""
        pairs = np.arange(len(self)) if among is None else np.array(among)
        groups, sizes = np.unique(self.groups[pairs], return_counts=True)
        if len(groups) < 2:
            raise InputError(
                "This holds out some pairs to test on, so it needs at least two that differ, and "
                "the task has one. Add more pairs."
            )
        order = np.random.default_rng(seed).permutation(len(groups))
        n_first = 1 + np.abs(np.cumsum(sizes[order])[:-1] - share * len(pairs)).argmin()
        first = np.isin(self.groups[pairs], groups[order[:n_first]])
        return pairs[first].tolist(), pairs[~first].tolist()

    def mean_and_sem(
        self, values: PairValues, pairs: Sequence[int] | None = None
    ) -> tuple[float, float]:
        """Of a value for each pair, or for each of `pairs`. A group counts as one sample."""
        shares, column = Shares(self.groups), torch.tensor(values, dtype=torch.float64)
        shares.add(column, torch.ones_like(column), range(len(self)) if pairs is None else pairs)
        return float(shares.mean), float(shares.sem)

    def note(self, indices: list[int], clean: PairValues, corrupt: PairValues) -> None:
        """Keep some pairs' metrics. Once all are known, check that the model does the task."""
        unknown = np.isnan(self.clean).any()
        self.clean[indices], self.corrupt[indices] = clean, corrupt
        if unknown and not np.isnan(self.clean).any():
            self._check_gap()

    def _check_gap(self) -> None:
        gap, sem = self.mean_and_sem(self.clean - self.corrupt)
        size = np.abs([self.clean, self.corrupt]).mean()
        if abs(gap) <= 1e-6 * size:
            raise InputError(
                f"{self.session.name} gives the same metric on the clean and the corrupt prompts "
                f"({self.clean.mean():.4g}), so there is no gap for an effect to be a share of."
            )
        if abs(gap) <= 2 * sem:
            warn(
                f"{self.session.name} does not do this task: the gap between its clean and corrupt "
                f"metrics is {gap:.3g} ± {sem:.2g}. Shares of that gap mean little."
            )
        elif gap < 0:
            warn(
                f"The metric is higher on the corrupt prompts, by {-gap:.3g}. Are the sides, or "
                "the answers and the wrong ones, the other way round?"
            )

    def attrs(self, **settings: Any) -> dict[str, Any]:
        metrics = {"clean": float(self.clean.mean()), "corrupt": float(self.corrupt.mean())}
        metrics["gap_sem"] = self.mean_and_sem(self.clean - self.corrupt)[1]
        return self.session.attrs(self.ids.settings | settings) | metrics

    def position(self, given: object) -> Int[np.ndarray, "pair"]:
        """From a name or an index, to each pair's index from the start."""
        named = self.ids.positions
        if isinstance(given, str) and given in named:
            return named[given]
        if isinstance(given, str) and given.removeprefix("-").isdecimal():
            given = int(given)
        if isinstance(given, float) and given.is_integer():  # As from a column with gaps.
            given = int(given)
        if not isinstance(given, int | np.integer) or isinstance(given, bool):
            raise InputError(
                f"The position {given!r:.60} is no index, and the task names only "
                f"{', '.join(named)}.{nearest(given, named)}"
            )
        if (outside := np.flatnonzero((given >= self.lengths) | (given < -self.lengths))).size:
            raise InputError(
                f"Pair {self.ids.pair_index[outside[0]]} has {self.lengths[outside[0]]} tokens, so "
                f"it has no position {given}. Positions count from 0, with any BOS."
            )
        return np.mod(given, self.lengths)

    def positions(self, given: object) -> Positions:
        """Read one position or several. `True` is all that the pairs share, and `False` none."""
        given = given.tolist() if hasattr(given, "tolist") else given
        if given is None or given is False:
            return {}
        if given is True:
            given = self._shared_positions()
        several = isinstance(given, Iterable) and not isinstance(given, str)
        names: list[Any] = list(given) if several else [given]  # type: ignore[call-overload]
        if not names:
            raise InputError("The list of positions is empty. Name some, or leave it out.")
        return dict(zip(names, [self.position(name) for name in names], strict=True))

    def _shared_positions(self) -> Iterable[PositionLike]:
        named = self.ids.positions
        if not np.ptp(self.lengths):
            return range(int(self.lengths[0]))
        if list(named) == ["end"]:
            warn(
                f"The prompts have {self.lengths.min()} to {self.lengths.max()} tokens, so the "
                'only position that they share is "end". Name more in the task, as in '
                'positions={"subject": ["Eiffel Tower", ...]}, or list indices from the end, such '
                "as [-3, -2, -1]."
            )
        return sorted(named, key=lambda name: named[name].mean())

    def token(self, pair: int, index: int) -> str:
        """The text of one token of a clean prompt."""
        return self.session.vocabulary.strings([int(self.ids.clean[pair][index])])[0]

    def refuse_above_limit(self, patches: int, cheaper: str) -> None:
        if patches > MAX_PATCHES or patches * len(self) > MAX_PATCHED_PROMPTS:
            raise InputError(
                f"{self.estimate(patches)}, and the limit is {MAX_PATCHES:,} patches, or "
                f"{MAX_PATCHED_PROMPTS:,} patched prompts. {cheaper}"
            )

    def estimate(self, patches: int) -> str:
        return (
            f"This is {patches:,} exact patches of {len(self):,} pairs, which is up to "
            f"{patches // 2:,} forward passes of the task"
        )

    @cached_property
    def readout(self) -> Unembedding | None:
        """Computes just the answers' logits, if they are enough and no custom code changes them."""
        session = self.session
        with suppress(UnsupportedModelError):
            outside = set(session.trial.modules).difference(
                *(block.modules() for block in session.anatomy.blocks)
            )
            plain = not has_hooks(iter(outside)) and outside.isdisjoint(
                session.once(custom_forwards)
            )
            if self.ids.metric == "logit_diff" and plain:
                return session.once(unembedding)
        return None
