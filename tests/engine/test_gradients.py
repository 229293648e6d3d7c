import numpy as np
import pytest
import torch
from builders import random_toy, tiny, tiny_bridge
from differences import assert_gradients
from own_modules import MODELS, build
from pairs import random_task

import circuit_probe as cp
from circuit_probe.models.hooks import attention as attentions

OF_ATTENTION = {
    "residual",
    "query",
    "key",
    "value",
    "pattern",
    "z",
    "head",
    "projection",
    "attention",
}
OF_MLPS = {"mlp", "mlp_input", "neuron"}


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("gpt2", "sdpa"),
        ("gpt_neox", "eager"),
        ("llama", "sdpa"),
        ("gemma2", "eager"),
        ("bloom", "eager"),
    ],
)
def test_a_gradient_through_each_site_is_a_finite_difference(family, attention):
    assert assert_gradients(tiny(family, attention)) == OF_ATTENTION | OF_MLPS


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_a_gradient_is_the_same_a_few_queries_at_a_time(family, monkeypatch):
    monkeypatch.setattr(attentions, "_BLOCK_ELEMENTS", 100)
    assert assert_gradients(tiny(family, "sdpa")) == OF_ATTENTION | OF_MLPS


@pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")
@pytest.mark.parametrize("call", [cp.score_edges, cp.patch])
def test_huge_attention_scores_do_not_spoil_a_float32_gradient(call):
    """As in Pythia, where the biases of queries and keys add a huge constant to a row of scores."""
    fused, eager = (tiny("gpt2", attention) for attention in ("sdpa", "eager"))
    for block in (*fused.transformer.h, *eager.transformer.h):
        with torch.no_grad():
            block.attn.c_attn.weight[:, 32:64:8] = 0  # One column of each head's keys.
            block.attn.c_attn.bias[:64:8] = torch.tensor([10.0] * 4 + [1e4] * 4)
    found, expected = (
        call(model, random_task((40, 40, 40)), method="gradient", dtype=dtype)
        for model, dtype in ((fused, "float32"), (eager, "float64"))
    )
    found, expected = (t.sort_values(list(t)[:4])["effect"] for t in (found, expected))
    np.testing.assert_allclose(found, expected, atol=0.02 * expected.abs().max())


def test_a_gradient_goes_through_a_hybrids_mixer():
    assert assert_gradients(tiny("lfm2")) >= {"mixer", "mixer_input"}


def test_a_gradient_goes_through_the_toy():
    assert assert_gradients(random_toy(positions="rotary")) == OF_ATTENTION


def test_a_gradient_goes_through_heads_that_are_modules():
    assert assert_gradients(build(MODELS["a module a head"])) == OF_ATTENTION | OF_MLPS


def test_a_gradient_goes_through_a_bridge(tmp_path):
    assert assert_gradients(tiny_bridge("gpt2", tmp_path)) == OF_ATTENTION | OF_MLPS
