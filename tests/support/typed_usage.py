"""A user's code, which `make lint` gives to mypy and nothing runs.

It shows that a type checker sees a public function's own arguments, its shared options and its
result. Each `type: ignore` marks a mistake that must be reported: mypy fails on an unused one.
"""

from pathlib import Path

import torch
from typing_extensions import assert_type

import circuit_probe as cp


def right_calls(model: torch.nn.Module) -> None:
    task = assert_type(cp.make_task("induction", model), cp.Task)
    cp.patch(model=model, task=task, site="head", batch_size=8, dtype=torch.float32)
    cp.score_heads(Path("checkpoint"), n_sequences=4, seed=1)
    assert_type(cp.repeated_tokens("toy-2l"), torch.Tensor)
    assert_type(cp.report(model, "report.html"), Path)


def wrong_calls(model: torch.nn.Module) -> None:
    cp.score_heads(3)  # type: ignore[arg-type]
    cp.score_heads(model, batchsize=8)  # type: ignore[call-arg]
    cp.score_heads(model, batch_size="8")  # type: ignore[arg-type]
    cp.copying_scores(model, n_sequences=4)  # type: ignore[call-arg]
    cp.patch(model)  # type: ignore[call-arg]
    print(cp.find_circuit(model, "induction").edgs)  # type: ignore[attr-defined]
