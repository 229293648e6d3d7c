"""The `positions` that a user gives to an edit or a recording, and the tokens that they choose."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from functools import partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.engine.row_positions import PromptRows, RowPositions
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError, check_integer, is_integer, warn
from circuit_probe.inputs.prompts.batches import Ids
from circuit_probe.inputs.prompts.encoding import looks_padded
from circuit_probe.labels import one_or_many

PositionsLike: TypeAlias = int | str | Iterable[int] | Iterable[str] | None
"""An index or several; text to find, or one text for each prompt; `"prompt"`; `"generated"`."""

_SPANS = ("prompt", "generated")
_LAST_INDEX = 2**31


def read_positions(given: object) -> list[int] | list[str] | str | None:
    """`positions` as plain values, checked as far as they can be without a prompt."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is None or (isinstance(given, str) and given):
        return given
    listed: list[Any] = [given]
    if isinstance(given, Iterable) and not isinstance(given, Mapping | bytes):
        listed = list(given)
    if listed and all(map(is_integer, listed)):
        checked = (check_integer("A position", i, -_LAST_INDEX, _LAST_INDEX) for i in listed)
        distinct = list(dict.fromkeys(checked))
        if 1 < len(distinct) < len(listed):
            warn(
                f"positions is {listed!r:.60}, which looks like one index for each prompt, but "
                "every index is used in every prompt. For one each, give a list of texts to find."
            )
        return distinct
    if listed and all(isinstance(each, str) and each for each in listed):
        if isinstance(given, Set) and len(listed) > 1:
            raise InputError("positions is a set, but its texts must be in the prompts' order.")
        return [str(each) for each in listed]
    raise InputError(
        f"positions is {given!r:.60}, but must be an index, a list of indices, text to find, one "
        'text for each prompt, "prompt" or "generated".'
    )


class ChosenPositions:
    """Chooses tokens in each forward pass, and remembers which positions it has ever reached."""

    def __init__(
        self,
        given: object,
        session: Session,
        prompt_length: int | None = None,
    ) -> None:
        self.given, self._prompt_length = read_positions(given), prompt_length
        self._session = session
        listed = self.given if isinstance(self.given, list) else []
        self._indices = [each for each in listed if isinstance(each, int)]
        is_text = self.given is not None and self.given not in _SPANS and not self._indices
        # Only text needs a tokenizer, which may have to be loaded.
        self._vocabulary = session.vocabulary if is_text else None
        self._reached: Bool[Tensor, "target"] | None = None

    def mask(self, rows: RowPositions, width: int) -> Bool[Tensor, "batch width"]:
        """The chosen tokens of an activation with so many columns."""
        positions, prompt = rows.of(width), rows.known_prompt
        if prompt is not None and not prompt.has_mask and len(positions) > 1:
            prompt.once("checked for padding", partial(self._warn_if_padded, prompt))
        if self.given is None:
            return positions >= 0
        if self.given in _SPANS:
            length = self._lengths(rows)
            inside = positions < length if self.given == "prompt" else positions >= length - 1
            hits = inside[..., None]
        else:
            hits = positions[..., None] == self._targets(rows)[:, None]
        hits = hits & (positions >= 0)[..., None]
        reached = hits.flatten(0, 1).any(0)
        self._reached = reached if self._reached is None else reached | self._reached.to(reached)
        return hits.any(2)

    def count(self, ids: Ids, number: int) -> int:
        """How many tokens it chooses in the prompt with this number, which must have them all."""
        if self._vocabulary is not None:
            self._find_text(ids, number)
            return 1
        for index in self._indices:
            if not -len(ids) <= index < len(ids):
                raise InputError(
                    f"Prompt {number} has {len(ids)} tokens, so it has no position {index}. "
                    "Positions count from 0, with any BOS."
                )
        if self._indices:
            return len({index % len(ids) for index in self._indices})
        return 1 if self.given == "generated" else len(ids)

    @property
    def n_texts(self) -> int:
        """More than 1 if there is a text for each prompt."""
        return 0 if self._vocabulary is None else len(one_or_many(self.given))

    def check_count(self, n_prompts: int) -> None:
        if self.n_texts > 1 and self.n_texts != n_prompts:
            raise InputError(
                f"positions has {self.n_texts} texts for {n_prompts} prompts. Give one text for "
                "all of them, or one for each."
            )

    def never_reached(self) -> list[int] | list[str]:
        """Those that no row of any forward pass has had. Empty if there was no pass."""
        reached = [] if self._reached is None else self._reached.tolist()
        if self._indices:
            return [i for i, hit in zip(self._indices, reached, strict=False) if not hit]
        return [] if all(reached) else [str(self.given)]

    def _warn_if_padded(self, prompt: PromptRows) -> None:
        if prompt.tokens is not None and looks_padded(
            prompt.ids(), self._session.vocabulary.pad_id
        ):
            warn(
                "This batch looks padded but has no attention_mask, so its padding counts as "
                "tokens, and -1 may be one. Pass the mask."
            )

    def _lengths(self, rows: RowPositions) -> Int[Tensor, "#batch 1"]:
        if self._prompt_length is not None:
            return rows.positions.new_full((1, 1), self._prompt_length)
        return rows.prompt.real.sum(1, keepdim=True).to(rows.real.device)

    def _targets(self, rows: RowPositions) -> Int[Tensor, "#batch target"]:
        """The wanted positions, counted from the start of each row."""
        if not self._indices:
            return rows.prompt.once(self, partial(self._find_texts, rows.prompt))
        if rows.known_prompt is None:
            return self._from_start(rows)
        return rows.prompt.once(self, partial(self._from_start, rows))

    def _from_start(self, rows: RowPositions) -> Int[Tensor, "#batch target"]:
        indices = torch.tensor([self._indices]).to(rows.real.device, non_blocking=True)
        if min(self._indices) >= 0:
            return indices
        return torch.where(indices < 0, indices + self._lengths(rows), indices)

    def _find_texts(self, prompt: PromptRows) -> Int[Tensor, "batch 1"]:
        rows, numbers = prompt.ids(), prompt.prompt_index
        if numbers is None:
            numbers = [row // prompt.copies for row in range(len(rows))]
            self.check_count(len(rows) // prompt.copies)
        found = [[self._find_text(ids, i)] for ids, i in zip(rows, numbers, strict=True)]
        return torch.tensor(found, device=prompt.real.device)

    def _find_text(self, ids: Ids, number: int) -> int:
        assert self._vocabulary is not None
        texts = one_or_many(self.given)
        if number >= len(texts) > 1:
            self.check_count(number + 1)
        text, inside = str(texts[number % len(texts)]), ids[: self._prompt_length]
        return self._vocabulary.position_of(inside, text, where=f"Prompt {number}")
