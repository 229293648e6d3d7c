"""A sample of each released file format. These files are never written again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import circuit_probe as cp

V1 = Path(__file__).parent.parent / "formats" / "v1"
TINY = {"d_model": 4, "n_heads": 1, "d_head": 2, "n_ctx": 24, "vocab_size": 257, "steps": 2}


@pytest.mark.parametrize("suffix", ["parquet", "csv", "tsv", "jsonl"])
def test_a_version_1_table_opens(suffix):
    table = cp.read_table(V1 / f"table.{suffix}")
    assert table["token"].tolist() == ["007", "=1+1", "a\n'b'"]
    assert table["score"].tolist()[:2] == [0.25, -1.5] and pd.isna(table["score"][2])
    assert table["head"].dtype == "Int64" and table["verified"].tolist() == [True, False, True]
    assert table.attrs == ({"model": "sample"} if suffix == "parquet" else {})


def test_a_version_1_model_and_its_checkpoints_give_their_logged_scores():
    log = cp.read_table(V1 / "run" / "log.csv").set_index("step")["induction"]
    for step, model in ((2, cp.load(V1 / "run")), (1, cp.load(V1 / "run", step=1))):
        assert cp.score_heads(model)["induction"].max() == pytest.approx(log[step], abs=1e-7)
    assert model.to_str_tokens("é!")[-1] == "!" and model.token_frequencies.sum() == pytest.approx(
        1
    )


def test_a_version_1_training_run_resumes(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    (run / "model.safetensors").unlink()
    resumed = cp.train(run, corpus=V1 / "corpus.txt", device="cpu", **TINY)
    assert (resumed.W_U - cp.load(V1 / "run").W_U).abs().max() < 1e-5


def test_a_version_1_sweep_opens_and_can_be_continued(tmp_path):
    out = shutil.copytree(V1 / "sweep", tmp_path / "sweep")
    stored = cp.read_table(out / "scores.parquet")
    assert cp.read_table(out / "summary.csv")["best_induction"].item() == "L1H0"
    table = cp.sweep("wired-2l", out, seeds=[0, 1])
    pd.testing.assert_frame_equal(table[table["seed"] == 0], stored, atol=1e-5)


def test_a_newer_version_is_refused(tmp_path):
    config = shutil.copytree(V1 / "run", tmp_path / "run") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(cp.InputError, match="Upgrade"):
        cp.load(config.parent)
