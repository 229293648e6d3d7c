"""What a circuit's account says is true of every node that it names."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy, tiny
from pairs import random_task

import circuit_probe as cp
from circuit_probe.analyses.circuits.account import held_out
from circuit_probe.analyses.circuits.account.grouping import group_nodes, tell_groups
from circuit_probe.analyses.circuits.account.held_out import describe, example_of, random_circuit
from circuit_probe.analyses.circuits.account.positions import Positions, where_edges_act
from circuit_probe.analyses.circuits.account.words import split_positions
from circuit_probe.analyses.circuits.edges.edge_checks import checked_graph
from circuit_probe.analyses.circuits.edges.measuring import Runners, measure_circuits
from circuit_probe.analyses.circuits.result import make_circuit
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.labels import parse_place
from circuit_probe.models.loading.live import take

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

WIRED = ["embed->L0H0.v", "L0H0->L1H0.k", "L1H0->logits"]


def with_session(model, work):
    return in_session(take(model, None, "float32"), Options(), work)


def described(model, task, edges, seed=0):
    """The circuit of these edges, or of so many random ones, described on all the pairs."""

    def work(session):
        paired, nodes = PairedTask(session, task), session.once(Nodes)
        runners, pairs = Runners(checked_graph(paired), paired), list(range(len(paired)))
        if isinstance(edges, int):
            kept = random_circuit(nodes, edges, np.random.default_rng(seed))
        else:
            kept = np.zeros_like(nodes.edges)
            for edge in edges:
                kept[nodes.edge(*edge.split("->"))] = True
        (whole,) = measure_circuits(runners, pairs, [kept])
        acting = where_edges_act(runners, pairs, kept)
        tables = describe(runners, pairs, pairs, kept, acting, whole, seed)
        counts = dict.fromkeys(["n_effect_pairs", "n_distinct_pairs", "n_pairs_needed"], len(pairs))
        attrs = paired.attrs(faithfulness=0.9) | counts | {"n_edges": 0, "search_faithfulness": 1}
        return make_circuit(tables, attrs, example_of(paired, pairs), task, "")

    return with_session(model, work)


@pytest.fixture(scope="module")
def wired_circuit():
    return described(cp.load("wired-2l"), cp.make_task("induction", "wired-2l", n=4), WIRED)


def copy_the_induction_head(wired, gain):
    attn = wired.blocks[1].attn
    for weight in (attn.W_Q, attn.W_K, attn.W_V):
        weight.data[2] = weight.data[0]
    attn.W_O.data[2] = gain * attn.W_O.data[0]
    return wired, cp.make_task("induction", wired, n=4)


def test_the_wired_circuit_is_told_as_it_was_built(wired_circuit):
    circuit = wired_circuit
    heads = circuit.nodes.set_index("label")[["position", "attends_to", "role"]]
    assert heads.loc["L0H0"].tolist() == ["b", "a", "previous_token"]
    assert heads.loc["L1H0"].tolist() == ["end", "b", "induction"]
    # The twins swap [a] and [c], so the first head matters after each, and the second at the end.
    acts_at = {edge.target: set(edge.acts_at.split(", ")) for edge in circuit.edges.itertuples()}
    assert acts_at == {"L0H0.v": {"a", "c"}, "L1H0.k": {"b", "d"}, "logits": {"end"}}
    columns = ["source", "position", "target", "kind", "target_position"]
    assert circuit.group_edges[columns].values.tolist() == [
        ["embed", "a", "previous-token heads", "value", "b"],
        ["previous-token heads", "b", "induction heads", "key", "end"],
        ["induction heads", "end", "logits", "input", "end"],
    ]
    assert circuit.sentences()[3] == (
        "2. Previous-token head L0H0 (1.00) acts mainly at b, where it looks at a, and at d. "
        "From b, it steers the keys of L1H0 at end (1.00)."
    )
    assert circuit.left_out.empty and "b is the answer" in circuit.sentences()[-1]


def test_the_account_doubts_a_circuit_that_random_ones_rival(wired_circuit):
    assert "Random circuits of this size" not in str(wired_circuit)
    rivalled = replace(wired_circuit, checks=wired_circuit.checks.assign(faithfulness=0.95))
    assert rivalled.sentences()[1].startswith("Random circuits of this size have 0.95")


def test_the_account_counts_the_edges_that_some_seed_did_not_choose(wired_circuit):
    unsure = replace(wired_circuit, edges=wired_circuit.edges.assign(stability=[1, 1, 0.5]))
    assert "The seeds disagree on 1 of" in str(unsure) and "seed" not in str(wired_circuit)


def test_a_found_circuits_nodes_are_kept_everywhere(wired, wired_circuit, tmp_path):
    nodes, task = wired_circuit.nodes, wired_circuit.task
    cp.export(nodes, tmp_path / "nodes.csv")
    everywhere, *same, restricted = (
        cp.evaluate_circuit(wired, task, each)["faithfulness"].item()
        for each in (nodes["label"], nodes, tmp_path / "nodes.csv", nodes[["label", "position"]])
    )
    assert same == [everywhere] * 2 and everywhere > 0.99 and restricted < 0.9


@pytest.mark.parametrize("gain", [-0.4, -0.2])
def test_a_head_that_works_against_the_answer_is_a_suppressor_in_or_out(wired, gain):
    inside = ["L0H0->L1H2.k", "L1H2->logits"] if gain == -0.4 else []
    circuit = described(*copy_the_induction_head(wired, gain), WIRED + inside)
    head = (circuit.nodes if inside else circuit.left_out).set_index("label").loc["L1H2"]
    assert head[["position", "attends_to", "role"]].tolist() == ["end", "b", "suppressor"]
    assert head["model_effect"] == pytest.approx(gain / (1 + gain), abs=0.01)
    if inside:
        assert head["effect"] == pytest.approx(gain / (1 + gain), abs=0.01)
        assert head["group"] == "suppressors"
    else:
        assert "L1H2 (-0.25, a suppressor, at end, looks at b)" in " ".join(circuit.sentences())


def test_a_weak_group_is_listed_with_no_story(wired):
    edges = [*WIRED, "L0H0->L1H2.k", "L1H2->logits"]
    circuit = described(*copy_the_induction_head(wired, -0.05), edges)
    assert "Weaker groups: L1H2 (-0.05)." in circuit.sentences()
    assert str(circuit).count("L1H2") == 1
    circuit.groups["model_effect"] = -0.4
    assert "Weaker groups: L1H2 (-0.05, but -0.40 in the whole model)." in circuit.sentences()


@pytest.mark.parametrize(
    ("family", "lengths"),
    [("gpt2", (7, 7, 7, 7)), ("llama", (6, 8, 7, 6)), ("gptj", (7, 6, 6, 8)), ("lfm2", (7,) * 4)],
)
def test_nothing_flows_backwards_and_each_member_acts_where_its_group_does(
    family, lengths, monkeypatch
):
    monkeypatch.setattr("circuit_probe.analyses.circuits.account.positions._RUNS", 1)
    pairs = random_task(lengths)
    task = cp.Task(pairs.clean, pairs.corrupt, positions={"moving": [2, 3, 3, 2]})
    circuit = described(tiny(family), task, 30, seed=len(family))
    nodes, groups = circuit.nodes.set_index("label"), circuit.groups.set_index("group")

    def index(position):
        return {"end": np.array(lengths) - 1, "moving": np.array([2, 3, 3, 2])}.get(
            position, None if isinstance(position, str) else np.mod(position, lengths)
        )

    def in_order(first, second):
        return "unnamed" in (first, second) or (index(first) <= index(second)).all()

    assert sorted(", ".join(groups["nodes"]).split(", ")) == sorted(nodes.index)
    for title, group in groups.iterrows():
        for _, node in nodes.loc[group["nodes"].split(", ")].iterrows():
            said = ["position", "attends_to", "role"]
            assert node[said].tolist() == group[said].tolist() and node["group"] == title
            assert set(split_positions(group["acts_at"])) <= set(split_positions(node["acts_at"]))
        assert group["attends_to"] is None or in_order(group["attends_to"], group["position"])
    edges = circuit.edges.assign(reader=circuit.edges["target"].str.split(".").str[0])
    group_of = {**nodes["group"], "logits": "logits"}
    assert circuit.group_edges["n_edges"].sum() == len(edges) == 30
    for row in circuit.group_edges.itertuples():
        for source in row.source_nodes.split(", "):
            own = edges[(edges["source"] == source) & (edges["reader"].map(group_of) == row.target)]
            assert group_of[source] == row.source
            assert any(row.position in split_positions(cell) for cell in own["acts_at"])
            layers = [parse_place(label).layer for label in (source, *own["reader"])]
            assert None in layers or layers[0] == min(layers)
        assert row.target_position is None or in_order(row.position, row.target_position)
        if row.kind == "query" or row.target == "logits" or row.target.startswith("MLP"):
            assert row.target_position == row.position
        assert row.target != "logits" or row.position == "end"
    # Index 2 and 3 are the named token in some pairs, so they name nothing.
    cited = {at for cell in edges["acts_at"] for at in split_positions(cell)} - {"unnamed"}
    columns = np.array([index(at) for at in cited])
    assert all(len(set(column)) == len(cited) for column in columns.T)


def test_one_token_has_one_name():
    def names(lengths, positions):
        task = random_task(lengths, positions=positions)
        found = with_session(random_toy(), lambda session: Positions(PairedTask(session, task)))
        return [[found.names[each] for each in row if each >= 0] for row in found.column]

    assert names((6, 6), {"x": [2, 3], "last": -1}) == [
        [0, 1, "x", "unnamed", 4, "end"],
        [0, 1, "unnamed", "x", 4, "end"],
    ]
    assert names((6, 7), {"x": 1}) == [
        [0, "x", -4, -3, -2, "end"],
        [0, "x", "unnamed", -4, -3, -2, "end"],
    ]


@pytest.mark.parametrize("window", [None, 3])
def test_even_attention_gives_no_role_and_looks_nowhere(window):
    model = tiny("mistral", sliding_window=window).requires_grad_(False)
    model.model.layers[0].self_attn.q_proj.weight.zero_()
    task = cp.Task([[3, 7, 5, 9], [4, 8, 6, 2]], [[3, 7, 8, 9], [4, 8, 7, 2]])
    circuit = described(model, task, ["embed->L0H1.v", "L0H1->MLP0", "MLP0->logits"])
    head = circuit.nodes.set_index("label").loc["L0H1"]
    assert head["role"] == "" and head["attends_to"] is None


@pytest.mark.parametrize(("place", "expected"), [(2, ["mover", 2]), (4, ["", "end"])])
@torch.no_grad()
def test_a_mover_looks_at_the_position_whose_values_carry_its_effect(place, expected):
    """It gives 0.7 of its attention to a token that both twins share, and 0.1 to the other."""
    model = random_toy(1, None)
    model.W_U.copy_(model.W_E.T)
    model.blocks[0].attn.W_O.copy_(model.blocks[0].attn.W_V.mT)
    prompts = [[x if at == place else at + 10 for at in range(5)] for x in (5, 6, 7, 8)]
    task = cp.Task(prompts[:2], prompts[2:], [5, 6], [7, 8])

    def look(pattern, hook):
        if pattern.shape[2] != 5:
            return pattern
        last = pattern.new_tensor([0.05, 0.7, 0.1, 0.05, 0.1]).expand_as(pattern[:, :, -1:])
        return torch.cat([pattern[:, :, :-1], last], 2)

    with model.hooks([("blocks.0.attn.hook_pattern", look)]):
        circuit = described(model, task, ["embed->L0H0.v", "L0H0->logits"])
    assert circuit.nodes.loc[1, ["role", "attends_to"]].tolist() == expected


def test_heads_that_read_the_wrong_answer_and_steer_the_movers_are_inhibition_heads():
    found = held_out._Described.__new__(held_out._Described)
    task = cp.Task([[1, 5, 6, 2]] * 2, [[1, 7, 8, 2]] * 2, [5] * 2, [6] * 2)
    found.paired = with_session(random_toy(), lambda session: PairedTask(session, task))
    found.sample, found.source, found.reader = [0, 1], np.arange(4), np.array([3, 3, 3, -1])
    nodes = pd.DataFrame({"role": ["", "", "", "mover"], "attends_to": [2, 1, 2, 1]})
    edges = pd.DataFrame({"kind": ["query", "query", "value", "input"], "effect": 0.5})
    assert found._inhibiting(nodes, edges) == [0]


def test_unlike_nodes_stay_apart_and_only_the_twelve_strongest_groups_are_told():
    heads = pd.DataFrame({"label": [f"L{i}H0" for i in range(20)], "position": range(20)})
    heads = heads.assign(attends_to=None, role="", effect=np.arange(20) / 20, model_effect=0.0)
    groups = group_nodes(heads.assign(strong_at=[[]] * 20)).assign(effect=heads["effect"])
    none = pd.DataFrame(columns=["source", "target"])
    assert groups["nodes"].tolist() == heads["label"].tolist()
    told = tell_groups(groups, none, {"clean": ["x"] * 20, "positions": {"end": 19}})
    assert told["minor"].tolist() == [True] * 8 + [False] * 12


@pytest.mark.parametrize("size", [1, 2, 7, 60, 110])
def test_a_random_control_is_connected_and_of_the_same_size(size):
    nodes = with_session(tiny("gpt2"), Nodes)
    for seed in range(12):
        edges = random_circuit(nodes, size, np.random.default_rng(seed))
        assert edges.sum() == size and not (edges & ~nodes.edges).any()
        sources, readers = set(edges.nonzero()[1]) - {0}, set(nodes.owner[edges.any(1)]) - {-1}
        assert sources == readers
