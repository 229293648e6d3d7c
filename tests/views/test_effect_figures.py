"""Figures of patching and of circuits, from tables made by hand."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from builders import random_ids, tiny
from figures import drawn, legend_of, ticks

import circuit_probe as cp
from circuit_probe.analyses.circuits.neurons.find_neurons import find_neurons
from circuit_probe.analyses.directions.find_directions import find_directions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def effects(site, layers=3, heads=(None,), **across):
    keys = itertools.product(range(layers), heads, *across.values())
    table = pd.DataFrame(keys, columns=["layer", "head", *across]).astype({"head": "Int64"})
    names = [f"MLP{n}" if pd.isna(h) else f"L{n}H{h}" for n, h in table[["layer", "head"]].values]
    effect = np.random.default_rng(0).normal(0.1, 0.2, len(table))
    return table.assign(site=site, label=names, effect=effect, effect_sem=0.03)


def cells(ax):
    return ax.images[0].get_array()


def test_heads_are_a_grid_centred_on_zero_above_the_strongest_with_their_errors():
    table = effects("head", heads=range(4))
    figure = cp.plot_effects(table.sample(frac=1, random_state=0))
    grid, bars = drawn(figure), figure.axes[1]
    np.testing.assert_array_equal(cells(grid).ravel(), table["effect"])
    assert grid.images[0].get_clim() == (-table["effect"].abs().max(), table["effect"].abs().max())
    best = table.loc[table["effect"].abs().idxmax()]
    assert (ticks(bars.yaxis)[0], bars.patches[0].get_width()) == (best["label"], best["effect"])
    reach = bars.collections[0].get_segments()[0][:, 0]
    np.testing.assert_allclose(reach, best["effect"] + np.array([-0.03, 0.03]))


def test_indices_keep_the_prompts_order_and_names_the_tasks():
    table = effects("mlp", position=[0, 2, 10, -1]).assign(token=["$a$", " b", "\n", "c"] * 3)
    ax = drawn(cp.plot_effects(table[::-1]))
    np.testing.assert_array_equal(cells(ax).ravel(), table["effect"])
    assert ticks(ax.xaxis) == ["$a$  0", "␣b  2", "↵ 10", "c -1"]
    named = effects("mlp", position=["subject", "again", "end"]).assign(token=None)
    ax = drawn(cp.plot_effects(named))
    np.testing.assert_array_equal(cells(ax).ravel(), named["effect"])
    assert ticks(ax.xaxis) == ["subject", "again", "end"]


def test_pairs_are_columns_or_are_averaged_where_positions_are():
    table = effects("head", heads=range(2), prompt_index=range(5))
    np.testing.assert_array_equal(cells(drawn(cp.plot_effects(table))).ravel(), table["effect"])
    both = effects("mlp", position=range(4), prompt_index=range(5))
    expected = both["effect"].to_numpy().reshape(3, 4, 5).mean(2)
    np.testing.assert_allclose(cells(drawn(cp.plot_effects(both))), expected)


def test_an_effect_that_was_not_measured_is_blank_and_the_figure_says_so():
    table = effects("mlp", position=range(3))
    assert drawn(cp.plot(table)).patch.get_hatch() is None
    table["effect"] = table["effect"].mask(table["position"] == 1)
    ax = drawn(cp.plot(table))
    alphas = ax.images[0].to_rgba(cells(ax))[..., 3]
    assert alphas.tolist() == [[1, 0, 1]] * 3 and ax.patch.get_hatch()
    assert "not measured" in ax.get_xlabel()
    bars = drawn(cp.plot(effects("mlp").assign(effect=[1, None, 0])))
    assert [(t.get_text(), t.get_position()[1]) for t in bars.texts] == [(" not measured", 1)]


def test_estimates_are_called_so_by_the_column_alone():
    table = effects("mlp")
    assert drawn(cp.plot(table.assign(exact=True))).get_title() == "mlp"
    assert drawn(cp.plot(table.assign(exact=False))).get_title() == "mlp, estimated"
    ax = drawn(cp.plot(table.assign(exact=[True, False, True])))
    assert (ax.get_title(), ticks(ax.yaxis)) == ("mlp, ≈: estimated", ["MLP0", "≈MLP1", "MLP2"])


def test_a_stretch_of_template_is_one_column_with_its_largest_effect():
    roles = ["template"] * 3 + ["user"] + ["template"] * 3
    table = effects("mlp", 1, position=range(7)).assign(role=roles, token=list("abcdefg"))
    ax = drawn(cp.plot(table.assign(effect=[0.1, -0.5, 0.2, 0.3, 0.0, 0.4, 0.9])))
    assert ticks(ax.xaxis) == ["⋯ 0–2", "d  3", "⋯ 4–5", "g  6"]
    assert cells(ax).tolist() == [[-0.5, 0.3, 0.4, 0.9]] and "template" in ax.get_xlabel()


def test_a_replys_tokens_are_columns_that_sum_to_the_whole():
    table = effects("mlp", 1, reply_index=range(2), prompt_index=range(2))
    table = table.assign(reply_token=["The", "A", " end", ""], effect=[1, 3, 4, 0])[:3]
    ax = drawn(cp.plot(table))  # The second reply has one token.
    assert ticks(ax.xaxis) == ["The  0", "␣end  1"] and cells(ax).tolist() == [[2, 2]]


def test_a_table_of_an_earlier_release_names_its_neurons():
    table = effects("neuron", 1, neuron=[7, 9])
    for old in (table, table.assign(place=["L0N7", "L0N9"]), table.drop(columns="label")):
        assert ticks(drawn(cp.plot(old)).yaxis) == ["L0N7", "L0N9"]


def test_of_many_neurons_the_strongest_are_drawn_and_the_figure_says_so():
    table = effects("neuron", neuron=range(500))
    table.loc[507, "effect"] = -9
    ax = drawn(cp.plot_effects(table))
    assert (ticks(ax.yaxis)[0], ax.patches[0].get_width()) == ("L1N7", -9)
    assert "of 1,500" in ax.get_ylabel() and sum(ax.get_xlim()) == 0


def test_directions_windows_and_neurons_are_named_as_such():
    task = cp.make_task("induction", "toy-2l", n=4)
    directions = find_directions("toy-2l", task, positions=["b", "end"])
    ax = drawn(cp.plot_effects(directions))
    np.testing.assert_array_equal(cells(ax).ravel(), directions["effect"])
    assert ticks(ax.yaxis) == list(directions["label"].unique())
    everywhere = drawn(cp.plot(find_directions("toy-2l", task, at="L1")))
    assert cells(everywhere).shape[1] > 12
    assert ax.get_title().endswith(f"at most {directions['random'].abs().max():.2g}")
    windows = cp.patch("toy-2l", task, "attention", window=2, by_position="end")
    assert "2 layers at a time" in drawn(cp.plot_effects(windows)).get_title()

    model = tiny("gpt2")
    clean, corrupt = (random_ids(8, 5, high=50, seed=seed).tolist() for seed in (0, 1))
    task = cp.Task(clean, corrupt, metric="kl")
    neurons = cp.patch(model, task, "neuron", only=["L0N3", "L1N7"])
    assert ticks(drawn(cp.plot_effects(neurons)).yaxis) == ["L0N3", "L1N7"]
    found = find_neurons(model, task, top_k=4)
    ax = drawn(cp.plot(found))
    assert ticks(ax.yaxis) == list(found.nodes["label"]) and "estimated" not in ax.get_title()
    figure = cp.plot_faithfulness(found)
    assert drawn(figure).get_xlabel() == "Neurons kept"
    assert "all neurons but the circuit's" in legend_of(figure)


def test_a_long_title_is_wrapped_and_not_cut():
    table = effects("neuron", neuron=range(10_000, 10_030))
    settings = {"direction": "denoise", "method": "gradient"}
    table.attrs = {"model": "EleutherAI/pythia-70m-deduped", "settings": settings}
    title = drawn(cp.plot_effects(table)).get_title()
    assert title == "EleutherAI/pythia-70m-deduped, neuron, denoising, estimated"


def test_a_checkpoint_that_does_not_do_the_task_is_marked_and_sets_no_scale():
    table = pd.DataFrame({"step": [0, 10, 20], "label": "L1H0", "effect": [8, 0.3, 0.5]})
    table = table.assign(model="m", effect_sem=[110, 0.01, 0.01], does_task=[False, True, True])
    figure = cp.plot_sweep(table)
    curve, crosses = drawn(figure).lines
    np.testing.assert_array_equal(curve.get_ydata(), [np.nan, 0.3, 0.5])
    assert crosses.get_xdata().tolist() == [0] and "does not do the task" in legend_of(figure)
    assert 0.2 < figure.axes[0].get_ylim()[0] < figure.axes[0].get_ylim()[1] < 0.6
    assert figure.axes[0].get_xlim()[0] <= 0
    side_by_side = drawn(cp.plot_sweep(table.assign(model=list("abc"))))
    assert side_by_side.texts[0].get_text() == " does not do the task"
    assert side_by_side.get_xlim()[1] < 1


def test_a_circuits_sweep_has_its_faithfulness_beside_each_groups_effect():
    keys = itertools.product([0, 10], [None, "embed", "induction heads"])
    table = pd.DataFrame(keys, columns=["step", "group"]).assign(model="m", does_task=True)
    table["faithfulness"] = [0.1, None, None, 0.9, None, None]
    table["effect"] = [None, 0.2, 0.0, None, 1.0, 0.8]
    figure = cp.plot_sweep(table)
    assert [line.get_ydata().tolist() for line in drawn(figure).lines] == [[0.1, 0.9]]
    assert [line.get_ydata().tolist() for line in figure.axes[1].lines] == [[0.2, 1], [0, 0.8]]
    assert legend_of(figure) == ["m", "embed", "induction heads"]


def test_joined_tables_get_a_panel_for_each_site_and_a_repeated_one_is_refused():
    tables = [effects("query", heads=range(2)), effects("mlp")]
    figure = cp.plot_effects(pd.concat(tables))
    drawn(figure)
    assert [ax.get_title() for ax in figure.axes[:2]] == ["query", "mlp"]
    with pytest.raises(cp.InputError, match="a node twice"):
        cp.plot_effects(pd.concat([tables[0]] * 2))


def test_the_curve_is_drawn_by_size_with_the_controls_at_the_circuits():
    curve = {"size": [40, 2, 5], "faithfulness": [1, 0.2, 0.9], "faithfulness_sem": 0.05}
    checks = {"condition": ["circuit", "without_circuit", "random"], "faithfulness": [0.9, 0.1, 0]}
    found = SimpleNamespace(
        edges=range(5), nodes=[], curve=pd.DataFrame(curve), checks=pd.DataFrame(checks)
    )
    figure = cp.plot_faithfulness(found)
    curve, *checks = (bars.lines[0].get_xydata().tolist() for bars in drawn(figure).containers)
    assert curve == [[2, 0.2], [5, 0.9], [40, 1]]
    assert checks == [[[5, 0.9]], [[5, 0.1]], [[5, 0]]]
    assert len(legend_of(figure)) == 4
    alone = cp.plot(found.curve[:1])  # As from cp.evaluate_circuit, which holds nothing out.
    assert len(drawn(alone).containers) == 1 and legend_of(alone) == ["faithfulness"]
    assert ticks(alone.axes[0].xaxis).count("40") == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_results_nodes_are_bars_in_their_own_units(version):
    stored = Path(__file__).parents[1] / "formats" / "circuits"
    nodes = cp.read_circuit(stored / f"prediction_v{version}.json").nodes
    ax = drawn(cp.plot(nodes))
    assert ax.get_xlabel() == "Logits lost without it"
    assert ticks(ax.yaxis)[0] == "{label}@{position}".format_map(nodes.iloc[0])
    circuit = cp.read_circuit(stored / f"circuit_v{version}.json")
    for table, name in ((circuit.nodes, "label"), (circuit.groups, "group")):
        ax = drawn(cp.plot(table))
        assert ticks(ax.yaxis) == list(table[name])
        assert [bar.get_width() for bar in ax.patches] == list(table["effect"])
