"""Timing sides against each other, and measuring each one's memory in a process of its own."""

from __future__ import annotations

import gc
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

Work = Callable[[], Any]


class Memory(NamedTuple):
    peak: float
    """Of the whole process while it works, in GB: libraries and weights included."""
    added: float
    """Over what the process held just before."""

    def __str__(self) -> str:
        return f"peak {self.peak:.2f} GB, of which the work added {self.added:.2f}"


def race(
    sides: Mapping[str, Work], rounds: int, warm_up: bool = True
) -> tuple[dict[str, float], dict[str, Any]]:
    """Median seconds after a warm-up, with the order reversed each round; and the results."""
    results = {name: work() for name, work in sides.items() if warm_up}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            gc.collect()
            start = time.perf_counter()
            results[name] = sides[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}, results


def memory(prepare: Callable[..., Work], *arguments: Any) -> Memory:
    """`prepare` loads what the work needs. This reads Linux's own high-water mark."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, prepare, arguments).result()


@cache
def matmul_rate() -> float:
    """The best float32 operations a second seen here, over a few shapes and both CPU kernels."""
    best = 0.0
    for m, k, n in ((1024, 768, 3072), (2048, 2048, 2048), (4096, 1024, 1024)):
        a, b, out = torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)
        kernels = {"default": partial(torch.mm, a, b, out=out)}
        if torch.backends.mkldnn.is_available():
            onednn = torch.ops.mkldnn._linear_pointwise
            kernels["oneDNN"] = partial(onednn, a, b.T.contiguous(), None, "none", [], "")
        best = max(best, 2 * m * k * n / min(race(kernels, 7)[0].values()))
    return best


def judge(what: str, value: float, *, at_least: float = 0, at_most: float | None = None) -> None:
    met = value >= at_least and (at_most is None or value <= at_most)
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"  {what}: {value:.3g} (target {target}: {'met' if met else 'MISSED'})", flush=True)


def show(seconds: Mapping[str, float]) -> None:
    print("  " + "; ".join(f"{name} {value:.3g} s" for name, value in seconds.items()), flush=True)


def _measure(prepare: Callable[..., Work], arguments: tuple[Any, ...]) -> Memory:
    torch.set_grad_enabled(False)
    work = prepare(*arguments)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return Memory(status("VmHWM"), status("VmHWM") - before)


def status(field: str) -> float:
    kilobytes = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kilobytes) * 1024 / 1e9
