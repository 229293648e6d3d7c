import numpy as np
import pandas as pd
import pytest
from builders import random_toy, tiny
from pairs import random_task

import circuit_probe as cp
from circuit_probe.circuits.random_circuits import random_circuit
from circuit_probe.patching.nodes import Nodes
from circuit_probe.runtime.entry import analysis

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")


@pytest.fixture(scope="module")
def toy():
    model = cp.load("toy-2l")
    task = cp.make_task("induction", model, n=24)
    return model, task, cp.find_circuit(model, task)


@pytest.fixture(scope="module")
def nodes():
    return analysis()(lambda session: Nodes(session))(tiny("gpt2"))


def joined(edges):
    return set(edges["source"] + "→" + edges["target"])


def test_the_wired_circuit_is_found_whole_and_alone(wired):
    circuit = cp.find_circuit(wired, cp.make_task("induction", wired, n=8))
    assert joined(circuit.edges) == {"embed→L0H0.v", "L0H0→L1H0.k", "L1H0→logits"}
    heads = circuit.nodes.set_index("label")[["position", "attends_to", "role"]]
    assert heads.loc["L0H0"].tolist() == ["b", "a", "previous_token"]
    assert heads.loc["L1H0"].tolist() == ["end", "b", "induction"]
    assert circuit.checks["faithfulness"].tolist() == pytest.approx([1, 0, 0], abs=0.01)
    assert str(circuit).startswith("wired-2l has a circuit of 3 edges, of 81, through 2 heads.")


def test_the_toys_previous_token_head_feeds_the_keys_of_its_induction_head(toy):
    _, _, circuit = toy
    assert {"embed→L0H5.v", "L0H5→L1H2.k", "L1H2→logits"} <= joined(circuit.edges)
    assert len(circuit.edges) <= 11 and circuit.curve["faithfulness"].iloc[0] < 0.7
    roles = circuit.nodes.set_index("label")["role"]
    assert (roles["L0H5"], roles["L1H2"]) == ("previous_token", "induction")


def test_every_figure_is_that_of_the_held_out_pairs(toy):
    model, task, circuit = toy
    held_out = task[circuit.pairs["held_out"].to_numpy()]
    assert len(held_out) == 12

    def kept(edges):
        return cp.evaluate_circuit(model, held_out, edges).iloc[0]

    whole, checks = kept(circuit), circuit.checks.set_index("condition")
    columns = ["size", "faithfulness", "faithfulness_sem", "error"]
    on_curve = circuit.curve.set_index("size", drop=False).loc[len(circuit.edges)]
    np.testing.assert_allclose(on_curve[columns], whole[columns], atol=1e-4)
    assert checks["faithfulness"]["circuit"] == pytest.approx(whole["faithfulness"], abs=1e-4)
    assert circuit.pairs.query("held_out")["circuit"].mean() == pytest.approx(
        whole["circuit"], 1e-4
    )
    for index, effect in circuit.edges["effect"].items():
        fall = whole["faithfulness"] - kept(circuit.edges.drop(index))["faithfulness"]
        assert effect == pytest.approx(fall, abs=1e-4)
    for node in circuit.nodes.itertuples():
        rest = kept(circuit.edges[circuit.edges["source"] != node.label])
        assert node.effect == pytest.approx(whole["faithfulness"] - rest["faithfulness"], abs=1e-4)
    everything = cp.score_edges(model, held_out, steps=1)
    others = everything[
        ~(everything["source"] + "→" + everything["target"]).isin(joined(circuit.edges))
    ]
    assert checks["faithfulness"]["without_circuit"] == pytest.approx(
        kept(others)["faithfulness"], abs=1e-4
    )


def test_held_out_pairs_choose_nothing_and_are_heard_when_they_disagree(wired):
    task = cp.make_task("induction", wired, n=16)
    first = cp.find_circuit(wired, task)
    held_out = first.pairs["held_out"].to_numpy()

    def metric(logits, index):
        """On held-out pairs it asks for more: the circuit keeps the lead, but not this."""
        right, wrong = (np.array(ids)[index, 0] for ids in (task.answers, task.wrong))
        rows = np.arange(len(index))
        return logits[rows, right] - logits[rows, wrong] * logits.new_tensor(
            1 + 4 * held_out[index]
        )

    second = cp.find_circuit(wired, cp.Task(task.clean, task.corrupt, metric=metric))
    assert joined(second.edges) == joined(first.edges)
    second.checks.loc[0, "faithfulness"] = 0.7
    assert "held-out pairs disagree" in str(second) and "disagree" not in str(first)


@pytest.mark.parametrize("family", ["olmo2", "gptj", "lfm2"])
def test_taking_out_one_edge_reuses_the_rest_of_the_run_rightly(family):
    model, pairs = tiny(family), random_task((6, 7, 6, 8, 6, 7, 6, 8, 7, 7))
    task = cp.Task(pairs.clean, pairs.corrupt)
    circuit = cp.find_circuit(model, task, faithfulness=0.3, max_edges=40)
    held_out = task[circuit.pairs["held_out"].to_numpy()]
    whole = circuit.checks["faithfulness"][0]
    assert circuit.found
    for index, effect in circuit.edges["effect"][::5].items():
        rest = cp.evaluate_circuit(model, held_out, circuit.edges.drop(index))
        assert effect == pytest.approx(whole - rest["faithfulness"].item(), abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_model_has_no_circuit(seed):
    model = random_toy(seed=seed) if seed % 2 else tiny(["gpt2", "llama"][seed // 2])
    with pytest.warns(UserWarning):
        circuit = cp.find_circuit(model, cp.make_task("induction", model, seed=seed))
    assert not circuit.found and circuit.edges.empty and str(circuit).startswith("No circuit")


def test_too_few_edges_are_said_to_be_too_few(toy):
    model, task, _ = toy
    circuit = cp.find_circuit(model, task, max_edges=3)
    assert not circuit.found and "at most 3 edges" in str(circuit) and len(circuit.curve)


def test_batches_of_any_size_find_the_same_circuit(wired):
    task = cp.make_task("induction", wired, n=8)
    together, apart = (cp.find_circuit(wired, task, batch_size=size) for size in (None, 3))
    pd.testing.assert_frame_equal(together.nodes, apart.nodes, atol=1e-4)


def test_a_pair_and_its_reverse_are_never_on_opposite_sides(wired):
    task = cp.make_task("induction", wired, n=4)
    sides, tokens = (task.clean, task.corrupt), (task.answers, task.wrong)
    twice = cp.Task(*(a + b for a, b in (sides, sides[::-1], tokens, tokens[::-1])))
    held_out = cp.find_circuit(wired, twice).pairs["held_out"].tolist()
    assert held_out[:4] == held_out[4:] and sum(held_out) == 4
    with pytest.raises(cp.InputError, match="at least 4"):
        cp.find_circuit(wired, task[:3])


@pytest.mark.parametrize("size", [1, 2, 7, 60, 110])
@pytest.mark.parametrize("seed", range(12))
def test_a_random_control_is_connected_and_of_the_same_size(size, seed, nodes):
    edges = random_circuit(nodes, size, np.random.RandomState(seed))
    assert edges.sum() == size and not (edges & ~nodes.edges).any()
    sources, readers = set(edges.nonzero()[1]) - {0}, set(nodes.owner[edges.any(1)]) - {-1}
    assert sources == readers


def test_a_circuit_of_two_edges_and_a_model_with_no_layers_are_searched(wired):
    rows = [("xbyd" + a, "xbyd" + b, c, d) for a, b, c, d in ("xybd", "yxdb")]
    rows += [("pqrs" + a, "pqrs" + b, c, d) for a, b, c, d in ("prqs", "rpsq")]
    circuit = cp.find_circuit(wired, cp.Task(*map(list, zip(*rows, strict=True))))
    assert joined(circuit.edges) == {"embed→L1H0.q", "L1H0→logits"}
    bigrams = cp.Task([[0, i] for i in range(1, 41)], [[0, i] for i in range(41, 81)])
    assert joined(cp.find_circuit("toy-0l", bigrams).edges) == {"embed→logits"}


def test_a_head_that_works_against_the_answer_is_a_suppressor(wired):
    attn = wired.blocks[1].attn
    for weight in (attn.W_Q, attn.W_K, attn.W_V):
        weight.data[2] = weight.data[0]
    attn.W_O.data[2] = -0.4 * attn.W_O.data[0]
    circuit = cp.find_circuit(wired, cp.make_task("induction", wired, n=8))
    head = circuit.nodes.set_index("label").loc["L1H2"]
    assert head["role"] == "suppressor" and head["effect"] == pytest.approx(-0.4 / 0.6, abs=0.01)
