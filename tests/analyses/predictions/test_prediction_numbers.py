"""Every number of an explanation, against plain hooks, a dense calculation or a known circuit."""

import own_modules
import pytest
import torch
from builders import FAMILIES, HYBRIDS, random_ids, random_toy, tiny
from plain_effects import DenseFrozenRun, Gated, PlainHooks, assert_sums, split, value_of
from torch import nn

import circuit_probe as cp

IDS = torch.tensor([0, 3, 4, 5, 6, 3, 4, 7, 2])
REFERENCE = random_ids(3, 9, high=30, seed=1)


def explain(model, ids=IDS, *arguments, max_nodes=8, **options):
    options = {"max_nodes": max_nodes, "reference": REFERENCE, **options}
    return cp.explain_prediction(model, ids, *arguments, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_flows_add_up_and_effects_equal_plain_hooks(family):
    model = tiny(family)
    why, plain = explain(model), PlainHooks(model, REFERENCE)
    clean = plain.logits(IDS)
    assert why.attrs["token_id"] == clean.argmax()
    assert why.value == pytest.approx(value_of(clean, why), abs=1e-4)
    assert_sums(why)
    assert why.attrs["leaves"] == (["MIX1"] if family in HYBRIDS else [])
    assert (why.attrs["untraced"] != 0) == (family in HYBRIDS)
    assert (why.attrs["logit_cap"] != 0) == (family == "gemma2")
    assert len(why.nodes) == 8 and (why.nodes["position"] > 0).all()
    for node in why.nodes.itertuples():
        without = value_of(plain.logits(IDS, [(node.label, node.position)]), why)
        assert node.effect == pytest.approx(why.value - without, abs=2e-4), node.label
    for check in why.checks[1:].itertuples():
        logits = plain.logits(IDS, why.attrs[check.condition])
        assert check.value == pytest.approx(value_of(logits, why), abs=2e-4)
        assert check.probability == pytest.approx(
            logits.softmax(0)[clean.argmax()].item(), abs=1e-4
        )


def with_mlps(*middle, width=40):
    def make():
        model = own_modules.GPT()
        for block in model.blocks:
            block.mlp = nn.Sequential(nn.Linear(24, width), *middle, nn.Linear(40, 24))
        return model

    return own_modules.build(make)


@pytest.mark.parametrize("gated", [False, True])
def test_flows_and_edges_equal_a_dense_calculation(gated):
    model, ids = with_mlps(Gated(), width=80) if gated else with_mlps(nn.GELU()), IDS[1:]
    why, dense = (
        explain(model, ids, 5, against=6, max_nodes=14),
        DenseFrozenRun(model, ids, REFERENCE),
    )
    value = dense.logits[5] - dense.logits[6]
    flows, gradients = dense.flows(value)
    assert why.tokens["flow"].tolist() == pytest.approx(flows["embed"][:, 0].tolist(), abs=1e-4)
    assert set(why.nodes["kind"]) == {"token", "head", "neuron"}
    for node in why.nodes.itertuples():
        name, unit = split(node.label)
        assert node.flow == pytest.approx(flows[name][node.position, unit].item(), abs=1e-4)
        raised = model.head.weight @ (
            model.norm.weight * centred(dense.write(node.label, node.position))
        )
        assert node.promotes == [f"<{i}>" for i in raised.topk(5).indices]

    assert set(why.edges["kind"]) == {"value", "input", "query", "key"}
    for edge in why.edges.dropna().itertuples():
        (name, unit), at = split(edge.target), edge.target_position
        if name == "logits":
            output = value
        elif edge.kind in ("query", "key"):
            scores = dense.scores[name][unit, at, : at + 1]
            lead = scores.max() - (scores.sum() - scores.max()) / at
            output = lead / lead.detach()
        else:
            output = dense.activations[name][at, unit] @ gradients[name][at, unit]
        read = dense.streams[name][{"key": 1, "value": 2}.get(edge.kind, 0)]
        direction = torch.autograd.grad(output, read, retain_graph=True)[0][edge.source_position]
        expected = direction @ dense.write(edge.source, edge.source_position)
        assert edge.weight == pytest.approx(float(expected), abs=1e-4)


def centred(x):
    return x - x.mean()


@pytest.mark.parametrize(
    "make",
    [
        lambda: random_toy(0),
        lambda: random_toy(2, None, "shortformer"),
        lambda: random_toy(3, "RMS", "rotary"),
        lambda: own_modules.build(own_modules.MODELS["a module a head"]),
        lambda: own_modules.build(own_modules.MODELS["MultiheadAttention"]),
        lambda: with_mlps(nn.ReLU(inplace=True)),
        lambda: tiny("gpt2", activation_function="relu2"),
        lambda: tiny("llama").bfloat16(),
    ],
)
def test_other_layouts_are_traced_to_the_tokens(make):
    why = explain(make())
    assert_sums(why)
    assert why.attrs["leaves"] == [] and why.tokens["flow"].abs().sum() > 0


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.Softsign()])
def test_an_mlp_that_cannot_be_made_linear_is_a_leaf(activation):
    why = explain(with_mlps(activation), max_nodes=20)
    assert why.attrs["leaves"] == ["L0N", "L1N"] and why.attrs["untraced"] != 0
    assert "cannot be made linear" in " ".join(str(why).split())
    assert not why.edges["target"].str.contains("N").any()
    terms = why.tokens["flow"].sum() + why.attrs["bias"] + why.attrs["untraced"]
    assert terms == pytest.approx(why.value, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "prompt", "token", "previous"),
    [("wired-2l", "abcab", "c", "L0H0"), ("toy-2l", "if total > limit: total >", " li", "L0H5")],
)
def test_a_repeat_gives_the_induction_circuit(name, prompt, token, previous):
    why = cp.explain_prediction(name, prompt)
    assert why.token == token
    assert_sums(why)
    source = why.tokens["token"].tolist().index(token)
    direct = why.edges.query("target == 'logits' and source.str.contains('L1H')")
    induction = direct.nlargest(1, "weight")["source"].item()
    heads = why.nodes.set_index(["label", "position"])
    last = heads.loc[induction, len(why.tokens) - 1]
    assert last["attends_to"] == source and last["promotes"][0] == token
    key = why.edges.query("target == @induction and kind == 'key'").nlargest(1, "weight")
    assert (key["source"].item(), key["source_position"].item()) == (previous, source)
    assert heads.loc[previous, source]["attends_to"] == source - 1
    assert why.tokens["flow"].idxmax() == source
    assert f"{previous} in its key" in " ".join(str(why).split())
    top, random = why.checks["value"][1:]
    assert top < why.value / 2 < random


def test_means_follow_the_weights_and_the_reference():
    model = tiny("gpt2")
    first = explain(model)
    assert explain(model).nodes.equals(first.nodes)
    model.transformer.wte.weight.data[20:] += 1  # No token of the prompt, but of the reference.
    for reference in (REFERENCE, REFERENCE[:1]):
        why, plain = (
            explain(model, IDS, 3, against=4, reference=reference),
            PlainHooks(model, reference),
        )
        node = why.nodes.iloc[0]
        without = value_of(plain.logits(IDS, [(node["label"], node["position"])]), why)
        assert node["effect"] == pytest.approx(why.value - without, abs=2e-4)


def test_a_hook_that_adds_or_scales_a_write_is_part_of_the_model():
    model, vector = tiny("llama"), torch.linspace(-1, 1, 32)
    layers, reference = model.model.layers, explain(model, IDS, 3)
    layers[0].mlp.down_proj.register_forward_hook(lambda _, args, y: y / 2)
    layers[1].register_forward_pre_hook(lambda _, args: (args[0] + vector, *args[1:]))
    why = explain(model, IDS, 3)
    assert_sums(why)
    assert why.value == pytest.approx(
        value_of(model(IDS[None]).logits[0, -1].detach(), why), abs=1e-4
    )
    assert abs(why.value - reference.value) > 0.01


@pytest.mark.parametrize("change", [lambda x: x / 2, torch.sin, torch.Tensor.detach])
def test_a_hook_that_remakes_the_stream_is_refused(change):
    model = tiny("llama")
    model.model.layers[1].register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))
    with pytest.raises(
        cp.UnsupportedModelError, match="(stream before|gradient reaches) ATTN1.*hook"
    ):
        explain(model)
