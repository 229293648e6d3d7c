"""Finding a saved dictionary, on disk or on the Hugging Face hub.

A folder or a repository may hold one dictionary, or a subfolder for each of many places.
"""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

import huggingface_hub

from circuit_probe.errors import InputError
from circuit_probe.labels import Place
from circuit_probe.models.dictionaries.hook_names import place_of_hook
from circuit_probe.models.dictionaries.library_formats import (
    CONFIG_FILE,
    SAE_LENS_WEIGHTS,
    SPARSIFY_WEIGHTS,
)
from circuit_probe.models.loading.fetching import explained

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w[\w.-]*(?:/\w[\w.-]*)*))?/?")
"""An owner and a repository, and then any folder inside it."""
_WEIGHTS = (SAE_LENS_WEIGHTS, SPARSIFY_WEIGHTS)


def find_dictionary(source: str | os.PathLike[str], place: Place) -> Path:
    """The folder with the config and weights for this place. Only those are downloaded."""
    path = Path(source).expanduser()
    if path.is_file() and path.name in (CONFIG_FILE, *_WEIGHTS):
        return path.absolute().parent
    if path.is_dir():
        return _choose(path.absolute(), place, os.fspath(source))
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if path.exists() or name is None or Path(path.parts[0]).is_dir():
        raise InputError(
            f"{os.fspath(source)!r} is not a folder, or a hub name such as 'owner/repository' or "
            "'owner/repository/folder'. For a release of SAE Lens, or any other kind of file, load "
            "it with its own library and give the object."
        )
    repository, inside = name[1], PurePosixPath(name[2] or "")

    def fetch(*patterns: PurePosixPath) -> Path:
        with explained(f"{source!r}, which is not a folder here, from the hub"):
            allowed = list(map(str, patterns))
            return Path(huggingface_hub.snapshot_download(repository, allow_patterns=allowed))

    snapshot = fetch(inside / CONFIG_FILE, inside / "*" / CONFIG_FILE)
    folder = _choose(snapshot / inside, place, name[0])
    fetch(*(PurePosixPath(folder.relative_to(snapshot).as_posix()) / each for each in _WEIGHTS))
    return folder


def _choose(folder: Path, place: Place, name: str) -> Path:
    """The folder itself, or the one subfolder that is named for the place."""
    if (folder / CONFIG_FILE).is_file():
        return folder
    inner = sorted(config.parent for config in folder.glob(f"*/{CONFIG_FILE}"))
    chosen = [each for each in inner if place_of_hook(each.name, transcoder=True) == place]
    if len(chosen) == 1:
        return chosen[0]
    if not inner:
        raise InputError(
            f"{name} has no {CONFIG_FILE}, which SAE Lens and sparsify save beside their weights. "
            "For another format, load it with its own library and give the object."
        )
    listed = ", ".join(each.name for each in (chosen or inner)[:12])
    raise InputError(
        f"{name} has no one folder that is named for that place. Add one of these to its name: "
        f"{listed}{', …' * (len(chosen or inner) > 12)}."
    )
