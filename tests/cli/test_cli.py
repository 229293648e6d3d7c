import ast
import inspect
import io
import re
import subprocess
import sys

import pandas as pd
import pytest
from reference import assert_scores

import circuit_probe as cp
from circuit_probe.cli.commands import PANELS
from circuit_probe.cli.signatures import signature

COMMANDS = {name: command for panel in PANELS.values() for name, command in panel.items()}
FUNCTIONS = {name for each in COMMANDS.values() for name in (each.function, *each.others)}
FEW = ("--n-sequences", 2, "--seq-len", 21)


def read(output):
    return pd.read_csv(io.StringIO(output))


def unstyled(shown):
    return re.sub(r"\x1b\[[\d;]*m", "", shown)


def test_help_answers_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "circuit_probe", "score", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--prompts" in done.stdout
    assert "torch" not in done.stderr and "pandas" not in done.stderr


def test_a_pipe_gets_csv_of_the_default_model(cli):
    status, output, errors = cli("score", "--seed", 2, "--period", "20,30", "--n-sequences", 4)
    assert (
        status == 0 and "Highest induction scores: L1H" in errors and "induction head" not in errors
    )
    assert_scores(
        read(output), cp.score_heads("toy-2l", seed=2, period=(20, 30), n_sequences=4), 1e-9
    )


def test_a_terminal_gets_a_readable_table(cli, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "1.000 ± 0.000" in cli("score", "wired-2l", *FEW)[1]
    assert (
        '"[/b]\\u001b[/b]"'
        in cli("score", "wired-2l", "--prompt", "[/b]\x1b[/b]", "--by-prompt")[1]
    )
    assert cli("circuit", "wired-2l", *FEW)[1].startswith("wired-2l has an induction circuit")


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
    _, output, errors = cli("circuit", "wired-2l", *FEW)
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
        (["score", "--device-map", "{0"], "--device-map: not valid JSON"),
        (["circuit", "--unequal", "align"], "--unequal does not apply without --task"),
        (["weights", "--table", "copying", "--top-k", 3], "does not apply"),
        (["report", "--out", "report.pdf"], ".html"),
        (["sweep", "toy-2l", "--out", "x", "--seeds", "a"], "--seeds"),
        (["train", "--out", "x", "--corpus", "missing"], "does not exist"),
        (["score", "~nouser/x"], "unknown user"),
        (["score", "--prompts", "~nouser/x.txt"], "unknown user"),
        (["score", "--out", "~nouser/x.csv"], "unknown user"),
        (["train", "--out", "~nouser/x"], "unknown user"),
        (["score", "--device", "meta"], "holds no numbers"),
        (["score", "--prompt", "a\udcff"], "surrogate"),
        (["score", "--plot", "p.bmp"], ".svg"),
        (["circuit", "--table", "curve"], "without --task it is one of heads, edges"),
        (["circuit", "--max-edges", 3], "--max-edges does not apply without --task"),
        (["circuit", "--metric", "kl"], "--metric does not apply without --task"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(cli, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, errors = cli(*arguments)
    assert (status, output) == (2, "") and message in errors and "Traceback" not in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "name"), [("score", "p.csv"), ("score", "link.csv"), ("report", "link.html")]
)
def test_an_input_is_never_overwritten(cli, tmp_path, command, name):
    prompts = tmp_path / "p.csv"
    prompts.write_text("prompt\nabab\n")
    (tmp_path / "link.csv").symlink_to(prompts)
    (tmp_path / "link.html").symlink_to(prompts)
    status, _, errors = cli(command, "--prompts", prompts, "--out", tmp_path / name)
    assert status == 2 and "overwritten" in errors and prompts.read_text() == "prompt\nabab\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["score", "--out", "file/t.csv"],
        ["circuit", "--plot", "file/c.png"],
        ["report", "--out", "file/r.html"],
        ["train", "--corpus", __file__, "--out", "file/run"],
    ],
)
def test_an_output_that_cannot_be_written_is_refused_first(cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cp, "load", None)
    monkeypatch.setattr("circuit_probe.jobs.training.loop.train_tokenizer", None)
    (tmp_path / "file").touch()
    status, _, errors = cli(*arguments)
    assert status == 2 and f"Cannot write {arguments[-1]}" in errors and "partial" not in errors


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii"])
def test_a_console_with_a_code_page_gets_plain_text(cli, monkeypatch, encoding):
    console = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    console.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", console)
    assert cli("circuit", "wired-2l", *FEW)[0] == 0
    assert cli("score", "wired-2l", "--prompt", "中→中→", "--by-prompt")[0] == 0
    shown = console.buffer.getvalue().decode(encoding)
    assert "L0H0->L1H0" in shown and '"\\u4e2d\\u2192\\u4e2d\\u2192"' in shown


def test_no_input_can_act_on_the_terminal(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    (tmp_path / "p.csv").write_text("prompt,kind\nabab,\x1b[2J\u202e[red]\n", "utf-8")
    arguments = ("--prompts", tmp_path / "p.csv", "--group-column", "kind")
    shown = unstyled(cli("score", "wired-2l", *arguments)[1]) + cli("score", "./\x1b[2J")[2]
    assert "\x1b" not in shown and "\\x1b[2J\\u202e[red]" in shown and "./\\x1b[2J" in shown


@pytest.mark.parametrize("width", [100, 80, 50])
def test_a_sweep_fits_the_terminal_with_no_word_split(cli, tmp_path, monkeypatch, wired, width):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    folder = tmp_path / "a-long-name-for-an-experiment" / "second-attempt"
    cp.save(wired, folder)
    shown = unstyled(cli("sweep", folder, "--n-sequences", 2, "--out", tmp_path / "out")[1])
    assert max(map(len, shown.splitlines())) <= width and "/second-attempt " in shown
    words = {"best", "previous", "token", "induction", "loss", "repeats", "L0H0", "L1H0", "1.000"}
    assert words <= set(shown.split())


def test_train_prints_its_log(cli, tmp_path):
    sizes = ("--d-model", 8, "--n-heads", 1, "--n-ctx", 24, "--vocab-size", 257, "--steps", 1)
    status, output, _ = cli("train", "--out", tmp_path, "--corpus", __file__, *sizes)
    assert status == 0 and read(output)["step"].tolist() == [0, 1]


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_a_signature_read_from_source_is_the_functions_own(name):
    own = inspect.signature(getattr(cp, name)).parameters
    read = signature(name).parameters
    assert list(read) == list(own) and all(each.help for each in read.values())
    for each in own.values():
        if each.default is not each.empty:
            assert ast.literal_eval(read[each.name].default) == each.default


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_and_takes_chats_if_it_takes_text(cli, name):
    status, shown, _ = cli(name, "--help")
    flags = COMMANDS[name].flags()
    assert status == 0 and "`" not in shown
    assert ("chat" in flags) == bool(flags.keys() & {"prompt", "prompts", "task"})
