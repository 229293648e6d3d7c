"""Patching every head on a chat model's whole replies: against plain hooks, and at scale."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor

import circuit_probe as cp
from benchmarks.support import peers
from benchmarks.support.harness import Work, judge, memory, race, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CAPITALS = {"France": "Paris", "Spain": "Madrid", "Italy": "Rome", "Japan": "Tokyo"}
_SAMPLED = [(layer, layer % 9) for layer in range(0, 30, 3)]
"""Every head costs a plain loop the same, so it runs these, and its time is scaled to all 270."""
_SOME_LAYERS = [5, 15, 25]


def chats(system: str | None = None, repeats: int = 1, rivals: bool = True) -> cp.Task:
    """Four questions, whose replies have 8 tokens times `repeats`."""
    start = [{"role": "system", "content": system}] if system else []
    asked = [
        [*start, {"role": "user", "content": f"What is the capital of {country}?"}]
        for country in _CAPITALS
    ]
    replies = [f"The capital of {x} is {city}.\n" * repeats for x, city in _CAPITALS.items()]
    return cp.Task(asked, asked[::-1], replies, replies[::-1] if rivals else None)


def replies() -> None:
    model = peers.our_model(MODEL)
    for rivals in (True, False):
        task = chats(rivals=rivals)
        print(f"Every head of {MODEL}, on 4 replies of 8 tokens, by {task.metric}")
        cp.patch(model, task, only=29), _tokenizer()  # A warm-up.
        sides = {"ours": partial(cp.patch, model, task), "plain": partial(_plain, model, task)}
        sides["plain, pair by pair"] = partial(_plain, model, task[:1])
        seconds, results = race(sides, 1, False)
        found = results["ours"].set_index(["layer", "head"])["effect"][_SAMPLED]
        torch.testing.assert_close(torch.tensor(found.values), results["plain"], atol=1e-4, rtol=0)
        scale = (270 + 2) / (len(_SAMPLED) + 2)
        seconds["plain"] *= scale
        seconds["plain, pair by pair"] *= scale * len(task)
        show(seconds)
        judge("speed against plain hooks", seconds["plain"] / seconds["ours"], at_least=10)


def long_chats() -> None:
    print(f"The heads of three layers of {MODEL}, as the chats grow")
    sizes = {"usual": (0, 1), "long system prompt": (200, 1), "long reply": (0, 10)}
    scaling_side(0, 1)()
    seconds, _ = race({name: scaling_side(*size) for name, size in sizes.items()}, 1, False)
    show(seconds)
    ratios = {name: value / seconds["usual"] for name, value in seconds.items()}
    judge("time with a system prompt of 200 tokens", ratios["long system prompt"], at_most=2)
    judge("time with ten times the reply", ratios["long reply"], at_most=12)
    few, more = (memory(scaling_side, 0, repeats) for repeats in (1, 10))
    judge(f"peak memory with it ({more.peak:.2f} GB)", more.peak / few.peak, at_most=2)


def scaling_side(n_system: int, repeats: int) -> Work:
    task = chats("Be brief and kind. " * (n_system // 5), repeats)
    return partial(cp.patch, peers.our_model(MODEL), task, only=_SOME_LAYERS)


@cache
def _tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def _plain(model: Any, task: cp.Task) -> Tensor:
    """One batch of every prompt with each of its answers, and a forward pass for each head."""
    tokenizer, answers = _tokenizer(), task.answers + (task.wrong or [])
    replies = torch.tensor([tokenizer.encode(row[0]) for row in answers])
    projections = [layer.self_attn.o_proj for layer in model.model.layers]

    def followed(side: list[Any]) -> Tensor:
        ids = tokenizer.apply_chat_template(side, add_generation_prompt=True, return_dict=True)
        return torch.cat([torch.tensor(ids["input_ids"] * (len(answers) // len(task))), replies], 1)

    def metric(tokens: Tensor) -> Tensor:
        logits = model(tokens, use_cache=False).logits[:, -9:-1]
        each = logits.log_softmax(2).gather(2, replies[..., None]).double()
        return each[: len(task)].sum() - each[len(task) :].sum()

    def put(layer: int, head: int, _: Any, inputs: tuple[Tensor]) -> None:
        inputs[0].unflatten(2, (9, -1))[:, :, head] = kept[layer].unflatten(2, (9, -1))[:, :, head]

    kept: list[Tensor] = []
    hooks = [x.register_forward_pre_hook(lambda _, z: kept.append(z[0])) for x in projections]
    high, corrupt, found = metric(followed(task.clean)), followed(task.corrupt), []
    for hook in hooks:
        hook.remove()
    low = metric(corrupt)
    for layer, head in _SAMPLED:
        with projections[layer].register_forward_pre_hook(partial(put, layer, head)):
            found.append((metric(corrupt) - low) / (high - low))
    return torch.stack(found)
