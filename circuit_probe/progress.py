"""Progress on standard error, which appears once a job has proved long."""

from __future__ import annotations

import multiprocessing
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ClassVar, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_DELAY_SECONDS = 2.0  # A shorter job needs no bar.
_LOG_SECONDS = 6.0  # Between lines in a log, which cannot redraw one.
_LOG_LINE = "{desc}: {n}/{total}, {remaining} left"
_SILENT_SECONDS = 9.0  # The longest that a call goes without showing anything.
_in_long_call = ContextVar("in_long_call", default=False)


class Bar(tqdm):
    """A bar in a terminal or notebook, a plain line now and then in a log, nothing in a worker."""

    monitor_interval = 0  # No thread of its own.
    _lock = threading.RLock()  # The default is a semaphore, which a killed worker would leak.
    shown_at = 0.0
    """When any progress was last shown, by `time.monotonic`."""
    on_screen: ClassVar[dict[int, Bar]] = {}
    """By their ids, the bars that a terminal or a notebook is showing."""

    def __init__(self, description: str, total: int | None) -> None:
        self._in_log = not (sys.stderr and sys.stderr.isatty()) and "ipykernel" not in sys.modules
        super().__init__(
            desc=description,
            total=total,
            delay=_DELAY_SECONDS,
            miniters=1,
            leave=False,
            dynamic_ncols=True,
            disable=not _has_reader(),
        )

    def advance(self, amount: int = 1) -> None:
        self.update(amount)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if not self._in_log:
            Bar.shown_at, Bar.on_screen[id(self)] = time.monotonic(), self
            if self.disable:  # It is being wiped.
                del Bar.on_screen[id(self)]
            return super().display(msg, pos)
        if msg is None and (self.total is None or self.n < self.total):
            layout = "{desc}: {n}" if self.total is None else _LOG_LINE
            line = self.format_meter(**self.format_dict | {"bar_format": layout})
            print(line, file=sys.stderr, flush=True)
            Bar.shown_at, self.mininterval = time.monotonic(), _LOG_SECONDS
        return False


def track(items: Sequence[T], description: str) -> Iterator[T]:
    with Bar(description, len(items)) as bar:
        for item in items:
            yield item
            bar.advance()


@contextmanager
def never_silent(name: str) -> Iterator[None]:
    """Show that a call is still working, where one step is slow or no bar is. It decorates too."""
    if _in_long_call.get() or not _has_reader():
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def time_left() -> float:
        return max(start, Bar.shown_at) + _SILENT_SECONDS - time.monotonic()

    def watch() -> None:
        while not done.wait(time_left()):
            if time_left() > 0:
                continue
            Bar.shown_at = time.monotonic()
            bars = list(Bar.on_screen.values())
            for bar in bars:
                bar.refresh()
            if not bars:
                elapsed = tqdm.format_interval(Bar.shown_at - start)
                print(f"{name}: still working, after {elapsed}", file=sys.stderr, flush=True)

    try:
        _in_long_call.set(True)
        threading.Thread(target=watch, daemon=True).start()
        yield
    finally:
        done.set()
        _in_long_call.set(False)


def _has_reader() -> bool:
    return bool(sys.stderr) and multiprocessing.current_process().name == "MainProcess"
