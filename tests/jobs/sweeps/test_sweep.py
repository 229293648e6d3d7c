import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
import torch
from builders import letters, random_toy, tiny, toy_parts
from joblib.externals.loky import get_reusable_executor
from processes import dask_worker, forked, running, wait_for

import circuit_probe as cp
from circuit_probe.jobs.sweeps import work
from circuit_probe.jobs.sweeps.store import Store

GRID = {"seeds": [0, 1], "seq_lens": [21, 40], "n_sequences": 4}


@pytest.fixture
def run(tmp_path):
    """A training folder with three checkpoints."""
    folder = tmp_path / "run"
    (folder / "checkpoints").mkdir(parents=True)
    for step in (0, 5, 10):
        state, config = toy_parts(seed=step)
        torch.save(state, folder / "checkpoints" / f"model_{step}.pth")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def forked_pool(monkeypatch):
    """Workers are forked from a server that has imported torch, which saves seconds each."""
    monkeypatch.setattr("joblib.externals.loky.backend.context._DEFAULT_START_METHOD", "forkserver")
    yield
    get_reusable_executor(reuse=True).shutdown(kill_workers=True)  # Idle workers wait for minutes.


def assert_rows_are_those_of_score_heads(table, n_jobs, n_sequences=4):
    jobs = table.groupby(["model", "step", "seed", "seq_len"], dropna=False)
    assert len(jobs.size()) == n_jobs
    for (name, step, seed, seq_len), rows in jobs:
        model = cp.load(name, step=None if pd.isna(step) else step)
        expected = cp.score_heads(model, seed=seed, seq_len=seq_len, n_sequences=n_sequences)
        pd.testing.assert_frame_equal(rows.iloc[:, 4:].reset_index(drop=True), expected, atol=1e-6)


def job_files(out):
    return {path.name: path.stat().st_mtime_ns for path in out.glob("jobs/*.parquet")}


@pytest.mark.parametrize("jobs", [1, 2])
def test_rows_equal_those_of_score_heads(tmp_path, run, jobs, forked_pool):
    table = cp.sweep([run, "wired-2l"], tmp_path / "out", jobs=jobs, **GRID)
    assert_rows_are_those_of_score_heads(table, 16)
    pd.testing.assert_frame_equal(cp.read_table(tmp_path / "out" / "scores.parquet"), table)


def test_the_summary_has_the_best_heads_and_the_loss_on_repeats(tmp_path):
    cp.sweep(["wired-2l", "toy-0l"], tmp_path, seeds=[0, 1])
    wired, bigrams = cp.read_table(tmp_path / "summary.csv").itertuples()
    assert (wired.best_previous_token, wired.best_induction) == ("L0H0", "L1H0")
    model = cp.load("toy-0l")
    tokens = torch.cat([cp.repeated_tokens(model, seed=seed) for seed in (0, 1)])
    expected = reference.repeat_losses(model(tokens), tokens).mean()
    assert bigrams.loss_on_repeats == pytest.approx(expected, abs=1e-4) and np.isnan(
        bigrams.induction
    )


def test_a_model_is_loaded_once_and_only_for_missing_jobs(tmp_path, run, monkeypatch):
    loaded = []

    def load(source, *, step, **options):
        loaded.append(step)
        return cp.load(source, step=step, **options)

    monkeypatch.setattr(work, "load", load)
    cp.sweep(run, tmp_path / "out", steps=[0, 5], **GRID)
    table = cp.sweep(run, tmp_path / "out", **GRID)
    assert loaded == [0, 5, 10]
    assert table.attrs["jobs"] == {"computed": 4, "reused": 8, "failed": 0}


def test_nothing_stale_is_reused(tmp_path, run):
    out, checkpoint = tmp_path / "out", run / "checkpoints" / "model_5.pth"

    def computed(**options):
        return cp.sweep(run, out, **options).attrs["jobs"]["computed"]

    assert computed() == 3
    (run / "notes.txt").write_text("This is no part of the model.")
    assert computed() == 0
    before = checkpoint.stat()
    torch.save(toy_parts(seed=99)[0], checkpoint)
    os.utime(checkpoint, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert computed() == 1
    assert_rows_are_those_of_score_heads(cp.read_table(out / "scores.parquet"), 3, None)
    assert computed(n_sequences=4) == computed(prompts=[[1, 2, 1, 2, 2]]) == 3
    assert computed(prompts=[[1, 2, 1, 2, 1]]) == 3
    (run / "config.json").write_text(json.dumps(toy_parts(eps=0.1)[1]))
    assert computed() == 3
    for name in job_files(out):
        (out / "jobs" / name).write_bytes(b"damaged")
    assert computed() == 3


def test_a_replaced_transformers_folder_and_a_live_model_are_scored_anew(tmp_path):
    live, scores = random_toy(), []
    for model in (tiny("gpt2"), tiny("gpt2", scale_attn_weights=False)):
        model.save_pretrained(tmp_path / "model")
        table = cp.sweep([tmp_path / "model", live], tmp_path / "out")
        scores.append(table.groupby("model")["induction"].sum())
        live.blocks[0].attn.W_Q.data *= 2
    assert (scores[0] != scores[1]).tolist() == [True, True]


def test_auto_keeps_the_stored_type_and_a_device_map_is_passed_on(cli, tmp_path, monkeypatch):
    tiny("llama").bfloat16().save_pretrained(tmp_path / "model")
    loaded = []

    def load(*source, load=cp.load, **options):
        loaded.append((load(*source, **options), options.get("device_map")))
        return loaded[-1][0]

    expected = cp.score_heads(tmp_path / "model", n_sequences=2)["induction"]
    monkeypatch.setattr(work, "load", load)
    monkeypatch.setattr(cp, "load", load)
    flags = (tmp_path / "model", "--n-sequences", 2, "--dtype", "auto", "--out")
    assert cli("sweep", *flags, tmp_path / "out", "--device-map", '{"": "cpu"}')[0] == 0
    assert cli("score", *flags, tmp_path / "scores.parquet", "--device", "auto")[0] == 0
    assert [model.dtype for model, _ in loaded] == [torch.bfloat16] * 2
    assert loaded[0][1] == {"": "cpu"}
    for folder in (tmp_path / "out", tmp_path):
        table = cp.read_table(folder / "scores.parquet")
        assert table.attrs["dtype"] == "float32"
        np.testing.assert_allclose(table["induction"], expected, atol=1e-6)


def test_a_prompt_file_is_swept(cli, tmp_path):
    (tmp_path / "p.txt").write_text("abab\nthe cat the cat\n")
    assert cli("sweep", "toy-2l", "--prompts", tmp_path / "p.txt", "--out", tmp_path)[0] == 0
    expected = cp.score_heads("toy-2l", ["abab", "the cat the cat"])
    pd.testing.assert_frame_equal(cp.read_table(tmp_path / "scores.parquet").iloc[:, 4:], expected)


def test_a_corrupt_checkpoint_is_recorded_and_the_rest_are_scored(cli, tmp_path, run):
    out, checkpoint = tmp_path / "out", run / "checkpoints" / "model_5.pth"
    whole = checkpoint.read_bytes()
    checkpoint.write_bytes(whole[:500])
    assert cli("sweep", run, "--out", out)[0] == 1
    failure = cp.read_table(out / "failures.csv").squeeze()
    assert failure["step"] == 5 and "model_5.pth is damaged" in failure["error"]
    assert set(cp.read_table(out / "scores.parquet")["step"]) == {0, 10}
    checkpoint.write_bytes(whole)
    assert cli("sweep", run, "--out", out)[0] == 0 and not (out / "failures.csv").exists()


def test_a_killed_sweep_finishes_without_redoing_jobs(tmp_path, run):
    out, seeds = tmp_path / "out", list(range(10))
    flags = ("--seeds", ",".join(map(str, seeds)), "--n-sequences", 4)
    with running("sweep", run, "--out", out, *flags):
        wait_for(lambda: len(job_files(out)) >= 3)
    finished = job_files(out)
    assert len(finished) < 30
    table, unbroken = (
        cp.sweep(run, at, seeds=seeds, n_sequences=4) for at in (out, tmp_path / "b")
    )
    pd.testing.assert_frame_equal(table, unbroken)
    assert finished.items() <= job_files(out).items()


def test_a_model_that_kills_its_worker_is_recorded_and_the_rest_finish(
    tmp_path, run, monkeypatch, forked_pool
):
    from circuit_probe.jobs.sweeps import sweeping

    class Fatal:
        def __reduce__(self):
            return (os._exit, (9,))

    def with_one_fatal(*arguments, make=sweeping.make_bundles):
        bundles = make(*arguments)
        bundles[0].measured = {"prompts": Fatal()}
        return bundles

    monkeypatch.setattr(sweeping, "make_bundles", with_one_fatal)
    with pytest.warns(UserWarning, match="worker process died"):
        table = cp.sweep(run, tmp_path / "out", jobs=2)
    assert set(table["step"]) == {5, 10}
    assert cp.read_table(tmp_path / "out" / "failures.csv")["step"].tolist() == [0]


@pytest.fixture
def cluster(tmp_path):
    """Start workers in another folder, and give a client of their scheduler."""
    from distributed import Client, LocalCluster

    (tmp_path / "elsewhere").mkdir()
    with ExitStack() as stack:
        local = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        address = stack.enter_context(local).scheduler_address

        def start(n_workers, threads=1):
            for _ in range(n_workers):
                stack.enter_context(forked(dask_worker, address, tmp_path / "elsewhere", threads))
            client = stack.enter_context(Client(address, set_as_default=False))
            client.wait_for_workers(n_workers, timeout=120)
            return client, address

        yield start


def test_a_dask_cluster_gives_the_same_rows_even_when_a_worker_is_killed(tmp_path, run, cluster):
    client, address = cluster(2)
    table = cp.sweep([run, "wired-2l"], tmp_path / "out", scheduler=address, **GRID)
    assert_rows_are_those_of_score_heads(table, 16)

    stored = Path(__file__).parents[2] / "formats/circuits/circuit_v1.json"
    for measured in ({"task": "induction", "n_pairs": 4}, {"circuit": stored}):
        remote = cp.sweep("wired-2l", tmp_path / "remote", scheduler=address, **measured)
        here = cp.sweep("wired-2l", tmp_path / "here", **measured)
        pd.testing.assert_frame_equal(remote, here, atol=1e-5)

    pids, seeds = client.run(os.getpid), range(4)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(cp.sweep, run, tmp_path / "hit", seeds=seeds, scheduler=address)
        busy = wait_for(lambda: [name for name, held in client.processing().items() if held])
        os.kill(pids[busy[0]], signal.SIGKILL)
        table = result.result(timeout=180)
    assert len(client.nthreads()) == 1
    pd.testing.assert_frame_equal(table, cp.sweep(run, tmp_path / "calm", seeds=seeds), atol=1e-6)


@pytest.mark.parametrize(("n_workers", "threads"), [(2, 1), (3, 2)])
def test_on_dask_only_the_model_that_kills_its_worker_fails(
    tmp_path, run, cluster, n_workers, threads
):
    cp.save(random_toy(seed=77), tmp_path / "fatal")
    address = cluster(n_workers, threads)[1]
    with pytest.warns(UserWarning, match="1 job.*worker process died"):
        table = cp.sweep([tmp_path / "fatal", run], tmp_path / "out", scheduler=address)
    assert set(table["step"]) == {0, 5, 10}
    assert cp.read_table(tmp_path / "out" / "failures.csv")["model"].item().endswith("fatal")


def test_a_job_whose_file_has_any_bit_changed_is_done_again(tmp_path):
    def sweep():
        return cp.sweep("wired-2l", tmp_path, n_sequences=2, seq_lens=[9])

    expected, (file,) = sweep(), tmp_path.glob("jobs/*.parquet")
    for bit in np.random.default_rng(0).integers(8 * file.stat().st_size, size=8):
        data = bytearray(file.read_bytes())
        data[bit // 8] ^= 1 << bit % 8
        file.write_bytes(data)
        table = sweep()
        assert table.equals(expected) and table.attrs["jobs"]["computed"] == 1
    assert sweep().attrs["jobs"]["reused"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"period": period}, "period") for period in (-1, 0, (5, 2), (1, 2, 3), 2.5, "4")),
        ({"task": "inducton"}, "Did you mean 'induction'"),
        ({"task": "missing.csv"}, "Cannot read"),
        ({"task": "ioi", "method": "gradeint"}, "Did you mean 'gradient'"),
        ({"task": "ioi", "metric": "loss"}, "metric"),
        ({"task": "ioi", "prompts": "abab"}, "Give one"),
        ({"task": "ioi", "seq_lens": [20]}, "seq_lens.*no effect"),
        ({"task": cp.Task("ab", "ba"), "seeds": [1]}, "seeds.*no effect"),
        ({"task": cp.Task("ab", "ba"), "n_pairs": 4}, "named task"),
        ({"metric": "kl"}, "only to a task"),
        ({"unequal": "align"}, "only to a task"),
        ({"task": "ioi", "columns": "clean=prefix"}, "built-in task"),
        ({"device": "cpu", "device_map": "auto"}, "only one"),
        ({"device": "meta"}, "meta"),
        ({"device": "abacus"}, "abacus"),
        ({"models": ["wired-2l", "~nouser/x"]}, "unknown user"),
        ({"out": "~nouser/x"}, "unknown user"),
        ({"out": "file/out"}, "Cannot write"),
        ({"prompts": ["a\ud800"]}, "surrogate"),
    ],
)
def test_what_no_model_could_take_is_refused_before_any_work(
    tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(cp.InputError, match=message):
        cp.sweep(**{"models": "wired-2l", "out": "out"} | options)
    assert os.listdir() == ["file"]


def test_another_programs_results_are_not_overwritten(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(cp.InputError, match="of its own"):
        cp.sweep("wired-2l", tmp_path)


def test_a_live_model_does_not_hide_the_one_it_was_loaded_from(tmp_path, wired):
    wired.blocks[1].attn.W_K.data.zero_()
    best = cp.sweep([wired, "wired-2l"], tmp_path).groupby("model", sort=False)["induction"].max()
    assert (best > 0.9).to_dict() == {"wired-2l": False, "wired-2l (2)": True}


def test_a_version_2_sweep_opens_and_its_job_is_whole(tmp_path):
    out = shutil.copytree(Path(__file__).parents[2] / "formats/v2/sweep", tmp_path / "sweep")
    stored, (job,) = cp.read_table(out / "scores.parquet"), out.glob("jobs/*.parquet")
    assert Store(out).get(job.stem)["induction"].equals(stored["induction"])
    table = cp.sweep("wired-2l", out, n_sequences=2, seq_lens=[21])
    pd.testing.assert_frame_equal(table[stored.columns], stored, atol=1e-5)


@pytest.mark.parametrize("saved", [True, False])
def test_another_chat_template_is_scored_anew(tmp_path, saved):
    tiny("llama").save_pretrained(tmp_path / "model")
    for start in ("a", "c d"):
        tokenizer = letters(chat_template=start + " {{ messages[0].content }}")
        if saved:
            tokenizer.save_pretrained(tmp_path / "model")
        given = {"prompts": [{"role": "user", "content": "b b"}]}
        given |= {} if saved else {"tokenizer": tokenizer}
        table = cp.sweep(tmp_path / "model", tmp_path / "out", **given)
        assert table.attrs["jobs"]["computed"] == 1


def test_a_sweep_of_an_ablated_model_says_so(tmp_path, wired):
    with cp.ablated(wired, ["L0H0"], method="zero"):
        table = cp.sweep({"mine": wired}, tmp_path, n_sequences=2)
    assert table.attrs["ablated"] == [{"model": "mine", "heads": ["L0H0"], "method": "zero"}]
    with cp.edited(wired, cp.Edit("L0H0", scale=0)):
        table = cp.sweep({"mine": wired}, tmp_path, n_sequences=2)
        with pytest.raises(cp.InputError, match="its own copy"):
            cp.sweep("wired-2l", tmp_path)
        (note,) = cp.score_heads(wired, n_sequences=2).attrs["edited"]
    assert table.attrs["edited"] == [{"model": "mine", **note}] and table["induction"].max() < 0.3
