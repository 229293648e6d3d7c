"""A sweep's folder: one file for each finished job, and the tables made from them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import check_writable, locked, write_bytes, write_text
from circuit_probe.inputs.files.export import export, read_table
from circuit_probe.inputs.files.text import check_format_version, read_json_object

FORMAT_VERSION = 2
MARKER, SCORES, SUMMARY, FAILURES = "sweep.json", "scores.parquet", "summary.csv", "failures.csv"


@dataclass
class Store:
    folder: Path

    def check_free(self) -> None:
        """Refuse a folder that cannot be written, or that holds another program's tables."""
        marker = self.folder / MARKER
        if marker.exists():
            version = read_json_object(marker).get("format_version")
            check_format_version(marker, version, FORMAT_VERSION)
        elif clashes := [n for n in (SCORES, SUMMARY, FAILURES) if (self.folder / n).exists()]:
            raise InputError(
                f"{self.folder} holds a {clashes[0]} of its own. Choose another folder."
            )
        for name in (MARKER, SCORES, SUMMARY, FAILURES, "jobs/job"):
            check_writable(self.folder / name)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Mark the folder as a sweep's, and keep other sweeps out while the block lasts."""
        with locked(self.folder):
            write_text(self.folder / MARKER, json.dumps({"format_version": FORMAT_VERSION}) + "\n")
            yield

    def put(self, key: str, result: pd.DataFrame) -> None:
        """The checksum goes first, so that a job's file never stands without one."""
        path = self._path(key)
        with TemporaryDirectory() as scratch:
            export(result, Path(scratch, path.name))
            data = Path(scratch, path.name).read_bytes()
        write_bytes(path.with_suffix(".sha256"), _checksum(data, path))
        write_bytes(path, data)

    def get(self, key: str) -> pd.DataFrame | None:
        """A job's result, or `None` if its file is missing or has changed in any way."""
        path = self._path(key)
        try:
            whole = path.with_suffix(".sha256").read_bytes() == _checksum(path.read_bytes(), path)
            return read_table(path) if whole else None
        except (InputError, OSError):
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


def _checksum(data: bytes, path: Path) -> bytes:
    """A line as `sha256sum` writes it."""
    return f"{hashlib.sha256(data).hexdigest()}  {path.name}\n".encode()
