"""Two sets in a model: their activations, and how a vector moves the second's predictions.

Sets have no answers, so the effect has a measure of its own. With `p` and `q` the two sets' mean
next-token distributions, a prompt's *likeness* is its own distribution times `log(p) - log(q)`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.analyses.directions.fitting import Activations, with_control
from circuit_probe.analyses.directions.sets import CLEAR_GAP, Sets
from circuit_probe.engine.places.places import Located
from circuit_probe.engine.runs.edited_runs import BaseRun
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording
from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.prompts.batches import Batch
from circuit_probe.inputs.prompts.positions import each_prompt, read_positions
from circuit_probe.inputs.tasks.answer_check import check_answers
from circuit_probe.progress import Bar

_FLOOR = 1e-6
"""Added to each probability, so that tokens which neither set predicts have no weight."""


class SetRuns:
    """Runs of two sets' prompts, which are read and edited at some positions."""

    def __init__(
        self, session: Session, sets: Sets, positions: Any, answers: Any = None, wrong: Any = None
    ) -> None:
        self.session, self.sets, prompts = session, sets, sets.prompts
        self.samples, self.halves = sets.samples, sets.parts
        self._measure, self._tokens = self._likeness, dict[str, list[int]]()
        if answers is not None:
            self._tokens = {"answers": self._ids(answers), "wrong": self._ids(wrong)}
            self._measure = partial(_answers_lead, self._tokens["answers"], self._tokens["wrong"])
        elif wrong is not None:
            raise InputError("wrong needs answers, the tokens that the first set should favour.")
        chosen = read_positions("end" if positions is None else positions)
        assert chosen is not None
        if chosen.n_own:
            chosen = chosen.fitted(prompts, session.vocabulary)
        each = each_prompt(prompts, session.vocabulary)
        self.tokens_at = chosen.by_name([replace(x, where=sets.name(x.number)) for x in each])
        """For each position's name, its tokens in each prompt."""
        self.names, self._notes = list(self.tokens_at), dict[str, str]()
        self._summed = torch.zeros(int(sets.parts.max()) + 1, 2, 1, dtype=torch.float64)
        """By part, and then for the second set and the first, the next-token distributions."""

    def activations(
        self, places: Sequence[Located], bar: Bar, among: Bool[np.ndarray, "prompt"] | None = None
    ) -> list[Float[np.ndarray, "position prompt width"]]:
        """For each place, of all prompts or `among` some. Several tokens give their mean."""
        size = (len(self.tokens_at), len(self.sets.prompts))
        found = [np.zeros((*size, each.width), np.float32) for each in places]
        for batch, rows, end in self._batches(
            np.ones(size[1], bool) if among is None else among, bar
        ):
            kept = Recording()
            hooks = kept.hooks({each.site for each in places})
            logits = self.session.run(batch.tokens, hooks, logits_at=end.to(batch.tokens.device))
            for place, into in zip(places, found, strict=True):
                into[:, rows] = averaged(place.of(kept[place.site]), self._masks(rows, end))
            index = (self.sets.parts[rows], self.sets.samples.is_first[rows].astype(int))
            self._summed = self._summed.expand(-1, -1, logits.shape[1]).index_put(
                tuple(map(torch.from_numpy, index)), logits.cpu().double().softmax(1), True
            )
        return found

    def contrast(self, x: Activations, method: str) -> tuple[str, Bool[np.ndarray, "prompt"], str]:
        """How to fit these activations: the method, the prompts to point to, and their name."""
        return method, self.samples.is_first, self.sets.names[0]

    def effects(
        self, vectors: Mapping[Located, Sequence[Float[np.ndarray, "half width"]]]
    ) -> tuple[Float[np.ndarray, "row found_or_random"], Float[np.ndarray, "row"]]:
        """For each place and position, how far its vector moves the second set, and the standard
        error of that. Both are shares of the gap. `activations` must have run."""
        plain, changes = self._changes(vectors)

        def gap_of(values: Float[np.ndarray, "prompt"]) -> Float[np.ndarray, "2"]:
            """The two halves err together, so the standard error is that of one."""
            return np.mean([self.samples.gap(values, self.halves == half) for half in (0, 1)], 0)

        gap, gap_sem = gap_of(plain)
        if not abs(gap) > CLEAR_GAP * gap_sem:
            self._notes["why_no_effect"] = (
                f"The sets' predictions do not clearly differ: their gap is {gap:.3g} ± "
                f"{gap_sem:.2g}, under {CLEAR_GAP} standard errors. So each effect is NaN."
            )
            warn(self._notes["why_no_effect"])
            gap = np.nan
        effects = np.array([-gap_of(change)[0] / gap + 0.0 for change in changes]).reshape(-1, 2)
        # The delta method, since the gap is an estimate too.
        found = zip(changes[::2], effects[:, 0], strict=True)
        return effects, np.array([gap_of(x + effect * plain)[1] / abs(gap) for x, effect in found])

    def token(self, position: int | str) -> str:
        """The first prompt's text there."""
        return self.session.vocabulary.text(
            self.sets.prompts.ids[0][self.tokens_at[position][0]].tolist()
        )

    def attrs(self, **settings: object) -> dict[str, Any]:
        halves = [np.flatnonzero(self.halves == half).tolist() for half in (0, 1)]
        return (
            self.session.attrs(self.sets.settings | self._tokens | settings)
            | {"halves": halves}
            | self._notes
        )

    def _changes(
        self, vectors: Mapping[Located, Sequence[Float[np.ndarray, "half width"]]]
    ) -> tuple[Float[np.ndarray, "prompt"], Float[np.ndarray, "edit prompt"]]:
        """Each prompt's measure, and how each vector and then its random control change that."""
        session, is_first = self.session, self.samples.is_first
        plain = np.empty(len(is_first))
        changes = np.zeros((2 * len(vectors) * len(self.names), len(is_first)))
        with Bar("Testing directions", len(plain) + changes[:, ~is_first].size) as bar:
            for among, added in ((is_first, {}), (~is_first, vectors)):
                for batch, rows, end in self._batches(among, bar):
                    memory, most = session.memory(tokens=True), session.batch_tokens(end.shape[1])
                    base = BaseRun(session, memory, batch.mask.cpu(), end, most)
                    logits = session.run(batch.tokens, logits_at=base.flat(end), remember=memory)
                    plain[rows] = self._measure(logits, rows)
                    seeds = [(session.options.seed, rank) for rank in self.samples.rank[rows]]
                    variants = [
                        [SiteEdit(place.site, partial(_add, own), place.units, where)]
                        for place, by_position in added.items()
                        for where, by_half in zip(self._masks(rows, end), by_position, strict=True)
                        for own in with_control(by_half[self.halves[rows]], seeds)
                    ]
                    for run in base.edited(variants):
                        tokens, at = batch.tokens.repeat(run.copies, 1), end.repeat(run.copies, 1)
                        logits = session.run(
                            tokens, run.hooks, shortcut=run.shortcut, logits_at=base.flat(at)
                        )
                        edited = [self._measure(copy, rows) for copy in logits.chunk(run.copies)]
                        changes[run.variants, rows] = np.stack(edited) - plain[rows]
                        bar.advance(run.copies * len(rows))
        return plain, changes

    def _ids(self, tokens: Any) -> list[int]:
        if tokens is None:
            return []
        vocabulary = self.session.vocabulary
        for ids in self.sets.prompts.ids:
            check_answers(vocabulary, ids, [tokens] if np.isscalar(tokens) else tokens)
        return vocabulary.single_ids(tokens)

    def _likeness(
        self, logits: Float[Tensor, "row vocab"], rows: Int[np.ndarray, "row"]
    ) -> Float[np.ndarray, "row"]:
        logs = (self._summed / self._summed.sum(2, keepdim=True) + _FLOOR).log()
        by_half = logits.cpu().double().softmax(1) @ (logs[:, 1] - logs[:, 0]).T
        return by_half.numpy()[np.arange(len(rows)), 1 - self.sets.parts[rows]]

    def _batches(
        self, among: Bool[np.ndarray, "prompt"], bar: Bar
    ) -> Iterator[tuple[Batch, Int[np.ndarray, "row"], Bool[Tensor, "row pos"]]]:
        """Each with its prompts' numbers, and their last tokens."""
        numbers = np.flatnonzero(among)
        for batch in self.session.batches(self.sets.prompts.select(numbers.tolist()), bar):
            mask = batch.mask.cpu()
            end = torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1
            yield batch, numbers[batch.prompt_index.cpu().numpy()], end

    def _masks(
        self, rows: Int[np.ndarray, "row"], like: Bool[Tensor, "row pos"]
    ) -> Bool[Tensor, "position row pos"]:
        masks = torch.zeros(len(self.tokens_at), *like.shape, dtype=torch.bool)
        for mask, tokens in zip(masks, self.tokens_at.values(), strict=True):
            for row, number in enumerate(rows):
                mask[row, tokens[number]] = True
        return masks


def averaged(
    x: Float[Tensor, "row pos width"], masks: Bool[Tensor, "position row pos"]
) -> Float[np.ndarray, "position row width"]:
    """The mean activation over each position's tokens."""
    weights = (masks / masks.sum(2, keepdim=True)).to(x.device)
    return torch.einsum("krp,rpw->krw", weights, x.float()).cpu().numpy()


def _add(
    vectors: Float[np.ndarray, "row width"], x: Float[Tensor, "row pos ..."]
) -> Float[Tensor, "row pos ..."]:
    added = torch.from_numpy(vectors).to(x.dtype).to(x.device)
    return (x.flatten(2) + added[:, None]).view(x.shape)


def _answers_lead(
    answers: list[int], wrong: list[int], logits: Float[Tensor, "row vocab"], rows: object
) -> Float[np.ndarray, "row"]:
    """A task's `logit_diff`, or with no wrong tokens its `log_prob`."""
    logits = logits.cpu().double()
    if wrong:
        return (logits[:, answers].mean(1) - logits[:, wrong].mean(1)).numpy()
    return logits.log_softmax(1)[:, answers].logsumexp(1).numpy()
