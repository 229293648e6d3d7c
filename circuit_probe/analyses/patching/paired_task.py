"""A task on one model: its positions, its batches, and the gap between its two sides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from circuit_probe.analyses.patching.effect_shares import Shares, group_pairs
from circuit_probe.analyses.patching.shared_start import Starts, rounding
from circuit_probe.analyses.patching.task_argument import TaskLike, as_task
from circuit_probe.analyses.steering.generation import generate
from circuit_probe.engine.open_blocks import announce, open_edit_notes
from circuit_probe.engine.runs.prepared_model import custom_forwards
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.engine.runs.stream_ends import Unembedding, unembedding
from circuit_probe.errors import InputError, UnsupportedModelError, check_choice, warn
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.inputs.prompts.positions import NAMES, indices, read_positions
from circuit_probe.inputs.tasks.task_encoding import encode_task
from circuit_probe.inputs.tasks.task_ids import TaskIds, TaskTokens
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.hooks.changes import has_hooks

MAX_PATCHES = 20_000
"""Each exact patch is a run of the task, so this many take hours on all but the smallest models."""
MAX_PATCHED_PROMPTS = 5_000_000
"""The same limit, for a task of many pairs."""

PairValues = Float[np.ndarray, "pair"]
Positions = dict[int | str, TaskTokens]
"""Each position as a table shows it, with its tokens in every clean prompt."""


class PairedTask:
    """A task's ids on one model. Its pairs are run by `PairBatch`."""

    def __init__(self, session: Session, task: TaskLike, *, needs_gap: bool = True) -> None:
        """`needs_gap` checks that the model does the task, since effects are shares of the gap."""
        session.require_logits()
        ablations = open_edit_notes(session.adapter).get("ablated", [])
        if any(each["method"] == "resample" for each in ablations):
            raise InputError(
                'Inside cp.ablated(method="resample"), the two prompts of a pair get different '
                'donors, which would count as part of every effect. Use "mean" or "zero".'
            )
        self.session, self._needs_gap, task = session, needs_gap, as_task(session, task)
        reply = partial(generate, session.with_options(prepend_bos=None))
        bos = session.options.prepend_bos
        self.ids = encode_task(task, session.vocabulary, session.n_ctx, bos, reply)
        for prompts in self.ids.unanswered:
            announce(session.adapter, prompts, answered=self.ids.whole)
        if needs_gap:
            _check_twins_differ(self.ids)
        self.lengths, self.prompt_lengths = self.ids.lengths, self.ids.prompt_lengths
        """Of the clean side: with its answer, and without."""
        self._longest = self.lengths + [
            max(0, len(corrupt) - len(clean))
            for clean, corrupt in zip(self.ids.clean, self.ids.corrupt, strict=True)
        ]
        self._found: dict[str, TaskTokens] = {}
        self.one_length = len({*self.lengths, *map(len, self.ids.clean + self.ids.corrupt)}) == 1
        self.groups, self.n_distinct = group_pairs(self.ids.clean, self.ids.corrupt)
        self.customised = session.is_altered or bool(session.once(custom_forwards))
        """Whether the model runs any hook, edit or forward of the user's."""
        self.gradients_checked = False
        self.alone = _must_run_alone(session, max(self.ids.clean, key=len))
        """Whether each forward pass is of one prompt, with every token computed."""
        if self.alone:
            self.session = session.with_options(batch_size=1)
        # Code that edits the last position would edit a shorter prompt's padding.
        self._unpadded = self.customised or session.adapter.length_matters
        if self.ids.whole and self._unpadded:
            _check_answers_can_follow(session, self.ids, self.alone)
        shifted = self._unpadded and self.ids.aligned
        self.same_start = not (self.alone or shifted or session.edits_by_position)
        """Whether twins surely have the same activations up to their first different token."""
        self.starts = Starts(self.session, self.ids, self.same_start and not self._unpadded)
        self.clean, self.corrupt = np.full((2, len(self)), np.nan)
        """Each pair's metric, once its batch has been run."""
        self.budget = max(1, session.batch_tokens(int(self._longest.max())) // 2)
        """The most tokens in a batch: half of the usual, since both sides are held at once."""

    def __len__(self) -> int:
        return len(self.lengths)

    def count_distinct(self, pairs: Iterable[int]) -> int:
        """How many of these pairs there are, if copies count once."""
        return len({(self.ids.clean[i].tobytes(), self.ids.corrupt[i].tobytes()) for i in pairs})

    def plan(
        self, among: Sequence[int] | None = None, *, skip_start: bool = False
    ) -> list[list[int]]:
        """Cut the pairs, or some of them, into batches. `skip_start` discounts a shared start."""
        # A group's pairs stay close, so that its sums are not held for long.
        among = sorted(range(len(self)) if among is None else among, key=self.groups.__getitem__)
        alike: dict[tuple[int, int] | None, list[int]] = {}
        for pair in among:
            shape = len(self.ids.clean[pair]), len(self.ids.corrupt[pair])
            alike.setdefault(shape if self._unpadded else None, []).append(pair)
        widths = self._longest - (self.starts.shared if skip_start else 0)
        n_rows, session = 2 if self.ids.forks else 1, self.session
        if size := session.options.batch_size:
            session = session.with_options(batch_size=max(1, size // n_rows))
        plan = []
        for pairs in alike.values():
            shapes = Prompts([np.empty(width, np.int32) for width in widths[pairs]])
            batches = session.plan(shapes, max(1, self.budget // n_rows))
            plan += [[pairs[row] for row in rows] for rows in batches]
        # The longest go first, so that a batch that cannot fit fails at once.
        return sorted(plan, key=lambda pairs: -widths[pairs[0]])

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

    def note(self, pairs: list[int], clean: PairValues, corrupt: PairValues) -> None:
        """Keep some pairs' metrics. Once all are known, check that the model does the task."""
        unknown = np.isnan(self.clean).any()
        self.clean[pairs], self.corrupt[pairs] = clean, corrupt
        if self._needs_gap and unknown and not np.isnan(self.clean).any():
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
        replies = {"replies": self.ids.replies} if self.ids.replies else {}
        return self.session.attrs(self.ids.settings | settings) | metrics | replies

    def positions(self, given: object) -> Positions:
        """Read one position or several. `True` is all that the pairs share, and `False` none."""
        given = given.item() if isinstance(given, np.bool_) else given
        given = self._shared_positions() if given is True else None if given is False else given
        if (read := read_positions(given, self.ids.positions)) is None:
            return {}
        if self.session.vocabulary.tokenizer is None:  # Then other text is a mistyped name.
            for text in (each for each in read.shared if isinstance(each, str)):
                check_choice("The position", text, dict.fromkeys([*self.ids.positions, *NAMES]))
        if read.n_own:
            read.check_count(len(self) + self.ids.settings.get("n_dropped", 0))
        found = read.by_name(self.ids.prompts)
        return {name: self.ids.tokens(each) for name, each in found.items()}

    def tokens_at(self, given: object) -> TaskTokens:
        """The tokens that one position chooses in each pair, or several together."""
        if not isinstance(given, int | str):
            return np.any(list(self.positions(given).values()), 0)
        if (key := repr(given)) not in self._found:
            (self._found[key],) = self.positions(given).values()
        return self._found[key]

    def _shared_positions(self) -> Iterable[int | str]:
        """Every index if the pairs line up; or else names; or else indices from the end."""
        if not np.ptp(self.lengths) and not np.ptp(self.prompt_lengths):
            return range(int(self.lengths[0]))
        names = [*self.ids.positions, *(name for name in self.ids.spans if name != "generated")]
        if names == ["end"]:
            return range(-int(self.lengths.min()), 0)
        last = {name: np.mean([indices(name, x)[-1] for x in self.ids.prompts]) for name in names}
        return sorted(last, key=last.__getitem__)

    def token(self, pair: int, at: int | np.ndarray) -> str:
        """The text of one token of a clean prompt, or of those that a mask chooses."""
        chosen = np.flatnonzero(at) if np.ndim(at) else np.atleast_1d(at)
        ids, vocabulary = self.ids.prompts[pair].ids[chosen].tolist(), self.session.vocabulary
        return vocabulary.strings(ids)[0] if len(ids) == 1 else vocabulary.text(ids)

    def role(self, pair: int, at: np.ndarray) -> str | None:
        """In a chat, who wrote the first of the tokens that a mask chooses."""
        assert self.ids.roles is not None
        names, first = self.ids.roles[pair].names(), int(at.argmax())
        return names[first] if at.any() and first < len(names) else "assistant"

    def n_answer_tokens(self, by_token: bool) -> Int[np.ndarray, "pair"]:
        """How many parts each pair's metric is split into."""
        check_choice("by_token", by_token, (True, False))
        if by_token and self.ids.whole and callable(self.ids.metric):
            raise InputError(
                "A metric that is a function gives one number for a whole answer, so by_token "
                "cannot split it. Use 'log_prob', 'logit_diff' or 'kl'."
            )
        return self.lengths - self.prompt_lengths + 1 if by_token else np.ones(len(self), int)

    def reply_token(self, pair: int, index: int) -> str | None:
        """The text of one token of a pair's answer, if it has just one there."""
        answer = self.ids.answers[pair] if self.ids.answers else []
        known = index < len(answer) and (self.ids.whole or len(answer) == 1)
        return self.session.vocabulary.strings([answer[index]])[0] if known else None

    def refuse_above_limit(self, patches: int, cheaper: str, always: bool = False) -> None:
        above = patches > MAX_PATCHES or patches * len(self) > MAX_PATCHED_PROMPTS
        limit = f", and the limit is {MAX_PATCHES:,}, or {MAX_PATCHED_PROMPTS:,} patched prompts"
        if above or always:
            raise InputError(
                f"This is {patches:,} exact patches of {len(self):,} pairs, which is up to "
                f"{patches // 2:,} forward passes of the task{limit * above}. {cheaper}"
            )

    @cached_property
    def readout(self) -> Unembedding | None:
        """Makes only the logits that are needed, if that helps and no custom code changes them."""
        session = self.session
        with suppress(UnsupportedModelError):
            inside = (block.modules() for block in session.anatomy.blocks)
            outside = set(session.trial.modules).difference(*inside)
            plain = not (has_hooks(iter(outside)) or outside & set(session.once(custom_forwards)))
            if plain and (self.ids.metric == "logit_diff" or self.ids.whole):
                return session.once(unembedding)
        return None


def _check_twins_differ(ids: TaskIds) -> None:
    same = list(map(np.array_equal, ids.clean, ids.corrupt))
    if all(same):
        raise InputError(
            "In every pair the clean and corrupt prompts are the same tokens, so there is nothing "
            "to patch. Change what the answer depends on in the corrupt ones."
        )
    if any(same):
        warn(
            f"In {sum(same)} pair(s), first pair {ids.pair_index[same.index(True)]}, the clean and "
            "corrupt prompts are the same tokens, so nothing can have an effect there."
        )


def _check_answers_can_follow(session: Session, ids: TaskIds, alone: bool) -> None:
    """Code that looks for the prompt's end would find the end of the appended answer instead."""
    pair = int(ids.answer_lengths.argmax())
    tokens = torch.tensor(ids.clean[pair], dtype=torch.long, device=session.device)[None]
    end = torch.tensor(ids.prompt_lengths[pair : pair + 1] - 1, device=session.device)
    runs = (tokens[:, : ids.prompt_lengths[pair]], torch.cat([tokens, tokens[:, -1:]], 1))
    if not alone:
        before, after = (session.run(x[:, : session.n_ctx], logits_at=end) for x in runs)
        if not differ(before, after, rounding(session)):
            return
    raise InputError(
        "A whole answer is run together with its prompt, but a hook or a forward in this model "
        "depends on the input's length, as x[:, -1] does, and would take the answer for part of "
        'the prompt. Use cp.edited, whose positions know where it ends, or long_answers="first".'
    )


def _must_run_alone(session: Session, prompt: Ids) -> bool:
    """Whether a prompt's result depends on what else is computed with it.

    Batches are padded and stacked, and costly modules are given only the tokens that have changed.
    That is invisible to a model that treats every token alike, but not to `x[:, -1] += v`.
    """
    if not session.once(custom_forwards):
        return False
    n, device, memory = len(prompt), session.device, session.memory(tokens=True)
    tokens = torch.tensor(prompt, dtype=torch.long, device=device)[None]
    ends = torch.tensor([n - 1, 2 * n - 1], device=device)
    alone = session.run(tokens, logits_at=ends[:1], remember=memory)
    all_but_first = torch.arange(1, 2 * n, device=device)
    shortcut = Shortcut(memory, fresh=lambda *_: all_but_first, copies=2)
    stacked = session.run(tokens.repeat(2, 1), logits_at=ends, shortcut=shortcut)
    return differ(stacked, alone.repeat(2, 1), rounding(session))
