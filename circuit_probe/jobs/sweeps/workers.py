"""Running bundles in other processes: a pool on this machine, or a Dask cluster.

A model may kill its worker, as by taking too much memory. What that worker may have held is then
tried once more, alone, so that only the model that is to blame fails.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import joblib

from circuit_probe.errors import InputError, first_line
from circuit_probe.jobs.sweeps.plan import Bundle, describe
from circuit_probe.jobs.sweeps.store import Store
from circuit_probe.jobs.sweeps.work import Outcomes, fail, run_bundle

if TYPE_CHECKING:
    from distributed import Client, Future

_CONNECT_SECONDS = 15  # How long to wait for the scheduler, or for a finished result.
_POLL_SECONDS = 0.5  # How often to look for processes that have joined or died.
_WORKER_WAIT_SECONDS = 300  # A cluster that starts machines on demand takes minutes.
_DIED = "Its worker process died, twice. Is it out of memory?"


def in_pool(bundles: Sequence[Bundle], store: Store, jobs: int) -> Iterator[Outcomes]:
    """Run the bundles in `jobs` processes. One that dies breaks the pool, so a new one is made."""
    unfinished = dict(enumerate(bundles))

    def pooled(indices: list[int]) -> Iterator[Outcomes]:
        threads = max(1, joblib.cpu_count() // min(jobs, len(indices)))
        calls = (joblib.delayed(_in_worker)(i, bundles[i], store, os.getpid()) for i in indices)
        config = joblib.parallel_config("loky", inner_max_num_threads=threads)
        with config, suppress(BrokenExecutor):
            pool = joblib.Parallel(
                jobs, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs"
            )
            for index, outcomes in pool(calls):
                del unfinished[index]
                yield outcomes

    while unfinished:
        yield from pooled(list(unfinished))
        for suspect in list(unfinished)[:jobs]:
            yield from pooled([suspect])
            if suspect in unfinished:
                yield fail(unfinished.pop(suspect), _DIED)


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
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    if os.getppid() == parent:
        threading.Thread(target=watch, daemon=True).start()


def on_cluster(bundles: Sequence[Bundle], address: str) -> Iterator[Outcomes]:
    """Run the bundles on Dask's workers. Results come back over the network."""
    try:
        import distributed

        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except ImportError as error:
        raise InputError(
            'scheduler= needs Dask. In a clone of circuit-probe, run pip install ".[cluster]".'
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`. "
            f"({first_line(error)})"
        ) from error
    unfinished = list(bundles)
    with client:
        try:
            for alone in (False, True):
                for bundle, outcomes in _try_each(client, list(unfinished), alone):
                    if outcomes or alone:
                        unfinished.remove(bundle)
                        yield outcomes or fail(bundle, _DIED)
        except Exception as error:  # The scheduler is gone, or has no workers.
            yield from (fail(bundle, describe(error)) for bundle in unfinished)


def _try_each(
    client: Client, waiting: list[Bundle], alone: bool
) -> Iterator[tuple[Bundle, Outcomes]]:
    """Each bundle with its outcomes, of which there are none if its worker died.

    Dask would hand a dead worker's work to the next, until a fatal model had killed four and taken
    all that was queued with it. So each bundle is tied to one worker.
    """
    import distributed

    running: dict[Future, tuple[Bundle, str]] = {}
    while waiting or running:
        threads = client.nthreads()
        for future, (bundle, worker) in list(running.items()):
            if future.done() or worker not in threads:
                try:  # A finished result is on its worker, and is lost with it.
                    outcomes = future.result(timeout=_CONNECT_SECONDS) if future.done() else {}
                except (distributed.KilledWorker, distributed.TimeoutError):
                    outcomes = {}
                except Exception as error:
                    outcomes = fail(bundle, describe(error))
                future.release()
                del running[future]
                yield bundle, outcomes
        for worker, count in threads.items():
            busy = sum(at == worker for _, at in running.values())
            for _ in range(min(len(waiting), (1 if alone else count) - busy)):
                future = client.submit(run_bundle, waiting[0], None, pure=False, workers=[worker])
                running[future] = waiting.pop(0), worker
        if running:
            with client.as_current(), suppress(distributed.TimeoutError):
                distributed.wait(list(running), _POLL_SECONDS, "FIRST_COMPLETED")
        elif waiting:
            try:  # An adaptive cluster grows only for work.
                client.submit(int, pure=False).result(timeout=_WORKER_WAIT_SECONDS)
            except distributed.TimeoutError as error:
                cause = f"The cluster had no worker for {_WORKER_WAIT_SECONDS} seconds."
                raise InputError(cause) from error
