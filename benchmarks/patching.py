"""Patching and edge scores: against TransformerLens, against plain forward passes, and at scale."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformer_lens import patching

import circuit_probe as cp
from benchmarks.support import peers
from benchmarks.support.harness import Work, judge, memory, race, show

# From TransformerLens's notebooks: four sentences, each with its last subject either way round.
_SENTENCES = [
    ("When John and Mary went to the shops,{} gave the bag to", " John", " Mary"),
    ("When Tom and James went to the park,{} gave the ball to", " James", " Tom"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Sid", " Dan"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Amy", " Martin"),
]
_ROWS = [(s.format(a), s.format(b), b, a) for s, *two in _SENTENCES for a, b in (two, two[::-1])]
TASK = cp.Task(*map(list, zip(*_ROWS, strict=True)))


def patches() -> None:
    ours, lens = peers.our_model("gpt2"), peers.lens_model("gpt2")
    print(f"Patching GPT-2 on eight prompts, against a {type(lens).__name__}")
    for what, options, theirs, target in (
        ("every head's output", {}, patching.get_act_patch_attn_head_out_all_pos, 15),
        (
            "the stream by position",
            {"site": "residual", "by_position": True},
            patching.get_act_patch_resid_pre,
            45,
        ),
    ):
        ours_side = partial(cp.patch, ours, TASK, **options)
        # TransformerLens takes a minute, so it runs once, between two runs of ours.
        before, results = race({"ours": ours_side}, 1)
        seconds, expected = race({"TransformerLens": partial(_lens_patch, lens, theirs)}, 1, False)
        seconds["ours"] = (before["ours"] + race({"ours": ours_side}, 1, False)[0]["ours"]) / 2
        _agree(results["ours"], expected["TransformerLens"])
        show(seconds)
        judge(what, seconds["TransformerLens"] / seconds["ours"], at_least=target)


def gradients() -> None:
    ours, lens = peers.our_model("gpt2"), peers.lens_model("gpt2")
    print(f"Gradients on GPT-2 and eight prompts, against a {type(lens).__name__}")
    sides = {
        "forward pass": partial(ours, lens.to_tokens(TASK.clean), use_cache=False),
        "all edges, integrated": partial(cp.score_edges, ours, TASK),
        "all edges, gradient": partial(cp.score_edges, ours, TASK, method="gradient"),
        "heads, gradient": partial(cp.patch, ours, TASK, method="gradient"),
        "attribution patching": partial(_lens_attribution, lens),
    }
    seconds, results = race(sides, 5)
    _agree(results["heads, gradient"], results["attribution patching"])
    show(seconds)
    passes = seconds["all edges, integrated"] / seconds["forward pass"]
    judge("all edges by integrated gradients, in forward passes", passes, at_most=10)
    ratio = seconds["attribution patching"] / seconds["heads, gradient"]
    print(f"  speed of heads by gradient, against attribution patching: {ratio:.3g}")


def edges() -> None:
    """TransformerLens 4.5 scores each edge at each position, by the gradient in the corrupt run."""
    if peers.CLASSIC:
        print("This transformer-lens has no edge scores.")
        return
    from transformer_lens.tools.analysis import attribution_patching

    ours, lens = peers.our_model("gpt2"), peers.lens_model("gpt2")
    print("Every edge of GPT-2 on one pair, against TransformerLens's attribution_patch")
    clean, corrupt, difference = _lens_metric(lens, TASK[0])
    config = attribution_patching.EdgeAttributionConfig(granularity="edge")

    @torch.enable_grad()
    def theirs() -> Any:
        return attribution_patching.attribution_patch(lens, clean, corrupt, difference, config)

    # One step of the integral is the gradient in the corrupt run.
    seconds, results = race({"ours": partial(cp.score_edges, ours, TASK[0], steps=1)}, 3)
    slow, expected = race({"TransformerLens": theirs}, 1, False)
    table = results["ours"]
    into_logits = sum(
        score
        for (source, target), score in expected["TransformerLens"].edge_scores.items()
        if (source.layer, source.head, target.kind) == (9, 9, "logits")
    )
    found = table.set_index(["source", "target"])["effect"]["L9H9", "logits"]
    gap = table.attrs["clean"] - table.attrs["corrupt"]
    torch.testing.assert_close(float(found), into_logits / gap, atol=1e-3, rtol=0)
    show(seconds | slow)
    print(f"  speed against TransformerLens: {slow['TransformerLens'] / seconds['ours']:.3g}")


def pairs() -> None:
    for name in ("patch", "score_edges"):
        print(f"Ten times the pairs, for {name} on GPT-2: 320 of ioi against 32")
        seconds, _ = race({str(n): scaling_side(name, n) for n in (32, 320)}, 1, False)
        show(seconds)
        judge("time", seconds["320"] / seconds["32"], at_most=11)
        few, more = (memory(scaling_side, name, n) for n in (32, 320))
        judge(f"peak memory ({more.peak:.2f} GB)", more.peak / few.peak, at_most=1.2)


def scaling_side(name: str, n: int) -> Work:
    model = peers.our_model("gpt2")
    options = {"only": ["L5H5", "L9H9"]} if name == "patch" else {"steps": 2}
    return partial(getattr(cp, name), model, cp.make_task("ioi", model, n=n), **options)


def other_models() -> None:
    for name in ("EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M"):
        model = peers.our_model(name)
        task = cp.make_task("ioi", model, n=8)
        print(f"{name}, on eight pairs of ioi")
        sides = {
            "forward pass": partial(model, torch.ones(8, 15).long(), use_cache=False),
            "all edges, integrated": partial(cp.score_edges, model, task),
        }
        seconds, results = race(sides, 1)
        slow, heads = race({"every head": partial(cp.patch, model, task)}, 1, False)
        show(seconds | slow)
        edges, table = results["all edges, integrated"], heads["every head"]
        best = table.loc[table["effect"].idxmax()]
        print(
            f"  {len(edges):,} edges; metric {edges.attrs['clean']:.2f} clean, "
            f"{edges.attrs['corrupt']:.2f} corrupt; best head {best['label']} {best['effect']:.2f}"
        )


def directions() -> None:
    model = peers.our_model("EleutherAI/pythia-70m")
    print("One direction for a verb's number, on pythia-70m and 128 pairs of agreement")
    task = cp.make_task("agreement", model, n=128)
    table = cp.find_directions(model, task, positions="subject").set_index("label")
    print(table[["effect", "effect_sem", "random"]].round(2).T.to_string())
    judge("held-out effect at the subject, in layer 1", table["effect"]["L1"], at_least=0.85)


def capitals() -> None:
    model = peers.our_model("gpt2")
    print("Where GPT-2 recalls a capital, on 64 pairs of different lengths")
    table = cp.patch(model, "capitals", "residual", by_position=["subject", "end"])
    effects = table.pivot(index="position", columns="layer", values="effect")
    print(effects.round(2).to_string())
    for layers, first, second in (
        (slice(1, 4), "subject", "end"),
        (slice(10, 11), "end", "subject"),
    ):
        lead = (effects.loc[first, layers] - effects.loc[second, layers]).min()
        judge(f"{first} over {second}, in layers {layers.start} to {layers.stop}", lead)


def neurons() -> None:
    model = peers.our_model("EleutherAI/pythia-70m")
    print("Fifty neurons of pythia-70m, on 128 pairs of agreement")
    task = cp.make_task("agreement", model, n=128)
    seconds, results = race({"find_neurons": partial(cp.find_neurons, model, task)}, 1, False)
    print(results["find_neurons"])
    show(seconds)
    checks = results["find_neurons"].checks.set_index("condition")["faithfulness"]
    judge("their held-out faithfulness", checks["circuit"], at_least=0.7)
    judge("that of all the others, in size", abs(checks["without_circuit"]), at_most=0.15)


def _lens_metric(
    lens: Any, task: cp.Task = TASK
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    ids = torch.tensor(
        [
            [lens.to_single_token(x[0]) for x in pair]
            for pair in zip(task.answers, task.wrong, strict=True)
        ]
    )

    def difference(logits: Tensor) -> Tensor:
        return -logits[:, -1].gather(1, ids).diff().mean()

    return lens.to_tokens(task.clean), lens.to_tokens(task.corrupt), difference


def _lens_patch(lens: Any, patcher: Any) -> Tensor:
    clean, corrupt, difference = _lens_metric(lens)
    logits, cache = lens.run_with_cache(clean)
    high, low = difference(logits), difference(lens(corrupt))
    return patcher(lens, corrupt, cache, lambda x: (difference(x) - low) / (high - low))


def _lens_attribution(lens: Any) -> Tensor:
    """Attribution patching with hooks: a cache of each run, and one of gradients."""
    clean, corrupt, difference = _lens_metric(lens)
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(lens.cfg.n_layers)]
    logits, cache = lens.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))
    kept: list[Tensor] = []
    with torch.enable_grad():
        hooks = [(name, lambda z, hook: kept.append(z) or z) for name in names]
        low = difference(lens.run_with_hooks(corrupt, fwd_hooks=hooks))
        found = torch.autograd.grad(low, kept)
    terms = [(cache[name] - z) * g for name, z, g in zip(names, kept, found, strict=True)]
    return torch.stack(terms).sum((1, 2, 4)) / (difference(logits) - low)


def _agree(table: Any, theirs: Tensor) -> None:
    found = torch.tensor(table["effect"].to_numpy()).float()
    torch.testing.assert_close(found, theirs.flatten(), atol=1e-3, rtol=0)
