"""Ctrl-C at random moments of a call, after which the model and torch must be as they were."""

from __future__ import annotations

import random
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import circuit_probe as cp
from benchmarks.support.harness import judge

Work = Callable[[], Any]


def state(model: torch.nn.Module) -> dict[str, Any]:
    modules = list(model.modules())
    return {
        "modes": torch.overrides._get_current_function_mode_stack(),
        "gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "precision": torch.get_float32_matmul_precision(),
        "training": [module.training for module in modules],
        "wrapped": [module for module in modules if "forward" in vars(module)],
        "hooks": [hook for module in modules for hook in module._forward_hooks.values()],
        "weights": [(w.dtype, w.requires_grad, w.grad, w._version) for w in model.parameters()],
    }


def by_trace(work: Work, moment: float | None) -> float:
    """Raise as the `moment`-th line is reached. Returns how many were, if it ends."""
    count, before = 0, sys.gettrace()

    def trace(frame: Any, event: str, argument: Any) -> Any:
        nonlocal count
        count += 1
        if moment is not None and count > moment:
            raise KeyboardInterrupt  # Python then drops the trace function.
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def by_signal(work: Work, moment: float | None) -> float:
    """Raise after `moment` seconds. Returns how many it took, if it ends."""
    before, start = signal.signal(signal.SIGALRM, signal.default_int_handler), time.perf_counter()
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, moment or 0)
            work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, before)
    return time.perf_counter() - start


def harm(model: Any, work: Work, interrupt: Callable[..., float], n: int) -> list[str]:
    """What each of `n` interrupts left changed, where one left anything."""
    before, expected, chance, found = state(model), work(), random.Random(0), []
    length = interrupt(work, None)
    for turn in range(n):
        try:
            interrupt(work, chance.uniform(0, length))
        except KeyboardInterrupt:
            pass
        except Exception as error:
            found.append(f"{turn}: raised {error!r}")
        found += [f"{turn}: {name}" for name, now in state(model).items() if now != before[name]]
    return found + ([] if work().equals(expected) else ["the next result differs"])


def subject() -> tuple[Any, dict[str, Work]]:
    """In half precision, in training mode and with a hook, so that there is much to restore."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=30, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).bfloat16().train()
    model.transformer.h[0].attn.c_attn.register_forward_hook(lambda *_: None)
    task = cp.Task([[1, 2, 3, 4]], [[1, 5, 3, 4]], 3, 4)
    return model, {
        "score_heads": lambda: cp.score_heads(model, [[1, 2, 3, 1, 2, 3]]),
        "patch": lambda: cp.patch(model, task, only="L0H1"),
        "patch by gradient": lambda: cp.patch(model, task, "mlp", method="gradient"),
    }


def interrupts() -> None:
    print("600 interrupts of each call, in each way")
    model, calls = subject()
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that comes in a finaliser.
    with torch.enable_grad():
        for name, work in calls.items():
            for interrupt in (by_signal, by_trace):
                found = harm(model, work, interrupt, 600)
                judge(f"{name}, {interrupt.__name__}, harmful {found[:4]}", len(found), at_most=0)
