"""Turning the `prompts` argument and its options into ids for one model."""

from __future__ import annotations

from typing import Any

from circuit_probe.data.batches import Prompts
from circuit_probe.data.prompts import read_prompts
from circuit_probe.data.repeats import Period, random_repeats
from circuit_probe.errors import InputError
from circuit_probe.models.base import Adapter


def prompts_for(
    adapter: Adapter,
    prompts: Any,
    *,
    prepend_bos: bool = True,
    truncate: bool = False,
    n_sequences: int | None = None,
    seq_len: int | None = None,
    period: Period = None,
    seed: int = 0,
) -> Prompts:
    """`None` means repeated random tokens, which the last four options describe."""
    vocabulary, n_ctx = adapter.vocabulary, adapter.n_ctx
    options = {"n_sequences": n_sequences, "seq_len": seq_len, "period": period}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if prompts is None:
        return random_repeats(vocabulary, n_ctx, seed=seed, prepend_bos=prepend_bos, **given)
    if given:
        raise InputError(
            f"{next(iter(given))} describes repeated random tokens, so it has no effect on your "
            "own prompts. Leave out one or the other."
        )
    return read_prompts(prompts, vocabulary, n_ctx, prepend_bos=prepend_bos, truncate=truncate)


def one_prompt(adapter: Adapter, prompt: Any, *, prepend_bos: bool, truncate: bool) -> Prompts:
    prompts = read_prompts(
        prompt, adapter.vocabulary, adapter.n_ctx, prepend_bos=prepend_bos, truncate=truncate
    )
    if len(prompts) != 1:
        raise InputError(f"This takes one prompt, and was given {len(prompts)}.")
    return prompts
