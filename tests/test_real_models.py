"""Published models, downloaded from Hugging Face.

These are the slowest tests, so each model is loaded once, and each costly table is made once.
"""

import numpy as np
import pandas as pd
import pytest
import reference
import torch
import transformers
from builders import REAL_MODELS, boot_bridge
from reference import assert_scores

import circuit_probe as cp

TEXTS = ["Mr Dursley saw Mr Dursley", "When Mary and John went to the store, John gave a drink to"]

# From the TransformerLens 2.16 notebook Main_Demo.
INDUCTION = {
    "L5H5": 0.932,
    "L7H10": 0.924,
    "L5H1": 0.917,
    "L6H9": 0.917,
    "L7H2": 0.862,
    "L10H1": 0.511,
}
COPYING = [
    0.8283,
    0.9432,
    0.9492,
    0.9995,
    0.5712,
    0.8055,
    0.6782,
    0.8273,
    0.8315,
    0.8779,
    0.9945,
    0.9974,
]
RESIDUAL = {"L11H3": 0.9994, "L11H11": 0.9868, "L10H7": 0.3981, "L1H11": -0.9997}
# From separate prototypes of these analyses.
EFFECTIVE = {"L9H9": 0.995, "L10H7": -0.999, "L11H10": -0.995}
K_COMPOSITION = {"L4H11": [0.102, 0.097, 0.103], "L4H7": [0.098, 0.090, 0.094]}


def assert_figures(table, column, figures, tolerance):
    found = table.set_index("label").loc[list(figures), column]
    np.testing.assert_allclose(found, list(figures.values()), atol=tolerance)


@pytest.fixture(scope="module", params=REAL_MODELS)
def pair(request, gpt2):
    """One model, as transformers loads it and as a `TransformerBridge`."""
    return gpt2 if request.param == "gpt2" else cp.load(request.param), boot_bridge(request.param)


@pytest.fixture(scope="module")
def gpt2_circuit(gpt2):
    return cp.find_induction_circuit(gpt2, n_sequences=3, seq_len=61, max_sources=3)


def test_plain_bridged_and_direct_scores_agree(pair):
    plain, bridge = pair
    tolerance = 0.02 if "pythia" in plain.name_or_path else 1e-4
    tokens = cp.repeated_tokens(plain, n_sequences=2, seq_len=31)
    assert torch.equal(
        tokens, cp.repeated_tokens(bridge, n_sequences=2, seq_len=31, prepend_bos=True)
    )
    eager = transformers.AutoModelForCausalLM.from_pretrained(
        plain.name_or_path, attn_implementation="eager", dtype=torch.float32
    )
    expected = reference.scores(eager, tokens)
    for model in (plain, bridge, eager):
        assert_scores(cp.score_heads(model, tokens), expected, tolerance)

    on_text = cp.score_heads(plain, TEXTS)
    for side in ("left", "right"):
        scores = cp.HeadScores()
        with cp.attach(bridge, scores), torch.no_grad():
            bridge.reset_hooks()
            bridge.run_with_cache(
                TEXTS, prepend_bos=True, padding_side=side, names_filter="hook_embed"
            )
        assert_scores(scores.table(), on_text, tolerance)


@torch.no_grad()
def test_attribution_sums_to_the_real_logit(pair):
    plain, bridge = pair
    tokens, answer = bridge.to_tokens(TEXTS[1]), bridge.to_single_token(" Mary")
    # Pythia's logit is 1074, where two float32 kernels each fall 7e-4 from the float64 value.
    for model, logits in ((plain, plain(tokens).logits), (bridge, bridge(tokens))):
        total = cp.attribute_logits(model, tokens, " Mary")["logit"].sum()
        assert total == pytest.approx(logits[0, -1, answer].item(), abs=1e-3, rel=3e-6)
    total = cp.expand_paths(bridge, tokens, token=answer, max_order=1)["logit"].sum()
    assert total == pytest.approx(logits[0, -1, answer].item(), abs=1e-3, rel=3e-6)


@torch.no_grad()
def test_an_ablation_equals_a_transformer_lens_hook(pair):
    plain, bridge = pair
    tokens = bridge.to_tokens(TEXTS[1])

    def to_mean(z, hook):
        z = z.clone()
        z[:, :, 1] = z[:, 1:, 1].mean((0, 1))
        return z

    hooks = [("blocks.2.attn.hook_z", to_mean)]
    expected = bridge.run_with_hooks(tokens, return_type="loss", fwd_hooks=hooks).item()
    for model in (plain, bridge):
        found = cp.ablate_heads(model, "L2H1", tokens)["loss_ablated"].item()
        assert found == pytest.approx(
            expected, abs=2e-3 if "pythia" in plain.name_or_path else 1e-4
        )


@pytest.mark.parametrize("offset", [1, 5, 40])
@torch.no_grad()
def test_the_qk_view_gives_real_first_layer_scores(pair, offset):
    plain, bridge = pair
    if plain.config.model_type == "gpt2":
        pytest.skip("Learned positions add terms of their own.")
    bos, name = bridge.tokenizer.bos_token_id, "blocks.0.attn.hook_attn_scores"
    table = cp.skip_trigrams(
        plain, ["L0H1", "L0H7"], sources=[" the", " cat"], top_k=1, offset=offset
    )
    assert len(table) > 1
    for row in table.itertuples():
        tokens = torch.tensor(
            [[s, *[9] * (offset - 1), row.destination_id] for s in (row.source_id, bos)]
        )
        cache = bridge.run_with_cache(tokens, names_filter=name, stop_at_layer=1)[1]
        scores = cache[name][:, row.head, -1, 0]
        assert row.qk == pytest.approx((scores[0] - scores[1]).item(), rel=1e-3, abs=1e-3)


def test_gpt2s_weights_give_the_published_figures(pair, gpt2_circuit):
    plain, bridge = pair
    if plain.config.model_type != "gpt2":
        pytest.skip("The figures are GPT-2's.")
    # The search has already read the plain model's effective embedding.
    assert_figures(gpt2_circuit.heads, "copying_effective", EFFECTIVE, 0.005)
    assert_figures(cp.copying_scores(bridge, embedding="effective"), "copying", EFFECTIVE, 0.005)
    for model in pair:
        table = cp.copying_scores(model)
        np.testing.assert_allclose(table.query("layer == 11")["copying"], COPYING, atol=0.005)
        assert_figures(table, "copying_residual", RESIDUAL, 0.002)
        table = cp.composition_scores(model, induction_term=False).query("kind == 'K'")
        for source, figures in K_COMPOSITION.items():
            expected = dict(zip(["L5H1", "L5H5", "L6H9"], figures, strict=True))
            assert_figures(table[table["source_label"] == source], "score", expected, 0.001)


def test_a_processed_bridge_gives_the_same_tables():
    plain, bridge = cp.load("EleutherAI/pythia-14m"), boot_bridge("EleutherAI/pythia-14m")
    bridge.enable_compatibility_mode(disable_warnings=True)
    assert not cp.score_heads(bridge, TEXTS).attrs["settings"]["prepend_bos"]  # Its own default.
    bridge.cfg.default_prepend_bos = True
    for read in (cp.subspaces, lambda model: cp.attribute_logits(model, TEXTS, " Mary", " John")):
        pd.testing.assert_frame_equal(read(bridge), read(plain), atol=5e-3)
    task = cp.make_task("induction", plain, n=4)
    for read in (cp.patch, lambda *given: cp.score_edges(*given).sort_values(["source", "target"])):
        found, expected = (read(model, task)["effect"] for model in (bridge, plain))
        np.testing.assert_allclose(found, expected, atol=0.02)
    few = {"n_sequences": 2, "seq_len": 41, "max_sources": 4}
    found, expected = (cp.find_induction_circuit(m, **few).edges for m in (bridge, plain))
    assert len(expected) > 0
    np.testing.assert_allclose(found["key_drop"], expected["key_drop"], atol=0.01)


def test_gpt2_has_the_published_induction_scores(gpt2):
    block = torch.randint(1000, 10000, (10, 50), generator=torch.Generator().manual_seed(0))
    assert_figures(cp.score_heads(gpt2, block.repeat(1, 2)), "induction", INDUCTION, 0.04)


def test_gpt2s_circuit_runs_through_l4h11_and_not_l4h7(gpt2_circuit):
    heads = gpt2_circuit.heads.set_index("label")
    assert heads.index[heads["role"] == "suppressor"].tolist() == ["L10H7", "L11H10"]
    assert set(heads.loc[["L5H0", "L5H1", "L5H5", "L6H9", "L7H2", "L7H10"], "role"]) == {
        "induction"
    }
    assert heads["copying"]["L11H10"] > 0.99 and heads["copying_effective"]["L11H10"] < -0.99
    edges = gpt2_circuit.edges
    for label, drop in (("L5H1", 0.35), ("L5H5", 0.24)):
        best = edges[edges["label"] == label].nlargest(1, "key_drop").iloc[0]
        assert best["source_label"] == "L4H11" and best["verified"]
        assert best["key_drop"] == pytest.approx(drop, abs=0.06) and best["query_drop"] < 0.03
    false_lead = edges[edges["source_label"] == "L4H7"]
    assert len(false_lead) and not false_lead["verified"].any()
    loss = gpt2_circuit.losses.set_index("condition")["loss"]
    assert loss["induction_ablated"] > 7 and max(loss["clean"], loss["control"]) < 1


def test_pythia_in_half_precision_scores_as_in_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Both then round alike.
    model = cp.load("EleutherAI/pythia-70m", dtype="float16")
    table = cp.score_heads(model, n_sequences=2)
    assert model.dtype == torch.float16 and table["induction"].max() > 0.85
    assert_scores(table, cp.score_heads(model.float(), n_sequences=2), 1e-6)
    assert cp.repeated_tokens(model, n_sequences=2000).max() < 50277
