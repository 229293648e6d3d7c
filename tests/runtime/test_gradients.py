import pytest
from builders import random_toy, tiny, tiny_bridge
from differences import assert_gradients
from own_modules import MODELS, build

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


def test_a_gradient_goes_through_a_hybrids_mixer():
    assert assert_gradients(tiny("lfm2")) >= {"mixer", "mixer_input"}


def test_a_gradient_goes_through_the_toy():
    assert assert_gradients(random_toy(positions="rotary")) == OF_ATTENTION


def test_a_gradient_goes_through_heads_that_are_modules():
    assert assert_gradients(build(MODELS["a module a head"])) == OF_ATTENTION | OF_MLPS


def test_a_gradient_goes_through_a_bridge(tmp_path):
    assert assert_gradients(tiny_bridge("gpt2", tmp_path)) == OF_ATTENTION | OF_MLPS
