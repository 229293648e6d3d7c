"""The folder of long work that can be stopped and resumed: a sweep, a training run or a recording.

One JSON file, its *manifest*, marks the folder and says what is being done in it. Every file is
written whole or not at all, so what is there after a crash can be trusted.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import filelock

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import make_folder, visible_files, write_text
from circuit_probe.inputs.files.text import check_format_version, json_value, read_json_object


@dataclass
class ResumableFolder:
    path: Path

    kind: ClassVar[str]
    """What a message calls the work, such as "sweep"."""
    manifest_name: ClassVar[str]
    format_version: ClassVar[int]
    required: ClassVar[Mapping[str, type]] = {}
    """The keys that a manifest must have, and their types."""
    outputs: ClassVar[Collection[str] | None] = None
    """The files that it would overwrite, if other files may share the folder."""

    def read_manifest(self) -> dict[str, Any]:
        """Empty if there is none. One that is damaged, or of a newer format, is refused."""
        file = self.path / self.manifest_name
        if not file.is_file():
            return {}
        manifest = read_json_object(file)
        check_format_version(file, manifest.get("format_version"), self.format_version)
        for key, expected in self.required.items():
            if not isinstance(manifest.get(key), expected):
                raise InputError(
                    f"{file} is damaged: it has no {self.kind}'s {key!r}. Choose a new folder, and "
                    "do the work again."
                )
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        versioned = {**manifest, "format_version": self.format_version}
        write_text(self.path / self.manifest_name, json.dumps(versioned, default=json_value) + "\n")

    def check_free(self) -> None:
        """Refuse a folder that holds another program's files. This writes nothing."""
        if self.read_manifest() or not self.path.is_dir():
            return
        for file in visible_files(self.path):
            if self.outputs is None or file.name in self.outputs:
                raise InputError(
                    f"{self.path} is not a {self.kind}, and holds other files, such as a "
                    f"{file.name} of its own. Choose a new or empty folder."
                )

    def check_same(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Refuse to resume work that was begun with other settings."""
        now = json.loads(json.dumps(now, default=json_value))
        if changes := [
            f"{name}={then.get(name)!r:.80}, not {now.get(name)!r:.80}"
            for name in {**now, **then}
            if then.get(name) != now.get(name)
        ]:
            raise self.mismatch("; ".join(changes))

    def mismatch(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} holds another {self.kind} ({cause}). Choose a new folder, or make the "
            "same call as before to resume it."
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock if this one is killed."""
        self.check_free()
        lock = filelock.FileLock(make_folder(self.path) / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(
                f"Another process is writing to {self.path}. Wait for it to end."
            ) from error
        try:
            yield
        finally:
            lock.release()
