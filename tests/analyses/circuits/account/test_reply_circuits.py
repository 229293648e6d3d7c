"""Circuits of whole replies and of chats."""

import numpy as np
import pytest
import torch
from chat_templates import chat, chat_model
from test_account import WIRED, described

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

CLEAN, CORRUPT = [[1, 2, 3, 4], [5, 6, 7, 8, 9]], [[1, 9, 3, 4], [5, 2, 7, 8, 9]]
ANSWERS, WRONG = [[11, 12, 13], [14, 15]], [[16, 17], [14, 18, 19, 20]]


@pytest.fixture(scope="module")
def model():
    return chat_model("smollm2").requires_grad_(False)


@pytest.fixture(scope="module")
def chats():
    words = ["cat", "dog", "bird", "ox"]
    sides = ([chat(f"Say {word}.", system="Hi") for word in x] for x in (words, words[::-1]))
    return cp.Task(*sides, words, unequal="align", positions={"word": [cp.Span(x) for x in words]})


def log_prob(model, prompt, twin, answer, kept):
    """Of the answer, with each MLP's neurons corrupt but for `kept`, and only from `kept[2]` on."""
    corrupt, handles = {}, []

    def swap(module, inputs):
        new = corrupt.setdefault(module, inputs[0]).clone()
        if module is model.model.layers[kept[0]].mlp.down_proj:
            new[:, len(prompt) :, kept[1]] = inputs[0][:, len(prompt) :, kept[1]]
        return new

    for block in model.model.layers:
        handles.append(block.mlp.down_proj.register_forward_pre_hook(swap))
    logits = [model(torch.tensor([ids + answer[:-1]])).logits for ids in (twin, prompt)][1]
    for handle in handles:
        handle.remove()
    return logits[0, len(prompt) - 1 :].log_softmax(1)[range(len(answer)), answer].sum().item()


def test_neurons_kept_only_in_the_reply_equal_plain_hooks(model):
    task = cp.Task(CLEAN, CORRUPT, ANSWERS, WRONG, long_answers="all")
    circuit = {"label": ["L0N3", "L0N5"], "position": ["reply"] * 2}
    row = cp.evaluate_circuit(model, task, circuit, prepend_bos=False).iloc[0]
    for name, neurons in (("circuit", [3, 5]), ("empty", [])):
        right, wrong = (
            [
                log_prob(model, *pair, (0, neurons))
                for pair in zip(CLEAN, CORRUPT, side, strict=True)
            ]
            for side in (ANSWERS, WRONG)
        )
        assert row[name] == pytest.approx(np.subtract(right, wrong).mean(), abs=1e-4)
    assert abs(row["circuit"] - row["empty"]) > 1e-3


@pytest.mark.parametrize("method", ["resample", "mean"])
def test_every_node_or_edge_of_a_chat_is_the_whole_model(model, chats, method):
    edges = cp.score_edges(model, chats, steps=1)
    for circuit in (edges, edges["source"].unique()):
        row = cp.evaluate_circuit(model, chats, circuit, method=method).iloc[0]
        np.testing.assert_allclose(row[["faithfulness", "error", "kl"]], [1, 0, 0], atol=2e-3)


def test_a_chats_neurons_act_at_its_spans_and_can_be_tested_again(model, chats):
    found = cp.find_neurons(model, chats, top_k=20)
    assert {"word", "reply"} <= set(found.nodes["acts_at"].sum())
    again = cp.evaluate_circuit(model, chats[found.attrs["held_out"]], found)
    assert again["faithfulness"].item() == pytest.approx(found.checks["faithfulness"][0], abs=1e-3)


def test_a_chats_circuit_acts_at_roles_and_its_example_has_them(model, chats):
    circuit = described(model, chats, 12)
    example = circuit.example
    assert len(example["names"]) == len(example["roles"]) == len(example["clean"])
    roles = {"system": "system", "user": "user", "word": "user", "reply": "assistant"}
    assert [roles.get(name, "template") for name in example["names"]] == example["roles"]
    assert "user is the user's last message" in circuit.sentences()[-1]
    assert "word" in circuit.nodes["position"].tolist()
    at_positions = cp.evaluate_circuit(model, chats, circuit, by_position=True)["faithfulness"]
    assert at_positions.item() == pytest.approx(circuit.checks["faithfulness"][3], abs=1e-3)


def test_the_wired_heads_copy_a_reply_of_several_tokens(wired):
    task = cp.Task(["xabcdya", "xefghye"], ["xmnopya", "xqrstye"], ["bcd", "fgh"])
    circuit = described(wired, task, [*WIRED, "embed->L1H0.v"])
    assert circuit.checks["faithfulness"][0] == pytest.approx(1, abs=0.05)
    assert circuit.nodes["role"].tolist() == ["", "previous_token", "induction"]
    assert set(circuit.nodes["acts_at"][2].split(", ")) == {"end", "reply"}
