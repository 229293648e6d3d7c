"""Reading GPT-2's weights, and finding its circuit."""

from __future__ import annotations

import tempfile
from functools import partial

import torch

import circuit_probe as cp
from benchmarks.support import peers
from benchmarks.support.harness import Work, judge, memory, race, show


def composition() -> None:
    print("All Q-, K- and V-composition scores of GPT-2")
    names = ("ours", "ours with induction terms", "all_composition_scores")
    seconds, results = race({name: composition_side(name) for name in names}, 3)
    for kind, theirs in zip("QKV", results[names[2]], strict=True):
        rows = results["ours"][results["ours"]["kind"] == kind]
        index = tuple(rows[c].tolist() for c in ("source_layer", "source_head", "layer", "head"))
        expected = getattr(theirs, "scores", theirs)[index]
        torch.testing.assert_close(
            torch.tensor(rows["score"].tolist()), expected, atol=1e-4, rtol=0
        )
    show(seconds)
    peaks = {name: memory(composition_side, name).peak for name in names}
    for name, target in zip(names[:2], (15, 8), strict=True):
        judge(f"{name}: speed", seconds[names[2]] / seconds[name], at_least=target)
        what = f"{name}: share of peak memory ({peaks[name]:.2f} of {peaks[names[2]]:.2f} GB)"
        judge(what, peaks[name] / peaks[names[2]], at_most=0.2)


def composition_side(name: str) -> Work:
    if name.startswith("ours"):
        return partial(
            cp.composition_scores, peers.our_model("gpt2"), induction_term=name != "ours"
        )
    model = peers.lens_model("gpt2")
    if not peers.CLASSIC and not model.compatibility_mode:
        model.enable_compatibility_mode(disable_warnings=True)  # Folds the weights, as ours does.
    return lambda: [model.all_composition_scores(kind) for kind in "QKV"]


def trigrams() -> None:
    print("The skip-trigrams of one GPT-2 head, over all 50,257 sources")
    embedding, weight = torch.randn(50257, 768), torch.randn(768, 64)
    tile = torch.empty(1024, 1024)

    def bare_products() -> None:
        """Four projections, then the QK and OV matrices, a tile at a time into one buffer."""
        for _ in range(2):
            left, right = embedding @ weight, embedding @ weight
            for rows in left.split(1024):
                for columns in right.split(1024):
                    out = tile.view(-1)[: len(rows) * len(columns)].view(len(rows), -1)
                    torch.mm(rows, columns.T, out=out)

    seconds, _ = race({"ours": trigram_side(), "bare products": bare_products}, 3)
    show(seconds)
    judge("time against the bare products", seconds["ours"] / seconds["bare products"], at_most=2)
    judge("peak memory in GB", memory(trigram_side).peak, at_most=2)


def trigram_side() -> Work:
    return partial(cp.skip_trigrams, peers.our_model("gpt2"), "L0H1")


def discovery() -> None:
    print("find_induction_circuit on GPT-2, against a plain forward pass of 32 × 101")
    model = peers.our_model("gpt2")
    sides = {
        "search": partial(cp.find_induction_circuit, model),
        "forward pass": partial(model, cp.repeated_tokens(model), use_cache=False),
    }
    with tempfile.TemporaryDirectory() as folder:
        sides["report"] = partial(cp.report, model, f"{folder}/report.html")
        seconds, _ = race(sides, 2)
    show(seconds)
    judge("forward passes", seconds["search"] / seconds["forward pass"], at_most=12)
    judge("the report, against its search", seconds["report"] / seconds["search"], at_most=1.3)
