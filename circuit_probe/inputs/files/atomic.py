"""Writing a file whole or not at all: a hidden draft is written first, and then renamed."""

from __future__ import annotations

import os
import re
import shutil
import socket
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from safetensors import SafetensorError

from circuit_probe.errors import InputError

PathLike = str | os.PathLike[str]

# A draft's name says which machine and process wrote it, so that a dead writer's can be cleared.
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_DRAFT = re.compile(r"\.(\w{8})-(\d{1,9})-[0-9a-f]{32}\.partial")
_ABANDONED_SECONDS = 24 * 3600  # No write takes a day.


def user_path(path: PathLike) -> Path:
    """A path as a user typed it, with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{path!r:.60} is a {type(path).__name__}, but must be a path.")
    try:
        expanded = Path(path).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            expanded.stat()
    except RuntimeError as error:
        raise InputError(
            f"{path} starts in the home folder of an unknown user. Write the path in full."
        ) from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"{os.fspath(path)!r:.200} cannot be a path: {cause}.") from error
    return expanded


def check_writable(path: PathLike) -> None:
    """Refuse a file that could not be written, before the work. This leaves nothing behind."""
    target = _target(path)
    folder = next(parent for parent in target.parents if os.path.exists(parent))
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write {path} in {folder}: {error.strerror}.") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    target = _target(path)
    make_folder(target.parent)
    _clear_drafts(target.parent)
    draft = target.with_name(f".{_HOST}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    try:
        draft.touch()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        # A full disk names no file, and the draft's name would mean nothing to the user.
        if error.errno is None:
            error.args = (f"Cannot write {path}: {error}",)
        elif error.filename is None or str(error.filename) == str(draft):
            error.filename = os.fspath(path)
        raise
    except SafetensorError as error:  # Its failures to write are no `OSError`.
        raise OSError(f"Cannot write {path}: {error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode("utf-8"))


def make_folder(path: PathLike) -> Path:
    folder = user_path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {path} as a folder: {error.strerror}.") from error
    return folder


def visible_files(folder: Path) -> list[Path]:
    """What a folder holds, apart from locks, drafts and other hidden files."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _target(path: PathLike) -> Path:
    target = user_path(path).resolve()
    if os.path.isdir(target):
        raise InputError(f"{path} is a folder. Give the name of a file.")
    if os.path.exists(target) and not target.is_file():
        raise InputError(f"{path} is a device or a pipe. Give the name of a file.")
    return target


def _clear_drafts(folder: Path) -> None:
    """Remove what killed writers left. Only its age can tell of another machine's draft."""
    for draft in folder.glob(".*.partial"):
        if named := _DRAFT.fullmatch(draft.name):
            with suppress(OSError):
                old = time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS
                if old or (named[1] == _HOST and not psutil.pid_exists(int(named[2]))):
                    draft.unlink()
