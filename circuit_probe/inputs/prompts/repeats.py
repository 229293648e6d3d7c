"""Repeated random tokens: the prompts on which heads are scored by default."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from circuit_probe.errors import InputError, check_integer, is_integer
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

DEFAULT_SEQ_LEN = 101  # A BOS, and room for two blocks of 50 tokens.
MAX_RANDOM_TOKENS = 10**8  # 400 MB of ids.

Period = int | tuple[int, int] | None
"""The length of the repeated block, or an inclusive range to draw it from."""


def random_repeats(
    vocabulary: Vocabulary,
    n_ctx: int | None,
    *,
    n_sequences: int = 32,
    seq_len: int | None = None,
    period: Period = None,
    seed: int = 0,
    prepend_bos: bool | None = None,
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
    start = vocabulary.start(prepend_bos)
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
        **vocabulary.bos_settings(prepend_bos),
    }
    return Prompts(rows, random=True, settings=settings)


def period_bounds(period: Any) -> tuple[int, int]:
    """The shortest and longest block that `period` allows, whatever the model."""
    bounds = [period[0], period[-1]] if isinstance(period, range) and period else period
    bounds = [bounds, bounds] if is_integer(bounds) else bounds
    pair = isinstance(bounds, tuple | list) and len(bounds) == 2 and all(map(is_integer, bounds))
    if not pair or not 1 <= bounds[0] <= bounds[1]:
        raise InputError(f"period is {period!r}, but must be a positive integer or (low, high).")
    return int(bounds[0]), int(bounds[1])


def _period_range(period: Any, seq_len: int, room: int, n_ordinary: int) -> tuple[int, int]:
    """The shortest and longest block, for sequences with `room` tokens after their BOS."""
    if n_ordinary < 2:
        raise InputError(f"The vocabulary has {n_ordinary} ordinary tokens, too few to repeat.")
    if period is None:
        # It varies, or a head that looks a fixed distance back would pass for an induction head.
        high = min(max(2, (seq_len - 1) // 2), n_ordinary)
        return max(2, min((seq_len - 1) // 4, -(-high // 2))), high
    bounds = period_bounds(period)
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
    return bounds
