"""Which activations are patched: `only`, `place` and `window`; and integrated gradients."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy, tiny
from pairs import both_sides, logit_differences, random_task

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

TASK = random_task((6, 6, 6))
CLEAN, CORRUPT = both_sides(TASK)


@pytest.fixture(scope="module")
def gpt2_layout():
    return tiny("gpt2")


@pytest.mark.parametrize(
    ("site", "label", "place"),
    [("key", "L1H2", "L1H2.k"), ("neuron", "MLP1", "L1N2"), ("pattern", "L1H2", "L1H2")],
)
def test_a_rows_place_its_table_and_its_file_can_be_passed_back(
    gpt2_layout, site, label, place, tmp_path
):
    everything = cp.patch(gpt2_layout, TASK, site, method="gradient")
    rows = everything[everything["place"] == place]
    assert rows["label"].item() == label and everything.columns[-1] == "place"
    cp.export(rows, tmp_path / "rows.csv")
    for only in (place.lower(), rows, rows.drop(columns="place"), str(tmp_path / "rows.csv")):
        found = cp.patch(gpt2_layout, TASK, site, method="gradient", only=only)
        pd.testing.assert_frame_equal(found, rows.reset_index(drop=True), atol=1e-5)


@pytest.mark.parametrize(
    ("only", "n_rows"), [([0, 1], 8), (np.array([0, 1]), 8), ((0, 1), 1), ([[0, 1]], 1), (1, 4)]
)
def test_two_integers_are_two_layers_in_a_list_and_one_head_in_a_tuple(gpt2_layout, only, n_rows):
    assert len(cp.patch(gpt2_layout, TASK, method="gradient", only=only)) == n_rows


def test_named_neurons_are_patched_as_in_their_whole_layer(gpt2_layout):
    layer = cp.patch(gpt2_layout, TASK, "neuron", only="L0N").set_index("place")["effect"]
    some = cp.patch(gpt2_layout, TASK, "neuron", only=["L0N90", "L0N7"])
    assert some["place"].tolist() == ["L0N7", "L0N90"] and len(layer) == 128
    np.testing.assert_allclose(some["effect"], layer[some["place"]], atol=1e-4)


def test_positions_that_go_unused_or_unnamed_get_a_warning(gpt2_layout):
    with pytest.warns(UserWarning, match="column position is not used"):
        cp.patch(gpt2_layout, TASK, only=pd.DataFrame({"label": ["L0H0"], "position": [3]}))
    with pytest.warns(UserWarning, match='6 to 8 tokens.*"end".*positions='):
        cp.patch(gpt2_layout, random_task((6, 8), positions=None), "mlp", by_position=True)


@pytest.mark.parametrize(("window", "below", "above"), [(2, 1, 0), (3, 1, 1)])
def test_a_window_patches_neighbouring_layers_together(window, below, above):
    model = random_toy(4).requires_grad_(False)
    logits, cache = model.run_with_cache(CLEAN)
    low = logit_differences(model(CORRUPT), TASK)
    gap = (logit_differences(logits, TASK) - low).mean()

    def put(x, hook):
        x[:, 4] = cache[hook.name][:, 4]

    table = cp.patch(model, TASK, "attention", by_position=4, window=window, only=[0, 2, 3])
    assert table["layer"].tolist() == [0, 2, 3]
    for row in table.itertuples():
        layers = range(max(0, row.layer - below), min(4, row.layer + above + 1))
        hooks = [(f"blocks.{layer}.hook_attn_out", put) for layer in layers]
        patched = logit_differences(model.run_with_hooks(CORRUPT, fwd_hooks=hooks), TASK)
        assert row.effect == pytest.approx(((patched - low).mean() / gap).item(), abs=2e-4)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize(
    ("site", "module"), [("neuron", "mlp.act"), ("mlp", "mlp"), ("attention", "attn.c_proj")]
)
def test_integrated_gradients_equal_plain_autograd(gpt2_layout, site, module, direction):
    model, kept = gpt2_layout, []
    clean, corrupt = (model.transformer.wte(ids) for ids in (CLEAN, CORRUPT))
    hooked = model.transformer.h[1].get_submodule(module)
    with hooked.register_forward_hook(lambda m, x, y: kept.append(y)):
        runs = [model(inputs_embeds=corrupt.lerp(clean, k / 3)).logits for k in range(4)]
    metrics = [logit_differences(logits, TASK).sum() for logits in runs]
    gradient = sum(torch.autograd.grad(metrics[k], kept[k])[0] for k in range(3)) / 3
    expected = ((kept[3] - kept[0]) * gradient).sum((0, 1)) / (metrics[3] - metrics[0])
    table = cp.patch(model, TASK, site, method="integrated", steps=3, only=1, direction=direction)
    expected = expected if site == "neuron" else expected.sum()
    np.testing.assert_allclose(table["effect"], expected.detach(), atol=1e-4)


@pytest.mark.parametrize("site", ["residual", "head", "query", "key", "value", "pattern"])
def test_integrated_gradients_approach_exact_patches_of_a_small_difference(site):
    model = tiny("mistral")
    table = model.get_input_embeddings().weight.data
    table[41] = table[5] + 1e-4 * table[6]
    task = cp.Task([[3, 7, 5, 9]], [[3, 7, 41, 9]], [1], [2])
    exact, estimate = (
        cp.patch(model, task, site, method=method, only=[1], dtype="float64")
        for method in ("exact", "integrated")
    )
    pd.testing.assert_frame_equal(estimate, exact, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "L0N5"}, "pass site='neuron'"),
        ({"site": "neuron", "only": "L0N128"}, "no node.*L0N127"),
        ({"site": "key", "only": "L0H0.q"}, "pass site='query'"),
        ({"only": pd.DataFrame({"lable": ["L0H0"]})}, "column label or place.*'lable'"),
        ({"only": {"L0H0": True, "L0H1": False}}, "values would be ignored"),
        ({"window": 3}, "no counterpart"),
        ({"site": "mlp", "window": 0}, "window is 0"),
        ({"site": "mlp", "window": 3, "method": "gradient"}, "do not add up"),
        ({"method": "integrated", "steps": 0}, "steps is 0"),
    ],
)
def test_a_bad_choice_is_named(gpt2_layout, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.patch(gpt2_layout, TASK, **options)
