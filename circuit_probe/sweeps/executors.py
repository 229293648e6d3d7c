"""Where tasks run: in this process, in a pool of processes, or on a Dask cluster."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import joblib

from circuit_probe.errors import InputError, first_line
from circuit_probe.sweeps.plan import Task, describe
from circuit_probe.sweeps.store import Store
from circuit_probe.sweeps.work import Outcomes, fail, run_task

_CONNECT_SECONDS = 15
_WORKER_WAIT_SECONDS = 300


def in_pool(tasks: Sequence[Task], store: Store, jobs: int) -> Iterator[Outcomes]:
    """One dying worker breaks the whole pool, so the tasks it may have held are then run alone."""
    waiting = dict(enumerate(tasks))
    while waiting:
        try:
            for index, outcomes in _pooled(dict(waiting), store, jobs):
                del waiting[index]
                yield outcomes
        except BrokenExecutor:
            for index in list(waiting)[:jobs]:
                task = waiting.pop(index)
                try:
                    yield from (found for _, found in _pooled({index: task}, store, jobs))
                except BrokenExecutor as error:
                    yield fail(task, f"Its worker process died. {first_line(error)}")


def _pooled(tasks: dict[int, Task], store: Store, jobs: int) -> Iterator[tuple[int, Outcomes]]:
    threads = max(1, joblib.cpu_count() // min(jobs, len(tasks)))
    with joblib.parallel_config(backend="loky", inner_max_num_threads=threads):
        pool = joblib.Parallel(
            jobs, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs"
        )
        call = joblib.delayed(_in_worker)
        yield from pool(call(index, task, store, os.getpid()) for index, task in tasks.items())


def _in_worker(index: int, task: Task, store: Store, parent: int) -> tuple[int, Outcomes]:
    _follow(parent)
    task.jobs = [job for job in task.jobs if store.get(job.key) is None]  # After a broken pool.
    return index, run_task(task, store)


@cache
def _follow(parent: int) -> None:
    """End this worker if its sweep is killed, so that it does not hold a model in memory."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.getppid() == parent:
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def cluster(address: str) -> Iterator[Any]:
    try:
        import distributed
    except ImportError as error:
        raise InputError(
            'scheduler= needs Dask. In a clone of circuit-probe, run pip install ".[cluster]".'
        ) from error
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`. "
            f"({first_line(error)})"
        ) from error
    with client:
        yield client


def on_cluster(tasks: Sequence[Task], client: Any) -> Iterator[Outcomes]:
    """Results come back over the network. Dask gives a dead worker's task to another."""
    import distributed

    running = {client.submit(run_task, task, None, pure=False): task for task in tasks}
    staffed = time.monotonic()
    while running:
        try:
            done = distributed.wait(list(running), timeout=2, return_when="FIRST_COMPLETED").done
        except distributed.TimeoutError:
            staffed = time.monotonic() if client.nthreads() else staffed
            if time.monotonic() - staffed > _WORKER_WAIT_SECONDS:
                cause = f"The cluster had no worker for {_WORKER_WAIT_SECONDS} seconds."
                yield from (fail(task, cause) for task in running.values())
                return
            continue
        except Exception:  # The scheduler is gone; each future says so below.
            done = list(running)
        for future in done:
            task = running.pop(future)
            try:
                outcomes = future.result()
            except Exception as error:  # Such as KilledWorker, once a task has killed several.
                outcomes = fail(task, describe(error))
            yield outcomes
