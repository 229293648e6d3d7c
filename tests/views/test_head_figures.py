"""Figures of single heads and tokens, from tables made by hand."""

import pandas as pd
import pytest
from figures import drawn, legend_of, ticks
from matplotlib.colors import to_hex

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def widths(ax):
    return [bar.get_width() for bar in ax.patches]


def test_ablations_are_ranked_beside_their_controls():
    table = pd.DataFrame(
        {"label": ["L0H0", "L0H1", "L1H0"], "loss_change": [0.1, -0.5, 2], "loss_change_sem": 0.1}
    )
    ax = drawn(cp.plot_ablation(table.assign(control_mean=[1, 2, 3], control_sd=0.2), top_k=2))
    assert (ticks(ax.yaxis), widths(ax)) == (["L1H0", "L0H1"], [2, -0.5])
    assert ax.containers[-1].lines[0].get_xdata().tolist() == [3, 2]
    by_prompt = pd.concat(
        [table, table.assign(loss_change=1.0)], keys=[0, 1], names=["prompt_index"]
    )
    assert widths(drawn(cp.plot_ablation(by_prompt))) == [1.5, 0.55, 0.25]


def test_an_explanation_names_the_querys_source_first():
    sources = {"query_source": ["embed", "bias"], "key_source": ["L0H0", "embed"]}
    ax = drawn(cp.plot_explanation(pd.DataFrame(sources).assign(contribution=[4, -1])))
    assert (ticks(ax.yaxis), widths(ax)) == (["embed × L0H0", "bias × embed"], [4, -1])


def test_a_profile_has_a_bar_for_each_head_and_test():
    table = pd.DataFrame(
        {"label": ["L1H0", "L1H1"] * 2, "test": ["exact", "exact", "far", "far"], "chance": 0.1}
    ).assign(score=[0.2, 0.9, 0.3, 0.7], score_sem=0.01)
    figure = cp.plot_profile(table)
    assert [bar.get_height() for bar in drawn(figure).patches] == [0.9, 0.7, 0.2, 0.3]
    assert legend_of(figure) == ["L1H1", "L1H0", "chance"]
    with pytest.raises(cp.InputError, match="no rows for L5H5"):
        cp.plot_profile(table, heads="L5H5")


def test_a_loss_stands_over_the_token_that_was_to_be_predicted():
    table = pd.DataFrame(
        {"prompt_index": [0, 1, 1], "position": [0, 0, 1], "next_token": ["x", " $a$", "\u200b"]}
    ).assign(loss=[9, 3, 1], loss_ablated=[9, 3, 5], induction_predicts=[False, False, True])
    ax = drawn(cp.plot_token_losses(table, prompt=1))
    assert ticks(ax.xaxis) == ["␣$a$", "\\u200b"]
    bars = [(bar.get_height(), to_hex(bar.get_facecolor())) for bar in ax.patches]
    assert bars == [(3, "#8a8a8a"), (1, "#0072b2")]
    assert ax.collections[-1].get_offsets()[:, 1].tolist() == [3, 5]
    chat = drawn(cp.plot(table.assign(role=["user", "template", "assistant"]), prompt=1))
    assert [bar.get_height() for bar in chat.patches] == [1]
    assert ticks(drawn(cp.plot(table.assign(next_token=[1, 2, 3]))).xaxis) == ["1"]  # From a CSV.


def test_a_logits_constant_is_written_apart_and_sets_no_scale():
    labels = ["embed", "L0H0", "L0H1", "L0.mlp", "logit_mean"]
    table = pd.DataFrame({"label": labels, "logit": [0.25, -2, 0.5, 6.7, 1055]})
    for marked in (table, table.assign(constant=table["logit"] > 1000)):
        figure = cp.plot_attribution(marked, top_k=2)
        ax = drawn(figure)
        assert (ticks(ax.yaxis), widths(ax)) == (["L0.mlp", "L0H0"], [6.7, -2])
        assert ax.get_xlim()[1] < 8
        assert legend_of(figure) == [
            "not drawn: 2 smaller, together +0.75",
            "not drawn: logit_mean +1,055.00",
        ]


def test_the_lens_shows_each_layers_likeliest_token_with_the_last_layer_on_top(wired):
    table = cp.logit_lens(wired, "0123456789abcab")
    ax = drawn(cp.plot_lens(table))
    cells = {text.get_position(): text.get_text() for text in ax.texts}
    assert cells[11, 0] == "c" and ticks(ax.xaxis)[-1] == "b\n15"
    assert ticks(ax.yaxis) == ["2", "1", "0"] and "the last 12 of 16" in ax.get_xlabel()
    best = table[table["position"] == 15].groupby("layer")["probability"].max()
    assert ax.images[0].get_array()[:, -1].tolist() == best[::-1].tolist()


def test_an_example_shows_its_text_and_where_it_looks():
    row = {"token": " Mr", "attended_token": " $X", "attention": 0.8, "context": "Mr $X\nand Mr"}
    ax = drawn(cp.plot_examples(pd.DataFrame([row])))
    assert (ticks(ax.yaxis), widths(ax)) == (["Mr $X↵and Mr  │ ␣Mr → ␣$X"], [0.8])


def test_each_neurons_examples_have_a_panel():
    table = pd.DataFrame({"label": ["L0N7", "L0N7", "L1.F3"], "activation": [5, 4, -2]})
    figure = cp.plot_examples(table.assign(token=" keys", context="The keys"))
    assert ticks(drawn(figure).yaxis) == ["The keys  │ ␣keys"] * 2
    assert [(ax.get_title(), widths(ax)) for ax in figure.axes] == [
        ("L0N7", [5, 4]),
        ("L1.F3", [-2]),
    ]
