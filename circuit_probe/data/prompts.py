"""Checking the text or token ids that a user gave."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from circuit_probe.data.batches import Ids, Prompts
from circuit_probe.data.vocabulary import Vocabulary
from circuit_probe.errors import InputError, warn


def read_prompts(
    given: Any, vocabulary: Vocabulary, n_ctx: int | None, *, prepend_bos: bool, truncate: bool
) -> Prompts:
    items = list_prompts(given)
    texts = items if isinstance(items[0], str) else None
    if texts is not None:
        items = vocabulary.encode(texts, prepend_bos=prepend_bos)
    ids = [_checked_ids(item, index, vocabulary.size) for index, item in enumerate(items)]

    too_long = [index for index, row in enumerate(ids) if n_ctx is not None and len(row) > n_ctx]
    if too_long and not truncate:
        raise InputError(
            f"Prompt {too_long[0]} has {len(ids[too_long[0]])} tokens, but the model's context is "
            f"{n_ctx}. Shorten it, or pass truncate=True (--truncate)."
        )
    if too_long:
        warn(f"{len(too_long)} prompt(s), first prompt {too_long[0]}, were cut to {n_ctx} tokens.")
        ids = [row[:n_ctx] for row in ids]
    if texts is None and looks_padded(ids, vocabulary.pad_id):
        warn(
            "These ids look padded, and padding is scored like any token. Pass the text, or each "
            "prompt's ids without padding."
        )
    settings = {"n_prompts": len(ids), "prepend_bos": prepend_bos, "truncate": truncate}
    return Prompts(ids, texts, settings=settings)


def list_prompts(given: Any) -> list[Any]:
    """All strings or all sequences of ids: as much as can be checked without a model."""
    items = _as_list(given)
    if any(isinstance(item, str) for item in items):
        return [_checked_text(item, index) for index, item in enumerate(items)]
    return items


def looks_padded(rows: Sequence[Ids], pad_id: int | None) -> bool:
    """Whether rows are of one length, and one starts or ends with two padding tokens."""
    if pad_id is None or len(rows) < 2 or {len(row) for row in rows} != {len(rows[0])}:
        return False
    return len(rows[0]) > 2 and any(
        row[0] == row[1] == pad_id or row[-1] == row[-2] == pad_id for row in rows
    )


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [given]
    unordered = isinstance(given, Mapping | Set | pd.DataFrame | bytes)
    if unordered or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise InputError(
            f"prompts is a {type(given).__name__}, but must be a string, a sequence of strings, "
            "or token ids. From a table or a tokenizer's output, pass the one column."
        )
    if isinstance(given, Tensor):
        given = _as_array(given)
    items = list(given)
    if not items:
        raise InputError("There are no prompts. Pass at least one.")
    one_sequence = all(not isinstance(item, str) and _is_scalar(item) for item in items)
    return [items] if one_sequence and not pd.isna(items[0]) else items


def _is_scalar(item: Any) -> bool:
    return not isinstance(item, Iterable) or getattr(item, "ndim", 1) == 0


def _as_array(item: Any) -> np.ndarray:
    if isinstance(item, Tensor):
        return (item.detach().float() if item.is_floating_point() else item).cpu().numpy()
    return np.asarray(item)


def _checked_text(item: Any, index: int) -> str:
    if not isinstance(item, str):
        missing = _is_scalar(item) and pd.isna(item)
        cause = "a missing value" if missing else f"a {type(item).__name__} among strings"
        raise InputError(f"Prompt {index} is {cause} ({item!r:.60}). Remove it, or make it text.")
    if not item:
        raise InputError(f"Prompt {index} is empty. Remove it.")
    try:
        item.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"Prompt {index} is not valid Unicode: {error.reason}.") from error
    return str(item)


def _checked_ids(item: Any, index: int, d_vocab: int) -> Ids:
    if _is_scalar(item):
        cause = "a missing value" if pd.isna(item) else "not a sequence"
        raise InputError(f"Prompt {index} is {cause} ({item!r:.60}). Pass text or token ids.")
    try:
        ids = _as_array(item)
    except ValueError as error:
        raise InputError(f"Prompt {index} is not a flat sequence of token ids.") from error
    if ids.size == 0:
        raise InputError(f"Prompt {index} is empty. Remove it.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InputError(
            f"Prompt {index} holds {ids.dtype} values of shape {ids.shape}, but token ids must be "
            "a flat sequence of integers."
        )
    if (outside := ids[(ids < 0) | (ids >= d_vocab)]).size:
        raise InputError(
            f"Prompt {index} has the id {outside[0]}, but the model's ids run from 0 to "
            f"{d_vocab - 1}. Use the model's own tokenizer."
        )
    return ids.astype(np.int32)
