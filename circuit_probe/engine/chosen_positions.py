"""The tokens that an edit's or a recording's `positions` choose, in each forward pass.

An edit that passes a prompt by would look like one that has no effect there. So its positions must
reach some token, and every prompt must have each index. That is judged only once a block or an
analysis ends, since the user may yet continue a prompt.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from circuit_probe.engine.row_positions import PromptRows, RowPositions
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.inputs.prompts.padding import refuse_padding
from circuit_probe.inputs.prompts.positions import ENDLESS, Position, Positions, Prompt, find
from circuit_probe.inputs.prompts.roles import Roles
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

COUNTING = "Positions count from 0, with any BOS, and the last generated token is never run."
_ASK_FOR_MASK = "Pass the model an attention_mask; if every token is meant, one of ones."
_BY_LENGTH = ("end", "prompt", "reply", "generated")
"""The names that can be found from a prompt's length alone."""
_SPARE_COLUMNS = 256
"""A table of chosen tokens is made this much longer than the rows, so that it lasts many steps."""


@dataclass
class _Table:
    """What is chosen in one batch's rows. Later steps read it, and never wait for a GPU."""

    chosen: Bool[Tensor, "batch position"]
    n_needed: float = math.inf
    """How many columns must be run, for a token to be chosen."""
    n_run: int = 0


@dataclass
class _Tally:
    """What the positions have reached so far."""

    has_run: bool = False
    has_reached: bool = False
    short: dict[tuple[bytes, int], tuple[_Table, float]] = field(default_factory=dict)
    """For a row's ids and an index that it lacks: its table, and the columns that it needs."""


class ChosenPositions:
    """`name` is what a message calls them. `vocabulary` may have to load a tokenizer."""

    def __init__(
        self,
        name: str,
        positions: Positions | None,
        vocabulary: Callable[[], Vocabulary],
        prompt_length: int | None = None,
    ) -> None:
        self._name, self.positions, self._vocabulary = name, positions, vocabulary
        self._prompt_length, self._tally = prompt_length, _Tally()
        self._roles: dict[bytes, Roles] = {}
        self._answered: dict[int, set[bytes]] = {}
        """By their length, the prompts to which the running analysis appends answers."""
        self._documents: list[Ids] = []
        """The latest rows to show that the padding token also stands between packed documents."""

    def announce(self, prompts: Prompts, *, answered: bool = False) -> None:
        """Tell it what the ids of the coming forward passes will not show."""
        if prompts.roles and not all(map(_is_numbers, self.positions or ())):
            self._roles |= zip(map(_key, prompts.ids), prompts.roles, strict=True)
        for ids in prompts.ids if answered and self.positions else ():
            self._answered.setdefault(len(ids), set()).add(_key(ids))

    def mask(self, rows: RowPositions, width: int) -> Bool[Tensor, "batch width"]:
        """The chosen tokens of an activation with so many columns."""
        positions, prompt = rows.of(width), rows.known_prompt
        if prompt is not None and not prompt.has_mask and prompt.tokens is not None:
            prompt.once("checked for padding", partial(self._refuse_padding, prompt))
        if self.positions is None:
            return positions >= 0
        n_columns = (rows.real.shape[1] // _SPARE_COLUMNS + 1) * _SPARE_COLUMNS
        make = partial(self._table, self.positions, rows, n_columns)
        table = make() if prompt is None else prompt.once((self, n_columns), make)
        table.n_run = max(table.n_run, rows.real.shape[1])
        self._tally.has_run = True
        self._tally.has_reached |= table.n_run >= table.n_needed
        return table.chosen.gather(1, positions.clamp(min=0)) & (positions >= 0)

    def check_reached(self, measured_by: str = "") -> None:
        """After the last forward pass, if there was one."""
        if self.positions is None or not self._tally.has_run:
            return
        what = f"{self._name}, at positions={self.positions.plain()!r:.60},"
        if not self._tally.has_reached and measured_by:
            raise InputError(
                f"{what} reaches nothing that cp.{measured_by} measures: those tokens are not "
                'there, or come after the last prediction that counts. ("generated" starts at a '
                "text's last token, and in a chat just before its reply.) Choose earlier "
                "positions, or pass prompt_length to cp.edited."
            )
        if not self._tally.has_reached:
            raise InputError(f"{what} reaches no token. {COUNTING}")
        for (ids, index), (table, n_needed) in self._tally.short.items():
            if table.n_run < n_needed:
                raise InputError(
                    f"{what} missed a prompt of {len(ids) // 4} tokens, which has no position "
                    f"{index}. {COUNTING} For positions only where they exist, write a slice."
                )

    @contextmanager
    def apart(self, analysis: str | None) -> Iterator[None]:
        """Judge the passes inside on their own, as that analysis's; or with `None`, not at all."""
        outer, answered = self._tally, dict(self._answered)
        try:
            self._tally = _Tally()
            yield
            if analysis:
                self.check_reached(analysis)
                outer.has_reached |= self._tally.has_reached
        finally:
            self._tally, self._answered = outer, answered

    def _refuse_padding(self, prompt: PromptRows) -> None:
        rows, vocabulary = prompt.ids(), self._vocabulary()
        refuse = partial(refuse_padding, vocabulary=vocabulary, name="Row {}", fix=_ASK_FOR_MASK)
        try:
            refuse(rows)
        except InputError:
            if not self._documents:
                raise
            refuse(rows + self._documents)
        breaks = list(vocabulary.pad_ids)
        self._documents = [x for x in rows if np.isin(x[1:-1], breaks).any()] or self._documents

    def _table(self, positions: Positions, rows: RowPositions, n_columns: int) -> _Table:
        positions, prompts = _fitted(positions, rows), self._prompts(positions, rows)
        if short := self._tally.short:  # A loop that generates with no cache makes rows grow.
            continued = {_key(ids) for x in prompts for ids in (x.ids, x.ids[:-1])}
            for key in [key for key in short if key[0] in continued]:
                del short[key]
        chosen, width = np.zeros((len(prompts), n_columns), dtype=bool), rows.real.shape[1]
        table = _Table(torch.from_numpy(chosen))
        is_ours = rows.known_prompt is not None and rows.known_prompt.caller == "analysis"
        for row, (n_cached, n_measured, n_tokens) in enumerate(rows.counts()):
            prompt = prompts[row]
            for entry in positions.of(prompt.number):
                found = find(entry, prompt) if is_ours else _find_in_users_row(entry, prompt)
                shortest = found.start + 1 if found and found.start >= 0 else math.inf
                if shortest < math.inf and found.stop > n_cached:
                    chosen[row, found.start : found.stop : found.step] = True
                    table.n_needed = min(table.n_needed, width + shortest - n_measured)
                if isinstance(entry, int) and n_tokens < shortest:
                    short[_key(prompt.ids), entry] = table, width + shortest - n_tokens
        table.chosen = table.chosen.to(rows.real.device)
        return table

    def _prompts(self, positions: Positions, rows: RowPositions) -> list[Prompt]:
        """Each row's prompt. Zeros stand for ids that are unknown and do not matter."""
        length, given = self._prompt_length, rows.known_prompt
        needs_text = not all(_is_numbers(x) or x in _BY_LENGTH for x in positions)
        if needs_text or not (length or all(map(_counts_from_start, positions))):
            given = rows.prompt
        given = given or PromptRows(rows.real, None)
        if needs_text or given.tokens is not None:
            all_ids = given.ids()
        else:
            all_ids = [np.zeros(n, int) for n in given.real.sum(1).tolist()]
        vocabulary = Vocabulary(0) if all(map(_is_numbers, positions)) else self._vocabulary()
        numbers = given.prompt_index or [row // given.copies for row in range(len(all_ids))]
        prompts = []
        for number, ids in zip(numbers, all_ids, strict=True):
            answers = (n for n, known in self._answered.items() if _key(ids[:n]) in known)
            n_prompt = len(ids) if given.is_generating else max(answers, default=None)
            roles = self._roles.get(_key(ids[:n_prompt]))
            prompts.append(Prompt(ids, vocabulary, number, roles, length or n_prompt))
        return prompts


def _fitted(positions: Positions, rows: RowPositions) -> Positions:
    """The positions, checked against a batch of the user's own."""
    if (rows.known_prompt is None and not positions.n_own) or rows.prompt.caller == "analysis":
        return positions
    real = rows.prompt.real[:: rows.prompt.copies]
    if positions.n_own or rows.prompt.caller != "cp.generate":
        positions.check_count(len(real))
    return positions.without_padding(real.cpu().numpy())


def _find_in_users_row(entry: Position, prompt: Prompt) -> range:
    """The user may go on to generate from a row, so its reply is the one that is not yet over."""
    if entry not in ("reply", "generated") or prompt.n_prompt is not None or prompt.chat is None:
        return find(entry, prompt)
    last, length = prompt.chat.messages[-1], len(prompt.ids)
    if last.role == "assistant" and last.stop < length:
        return find(entry, prompt)
    start = last.start if last.role == "assistant" else length
    return range(start - (entry == "generated"), ENDLESS)


def _is_numbers(entry: Position) -> bool:
    return isinstance(entry, int | slice)


def _counts_from_start(entry: Position) -> bool:
    ends = (entry.start or 0, entry.stop or 0) if isinstance(entry, slice) else (entry,)
    return all(isinstance(end, int) and end >= 0 for end in ends)


def _key(ids: Ids) -> bytes:
    return ids.astype(np.int32).tobytes()
