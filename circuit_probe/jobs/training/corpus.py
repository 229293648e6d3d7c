"""Finding the training text, and holding some of it out."""

from __future__ import annotations

import hashlib
import os
import platform
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.files.text import read_text

MAX_BYTES = 2**30
"""The corpus and its tokens are held in memory whole."""
HELD_OUT_SHARE = 0.05
"""The share of the text that is never trained on, so that the logged loss is honest."""

# Left out of the standard library: tests, installed packages, and tables that a program wrote.
_NOT_LIBRARY = {
    *("test", "tests", "idle_test", "site-packages", "dist-packages"),
    *("encodings", "pydoc_data", "__pycache__"),
}


@dataclass(frozen=True)
class Corpus:
    name: str
    training: list[str]
    held_out: list[str]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for text in (*self.training, *self.held_out):
            digest.update(hashlib.sha256(text.encode()).digest())
        return digest.hexdigest()


def read_corpus(source: PathLike | None, out: Path) -> Corpus:
    """A file, a folder (without the run's own folder `out`), or the standard library."""
    if source is None:
        name = f"the standard library of Python {platform.python_version()}"
        root = Path(sysconfig.get_path("stdlib"))
        paths = [path for path in _walk(root, _outside_library) if path.suffix == ".py"]
    else:
        name, root = str(source), user_path(source)
        if not root.exists():
            raise InputError(f"The corpus {source} does not exist. Give a text file or a folder.")
        own = out.resolve()
        paths = _walk(root, lambda path: path.resolve() == own) if root.is_dir() else [root]
    if (size := sum(path.stat().st_size for path in paths)) > MAX_BYTES:
        raise InputError(f"The corpus {name} has {size:,} bytes; the limit is {MAX_BYTES:,}.")

    # A copy of a held-out file must not be trained on.
    texts = list(dict.fromkeys(text for text in _read_all(paths) if text.strip()))
    if not texts:
        raise InputError(f"The corpus {name} is empty: it holds no text.")
    return Corpus(name, *_hold_out(texts))


def _hold_out(texts: list[str]) -> tuple[list[str], list[str]]:
    """Split the files into training and held-out text.

    They are chosen by their content and not by the seed, so that all runs on a corpus share them.
    """
    total = sum(map(len, texts))
    wanted, size = HELD_OUT_SHARE * total, 0
    held: list[str] = []
    for text in sorted(texts, key=lambda text: hashlib.sha256(text.encode()).digest()):
        if size < wanted and len(text) <= 2 * wanted:
            held.append(text)
            size += len(text)
    chosen = set(held)
    training = [text for text in texts if text not in chosen]
    if size < wanted / 2:
        smallest = min(training, key=len)
        # Where one file is most of the corpus, only its end can be spared.
        cut = 0 if len(smallest) <= total / 2 else int(len(smallest) * (1 - HELD_OUT_SHARE))
        training[training.index(smallest)] = smallest[:cut]
        held.append(smallest[cut:])
    return [text for text in training if text], held


def _read_all(paths: list[Path]) -> list[str]:
    """Binary files in a folder, such as pictures, are left out. Text must be Unicode."""
    texts, skipped = [], []
    for path in paths:
        try:
            text = read_text(path)
        except InputError:
            if len(paths) == 1 or not os.access(path, os.R_OK) or b"\0" not in path.read_bytes():
                raise
            text = "\0"
        if "\0" not in text:
            texts.append(text.replace("\r\n", "\n").replace("\r", "\n"))
        elif len(paths) == 1:
            raise InputError(f"The corpus {path} is not text: it holds NUL bytes.")
        else:
            skipped.append(path.name)
    if skipped:
        warn(f"{len(skipped)} corpus file(s) are not text and were left out, such as {skipped[0]}.")
    return texts


def _outside_library(path: Path) -> bool:
    # The last two describe the machine that Python was built on.
    return path.name in _NOT_LIBRARY or path.name.startswith(("_sysconfigdata", "config-"))


def _walk(root: Path, skip: Callable[[Path], bool]) -> list[Path]:
    def wanted(parent: str, name: str) -> bool:
        return not name.startswith(".") and not skip(Path(parent, name))

    found = []
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if wanted(parent, name)]
        found += [Path(parent, name) for name in names if wanted(parent, name)]
    return sorted(path for path in found if path.is_file())
