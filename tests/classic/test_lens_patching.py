"""Against TransformerLens's own activation patching, on a real `HookedTransformer`."""

import numpy as np
import pytest
from builders import random_ids
from pairs import both_sides, logit_differences, random_task
from transformer_lens import HookedTransformer, HookedTransformerConfig, patching

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

TASK = random_task((6, 6, 6))
CLEAN, CORRUPT = both_sides(TASK)


def classic(**settings):
    sizes = {"n_layers": 2, "d_model": 16, "n_heads": 4, "d_head": 8, "n_ctx": 16, "d_vocab": 50}
    model = HookedTransformer(HookedTransformerConfig(**sizes, act_fn="gelu", **settings))
    for seed, (name, weight) in enumerate(model.named_parameters()):
        weight.data = (
            random_ids(*weight.shape, high=100, seed=seed) / 100 - 0.5 + name.endswith(".w")
        )
    return model.requires_grad_(False)


@pytest.mark.parametrize(
    ("site", "by_position", "theirs"),
    [
        ("residual", True, "resid_pre"),
        ("attention", True, "attn_out"),
        ("mlp", True, "mlp_out"),
        ("head", False, "attn_head_out_all_pos"),
        ("query", False, "attn_head_q_all_pos"),
        ("key", True, "attn_head_k_by_pos"),
        ("value", False, "attn_head_v_all_pos"),
        ("pattern", False, "attn_head_pattern_all_pos"),
    ],
)
def test_patching_agrees_with_transformer_lens(site, by_position, theirs):
    model = classic()
    logits, cache = model.run_with_cache(CLEAN)
    high, low = (logit_differences(x, TASK).mean() for x in (logits, model(CORRUPT)))
    expected = getattr(patching, f"get_act_patch_{theirs}")(
        model, CORRUPT, cache, lambda x: (logit_differences(x, TASK).mean() - low) / (high - low)
    )
    expected = expected.transpose(1, 2) if expected.ndim == 3 else expected
    table = cp.patch(model, TASK, site, by_position=by_position)
    np.testing.assert_allclose(table["effect"], expected.flatten(), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"parallel_attn_mlp": True},
        {"n_key_value_heads": 2, "positional_embedding_type": "rotary", "gated_mlp": True},
        {"use_normalization_before_and_after": True, "normalization_type": "RMS"},
    ],
    ids=str,
)
def test_edges_agree_with_editing_a_heads_own_input(settings):
    model = classic(**settings)
    edges = cp.score_edges(model, TASK, method="gradient")
    assert cp.evaluate_circuit(model, TASK, edges)["faithfulness"].item() == pytest.approx(
        1, abs=1e-3
    )
    model.set_use_split_qkv_input(True)
    (logits, clean), (low, corrupt) = (model.run_with_cache(x) for x in (CLEAN, CORRUPT))

    def shift(x, hook):
        x[:, :, 1] += corrupt["mlp_out", 0] - clean["mlp_out", 0]

    patched = model.run_with_hooks(CLEAN, fwd_hooks=[("blocks.1.hook_q_input", shift)])
    high, low, patched = (logit_differences(x, TASK).mean().item() for x in (logits, low, patched))
    found = cp.score_edges(model, TASK, method="exact", only="MLP0->L1H1.q")["effect"].item()
    assert found == pytest.approx((high - patched) / (high - low), abs=2e-4, rel=1e-3)


@pytest.mark.parametrize("gated", [False, True])
def test_neurons_are_the_mlps_activations_and_not_its_input(gated):
    model = classic(d_mlp=24, gated_mlp=gated)
    assert len(cp.patch(model, TASK, "neuron", method="gradient")) == 2 * 24
