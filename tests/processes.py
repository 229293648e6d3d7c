"""Starting real processes, and waiting on them."""

import subprocess
import sys
import time
from contextlib import contextmanager


@contextmanager
def running(*arguments, **options):
    """`python -m …`, killed when the block ends."""
    command = [sys.executable, "-m", *map(str, arguments)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, **quiet, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "Timed out."
        time.sleep(0.01)
    return found
