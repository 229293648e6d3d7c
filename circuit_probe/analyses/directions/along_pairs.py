"""A task as two sets: its twins' activations, and what patching along a direction restores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.analyses.directions.fitting import (
    Activations,
    cancels,
    unit_vector,
    with_control,
)
from circuit_probe.analyses.directions.likeness import averaged
from circuit_probe.analyses.directions.sets import Samples, ranks
from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.pair_batch import PairBatch, pair_batches, require_twins
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.patch_effects import changes_by
from circuit_probe.engine.places.places import Located
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError
from circuit_probe.progress import Bar


class PairRuns:
    """As `SetRuns`, for a task. Its prompts are the clean ones, and then the corrupt ones."""

    def __init__(
        self, session: Session, task: Any, positions: Any, places: Sequence[Located]
    ) -> None:
        self.paired = paired = PairedTask(session, task)
        self._positions = paired.positions(True if positions is None else positions)
        self.names, ids = list(self._positions), paired.ids
        fewer = "Name fewer places with at=, or fewer positions."
        paired.refuse_above_limit(2 * len(places) * len(self.names), fewer)
        require_twins(paired, [each.site for each in places])
        twins = zip(ids.clean, ids.corrupt, strict=True)
        rank = ranks([(clean.tobytes(), corrupt.tobytes()) for clean, corrupt in twins])
        is_clean = np.arange(2 * len(paired)) < len(paired)
        self.samples = Samples(is_clean, np.tile(paired.groups, 2), np.tile(rank, 2))
        answers = ranks(list(map(tuple, ids.answers or [[]] * len(paired))))
        kinds = np.where(np.bincount(answers)[answers] > 1, answers, -1)  # Lone answers are one.
        self.halves = self.samples.split(2, session.options.seed, np.tile(kinds, 2))
        if not self.halves.any():
            raise InputError(
                "Half of the pairs test the other half, so a task needs at least two that differ."
            )

    def activations(
        self, places: Sequence[Located], bar: Bar
    ) -> list[Float[np.ndarray, "position prompt width"]]:
        size = (len(self.names), 2, len(self.paired))
        found = [np.empty((*size, each.width), np.float32) for each in places]
        for batch in pair_batches(self.paired, {each.site for each in places}):
            masks, n = self._masks(batch), len(batch)
            for place, into in zip(places, found, strict=True):
                clean, corrupt = (
                    place.of(x.at[place.site])[:n] for x in (batch.clean, batch.corrupt)
                )
                # Before a pair's first difference, any other is rounding.
                corrupt = corrupt.where(batch.live[:n, :, None].to(clean.device), clean)
                for side, x in enumerate((clean, corrupt)):
                    into[:, side, batch.indices] = averaged(x, masks[:, :n])
            bar.advance(2 * n)
            del batch
        return [each.reshape(size[0], -1, each.shape[-1]) for each in found]

    def contrast(self, x: Activations, method: str) -> tuple[str, Bool[np.ndarray, "prompt"], str]:
        """How to fit these activations: the method, the prompts to point to, and their name."""
        ids, n = self.paired.ids, len(self.paired)
        # A corrupt prompt's own answer is its pair's wrong one.
        answers = ids.answers + ids.wrong if ids.answers and ids.wrong else []
        if method != "mean" or not answers or not cancels(x[:n] - x[n:], self.halves[:n]):
            return method, self.samples.is_first, "clean"
        lowest = min(answers)
        name = self.paired.session.vocabulary.text(lowest)
        return "singular", np.array([each == lowest for each in answers]), name

    def effects(
        self, vectors: Mapping[Located, Sequence[Float[np.ndarray, "half width"]]]
    ) -> tuple[Float[np.ndarray, "row found_or_random"], Float[np.ndarray, "row"]]:
        """The share of the gap that returns when the corrupt run takes the clean run's coordinate
        along each vector, and the standard error of that."""
        paired, shares = self.paired, Shares(self.paired.groups)
        with Bar("Testing directions", 2 * len(vectors) * len(self.names) * len(paired)) as bar:
            for batch in pair_batches(paired, {each.site for each in vectors}, "corrupt"):
                changes = [self._patched(batch, *each, bar) for each in vectors.items()]
                shares.add(torch.cat(changes), batch.gaps, batch.indices)
                del batch
        return shares.mean.numpy(), shares.sem[:, 0].numpy()

    def token(self, position: int | str) -> str:
        """The first pair's."""
        return self.paired.token(0, self._positions[position][0])

    def attrs(self, **settings: object) -> dict[str, Any]:
        numbers, halves = self.paired.ids.pair_index, self.halves[: len(self.paired)]
        return self.paired.attrs(**settings) | {
            "halves": [numbers[halves == x].tolist() for x in (0, 1)]
        }

    def _patched(
        self,
        batch: PairBatch,
        place: Located,
        vectors: Sequence[Float[np.ndarray, "half width"]],
        bar: Bar,
    ) -> Float[Tensor, "position found_or_random pair"]:
        clean, variants, ran = place.of(batch.donor.at[place.site]), [], []
        differs = (clean != place.of(batch.base.at[place.site])).any(2).cpu() & batch.live
        seeds = [(batch.session.options.seed, rank) for rank in self.samples.rank[batch.pairs]]
        for row, (at, by_half) in enumerate(zip(self._masks(batch), vectors, strict=True)):
            if (where := at & differs).any():
                ran.append(row)
                for own in with_control(by_half[self.halves[batch.pairs]], seeds):
                    unit = torch.from_numpy(unit_vector(own)).to(clean.dtype).to(clean.device)
                    move = partial(_move, clean, unit[:, None])
                    variants.append([SiteEdit(place.site, move, place.units, where)])
        changes = torch.zeros(len(vectors), 2, len(batch), dtype=torch.float64)
        changes[ran] = changes_by(batch, variants, bar).view(len(ran), 2, len(batch))
        bar.advance(2 * (len(vectors) - len(ran)) * len(batch))
        return changes

    def _masks(self, batch: PairBatch) -> Bool[Tensor, "position row pos"]:
        return torch.stack([batch.at(tokens) for tokens in self._positions.values()])


def _move(clean: Tensor, unit: Tensor, x: Tensor) -> Tensor:
    """Give `x` the clean coordinate along a unit vector."""
    return x + (((clean - x.flatten(2)) * unit).sum(2, keepdim=True) * unit).view(x.shape)
