"""A short run of the main job, with no test libraries. `make lowest` runs it on old versions."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
import transformers

import circuit_probe as cp

FEW = {"n_sequences": 4, "seq_len": 31}


def command(*arguments):
    call = [sys.executable, "-m", "circuit_probe", *arguments]
    return subprocess.run(call, check=True, stdout=subprocess.PIPE, text=True).stdout


def toys():
    scores = cp.score_heads("toy-2l")
    assert scores["induction"].max() > 0.9 and scores["previous_token"].max() > 0.9
    for suffix in ("parquet", "csv", "jsonl"):
        cp.export(scores, f"scores.{suffix}")
        pd.testing.assert_frame_equal(cp.read_table(f"scores.{suffix}"), scores)
    cp.plot_scores(scores).savefig("scores.png")
    circuit = cp.find_induction_circuit("wired-2l", **FEW)
    assert "L0H0→L1H0" in str(circuit)
    cp.plot_circuit(circuit).savefig("circuit.pdf")
    assert "L1H0" in cp.report("wired-2l", "report.html").read_text("utf-8")


def tasks():
    task = cp.make_task("induction", "wired-2l", n=16)
    effects = cp.patch("wired-2l", task)
    assert effects.set_index("label")["effect"]["L1H0"] > 0.9
    cp.plot_effects(effects).savefig("effects.svg")
    circuit = cp.find_circuit("wired-2l", task)
    assert ("L0H0", "L1H0.k") in set(
        zip(circuit.edges["source"], circuit.edges["target"], strict=True)
    )
    cp.plot_circuit(circuit).savefig("task.png")


def transformers_models():
    torch.manual_seed(0)
    ids = torch.randint(1, 8, (4, 12))
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 60}
    for family, extra in (("gpt2", {}), ("llama", {"intermediate_size": 48})):
        config = transformers.AutoConfig.for_model(family, **sizes, **extra, initializer_range=0.3)
        eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        eager.save_pretrained(family)
        model, patterns = cp.load(family), cp.Patterns()
        cp.run(model, ids, patterns)
        expected = eager.eval()(ids, output_attentions=True).attentions[1][0, 2]
        torch.testing.assert_close(torch.as_tensor(patterns.matrix("L1H2")), expected)
        assert cp.check(model)["supported"].any()
        task = cp.Task(ids, ids.flip(0))
        assert (cp.patch(model, task, "residual")["effect"] - 1).abs().max() < 1e-3


def files_and_jobs():
    wired = cp.load("wired-2l")
    config = wired.cfg.to_dict() | {"eps": pd.Series([1e-5]).max()}
    torch.save({"model": wired.state_dict(), "config": config}, "model.pt")
    assert torch.equal(cp.load("model.pt").W_E, wired.W_E)
    small = {"d_model": 16, "n_heads": 2, "d_head": 8, "n_ctx": 32, "vocab_size": 300}
    cp.train("run", corpus=__file__, steps=2, **small)
    local = cp.sweep("run", "pool", jobs=2, n_sequences=2)
    assert set(local["step"]) == {0, 1, 2}

    from distributed import LocalCluster

    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **addresses) as cluster:
        remote = cp.sweep("run", "dask", scheduler=cluster.scheduler_address, n_sequences=2)
    pd.testing.assert_frame_equal(remote, local, atol=1e-5)


def command_line():
    assert "--prompts" in command("score", "--help")
    assert "L1H0" in command("circuit", "wired-2l", "--n-sequences", "4", "--table", "heads")
    command("patch", "wired-2l", "--task", "induction", "--n-pairs", "8", "--out", "patch.csv")
    assert Path("patch.csv").exists()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for part in (toys, tasks, transformers_models, files_and_jobs, command_line):
            part()
            print(f"{part.__name__}: passed", flush=True)
