"""Starting real processes, and waiting on them."""

import multiprocessing
import os
import time
from contextlib import contextmanager

# Importing torch takes seconds, so one server does it and every process is forked from that.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "circuit_probe.cli.main",
        "circuit_probe.jobs.sweeps.sweeping",
        "circuit_probe.jobs.training.loop",
    ]
)


@contextmanager
def forked(function, *arguments):
    """A process that is killed when the block ends."""
    process = CONTEXT.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def running(*arguments):
    """The `circuit-probe` command."""
    from circuit_probe.cli.main import main

    return forked(main, list(map(str, arguments)))


def dask_worker(address, folder, threads):
    """A worker with no nanny to restart it, which dies on any model in a folder named `fatal`."""
    from distributed.cli.dask_worker import main

    from circuit_probe.jobs.sweeps import work

    def load(source, load=work.load, **options):
        return os._exit(9) if source.endswith("fatal") else load(source, **options)

    work.load = load
    os.chdir(folder)
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    main([address, *local, "--nthreads", str(threads), "--no-nanny"])


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "Timed out."
        time.sleep(0.01)
    return found
