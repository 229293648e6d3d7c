import io

import numpy as np
import pandas as pd
import pytest

import circuit_probe as cp


def test_record_writes_a_folder(cli, tmp_path):
    flags = ["--prompt", "abc", "--at", "L1,L0H0", "--positions", "0,-1", "--out", tmp_path]
    status, _, errors = cli("record", "wired-2l", *flags)
    expected = cp.record("wired-2l", "abc", "L0H0", positions=[0, -1])["L0H0"]
    assert status == 0 and "2 rows" in errors
    assert cp.read_activations(tmp_path)["L0H0"].equal(expected)


@pytest.mark.parametrize("form", ["v.npy", "v.csv", "v.parquet"])
def test_generate_takes_numbers_and_files_as_edits(cli, tmp_path, form):
    vector = np.random.default_rng(0).normal(size=cp.load("toy-2l").cfg.d_model)
    np.save(tmp_path / "v.npy", vector)
    rows = {"label": ["L1", "L1", "L0"], "position": [1, 2, 3], "effect": [0.1, 0.5, 0.9]}
    vectors = [(factor * vector).tolist() for factor in (0, 1, -1)]
    for name in ("v.csv", "v.parquet"):
        cp.export(pd.DataFrame(rows | {"vector": vectors}), tmp_path / name)
    edits = ["--edit", "L0H5 scale 0", "--edit", f"L1 add -3*{tmp_path / form} at 'The cat'"]
    status, output, _ = cli("generate", "--prompt", "The cat", "--max-new-tokens", 4, *edits)
    same = cp.Edit("L0H5", scale=0), cp.Edit("L1", add=-3 * vector, positions=-1)
    expected = cp.generate("toy-2l", "The cat", *same, max_new_tokens=4)
    found = pd.read_csv(io.StringIO(output))["text_edited_ids"].item()
    assert status == 0 and found.replace(" ", "") == str(
        expected["text_edited_ids"].item()
    ).replace(" ", "")


@pytest.mark.parametrize("edit", ["L1", "L1 plus 2", "L1 add 2 in 3", "L1 add 'x", "L1 add no.npy"])
def test_a_bad_edit_is_named(cli, edit):
    status, _, errors = cli("generate", "--prompt", "a", "--edit", edit)
    assert status == 2 and ("is not an edit" in errors or "no.npy" in errors)


@pytest.mark.parametrize(
    ("command", "flags", "options"),
    [
        ("token-losses", "--positions 2:4,end", {"positions": {2, 3, -1}}),
        (
            "ablate-heads",
            "--heads L1H0 --positions span:ca",
            {"heads": "L1H0", "positions": {9, 10}},
        ),
        ("in-context-score", "--early 1,3 --late 8,12", {"early": (1, 3), "late": (8, 12)}),
    ],
)
def test_a_loss_takes_its_tokens_from_flags(cli, command, flags, options):
    status, output, errors = cli(command, "wired-2l", "--prompt", "abc" * 4, *flags.split())
    expected = getattr(cp, command.replace("-", "_"))("wired-2l", prompts="abc" * 4, **options)
    assert status == 0, errors
    numbers = expected.select_dtypes("float")
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(output))[numbers.columns], numbers, atol=1e-5
    )
