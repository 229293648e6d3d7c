"""A task's neurons against plain hooks, and in a model built so that one neuron does it all."""

import numpy as np
import pytest
import torch
from builders import letters, random_toy, tiny
from pairs import both_sides, logit_differences, random_task

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

TASK = random_task((6,) * 8)
CLEAN, CORRUPT = both_sides(TASK)


@pytest.fixture(scope="module")
def model():
    return tiny("llama").requires_grad_(False)


@pytest.fixture(scope="module")
def found(model):
    return cp.find_neurons(model, TASK, top_k=7, batch_size=3)


def metric_keeping(model, kept):
    """The clean metric, with every neuron corrupt but those kept."""
    corrupt, handles = {}, []

    def swap(module, inputs):
        return inputs[0].where(module.kept, corrupt.setdefault(module, inputs[0]))

    for layer, block in enumerate(model.model.layers):
        down = block.mlp.down_proj
        down.kept = torch.tensor([kept(f"L{layer}N{n}") for n in range(down.in_features)])
        handles.append(down.register_forward_pre_hook(swap))
    model(CORRUPT)
    logits = model(CLEAN).logits
    for handle in handles:
        handle.remove()
    return logit_differences(logits, TASK)


def test_the_curve_and_the_knock_out_equal_plain_hooks_on_held_out_pairs(model, found):
    labels, held_out = found.nodes["label"].tolist(), found.attrs["held_out"]
    clean, empty, top_two, circuit, rest = (
        metric_keeping(model, kept)[held_out].mean().item()
        for kept in (
            lambda _: True,
            lambda _: False,
            lambda label: label in labels[:2],
            lambda label: label in labels,
            lambda label: label not in labels,
        )
    )
    curve = found.curve.set_index("size")["faithfulness"]
    np.testing.assert_allclose(
        [curve[2], curve[7], *found.checks["faithfulness"][:2]],
        (np.array([top_two, circuit, circuit, rest]) - empty) / (clean - empty),
        atol=1e-3,
    )
    assert f"faithfulness of {curve[7]:.2f}" in " ".join(str(found).split())


def test_held_out_pairs_give_the_effects_and_the_others_choose(model, found):
    held_out = found.attrs["held_out"]
    others = [pair for pair in range(8) if pair not in held_out]
    estimates = cp.patch(model, TASK[others], "neuron", method="integrated").set_index("label")
    top = estimates["effect"].sort_values(key=abs, ascending=False)[:7]
    assert found.nodes["label"].tolist() == top.index.tolist()
    np.testing.assert_allclose(found.nodes["estimate"], top, atol=1e-4)
    exact = cp.patch(model, TASK[held_out], "neuron", only=found.nodes).set_index("label")
    columns = ["effect", "effect_sem"]
    np.testing.assert_allclose(found.nodes[columns], exact.loc[top.index, columns], atol=1e-3)


def test_promoted_tokens_are_those_that_the_write_raises_most(model, found):
    for node in found.nodes.itertuples():
        write = model.model.layers[node.layer].mlp.down_proj.weight[:, node.neuron]
        ids = (model.lm_head.weight @ (model.model.norm.weight * write)).topk(5).indices
        assert [int(token.strip("<>[]#")) for token in node.promotes] == ids.tolist()


def test_only_real_tokens_are_promoted_and_none_by_a_neuron_that_writes_nothing():
    model, tokenizer = tiny("llama").requires_grad_(False), letters()
    model.model.layers[0].mlp.down_proj.weight[:, 5] = 0
    found = cp.find_neurons(model, TASK, top_k=96, tokenizer=tokenizer).nodes.set_index("label")
    assert found["promotes"]["L0N5"] == []
    write = model.model.norm.weight * model.model.layers[1].mlp.down_proj.weight[:, 7]
    best = (model.lm_head.weight[: len(tokenizer)] @ write).argmax()
    assert found["promotes"]["L1N7"][0].strip() == tokenizer.decode(best)
    assert {token.strip() for token in found["promotes"].sum()} <= set(tokenizer.get_vocab())


def test_the_one_neuron_that_writes_is_found_at_its_position():
    model = tiny("gpt2").requires_grad_(False)
    for block in model.transformer.h:
        block.mlp.c_proj.weight[torch.arange(128) != (11 if block.attn.layer_idx else -1)] = 0
    model.transformer.h[1].mlp.c_fc.bias[11] = 5  # It is always on.
    found = cp.find_neurons(model, random_task((6, 7, 8, 6)), top_k=1)
    assert found.nodes[["label", "acts_at"]].to_numpy().tolist() == [["L1N11", ["end"]]]
    np.testing.assert_allclose(found.checks["faithfulness"], [1, 0, 0], atol=1e-3)


def test_a_model_with_no_neurons_is_refused(model):
    with pytest.raises(cp.InputError, match="has no neuron"):
        cp.find_neurons(random_toy(), TASK)
    with pytest.raises(cp.UnsupportedModelError, match="mixture of experts"):
        cp.find_neurons(tiny("gpt_oss"), TASK)
    with pytest.raises(cp.InputError, match="top_k is 0"):
        cp.find_neurons(model, TASK, top_k=0)
