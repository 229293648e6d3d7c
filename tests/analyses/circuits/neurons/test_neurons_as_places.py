"""Neurons and features, as they pass from one function to another."""

from types import SimpleNamespace

import pytest
import torch
from builders import random_ids, tiny
from pairs import random_task

import circuit_probe as cp


@pytest.mark.filterwarnings("ignore:.*do this task", "ignore:The metric is higher")
def test_copies_of_a_held_out_pair_are_counted_once():
    found = cp.find_neurons(tiny("llama"), random_task((9,) * 4)[[0, 1, 2, 3] * 8], top_k=2)
    assert len(found.attrs["held_out"]) == 16
    assert "on 2 held-out pairs" in " ".join(str(found).split())
    assert "That is few pairs" in str(found)


@pytest.mark.parametrize("place", ["L1", "MLP0"])
def test_top_examples_of_a_feature_are_those_of_a_plain_hook(place):
    model, prompts = tiny("llama"), [random_ids(n, high=60, seed=n) for n in (5, 9, 7)]
    basis = torch.linalg.qr(torch.randn(32, 32, generator=torch.Generator().manual_seed(0)))[0]
    both_signs = torch.cat([basis, -basis], 1)
    sae = SimpleNamespace(
        encode=lambda x: (x @ both_signs).relu(), decode=lambda features: features @ both_signs.T
    )
    table = cp.top_examples(cp.with_features(model, {place: sae}), f"{place}.F3", prompts, top_k=50)

    seen, layer = [], model.model.layers[0]
    module = layer if place == "L1" else layer.mlp
    module.register_forward_hook(lambda _, __, y: seen.append(y[0].reshape(-1, 32)))
    with torch.no_grad():
        for ids in prompts:
            model(ids[None])
    active = [
        (value, index, position)
        for index, x in enumerate(seen)
        for position, value in enumerate(sae.encode(x)[:, 3].tolist())
        if value
    ]
    values, indices, positions = map(list, zip(*sorted(active, reverse=True), strict=True))
    assert table["activation"].tolist() == pytest.approx(values, abs=1e-4)
    assert (table["prompt_index"].tolist(), table["position"].tolist()) == (indices, positions)
