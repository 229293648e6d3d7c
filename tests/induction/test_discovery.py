import numpy as np
import pandas as pd
import pytest
import reference
import torch
from builders import random_toy, tiny

import circuit_probe as cp

SMALL = {"n_sequences": 3, "seq_len": 21}


@pytest.fixture
def all_roles(monkeypatch):
    """Give every head a role, so that a random model has edges to measure."""

    def roles(heads, min_score):
        return np.where(heads["layer"] == 0, "previous_token", "induction")

    monkeypatch.setattr("circuit_probe.induction.discovery._roles", roles)


def verified(circuit):
    edges = circuit.edges[circuit.edges["verified"]]
    return list(zip(edges["source_label"], edges["label"], strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_built_edge_is_verified_and_none_elsewhere(wired, seed):
    assert verified(cp.find_induction_circuit(wired, seed=seed)) == [("L0H0", "L1H0")]
    for model in ("toy-1l", random_toy(3, seed=seed)):
        circuit = cp.find_induction_circuit(model, seed=seed)
        assert not verified(circuit) and "has no induction heads" in str(circuit)


@pytest.mark.parametrize("seed", range(10))
def test_no_edge_of_a_random_model_passes_even_when_all_are_tested(all_roles, seed):
    circuit = cp.find_induction_circuit(random_toy(seed=seed), seed=seed)
    assert len(circuit.edges) == 9 and not verified(circuit)


def test_the_wired_circuit_is_reported_whole(wired):
    circuit = cp.find_induction_circuit(wired)
    assert circuit.heads["role"].tolist() == ["previous_token", "", "", "", "induction", "", "", ""]
    pd.testing.assert_frame_equal(circuit.heads.iloc[:, :-2], cp.score_heads(wired))
    assert circuit.edges["verified"].tolist() == [True, False]
    assert circuit.joint["key_drop"].item() > 0.95
    loss = circuit.losses.set_index("condition")["loss"]
    assert min(loss["previous_token_ablated"], loss["induction_ablated"]) > 4
    assert max(loss["clean"], loss["control"]) < 0.01
    assert "L0H0→L1H0" in str(circuit)


@torch.no_grad()
def test_drops_equal_patching_keys_and_queries_with_hooks(all_roles):
    model = random_toy(3, positions="rotary", bos_token_id=0)
    edges = cp.find_induction_circuit(model, **SMALL).edges
    choosing, fresh = cp.repeated_tokens(model, n_sequences=6, seq_len=21).split(3)
    means, clean = model.run_with_cache(choosing)[1], model.run_with_cache(fresh)[1]

    def score(edge, hooks):
        with model.hooks(hooks):
            pattern = model.run_with_cache(fresh)[1]["pattern", edge.layer][:, edge.head].numpy()
        pairs = zip(fresh.tolist(), pattern, strict=True)
        return np.mean([reference.sequence_score("induction", *pair) for pair in pairs])

    assert len(edges) > 3
    for edge in edges.itertuples():

        def ablate(z, hook, head=edge.source_head):
            z[:, :, head] = means[hook.name][:, 1:, head].mean((0, 1))

        for kept, drop in (("q", edge.key_drop), ("k", edge.query_drop)):
            hooks = [
                (f"blocks.{edge.source_layer}.attn.hook_z", ablate),
                (f"blocks.{edge.layer}.attn.hook_{kept}", lambda x, hook: clean[hook.name]),
            ]
            assert drop == pytest.approx(score(edge, []) - score(edge, hooks), abs=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen3", "opt"])
def test_fused_and_eager_attention_give_the_same_circuit(all_roles, family):
    fused, eager = (cp.find_induction_circuit(tiny(family, a), **SMALL) for a in ("sdpa", "eager"))
    assert fused.edges["key_drop"].abs().max() > 1e-4
    for name in ("edges", "joint", "losses"):
        pd.testing.assert_frame_equal(getattr(fused, name), getattr(eager, name), atol=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "qwen3", "olmo2"])
def test_the_causal_part_runs_where_weights_cannot_be_read(all_roles, family):
    circuit = cp.find_induction_circuit(tiny(family), **SMALL)
    assert circuit.edges["k_composition"].isna().all() and circuit.heads["copying"].notna().all()
    assert len(circuit.edges) == 16 and circuit.edges["key_drop"].abs().min() > 0
    assert circuit.losses["loss"].notna().tolist() == [True, True, True, False]
    assert "Only the causal tests" in str(circuit)


@torch.no_grad()
def test_blooms_key_drop_equals_patching_its_fused_projection(all_roles):
    model = tiny("bloom")
    edge = cp.find_induction_circuit(model, **SMALL).edges.iloc[0]
    choosing, fresh = cp.repeated_tokens(model, n_sequences=6, seq_len=21).split(3)
    projection, clean = model.transformer.h[1].self_attention.query_key_value, []

    def keep_queries(module, inputs, output):
        clean.append(output.clone())
        output.view(3, 21, 4, 3, 8)[:, :, :, 0] = clean[0].view(3, 21, 4, 3, 8)[:, :, :, 0]

    def score():
        patterns = model(fresh, output_attentions=True).attentions[1][:, edge["head"]].numpy()
        pairs = zip(fresh.tolist(), patterns, strict=True)
        return np.mean([reference.sequence_score("induction", *pair) for pair in pairs])

    ablation = cp.ablated(model, edge["source_label"], reference=choosing)
    with projection.register_forward_hook(keep_queries):
        before = score()
        with ablation:
            assert before - score() == pytest.approx(edge["key_drop"], abs=1e-6)


def test_a_model_with_no_layers_gets_a_plain_statement():
    circuit = cp.find_induction_circuit("toy-0l")
    assert "no attention layers" in str(circuit) and circuit.edges.empty
