"""Models whose induction heads each add a known share of the answer, under a fixed ranking."""

import numpy as np
import pandas as pd
import pytest
import torch

import circuit_probe as cp
from circuit_probe.analyses.circuits.search.balancing import culprits
from circuit_probe.analyses.circuits.search.learning import Learner


def with_shares(*shares):
    """`wired-2l`, in which each head of layer 1 is a copy of its induction head, so scaled."""
    model = cp.load("wired-2l")
    attention = model.blocks[1].attn
    with torch.no_grad():
        for name, weight in attention.named_parameters():
            if name != "b_O":
                weight[:] = weight[:1].clone()
        attention.W_O *= torch.tensor(shares)[:, None, None]
    return model


def path(head):
    return ["embed->L0H0.v", f"L0H0->L1H{head}.k", f"L1H{head}->logits"]


def joined(edges):
    return set(edges["source"] + "->" + edges["target"])


def search(model, monkeypatch, first, **options):
    """These edges are ranked first, then those that layer 1 has no part in, then the rest."""

    def ranking(self, learned):
        table = pd.DataFrame(self._nodes.table(self._nodes.edges))
        names = table["source"] + "->" + table["target"]
        places = {name: 100.0 - first.index(name) for name in first}
        return names.map(places).fillna(-1.0 * names.str.contains("L1")).to_numpy()

    monkeypatch.setattr(Learner, "ranking", ranking)
    return cp.find_circuit(model, cp.make_task("induction", model, n=8), effort=0.01, **options)


def kept(model, edges):
    fresh = cp.make_task("induction", model, n=4, seed=1)
    return cp.evaluate_circuit(model, fresh, edges)["faithfulness"].item()


@pytest.mark.parametrize("share", [-0.4, 0.4])
def test_no_larger_circuit_has_a_heavy_edge_without_what_makes_up_for_it(monkeypatch, share):
    model = with_shares(1, share, -share, 0)
    circuit = search(model, monkeypatch, path(0) + path(1))
    assert joined(circuit.edges) == set(path(0))
    assert kept(model, circuit.scores.nlargest(5, "score")) == pytest.approx(1 + share, abs=0.02)
    larger = [circuit.at(n) for n in range(3, 13)]
    np.testing.assert_allclose([kept(model, edges) for edges in larger], 1, atol=0.02)
    assert len(larger[-1]) > 8
    # Each size is still that of a circuit, and the ranks follow the sizes.
    sizes = circuit.scores["size"].to_numpy()
    np.testing.assert_array_equal(sizes, np.searchsorted(sizes, sizes, "right"))


def test_a_search_that_stalls_leaves_out_what_cancels(monkeypatch):
    model = with_shares(0.7, -0.3, 0.3, 0.3)
    circuit = search(model, monkeypatch, path(0) + path(1) + path(2), seeds=[0, 1])
    assert joined(circuit.edges) == {*path(0), *path(2)}
    assert circuit.checks["faithfulness"][0] == pytest.approx(1, abs=0.02)
    assert (circuit.edges["stability"] == 1).all()
    assert "L1H1" in circuit.left_out["label"].tolist()


def test_a_ranking_that_needs_no_balance_keeps_its_order(monkeypatch):
    model = with_shares(0.5, 0.3, 0.2, 0)
    circuit = search(model, monkeypatch, path(0) + path(1) + path(2))
    assert joined(circuit.edges) == {*path(0), *path(1), *path(2)}
    assert joined(circuit.at(5)) == {*path(0), *path(1)}


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([0.1, 0.9, -2, 0.1], [1]),
        ([5, 0.5, 0.4, *[0.01] * 8], [1, 2]),  # Without the first, the miss would be larger.
        ([0.02] * 50, []),
        ([-1, 0], []),
    ],
)
def test_only_a_few_heavy_edges_are_blamed(shares, expected):
    assert culprits(np.array(shares)).tolist() == expected
