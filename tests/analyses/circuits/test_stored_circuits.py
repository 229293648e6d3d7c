"""Storing, reading and comparing circuits. The samples in formats/circuits are never rewritten."""

import json
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import random_toy, tiny
from chat_templates import chat, chat_model
from pairs import random_task

import circuit_probe as cp
from circuit_probe.analyses.circuits.result import COLUMNS
from circuit_probe.inputs.files.result_files import parse_result

SAMPLES = Path(__file__).parents[2] / "formats" / "circuits"
WIRED = {("embed", "L0H0.v"), ("L0H0", "L1H0.k"), ("L1H0", "logits")}


@pytest.fixture(scope="module")
def circuit():
    return cp.find_circuit("wired-2l", cp.make_task("induction", "wired-2l", n=8), effort=0.2)


def pairs(edges):
    return set(zip(edges["source"], edges["target"], strict=True))


def edge_table(*edges):
    return pd.DataFrame([edge.split() for edge in edges], columns=["source", "target"])


def test_a_stored_circuit_comes_back_whole_and_needs_no_model(circuit, tmp_path):
    cp.export(circuit, tmp_path / "c.json")
    # Another program may indent it, and give it a byte-order mark and other line endings.
    text = json.dumps(json.loads((tmp_path / "c.json").read_text()), indent=1)
    (tmp_path / "c.json").write_text(text, "utf-8-sig", newline="\r\n")
    read = cp.read_circuit(tmp_path / "c.json")
    for name in COLUMNS:
        pd.testing.assert_frame_equal(getattr(read, name), getattr(circuit, name), check_exact=True)
    assert (read.task, read.task.name) == (circuit.task, "induction")
    assert (read.attrs, read.example, str(read)) == (circuit.attrs, circuit.example, str(circuit))
    assert cp.plot_circuit(read).axes


@pytest.mark.parametrize("name", ["circuit_v1.json", "circuit_v2.json"])
def test_the_sample_of_each_version_opens_and_still_does_its_task(name):
    read = cp.read_circuit(SAMPLES / name)
    assert pairs(read.edges) == pairs(read.at(3)) == WIRED and "3 edges" in str(read)
    assert read.group_edges["target_position"].tolist() == ["b", "end", "end"]
    assert read.scores["rank"].tolist() == list(range(1, 82))
    assert read.example["names"][:4] == [0, 1, "a", "b"]
    assert f"2. {read.groups['sentence'][1]}" in read.sentences()
    found = cp.evaluate_circuit("wired-2l", read.task, SAMPLES / name)
    assert found["faithfulness"].item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("moved", [False, True])
def test_a_version_1_circuit_says_only_what_its_tables_support_and_loses_nothing(tmp_path, moved):
    """It has a mover, L1H2, in one group with L0H2, and two targets under one verb."""
    path = SAMPLES / "circuit_merged_v1.json"
    stored = parse_result(json.loads(path.read_text()), path)
    if moved:
        stored.tables["nodes"].loc[8, "position"] = -2
    before = {name: table.copy() for name, table in stored.tables.items()}
    cp.export(cp.Circuit._from_stored(stored, path), tmp_path / "c.json")
    read = cp.read_circuit(tmp_path / "c.json")
    for name, table in before.items():
        kept = read.tables[name].assign(**read.superseded.get(name, {}))[table.columns]
        assert kept.astype(object).to_json() == table.astype(object).to_json()

    groups, nodes = read.groups.set_index("group"), read.nodes.set_index("label")
    for node in nodes.itertuples():
        for name in ("position", "attends_to", "role"):
            assert groups.loc[node.group, name] in (None, "", getattr(node, name))
    where = "different positions" if moved else "end, where they look at x"
    assert groups["name"]["heads like L0H2"].startswith(f"act mainly at {where}. L0H2 feeds MLP0")
    for row in read.group_edges.query("kind in ('key', 'value')").itertuples():
        looks = set(nodes["attends_to"][row.target_nodes.split(", ")])
        assert row.target_position is None or looks == {row.position}
    cp.export(read, tmp_path / "c.html")
    assert "heads at end" not in (str(read) + (tmp_path / "c.html").read_text("utf-8")).lower()


@pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")
@pytest.mark.parametrize("kind", ["neurons", "induction"])
def test_neurons_and_induction_circuits_are_stored_and_read_back(kind, wired, tmp_path):
    if kind == "neurons":
        model, task = tiny("llama"), random_task((6,) * 4)
        found = cp.find_neurons(model, task, top_k=2)
    else:
        model, task = wired, cp.make_task("induction", wired, n=2)
        found = cp.find_induction_circuit(wired, n_sequences=2, seq_len=21)
    cp.export(found, tmp_path / "c.json")
    read, sample = map(cp.read_circuit, (tmp_path / "c.json", SAMPLES / f"{kind}_v2.json"))
    for name, table in found.tables.items():
        pd.testing.assert_frame_equal(read.tables[name], table, check_exact=True)
        assert set(sample.tables[name]) <= set(table)
    assert str(read) == str(found) and type(sample) is type(found) and sample.sentences()
    tested = (cp.evaluate_circuit(model, task, each) for each in (found, tmp_path / "c.json"))
    pd.testing.assert_frame_equal(*tested)


@pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")
@pytest.mark.parametrize(("version", "chosen"), [(1, " user"), (2, "a user b")])
def test_a_word_in_a_version_1_chat_does_not_become_a_role(circuit, tmp_path, version, chosen):
    task = cp.Task([chat("a user b")], [chat("x user b")], ["c"], positions={"who": "user"})
    cp.export(replace(circuit, task=task), tmp_path / "c.json")
    stored = json.loads((tmp_path / "c.json").read_text()) | {"format_version": version}
    (tmp_path / "c.json").write_text(json.dumps(stored))
    read = cp.read_circuit(tmp_path / "c.json").task
    table = cp.patch(chat_model("smollm2"), read, "residual", by_position="who", only=0)
    assert table["token"].item() == chosen


def test_a_search_that_found_nothing_is_stored_too(tmp_path):
    none = cp.find_circuit(random_toy(), random_task((6,) * 8), effort=0.1)
    cp.export(none, tmp_path / "c.json")
    read = cp.read_circuit(tmp_path / "c.json")
    assert not read.found and str(read) == str(none)


def test_a_metric_that_is_a_function_is_not_replaced_by_another(circuit, tmp_path):
    task = cp.Task(**circuit.task.arguments() | {"metric": lambda logits, index: logits[:, 0]})
    cp.export(replace(circuit, task=task), tmp_path / "c.json")
    read = cp.read_circuit(tmp_path / "c.json")
    assert read.task.clean == task.clean
    with pytest.raises(cp.InputError, match="metric was a function"):
        cp.evaluate_circuit("wired-2l", read.task, read)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: text.replace('"L1H0.k"', '"L1H1.k"', 1), "has changed since"),
        (lambda text: text.replace('"tables"', '"table"'), "damaged: it has no 'tables'"),
        (lambda text: text.replace('"float64"', '"os.system"', 1), "unknown type"),
        (lambda text: text.replace('"values": ["', '"values": [0, "', 1), "damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "Upgrade"),
        (lambda text: "[]", "JSON object"),
        (lambda text: '{"n_layers": 2}', "not a result"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, damage, message):
    (tmp_path / "c.json").write_text(damage((SAMPLES / "circuit_v1.json").read_text()))
    with pytest.raises(cp.InputError, match=message):
        cp.read_circuit(tmp_path / "c.json")


def test_a_wrong_name_or_format_is_refused_and_nothing_is_written(circuit, tmp_path):
    with pytest.raises(cp.InputError, match=r"must end in .json.*\.edges"):
        cp.export(circuit, tmp_path / "c.csv")
    with pytest.raises(cp.InputError, match="Did you mean 'mib'"):
        cp.export(circuit, tmp_path / "c.json", format="MIB")
    with pytest.raises(cp.InputError, match="to_json"):
        cp.read_circuit(tmp_path / "c.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["circuit_v1.json", "mib_graph.json"])
def test_a_file_for_another_model_is_refused(name):
    with pytest.raises(cp.InputError, match="This circuit is of"):
        cp.evaluate_circuit("toy-2l", "induction", cp.read_circuit(SAMPLES / name))


def mib_edge_names(n_layers, n_heads, parallel):
    """In EAP-IG, each head's three inputs and each MLP read all that is already in the stream."""
    names, stream = set(), ["input"]
    for layer in range(n_layers):
        heads = [f"a{layer}.h{head}" for head in range(n_heads)]
        names |= {f"{s}->{h}<{letter}>" for s, h, letter in product(stream, heads, "qkv")}
        names |= {f"{source}->m{layer}" for source in (stream if parallel else stream + heads)}
        stream += [*heads, f"m{layer}"]
    return names | {f"{source}->logits" for source in stream}, {*stream, "logits"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "parallel"), [("gpt2", False), ("gpt_neox", True)])
def test_a_mib_graph_has_exactly_the_nodes_and_edges_of_eap_ig(tmp_path, family, parallel):
    model, prompts = tiny(family), random_task((6,) * 8)
    found = cp.find_circuit(
        model, cp.Task(prompts.clean, prompts.corrupt), max_edges=3, effort=0.01
    )
    cp.export(found, tmp_path / "mib.json", format="mib")
    graph = json.loads((tmp_path / "mib.json").read_text())
    shape = {"n_layers": 2, "n_heads": 4, "d_model": model.config.hidden_size}
    assert graph["cfg"] == shape | {"parallel_attn_mlp": parallel}
    assert (set(graph["edges"]), set(graph["nodes"])) == mib_edge_names(2, 4, parallel)
    assert min(edge["score"] for edge in graph["edges"].values()) > 0
    read = cp.read_circuit(tmp_path / "mib.json")
    assert pairs(read.edges) == pairs(found.edges)
    # MIB's apply_topn takes the n largest scores, with or without their signs.
    scores = np.sort([edge["score"] for edge in graph["edges"].values()])[::-1]
    for n in found.scores["size"].unique():
        assert n == len(scores) or scores[n - 1] > scores[n]
    for n in range(40):
        assert pairs(read.at(n)) == pairs(found.at(n))


def test_a_mib_graph_keeps_the_circuits_nodes_and_edges(circuit, tmp_path):
    cp.export(circuit, tmp_path / "mib.json", format="mib")
    graph = json.loads((tmp_path / "mib.json").read_text())
    nodes, edges = ({k for k, v in graph[x].items() if v["in_graph"]} for x in ("nodes", "edges"))
    assert nodes == {"input", "a0.h0", "a1.h0", "logits"}
    assert edges == {"input->a0.h0<v>", "a0.h0->a1.h0<k>", "a1.h0->logits"}
    mixed = replace(circuit, scores=circuit.scores.replace({"L0H1": "MIX0"}))
    with pytest.raises(cp.InputError, match="cannot hold the edge MIX0"):
        cp.export(mixed, tmp_path / "mib.json", format="mib")


def test_a_mib_graph_is_read_ranked_by_size_tested_and_written_as_it_was(circuit, tmp_path):
    read = cp.read_circuit(SAMPLES / "mib_graph.json")
    assert pairs(read.edges) == WIRED and pairs(read.at(4)) == WIRED | {("L0H1", "logits")}
    found = cp.evaluate_circuit("wired-2l", circuit.task, read)
    assert found["faithfulness"].item() == pytest.approx(1, abs=0.01)
    assert "not yet tested" in str(read) and cp.plot_circuit(read).axes
    cp.export(read, tmp_path / "again.json", format="mib")
    before, after = (
        json.loads(p.read_text()) for p in (SAMPLES / "mib_graph.json", tmp_path / "again.json")
    )
    assert after["edges"] == before["edges"]
    cp.export(read, tmp_path / "ours.json")
    assert pairs(cp.read_circuit(tmp_path / "ours.json").edges) == WIRED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a0.h0->a1.h0<k>", "a0.h4->a1.h0<k>", "no edge 'a0.h4"),
        ("a0.h0->a1.h0<k>", "a1.h1->a1.h0<k>", "no edge 'a1.h1"),
        ("a0.h0->a1.h0<k>", "a0.h0->a1.h0", "no edge"),
        ("a0.h0->a1.h0<k>", "input->a0.h0<v>->logits", "no edge"),
        ('"parallel_attn_mlp": false', '"parallel_attn_mlp": true', "no edge 'a0.h1->m0'"),
        ('"n_heads": 4', '"n_heads": "4"', "n_heads"),
        ('"n_layers": 2', '"n_layers": 2000000000', "more than"),
        ('1.1, "in_graph": true', '1.1, "in_graph": "no"', "in_graph"),
        ("1.1", '"high"', "not a finite number"),
        ('"a0.h0": {', '"a0.h0": {"neurons": [true, false], ', "only some neurons"),
    ],
)
def test_a_mib_graph_that_cannot_be_right_is_refused(tmp_path, old, new, message):
    (tmp_path / "g.json").write_text((SAMPLES / "mib_graph.json").read_text().replace(old, new))
    with pytest.raises(cp.InputError, match=message):
        cp.read_circuit(tmp_path / "g.json")


def test_a_kept_edge_with_no_score_is_written_again(tmp_path):
    (tmp_path / "g.json").write_text(
        (SAMPLES / "mib_graph.json").read_text().replace("1.1", "null")
    )
    cp.export(cp.read_circuit(tmp_path / "g.json"), tmp_path / "again.json", format="mib")
    assert pairs(cp.read_circuit(tmp_path / "again.json").edges) == WIRED


def test_a_mib_graph_of_scores_alone_says_how_to_choose_edges(tmp_path):
    text = (SAMPLES / "mib_graph.json").read_text().replace("true", "false")
    (tmp_path / "g.json").write_text(text)
    read = cp.read_circuit(tmp_path / "g.json")
    assert pairs(read.at(3)) == WIRED and ".at(n)" in str(read)
    with pytest.raises(cp.InputError, match=r"no edge.*\.at\(n\)"):
        cp.evaluate_circuit("wired-2l", "induction", read)
    (tmp_path / "g.json").write_text(json.dumps(json.loads(text) | {"edges": {}}))
    with pytest.raises(cp.InputError, match="circuit of nodes"):
        cp.read_circuit(tmp_path / "g.json")


def test_overlap_is_counted_and_chance_is_the_mean_over_all_such_circuits():
    first = edge_table("embed L0H0.v", "L0H0 MLP0", "MLP0 logits").assign(effect=[0.1, -0.9, 0.2])
    table = cp.compare_circuits(first, edge_table("0.0 mlp0", "L0H0 logits"))
    assert table["source"].tolist() == ["L0H0", "MLP0", "embed", "L0H0"]
    np.testing.assert_equal(table["effect_first"].to_numpy(), [-0.9, 0.2, 0.1, np.nan])
    assert table["in_second"].tolist() == [True, False, False, True]
    possible = 3 + 2 + 3  # Into the head, into the MLP, and into the logits.
    random = product(*(map(set, combinations(range(possible), size)) for size in (3, 2)))
    chance = np.mean([len(a & b) / len(a | b) for a, b in random])
    assert (table.attrs["overlap"], table.attrs["chance"]) == pytest.approx((1 / 4, chance))


def test_decimal_commas_are_read_and_effects_that_are_no_numbers_are_refused(tmp_path):
    (tmp_path / "edges.csv").write_text("source;target;effect\nL0H0;logits;0,95\n")
    both = cp.compare_circuits(tmp_path / "edges.csv", edge_table("L0H0 logits"))
    assert both["effect_first"].item() == 0.95
    with pytest.raises(cp.InputError, match="'high', which is not a number"):
        cp.compare_circuits(
            edge_table("L0H0 logits").assign(effect="high"), both[["source", "target"]]
        )


def test_what_cannot_be_compared_is_refused(circuit):
    other = circuit.edges.copy()
    other.attrs["n_heads"] = 8
    refused = {
        "different models": other,
        "one has L2H0": edge_table("L2H0 logits"),
        "one has L1H4": edge_table("L0H0 L1H4.k"),
        "is not an edge": edge_table("L1H0 L0H0.k"),
        "whole edges": circuit.edges.assign(position=3),
        "given a list": ["L0H0->logits"],
    }
    for message, second in refused.items():
        with pytest.raises(cp.InputError, match=message):
            cp.compare_circuits(circuit, second)


def test_the_command_compares_files_of_any_kind(cli, tmp_path):
    cp.export(edge_table("L0H0 L1H0.k", "L0H1 logits"), tmp_path / "edges.csv")
    status, output, errors = cli(
        "compare-circuits", SAMPLES / "mib_graph.json", tmp_path / "edges.csv"
    )
    assert status == 0 and "share 1 of 4 edges" in errors and len(output.splitlines()) == 5
