"""Pairs that each have a long start of their own, which is run once and then read from a cache."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_ids, tiny
from plain_hooks import layers_of, skipped_starts

import circuit_probe as cp
from circuit_probe.analyses.patching import shared_start

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

STARTS = random_ids(4, 12).clamp(min=1).tolist()  # Longer than the sliding windows.
CLEAN = [x + y for x, y in zip(STARTS, ([1, 2, 3], [4, 5, 6, 7], [8, 9], [3, 4, 5]), strict=True)]
CORRUPT = [[*x[:at], 50, *x[at + 1 :]] for x, at in zip(CLEAN, (12, 13, 13, 12), strict=True)]
TASK = cp.Task(CLEAN, CORRUPT, [20, 21, 22, 23], [24, 25, 26, 27])
REPLIES = cp.Task(CLEAN, CORRUPT, [[20, 21]] * 4, [[22, 23, 24]] * 4, long_answers="all")


def plain_change(model, pair, layer, position):
    """Of the logit difference, when the corrupt prompt gets the clean stream at one token."""
    kept = []

    def put(_, inputs):
        kept.append(inputs[0].clone())
        kept[-1][:, position] = kept[0][:, position]
        return kept[-1], *inputs[1:]

    def difference(prompt):
        logits = model(torch.tensor([prompt]), use_cache=False).logits[0, -1]
        return (logits[20 + pair] - logits[24 + pair]).item()

    with layers_of(model)[layer].register_forward_pre_hook(put):
        patched = [difference(prompts[pair]) for prompts in (CLEAN, CORRUPT)][1]
    return patched - difference(CORRUPT[pair])


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "mistral", "gemma2"])
def test_patches_equal_plain_hooks(family, monkeypatch):
    model, skipped = tiny(family), skipped_starts(monkeypatch)
    table = cp.patch(model, TASK, "residual", by_position=[3, 12, 13, -1], by_prompt=True)
    assert skipped == [12]
    rows = table[["prompt_index", "layer", "position"]].to_numpy().tolist()
    expected = [plain_change(model, *row) for row in rows]
    gap = table.attrs["clean"] - table.attrs["corrupt"]
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(table["effect"] * gap, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("task", [TASK, REPLIES], ids=["tokens", "replies"])
def test_every_analysis_gives_what_it_does_on_whole_prompts(task, monkeypatch):
    model, skipped = tiny("mistral"), skipped_starts(monkeypatch)
    edges = ["embed->L0H1.v", "L0H1->L1H2.k", "embed->L1H2.v", "L1H2->logits", "L0H1->logits"]

    def tables():
        return [
            cp.evaluate(model, task, batch_size=2),
            cp.patch(model, task, direction="noise"),
            cp.patch(model, task, "mlp", method="integrated", by_position=[3, 12, -1]),
            cp.patch_paths(model, task, "L1H2.k"),
            cp.score_edges(model, task).sort_values(["source", "target"], ignore_index=True),
            cp.score_edges(model, task, method="exact", only=edges),
            cp.evaluate_circuit(model, task, edges),
        ]

    found = tables()
    assert set(skipped) == {12, 13}
    skipped.clear()
    monkeypatch.setattr(shared_start, "_SHORTEST", 99)
    for ours, whole in zip(found, tables(), strict=True):
        pd.testing.assert_frame_equal(ours, whole, atol=1e-3, rtol=1e-3)
    assert set(skipped) == {0}


def test_a_start_is_not_skipped_where_a_cache_gives_other_logits(monkeypatch):
    model, skipped = tiny("llama"), skipped_starts(monkeypatch)
    expected = cp.patch(model, TASK)
    monkeypatch.setattr(shared_start.AfterStart, "_with_cache", lambda _, f, a, k: f(*a, **k))
    pd.testing.assert_frame_equal(cp.patch(tiny("llama"), TASK), expected, atol=1e-3, rtol=1e-3)
    assert skipped == [12, 0]


def test_twins_may_differ_only_in_their_last_token(monkeypatch):
    model, skipped = tiny("mistral"), skipped_starts(monkeypatch)
    task = cp.Task(STARTS, [[*x[:-1], x[-1] % 50 + 1] for x in STARTS], [20] * 4, [21] * 4)
    found = cp.patch(model, task)
    monkeypatch.setattr(shared_start, "_SHORTEST", 99)
    pd.testing.assert_frame_equal(found, cp.patch(model, task), atol=1e-3, rtol=1e-3)
    assert skipped == [11, 0]


def test_a_batchs_cache_goes_with_it_and_does_not_wait_for_the_collector(monkeypatch):
    caches, alive, real = [], [], shared_start.AfterStart.__init__

    def spy(session, *arguments):
        alive.append(sum(cache() is not None for cache in caches))
        real(session, *arguments)
        caches.append(weakref.ref(session._cache))

    monkeypatch.setattr(shared_start.AfterStart, "__init__", spy)
    gc.disable()
    try:
        cp.patch(tiny("llama"), TASK, batch_size=1)
    finally:
        gc.enable()
    assert alive == [0] * 5  # The check's, and each pair's.
