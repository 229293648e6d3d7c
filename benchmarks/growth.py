"""Long prompts in which nearly every key is a target, under a cap on memory."""

from __future__ import annotations

import resource
from functools import partial
from typing import Any

import psutil
import torch
import transformers

import circuit_probe as cp
from benchmarks.support.harness import Work, judge, memory, race, show

LENGTH, HEADS, D_HEAD, LAYERS = 5120, 8, 32, 2
CAP = 2**29
"""Bytes on top of the loaded model. One layer's whole pattern would take 0.84 GB."""

KINDS = {"random repeats": 2000, "numbers": 11, "one token": 1}
"""How many tokens a prompt is drawn from."""


def _scoring(kind: str) -> Work:
    torch.manual_seed(0)
    sizes = {"hidden_size": HEADS * D_HEAD, "num_attention_heads": HEADS, "intermediate_size": 512}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=2000, num_hidden_layers=LAYERS, max_position_embeddings=LENGTH
    )
    ids = torch.randint(KINDS[kind], (LENGTH,))
    return partial(cp.score_heads, transformers.LlamaForCausalLM(config), ids)


def _capped(kind: str) -> Work:
    """The same work, warmed up, in a process that may not grow by more than `CAP`."""
    work: Any = _scoring(kind)
    work.func(work.args[0], work.args[1][:512])
    limit = psutil.Process().memory_info().data + CAP
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    return work


def _patterns_by_block() -> None:
    """The least that dense targets can cost: every pattern, a block of queries at a time."""
    q, k = torch.randn(2, HEADS, LENGTH, D_HEAD)
    for _ in range(LAYERS):
        for stop in range(128, LENGTH + 1, 128):
            future = torch.ones(128, stop, dtype=torch.bool).triu(stop - 127)
            (q[:, stop - 128 : stop] @ k[:, :stop].mT).masked_fill_(future, -torch.inf).softmax(-1)


def growth() -> None:
    print(f"One prompt of {LENGTH:,} tokens, on {LAYERS} layers of {HEADS} heads")
    sides = {kind: _scoring(kind) for kind in KINDS} | {"patterns by block": _patterns_by_block}
    seconds, _ = race(sides, 3)
    show(seconds)
    plain = seconds["random repeats"] + seconds["patterns by block"]
    for kind in list(KINDS)[1:]:
        judge(f"{kind}, over repeats plus patterns by block", seconds[kind] / plain, at_most=2)
        judge(f"{kind}, GB added", memory(_capped, kind).added, at_most=0.3)
