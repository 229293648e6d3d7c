import numpy as np
import pandas as pd
import pytest
import reference
import torch
from builders import FAMILIES, random_toy, tiny

import circuit_probe as cp
from circuit_probe.analyses.induction.candidates import candidates

SMALL = {"n_sequences": 3, "seq_len": 21}


@pytest.fixture
def all_roles(monkeypatch):
    """Give every head a role, so that a random model has edges to measure."""

    def roles(heads, min_score):
        return np.where(heads["layer"] == 0, "previous_token", "induction").astype(object)

    for name in ("attention_roles", "roles"):
        monkeypatch.setattr(f"circuit_probe.analyses.induction.head_roles.{name}", roles)


def verified(circuit):
    edges = circuit.edges[circuit.edges["verified"]]
    return list(zip(edges["source_label"], edges["label"], strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_built_edge_is_verified_and_none_elsewhere(wired, seed):
    options = {"seed": seed, "n_sequences": 4, "seq_len": 21}
    assert verified(cp.find_induction_circuit(wired, **options)) == [("L0H0", "L1H0")]
    for model in ("toy-1l", random_toy(3, seed=seed)):
        circuit = cp.find_induction_circuit(model, **options)
        assert not verified(circuit) and "has no induction heads" in str(circuit)


@pytest.mark.parametrize("seed", range(10))
def test_no_edge_of_a_random_model_passes_even_when_all_are_tested(all_roles, seed):
    circuit = cp.find_induction_circuit(random_toy(seed=seed), seed=seed, n_sequences=8)
    assert len(circuit.edges) == 9 and not verified(circuit)


def test_the_wired_circuit_is_reported_whole(wired):
    circuit = cp.find_induction_circuit(wired, n_sequences=4)
    assert circuit.heads["role"].tolist() == ["previous_token", "", "", "", "induction", "", "", ""]
    pd.testing.assert_frame_equal(
        circuit.heads.loc[:, :"induction_n"], cp.score_heads(wired, n_sequences=4)
    )
    assert circuit.edges["verified"].tolist() == [True, False]
    assert circuit.joint["key_drop"].item() > 0.95
    loss = circuit.losses.set_index("condition")["loss"]
    assert min(loss["previous_token_ablated"], loss["induction_ablated"]) > 4
    assert max(loss["clean"], loss["control"]) < 0.01
    assert "L0H0→L1H0" in str(circuit) and "This is the paper's circuit" in str(circuit)
    assert circuit.heads["copying_effective"].isna().all() and "too few" not in str(circuit)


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
    one_layer = cp.find_induction_circuit("toy-1l", **SMALL)
    assert all("needs two layers of attention" in str(each) for each in (circuit, one_layer))


@pytest.mark.parametrize("family", FAMILIES)
def test_direct_logits_and_copying_are_those_of_the_separate_analyses(all_roles, family):
    model, options = tiny(family), {"n_sequences": 2, "seq_len": 9, "period": 5}
    heads = cp.find_induction_circuit(model, max_sources=1, **options).heads.set_index("label")
    tokens = cp.repeated_tokens(model, **options).tolist()
    prompts, answers = zip(*((row[:i], row[i]) for row in tokens for i in (7, 8)), strict=True)
    expected = cp.attribute_logits(model, prompts, answers).set_index("label")["logit"]
    np.testing.assert_allclose(heads["direct_logit"], expected[heads.index], atol=1e-5)
    if heads["copying"].notna().any():
        effective = cp.copying_scores(model, embedding="effective")["copying"]
        np.testing.assert_allclose(heads["copying_effective"], effective)


@pytest.mark.parametrize("large", [False, True])
def test_loss_changes_are_single_ablations_on_fresh_sequences(wired, monkeypatch, large):
    if large:
        monkeypatch.setattr("circuit_probe.analyses.induction.discovery._LARGE", 0)
    circuit = cp.find_induction_circuit(wired, n_sequences=10, seq_len=21, batch_size=3)
    choosing, fresh = cp.repeated_tokens(wired, n_sequences=20, seq_len=21).split(10)
    n = circuit.heads.attrs["settings"]["n_sequences_per_head"]
    assert n == (8 if large else 10)
    with cp.ablated(wired, "L1H0", reference=choosing), torch.no_grad():
        ablated = reference.repeat_losses(wired(fresh), fresh)
    change = (ablated - reference.repeat_losses(wired(fresh).detach(), fresh))[:n]
    found = circuit.heads.loc[4, "loss_change":"loss_change_n"].tolist()
    np.testing.assert_allclose(found, [change.mean(), change.std(ddof=1) / n**0.5, n], atol=1e-5)
    assert circuit.losses["loss"][2] == pytest.approx(ablated.mean(), abs=1e-5)


@torch.no_grad()
def test_a_head_whose_output_is_negated_is_a_suppressor(wired):
    attention = wired.blocks[1].attn
    for weight in (attention.W_Q, attention.W_K, attention.W_V):
        weight[2] = weight[0]
    attention.W_O[2] = -0.5 * attention.W_O[0]
    circuit = cp.find_induction_circuit(wired, **SMALL)
    assert circuit.heads["role"].tolist()[4:] == ["induction", "", "suppressor", ""]
    assert circuit.losses["ablated"].tolist()[2::2] == ["L1H0", "L1H2"]
    assert circuit.losses["loss_change"].iloc[-1] < 0 and circuit.joint["label"].item() == "L1H0"
    assert "1 induction head," in str(circuit) and "L1H2 (-9." in str(circuit)

    attention.W_O[0] *= -1
    circuit = cp.find_induction_circuit(wired, **SMALL)
    assert circuit.heads["role"][4] == "suppressor" and "no induction heads" in str(circuit)


@torch.no_grad()
def test_a_head_that_attends_and_writes_nothing_is_no_induction_head(wired):
    wired.blocks[1].attn.W_O[0] = 0
    circuit = cp.find_induction_circuit(wired, **SMALL)
    assert circuit.heads["induction"][4] > 0.99 and circuit.heads["role"][4] == ""
    assert "no clear effect on the token or the loss: L1H0" in str(circuit)


@pytest.mark.parametrize(("matrix", "kind"), [("W_Q", "q"), ("W_K", "k"), ("W_V", "v")])
@torch.no_grad()
def test_a_source_with_no_role_is_found_through_each_input(wired, monkeypatch, matrix, kind):
    """L0H2 copies a token to the subspace that nothing read, and one input reads it there."""
    monkeypatch.setattr("circuit_probe.analyses.induction.candidates.SOURCES_PER_HEAD", 0)
    first, weight = wired.blocks[0].attn, getattr(wired.blocks[1].attn, matrix)[0]
    first.W_O[1] = first.W_O[3] = 0
    first.W_Q[2] = first.W_Q[0] if kind == "k" else first.W_K[0] * 24 * 80**0.5
    first.W_K[2] = first.W_K[0]
    read = slice(32, 64) if kind == "k" else slice(0, 32)
    weight[-32:], weight[read] = weight[read].clone(), 0
    if kind == "k":
        monkeypatch.setattr(
            "circuit_probe.analyses.induction.discovery.candidates", without_previous
        )
    circuit = cp.find_induction_circuit(wired, **SMALL)
    edges = circuit.edges.set_index("source_label")
    assert set(edges.index) - {"L0H0"} == {"L0H2"} and edges["kind"]["L0H2"] == kind
    assert edges.loc["L0H2", ["key_drop", "query_drop", "value_drop"]].max() > 0.9
    assert kind == "k" or f"{'Queries' if kind == 'q' else 'Values'} read L0H2" in " ".join(
        str(circuit).split()
    )


def without_previous(previous, *rest):
    return candidates([], *rest)


@torch.no_grad()
def test_the_value_drop_equals_patching_values_with_hooks(all_roles):
    model = random_toy(2, None, bos_token_id=0)
    model.W_U.copy_(model.W_E.T)
    model.blocks[1].attn.W_O.copy_(model.blocks[1].attn.W_V.mT)
    options = {"n_sequences": 16, "seq_len": 21, "period": 2}
    circuit = cp.find_induction_circuit(model, **options)
    choosing, fresh = cp.repeated_tokens(model, **options | {"n_sequences": 32}).split(16)
    clean = model.run_with_cache(fresh)[1]
    directions = (model.W_U - model.W_U.mean(1, keepdim=True)).T[fresh[:, 4:]]
    edges = circuit.edges.dropna(subset="value_drop")
    assert len(edges) >= 3
    for edge in edges.itertuples():
        with cp.ablated(model, edge.source_label, reference=choosing):
            lost = (clean["v", 1] - model.run_with_cache(fresh)[1]["v", 1])[:, :, edge.head]
        write = clean["pattern", 1][:, edge.head] @ lost @ model.blocks[1].attn.W_O[edge.head]
        whole = circuit.heads["direct_logit"][3 + edge.head]
        expected = (write[:, 3:-1] * directions).sum(2).mean() / whole
        assert edge.value_drop == pytest.approx(expected.item(), abs=1e-4)


def test_the_toys_account_names_the_head_that_feeds_its_queries():
    circuit = cp.find_induction_circuit("toy-2l", n_sequences=6)
    assert set(circuit.edges.query("source_label == 'L0H3'")["kind"]) <= {"q", "v"}
    assert circuit.heads["loss_change"][3] == pytest.approx(2.67, abs=0.4)
    account = " ".join(str(circuit).split())
    edges = circuit.edges.set_index("kind")
    into_queries = edges.loc["q"].query("source_label == 'L0H3'")["query_drop"].max()
    assert "Keys also read L0H4" in account and "Values read L0H" in account
    assert f"Queries read L0H3 ({into_queries:.2f})" in account
    drawn, rejected = len(edges.loc[["q", "v"]]), len(edges.loc[""])
    assert f"values instead: {drawn}. Rejected: {rejected}." in account
    assert "too few other heads for a control of 5" in account


def test_with_no_stream_roles_rest_on_the_loss_and_the_account_says_so(all_roles):
    model = tiny("opt", do_layer_norm_before=False)
    circuit = cp.find_induction_circuit(model, **SMALL)
    assert circuit.heads["direct_logit"].isna().all() and "loss alone" in str(circuit)
    assert circuit.heads["loss_change"].notna().any()


@torch.no_grad()
def test_a_head_whose_queries_read_no_token_has_no_induction_term(wired):
    wired.blocks[1].attn.W_Q[2] = wired.blocks[1].attn.W_Q[1]
    wired.blocks[1].attn.W_K[2] = wired.blocks[1].attn.W_K[0]
    rows = cp.composition_scores(wired).query("kind == 'K' and source_label == 'L0H0'")
    assert rows["score"].iloc[2] > 0.05 and np.isnan(rows["induction_term"].iloc[2])
