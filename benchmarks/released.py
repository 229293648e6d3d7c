"""Scoring, `attach` and memory, side by side with the first release."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import judge, race, show

RELEASE = "dbf9fc5"

# Each side is a process of its own, since both packages have one name.
_WORKER = """
import json, re, sys, torch, circuit_probe as cp
torch.set_grad_enabled(False)
models = {name: cp.load(name) for name in ("gpt2", "toy-2l")}
for line in sys.stdin:
    name, attached, n, length = json.loads(line)
    model, scores = models[name], cp.HeadScores()
    tokens = torch.arange(100, 100 + n * length).view(n, length)[:, : length // 2 + 1] % 2000
    tokens = tokens.repeat(1, 2)[:, :length]
    if attached:
        with cp.attach(model, scores):
            model(tokens)
    table = scores.table() if attached else cp.score_heads(model, tokens)
    peak = re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]
    print(json.dumps([int(peak) / 1e6, table["induction"].tolist()]), flush=True)
"""


def released() -> None:
    print(f"Against the release {RELEASE}")
    root = Path(__file__).parent.parent
    with tempfile.TemporaryDirectory() as old, ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", RELEASE, "circuit_probe"], cwd=root)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        workers = {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", _WORKER],
                    **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True},
                    cwd=folder,
                    env=os.environ | {"PYTHONPATH": str(folder)},
                )
            )
            for name, folder in (("now", root), ("released", old))
        }
        for what, job, rounds in (
            ("toy-2l, 32 × 101", ["toy-2l", False, 32, 101], 101),
            ("GPT-2, 16 × 101", ["gpt2", False, 16, 101], 9),
            ("GPT-2, 2 × 1023", ["gpt2", False, 2, 1023], 9),
            ("attached to GPT-2, 16 × 101", ["gpt2", True, 16, 101], 9),
        ):
            seconds, results = race({k: partial(_ask, w, job) for k, w in workers.items()}, rounds)
            (peak, now), (old_peak, then) = results.values()
            assert max(abs(a - b) for a, b in zip(now, then, strict=True)) < 1e-5
            show(seconds)
            judge(f"{what}: time", seconds["now"] / seconds["released"], at_most=1)
            judge(f"{what}: peak memory so far", peak / old_peak, at_most=1)


def _ask(worker: subprocess.Popen[str], job: list[object]) -> list[object]:
    print(json.dumps(job), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())
