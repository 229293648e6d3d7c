import pytest
import torch
from differences import assert_gradients
from transformer_lens import HookedTransformer, HookedTransformerConfig


@pytest.mark.parametrize(
    "settings",
    [{}, {"n_key_value_heads": 2, "gated_mlp": True, "positional_embedding_type": "rotary"}],
)
def test_a_gradient_through_each_site_is_a_finite_difference(settings):
    torch.manual_seed(0)
    sizes = {"n_layers": 2, "d_model": 16, "n_ctx": 16, "d_head": 4, "d_vocab": 20}
    model = HookedTransformer(HookedTransformerConfig(**sizes, act_fn="gelu", **settings))
    assert assert_gradients(model) >= {"query", "pattern", "head", "mlp", "mlp_input"}
