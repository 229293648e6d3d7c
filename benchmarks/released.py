"""Time and memory, side by side with the earlier releases."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import judge, race, show

FIRST, LATEST = "dbf9fc5", "f34fa96"

# Each side is a process of its own, since both packages have one name. It is sent an expression,
# and answers with its peak memory so far and a column of the result.
_WORKER = """
import functools, json, re, sys, torch, circuit_probe as cp
torch.set_grad_enabled(False)
load = functools.cache(cp.load)
task = functools.cache(lambda name, kind, n: cp.make_task(kind, load(name), n=n))

def repeats(n, length):
    tokens = torch.arange(100, 100 + n * length).view(n, length)[:, : length // 2 + 1] % 2000
    return tokens.repeat(1, 2)[:, :length]

def attached(model, tokens):
    scores = cp.HeadScores()
    with cp.attach(model, scores):
        model(tokens)
    return scores.table()

for line in sys.stdin:
    column = eval(line)
    peak = re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]
    print(json.dumps([int(peak) / 1e6, column.fillna(0).tolist()]), flush=True)
"""

_TOY, _GPT2 = "load('toy-2l')", "load('gpt2')"
_TOY_TASK, _IOI = f"{_TOY}, task('toy-2l', 'induction', 64)", f"{_GPT2}, task('gpt2', 'ioi', 8)"
_SCORE_TOY = (
    "toy-2l: scores, 32 × 101",
    f"cp.score_heads({_TOY}, repeats(32, 101)).induction",
    101,
)
_ON_THE_TOY = [
    _SCORE_TOY,
    ("toy-2l: every head's effect", f"cp.patch({_TOY_TASK}).effect", 15),
    ("toy-2l: edges", f"cp.score_edges({_TOY_TASK}).effect.abs()", 15),
    ("toy-2l: ablation", f"cp.ablate_heads({_TOY}, None, n_sequences=8).loss_change", 7),
    ("toy-2l: the induction circuit", f"cp.find_induction_circuit({_TOY}).losses.loss", 3),
]
_ON_GPT2 = [
    ("scores, 16 × 101", f"cp.score_heads({_GPT2}, repeats(16, 101)).induction", 3),
    ("scores, 2 × 1023", f"cp.score_heads({_GPT2}, repeats(2, 1023)).induction", 3),
    ("attached, 8 × 101", f"attached({_GPT2}, repeats(8, 101)).induction", 3),
    ("composition", f"cp.composition_scores({_GPT2}, induction_term=False).score", 3),
    ("every head's effect", f"cp.patch({_IOI}).effect", 1),
    ("the stream by position", f"cp.patch({_IOI}, 'residual', by_position=True).effect", 1),
    ("heads by gradient", f"cp.patch({_IOI}, method='gradient').effect", 3),
    ("edges", f"cp.score_edges({_IOI}).effect.abs()", 3),
]


def released_toy() -> None:
    _compare(FIRST, [_SCORE_TOY], at_most=1)
    _compare(LATEST, _ON_THE_TOY, at_most=1.05)


def released() -> None:
    _compare(LATEST, [(f"GPT-2: {what}", *rest) for what, *rest in _ON_GPT2], at_most=1.05)


def _compare(release: str, jobs: list[tuple[str, str, int]], at_most: float) -> None:
    print(f"Against the release {release}")
    with _workers(release) as workers:
        for what, job, rounds in jobs:
            seconds, results = race({k: partial(_ask, w, job) for k, w in workers.items()}, rounds)
            (peak, now), (old_peak, then) = results.values()
            assert max(abs(a - b) for a, b in zip(now, then, strict=True)) < 1e-3, what
            show(seconds)
            judge(f"{what}: time", seconds["now"] / seconds["released"], at_most=at_most)
            print(f"  peak memory so far: {peak / old_peak:.2f} of the release's")


@contextmanager
def _workers(release: str) -> Iterator[dict[str, subprocess.Popen[str]]]:
    root = Path(__file__).parent.parent
    with tempfile.TemporaryDirectory() as old, ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", release, "circuit_probe"], cwd=root)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        yield {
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


def _ask(worker: subprocess.Popen[str], job: str) -> list[object]:
    print(job, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())
