from itertools import cycle

import pandas as pd
import pytest
import torch
from builders import random_toy, tiny
from pairs import random_task

import circuit_probe as cp
from circuit_probe.models.hooks import fast_kernels as products

pytestmark = [
    pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="No oneDNN in this torch."),
    pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)"),
]

MODELS = {
    "toy": random_toy,
    "gpt2": lambda: tiny("gpt2"),
    "half llama": lambda: tiny("llama").bfloat16(),
    "gpt_oss": lambda: tiny("gpt_oss"),
}


def results(model):
    edges = cp.score_edges(model, random_task(), steps=2).set_index(["source", "target"])
    tables = [
        cp.ablate_heads(model, ["L0H0", "L1H1"], n_sequences=2, seq_len=13),
        edges.sort_index(),
    ]
    return [*tables, cp.composition_scores(model)]


@pytest.mark.parametrize("kind", MODELS)
def test_either_linear_kernel_gives_the_same_result(kind, monkeypatch):
    model, calls, kernel = MODELS[kind](), [], products._kernel
    expected = results(model)
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(products, "_is_faster", lambda *shape: True)
    monkeypatch.setattr(products, "_kernel", lambda *given: calls.append(1) or kernel(*given))
    for tables in zip(results(model), expected, strict=True):
        pd.testing.assert_frame_equal(*tables, atol=2e-5, rtol=1e-4)
    assert len(calls) > 10


def test_a_product_takes_matrices_laid_out_in_any_way(monkeypatch):
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(products, "_is_faster", lambda *shape: True)
    x = torch.randn(12, 12, generator=torch.Generator().manual_seed(0))
    views = [x[:6, :6].contiguous(), x[:6, :6].contiguous().T, x[::2, ::2], x[0, :6].expand(6, 6)]
    for left in views:
        for right in views:
            torch.testing.assert_close(products.product(left, right), left @ right)


def test_a_private_kernel_that_has_changed_is_not_used(monkeypatch):
    assert products._works.__wrapped__()
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, *_: x)
    assert not products._works.__wrapped__()


@pytest.mark.parametrize(("seconds", "wins"), [((2, 1), True), ((1, 2), False), ((1.1, 1), False)])
def test_only_a_clear_winner_of_the_race_is_used(monkeypatch, seconds, wins):
    def clock(work, number):
        return seconds[work.func is products._kernel]

    monkeypatch.setattr(products, "timeit", clock)
    assert products._race(4, 8, 8, False) is wins


def test_one_process_repeats_its_digits_however_the_races_go(monkeypatch):
    model, outcomes = tiny("llama"), cycle([True, False, True])
    expected = results(model)
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(products, "_onednn_wins", {})
    monkeypatch.setattr(products, "_race", lambda *kind: next(outcomes))
    for first, again, default in zip(results(model), results(model), expected, strict=True):
        pd.testing.assert_frame_equal(first, again, check_exact=True)
        pd.testing.assert_frame_equal(first, default, atol=2e-5, rtol=1e-4)
    assert set(products._onednn_wins.values()) == {True, False}


def test_of_two_threads_that_race_at_once_the_first_decides(monkeypatch):
    def overtaken(*kind):
        monkeypatch.setattr(products, "_race", lambda *kind: True)
        return not products._is_faster(*kind)

    monkeypatch.setattr(products, "_onednn_wins", {})
    monkeypatch.setattr(products, "_race", overtaken)
    assert products._is_faster(4, 8, 8, False)
