"""Choosing how to steer, and comparing two models, on SmolLM2-135M-Instruct and on GPT-2."""

from __future__ import annotations

import re
from functools import partial

import numpy as np
import torch
from transformers import AutoTokenizer

import circuit_probe as cp
from benchmarks.support import contrasts
from benchmarks.support.contrasts import chats
from benchmarks.support.harness import Work, judge, memory, race, show
from circuit_probe.analyses.directions.trials import Trial, write_replies
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.models.loading.live import take
from circuit_probe.progress import Bar

BASE, CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = re.compile(r"once upon a|there (once )?(was|lived) an? ", re.IGNORECASE)
"""How a reply is known to be a story, with no use of `shift`."""


def stories() -> None:
    """The contrast on which the limits of fluency were chosen."""
    print("Story requests against questions")
    model = cp.load(CHAT)
    sets = {"story": chats(contrasts.STORIES), "plain": chats(contrasts.QUESTIONS)}
    print(steering := cp.find_steering(model, sets), steering.trials.round(2), sep="\n")
    fresh = cp.generate(model, chats(contrasts.FRESH_QUESTIONS), steering.edit, max_new_tokens=16)
    print(*map(repr, fresh["text_edited"]), sep="\n")
    shares = {
        name: fresh[name].map(STORY.search).notna().mean() for name in ("text", "text_edited")
    }
    judge("fresh questions that get a story, with no edit", shares["text"], at_most=0.05)
    judge("with the edit", shares["text_edited"], at_least=0.6)


def other_contrasts() -> None:
    questions = chats(contrasts.QUESTIONS[:24])
    for name, sets in (
        (CHAT, {"poem": chats(contrasts.POEMS[::3] + contrasts.POEMS[1::3]), "plain": questions}),
        (CHAT, {"French": chats(contrasts.IN_FRENCH[:24]), "English": questions}),
        ("gpt2", {"praise": contrasts.PRAISE, "blame": contrasts.BLAME}),
    ):
        print(cp.find_steering(name, sets), flush=True)


def steering_grid() -> None:
    print("24 trials on 8 questions, 16 tokens each")
    model, questions = cp.load(CHAT), chats(contrasts.QUESTIONS[:8])
    tokenizer, draw = AutoTokenizer.from_pretrained(CHAT), np.random.default_rng(0)
    tokenizer.padding_side = "left"
    batch = tokenizer.apply_chat_template(
        questions, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    trials = [
        Trial(layer, 3 * draw.normal(size=model.config.hidden_size).astype(np.float32))
        for layer in range(12, 30, 3)
        for _ in range(4)
    ]

    def loop() -> list[list[list[int]]]:
        replies = []
        for trial in trials:

            def add(module: object, args: tuple[torch.Tensor], trial: Trial = trial) -> None:
                args[0][:, -1] += torch.from_numpy(trial.vector)

            with model.model.layers[trial.layer].register_forward_pre_hook(add):
                ids = model.generate(**batch, max_new_tokens=16, do_sample=False)
            new = ids[:, batch["input_ids"].shape[1] :].tolist()
            replies.append([[i for i in row if i != tokenizer.eos_token_id] for row in new])
        return replies

    def stacked() -> list[list[list[int]]]:
        return in_session(
            take(model),
            Options(),
            lambda run: write_replies(
                run, run.own_prompts(questions), trials, 16, Bar("Trials", None)
            ),
        )

    seconds, replies = race({"loop": loop, "stacked": stacked}, rounds=1, warm_up=False)
    show(seconds)
    same = [
        a == b for x, y in zip(*replies.values(), strict=True) for a, b in zip(x, y, strict=True)
    ]
    judge("share of replies that are the same", np.mean(same), at_least=0.99)
    judge("times as fast as the loop", seconds["loop"] / seconds["stacked"], at_least=3)


def two_models() -> None:
    print("The tokens of two models, on 16 prompts of 64")
    base, tuned = cp.load(BASE), cp.load(CHAT)
    ids = _ids(16)
    sides = {
        "two forward passes": lambda: [x(ids, use_cache=False).logits.shape for x in (base, tuned)],
        "compare_models": partial(cp.compare_models, base, tuned, ids, site=None),
    }
    show(seconds := race(sides, rounds=3)[0])
    judge("of their time", seconds["compare_models"] / seconds["two forward passes"], at_most=1.2)
    few, many = (memory(_comparing, n).added for n in (32, 128))
    judge(f"memory added by 4 times the prompts, over {few:.2f} GB", many / few, at_most=1.1)


def _ids(n_prompts: int) -> torch.Tensor:
    return torch.randint(100, 40_000, (n_prompts, 64), generator=torch.Generator().manual_seed(0))


def _comparing(n_prompts: int) -> Work:
    models = cp.load(BASE), cp.load(CHAT)
    cp.compare_models(*models, _ids(1), site=None)  # It maps the weights into memory.
    return partial(cp.compare_models, *models, _ids(n_prompts), site=None)
