"""The bundled reference text, from which means are taken where no prompts are known."""

from __future__ import annotations

from importlib import resources

import numpy as np

from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

_RANDOM_SHAPE = (16, 32)
"""Prompts and tokens for a model with no tokenizer: about as many as the bundled text has."""


def bundled_reference(
    vocabulary: Vocabulary, n_ctx: int | None, *, prepend_bos: bool | None = None, seed: int = 0
) -> Prompts:
    """Sixteen short texts of different kinds; or random tokens, if there is no tokenizer."""
    if vocabulary.tokenizer is None:
        drawn = np.random.RandomState(seed % 2**32).choice(vocabulary.ordinary_ids(), _RANDOM_SHAPE)
        name, rows = "random tokens", [[*vocabulary.start(prepend_bos), *row] for row in drawn]
    else:
        text = resources.files(__package__).joinpath("reference_text.txt").read_text("utf-8")
        name, rows = "bundled text", vocabulary.encode(text.splitlines(), prepend_bos=prepend_bos)
    ids = [np.array(row[:n_ctx], dtype=np.int32) for row in rows]
    return Prompts(ids, settings={"reference": name})
