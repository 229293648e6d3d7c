"""Running bundles in a pool of processes."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from functools import cache

import joblib

from circuit_probe.errors import first_line
from circuit_probe.jobs.sweeps.plan import Bundle
from circuit_probe.jobs.sweeps.store import Store
from circuit_probe.jobs.sweeps.work import Outcomes, fail, run_bundle


def in_pool(bundles: Sequence[Bundle], store: Store, jobs: int) -> Iterator[Outcomes]:
    """Run the bundles in `jobs` processes.

    One dying worker breaks the whole pool. The bundles that it may have held are then run one at
    a time, to find which is to blame, and the rest go on in a new pool.
    """
    waiting = dict(enumerate(bundles))
    while waiting:
        try:
            for index, outcomes in _pooled(dict(waiting), store, jobs):
                del waiting[index]
                yield outcomes
        except BrokenExecutor:
            for index in list(waiting)[:jobs]:
                bundle = waiting.pop(index)
                try:
                    yield from (found for _, found in _pooled({index: bundle}, store, jobs))
                except BrokenExecutor as error:
                    yield fail(bundle, f"Its worker process died. {first_line(error)}")


def _pooled(bundles: dict[int, Bundle], store: Store, jobs: int) -> Iterator[tuple[int, Outcomes]]:
    threads = max(1, joblib.cpu_count() // min(jobs, len(bundles)))
    with joblib.parallel_config(backend="loky", inner_max_num_threads=threads):
        pool = joblib.Parallel(
            jobs, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs"
        )
        call = joblib.delayed(_in_worker)
        yield from pool(
            call(index, bundle, store, os.getpid()) for index, bundle in bundles.items()
        )


def _in_worker(index: int, bundle: Bundle, store: Store, parent: int) -> tuple[int, Outcomes]:
    _exit_with(parent)
    # A pool that broke may have stored some of these jobs already.
    bundle.jobs = [job for job in bundle.jobs if store.get(job.key) is None]
    return index, run_bundle(bundle, store)


@cache
def _exit_with(parent: int) -> None:
    """End this worker if its sweep is killed, so that it does not hold a model in memory."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.getppid() == parent:
        threading.Thread(target=watch, daemon=True).start()
