"""Scoring heads: against other ways to do it, attached to a forward pass, and at scale."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import transformers

import circuit_probe as cp
from benchmarks.support import peers
from benchmarks.support.harness import Work, judge, matmul_rate, memory, race, show

SCORES = ["previous_token", "duplicate_token", "induction"]


def toy() -> None:
    _compare("toy", 32, 101, rounds=21, cache=12, expert=1.25)


def short() -> None:
    _compare("gpt2", 16, 101, rounds=7, cache=2.5, expert=1.3, limit=0.8)


def long() -> None:
    tokens = _compare("gpt2", 2, 1023, rounds=5, cache=3.5, expert=1.5)
    ours, theirs = (memory(side, name, "gpt2", tokens) for name in ("ours", "run_with_cache"))
    print(f"  ours: {ours}\n  run_with_cache: {theirs}")
    judge("share of run_with_cache's peak memory", ours.peak / theirs.peak, at_most=0.2)
    print(f"  share of the memory that the work adds: {ours.added / theirs.added:.3g}")


def attached() -> None:
    model = peers.our_model("gpt2")

    def watched(tokens: peers.Tokens) -> None:
        scores = cp.HeadScores()
        with cp.attach(model, scores):
            model(tokens)
        scores.table()

    for shape in ((16, 101), (2, 1023)):
        print(f"HeadScores attached to a GPT-2 forward pass, {shape[0]} × {shape[1]}")
        tokens = cp.repeated_tokens(model, n_sequences=shape[0], seq_len=shape[1])
        seconds, _ = race(
            {"plain": partial(model, tokens), "attached": partial(watched, tokens)}, 11
        )
        show(seconds)
        judge("time against the plain pass", seconds["attached"] / seconds["plain"], at_most=1.1)


def scaling() -> None:
    print("Ten times the prompts on GPT-2: 200 × 101 against 20 × 101")
    many = cp.repeated_tokens(peers.our_model("gpt2"), n_sequences=200)
    sets = {"20": many[:20], "200": many}
    seconds, _ = race({name: side("ours", "gpt2", tokens) for name, tokens in sets.items()}, 3)
    show(seconds)
    judge("time", seconds["200"] / seconds["20"], at_most=11)
    few, more = (memory(side, "ours", "gpt2", tokens) for tokens in sets.values())
    judge("peak memory", more.peak / few.peak, at_most=1.1)


def side(name: str, model: str, tokens: peers.Tokens) -> Work:
    if name == "ours":
        ours = peers.our_model(model)
        return lambda: torch.tensor(cp.score_heads(ours, tokens)[SCORES].to_numpy()).float()
    if name == "output_attentions":
        eager = transformers.AutoModelForCausalLM.from_pretrained(
            model, attn_implementation="eager"
        )
        return partial(peers.output_attentions, eager, tokens)
    return partial(getattr(peers, name), peers.lens_model(model), tokens)


def _compare(
    model: str, batch: int, n: int, *, rounds: int, cache: float, expert: float, limit: float = 0
) -> peers.Tokens:
    print(f"Scoring {model}, {batch} × {n}, against a {type(peers.lens_model(model)).__name__}")
    tokens = cp.repeated_tokens(peers.our_model(model), n_sequences=batch, seq_len=n)
    names = ["ours", "run_with_cache", "expert_hooks"] + ["output_attentions"] * (model != "toy")
    seconds, results = race({name: side(name, model, tokens) for name in names}, rounds)
    for result in results.values():
        torch.testing.assert_close(result, results["ours"], atol=1e-4, rtol=0)
    show(seconds)
    judge(
        "speed against run_with_cache", seconds["run_with_cache"] / seconds["ours"], at_least=cache
    )
    judge("speed against expert hooks", seconds["expert_hooks"] / seconds["ours"], at_least=expert)
    least = _operations(peers.lens_model(model).cfg, batch, n) / matmul_rate()
    share = least / seconds["ours"]
    what = f"share of the limit at {matmul_rate() / 1e9:.0f} GFLOP/s"
    if limit:
        judge(what, share, at_least=limit)
    else:
        print(f"  {what}: {share:.3g}")
    print(f"  expert hooks' share of the limit: {least / seconds['expert_hooks']:.3g}")
    return tokens


def _operations(cfg: Any, batch: int, n: int) -> float:
    """Whole layers but the last, where only queries, keys and their causal products are needed."""
    d, mlp = cfg.d_model, 0 if cfg.attn_only else cfg.d_mlp
    whole = 2 * n * d * (4 * d + 2 * mlp) + 2 * n * n * d
    return batch * ((cfg.n_layers - 1) * whole + 4 * n * d * d + n * n * d)
