"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from circuit_probe.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    make_folder(target.parent)
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode("utf-8"))


def make_folder(path: PathLike) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {path} as a folder: {error.strerror}.") from error
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The system frees the lock if this process is killed."""
    lock = filelock.FileLock(make_folder(folder) / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"Another process is writing to {folder}. Wait for it to end.") from error
    try:
        yield
    finally:
        lock.release()


def visible_files(folder: Path) -> list[Path]:
    """What a folder holds, apart from locks, drafts and other hidden files."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
