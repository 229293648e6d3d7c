"""Running bundles on a Dask cluster."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from circuit_probe.errors import InputError, first_line
from circuit_probe.jobs.sweeps.plan import Bundle, describe
from circuit_probe.jobs.sweeps.work import Outcomes, fail, run_bundle

if TYPE_CHECKING:
    from distributed import Client, Future

_CONNECT_SECONDS = 15
"""How long to wait for the scheduler, or for a finished result."""
_POLL_SECONDS = 0.5
"""How often to look for workers that have joined or died."""
_WORKER_WAIT_SECONDS = 300
"""How long a cluster may have no worker. One that starts machines on demand takes minutes."""


class _Attempt(NamedTuple):
    bundle: Bundle
    worker: str
    last: bool
    """Whether a worker has already died with this bundle, so that it gets no more tries."""


def on_cluster(bundles: Sequence[Bundle], address: str) -> Iterator[Outcomes]:
    """Run the bundles on Dask's workers. Results come back over the network.

    Dask would hand a dead worker's work to the next worker, until a fatal model had killed four
    and taken all that was queued with it. So each bundle is tied to one worker. If that dies, the
    bundle waits until all the others are done, and gets one more try on a worker of its own.
    """
    with _connected(address) as client:
        queue = _Queue(client, bundles)
        try:
            yield from queue.drain()
        except Exception as error:  # The scheduler is gone, or has no workers.
            left = [*queue.fresh, *queue.suspects, *(a.bundle for a in queue.running.values())]
            yield from (fail(bundle, describe(error)) for bundle in left)


class _Queue:
    """The bundles not tried yet (`fresh`), those `running`, and the `suspects` of a dead worker."""

    def __init__(self, client: Client, bundles: Sequence[Bundle]) -> None:
        self.client, self.fresh = client, deque(bundles)
        self.suspects: deque[Bundle] = deque()
        self.running: dict[Future, _Attempt] = {}

    def drain(self) -> Iterator[Outcomes]:
        import distributed

        while self.fresh or self.suspects or self.running:
            threads = self.client.nthreads()
            for future, attempt in list(self.running.items()):
                if future.done() or attempt.worker not in threads:
                    yield from self._settle(future, attempt)
            self._submit(threads)
            if self.running:
                with self.client.as_current(), suppress(distributed.TimeoutError):
                    distributed.wait(list(self.running), _POLL_SECONDS, "FIRST_COMPLETED")
            elif self.fresh or self.suspects:
                self._wait_for_a_worker()

    def _submit(self, threads: dict[str, int]) -> None:
        last = not self.fresh and all(attempt.last for attempt in self.running.values())
        waiting = self.suspects if last else self.fresh
        for worker, count in threads.items():
            busy = sum(attempt.worker == worker for attempt in self.running.values())
            for _ in range(min(len(waiting), (1 if last else count) - busy)):
                future = self.client.submit(
                    run_bundle, waiting[0], None, pure=False, workers=[worker]
                )
                self.running[future] = _Attempt(waiting.popleft(), worker, last)

    def _settle(self, future: Future, attempt: _Attempt) -> Iterator[Outcomes]:
        import distributed

        outcomes = None
        try:
            # A finished result is on its worker, and is lost with it.
            outcomes = future.result(timeout=_CONNECT_SECONDS) if future.done() else None
        except (distributed.KilledWorker, distributed.TimeoutError):
            pass
        except Exception as error:
            outcomes = fail(attempt.bundle, describe(error))
        future.release()
        del self.running[future]
        if outcomes is not None:
            yield outcomes
        elif attempt.last:
            yield fail(attempt.bundle, "Its worker process died, twice. Is it out of memory?")
        else:
            self.suspects.append(attempt.bundle)

    def _wait_for_a_worker(self) -> None:
        demand = self.client.submit(int, pure=False)  # An adaptive cluster grows only for work.
        deadline = time.monotonic() + _WORKER_WAIT_SECONDS
        while not demand.done():
            if time.monotonic() > deadline:
                raise InputError(f"The cluster had no worker for {_WORKER_WAIT_SECONDS} seconds.")
            time.sleep(_POLL_SECONDS)


@contextmanager
def _connected(address: str) -> Iterator[Client]:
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
