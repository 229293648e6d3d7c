import io

import matplotlib.figure
import numpy as np
import pytest
from builders import tiny
from chat_templates import chat, chat_model
from figures import drawn, ticks

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_scores_are_drawn_by_layer_and_head_from_a_stored_table(wired, tmp_path):
    table = cp.score_heads(wired)
    cp.export(table.sample(frac=1, random_state=0), tmp_path / "t.csv")
    figure = cp.plot_scores(cp.read_table(tmp_path / "t.csv"))
    np.testing.assert_array_equal(
        drawn(figure).images[0].get_array().ravel(), table["previous_token"]
    )
    ax = matplotlib.figure.Figure().subplots()
    assert cp.plot_scores(table, ax=ax) is ax.figure
    np.testing.assert_array_equal(ax.images[0].get_array().ravel(), table["induction"])
    own = table[["label", "layer", "head"]].assign(skip=0.5, skip_chance=0.1)
    assert drawn(cp.plot(own)).get_title() == "Skip"


def test_tokens_are_drawn_as_typed_with_whitespace_visible():
    model = tiny("gpt2")
    model.resize_token_embeddings(50257, mean_resizing=False)
    patterns = cp.Patterns("L0H1")
    cp.run(model, [[50256, 13702, 59, 198, 257, 3]], patterns, tokenizer="gpt2")
    for source in (patterns, patterns.table()):
        ax = drawn(cp.plot_pattern(source, "L0H1"))
        assert [t.get_text() for t in ax.get_yticklabels()][1:] == ["$$", "\\", "↵", "␣a", "$"]
        np.testing.assert_array_equal(ax.images[0].get_array().filled(0), patterns.matrix("L0H1"))


def test_composition_puts_sources_on_rows(wired):
    grid = drawn(cp.plot_composition(cp.composition_scores(wired), kind="K")).images[0].get_array()
    assert np.argwhere(grid > 0).tolist() == [[0, 0]]


def test_a_sweep_shows_the_best_head_at_each_step_with_a_band(tmp_path):
    table = cp.sweep(["toy-1l", "toy-2l"], tmp_path, seeds=[0, 1], n_sequences=4)
    best = table.groupby(["model", "label"])["induction"].mean().groupby("model").max()
    bars = drawn(cp.plot_sweep(table, score="induction")).patches
    np.testing.assert_allclose([bar.get_width() for bar in bars], best)
    steps = table.assign(step=(table["model"] == "toy-2l") * 100, model="_a$b$")
    ax = drawn(cp.plot_sweep(steps, score="induction"))
    np.testing.assert_allclose(ax.lines[0].get_xydata(), list(zip([0, 100], best, strict=True)))
    assert len(ax.collections) == 1

    summary = cp.read_table(tmp_path / "summary.csv")
    for plot in (cp.plot_sweep, cp.plot_scores):
        bars = drawn(plot(summary, score="induction")).patches
        np.testing.assert_allclose([bar.get_width() for bar in bars], best)
    one_head = drawn(cp.plot_sweep(table[table["label"] == "L0H1"], score="induction"))
    assert one_head.get_title() == "Induction of L0H1"
    means = table.groupby("model")["induction"].mean()
    ax = drawn(cp.plot_sweep(means))
    assert (ax.get_title(), ticks(ax.yaxis)) == ("Induction", ["toy-1l", "toy-2l"])
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], means)
    one_model = cp.plot_scores(table[table["model"] == "toy-2l"])
    assert one_model.get_suptitle() == "toy-2l, mean of 2 seeds"


def test_the_wrong_table_is_named(wired):
    with pytest.raises(cp.InputError, match="14 sets of rows, by prompt_index"):
        cp.plot_scores(cp.score_heads(wired, ["abab", "cdcd"] * 7, by_prompt=True))
    with pytest.raises(cp.InputError, match="cp.sweep"):
        cp.plot_sweep(cp.score_heads(wired))
    with pytest.raises(cp.InputError, match="no rows"):
        cp.plot_composition(cp.composition_scores("toy-1l"))


def test_groups_get_their_own_panels_and_a_selection_its_own_title(wired):
    table = cp.score_heads(wired, ["abab", "abcabc"], groups=["short", "$long$"])
    figure = cp.plot_scores(table, score="induction")
    assert [ax.get_title() for ax in figure.axes[:2]] == ["short\nInduction", "$long$\nInduction"]
    long = table[table["group"] == "$long$"]
    np.testing.assert_array_equal(figure.axes[1].images[0].get_array().ravel(), long["induction"])
    assert cp.plot_scores(long).get_suptitle() == "wired-2l, $long$"
    means = table.groupby("label")["induction"].mean()
    np.testing.assert_array_equal(drawn(cp.plot_scores(means)).images[0].get_array().ravel(), means)
    with pytest.raises(cp.InputError, match="Did you mean 'induction'"):
        cp.plot_scores(table, score="inducton")


def test_a_difference_is_the_second_table_less_the_first_on_the_heads_they_share(wired):
    first = cp.score_heads(wired)
    second = first.assign(induction=first["induction"] + [0.1, -0.2, 0.3, 0] * 2)[6::-1]
    image = drawn(cp.plot_difference(first, second, score="induction")).images[0]
    np.testing.assert_allclose(image.get_array().filled(9)[1], [0.1, -0.2, 0.3, 9])
    assert image.get_clim() == pytest.approx((-0.3, 0.3))


def test_hiding_bos_leaves_the_other_weights_as_they_are(wired):
    patterns = cp.Patterns()
    cp.run(wired, "abab", patterns)
    ax = drawn(cp.plot_pattern(patterns, "L1H0", hide_bos=True))
    assert ticks(ax.xaxis) == list("abab")
    np.testing.assert_array_equal(
        ax.images[0].get_array().filled(0), patterns.matrix("L1H0")[1:, 1:]
    )


def test_a_chats_pattern_folds_the_template_and_each_row_still_sums_to_one():
    patterns = cp.Patterns("L0H1")
    cp.run(chat_model("smollm2"), [chat("Hi")], patterns)
    full, start = patterns.matrix("L0H1"), patterns.tokens().index("H")
    for source in (patterns, patterns.table()):
        ax = drawn(cp.plot(source))
        shown = ax.images[0].get_array().filled(0)
        assert ticks(ax.xaxis) == ["⋯", "H", "i", "⋯", "↵"]
        np.testing.assert_allclose(shown.sum(1), 1, atol=1e-5)
        np.testing.assert_allclose(shown[-1, 1:3], full[-1, start : start + 2])
    assert ticks(drawn(cp.plot(patterns, hide_bos=True)).xaxis) == ["⋯", "H", "i", "⋯", "↵"]


def test_a_figure_saves_at_column_width_with_fonts_that_publishers_take(wired):
    figure = cp.plot_scores(cp.score_heads(wired), score="induction")
    saved = {kind: io.BytesIO() for kind in ("png", "svg", "pdf")}
    for kind, file in saved.items():
        figure.savefig(file, format=kind)
    assert saved["png"].getvalue().startswith(b"\x89PNG")
    assert b'width="244.8pt"' in saved["svg"].getvalue()
    assert b"/FontFile2" in saved["pdf"].getvalue() and b"/Type3" not in saved["pdf"].getvalue()
