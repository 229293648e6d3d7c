"""`cp.plot`, and the figures that only it draws."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from figures import drawn, legend_of, ticks

import circuit_probe as cp
from circuit_probe.views import choosing

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_each_table_gets_its_figure_with_no_attrs(wired, monkeypatch, tmp_path):
    task, patterns = cp.make_task("induction", wired, n=2), cp.Patterns()
    cp.run(wired, "abab", patterns)
    scores, edges = cp.score_heads(wired, "abcabc"), cp.score_edges(wired, task, method="gradient")
    tables = [
        ("scores", scores),
        ("scores", cp.copying_scores(wired)),
        ("sweep", pd.concat([scores.assign(step=0), scores.assign(step=1)])),
        ("sweep", pd.concat([scores.assign(model=name, step=None) for name in "ab"])),
        ("pattern", patterns.table()),
        ("effects", cp.patch(wired, task, "head")),
        ("effects", edges),
        ("circuit", edges[["source", "target"]]),
        ("circuit", cp.compare_circuits(edges[:3], edges[:2])),
        ("composition", cp.composition_scores(wired)),
        ("ablation", cp.ablate_heads(wired, "L1H0", "abcabc", method="zero")),
        ("token_losses", cp.token_losses(wired, "abcabc")),
        ("explanation", cp.explain_attention(wired, "L1H0", "abcabc")),
        ("examples", cp.top_examples(wired, "L1H0", ["abcabc"])),
        ("attribution", cp.attribute_logits(wired, "abcab", "c")),
        ("lens", cp.logit_lens(wired, "ab")),
    ]
    for name, table in tables:  # Two calls' tables are never drawn as if they were one.
        if name not in ("sweep", "circuit", "examples", "lens", "pattern"):
            with pytest.raises(cp.InputError, match="twice"):
                cp.plot(pd.concat([table, table]))
    with pytest.raises(cp.InputError, match="a position twice"):
        cp.plot(pd.concat([cp.logit_lens(wired, text) for text in "ab"]))
    for needs, figure in choosing.FIGURES.items():
        monkeypatch.setitem(choosing.FIGURES, needs, lambda _, name=figure.__name__: name)
    for name, table in tables:
        cp.export(table, tmp_path / "table.csv")
        assert cp.plot(pd.read_csv(tmp_path / "table.csv")) == f"plot_{name}"


def test_every_kind_of_result_has_a_figure():
    kinds = [getattr(cp, name) for name in cp.__all__ if name[0].isupper()]
    kinds = [each.kind for each in kinds if issubclass(each, cp.Result) and each is not cp.Result]
    assert len(kinds) >= 4 and {f"<{kind}>" for kind in kinds} <= set(choosing.FIGURES)


def test_what_cannot_be_drawn_is_refused_with_the_cause(wired):
    with pytest.raises(cp.InputError, match="no figure for a table with the columns .'token'"):
        cp.plot(cp.bigrams(wired, ["a"]))
    with pytest.raises(cp.InputError, match="not a str. Read a file with cp.read_circuit"):
        cp.plot("circuit.json")
    every, one = cp.Patterns(), cp.Patterns("L1H0")
    cp.run(wired, "abab", every, one)
    with pytest.raises(cp.InputError, match="Choose one, as head="):
        cp.plot(every)
    with pytest.raises(cp.InputError, match="Did you mean 'head'"):
        cp.plot(every, heads="L1H0")
    assert drawn(cp.plot(one)).get_title() == "L1H0"


def test_a_directions_accuracy_and_effect_are_drawn_by_layer_beside_their_controls():
    columns = ["label", "layer", "accuracy", "accuracy_shuffled", "effect", "random"]
    rows = [("L10", 10, 1, 0.4, 0.8, 0.1), ("L2", 2, 0.9, 0.5, 0, -0.1)]
    table = pd.DataFrame(rows, columns=columns)
    table.attrs = {"settings": {"sets": ["story", "plain"]}}
    ax = drawn(cp.plot(table))
    assert ax.get_title() == "“story” against “plain”"
    lines = [bars.lines[0].get_ydata().tolist() for bars in ax.containers]
    assert ticks(ax.xaxis) == ["L2", "L10"] and lines == [
        [0.9, 1],
        [0.5, 0.4],
        [0, 0.8],
        [-0.1, 0.1],
    ]
    figure = cp.plot(pd.concat([table.assign(position=at, effect=np.nan) for at in ("s", "end")]))
    assert [ax.get_title() for ax in figure.axes] == ["at s", "at end"]
    assert "effect: not measured" in legend_of(figure)


def test_steering_is_a_grid_of_layer_by_strength_that_marks_the_chosen_and_the_garbled():
    trials = pd.DataFrame({"label": ["L9", "L9", "L10", "L10"], "layer": [9, 9, 10, 10]})
    trials = trials.assign(strength=[1, 1.5] * 2, shift=[0.1, 0.7, 0.3, 0.9])
    trials = trials.assign(fluent=trials["shift"] < 0.8, chosen=trials["shift"] == 0.7)
    trials.attrs = {"model": "m", "settings": {"sets": ["story", "plain"]}}
    checks = pd.DataFrame({"condition": ["no_edit", "edit"], "shift": [0, 0.2]})
    figure = cp.plot(SimpleNamespace(kind="steering", trials=trials, checks=checks, found=False))
    ax = drawn(figure)
    assert ax.get_title() == "m\nfrom “plain” towards “story”"
    assert legend_of(figure)[0] == "chosen: 0.20 when held out,\nnot clearly beyond chance"
    assert (ticks(ax.yaxis), ticks(ax.xaxis)) == (["L10", "L9"], ["×1", "×1.5"])
    assert ax.images[0].get_array().tolist() == [[0.3, 0.9], [0.1, 0.7]]
    assert [text.get_position() for text in ax.texts if "✗" in text.get_text()] == [(1, 0)]
    assert ax.patches[0].get_center().tolist() == [1, 1]
    assert cp.plot(SimpleNamespace(kind="steering", trials=trials[:0])).get_label() == "nothing"


def shades(ax):
    """Each piece of text, with how dark it is. One with no value has no fill."""
    fills = [patch.get_facecolor() for patch in ax.patches]
    pieces = zip(ax.texts, fills, strict=True)
    return {text.get_text(): 3 - sum(fill[:3]) if fill[3] else None for text, fill in pieces}


def test_two_models_text_is_shaded_at_the_token_that_they_differ_in_predicting():
    words = ["<s>", "user", "Hi", "<e>", "model", "Yes", "<0xE2><0x80>", "<0x99>"]
    roles = ["template", "template", "user", "template", "template", *["assistant"] * 3]
    tokens = pd.DataFrame({"prompt_index": 0, "position": range(8), "token": words, "role": roles})
    tokens["kl"] = [50, 0, 50, 50, 2, 0.5, 0.5, 0]
    parts = pd.DataFrame({"label": ["MLP0", "MLP1"], "difference": [0, 0.3], "effect": [0, 1]})
    figure = cp.plot(SimpleNamespace(kind="comparison", tokens=tokens, parts=parts))
    dark = shades(drawn(figure))
    assert list(dark) == [" ⋯ ", "Hi", "Yes", "’", " [next]"] and dark[" ⋯ "] is None
    assert dark["Yes"] > dark["’"] > dark["Hi"] and figure.axes[-1].get_ylim() == (0, 2)
    for ax in (figure.axes[1], drawn(cp.plot(parts))):
        assert [bar.get_height() for bar in ax.patches] == [0, 1]
        assert ax.collections[0].get_offsets()[:, 1].tolist() == [0, 0.3]
    assert shades(drawn(cp.plot(tokens))) == dark

    tokens.attrs = {"model": "base", "second_model": "tuned"}
    ax = drawn(cp.plot(tokens.assign(counted=tokens["position"].between(4, 6))))
    assert [text for text, shade in shades(ax).items() if shade] == ["Yes", "’"]
    assert ax.get_title() == "base against tuned" and "not counted" in ax.get_xlabel()


def test_of_a_long_text_the_lines_round_its_darkest_token_are_shown():
    tokens = pd.DataFrame({"prompt_index": 0, "position": range(40), "token": "x" * 40, "kl": 0})
    tokens.loc[30, "kl"], tokens.loc[31, "token"] = 1, "here"
    ax = drawn(cp.plot(tokens))
    assert max(shades(ax), key=shades(ax).get) == "here" and "6 lines of" in ax.get_xlabel()


def test_a_tasks_gaps_are_drawn_by_pair_or_over_each_reply():
    table = pd.DataFrame({"prompt_index": [0, 0, 1], "reply_index": [0, 1, 0], "gap": [0, 4, 1]})
    dark = shades(drawn(cp.plot(table.assign(reply_token=["In", None, "Rome"]))))
    assert dark[" ·"] > dark["Rome"] > dark["In"]  # There, only the wrong reply goes on.
    ax = drawn(cp.plot(table.groupby("prompt_index")["gap"].sum()))
    assert ax.lines[0].get_xydata().tolist() == [[0, 4], [1, 1]]
