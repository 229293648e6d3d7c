"""`cp.Activations`: recorded activations, and the pass that records them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.engine.chosen_positions import ChosenPositions
from circuit_probe.engine.following.pass_runner import PlaceReader
from circuit_probe.engine.open_blocks import CurrentRows, open_edit_notes
from circuit_probe.engine.places.places import Located, locate
from circuit_probe.engine.row_positions import PromptRows, RowPositions
from circuit_probe.engine.runs.edits import Activation
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.engine.user_calls import Generation, UserPass, in_backward
from circuit_probe.errors import InputError, check_integer, known_options, nearest
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.positions import (
    Positions,
    PositionsLike,
    Prompt,
    each_prompt,
    read_positions,
    roles_of_ids,
)
from circuit_probe.inputs.prompts.roles import Roles
from circuit_probe.labels import PlaceLike, PlacesLike, parse_place, parse_places
from circuit_probe.models.hooks.attention_hooks import Hook
from circuit_probe.tables import make_table

Rows = Float[Tensor, "row width"]

_OF_THE_MODEL = {"_model", "_adapter", "_located", "_chosen", "_generated", "_seen", "_piece_of"}
"""The attributes that only recording needs."""


@dataclass
class _Piece:
    """What one forward pass added."""

    chosen: Bool[Tensor, "batch new"]
    keys: Int[np.ndarray, "row 3"]
    """Each row's prompt, position and token id."""
    values: dict[str, Rows] = field(default_factory=dict)


def count_rows(positions: Positions | None, prompt: Prompt) -> int:
    """How many rows a prompt gives. It must have all of the positions."""
    return len(prompt.ids if positions is None else positions.indices(prompt))


class Activations(PlaceReader):
    """Activations at some places, with a row for each token.

    `cp.record` and `cp.read_activations` return one. It is also a pass: give a new one to
    `cp.attach` or `cp.run`, and it records those forward passes, and each step of `generate`.

    `activations["L6"]` is a float32 tensor `[row, width]` on the CPU. Its rows are the real tokens,
    in the order of the prompts, and `activations.index` says which each is.

    Args:
        at: A place, such as `"L6"`, `"L3H0"` or `"L3N"`; or several.
        positions: Which tokens, as for `cp.Edit`. `None` is all of them.
        max_bytes: The most to hold. Recording more is an error.

    Example:
        >>> model, activations = cp.load("toy-2l"), cp.Activations(["L1", "L0H5"], positions=-1)
        >>> with cp.attach(model, activations):
        ...     logits = model(["The cat sat!", "A dog?"])
        >>> activations["L0H5"].shape[0], activations.index["token"].tolist()
        (2, ['!', '?'])
        >>> [len(index) for index, rows in activations.batches("L1")]
        [2]
        >>> activations.reset()
    """

    @known_options
    def __init__(
        self, at: PlacesLike, *, positions: PositionsLike = None, max_bytes: int = 2**31
    ) -> None:
        self._places, self._positions = parse_places(at), read_positions(positions)
        self._max_bytes = check_integer("max_bytes", max_bytes)
        self._attrs: dict[str, Any] = {}
        self.reset()

    def reset(self) -> None:
        """Forget everything recorded so far."""
        self._pieces: list[_Piece] = []
        self._n_prompts = self._n_rows = 0
        self._generated: dict[int, tuple[int, Generation, int]] = {}
        """For each prompt that `generate` continued: its length, that call, and its row there."""
        self._roles: dict[int, Roles] = {}
        self._seen: WeakKeyDictionary[PromptRows, tuple[np.ndarray, int]] = WeakKeyDictionary()
        """For each batch, its prompts' numbers and how many of its columns have been run."""
        self._piece_of: WeakKeyDictionary[RowPositions, _Piece] = WeakKeyDictionary()

    @property
    def is_empty(self) -> bool:
        """Whether it has recorded nothing yet."""
        return not self._n_rows

    @property
    def places(self) -> list[str]:
        """The labels of the places."""
        return [place.label for place in self._places]

    @property
    def index(self) -> pd.DataFrame:
        """A row for each row of the activations: `prompt_index, position, token, token_id`.

        Where the prompts were chats, it also has each token's `role`. What continues a chat is
        the assistant's.
        """
        prompt_index, position, ids = self._joined().keys.T
        known = np.flatnonzero(ids >= 0)  # A model that was given embeddings has no ids.
        tokens = np.full(len(ids), None, dtype=object)
        tokens[known] = self._vocabulary.strings(ids[known].tolist())
        columns = {"prompt_index": prompt_index, "position": position, "token": tokens}
        columns["token_id"] = ids
        if self._roles:
            names = {number: dict(enumerate(each.names())) for number, each in self._roles.items()}
            columns["role"] = [
                names[number].get(at, "assistant") if number in names else None
                for number, at in zip(prompt_index.tolist(), position.tolist(), strict=True)
            ]
        return make_table(columns, self._attrs)

    @property
    def attrs(self) -> dict[Any, Any]:
        """Where they came from, as in a table's `attrs`."""
        return dict(self._attrs)

    def __contains__(self, place: PlaceLike) -> bool:
        return parse_place(place).label in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __getitem__(self, place: PlaceLike) -> Rows:
        label = self._label(place)
        return self._joined().values[label]

    def batches(self, place: PlaceLike) -> Iterator[tuple[pd.DataFrame, Rows]]:
        """Go through a place's rows a part at a time, for a folder that is larger than memory.

        Args:
            place: One of the recorded places.

        Yields:
            Some rows of the index, and their activations.
        """
        yield self.index, self[place]

    def __repr__(self) -> str:
        return f"Activations at {', '.join(self.places)}: {self._n_rows:,} rows"

    def _label(self, place: PlaceLike) -> str:
        if (label := parse_place(place).label) not in self.places:
            raise InputError(
                f"{label} was not recorded: there is {', '.join(self.places)}."
                + nearest(label, self.places)
            )
        return label

    def _start(self, session: Session, prompts: Prompts | None, attrs: dict[str, Any]) -> None:
        name = session.subject.loaded_by_name and (session.name, session.subject.revision)
        same_name = self._pieces and name and name == self._name
        if self._pieces and self._model() is not session.adapter.model and not same_name:
            raise InputError(
                f"This Activations holds results of another model ({self._attrs['model']}). "
                "Call .reset(), or make a new one."
            )
        self._model: ref[torch.nn.Module] = ref(session.adapter.model)
        self._name: object = name
        self._located, self._vocabulary = locate(session, self._places), session.vocabulary
        self._is_attached = prompts is None  # Otherwise the positions are checked here.
        self._adapter, positions = ref(session.adapter), self._positions
        settings = {} if self._pieces else attrs["settings"]
        settings = settings | {"at": self.places, "positions": positions and positions.plain()}
        self._attrs = attrs | {"settings": settings}
        self._offset, vocabulary = self._n_prompts, session.vocabulary
        if prompts is not None and positions is not None:
            positions = positions.fitted(prompts, vocabulary)
        self._chosen = ChosenPositions("The recording", positions, lambda: vocabulary)
        if prompts is not None:
            self._chosen.announce(prompts)
            self._check_room(
                sum(count_rows(positions, x) for x in each_prompt(prompts, vocabulary))
            )
            self._roles |= enumerate(prompts.roles or (), self._offset)
            self._n_prompts += len(prompts)

    def _hooks(
        self, rows: CurrentRows, user_pass: Callable[[], UserPass] | None = None
    ) -> list[tuple[Site, Hook]]:
        def keep(located: Located, x: Activation) -> None:
            if in_backward():  # Gradient checkpointing is repeating a layer.
                return
            generation = user_pass().generation if user_pass else None
            if generation is not None and generation.beams:
                raise InputError(
                    "Beam search reorders its rows at each step, so they are not texts to record. "
                    "Run the model once on the finished tokens."
                )
            self._keep(located, rows(), x, generation)

        return [(located.site, partial(keep, located)) for located in self._located]

    def _finish(self) -> None:
        if self._is_attached:
            self._chosen.check_reached()

    def _keep(
        self, located: Located, rows: RowPositions, x: Activation, generation: Generation | None
    ) -> None:
        if rows not in self._piece_of:
            self._piece_of[rows] = self._new_piece(rows, generation)
        piece = self._piece_of[rows]
        # Keys and values have the cached columns too, and in a static cache empty ones after them.
        end = min(x.shape[1], rows.real.shape[1])
        new = located.of(x.detach())[:, end - rows.n_new : end]
        piece.values[located.place.label] = new[piece.chosen.to(x.device)].cpu().float()

    def _new_piece(self, rows: RowPositions, generation: Generation | None) -> _Piece:
        prompt, n_columns = rows.prompt, rows.real.shape[1]
        chosen = self._chosen.mask(rows, rows.n_new).cpu()
        numbers, n_seen = self._seen.get(prompt) or (self._numbered(prompt, generation), 0)
        self._seen[prompt] = numbers, n_columns
        if rows.n_new == n_columns:  # With no cache, each step of `generate` runs it all again.
            chosen[:, :n_seen] = False
        positions = rows.of(rows.n_new).cpu()[chosen]
        ids = torch.full_like(positions, -1) if rows.tokens is None else rows.tokens.cpu()[chosen]
        self._check_room(len(positions))
        self._n_rows += len(positions)
        if (adapter := self._adapter()) is not None:
            self._attrs |= open_edit_notes(adapter)
        keys = np.stack([numbers[chosen.nonzero()[:, 0].numpy()], positions, ids], axis=1)
        self._pieces.append(_Piece(chosen, keys.astype(np.int64)))
        return self._pieces[-1]

    def _numbered(self, prompt: PromptRows, generation: Generation | None) -> np.ndarray:
        """The numbers of a new batch's prompts. Those of the user's own passes are noted here."""
        if prompt.prompt_index is not None:
            return self._offset + np.array(prompt.prompt_index)
        first, lengths = self._n_prompts, prompt.real.sum(1).tolist()
        if generation is not None:
            self._generated |= {first + i: (n, generation, i) for i, n in enumerate(lengths)}
        if prompt.tokens is not None:
            self._roles |= enumerate(roles_of_ids(prompt.ids(), self._vocabulary) or (), first)
        self._n_prompts += len(lengths)
        return np.arange(first, self._n_prompts)

    def _check_room(self, n_more: int) -> None:
        n_rows, width = self._n_rows + n_more, sum(each.width for each in self._located)
        if 4 * n_rows * width > self._max_bytes:
            raise InputError(
                f"{n_rows:,} rows of {width:,} numbers are {4 * n_rows * width / 1e9:.3g} GB, and "
                f"there is room for {self._max_bytes / 1e9:.3g} GB. Record fewer positions or "
                "places, raise a pass's max_bytes, or stream to a folder with cp.record(out=)."
            )

    def _joined(self) -> _Piece:
        """All the pieces as one, in order. Each is freed once it has been copied."""
        if not self._pieces:
            raise InputError(
                "This Activations has not seen a forward pass. Run the model inside "
                "`with cp.attach(model, ...)`, or use cp.record."
            )
        for label in self.places:
            if any(label not in piece.values for piece in self._pieces):
                raise InputError(
                    f"A forward pass ended before it reached {label}, so the places no longer have "
                    "the same rows. Call .reset(), and run the model to its end."
                )
        keys = np.concatenate([piece.keys for piece in self._pieces])
        # Speculative decoding runs a position again if it rejects a guess. The last run stands.
        from_end = np.unique((keys[:, 0] * 2**32 + keys[:, 1])[::-1], return_index=True)[1]
        order = len(keys) - 1 - from_end
        order = order[self._in_text(keys[order])]
        if len(self._pieces) > 1 or not np.array_equal(order, np.arange(len(keys))):
            row_of = torch.full([len(keys)], len(order))  # Dropped rows go to a spare last one.
            row_of[order] = torch.arange(len(order))
            first, targets = self._pieces[0], row_of.split([len(x.keys) for x in self._pieces])
            joined = _Piece(first.chosen, keys[order])
            for label in self.places:
                rows = torch.empty(len(order) + 1, first.values[label].shape[1])
                for piece, target in zip(self._pieces, targets, strict=True):
                    rows[target] = piece.values.pop(label)
                joined.values[label] = rows[:-1]
            self._pieces, self._n_rows = [joined], len(order)
        return self._pieces[0]

    def _in_text(self, keys: Int[np.ndarray, "row 3"]) -> Bool[np.ndarray, "row"]:
        """`generate` also runs padding after a text has ended, and guesses that it rejects."""
        past = np.zeros(len(keys), dtype=bool)
        for number, (length, generation, row) in self._generated.items():
            rows = slice(*np.searchsorted(keys[:, 0], [number, number + 1]))
            _, position, ids = keys[rows].T
            past[rows] = np.cumsum((position >= length) & np.isin(ids, list(generation.ends))) > 0
            if (n_run := generation.n_run(row)) is not None:
                past[rows] |= position >= length + n_run
        return ~past

    def __getstate__(self) -> dict[str, object]:
        """A pickle or a copy holds the rows, and nothing of the model."""
        if self._pieces:
            self._joined()
        return {name: value for name, value in vars(self).items() if name not in _OF_THE_MODEL}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.reset()
        vars(self).update(state, _model=lambda: None)
        self._positions = read_positions(self._positions)
