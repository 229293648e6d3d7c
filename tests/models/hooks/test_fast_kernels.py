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
    "llama": lambda: tiny("llama"),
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
    assert products._is_faster.__wrapped__(4, 8, 8, False, 1) is wins
