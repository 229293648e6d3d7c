"""Prompts: reading what the user gave, drawing random repeats, and cutting batches."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuit_probe.errors import InputError, check_integer, is_integer, warn
from circuit_probe.vocabulary import Vocabulary

DEFAULT_SEQ_LEN = 101
MAX_RANDOM_TOKENS = 10**8

Period = int | tuple[int, int] | None
Ids = Int[np.ndarray, "pos"]


@dataclass
class Batch:
    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]
    prompt_index: Int[Tensor, "batch"]

    def rows(self) -> list[Ids]:
        """Each prompt's ids, without padding."""
        tokens, mask = self.tokens.cpu().numpy(), self.mask.cpu().numpy()
        return [row[real].astype(np.int32) for row, real in zip(tokens, mask, strict=True)]


@dataclass
class Prompts:
    ids: list[Ids]
    texts: list[str] | None = None
    """What the user typed, where the prompts were text."""
    random: bool = False
    settings: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, indices: Sequence[int], device: torch.device) -> Batch:
        """Padding goes on the right, where a causal model needs no mask to ignore it."""
        lengths = torch.tensor([len(self.ids[index]) for index in indices])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        tokens = torch.zeros(mask.shape, dtype=torch.long)
        tokens[mask] = torch.from_numpy(np.concatenate([self.ids[i] for i in indices])).long()
        return Batch(tokens.to(device), mask.to(device), torch.tensor(indices, device=device))

    def plan(self, max_tokens: int, batch_size: int | None) -> Iterator[list[int]]:
        """Group prompts of like length, longest first, so a batch that cannot fit fails at once."""
        order = sorted(range(len(self)), key=lambda index: -len(self.ids[index]))
        start = 0
        while start < len(order):
            size = batch_size or max(1, max_tokens // len(self.ids[order[start]]))
            if batch_size is None:
                left = len(order) - start
                size = -(-left // -(-left // size))  # Even batches, with no small last one.
            yield order[start : start + size]
            start += size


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


def random_repeats(
    vocabulary: Vocabulary,
    n_ctx: int | None,
    *,
    n_sequences: int = 32,
    seq_len: int | None = None,
    period: Period = None,
    seed: int = 0,
    prepend_bos: bool = True,
) -> Prompts:
    """After BOS, a block of distinct ordinary tokens, repeated to fill each sequence."""
    n_sequences, seed = check_integer("n_sequences", n_sequences), check_integer("seed", seed, 0)
    if seq_len is None:
        seq_len = min(DEFAULT_SEQ_LEN, n_ctx or DEFAULT_SEQ_LEN)
    seq_len = check_integer(f"seq_len (the model's context is {n_ctx})", seq_len, 4, n_ctx)
    if n_sequences * seq_len > MAX_RANDOM_TOKENS:
        raise InputError(
            f"n_sequences × seq_len is {n_sequences * seq_len:,} tokens, and the limit is "
            f"{MAX_RANDOM_TOKENS:,}. Lower one of them."
        )
    start = [vocabulary.bos_id] if prepend_bos and vocabulary.bos_id is not None else []
    ordinary = vocabulary.ordinary_ids()
    low, high = _period_range(period, seq_len, seq_len - len(start), len(ordinary))

    # Only `random()` is promised to give the same numbers in every version of Python.
    draw = random.Random(seed).random
    rows = []
    for _ in range(n_sequences):
        block = []
        for place in range(low + int(draw() * (high - low + 1))):
            other = place + int(draw() * (len(ordinary) - place))
            ordinary[place], ordinary[other] = ordinary[other], ordinary[place]
            block.append(ordinary[place])
        rows.append(np.concatenate([start, np.resize(block, seq_len - len(start))]).astype("int32"))
    settings = {
        "n_sequences": n_sequences,
        "seq_len": seq_len,
        "period": [low, high],
        "seed": seed,
        "prepend_bos": prepend_bos,
    }
    return Prompts(rows, random=True, settings=settings)


def _period_range(period: Any, seq_len: int, room: int, n_ordinary: int) -> tuple[int, int]:
    if n_ordinary < 2:
        raise InputError(f"The vocabulary has {n_ordinary} ordinary tokens, too few to repeat.")
    if period is None:
        # It varies, or a head that looks a fixed distance back would pass for an induction head.
        high = min(max(2, (seq_len - 1) // 2), n_ordinary)
        return max(2, min((seq_len - 1) // 4, -(-high // 2))), high
    bounds = [period[0], period[-1]] if isinstance(period, range) and period else period
    bounds = [bounds, bounds] if is_integer(bounds) else bounds
    pair = isinstance(bounds, tuple | list) and len(bounds) == 2 and all(map(is_integer, bounds))
    if not pair or not 1 <= bounds[0] <= bounds[1]:
        raise InputError(f"period is {period!r}, but must be a positive integer or (low, high).")
    if bounds[1] >= room:
        raise InputError(
            f"period {period!r} leaves no room for a repeat in seq_len {seq_len}. Use at most "
            f"{room - 1}, or raise seq_len."
        )
    if bounds[1] > n_ordinary:
        raise InputError(
            f"period {period!r} needs more distinct tokens than the model's {n_ordinary} ordinary "
            "ones. Lower it."
        )
    return int(bounds[0]), int(bounds[1])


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
