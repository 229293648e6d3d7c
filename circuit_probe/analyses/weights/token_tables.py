"""What tables over the vocabulary share: their token columns, and their limits."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

MAX_ROWS = 20_000_000
"""A table this long takes a few gigabytes."""
BLOCK_ELEMENTS = 2**23
"""Rows are worked out in blocks of this size, never as a vocabulary-by-vocabulary matrix."""


def token_columns(
    name: str, ids: Int[Tensor, "row"] | list[int], vocabulary: Vocabulary
) -> dict[str, Any]:
    """The column `name`, with the tokens as text, and `name_id`."""
    ids = torch.as_tensor(ids, dtype=torch.long)
    return {name: np.array(vocabulary.strings(ids.tolist()), dtype=object), f"{name}_id": ids}


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"This table would have {rows:,} rows, and the limit is {MAX_ROWS:,}. Lower top_k, or "
            "name fewer tokens or heads."
        )
