"""What the built-in passes share: a record of the model and the prompts that they have seen."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from circuit_probe.data.batches import Batch, Ids, Prompts
from circuit_probe.data.vocabulary import Vocabulary
from circuit_probe.errors import InputError
from circuit_probe.models.base import Adapter
from circuit_probe.passes.base import Pass


@dataclass
class Seen:
    ids: Ids
    text: str | None


class Recorder(Pass):
    """Prompts are numbered in the order given, on from one `run` or `attach` to the next."""

    _vocabulary: Vocabulary
    _attrs: dict[str, Any]
    _n_heads: int

    def reset(self) -> None:
        """Forget everything seen so far."""
        self._seen: dict[int, Seen] = {}
        self._offset: int | None = None

    def _start(self, adapter: Adapter, dtype: Any, prompts: Prompts | None) -> None:
        """Called before a run, with its prompts, or before the user's own runs, without."""
        name = (adapter.name, adapter.revision) if adapter.loaded_by_name else None
        if self._seen and self._model() is not adapter.model and not (name and name == self._name):
            raise InputError(
                f"This {type(self).__name__} holds results of another model "
                f"({self._attrs['model']}). Call .reset(), or make a new one."
            )
        self._model: weakref.ref[Any] = weakref.ref(adapter.model)
        self._name: Any = name
        self._vocabulary, self._n_heads = adapter.vocabulary, adapter.n_heads
        self._layers = adapter.layers(self.layers)
        self._prompts = prompts
        self._offset = max(self._seen, default=-1) + 1
        # One run's settings do not describe a record of several.
        settings = {} if prompts is None or self._seen else prompts.settings
        self._attrs = adapter.attrs(dtype, settings)

    def _admit(self, batch: Batch) -> Int[np.ndarray, "batch"]:
        """Record a batch's prompts, and return their numbers in this record."""
        given = batch.prompt_index.cpu().numpy()
        if self._offset is None:
            # After a reset in the middle of an `attach`, its count is already past zero.
            self._offset = -int(given.min())
        numbers = given + self._offset
        if numbers[0] not in self._seen:
            prompts = self._prompts
            rows = batch.rows() if prompts is None else [prompts.ids[index] for index in given]
            for index, number, ids in zip(given, numbers.tolist(), rows, strict=True):
                text = prompts.texts[index] if prompts and prompts.texts else None
                self._seen[number] = Seen(ids, text)
        return numbers

    def _numbers(self) -> list[int]:
        if not self._seen:
            raise InputError(
                f"This {type(self).__name__} has not seen a forward pass through an attention "
                "layer. Run the model inside `with cp.attach(model, ...)`, or use cp.run."
            )
        return sorted(self._seen)

    def _prompt_texts(self, numbers: Sequence[int]) -> list[str]:
        """As typed; for ids, their decoding without the leading BOS."""
        texts = []
        for seen in (self._seen[number] for number in numbers):
            ids = seen.ids[1:] if seen.ids[0] == self._vocabulary.bos_id else seen.ids
            texts.append(self._vocabulary.text(ids.tolist()) if seen.text is None else seen.text)
        return texts
