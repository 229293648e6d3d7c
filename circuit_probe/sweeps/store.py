"""A sweep's folder: one file for each finished job, and the tables made from them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.files.atomic import locked, write_text
from circuit_probe.files.export import export, read_table
from circuit_probe.files.text import check_format_version, read_json_object

FORMAT_VERSION = 1
MARKER, SCORES, SUMMARY, FAILURES = "sweep.json", "scores.parquet", "summary.csv", "failures.csv"


@dataclass
class Store:
    folder: Path

    @contextmanager
    def claimed(self) -> Iterator[None]:
        marker = self.folder / MARKER
        if marker.exists():
            version = read_json_object(marker).get("format_version")
            check_format_version(marker, version, FORMAT_VERSION)
        elif clashes := [n for n in (SCORES, SUMMARY, FAILURES) if (self.folder / n).exists()]:
            raise InputError(
                f"{self.folder} holds a {clashes[0]} of its own. Choose another folder."
            )
        with locked(self.folder):
            if not marker.exists():
                write_text(marker, json.dumps({"format_version": FORMAT_VERSION}) + "\n")
            yield

    def put(self, key: str, result: pd.DataFrame) -> None:
        export(result, self._path(key))

    def get(self, key: str) -> pd.DataFrame | None:
        """A file that is missing or damaged is a job still to do."""
        try:
            return read_table(self._path(key))
        except InputError:
            return None

    def discard(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def publish(self, scores: pd.DataFrame, summary: pd.DataFrame, failures: pd.DataFrame) -> None:
        export(scores, self.folder / SCORES)
        export(summary, self.folder / SUMMARY)
        if failures.empty:
            (self.folder / FAILURES).unlink(missing_ok=True)
        else:
            export(failures, self.folder / FAILURES)

    def _path(self, key: str) -> Path:
        return self.folder / "jobs" / f"{key}.parquet"
