"""The commands give what their functions do, on a task file in a user's own layout."""

import json

import pandas as pd
import pytest
from builders import tiny

import circuit_probe as cp
from circuit_probe.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on the corrupt)")

CLEAN = [[1, 2, 3, 4], [1, 5, 4], [1, 6, 7, 4], [1, 8, 4]]
CORRUPT = [[1, 9, 4], [1, 10, 11, 4], [1, 12, 13, 4], [1, 14, 4]]
TASK = cp.Task(CLEAN, CORRUPT, metric="kl", unequal="align")


@pytest.mark.parametrize(
    ("flags", "call"),
    [
        (
            "find-neurons --top-k 3 --seed 1 --table curve",
            lambda model: cp.find_neurons(model, TASK, top_k=3, seed=1).curve,
        ),
        (
            "find-directions --at L1,MLP0 --positions -2 --seed 1",
            lambda model: cp.find_directions(model, TASK, at=["L1", "MLP0"], positions=-2, seed=1),
        ),
        (
            "patch --site neuron --only L0N3,L1N4 --method integrated --steps 2",
            lambda model: cp.patch(
                model, TASK, "neuron", only=["L0N3", "L1N4"], method="integrated", steps=2
            ),
        ),
        ("patch --site mlp --window 2", lambda model: cp.patch(model, TASK, "mlp", window=2)),
    ],
)
def test_a_task_command_writes_its_functions_table(flags, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny("llama")
    model.save_pretrained("model")
    rows = [{"prefix": a, "twin": b} for a, b in zip(CLEAN, CORRUPT, strict=True)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    task = "--task pairs.json --columns clean=prefix,corrupt=twin --unequal align"
    with pytest.raises(SystemExit) as ended:
        main(f"{flags} model {task} --out found.parquet".split())
    assert ended.value.code == 0
    found, expected = (
        x.select_dtypes("float") for x in (cp.read_table("found.parquet"), call(model))
    )
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)
