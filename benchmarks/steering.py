"""Generating with an edit, and recording, against the code that a user would otherwise write."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

import circuit_probe as cp
from benchmarks.support import peers
from benchmarks.support.harness import Work, judge, memory, race, show

_LAYER, _NEW_TOKENS = 6, 32
_PROMPT = "When John and Mary went to the shops, John gave the bag to"


class _StopEarly(Exception):
    pass


def generating() -> None:
    import nnsight

    print(f"GPT-2 writes {_NEW_TOKENS} tokens, with a vector added to layer {_LAYER}'s stream")
    model, lens = peers.our_model("gpt2"), peers.lens_model("gpt2")
    traced = nnsight.TransformersModel(
        "openai-community/gpt2", task="text-generation", dispatch=True
    )
    tokens = lens.to_tokens(_PROMPT)
    vector = torch.randn(768, generator=torch.Generator().manual_seed(0))
    edit, n = cp.Edit(f"L{_LAYER}", add=vector), tokens.shape[1]
    greedy = {"max_new_tokens": _NEW_TOKENS, "do_sample": False}
    options = greedy | {"attention_mask": torch.ones_like(tokens), "pad_token_id": 50256}

    def ours() -> Tensor:
        with cp.edited(model, edit):
            return model.generate(tokens, **options)

    def transformer_lens() -> Tensor:
        with lens.hooks([(f"blocks.{_LAYER}.hook_resid_pre", lambda x, hook: x + vector)]):
            return lens.generate(tokens, verbose=False, **greedy)

    def with_nnsight() -> Tensor:
        with traced.generate(tokens, pad_token_id=50256, **greedy) as tracer:
            for _ in tracer.iter[:_NEW_TOKENS]:
                traced.transformer.h[_LAYER].input = traced.transformer.h[_LAYER].input + vector
            written = tracer.result.save()
        return written

    sides: dict[str, Work] = {
        "its own generate": lambda: model.generate(tokens, **options),
        "cp.edited": ours,
        "cp.generate, both texts": lambda: cp.generate(model, tokens, edit),
        "TransformerLens": transformer_lens,
        "nnsight": with_nnsight,
    }
    seconds, results = race(sides, 7)
    steered = results["cp.generate, both texts"]["text_edited_ids"].item()
    assert results["its own generate"].shape[1] == n + len(steered) == n + _NEW_TOKENS
    assert all(results[k][0, n:].tolist() == steered for k in ("cp.edited", *list(sides)[3:]))
    show(seconds)
    own = seconds["its own generate"]
    judge("cp.edited, against its own", seconds["cp.edited"] / own, at_most=1.05)
    judge("cp.generate, for each text", seconds["cp.generate, both texts"] / 2 / own, at_most=1.05)
    for peer in ("TransformerLens", "nnsight"):
        judge(f"cp.edited, against {peer}", seconds["cp.edited"] / seconds[peer], at_most=1)


def recording() -> None:
    print(f"Recording GPT-2's layer {_LAYER} on 64 prompts of 128 tokens")
    model, lens, name = (
        peers.our_model("gpt2"),
        peers.lens_model("gpt2"),
        f"blocks.{_LAYER}.hook_resid_pre",
    )
    tokens = torch.randint(50_000, (64, 128), generator=torch.Generator().manual_seed(0))

    def by_hand() -> Tensor:
        kept = []

        def keep(module: torch.nn.Module, args: tuple[Tensor, ...]) -> None:
            kept.append(args[0].flatten(0, 1))
            raise _StopEarly

        with model.transformer.h[_LAYER].register_forward_pre_hook(keep):
            for batch in tokens.split(8):
                with suppress(_StopEarly):
                    model(batch, use_cache=False)
        return torch.cat(kept)

    def run_with_cache() -> Tensor:
        caches = (lens.run_with_cache(batch, names_filter=name)[1] for batch in tokens.split(8))
        return torch.cat([cache[name].flatten(0, 1) for cache in caches])

    ours = lambda: cp.record(model, tokens, f"L{_LAYER}")[f"L{_LAYER}"]  # noqa: E731
    seconds, results = race({"ours": ours, "hooks": by_hand, "run_with_cache": run_with_cache}, 2)
    torch.testing.assert_close(results["ours"], results["hooks"], atol=1e-2, rtol=1e-3)
    show(seconds)
    judge(
        "times as fast as run_with_cache", seconds["run_with_cache"] / seconds["ours"], at_least=2
    )
    judge("against hooks that stop there", seconds["ours"] / seconds["hooks"], at_most=1.05)


def streaming() -> None:
    print("Recording toy-2l's stream to a folder: 20,000 prompts of 64 tokens against 2,000")
    sizes = {"few": 2_000, "many": 20_000}
    seconds, _ = race({name: _to_folder(n) for name, n in sizes.items()}, 1, warm_up=False)
    few, many = (memory(_to_folder, n) for n in sizes.values())
    show(seconds)
    judge("time", seconds["many"] / seconds["few"], at_most=11)
    judge(f"peak memory ({many})", many.peak / few.peak, at_most=1.2)


def _to_folder(n_prompts: int) -> Work:
    def prompts() -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(0)
        for _ in range(n_prompts):
            yield torch.randint(1, 1000, (64,), generator=generator).tolist()

    def work(model: torch.nn.Module) -> None:
        with tempfile.TemporaryDirectory() as folder:
            cp.record(model, prompts(), "L1", out=folder)

    model = cp.load("toy-2l")
    cp.record(model, [1, 2, 3], "L1")
    return partial(work, model)
