"""A progress bar on standard error, which appears once a job has proved long."""

from __future__ import annotations

import multiprocessing
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

_DELAY_SECONDS = 2.0  # A shorter job needs no bar.
_LOG_SECONDS = 6.0  # Between lines in a log, which cannot redraw one.
_LOG_LINE = "{desc}: {n}/{total}, {remaining} left"


class Bar(tqdm):
    """A bar in a terminal or notebook, a plain line now and then in a log, nothing in a worker."""

    monitor_interval = 0  # No thread of its own.
    _lock = threading.RLock()  # The default is a semaphore, which a killed worker would leak.

    def __init__(self, description: str, total: int | None) -> None:
        self._in_log = not (sys.stderr and sys.stderr.isatty()) and "ipykernel" not in sys.modules
        super().__init__(
            desc=description,
            total=total,
            delay=_DELAY_SECONDS,
            miniters=1,
            leave=False,
            dynamic_ncols=True,
            disable=not sys.stderr or multiprocessing.current_process().name != "MainProcess",
        )

    def advance(self, amount: int = 1) -> None:
        self.update(amount)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if not self._in_log:
            return super().display(msg, pos)
        if msg is None and (self.total is None or self.n < self.total):
            layout = "{desc}: {n}" if self.total is None else _LOG_LINE
            line = self.format_meter(**self.format_dict | {"bar_format": layout})
            print(line, file=sys.stderr, flush=True)
            self.mininterval = _LOG_SECONDS
        return False


def track(items: Sequence[T], description: str) -> Iterator[T]:
    with Bar(description, len(items)) as bar:
        for item in items:
            yield item
            bar.advance()
