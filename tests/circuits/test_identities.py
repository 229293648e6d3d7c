"""What must hold on any model, whatever its weights."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import FAMILIES, random_toy, tiny
from pairs import logit_differences, random_task

import circuit_probe as cp
from circuit_probe.circuits.circuit_runner import CircuitRunner
from circuit_probe.circuits.edge_scores import checked_graph
from circuit_probe.patching.pair_batch import pair_batches
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.runtime.entry import analysis

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

TASK = random_task((9, 6, 11))
VARIANTS = {
    "toy": lambda: random_toy(positions="shortformer"),
    "bare toy": lambda: random_toy(3, None, "rotary"),
    "eager llama": lambda: tiny("llama", "eager"),
    "grouped falcon": lambda: tiny("falcon", new_decoder_architecture=True, num_kv_heads=2),
}


@pytest.fixture(scope="module", params=[*FAMILIES, *VARIANTS])
def model(request):
    return VARIANTS.get(request.param, lambda: tiny(request.param))()


@pytest.fixture(scope="module")
def edges(model):
    return cp.score_edges(model, TASK, method="gradient")


@torch.no_grad()
def plain_metric(model, side):
    runs = (model(torch.tensor(list(ids))[None]) for ids in side)
    found = [getattr(run, "logits", run) for run in runs]
    return np.mean([logit_differences(x, TASK, slice(i, i + 1)) for i, x in enumerate(found)])


def test_all_edges_give_the_clean_metric_and_none_the_corrupt_one(model, edges):
    clean, corrupt = plain_metric(model, TASK.clean), plain_metric(model, TASK.corrupt)
    assert [edges.attrs["clean"], edges.attrs["corrupt"]] == pytest.approx(
        [clean, corrupt], abs=1e-5
    )
    for method in ("resample", "mean"):
        row = cp.evaluate_circuit(model, TASK, edges, method=method).iloc[0]
        assert row["circuit"] == pytest.approx(clean, abs=2e-5)
    row = cp.evaluate_circuit(model, TASK, edges[edges["source"] != "embed"]).iloc[0]
    assert row["circuit"] == pytest.approx(corrupt, abs=1e-5) == row["empty"]
    row = cp.evaluate_circuit(model, TASK, edges["source"].unique()).iloc[0]
    assert row["circuit"] == pytest.approx(clean, abs=1e-5)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_patching_the_whole_stream_has_effect_one(model, direction):
    table = cp.patch(model, TASK, "residual", direction=direction)
    np.testing.assert_allclose(table["effect"], 1, atol=1e-3)


def test_an_exact_edge_is_the_circuit_of_all_the_others(model, edges):
    kinds = edges["target"].str.replace(r"L\d+H\d+|\d+", "", regex=True)
    chosen = edges[edges["source"] != "embed"].groupby(kinds).head(1)
    exact = cp.score_edges(model, TASK, method="exact", only=chosen).set_index(["source", "target"])
    assert {".q", ".k", ".v", "logits"} <= set(kinds[chosen.index])
    for index, edge in chosen.iterrows():
        rest = cp.evaluate_circuit(model, TASK, edges.drop(index))["faithfulness"].item()
        assert 1 - rest == pytest.approx(exact["effect"][edge.source, edge.target], abs=1e-3)


def test_the_gradient_of_every_edge_is_that_of_a_circuits_mask(model, edges):
    @analysis()
    def of_masks(session):
        paired = PairedTask(session, TASK)
        graph = checked_graph(paired)
        (batch,) = pair_batches(paired, [*graph.sites(), *graph.input_sites()])
        runner, everything = CircuitRunner(graph, batch), graph.nodes.edges
        scores, _ = runner.gradients(runner.run(everything, gradients=True))
        effect = scores[everything].sum(1) / batch.gaps.sum()
        return pd.DataFrame(graph.nodes.table(everything) | {"mask": effect})

    both = edges.merge(of_masks(model))
    assert len(both) == len(edges)
    np.testing.assert_allclose(
        both["effect"], both["mask"], atol=1e-4 * edges["effect"].abs().max()
    )


def test_an_edges_gradient_matches_a_finite_difference(model, monkeypatch):
    """Two tokens have all but the same embedding, so an exact patch is a finite difference."""
    table = next(
        (model.embed if hasattr(model, "cfg") else model.get_input_embeddings()).parameters()
    )
    if hasattr(
        getattr(model, "config", None), "_experts_implementation"
    ):  # Fused, it lacks float64.
        monkeypatch.setattr(model.config, "_experts_implementation", "eager")
    nearby = table.data.clone()
    nearby[41] = nearby[5] + 3e-4 * nearby[6]
    monkeypatch.setattr(table, "data", nearby)
    task = cp.Task([[3, 7, 5, 9, 2, 8]], [[3, 7, 41, 9, 2, 8]], [1], [2])
    estimate = cp.score_edges(model, task, method="gradient", dtype="float64")
    kinds = estimate["target"].str.replace(r"L\d+H\d+|\d+", "", regex=True)
    chosen = estimate.groupby([kinds, estimate["source"] == "embed"]).head(1)
    exact = cp.score_edges(model, task, method="exact", only=chosen, dtype="float64")
    both = chosen.merge(exact, on=["source", "target"])
    np.testing.assert_allclose(both["effect_x"], both["effect_y"], rtol=0.02, atol=1e-3)


def test_batching_and_padding_change_nothing(model, edges):
    close = {"atol": 1e-3 * edges["effect"].abs().max(), "rtol": 1e-3}
    for call in (
        lambda **o: cp.patch(model, TASK, "key", by_position=["middle"], only=[0], **o),
        lambda **o: cp.score_edges(model, TASK, steps=2, **o).sort_values(["source", "target"]),
    ):
        together, apart = (call(**o).reset_index(drop=True) for o in ({}, {"batch_size": 1}))
        pd.testing.assert_frame_equal(together, apart, **close)
