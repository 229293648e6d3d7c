"""Directions against a plain singular-value decomposition, and plain hooks."""

import numpy as np
import pandas as pd
import pytest
import torch
from builders import random_toy
from pairs import both_sides, logit_differences, random_task

import circuit_probe as cp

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
def test_a_direction_and_its_effect_follow_their_definitions(place, name, index):
    model = random_toy().requires_grad_(False)
    table = cp.find_directions(model, TASK, at=place, positions=4, batch_size=3)
    row, held_out = table.iloc[0], table.attrs["held_out"]
    (high, clean), (low, corrupt) = map(model.run_with_cache, (CLEAN, CORRUPT))
    differences = (clean[name] - corrupt[name])[index]
    fitted = differences[[pair for pair in range(8) if pair not in held_out]]
    unit = torch.linalg.svd(fitted).Vh[0]
    unit *= (differences[0] @ unit).sign()
    np.testing.assert_allclose(row["vector"], unit * (fitted @ unit).abs().mean(), atol=1e-4)

    def move(x, hook):
        x[index] += (differences @ unit)[:, None] * unit

    patched = model.run_with_hooks(CORRUPT, fwd_hooks=[(name, move)])
    high, low, patched = (logit_differences(x, TASK)[held_out] for x in (high, low, patched))
    assert len(held_out) == 4
    assert row["effect"] == pytest.approx(
        float((patched - low).sum() / (high - low).sum()), abs=1e-3
    )


def test_pairs_that_go_both_ways_do_not_cancel(wired):
    clean = [text.replace("x", cue) for cue in "xzqw" for text in ("xbydx", "xdybx")]
    corrupt = [text[0] + text[3] + "y" + text[1] + text[4] for text in clean]
    task = cp.Task(clean, corrupt, [text[1] for text in clean], [text[3] for text in clean])
    row = cp.find_directions(wired, task, at="final", positions="end").iloc[0]
    assert row["effect"] == pytest.approx(1, abs=0.02) and abs(row["random"]) < 0.1


def test_the_default_is_every_layer_and_position_whatever_the_batches(tmp_path):
    model = random_toy()
    table, apart = (cp.find_directions(model, TASK, batch_size=size) for size in (None, 1))
    assert table["label"].tolist() == ["L0"] * 6 + ["L1"] * 6
    pd.testing.assert_frame_equal(
        table.drop(columns="vector"), apart.drop(columns="vector"), atol=1e-3
    )
    same = table.query("position < 2")
    assert not np.stack(same["vector"]).any() and not same[["effect", "random"]].any(axis=None)
    assert cp.find_directions(model, TASK, seed=1).attrs["held_out"] != table.attrs["held_out"]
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
