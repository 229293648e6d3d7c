"""The tokens that an edit's or a recording's `positions` choose, in each forward pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.engine.row_positions import PromptRows, RowPositions
from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.inputs.prompts.padding import refuse_padding
from circuit_probe.inputs.prompts.positions import (
    ENDLESS,
    Position,
    Positions,
    Prompt,
    bounds_of,
    find,
    name,
)
from circuit_probe.inputs.prompts.roles import Roles
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

ASK_FOR_MASK = "Pass the model an attention_mask; if every token is meant, one of ones."
COUNTING = "Positions count from 0, with any BOS, and the last generated token is never run."
_SPARE_COLUMNS = 256
"""A table of chosen tokens is made this much longer than the rows, so that it lasts many steps."""


@dataclass
class _Table:
    """What was chosen in one batch's rows, on the model's device."""

    chosen: Bool[Tensor, "batch position"]
    starts: Int[Tensor, "batch entry"]
    stops: Int[Tensor, "batch entry"]


class ChosenPositions:
    """Chooses tokens in each forward pass, and counts how often each entry has reached one.

    `vocabulary` is called only where it is needed, since a tokenizer may have to be loaded.
    """

    def __init__(
        self,
        positions: Positions | None,
        vocabulary: Callable[[], Vocabulary],
        prompt_length: int | None = None,
    ) -> None:
        self.positions, self._vocabulary, self._prompt_length = positions, vocabulary, prompt_length
        entries = list(positions or ())
        self._needs_ids = any(bounds_of(each) is None for each in entries)
        self._needs_end = any(x[1] or x[3] for x in filter(None, map(bounds_of, entries)))
        self._of_reply = any(map(_is_of_reply, entries))
        self._roles: dict[bytes, Roles] = {}
        self.answered: dict[int, set[bytes]] = {}
        """By their length, the prompts to which the running analysis appends answers."""
        self.n_hits: Int[Tensor, "entry"] | None = None
        """How often each entry has chosen a token that could change a result. Each pass makes a
        new tensor."""

    def announce(self, prompts: Prompts, *, answered: bool = False) -> None:
        """Tell it what the ids of the coming forward passes will not show."""
        if prompts.roles and (self._needs_ids or self._of_reply):
            self._roles |= zip(map(_key, prompts.ids), prompts.roles, strict=True)
        for ids in prompts.ids if answered and self.positions else ():
            self.answered.setdefault(len(ids), set()).add(_key(ids))

    def mask(self, rows: RowPositions, width: int) -> Bool[Tensor, "batch width"]:
        """The chosen tokens of an activation with so many columns."""
        positions, prompt = rows.of(width), rows.known_prompt
        if prompt is not None and not prompt.has_mask:
            prompt.once("checked for padding", partial(self._refuse_padding, prompt))
        if self.positions is None:
            return positions >= 0
        n_columns = (rows.real.shape[1] // _SPARE_COLUMNS + 1) * _SPARE_COLUMNS
        make = partial(self._table, rows, n_columns)
        table = make() if prompt is None else prompt.once((self, n_columns), make)
        hits = ((table.starts < rows.n_measured) & (table.stops > rows.n_cached)).sum(0)
        self.n_hits = hits if self.n_hits is None else hits + self.n_hits.to(hits.device)
        return table.chosen.gather(1, positions.clamp(min=0)) & (positions >= 0)

    def missed_since(self, n_hits: Tensor | None) -> bool:
        """Whether it has been run since it had these `n_hits`, and has added none."""
        if self.n_hits is None or self.n_hits is n_hits:
            return False
        return int(self.n_hits.sum()) == (0 if n_hits is None else int(n_hits.sum()))

    def check_reached(self, what: str) -> None:
        """After the last forward pass, if there was one. `what` is the edit or the recording."""
        if self.positions is not None and self.n_hits is not None:
            check_reached(what, self.positions, (self.n_hits > 0).tolist())

    def _refuse_padding(self, prompt: PromptRows) -> None:
        if prompt.tokens is not None:
            refuse_padding(prompt.ids(), self._vocabulary(), name="Row {}", fix=ASK_FOR_MASK)

    def _table(self, rows: RowPositions, n_columns: int) -> _Table:
        positions, prompts = self._fitted(rows), self._prompts(rows)
        chosen = np.zeros((len(prompts), n_columns), dtype=bool)
        starts = np.full((len(prompts), len(positions.shared) or 1), ENDLESS)
        stops = np.zeros_like(starts)
        is_ours = rows.known_prompt is not None and rows.known_prompt.caller == "analysis"
        for row, prompt in enumerate(prompts):
            for index, entry in enumerate(positions.of(prompt.number)):
                found = find(entry, prompt) if is_ours else _find_in_users_row(entry, prompt)
                if found and found.start >= 0:
                    chosen[row, found.start : found.stop : found.step] = True
                    at = row, 0 if positions.own else index
                    starts[at], stops[at] = min(starts[at], found.start), max(stops[at], found.stop)
        return _Table(*(torch.from_numpy(x).to(rows.real.device) for x in (chosen, starts, stops)))

    def _fitted(self, rows: RowPositions) -> Positions:
        """The positions, checked against a batch of the user's own."""
        positions, prompt = self.positions, rows.known_prompt
        assert positions is not None
        if (prompt is None and not positions.n_own) or rows.prompt.caller == "analysis":
            return positions
        real = rows.prompt.real[:: rows.prompt.copies]
        if positions.n_own or rows.prompt.caller != "cp.generate":
            positions.check_count(len(real))
        return positions.without_padding(real.cpu().numpy())

    def _prompts(self, rows: RowPositions) -> list[Prompt]:
        """Each row's prompt. Its ids and its length are asked for only if they matter."""
        length, n_rows = self._prompt_length, len(rows.real)
        if rows.known_prompt is None and not self._needs_ids and (length or not self._needs_end):
            return [Prompt(np.zeros(0, int), Vocabulary(0), n_prompt=length or 0)] * n_rows
        given = rows.prompt
        numbers = given.prompt_index or [row // given.copies for row in range(n_rows)]
        may_be_chat = self._of_reply and not length and not given.is_generating
        if self._needs_ids or (given.tokens is not None and (may_be_chat or self.answered)):
            all_ids, vocabulary = given.ids(), self._vocabulary()
        else:
            all_ids = [np.zeros(n, int) for n in given.real.sum(1).tolist()]
            vocabulary = Vocabulary(0)
        prompts = []
        for number, ids in zip(numbers, all_ids, strict=True):
            n_prompt = len(ids) if given.is_generating else self._answer_start(ids)
            roles = self._roles.get(_key(ids[:n_prompt])) if self._roles else None
            prompts.append(Prompt(ids, vocabulary, number, roles, length or n_prompt))
        return prompts

    def _answer_start(self, ids: Ids) -> int | None:
        fits = (n for n, known in self.answered.items() if _key(ids[:n]) in known)
        return max(fits, default=None)


def check_reached(what: str, positions: Positions, reached: list[bool]) -> None:
    """Refuse positions of which no entry was reached, and warn if only some were."""
    if not any(reached):
        raise InputError(
            f"{what} reaches no token, at positions={positions.written()!r:.60}. {COUNTING}"
        )
    if missed := [name(x) for x, hit in zip(positions.shared, reached, strict=False) if not hit]:
        warn(f"{what} never reaches the positions {missed!r:.60}, only the others. {COUNTING}")


def _find_in_users_row(entry: Position, prompt: Prompt) -> range:
    """The user may go on to generate from a row, so its reply is the one that is not yet over."""
    if not _is_of_reply(entry) or prompt.n_prompt is not None or prompt.chat is None:
        return find(entry, prompt)
    last, length = prompt.chat.messages[-1], len(prompt.ids)
    if last.role == "assistant" and last.stop < length:
        return find(entry, prompt)
    start = last.start if last.role == "assistant" else length
    return range(start - (entry == "generated"), ENDLESS)


def _is_of_reply(entry: Position) -> bool:
    return entry in ("reply", "generated")


def _key(ids: Ids) -> bytes:
    return ids.astype(np.int32).tobytes()
