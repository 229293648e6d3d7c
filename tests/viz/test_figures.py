import io

import matplotlib.figure
import numpy as np
import pytest

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png")
    return figure.axes[0]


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


def test_tokens_are_drawn_as_typed_with_whitespace_visible(gpt2):
    patterns = cp.Patterns("L0H1")
    cp.run(gpt2, [[gpt2.config.bos_token_id, 13702, 59, 198, 257, 3]], patterns)
    for source in (patterns, patterns.table()):
        ax = drawn(cp.plot_pattern(source, "L0H1"))
        assert [t.get_text() for t in ax.get_yticklabels()][1:] == ["$$", "\\", "↵", "␣a", "$"]
        np.testing.assert_array_equal(ax.images[0].get_array().filled(0), patterns.matrix("L0H1"))


def test_composition_puts_sources_on_rows(wired):
    grid = drawn(cp.plot_composition(cp.composition_scores(wired), kind="K")).images[0].get_array()
    assert np.argwhere(grid > 0).tolist() == [[0, 0]]


def test_the_diagram_tells_verified_edges_from_rejected(wired):
    ax = drawn(cp.plot_circuit(cp.find_induction_circuit(wired)))
    assert sorted(line.is_dashed() for line in ax.lines) == [False, True]
    assert {"L0H0", "L0H1", "L1H0"} <= {text.get_text() for text in ax.texts}
    empty = drawn(cp.plot_circuit(cp.find_induction_circuit("toy-1l")))
    assert "no induction heads" in empty.texts[0].get_text()


def test_a_sweep_shows_the_best_head_at_each_step_with_a_band(tmp_path):
    table = cp.sweep(["toy-1l", "toy-2l"], tmp_path, seeds=[0, 1])
    best = table.groupby(["model", "label"])["induction"].mean().groupby("model").max()
    bars = drawn(cp.plot_sweep(table, score="induction")).patches
    np.testing.assert_allclose([bar.get_width() for bar in bars], best)
    steps = table.assign(step=(table["model"] == "toy-2l") * 100, model="_a$b$")
    ax = drawn(cp.plot_sweep(steps, score="induction"))
    np.testing.assert_allclose(ax.lines[0].get_xydata(), list(zip([0, 100], best, strict=True)))
    assert len(ax.collections) == 1


def test_the_wrong_table_is_named(wired):
    with pytest.raises(cp.InputError, match="one row a head"):
        cp.plot_scores(cp.score_heads(wired, ["abab", "cdcd"], by_prompt=True))
    with pytest.raises(cp.InputError, match="cp.sweep"):
        cp.plot_sweep(cp.score_heads(wired))
    with pytest.raises(cp.InputError, match="no rows"):
        cp.plot_composition(cp.composition_scores("toy-1l"))
