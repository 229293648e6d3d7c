"""Finding a saved dictionary, on disk or on the Hugging Face hub.

A folder or a repository may hold one dictionary, or a subfolder for each of many places.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import huggingface_hub

from circuit_probe.errors import InputError
from circuit_probe.models.dictionaries.library_formats import (
    CONFIG_FILE,
    SAE_LENS_WEIGHTS,
    SCALER,
    SPARSIFY_WEIGHTS,
    WHITENING,
    hook_of_folder,
)
from circuit_probe.models.loading.fetching import explained

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/[^./\\][^/\\]*)*)/?")
"""An owner and a repository, and then any folder inside it."""
_FILES = (CONFIG_FILE, SAE_LENS_WEIGHTS, SPARSIFY_WEIGHTS, SCALER, WHITENING)


def find_dictionary(source: str | os.PathLike[str], belongs: Callable[[str], bool]) -> Path:
    """Its folder; of many, the one whose hook's name `belongs`. Only that one is downloaded."""
    path = Path(source).expanduser()
    if path.is_file() and path.name in _FILES:
        return path.absolute().parent
    if path.is_dir():
        return _choose(path.absolute(), belongs, os.fspath(source))
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if path.exists() or name is None or Path(path.parts[0]).is_dir():
        raise InputError(
            f"{os.fspath(source)!r} is not a folder, or a hub name such as 'owner/repository' or "
            "'owner/repository/folder'. For a release of SAE Lens, or any other kind of file, load "
            "it with its own library and give the object."
        )
    repository, inside = name[1], name[2].lstrip("/")

    def fetch(folder: str, *patterns: str) -> Path:
        allowed = [str(PurePosixPath(glob.escape(folder), each)) for each in patterns]
        with explained(f"{source!r}, which is not a folder here, from the hub"):
            return Path(huggingface_hub.snapshot_download(repository, allow_patterns=allowed))

    snapshot = fetch(inside, CONFIG_FILE, f"*/{CONFIG_FILE}")
    folder = _choose(snapshot / inside, belongs, name[0])
    fetch(folder.relative_to(snapshot).as_posix(), *_FILES)
    return folder


def _choose(folder: Path, belongs: Callable[[str], bool], name: str) -> Path:
    if (folder / CONFIG_FILE).is_file():
        return folder
    configs = (*folder.glob(f"*/{CONFIG_FILE}"), *folder.glob(f"*/seed*/{CONFIG_FILE}"))
    inner = sorted(config.parent for config in configs)
    chosen = [each for each in inner if belongs(hook_of_folder(each))]
    if len(chosen) == 1:
        return chosen[0]
    if not inner:
        raise InputError(
            f"{name} has no {CONFIG_FILE}, which SAE Lens and sparsify save beside their weights. "
            "For another format, load it with its own library and give the object."
        )
    listed = ", ".join(each.relative_to(folder).as_posix() for each in (chosen or inner)[:12])
    raise InputError(
        f"{name} has no one folder that is named for that place. Add one of these to its name: "
        f"{listed}{', …' * (len(chosen or inner) > 12)}."
    )
