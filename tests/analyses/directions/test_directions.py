"""A task's directions, against plain means and singular vectors, and plain hooks."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy
from pairs import both_sides, logit_differences, random_task
from planted import planted

import circuit_probe as cp
from circuit_probe.analyses.directions import along_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

TASK = random_task((6,) * 8)
CLEAN, CORRUPT = both_sides(TASK)


@pytest.mark.parametrize(
    ("place", "name", "index"),
    [
        ("L1", "blocks.1.hook_resid_pre", (slice(None), 4)),
        ("L0H2", "blocks.0.attn.hook_z", (slice(None), 4, 2)),
    ],
)
@pytest.mark.parametrize("method", ["mean", "singular"])
def test_a_direction_and_its_effect_follow_their_definitions(
    place, name, index, method, monkeypatch
):
    monkeypatch.setattr(along_pairs, "cancels", lambda *_: method == "singular")
    model = random_toy().requires_grad_(False)
    table = cp.find_directions(model, TASK, at=place, positions=4, batch_size=3)
    row, (one, other) = table.iloc[0], table.attrs["halves"]
    (high, clean), (low, corrupt) = map(model.run_with_cache, (CLEAN, CORRUPT))
    differences = (clean[name] - corrupt[name])[index]

    def fitted(x):
        unit = torch.linalg.svd(x).Vh[0]
        return x.mean(0) if method == "mean" else unit * (x @ unit).abs().mean()

    expected = fitted(differences).numpy()
    sign = 1 if method == "mean" else np.sign(expected @ row["vector"])
    np.testing.assert_allclose(row["vector"], sign * expected, atol=1e-4)
    units = torch.empty_like(differences)
    units[one], units[other] = fitted(differences[other]), fitted(differences[one])
    units /= units.norm(dim=1, keepdim=True)

    def move(x, hook):
        x[index] += (differences * units).sum(1, keepdim=True) * units

    patched = model.run_with_hooks(CORRUPT, fwd_hooks=[(name, move)])
    high, low, patched = (logit_differences(x, TASK) for x in (high, low, patched))
    assert len(one) == 4 and row["method"] == method
    assert row["effect"] == pytest.approx(
        float((patched - low).sum() / (high - low).sum()), abs=1e-3
    )


def test_pairs_that_go_both_ways_do_not_cancel_in_any_order(wired):
    clean = [text.replace("x", cue) for cue in "xzqw" for text in ("xbydx", "xdybx")]
    corrupt = [text[0] + text[3] + "y" + text[1] + text[4] for text in clean]
    task = cp.Task(clean, corrupt, [text[1] for text in clean], [text[3] for text in clean])
    row, turned = (
        cp.find_directions(wired, pairs, at="final", positions="end").iloc[0]
        for pairs in (task, task[list(range(7, -1, -1))])
    )
    assert row["effect"] == pytest.approx(1, abs=0.02) and abs(row["random"]) < 0.1
    assert (row["method"], row["towards"], row["accuracy"]) == ("singular", "b", 1)
    pd.testing.assert_series_equal(*(x.drop(["token", "accuracy_shuffled"]) for x in (row, turned)))
    steered = cp.generate(wired, "xdybx", cp.Edit("final", add=row["vector"]), max_new_tokens=1)
    assert steered[["text", "text_edited"]].iloc[0].tolist() == ["d", "b"]


@pytest.mark.parametrize("contrary", [0, 1])
def test_pairs_that_go_one_way_give_their_mean_whatever_else_differs(contrary):
    """As in a multiple-choice test, the last tokens differ far more than the behaviour does."""
    model = planted()
    model.W_E.data[:, 0] /= 5
    clean = [[7, n, 2 + n % 2] for n in range(1, 17)]
    corrupt = [[7, n, 29 - n % 2] for n in range(1, 17)]
    sides = corrupt[:contrary] + clean, clean[:contrary] + corrupt
    row = cp.find_directions(model, cp.Task(*sides), at="L0", positions="end").iloc[0]
    assert row["method"] == "mean" and row["vector"][0] > 1.5 > 0.5 > abs(row["vector"][1])


def test_the_default_is_every_layer_and_position_whatever_the_batches(tmp_path):
    model = random_toy()
    table, apart = (cp.find_directions(model, TASK, batch_size=size) for size in (None, 1))
    assert table["label"].tolist() == ["L0"] * 6 + ["L1"] * 6
    pd.testing.assert_frame_equal(
        table.drop(columns="vector"), apart.drop(columns="vector"), atol=1e-3
    )
    same = table.query("position < 2")
    assert not np.stack(same["vector"]).any() and not same[["effect", "random"]].any(axis=None)
    assert cp.find_directions(model, TASK, seed=1).attrs["halves"] != table.attrs["halves"]
    for name in ("found.csv", "found.parquet", "found.jsonl"):
        cp.export(table, tmp_path / name)
        stored = np.stack(cp.read_table(tmp_path / name)["vector"])
        np.testing.assert_allclose(stored, np.stack(table["vector"]), rtol=1e-6)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (TASK[[0, 0]], {}, "at least two that differ"),
        (TASK, {"at": "MLP0"}, "has no MLP0"),
        (TASK, {"positions": "midle"}, "Did you mean 'middle'"),
    ],
)
def test_bad_input_to_directions_is_named(task, options, message):
    with pytest.raises(cp.InputError, match=message):
        cp.find_directions(random_toy(), task, **options)


@pytest.mark.parametrize("answers_follow", [True, False])
def test_a_large_difference_that_goes_both_ways_does_not_hide_one_that_goes_one_way(answers_follow):
    model, (letter, behaviour) = random_toy(), torch.eye(16)[:2]
    model.W_E.data[1:5] = torch.stack(
        [a * letter + b * behaviour / 6 for b in (1, -1) for a in (1, -1)]
    )
    clean, corrupt = (
        [[7, 5 + n, first + n % 2 * step] for n in range(40)] for first, step in ((1, 1), (4, -1))
    )
    answers = [1 + n % 2 * answers_follow for n in range(40)]
    task = cp.Task(clean, corrupt, answers, [3 - each for each in answers])
    for seed in range(6):
        row = cp.find_directions(model, task, at="L0", positions="end", seed=seed).iloc[0]
        np.testing.assert_allclose(row["vector"], behaviour / 3, atol=1e-6)
