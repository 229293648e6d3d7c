"""Gradients on a Llama of a billion parameters in bfloat16: the memory they add, and their time.

It runs on a GPU if there is one. `python -m benchmarks.big_models FOLDER` compares with the release
that is unpacked in that folder, where there is no git history to take it from.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import judge

RELEASE = "f34fa96"
ROOT = Path(__file__).parent.parent
MEMORY_TARGETS = {"patch": 0.5, "score_edges": 1.0}
"""The most memory that each may add, as a share of the weights' size."""

# Each measurement is a process of its own: both packages have one name, and peaks must not mix.
_WORKER = r"""
import json, re, sys, time, torch, transformers, circuit_probe as cp
on_gpu = torch.cuda.is_available()
config = transformers.LlamaConfig(  # Llama 3.2 1B's sizes.
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32,
    num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True,
)
torch.manual_seed(0)
with torch.device("cuda" if on_gpu else "cpu"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
clean = torch.randint(1, 1000, (8, 15))
corrupt = clean.clone()
corrupt[:, [2, 10]] += 1
task = cp.Task(clean.tolist(), corrupt.tolist(), list(range(8)), list(range(8, 16)))

def status(field):
    return 1024 * int(re.findall(field + r":\s+(\d+)", open("/proc/self/status").read())[0])

def work():
    start = time.perf_counter()
    if sys.argv[1] == "patch":
        table = cp.patch(model, task, method="gradient")
    else:
        table = cp.score_edges(model, task)
    return time.perf_counter() - start, table["effect"].abs().nlargest(20).tolist()

open("/proc/self/clear_refs", "w").write("5")
before = torch.cuda.memory_allocated() if on_gpu else status("VmRSS")
seconds, effects = min(work() for _ in range(4 if on_gpu else 1))
peak = torch.cuda.max_memory_allocated() if on_gpu else status("VmHWM")
size = sum(weight.nbytes for weight in model.parameters())
print(json.dumps({"seconds": seconds, "added": (peak - before) / size, "effects": effects}))
"""


def big_models() -> None:
    with tempfile.TemporaryDirectory() as released:
        archive = subprocess.check_output(["git", "archive", RELEASE, "circuit_probe"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
        _compare(Path(released))


def _compare(released: Path) -> None:
    print(f"A random Llama of 1.2 billion parameters in bfloat16, 8 pairs, against {RELEASE}")
    for analysis, target in MEMORY_TARGETS.items():
        now, then = (_measure(analysis, folder) for folder in (ROOT, released))
        pairs = zip(now["effects"], then["effects"], strict=True)
        print(
            f"  {analysis}: {now['seconds']:.3g} s, against {then['seconds']:.3g} s and "
            f"{then['added']:.2f} of the weights; the 20 largest effects differ by at most "
            f"{max(abs(a / b - 1) for a, b in pairs):.1e} of their size"
        )
        judge(f"{analysis}: memory added, over the weights", now["added"], at_most=target)
        judge(f"{analysis}: time", now["seconds"] / then["seconds"], at_most=1.3)


def _measure(analysis: str, folder: Path) -> dict:
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-W", "ignore", "-c", _WORKER, analysis]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": path})
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    _compare(Path(sys.argv[1]))
