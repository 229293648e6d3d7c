"""A progress bar on standard error, which appears once a job has proved long."""

from __future__ import annotations

import multiprocessing
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")

_DELAY_SECONDS = 2.0
_LOG_SECONDS = 30.0
_display = threading.Lock()


class Bar:
    """One bar is drawn at a time, and none by a pool's worker. A log gets a line now and then."""

    def __init__(self, description: str, total: int) -> None:
        self._description, self._total, self._done = description, total, 0
        self._due = time.monotonic() + _DELAY_SECONDS
        self._live: Progress | None = None

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, *error: object) -> None:
        if self._live is not None:
            self._live.stop()
            _display.release()

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._live is not None:
            self._live.update(self._live.task_ids[0], completed=self._done)
        elif self._done < self._total and time.monotonic() >= self._due:
            self._show()

    def _show(self) -> None:
        if multiprocessing.current_process().name != "MainProcess":
            return
        console = Console(stderr=True)
        if not (console.is_terminal or console.is_jupyter):
            print(f"{self._description}: {self._done}/{self._total}", file=sys.stderr, flush=True)
            self._due = time.monotonic() + _LOG_SECONDS
        elif _display.acquire(blocking=False):
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            self._live = Progress(*columns, console=console, transient=True, redirect_stdout=False)
            self._live.add_task(self._description, total=self._total, completed=self._done)
            self._live.start()


def track(items: Sequence[T], description: str) -> Iterator[T]:
    with Bar(description, len(items)) as bar:
        for item in items:
            yield item
            bar.advance()
