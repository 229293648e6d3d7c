"""The circuits that users write down, and the checks that edges are right."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy, tiny
from pairs import both_sides, logit_differences, random_task

import circuit_probe as cp
from circuit_probe.analyses.circuits.circuit_argument import checked_table
from circuit_probe.analyses.circuits.result import Circuit

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

TASK = random_task((7, 7, 7))
CLEAN, CORRUPT = both_sides(TASK)
EDGES = pd.DataFrame(
    {"source": ["embed", "L0H1", "L1H2"], "target": ["L0H1.v", "L1H2.k", "logits"]}
)
NODES = pd.DataFrame({"label": ["L0H1", "L1H2"]})


@pytest.fixture(scope="module")
def toy():
    return random_toy().requires_grad_(False)


def kept(model, circuit, task=TASK, **options):
    return cp.evaluate_circuit(model, task, circuit, **options)["circuit"].item()


def test_every_form_of_one_circuit_gives_one_result(toy, tmp_path):
    cp.export(EDGES, tmp_path / "edges.parquet")
    (tmp_path / "nodes.csv").write_text("My circuit\nLabel;Keep\nL0H1;1\nL1H0;0\nL1H2;1\n")
    pairs = list(zip(EDGES["source"], EDGES["target"], strict=True))
    flags = {"L0H1": True, "L1H0": False, "L1H2": True}
    edges = [iter(pairs), (f"{a}->{b}" for a, b in pairs), str(tmp_path / "edges.parquet")]
    nodes = [flags, pd.Series(flags), tmp_path / "nodes.csv", iter([(0, 1), "1.2"])]
    for table, forms in ((EDGES, [*edges, EDGES.to_dict("list")]), (NODES, nodes)):
        assert [kept(toy, form) for form in forms] == [kept(toy, table)] * 4
    assert len(cp.score_edges(toy, TASK, steps=1, only=tmp_path / "edges.parquet")) == 3


def test_the_two_ways_to_replace_differ_and_have_one_name_each(toy):
    assert (
        kept(toy, NODES) == kept(toy, NODES, method="resample") != kept(toy, NODES, method="mean")
    )
    with pytest.raises(cp.InputError, match="one of 'resample', 'mean'"):
        kept(toy, NODES, method="corrupt_mean")


def test_an_explanation_is_refused_with_the_call_to_use(wired, tmp_path):
    why = cp.explain_prediction(wired, "abcab")
    cp.export(why, tmp_path / "why.json")
    for given in (why, tmp_path / "why.json"):
        with pytest.raises(cp.InputError, match="Explanation is not a circuit.*cp.find_circuit"):
            cp.evaluate_circuit(wired, "induction", given)


def test_an_induction_circuit_is_its_heads(wired):
    circuit = cp.find_induction_circuit(wired, n_sequences=4)
    task = cp.make_task("induction", wired, n=4)
    assert kept(wired, circuit, task) == kept(wired, ["L0H0", "L1H0"], task)


def test_positions_restrict_nodes_under_any_usual_name(toy):
    at = ["middle", -1]
    expected = kept(toy, NODES.assign(position=at))
    assert expected != kept(toy, NODES) == kept(toy, NODES.assign(acts_at=at))
    assert kept(toy, NODES.assign(Position=at)) == kept(toy, NODES.assign(pos=at)) == expected
    assert kept(toy, NODES.assign(acts_at=[["middle"], "end"]), by_position=True) == expected


@torch.no_grad()
def test_an_edge_at_some_positions_equals_plain_hooks():
    model = random_toy(use_split_qkv_input=True, use_attn_result=True)
    corrupt, written = model.run_with_cache(CORRUPT)[1], {}
    at = torch.isin(torch.arange(7), torch.tensor([2, 3]))[:, None]

    def feed(x, hook):
        x = corrupt[hook.name].clone()
        if hook.name == "blocks.0.hook_v_input":
            x[:, :, 1] += (model.W_E[CLEAN] - model.W_E[CORRUPT]) * at
        return x

    hooks = [
        (lambda name: name.endswith("_input"), feed),
        ("blocks.0.attn.hook_result", lambda x, hook: written.update(x=x - corrupt[hook.name])),
        ("blocks.1.hook_resid_post", lambda x, hook: corrupt[hook.name] + written["x"][:, :, 1]),
    ]
    logits = model.run_with_hooks(CLEAN, fwd_hooks=hooks)
    clean = model(CLEAN)[:, -1].log_softmax(1)
    kl = (clean.exp() * (clean - logits[:, -1].log_softmax(1))).sum(1).mean()
    edges = pd.DataFrame({"source": ["embed", "L0H1"], "target": ["L0H1.v", "logits"]})
    row = cp.evaluate_circuit(
        model, TASK, edges.assign(acts_at=["2, middle", ""]), by_position=True
    )
    expected = [logit_differences(logits, TASK).mean(), kl]
    np.testing.assert_allclose(row[["circuit", "kl"]].iloc[0], expected, atol=1e-5)
    a_row_each = edges.iloc[[0, 0, 1]].assign(position=[2, "middle", None])
    assert kept(model, a_row_each) == row["circuit"].item() != kept(model, edges)


@pytest.mark.parametrize("heads", [[], ["L1H2"]])
@torch.no_grad()
def test_a_circuit_of_neurons_equals_plain_hooks(heads):
    model, corrupt = tiny("gpt2"), {}
    blocks = model.transformer.h
    keep = {blocks[0].mlp.c_proj: [3, 5], blocks[1].mlp.c_proj: [7]}
    if heads:
        keep |= {blocks[0].attn.c_proj: [], blocks[1].attn.c_proj: list(range(16, 24))}

    def run(tokens, hook):
        handles = [module.register_forward_pre_hook(hook) for module in keep]
        logits = model(tokens).logits
        for handle in handles:
            handle.remove()
        return logit_differences(logits, TASK).mean().item()

    def replace(module, x):
        new = corrupt[module].clone()
        new[..., keep[module]] = x[0][..., keep[module]]
        return new

    run(CORRUPT, lambda module, x: corrupt.update({module: x[0]}))
    expected = [3 + len(heads), run(CLEAN, replace), run(CLEAN, lambda module, _: corrupt[module])]
    row = cp.evaluate_circuit(model, TASK, ["L0N3", "L0N5", "L1N7", *heads]).iloc[0]
    np.testing.assert_allclose(row[["size", "circuit", "empty"]], expected, atol=1e-5)
    whole = cp.evaluate_circuit(model, TASK, ["L0N", "L0N3", "L1N", *heads]).iloc[0]
    assert whole["size"] == 2 * 128 + len(heads) and (heads or whole["error"] < 1e-4)
    rows = cp.patch(model, TASK, "neuron", method="gradient")
    rows = rows[(1000 * rows["layer"] + rows["neuron"]).isin([3, 5, 1007])]
    for table in () if heads else (rows, rows.assign(label="MLP" + rows["layer"].astype(str))):
        assert kept(model, table) == row["circuit"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_twins_of_different_lengths_are_matched_from_the_end(family):
    model = tiny(family)
    clean, corrupt = [3, 7, 5, 9, 2, 8], [3, 7, 11, 12, 13, 2, 8]
    task = cp.Task([clean, corrupt], [corrupt, clean], [1, 4], [2, 6], unequal="align")
    edges = cp.score_edges(model, task, steps=2)
    row = cp.evaluate_circuit(model, task, edges).iloc[0]
    assert row["faithfulness"] == pytest.approx(1, abs=1e-3)
    exact = cp.score_edges(model, task, method="exact", only=edges[:4])
    for edge in exact.itertuples():
        rest = edges[(edges["source"] != edge.source) | (edges["target"] != edge.target)]
        found = cp.evaluate_circuit(model, task, rest)["faithfulness"].item()
        assert 1 - found == pytest.approx(edge.effect, abs=1e-3)

    # With only MLP0 replaced, each clean token takes the write of its twin.
    mlp = (model.transformer.h if family == "gpt2" else model.model.layers)[0].mlp
    writes = []
    handle = mlp.register_forward_hook(lambda m, x, y: writes.append(y))
    model(torch.tensor([corrupt]))
    handle.remove()
    handle = mlp.register_forward_hook(lambda m, x, y: writes[0][:, [0, 1, 3, 4, 5, 6]])
    expected = logit_differences(model(torch.tensor([clean])).logits, task[0]).item()
    handle.remove()
    others = edges[edges["source"] != "MLP0"]
    for circuit in (others, others["source"].unique()):
        assert kept(model, circuit, task[0]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("circuit", "message"),
    [
        (NODES.assign(position=[[1, 2], 3]), "is a list"),
        (pd.concat([EDGES, EDGES[["source"]]], axis=1), "two columns for 'source'"),
        (EDGES.assign(source_position=1), "'source_position', which cannot be used"),
        (NODES.assign(site="key"), "only a part of a head"),
        (NODES.assign(site="K"), "only a part of a head"),
        (NODES.assign(neuron=[3, 4]), "neuron 3 beside the label 'L0H1'"),
        (pd.DataFrame({"label": ["MLP0"], "neuron": ["all"]}), "name no one node"),
        (pd.DataFrame({"label": ["L0N3"], "neuron": [4]}), "name no one node"),
        (EDGES.assign(selected=[True, False, True]), "'selected' .* marks some rows"),
        (EDGES.assign(Active=[1, 0, 1]), "'active' .* marks some rows"),
        (NODES.assign(pruned=["yes", "no"]), "'pruned' .* marks some rows"),
        (EDGES.assign(has_effect=[True, False, True]), "marks some rows"),
        (EDGES.assign(score=[1, 0, 1]), "marks some rows"),
        (NODES.assign(used=pd.array([True, None], "boolean")), "marks some rows"),
        (NODES.assign(state=["on", "off"]), "marks some rows"),
        (NODES.assign(token="end"), "'token', which cannot be used"),
        (NODES.assign(keep=["y", "n"]), "must be True or False"),
        ({"L0H1": 0.3}, "must be True or False"),
        (["L0H1", "L0H1->logits"], "is not an edge"),
        (["L0N3"], "has no L0N3"),
        ("missing.csv", "missing.csv"),
    ],
)
def test_what_cannot_be_used_is_refused(toy, circuit, message):
    with pytest.raises(cp.InputError, match=message):
        cp.evaluate_circuit(toy, TASK, circuit)


def test_whatever_narrows_a_table_is_used_or_named(tmp_path):
    units = {"label": ["MLP0", "MLP1", "L1", "L0H1"], "neuron": [3, None, None, None]}
    units["feature"] = [None, 17, 2, None]
    assert checked_table(units)["label"].tolist() == ["L0N3", "MLP1.F17", "L1.F2", "L0H1"]
    indexed = NODES.assign(position=[2, 3]).set_index("position")
    assert checked_table(indexed)["position"].tolist() == [2, 3]
    (tmp_path / "heads.csv").write_text("label,keep\nL0H1,false\nL1H2,true\n")
    assert checked_table(tmp_path / "heads.csv")["label"].tolist() == ["L1H2"]
    # Rows that were chosen already, and columns that mark nothing, are ordinary.
    ordinary = EDGES.assign(selected=True, source_layer=[0, 0, 1], weight=[0, 0.5, 1], note="mine")
    for ours in ("exact", "borderline", "in_first"):
        assert len(checked_table(ordinary.assign(**{ours: [True, False, True]}))) == 3


def test_a_circuit_of_another_model_and_positions_that_are_not_there_are_refused(toy):
    edges = EDGES.copy()
    edges.attrs = {"model": "other", "model_nodes": ["embed", "L0H1", "L1H2"]}
    with pytest.raises(cp.InputError, match="This circuit is of other"):
        cp.evaluate_circuit(toy, TASK, Circuit(edges))
    with pytest.raises(cp.InputError, match="needs a table with the column acts_at"):
        cp.evaluate_circuit(toy, TASK, EDGES, by_position=True)
    with pytest.raises(cp.InputError, match="acts_at is empty"):
        cp.evaluate_circuit(toy, TASK, EDGES.assign(acts_at=""), by_position=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hook_that_breaks_the_edges_of_only_one_pair_is_found(dtype):
    """It acts on one token, which only the second and shortest pair has."""
    model, seen = tiny("gpt2"), {}
    clean = [[3, 7, 5, 9, 2, 8, 4], [3, 7, 6, 39, 2]]
    task = cp.Task(clean, [[3, 7, 8, 9, 2, 8, 4], [3, 7, 4, 39, 2]], [1, 2], [3, 4])
    model.transformer.wte.register_forward_pre_hook(lambda m, x: seen.update(ids=x[0]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert len(cp.score_edges(model, task, steps=1, dtype=dtype))
    model.transformer.h[0].mlp.register_forward_hook(
        lambda m, x, y: y * (1 + 0.05 * (seen["ids"] == 39))[..., None].to(y)
    )
    for call in (cp.score_edges, lambda *given, **o: cp.evaluate_circuit(*given, EDGES, **o)):
        with pytest.raises(cp.UnsupportedModelError, match="every edge kept"):
            call(model, task, dtype=dtype)


def test_edges_inside_an_edit_are_those_of_the_edited_model():
    model = tiny("llama")
    edits = [cp.Edit("L1", add=torch.arange(32).cos(), positions=4), cp.Edit("L0H1", scale=3)]
    with cp.edited(model, *edits), torch.no_grad():
        expected = logit_differences(model(CLEAN).logits, TASK).mean().item()
        everything = cp.score_edges(model, TASK, steps=1)
        assert kept(model, everything) == pytest.approx(expected, abs=1e-5)
    with cp.edited(model, cp.Edit("L1", scale=2)), pytest.raises(cp.UnsupportedModelError):
        kept(model, everything)


@torch.no_grad()
def test_a_circuit_of_features_equals_plain_hooks():
    """The dictionary's features are the first eight coordinates of what MLP0 writes."""

    class Coordinates:
        is_transcoder = False

        def encode(self, x):
            return x[..., :8]

        def decode(self, features):
            return torch.nn.functional.pad(features, (0, 24))

    model, writes = tiny("gpt2"), []
    mlp = model.transformer.h[0].mlp
    handle = mlp.register_forward_hook(lambda m, x, y: writes.append(y))
    model(CORRUPT)
    handle.remove()
    for labels, coordinates in (
        (["MLP0.F2"], [2]),
        (["MLP0.F2", "MLP0.error"], [2, *range(8, 32)]),
    ):
        own = torch.isin(torch.arange(32), torch.tensor(coordinates))
        handle = mlp.register_forward_hook(lambda m, x, y, own=own: y.where(own, writes[0]))
        expected = logit_differences(model(CLEAN).logits, TASK).mean().item()
        handle.remove()
        spliced = cp.with_features(model, {"MLP0": Coordinates()})
        assert kept(spliced, labels) == pytest.approx(expected, abs=1e-5)
