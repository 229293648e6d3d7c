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


KERNELS = [products._in_panels, products._by_onednn]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("kind", MODELS)
def test_every_linear_kernel_gives_the_same_result(kind, kernel, monkeypatch):
    model, calls = MODELS[kind](), []
    expected = results(model)
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(products, "_winner", lambda *_: lambda *x: calls.append(1) or kernel(*x))
    for tables in zip(results(model), expected, strict=True):
        pd.testing.assert_frame_equal(*tables, atol=2e-5, rtol=1e-4)
    assert len(calls) > 10


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("n", [3, 16, 21])
def test_a_product_takes_matrices_of_any_width_and_layout(kernel, n, monkeypatch):
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(products, "_winner", lambda *shape: kernel)
    x = torch.randn(2 * n, 2 * n, generator=torch.Generator().manual_seed(0))
    views = [x[:n, :n].contiguous(), x[:n, :n].contiguous().T, x[::2, ::2], x[0, :n].expand(n, n)]
    for left in views:
        for right in views:
            torch.testing.assert_close(products.product(left, right), left @ right)


def test_a_private_kernel_that_has_changed_is_not_used(monkeypatch):
    assert products._onednn_works.__wrapped__()
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, *_: x)
    assert not products._onednn_works.__wrapped__()


@pytest.mark.parametrize(
    ("seconds", "winner"),
    [((3, 1, 2), KERNELS[0]), ((3, 2, 1), KERNELS[1]), ((1, 2, 2), None), ((1.05, 1, 1), None)],
)
def test_only_a_clear_winner_of_the_race_is_used(monkeypatch, seconds, winner):
    def clock(work, number):
        return seconds[[torch.nn.functional.linear, *KERNELS].index(work.func)]

    monkeypatch.setattr(products, "timeit", clock)
    assert products._race(4, 8, 8, False) is winner


def test_one_process_repeats_its_digits_however_the_races_go(monkeypatch):
    model, outcomes = tiny("llama"), cycle([*KERNELS, None])
    expected = results(model)
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(products, "_winners", {})
    monkeypatch.setattr(products, "_race", lambda *kind: next(outcomes))
    for first, again, default in zip(results(model), results(model), expected, strict=True):
        pd.testing.assert_frame_equal(first, again, check_exact=True)
        pd.testing.assert_frame_equal(first, default, atol=2e-5, rtol=1e-4)
    assert set(products._winners.values()) == {*KERNELS, None}


def test_of_two_threads_that_race_at_once_the_first_decides(monkeypatch):
    def overtaken(*kind):
        monkeypatch.setattr(products, "_race", lambda *kind: KERNELS[0])
        products._winner(*kind)

    monkeypatch.setattr(products, "_winners", {})
    monkeypatch.setattr(products, "_race", overtaken)
    assert products._winner(4, 8, 8, False) is KERNELS[0]
