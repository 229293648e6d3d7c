"""A sweep's folder: one file for each finished job, and the tables made from them."""

from __future__ import annotations

import hashlib
from pathlib import Path

import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.inputs.files import parquet
from circuit_probe.inputs.files.atomic import check_writable, replacing, write_bytes
from circuit_probe.inputs.files.export import export
from circuit_probe.inputs.files.folders import ResumableFolder

SCORES, SUMMARY, FAILURES = "scores.parquet", "summary.csv", "failures.csv"


class Store(ResumableFolder):
    kind, manifest_name, format_version = "sweep", "sweep.json", 2
    outputs = (SCORES, SUMMARY, FAILURES)

    def check_free(self) -> None:
        super().check_free()
        for name in (self.manifest_name, *self.outputs, "jobs/job"):
            check_writable(self.path / name)

    def put(self, key: str, result: pd.DataFrame) -> None:
        """The checksum goes first, so that a job's file never stands without one."""
        path = self._path(key)
        with replacing(path) as draft:
            parquet.write(result, draft)
            write_bytes(path.with_suffix(".sha256"), _checksum(draft.read_bytes(), path))

    def get(self, key: str) -> pd.DataFrame | None:
        """A job's result, or `None` if its file is missing or has changed in any way."""
        path = self._path(key)
        try:
            whole = path.with_suffix(".sha256").read_bytes() == _checksum(path.read_bytes(), path)
            return parquet.read(path) if whole else None
        except (InputError, OSError):
            return None

    def reuse(self, key: str) -> pd.DataFrame | None:
        """An earlier sweep's result, if it still holds. Any other file with this key is deleted."""
        if (found := self.get(key)) is not None and found.attrs.get("reusable"):
            return found
        self._path(key).unlink(missing_ok=True)
        return None

    def publish(self, scores: pd.DataFrame, summary: pd.DataFrame, failures: pd.DataFrame) -> None:
        export(scores, self.path / SCORES)
        export(summary, self.path / SUMMARY)
        if failures.empty:
            (self.path / FAILURES).unlink(missing_ok=True)
        else:
            export(failures, self.path / FAILURES)

    def _path(self, key: str) -> Path:
        return self.path / "jobs" / f"{key}.parquet"


def _checksum(data: bytes, path: Path) -> bytes:
    """A line as `sha256sum` writes it."""
    return f"{hashlib.sha256(data).hexdigest()}  {path.name}\n".encode()
