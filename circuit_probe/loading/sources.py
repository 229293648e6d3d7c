"""Finding the files that a name or path stands for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from circuit_probe.errors import InputError, first_line
from circuit_probe.files.text import read_json_object
from circuit_probe.loading import checkpoints, hub

CLASSIC_TOYS = {
    **{f"attn-only-{n}l": f"NeelNanda/Attn_Only_{n}L512W_C4_Code" for n in (1, 2, 3, 4)},
    "attn-only-2l-demo": "NeelNanda/Attn-Only-2L512W-Shortformer-6B-big-lr",
}


@dataclass
class Source:
    name: str
    config: Path | None = None
    weights: Path | None = None
    """An attention-only checkpoint. `None` for a transformers model, which finds its own."""
    step: int | None = None
    revision: str | None = None
    commit: str | None = None
    """Set for a model on the hub."""
    whole_folder: bool = False

    @property
    def label(self) -> str | None:
        parts = [self.commit, None if self.step is None else f"step{self.step}"]
        return "/".join(filter(None, parts)) or None


def locate(
    source: str | os.PathLike[str],
    step: int | None,
    revision: str | None,
    *,
    name: str | None = None,
    bundled: Sequence[str] = (),
) -> Source:
    name, path = name or os.fspath(source), Path(source).expanduser()
    if not name:
        raise InputError("The model's name is empty.")
    if not path.exists():
        looks_local = name.startswith((".", "/", "~")) or path.suffix in checkpoints.WEIGHT_SUFFIXES
        if looks_local or not isinstance(source, str):
            raise InputError(f"There is no file or folder {name}.")
        return _on_hub(name, step, revision, bundled)
    if revision is not None:
        raise InputError(f"revision= applies to hub models, and {name} is local. Leave it out.")
    if path.is_file():
        if step is not None:
            raise InputError(f"step= needs a folder of checkpoints, and {name} is one file.")
        folder = path.parent.parent if path.parent.name == "checkpoints" else path.parent
        return Source(name, _existing(folder / "config.json"), path)
    config = _existing(path / "config.json")
    if config is not None and _is_transformers(config):
        if step is not None:
            raise InputError(f"{name} is one transformers model, with no steps. Leave step= out.")
        return Source(str(path), config)
    weights = checkpoints.choose_weights(_local_files(path), step, name)
    return Source(name, config, path / weights, step, whole_folder=True)


def local_steps(source: str | os.PathLike[str]) -> list[int]:
    """The steps of a training folder's checkpoints; none for anything else."""
    path = Path(source).expanduser()
    files = _local_files(path) if path.is_dir() else []
    return list(checkpoints.checkpoint_steps(files, str(source)))


def _on_hub(name: str, step: int | None, revision: str | None, bundled: Sequence[str]) -> Source:
    repository = CLASSIC_TOYS.get(name, name)

    def config_at(revision: str | None) -> Path:
        try:
            return hub.download(repository, "config.json", revision)
        except Exception as error:  # Each version of the hub's client has its own types.
            at = f" at revision {revision}" if revision else ""
            raise InputError(
                f"{name!r} is no file, folder or bundled model ({', '.join(bundled)}), and "
                f"{repository}{at} cannot be fetched from Hugging Face: {first_line(error)}"
            ) from error

    if step is not None and revision is None and name not in CLASSIC_TOYS:
        try:
            config = config_at(f"step{step}")
            return Source(name, config, revision=f"step{step}", commit=config.parent.name)
        except InputError:
            if _is_transformers(config_at(None)):
                raise
    config = config_at(revision)
    commit = config.parent.name
    if _is_transformers(config):
        if step is not None:
            raise InputError(f"step={step} means the revision step{step}. Give one or the other.")
        return Source(name, config, revision=revision, commit=commit)
    files = hub.list_files(repository, revision, config.parent)
    filename = checkpoints.choose_weights(files, step, name)
    with hub.explained(f"{filename} of {repository}"):
        weights = hub.download(repository, filename, revision)
    return Source(name, config, weights, step, revision, commit, whole_folder=True)


def _is_transformers(config: Path) -> bool:
    return "model_type" in read_json_object(config)


def _existing(path: Path) -> Path | None:
    return path if path.is_file() else None


def _local_files(folder: Path) -> list[str]:
    paths = (*folder.glob("[!.]*"), *folder.glob("checkpoints/[!.]*"))
    return [path.relative_to(folder).as_posix() for path in paths]
