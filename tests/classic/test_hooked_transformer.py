"""Against a real `HookedTransformer`, which needs transformer-lens 2 or 3."""

from importlib.metadata import version

import pandas as pd
import pytest
import reference
import torch
from builders import NORMS, POSITIONS, random_ids
from reference import assert_scores
from transformer_lens import HookedTransformer, HookedTransformerConfig

import circuit_probe as cp

# Ours are version 2's hooks. Version 3 adds two, and moves one to before LayerNorm's gain.
CHANGED_HOOKS = ("unembed.hook_in", "unembed.hook_out", "hook_normalized")
if version("transformer-lens").startswith("2."):
    CHANGED_HOOKS = ()
TOKENS = random_ids(3, 20)
TEXTS = ["Mr Dursley saw Mr Dursley", "When Mary and John went to the store, John gave a drink to"]


def classic(**settings):
    sizes = {"n_layers": 2, "d_model": 16, "n_heads": 4, "d_head": 8, "n_ctx": 48, "d_vocab": 50}
    model = HookedTransformer(HookedTransformerConfig(**sizes | {"attn_only": True} | settings))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = 0.3 * torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(noise + name.endswith(".w"))
    return model.requires_grad_(False)


def assert_same_activations(ours, theirs, **options):
    logits, cache = ours.run_with_cache(TOKENS, **options)
    expected_logits, expected = theirs.run_with_cache(TOKENS, **options)
    close = {"atol": 1e-4, "rtol": 1e-5}
    torch.testing.assert_close(logits, expected_logits, **close)
    torch.testing.assert_close(ours(TOKENS, **options), expected_logits, **close)
    found, wanted = (
        {name: x for name, x in each.items() if not name.endswith(CHANGED_HOOKS)}
        for each in (cache, expected)
    )
    torch.testing.assert_close(found, wanted, **close)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("positions", POSITIONS)
def test_a_checkpoint_gives_the_same_logits_activations_and_tables(tmp_path, norm, positions):
    theirs = classic(normalization_type=norm, positional_embedding_type=positions)
    torch.save(theirs.state_dict(), tmp_path / "model.pth")
    ours = cp.load(tmp_path / "model.pth", config=theirs.cfg)
    assert_same_activations(ours, theirs)
    assert_scores(cp.score_heads(theirs, TOKENS), reference.scores(theirs, TOKENS))
    for read in (cp.score_heads, cp.composition_scores, cp.positional_profile, cp.term_importance):
        pd.testing.assert_frame_equal(read(theirs), read(ours), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"n_layers": 0},
        {"use_attn_scale": False},
        {"attn_scale": 5.0, "scale_attn_by_inverse_layer_idx": True},
        {"final_rms": True, "eps": 0.01},
        {"use_local_attn": True, "window_size": 4, "attn_types": ["global", "local"]},
        {"positional_embedding_type": "rotary", "rotary_dim": 4, "rotary_base": 50},
        {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": True},
        {"positional_embedding_type": "shortformer", "use_split_qkv_input": True},
        {"use_attn_in": True, "use_attn_result": True, "use_hook_tokens": True},
    ],
    ids=str,
)
def test_other_settings_are_implemented_and_saved(tmp_path, settings):
    theirs = classic(**settings)
    cp.save(theirs, tmp_path)
    ours, mask = cp.load(tmp_path), torch.ones_like(TOKENS)
    mask[0, :5] = 0
    assert_same_activations(ours, theirs)
    assert_same_activations(ours, theirs, attention_mask=mask)
    assert_scores(cp.score_heads(theirs), cp.score_heads(ours))


@pytest.mark.parametrize(
    "settings",
    [
        {"n_key_value_heads": 2, "positional_embedding_type": "rotary", "gated_mlp": True},
        {"parallel_attn_mlp": True},
    ],
    ids=str,
)
def test_a_model_with_mlps_is_explained(settings):
    model = classic(attn_only=False, act_fn="gelu", **settings)
    assert_scores(cp.score_heads(model, TOKENS), reference.scores(model, TOKENS))
    total = cp.expand_paths(model, TOKENS[0], token=3)["logit"].sum()
    assert total == pytest.approx(model(TOKENS)[0, -1, 3].item(), abs=1e-3)


@pytest.mark.parametrize(
    "settings", [{"attn_scores_soft_cap": 2.0}, {"positional_embedding_type": "alibi"}], ids=str
)
def test_what_is_not_linear_is_scored_and_only_a_capped_score_is_refused(settings):
    model = classic(**settings)
    assert_scores(cp.score_heads(model, TOKENS), reference.scores(model, TOKENS))
    assert cp.copying_scores(model)["copying"].notna().all()
    if "attn_scores_soft_cap" in settings:
        with pytest.raises(cp.UnsupportedModelError, match="soft cap"):
            cp.composition_scores(model)


def test_a_hook_may_block_every_key_of_a_query():
    model = classic()
    block = lambda scores, hook: scores.index_fill(-1, torch.tensor(0), -torch.inf)  # noqa: E731
    model.add_hook("blocks.0.attn.hook_attn_scores", block)
    assert_scores(cp.score_heads(model, TOKENS), reference.scores(model, TOKENS))


def test_half_precision_is_computed_in_float32():
    half, full = classic(dtype=torch.bfloat16), classic()
    full.load_state_dict(half.state_dict())
    assert_scores(cp.score_heads(half), cp.score_heads(full))
    assert half.cfg.dtype == half.W_E.dtype == torch.bfloat16


def test_the_wired_circuit_is_found_in_a_live_model(wired):
    settings = {k: v for k, v in wired.cfg.to_dict().items() if k != "bos_token_id"}
    model = classic(**settings)
    model.load_state_dict(wired.state_dict(), strict=False)
    found = cp.find_induction_circuit(model, tokenizer=wired.tokenizer)
    expected = cp.find_induction_circuit(wired)
    pd.testing.assert_frame_equal(found.edges, expected.edges, atol=1e-4)
    pd.testing.assert_frame_equal(found.losses, expected.losses, atol=1e-4)


@torch.no_grad()
def test_a_pretrained_model_matches_its_transformers_original():
    lens, plain = HookedTransformer.from_pretrained("distilgpt2"), cp.load("distilgpt2")
    expected = cp.score_heads(plain, TEXTS)
    for side in ("left", "right"):
        lens.tokenizer.padding_side, scores = side, cp.HeadScores()
        with cp.attach(lens, scores):
            lens.run_with_cache(TEXTS, return_type=None)
        assert_scores(scores.table(), expected, 1e-4)
        assert_scores(cp.score_heads(lens, TEXTS), expected, 1e-4)
    for read in (cp.copying_scores, lambda m: cp.attribute_logits(m, TEXTS, " Mary", " John")):
        pd.testing.assert_frame_equal(read(lens), read(plain), atol=1e-3)


@pytest.mark.parametrize("kind", "QKV")
def test_composition_equals_transformer_lens(kind):
    model = classic(n_layers=3, normalization_type=None)
    table = cp.composition_scores(model).query("kind == @kind")
    index = [table[name].tolist() for name in ("source_layer", "source_head", "layer", "head")]
    expected = model.all_composition_scores(kind)[tuple(index)]
    torch.testing.assert_close(torch.tensor(table["score"].tolist()), expected)


def test_a_prediction_is_traced_through_heads_and_neurons():
    mlp = {"attn_only": False, "d_mlp": 24, "act_fn": "silu", "gated_mlp": True}
    model = classic(**mlp, normalization_type="RMS", use_normalization_before_and_after=True)
    why = cp.explain_prediction(model, [1, 3, 4, 5, 3, 4], 5, against=6, max_nodes=20)
    logits = model(torch.tensor([[1, 3, 4, 5, 3, 4]]))[0, -1]
    total = why.tokens["flow"].sum() + why.attrs["bias"]
    assert total == pytest.approx(float(logits[5] - logits[6]), abs=1e-3)
    assert {"head", "neuron"} <= set(why.nodes["kind"])
