import inspect
import io
import subprocess
import sys

import pandas as pd
import pytest
from reference import assert_scores

import circuit_probe as cp


def read(output):
    return pd.read_csv(io.StringIO(output))


def test_help_answers_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "circuit_probe", "score", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--prompts" in done.stdout
    assert "torch" not in done.stderr and "pandas" not in done.stderr


def test_a_pipe_gets_csv_of_the_default_model(cli):
    status, output, errors = cli("score", "--seed", 2, "--period", "20,30")
    assert status == 0 and "Best induction heads: L1H" in errors
    assert_scores(read(output), cp.score_heads("toy-2l", seed=2, period=(20, 30)), 1e-9)


def test_a_terminal_gets_a_readable_table(cli, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "1.000 ± 0.000" in cli("score", "wired-2l")[1]
    assert (
        '"[/b]\\u001b[/b]"'
        in cli("score", "wired-2l", "--prompt", "[/b]\x1b[/b]", "--by-prompt")[1]
    )
    assert cli("circuit", "wired-2l")[1].startswith("wired-2l has an induction circuit")


def test_a_prompt_file_with_groups_goes_to_a_file(cli, tmp_path):
    (tmp_path / "p.csv").write_text("Kind;Prompt\nx;abab\ny;one two one two\n")
    arguments = ("--prompts", tmp_path / "p.csv", "--group-column", "kind")
    assert cli("score", *arguments, "--out", tmp_path / "t.parquet")[:2] == (0, "")
    expected = cp.score_heads("toy-2l", ["abab", "one two one two"], groups=["x", "y"])
    pd.testing.assert_frame_equal(cp.read_table(tmp_path / "t.parquet"), expected)


@pytest.mark.parametrize(
    ("arguments", "column", "expected"),
    [
        (["bigrams", "--token", "def"], "logit", lambda: cp.bigrams("toy-2l", "def")),
        (
            ["skip-trigrams", "--heads", "L0H1,1.2", "--top-k", 2],
            "score",
            lambda: cp.skip_trigrams("toy-2l", ["L0H1", "L1H2"], top_k=2),
        ),
        (["copying"], "copying", lambda: cp.copying_scores("toy-2l")),
        (["composition"], "score", lambda: cp.composition_scores("toy-2l")),
    ],
)
def test_weights_prints_the_functions_table(cli, arguments, column, expected):
    output = cli("weights", "--table", *arguments)[1]
    pd.testing.assert_series_equal(read(output)[column], expected()[column])


def test_circuit_keeps_its_account_out_of_a_pipe(cli):
    _, output, errors = cli("circuit", "wired-2l")
    assert read(output)["verified"].tolist() == [True, False] and "L0H0→L1H0" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["score", "./missing"], "no file or folder"),
        (["score", "--prompts", "missing.txt"], "Cannot read missing.txt"),
        (["score", "--prompt", ""], "Prompt 0 is empty"),
        (["score", "--out", "t.xlsx"], ".parquet"),
        (["score", "--layers", "one"], "--layers"),
        (["score", "--device", "abacus"], "abacus"),
        (["weights", "--table", "copying", "--top-k", 3], "does not apply"),
        (["report", "--out", "report.pdf"], ".html"),
        (["sweep", "toy-2l", "--out", "x", "--seeds", "a"], "--seeds"),
        (["train", "--out", "x", "--corpus", "missing"], "does not exist"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(cli, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, errors = cli(*arguments)
    assert (status, output) == (2, "") and message in errors and "Traceback" not in errors
    assert not list(tmp_path.iterdir())


def test_the_train_command_has_the_functions_defaults():
    from circuit_probe.cli.jobs import train

    def defaults(function):
        return {name: p.default for name, p in inspect.signature(function).parameters.items()}

    assert defaults(train) == defaults(cp.train)
