"""The commands on chats, on two sets of prompts, and on two models."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from chat_templates import chat, chat_model
from safetensors.torch import save_file

import circuit_probe as cp

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not do this task|higher on|clearly differ)")
SAMPLE = Path(__file__).parents[1] / "formats" / "directions" / "steering_v2.json"
ASKED = ["What is the capital of France?", "What is the capital of Spain?"]
SETS = {"yes": [f"cat {n}" for n in range(9)], "no": [f"red dog {n} blue" for n in range(9)]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A chat model, a tuned copy, a task of plain questions, and a file of two sets."""
    folder, model = tmp_path_factory.mktemp("chat"), chat_model()
    for name in ("base", "tuned"):
        model.save_pretrained(folder / name)
        model.tokenizer.save_pretrained(folder / name)
        model.model.layers[1].mlp.up_proj.weight.data *= 2
    pairs = {"clean": ASKED, "corrupt": ASKED[::-1], "answers": ["Paris Italy", "Rome Japan"]}
    pd.DataFrame(pairs).to_csv(folder / "task.csv", index=False)
    rows = [(text, name) for name in SETS for text in SETS[name]]
    pd.DataFrame(rows, columns=["prompt", "kind"]).to_csv(folder / "sets.csv", index=False)
    return folder


def task(**options):
    chats = [chat(text) for text in ASKED]
    return cp.Task(chats, chats[::-1], ["Paris Italy", "Rome Japan"], **options)


def chat_sets():
    return {name: list(map(chat, texts)) for name, texts in SETS.items()}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("score base --prompt cat", lambda: cp.score_heads("base", [chat("cat")])),
        ("token-losses base --prompt cat", lambda: cp.token_losses("base", [chat("cat")])),
        (
            "evaluate base --task task.csv --by-token",
            lambda: cp.evaluate("base", task(), by_token=True),
        ),
        (
            "patch base --task task.csv --positions user,reply",
            lambda: cp.patch("base", task(), by_position=["user", "reply"]),
        ),
        (
            "find-directions base --prompts sets.csv --label-column kind --towards no",
            lambda: cp.find_directions("base", chat_sets(), towards="no"),
        ),
        (
            "find-steering base --prompts sets.csv --label-column kind --table vectors",
            lambda: cp.find_steering("base", chat_sets()).vectors,
        ),
        (
            "compare-models base tuned --prompt cat --site none",
            lambda: cp.compare_models("base", "tuned", [chat("cat")], site=None).tokens,
        ),
        (
            "compare-models base tuned --prompt cat --table parts",
            lambda: cp.compare_models("base", "tuned", [chat("cat")]).parts,
        ),
    ],
)
def test_chat_makes_each_text_a_users_message(cli, folder, tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(folder)
    status, _, errors = cli(*flags.split(), "--chat", "--out", tmp_path / "t.parquet")
    assert status == 0, errors
    pd.testing.assert_frame_equal(
        cp.read_table(tmp_path / "t.parquet"), expected(), check_dtype=False
    )


def test_a_comparison_is_stored_and_drawn(cli, folder, tmp_path):
    outputs = ("--out", tmp_path / "c.json", "--plot", tmp_path / "c.svg")
    printed = cli("compare-models", folder / "base", folder / "tuned", "--prompt", "a", *outputs)[1]
    assert printed == f"{cp.read_circuit(tmp_path / 'c.json')}\n" and "MLP1 (1.00)" in printed
    assert "MLP1" in (tmp_path / "c.svg").read_text("utf-8")


@pytest.mark.parametrize("form", ["v.pt", "v.safetensors", "steering.json"])
def test_an_edit_may_be_a_tensors_file_or_a_stored_steering(cli, tmp_path, form):
    vector = 30 * torch.randn(128, generator=torch.Generator().manual_seed(0))
    torch.save(vector, tmp_path / "v.pt")
    save_file({"vector": vector}, tmp_path / "v.safetensors")
    stored = cp.read_circuit(SAMPLE)
    stored.vectors["vector"] = [vector.numpy()]
    cp.export(stored, tmp_path / "steering.json")
    edit = tmp_path / form if form.endswith("json") else f"L1 add {tmp_path / form} at generated"
    output = cli("generate", "--prompt", "The cat", "--max-new-tokens", 4, "--edit", edit)[1]
    same = cp.Edit("L1", add=vector, positions="generated")
    expected = cp.generate("toy-2l", "The cat", same, max_new_tokens=4).iloc[0]
    found = pd.read_csv(io.StringIO(output))["text_edited_ids"].item()
    assert json.loads(found) == expected["text_edited_ids"] != expected["text_ids"]


def test_a_tensors_file_runs_no_code(cli, tmp_path):
    class Planted:
        def __reduce__(self):
            return np.savetxt, (str(tmp_path / "ran"), [1])

    torch.save(Planted(), tmp_path / "v.pt")
    assert cli("generate", "--prompt", "a", "--edit", f"L1 add {tmp_path / 'v.pt'}")[0] == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("find-steering base", "needs two sets"),
        ("find-directions base", "Or give --prompts FILE and --label-column"),
        ("find-steering base --prompts sets.csv", "--label-column"),
        ("find-steering base --prompts sets.csv --label-column prompt", "exactly two"),
        (
            "compare-models base base --prompt a --step 1 --second-step 1",
            "Both models are the same",
        ),
        ("patch base --task task.csv --only sets.csv --out sets.csv", "overwritten"),
        ("generate base --prompt a --edit v.bin", "is not an edit"),
        ("patch base --task task.csv --seed 1", "--seed does not apply to a task file"),
    ],
)
def test_a_missing_or_wrong_flag_is_named(cli, folder, monkeypatch, flags, message):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(cp, "load", None)
    status, _, errors = cli(*flags.split())
    assert status == 2 and message in errors


def test_a_table_of_directions_is_neither_overwritten_nor_guessed_at(cli, tmp_path):
    rows = {"label": "L1", "position": [0, 1], "effect": np.nan, "vector": [[0.0], [1.0]]}
    cp.export(pd.DataFrame(rows), path := tmp_path / "d.csv")
    command = ("generate", "--prompt", "a", "--edit", f"L1 add 2*{path}")
    assert "no effect to choose" in cli(*command)[2]
    assert "overwritten" in cli(*command, "--out", path)[2]
