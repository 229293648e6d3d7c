"""Training batches: windows of text, some of which repeat a passage."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuit_probe.errors import InputError
from circuit_probe.jobs.training.corpus import Corpus
from circuit_probe.jobs.training.recipe import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

MIN_TRAINING_CONTEXTS = 8
"""A corpus with fewer windows of text than this is refused as too small."""
N_HELD_OUT_WINDOWS = 128
"""Enough for a steady loss, and few enough to measure at every checkpoint."""
FILLED_SHARE = 0.5
"""Of the sequences with repeats, this share is one passage over and over; the rest hold names."""
SHORTEST_PASSAGE = 6
"""The fewest tokens in a passage that is repeated."""
KEPT_SHARE = 0.1
"""The commonest tokens, this share of the vocabulary, are not swapped in a repeated passage."""
NAMED_SHARE = 0.5
"""The share of a sequence with names that those names take up."""
NAME_LENGTHS = (3, 8)
"""The fewest and the most tokens in a made-up name."""

_CHUNK = 2**18
"""Characters encoded at once. The tokenizer needs a hundred times the memory of its text."""


class TrainingData:
    def __init__(
        self, corpus: Corpus, tokenizer: PreTrainedTokenizerFast, settings: Settings
    ) -> None:
        self._settings, self._bos = settings, tokenizer.bos_token_id
        self._codec = tokenizer.backend_tokenizer
        self._stream = _encode(corpus.training, tokenizer)
        self._held_out = _encode(corpus.held_out, tokenizer)
        needed = MIN_TRAINING_CONTEXTS * settings.n_ctx
        if len(self._stream) < needed or len(self._held_out) < settings.n_ctx:
            raise InputError(
                f"The corpus {corpus.name} is too small: it gives {len(self._stream):,} training "
                f"and {len(self._held_out):,} held-out tokens, and needs {needed:,} and "
                f"{settings.n_ctx:,}. Add text, or lower n_ctx."
            )
        self._counts = np.bincount(self._stream, minlength=len(tokenizer))
        by_count = np.argsort(-self._counts, kind="stable")
        rare = by_count[int(KEPT_SHARE * len(by_count)) :]
        self._renamed = rare[rare != self._bos]

    @property
    def frequencies(self) -> Float[Tensor, "d_vocab"]:
        return torch.from_numpy(self._counts / self._counts.sum()).float()

    def batch(self, step: int) -> Int[Tensor, "batch pos"]:
        """A function of the seed and the step alone, so a resumed run sees the same data."""
        settings = self._settings
        random = np.random.RandomState([settings.seed, step])
        length = settings.n_ctx - 1
        rows = []
        for start in random.randint(len(self._stream) - length + 1, size=settings.batch_size):
            window = self._stream[start : start + length]
            if random.random_sample() < settings.repeat_share:
                fills = random.random_sample() < FILLED_SHARE
                window = (self._repeat_passage if fills else self._plant_names)(window, random)
            rows.append(window)
        return self._after_bos(rows)

    def held_out(self) -> Int[Tensor, "window pos"]:
        """Plain windows, spread evenly over the held-out text."""
        length = self._settings.n_ctx - 1
        count = min(N_HELD_OUT_WINDOWS, len(self._held_out) // length)
        starts = np.linspace(0, len(self._held_out) - length, count).astype(int)
        return self._after_bos([self._held_out[start : start + length] for start in starts])

    def held_out_sample(self) -> list[str]:
        """The same windows as text, each short enough to fit the context when encoded again."""
        texts = []
        for window in self.held_out()[:, 1:].tolist():
            while (
                len(self._codec.encode(text := self._codec.decode(window))) >= self._settings.n_ctx
            ):
                window.pop()
            texts.append(text)
        return texts

    def _repeat_passage(
        self, window: Int[np.ndarray, "pos"], random: np.random.RandomState
    ) -> Int[np.ndarray, "pos"]:
        """Fill the window with its opening passage, with the rarer tokens renamed at random.

        Renaming makes bigrams useless, so only looking back predicts the later copies.
        """
        names = np.arange(len(self._counts))
        names[self._renamed] = random.permutation(self._renamed)
        period = random.randint(SHORTEST_PASSAGE, len(window) // 2 + 1)
        return np.resize(names[window[:period]], len(window))

    def _plant_names(
        self, window: Int[np.ndarray, "pos"], random: np.random.RandomState
    ) -> Int[np.ndarray, "pos"]:
        """Write a few made-up names into plain text, each several times.

        On filled windows alone, a model learns to copy only once a long stretch has matched.
        """
        pieces, room = [], int(NAMED_SHARE * len(window))
        while room > 0:
            name = random.choice(
                self._renamed, random.randint(NAME_LENGTHS[0], NAME_LENGTHS[1] + 1)
            )
            copies = random.randint(2, 5)
            pieces += [name] * copies
            room -= copies * len(name)
        text = window[: max(0, len(window) - sum(map(len, pieces)))]
        gaps = np.split(text, np.sort(random.randint(len(text) + 1, size=len(pieces))))
        order = random.permutation(len(pieces))
        parts = [
            part for gap, index in zip(gaps, order, strict=False) for part in (gap, pieces[index])
        ]
        return np.concatenate([*parts, gaps[-1]])[: len(window)]

    def _after_bos(self, rows: list[Int[np.ndarray, "pos"]]) -> Int[Tensor, "batch pos"]:
        padded = np.pad(np.stack(rows), ((0, 0), (1, 0)), constant_values=self._bos)
        return torch.from_numpy(padded).long()


def _encode(texts: list[str], tokenizer: PreTrainedTokenizerFast) -> Int[np.ndarray, "token"]:
    parts = [
        np.array(tokenizer.backend_tokenizer.encode(text[at : at + _CHUNK]).ids, dtype=np.int32)
        for text in texts
        for at in range(0, len(text), _CHUNK)
    ]
    return np.concatenate(parts) if parts else np.zeros(0, dtype=np.int32)
