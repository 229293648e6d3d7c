"""What the built-in passes share: a record of the model and the prompts that they have seen."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from circuit_probe.engine.pass_protocol import BatchView, NewBatch, Pass, Start
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Batch, Ids
from circuit_probe.inputs.prompts.roles import Roles


@dataclass
class SeenPrompt:
    ids: Ids
    text: str | None
    step: int
    roles: Roles | None


class Recorder(Pass):
    """A pass that remembers its prompts, and where its table came from.

    Prompts are numbered in the order given. The count goes on from one `cp.run` or `cp.attach`
    to the next.
    """

    step: int | None = None
    """The training step of the prompts that come next. Left alone, each run counts as one."""

    def reset(self) -> None:
        """Forget everything seen so far."""
        self._seen: dict[int, SeenPrompt] = {}
        self._offset: int | None = None
        self._steps = 0
        self._blocks: dict[str, list[dict[str, Any]]] = {"ablated": [], "edited": []}

    @property
    def is_empty(self) -> bool:
        """Whether it has seen no prompt yet."""
        return not self._seen

    def on_start(self, start: Start) -> None:
        same_name = bool(self._seen) and start.name is not None and start.name == self._name
        if self._seen and self._model() is not start.model and not same_name:
            raise InputError(
                f"This {type(self).__name__} holds results of another model "
                f"({self._attrs['model']}). Call .reset(), or make a new one."
            )
        self._model: weakref.ref[Any] = weakref.ref(start.model)
        self._name: Any = start.name
        self._vocabulary, self._n_heads = start.vocabulary, start.n_heads
        self._layers, self._prompts = start.layers, start.prompts
        self._offset = max(self._seen, default=-1) + 1
        self._steps += start.prompts is not None
        # One run's settings do not describe a record of several.
        several: dict[str, Any] = {"settings": {}, "seed": None} if self._seen else {}
        self._attrs: dict[str, Any] = start.attrs | several

    def on_batch(self, view: NewBatch) -> None:
        self._steps += self._prompts is None
        for name, notes in (("ablated", view.ablated), ("edited", view.edited)):
            self._blocks[name] += [note for note in notes if note not in self._blocks[name]]

    def _described(self, **settings: Any) -> dict[str, Any]:
        """A table's `attrs`, with these settings added."""
        attrs = self._attrs | {"settings": self._attrs["settings"] | settings}
        return attrs | {name: list(notes) for name, notes in self._blocks.items() if notes}

    def _admit(self, view: BatchView) -> Int[np.ndarray, "batch"]:
        """Record a batch's prompts, and return their numbers in this record."""
        given = view.prompt_index.cpu().numpy()
        if self._offset is None:
            # After a reset in the middle of an `attach`, its count is already past zero.
            self._offset = -int(given.min())
        numbers = given + self._offset
        if numbers[0] not in self._seen:
            prompts, step = self._prompts, self._steps - 1 if self.step is None else self.step
            if prompts is None:
                rows = Batch(view.tokens, view.mask, view.prompt_index).rows()
            else:
                rows = [prompts.ids[index] for index in given]
            for index, number, ids in zip(given, numbers.tolist(), rows, strict=True):
                text = prompts.texts[index] if prompts and prompts.texts else None
                roles = prompts.roles[index] if prompts and prompts.roles else None
                self._seen[number] = SeenPrompt(ids, text, step, roles)
        return numbers

    def _numbers(self) -> list[int]:
        """The numbers of the prompts seen. There must be some."""
        if not self._seen:
            raise InputError(
                f"This {type(self).__name__} has not seen a forward pass through an attention "
                "layer. Run the model inside `with cp.attach(model, ...)`, or use cp.run."
            )
        return sorted(self._seen)

    def _prompt_texts(self, numbers: Sequence[int]) -> list[str]:
        """Each prompt as it was typed. Ids are decoded, without a leading BOS."""
        texts = []
        for seen in (self._seen[number] for number in numbers):
            ids = seen.ids[1:] if seen.ids[0] == self._vocabulary.bos_id else seen.ids
            texts.append(self._vocabulary.text(ids.tolist()) if seen.text is None else seen.text)
        return texts
