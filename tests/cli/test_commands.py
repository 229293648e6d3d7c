"""Each command gives its function's table."""

import io

import pandas as pd
import pytest
from builders import letters, tiny

import circuit_probe as cp

NAMED = ("wired-2l", "--task", "induction", "--n-pairs", 8, "--seed", 3)


@pytest.fixture(scope="module")
def task():
    return cp.make_task("induction", "wired-2l", n=8, seed=3)


def assert_printed(result, expected):
    status, output, errors = result
    assert status == 0, errors
    wanted = pd.read_csv(io.StringIO(expected.to_csv(index=False)))
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(output)), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("patch", cp.patch),
        (
            "patch --site key --direction noise --only L1H0,L1H1 --by-prompt",
            lambda *a: cp.patch(
                *a, "key", direction="noise", only=["L1H0", "L1H1"], by_prompt=True
            ),
        ),
        (
            "patch --site residual --positions -2,end --method gradient",
            lambda *a: cp.patch(*a, "residual", by_position=[-2, "end"], method="gradient"),
        ),
        (
            "patch-paths --targets L1H0.k,L1H1.q",
            lambda *a: cp.patch_paths(*a, ["L1H0.k", "L1H1.q"]),
        ),
        ("score-edges --steps 2", lambda *a: cp.score_edges(*a, steps=2)),
        ("circuit --table checks", lambda *a: cp.find_circuit(*a, seed=3).checks),
    ],
)
def test_a_task_command_prints_its_functions_table(cli, task, flags, expected):
    assert_printed(cli(*flags.split(), *NAMED), expected("wired-2l", task))


def test_a_task_file_takes_another_metric_and_is_drawn(cli, task, tmp_path):
    file, figure = tmp_path / "task.jsonl", tmp_path / "effects.svg"
    cp.export(task.table(), file)
    result = cli("patch", "wired-2l", "--task", file, "--metric", "prob_diff", "--plot", figure)
    assert_printed(result, cp.patch("wired-2l", cp.read_task(file, metric="prob_diff")))
    assert "L1H0" in figure.read_text("utf-8")
    assert "overwritten" in cli("patch", "wired-2l", "--task", file, "--out", file)[2]


def test_a_found_circuit_is_saved_drawn_and_evaluated(cli, task, tmp_path):
    edges, figure = tmp_path / "edges.csv", tmp_path / "circuit.pdf"
    status, account, _ = cli("circuit", *NAMED, "--out", edges, "--plot", figure)
    assert status == 0 and "L1H0" in account and figure.read_bytes().startswith(b"%PDF")
    expected = cp.evaluate_circuit("wired-2l", task, cp.read_table(edges))
    assert_printed(cli("evaluate-circuit", *NAMED, "--circuit", edges), expected)


def test_a_tasks_report_is_of_its_own_pairs(cli, task, tmp_path, monkeypatch):
    asked = []

    def report(*arguments, write=cp.report, **options):
        asked.append(options["task"])
        return write(*arguments, **options)

    monkeypatch.setattr(cp, "report", report)
    status, output, _ = cli("report", *NAMED, "--out", tmp_path / "r.html")
    assert (status, output.strip(), asked) == (0, str(tmp_path / "r.html"), [task])
    assert "L1H0.k" in (tmp_path / "r.html").read_text("utf-8")


def test_a_task_is_swept(cli, tmp_path):
    figure = tmp_path / "sweep.png"
    status, output, _ = cli("sweep", *NAMED[:-2], "--out", tmp_path, "--plot", figure)
    assert status == 0 and "best_effect" in output and figure.read_bytes().startswith(b"\x89PNG")


TEXT = "one two three one two three one two"
FEW = {"n_sequences": 2, "seq_len": 21}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "ablate-heads --heads L1H0,L0H0 --controls 2 --n-sequences 2 --seq-len 21",
            lambda m: cp.ablate_heads(m, ["L1H0", "L0H0"], controls=2, **FEW),
        ),
        (
            "token-losses --prompt TEXT --ablate L1H0 --method zero",
            lambda m: cp.token_losses(m, TEXT, ablate="L1H0", method="zero"),
        ),
        (
            "explain-attention --head L1H0 --n-sequences 2 --seq-len 21",
            lambda m: cp.explain_attention(m, "L1H0", **FEW),
        ),
        ("induction-profile --n-sequences 1", lambda m: cp.induction_profile(m, n_sequences=1)),
        (
            "top-examples --head L1H0 --prompt TEXT --top-k 3",
            lambda m: cp.top_examples(m, "L1H0", TEXT, top_k=3),
        ),
    ],
)
def test_a_head_command_saves_and_draws_its_functions_table(cli, tmp_path, flags, expected):
    table, figure = tmp_path / "table.parquet", tmp_path / "figure.svg"
    arguments = [TEXT if word == "TEXT" else word for word in flags.split()]
    assert cli(*arguments, "wired-2l", "--out", table, "--plot", figure)[0] == 0
    pd.testing.assert_frame_equal(cp.read_table(table), expected("wired-2l"))
    assert "<svg" in figure.read_text("utf-8")


def test_the_in_context_score_takes_windows_and_a_reference(cli, tmp_path):
    (tmp_path / "r.txt").write_text("abcdef")
    flags = ("--early", "2,6", "--late", 30, "--ablate", "L1H0", "--reference", tmp_path / "r.txt")
    options = {"early": (2, 6), "late": 30, "ablate": "L1H0", "reference": "abcdef"}
    expected = cp.in_context_score("wired-2l", TEXT, **options)
    assert_printed(cli("in-context-score", "wired-2l", "--prompt", TEXT, *flags), expected)


def test_check_lists_what_works(cli):
    assert_printed(cli("check", "wired-2l"), cp.check("wired-2l"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("patch", "needs --task"),
        ("top-examples --head L1H0", "needs text"),
        ("patch --task ioo", "Did you mean 'ioi'"),
        ("patch --task missing.csv", "Cannot read missing.csv"),
        ("patch --task induction --metric logitdiff", "Did you mean 'logit_diff'"),
        ("circuit --task induction --min-score 0.5", "--min-score does not apply with --task"),
        ("circuit --task induction --table joint", "edges, nodes, curve, checks"),
        ("report --task induction --prompt abab --out r.html", "does not apply with --task"),
    ],
)
def test_a_wrong_flag_is_named_before_a_model_is_loaded(cli, monkeypatch, flags, message):
    monkeypatch.setattr(cp, "load", None)
    status, output, errors = cli(*flags.split())
    assert (status, output) == (2, "") and message in errors


def test_a_stored_circuit_is_reported_with_its_model_or_without(cli, tmp_path, monkeypatch):
    stored, page = tmp_path / "c.json", tmp_path / "r.html"
    assert cli("circuit", *NAMED, "--effort", 0.1, "--out", stored)[0] == 0
    monkeypatch.setattr("circuit_probe.jobs.reports.task_report.find_circuit", None)
    assert cli("report", "wired-2l", "--circuit", stored, "--out", page)[0] == 0
    with_model = page.stat().st_size
    monkeypatch.setattr(cp, "load", None)
    assert cli("report", stored, "--out", page)[0] == 0
    assert "L1H0" in page.read_text("utf-8") and page.stat().st_size < with_model
    assert "--seed does not apply" in cli("report", stored, "--out", page, "--seed", 1)[2]


def test_a_neurons_top_examples_are_listed_and_drawn(cli, tmp_path):
    model = tiny("gpt2")
    for part in (model, letters()):
        part.save_pretrained(tmp_path)
    flags = ("--neuron", "L0N1,L1N2", "--prompt", "a b c a", "--plot", tmp_path / "e.svg")
    expected = cp.top_examples(tmp_path, ["L0N1", "L1N2"], "a b c a")
    assert_printed(cli("top-examples", tmp_path, *flags), expected)
