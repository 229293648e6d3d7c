import pandas as pd
import pytest
import torch
from builders import random_toy
from chat_templates import chat, chat_model

import circuit_probe as cp
from circuit_probe.jobs.sweeps.task_source import TaskChoice


def assert_effects(rows, expected):
    found = rows[expected.columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected, atol=1e-6)


def test_a_named_task_is_fitted_to_each_model_and_seed(tmp_path):
    table = cp.sweep(["wired-2l", "toy-2l"], tmp_path, task="induction", n_pairs=8, seeds=[0, 1])
    assert table.groupby(["model", "seed"]).ngroups == 4 and table["does_task"].all()
    for (name, seed), rows in table.groupby(["model", "seed"]):
        expected = cp.patch(name, cp.make_task("induction", name, n=8, seed=seed))
        assert_effects(rows, expected)
        assert rows["clean"].iloc[0] == pytest.approx(expected.attrs["clean"])
    pd.testing.assert_frame_equal(cp.read_table(tmp_path / "scores.parquet"), table)
    wired = cp.read_table(tmp_path / "summary.csv").iloc[0]
    assert wired["best_effect"] in ("L0H0", "L1H0") and wired["effect"] == pytest.approx(
        1, abs=0.05
    )


def test_a_job_is_reused_only_for_the_same_pairs_metric_and_method(tmp_path, wired):
    def computed(task, **options):
        table = cp.sweep("wired-2l", tmp_path / "out", task=task, **options)
        return table.attrs["jobs"]["computed"]

    task = cp.make_task("induction", wired, n=4)
    cp.export(task.table(), tmp_path / "task.csv")
    assert (computed(task), computed(tmp_path / "task.csv"), computed(task[:3])) == (1, 0, 1)
    for options in ({"metric": "prob_diff"}, {"method": "gradient"}, {"direction": "noise"}):
        assert (computed(task, **options), computed(task, **options)) == (1, 0)
    expected = cp.patch(wired, task, direction="noise")
    assert_effects(cp.read_table(tmp_path / "out" / "scores.parquet"), expected)

    def metric(logits, index):
        return logits[range(len(index)), [task.answers[i][0] for i in index]]

    assert (computed(task, metric=metric), computed(task, metric=metric)) == (1, 1)


def test_a_model_that_does_not_do_the_task_is_marked_each_time(tmp_path):
    cp.save(random_toy(), tmp_path / "random")
    for _ in range(2):
        with pytest.warns(UserWarning) as warned:
            table = cp.sweep(
                [tmp_path / "random", "wired-2l"], tmp_path / "out", task="induction", n_pairs=8
            )
        assert "1 of 2 models" in str(warned[-1].message)
        assert table.groupby("model", sort=False)["does_task"].all().tolist() == [False, True]


def test_warnings_name_the_checkpoints_that_they_are_about(tmp_path, wired):
    cp.save(wired, tmp_path / "run")
    (tmp_path / "run" / "checkpoints").mkdir()
    torch.save(wired.state_dict(), tmp_path / "run" / "checkpoints" / "model_9.pth")
    wired.W_U.data.neg_()
    torch.save(wired.state_dict(), tmp_path / "run" / "checkpoints" / "model_4.pth")
    for _ in ("computed", "reused"):
        with pytest.warns(UserWarning) as warned:
            table = cp.sweep({"run": tmp_path / "run"}, tmp_path, task="induction", n_pairs=4)
        of_the_job, of_the_sweep = (str(each.message) for each in warned)
        assert of_the_job.startswith("In run at step 4: The metric is higher on the corrupt")
        assert "do not do the task: run at step 4." in of_the_sweep
    assert table["gap"].equals(table["clean"] - table["corrupt"])


def test_a_files_own_columns_uneven_twins_and_long_answers_are_swept(cli, tmp_path):
    file = tmp_path / "pairs.csv"
    file.write_text("prefix,twin,target\nabcd ab,qxyzw ab,cd\nmnop mn,tuv mn,op\n")
    options = {"unequal": "align", "long_answers": "first"}
    task = cp.Task(["abcd ab", "mnop mn"], ["qxyzw ab", "tuv mn"], ["cd", "op"], **options)
    expected = cp.patch("wired-2l", task)["effect"]
    flags = (
        "--columns clean=prefix,corrupt=twin,answers=target --unequal align --long-answers first"
    )
    assert cli("sweep", "wired-2l", "--task", file, *flags.split(), "--out", tmp_path)[0] == 0
    pd.testing.assert_series_equal(cp.read_table(tmp_path / "scores.parquet")["effect"], expected)
    patched = tmp_path / "patched.csv"
    assert cli("patch", "wired-2l", "--task", file, *flags.split(), "--out", patched)[0] == 0
    pd.testing.assert_series_equal(cp.read_table(patched)["effect"], expected)
    # Another metric keeps the task's other options.
    settings = cp.sweep("wired-2l", tmp_path, task=task, metric="kl").attrs["settings"]
    assert (options | {"metric": "kl"}).items() <= settings.items()


@pytest.mark.filterwarnings("ignore::UserWarning")  # A random model does not do the task.
def test_chats_and_whole_replies_are_swept(tmp_path):
    model = chat_model("qwen3")
    for part in (model, model.tokenizer):
        part.save_pretrained(tmp_path / "model")
    twins = [chat("Spain?"), chat("Name Italy")], [chat("Japan?"), chat("Name the France")]
    task = cp.Task(*twins, ["The capital is Madrid.", "Yes Rome."], unequal="align")
    cp.export(task.table(), file := tmp_path / "task.csv")
    own, options = cp.Task(*twins, reply_tokens=3, unequal="align"), {"enable_thinking": False}
    for given, expected in [
        ({}, cp.patch(model, task)),
        ({"chat_template_kwargs": options}, cp.patch(model, task, chat_template_kwargs=options)),
        ({"reply_tokens": 3}, cp.patch(model, own)),
    ]:
        for computed in (1, 0):
            table = cp.sweep(tmp_path / "model", tmp_path / "out", task=file, **given)
            assert table.attrs["jobs"]["computed"] == computed
        assert_effects(table, expected)


def test_a_tasks_texts_can_be_made_a_users_messages():
    task = TaskChoice.of(cp.Task("a", "b", "c"), chat=True).task
    assert task == cp.Task(chat("a"), chat("b"), "c")
