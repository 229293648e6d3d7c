from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import circuit_probe as cp

STORED = Path(__file__).parents[2] / "formats" / "circuits" / "circuit_v1.json"


@pytest.fixture
def run(tmp_path, wired):
    """At step 1 the induction head has a twin outside the circuit, which writes half as much."""
    cp.save(wired, tmp_path / "run")
    (tmp_path / "run" / "checkpoints").mkdir()
    torch.save(wired.state_dict(), tmp_path / "run" / "checkpoints" / "model_2.pth")
    attention = wired.blocks[1].attn
    for weight in (attention.W_Q, attention.W_K, attention.W_V):
        weight.data[2] = weight.data[0]
    attention.W_O.data[2] = attention.W_O.data[0] / 2
    torch.save(wired.state_dict(), tmp_path / "run" / "checkpoints" / "model_1.pth")
    return tmp_path / "run"


def test_each_checkpoint_has_the_circuits_faithfulness_and_its_groups_effects(tmp_path, run):
    circuit = cp.read_circuit(STORED)
    table = cp.sweep(run, tmp_path / "out", circuit=circuit)
    whole = table[table["group"].isna()]
    np.testing.assert_allclose(whole["faithfulness"], [2 / 3, 1], atol=0.02)
    held_out = circuit.task[circuit.pairs["held_out"].to_numpy()]
    expected = cp.evaluate_circuit(cp.load(run, step=1), held_out, circuit).iloc[0]
    columns = ["faithfulness", "faithfulness_sem", "clean", "corrupt"]
    np.testing.assert_allclose(whole.iloc[0][columns].tolist(), expected[columns], atol=1e-4)
    # Each group is a link in one chain, so without it nothing is left.
    effects = table.dropna(subset="group").pivot(index="group", columns="step", values="effect")
    assert set(effects.index) == set(circuit.groups["group"])
    np.testing.assert_allclose(effects, [[2 / 3, 1]] * 3, atol=0.05)
    summary = cp.read_table(tmp_path / "out" / "summary.csv")
    np.testing.assert_allclose(summary[columns], whole[columns])
    pd.testing.assert_frame_equal(cp.read_table(tmp_path / "out" / "scores.parquet"), table)


def test_a_job_is_reused_only_for_the_same_circuit(cli, tmp_path, run):
    def computed(circuit):
        table = cp.sweep(run, tmp_path / "out", circuit=circuit, task="induction", n_pairs=4)
        return table.attrs["jobs"]["computed"]

    flags = ("--task", "induction", "--n-pairs", 4, "--plot", tmp_path / "sweep.svg")
    status, output, _ = cli("sweep", run, "--circuit", STORED, "--out", tmp_path / "out", *flags)
    assert status == 0 and "faithfulness" in output and (tmp_path / "sweep.svg").exists()
    circuit = cp.read_circuit(STORED)
    edges = circuit.edges
    assert [computed(each) for each in (circuit, edges, edges[:2], edges[:2])] == [0, 2, 2, 0]


def test_a_model_of_another_shape_fails_and_the_rest_finish(tmp_path):
    with pytest.warns(UserWarning, match="toy-1l: This circuit is of wired-2l"):
        table = cp.sweep(["toy-1l", "wired-2l"], tmp_path, circuit=STORED)
    assert set(table["model"]) == {"wired-2l"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gradient"}, "does not apply to a circuit"),
        ({"prompts": "abab"}, "does not apply to a circuit"),
        ({"circuit": STORED.with_name("mib_graph.json")}, "Add task="),
        ({"circuit": pd.DataFrame({"label": ["L0H0"]})}, "whole edges"),
        ({"circuit": "missing.json"}, "Cannot read"),
    ],
)
def test_a_circuit_that_cannot_be_swept_is_refused_first(tmp_path, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.sweep("wired-2l", tmp_path / "out", **{"circuit": STORED} | options)
    assert not list(tmp_path.iterdir())


def test_a_circuits_own_pairs_get_a_bos_only_if_its_search_gave_them_one(tmp_path):
    circuit = cp.read_circuit(STORED)
    circuit.task = cp.Task(["abcda", "efghe"], ["cbada", "gfehe"], ["b", "f"], ["d", "h"])
    circuit.pairs = pd.DataFrame({"prompt_index": [0, 1], "held_out": True})
    circuit.attrs["settings"]["prepend_bos"] = False
    table = cp.sweep("wired-2l", tmp_path, circuit=circuit)
    assert table.attrs["settings"]["prepend_bos"] is False
