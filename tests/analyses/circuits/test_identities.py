"""What must hold on any model, whatever its weights."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import FAMILIES, random_toy, tiny
from pairs import logit_differences, random_task

import circuit_probe as cp
from circuit_probe.analyses.circuits.edges.circuit_runner import CircuitRunner
from circuit_probe.analyses.circuits.edges.edge_checks import checked_graph
from circuit_probe.analyses.patching.pair_batch import pair_batches
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.options import Options
from circuit_probe.engine.runs.entry import in_session
from circuit_probe.models.loading.live import take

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


def on_one_session(model, work, dtype="float32"):
    """Preparing a tiny model takes longer than most calls on it, so they share that."""
    in_session(take(model, None, dtype), Options(dtype=dtype), work)


@torch.no_grad()
def plain_metric(model, side):
    runs = (model(torch.tensor(list(ids))[None]) for ids in side)
    found = [getattr(run, "logits", run) for run in runs]
    return np.mean([logit_differences(x, TASK, slice(i, i + 1)) for i, x in enumerate(found)])


def kinds_of(edges):
    return edges["target"].str.replace(r"L\d+H\d+|\d+", "", regex=True)


def test_the_identities_of_edges_and_patches(model):
    clean, corrupt = plain_metric(model, TASK.clean), plain_metric(model, TASK.corrupt)

    def work(session):
        edges = cp.score_edges(session, TASK, method="gradient")
        all_edges_give_the_clean_metric_and_none_the_corrupt_one(session, edges, clean, corrupt)
        patching_the_whole_stream_has_effect_one(session)
        an_exact_edge_is_the_circuit_of_all_the_others(session, edges)
        the_gradient_of_every_edge_is_that_of_a_circuits_mask(session, edges)
        batching_and_padding_change_nothing(session, edges)

    on_one_session(model, work)


def all_edges_give_the_clean_metric_and_none_the_corrupt_one(model, edges, clean, corrupt):
    found = [edges.attrs["clean"], edges.attrs["corrupt"]]
    assert found == pytest.approx([clean, corrupt], abs=1e-5)
    for method in ("resample", "mean"):
        row = cp.evaluate_circuit(model, TASK, edges, method=method).iloc[0]
        assert row["circuit"] == pytest.approx(clean, abs=2e-5) and row["kl"] < 1e-5
    row = cp.evaluate_circuit(model, TASK, edges[edges["source"] != "embed"]).iloc[0]
    assert row["circuit"] == pytest.approx(corrupt, abs=1e-5) == row["empty"]
    row = cp.evaluate_circuit(model, TASK, edges["source"].unique()).iloc[0]
    assert row["circuit"] == pytest.approx(clean, abs=1e-5)


def patching_the_whole_stream_has_effect_one(model):
    for direction in ("denoise", "noise"):
        table = cp.patch(model, TASK, "residual", direction=direction)
        np.testing.assert_allclose(table["effect"], 1, atol=1e-3)


def an_exact_edge_is_the_circuit_of_all_the_others(model, edges):
    kinds = kinds_of(edges)
    chosen = edges[edges["source"] != "embed"].groupby(kinds).head(1)
    exact = cp.score_edges(model, TASK, method="exact", only=chosen).set_index(["source", "target"])
    assert {".q", ".k", ".v", "logits"} <= set(kinds[chosen.index])
    graph, runner = runner_for(model)
    for edge in chosen.itertuples():
        rest = graph.nodes.edges.copy()
        rest[graph.nodes.edge(edge.source, edge.target)] = False
        fall = edges.attrs["clean"] - runner.measure(runner.run(rest).final).mean()
        expected = exact["effect"][edge.source, edge.target]
        assert float(fall / runner.gaps.mean()) == pytest.approx(expected, abs=1e-3)


def runner_for(session):
    paired = PairedTask(session, TASK)
    graph = checked_graph(paired)
    (batch,) = pair_batches(paired, [*graph.sites(), *graph.input_sites()])
    return graph, CircuitRunner(graph, batch)


def mask_gradient(runner, mask):
    carrying, by_token = runner.mask_gradient(mask)
    found = np.zeros(mask.shape)
    found[carrying] = by_token.sum(1)
    return found


def the_gradient_of_every_edge_is_that_of_a_circuits_mask(model, edges):
    graph, runner = runner_for(model)
    everything = graph.nodes.edges
    effect = mask_gradient(runner, everything)[everything] / float(runner.gaps.sum())
    both = edges.merge(pd.DataFrame(graph.nodes.table(everything) | {"mask": effect}))
    assert len(both) == len(edges)
    close = 1e-4 * edges["effect"].abs().max()
    np.testing.assert_allclose(both["effect"], both["mask"], atol=close)


def batching_and_padding_change_nothing(model, edges):
    close = {"atol": 1e-3 * edges["effect"].abs().max(), "rtol": 1e-3}
    for call in (
        lambda **o: cp.patch(model, TASK, "key", by_position=["middle"], only=[0], **o),
        lambda **o: cp.score_edges(model, TASK, steps=2, **o).sort_values(["source", "target"]),
    ):
        together, apart = (call(**o).reset_index(drop=True) for o in ({}, {"batch_size": 1}))
        pd.testing.assert_frame_equal(together, apart, **close)


def test_gradients_match_finite_differences(model, monkeypatch):
    """Two tokens have all but the same embedding, so an exact patch is a finite difference."""
    embedding = model.embed if hasattr(model, "cfg") else model.get_input_embeddings()
    table = next(embedding.parameters())
    if hasattr(getattr(model, "config", None), "_experts_implementation"):
        monkeypatch.setattr(model.config, "_experts_implementation", "eager")  # It has float64.
    nearby = table.data.clone()
    nearby[41] = nearby[5] + 3e-4 * nearby[6]
    monkeypatch.setattr(table, "data", nearby)
    task = cp.Task([[3, 7, 5, 9, 2, 8]], [[3, 7, 41, 9, 2, 8]], [1], [2])

    def work(session):
        estimate = cp.score_edges(session, task, method="gradient")
        chosen = estimate.groupby([kinds_of(estimate), estimate["source"] == "embed"]).head(1)
        exact = cp.score_edges(session, task, method="exact", only=chosen)
        both = chosen.merge(exact, on=["source", "target"])
        np.testing.assert_allclose(both["effect_x"], both["effect_y"], rtol=0.02, atol=1e-3)

    on_one_session(model, work, "float64")


@pytest.mark.parametrize("family", ["gpt2", "olmo2", "lfm2"])
def test_a_sparse_mask_of_fractions_has_the_gradient_of_a_finite_difference(family):
    def work(session):
        graph, runner = runner_for(session)
        random, shape = np.random.default_rng(0), graph.nodes.edges.shape
        mask = graph.nodes.edges * (random.random(shape) < 0.4) * random.uniform(0.2, 0.9, shape)
        nudge = 1e-3 * random.normal(size=shape) * (mask != 0)
        up, down = (runner.measure(runner.run(mask + x).final).sum() for x in (nudge, -nudge))
        slope = (mask_gradient(runner, mask) * nudge).sum()
        assert abs(slope) > 1e-6 and slope == pytest.approx(float(up - down) / 2, rel=0.01)

    on_one_session(tiny(family), work, "float64")
