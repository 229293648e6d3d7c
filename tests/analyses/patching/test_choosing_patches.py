"""Which activations are patched: `only`, `along` and `window`; and integrated gradients."""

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
    ("site", "label", "holder"),
    [("key", "L1H2.k", "L1H2"), ("neuron", "L1N2", "MLP1"), ("pattern", "L1H2", "L1H2")],
)
def test_a_rows_label_its_table_and_its_file_can_be_passed_back(
    gpt2_layout, site, label, holder, tmp_path
):
    everything = cp.patch(gpt2_layout, TASK, site, method="gradient")
    rows = everything[everything["label"] == label]
    cp.export(rows, tmp_path / "rows.csv")
    as_stored_earlier = rows.assign(label=holder, place=label)
    for only in (label.lower(), rows, rows.iloc[0], as_stored_earlier, str(tmp_path / "rows.csv")):
        found = cp.patch(gpt2_layout, TASK, site, method="gradient", only=only)
        pd.testing.assert_frame_equal(found, rows.reset_index(drop=True), atol=1e-5)
    coarser = "mlp" if site == "neuron" else "head"
    assert cp.patch(gpt2_layout, TASK, coarser, only=rows)["label"].tolist() == [holder]


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_a_row_is_patched_again_at_its_own_position(gpt2_layout, method, tmp_path):
    table = cp.patch(gpt2_layout, TASK, by_position=[1, "middle", 4, "end"], method=method)
    rows = table.iloc[[0, 5, 6, 22, 31]].reset_index(drop=True)
    cp.export(rows, tmp_path / "rows.csv")
    for only in (rows, tmp_path / "rows.csv"):
        found = cp.patch(gpt2_layout, TASK, only=only, method=method)
        pd.testing.assert_frame_equal(found, rows, atol=1e-5)
    each = cp.patch(gpt2_layout, TASK, only=rows, method=method, by_prompt=True)
    np.testing.assert_allclose(
        each["effect"].to_numpy().reshape(3, -1).mean(0), rows["effect"], 0, 1e-5
    )
    assert cp.patch(gpt2_layout, TASK, only=next(rows.itertuples()))["effect"].tolist() == [0]


@pytest.mark.parametrize(
    ("only", "n_rows"), [([0, 1], 8), (np.array([0, 1]), 8), ((0, 1), 1), ([[0, 1]], 1), (1, 4)]
)
def test_two_integers_are_two_layers_in_a_list_and_one_head_in_a_tuple(gpt2_layout, only, n_rows):
    assert len(cp.patch(gpt2_layout, TASK, method="gradient", only=only)) == n_rows


def test_named_neurons_are_patched_as_in_their_whole_layer(gpt2_layout):
    layer = cp.patch(gpt2_layout, TASK, "neuron", only="L0N").set_index("label")["effect"]
    some = cp.patch(gpt2_layout, TASK, "neuron", only=["L0N90", "L0N7"])
    assert some["label"].tolist() == ["L0N7", "L0N90"] and len(layer) == 128
    np.testing.assert_allclose(some["effect"], layer[some["label"]], atol=1e-4)


def test_pairs_of_mixed_lengths_with_no_names_share_indices_from_the_end(gpt2_layout):
    task = random_task((6, 8), positions=None)
    table = cp.patch(gpt2_layout, task, "mlp", by_position=True, only=0)
    assert table["position"].tolist() == list(range(-6, 0))


@pytest.mark.parametrize(
    ("site", "label", "name"),
    [("residual", "L1", "hook_resid_pre"), ("head", "L1H2", "attn.hook_z")],
)
def test_a_patch_along_a_vector_moves_only_that_coordinate(site, label, name):
    model, name = random_toy().requires_grad_(False), f"blocks.1.{name}"
    logits, cache = model.run_with_cache(CLEAN)
    vector, at = (
        torch.arange(cache[name].shape[-1]).cos(),
        (slice(None), 4, 2)[: cache[name].ndim - 1],
    )
    low = logit_differences(model(CORRUPT), TASK)
    gap, size = (logit_differences(logits, TASK) - low).mean(), torch.ones((), requires_grad=True)

    def effect(share):
        def move(x, hook):
            step = torch.zeros_like(x)
            step[at] = ((cache[name] - x)[at] @ vector)[:, None] * vector / (vector @ vector)
            return x + share * step

        patched = model.run_with_hooks(CORRUPT, fwd_hooks=[(name, move)])
        return (logit_differences(patched, TASK) - low).mean() / gap

    (slope,) = torch.autograd.grad(effect(size - 1), size)
    for method, expected in (("exact", effect(1)), ("gradient", slope)):
        found = cp.patch(model, TASK, site, along=vector, by_position=4, only=label, method=method)
        assert found["effect"].item() == pytest.approx(expected.item(), abs=1e-4)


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
    pd.testing.assert_frame_equal(estimate.assign(exact=True), exact, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "L0N5"}, "pass site='neuron'"),
        ({"site": "neuron", "only": "L0N128"}, "no node.*L0N127"),
        ({"site": "key", "only": "L0H0.q"}, "pass site='query'"),
        ({"only": pd.DataFrame({"lable": ["L0H0"]})}, "column label.*'lable'"),
        ({"only": {"L0H0": True, "L0H1": False}}, "values would be ignored"),
        ({"only": pd.DataFrame({"label": ["L0H0"] * 2, "position": [3, None]})}, "some have none"),
        ({"direction": np.ones(8)}, "pass along="),
        ({"along": np.ones(7)}, "along has 7 numbers"),
        ({"along": np.zeros(8)}, "not zero"),
        ({"along": np.ones((2, 4))}, "one vector"),
        ({"along": [1, 2], "site": "neuron"}, "not a vector"),
        ({"window": 3}, "no counterpart"),
        ({"site": "mlp", "window": 0}, "window is 0"),
        ({"site": "mlp", "window": 3, "method": "gradient"}, "do not add up"),
        ({"method": "integrated", "steps": 0}, "steps is 0"),
    ],
)
def test_a_bad_choice_is_named(gpt2_layout, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.patch(gpt2_layout, TASK, **options)


@pytest.mark.parametrize("no", [False, 0, np.False_])
def test_only_refuses_a_dict_that_leaves_a_head_out(wired, no):
    with pytest.raises(cp.InputError, match="values would be ignored"):
        cp.patch(wired, random_task(), only={"L0H0": True, "L0H1": no})


def test_a_list_of_two_layers_is_not_taken_for_a_head(wired):
    for call in (
        lambda: cp.record(wired, "abc", [0, 1]),
        lambda: cp.Edit(np.array([0, 1]), scale=0),
        lambda: cp.find_directions(wired, random_task(), at=[0, 1]),
    ):
        with pytest.raises(cp.InputError, match=r'two layers or one head.*\["L0", "L1"\]'):
            call()
    with cp.ablated(wired, [0, 1], method="zero"):  # It has always taken heads in this form.
        assert cp.token_losses(wired, "abc").attrs["ablated"][0]["heads"] == ["L0H1"]
