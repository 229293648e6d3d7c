"""A recording on disk, which is written a shard at a time and read a place at a time.

    activations.json          the format's version, what was recorded, and each finished shard
    shards/00000.safetensors  a float32 tensor [row, width] for each place
    index/00000.parquet       those rows' prompts, positions and tokens, and in chats their roles

A shard counts only once `activations.json` lists it, so a crash loses at most one.
Version 1 had no roles, and did not say whether the user's own code was in the model.
"""

from __future__ import annotations

import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pandas as pd
import psutil
import safetensors.torch
import torch

from circuit_probe.analyses.recording.activations import Activations, Rows
from circuit_probe.errors import InputError, first_line, is_integer, known_options
from circuit_probe.inputs.files.atomic import PathLike, replacing, user_path
from circuit_probe.inputs.files.export import export, read_table
from circuit_probe.inputs.files.folders import ResumableFolder
from circuit_probe.labels import PlaceLike, as_place
from circuit_probe.tables import make_table


@known_options
def read_activations(folder: PathLike, *, unfinished: bool = False) -> Activations:
    """Open what `cp.record(..., out=folder)` wrote. A place is read only when it is asked for.

    Args:
        folder: The recording's folder.
        unfinished: Open the part that there is of a recording that has not ended.

    Returns:
        The activations. Their `.batches(place)` goes through more rows than memory can hold.

    Example:
        >>> _ = cp.record("toy-2l", ["The cat", "A dog"], "L1", positions=-1, out="recording")
        >>> len(cp.read_activations("recording")["L1"])
        2
    """
    stored = ActivationFolder(user_path(folder)).opened()
    if not stored.manifest:
        raise InputError(
            f"{folder} has no {stored.manifest_name}, so it is not a recording from cp.record."
        )
    if not stored.manifest["finished"] and not unfinished:
        raise InputError(
            f"The recording in {folder} is unfinished, and has {stored.n_prompts:,} prompts so "
            "far. The same call of cp.record finishes it. To read that part, pass unfinished=True."
        )
    return StoredActivations(stored)


class ActivationFolder(ResumableFolder):
    kind, manifest_name, format_version = "recording", "activations.json", 2
    required = MappingProxyType({"widths": dict, "attrs": dict, "shards": list, "finished": bool})
    manifest: dict[str, Any]

    def opened(self) -> ActivationFolder:
        """Read the manifest, which is empty if there is none."""
        self.manifest = self.read_manifest()
        if self.manifest and not _is_whole(self.manifest):
            raise InputError(
                f"{self.path / self.manifest_name} is damaged: it no longer describes the places "
                "and shards. Record them again, in a new folder."
            )
        return self

    @property
    def shards(self) -> list[dict[str, Any]]:
        return self.manifest["shards"]

    @property
    def n_prompts(self) -> int:
        return sum(shard["n_prompts"] for shard in self.shards)

    @property
    def n_rows(self) -> int:
        return sum(shard["n_rows"] for shard in self.shards)

    def begin(self, widths: dict[str, int], attrs: dict[str, Any], custom_code: bool) -> None:
        """Start a recording, or check that the folder's is the one being asked for."""
        if not self.manifest.get("shards"):
            empty = {"shards": [], "finished": False, "custom_code": custom_code}
            self.write_manifest({"widths": widths, "attrs": attrs} | empty)
            self.opened()
        ignored = {"settings": 0, "versions": 0}
        self.check_same(*(x | x["settings"] | ignored for x in (self.manifest["attrs"], attrs)))
        self.manifest["custom_code"] = custom_code or self.manifest.get("custom_code", True)

    def check_space(self, n_rows: int) -> None:
        needed = 4 * n_rows * sum(self.manifest["widths"].values())
        if needed > (free := shutil.disk_usage(self.path).free):
            raise InputError(
                f"{n_rows:,} more rows need {needed / 1e9:.3g} GB, and the disk of {self.path} has "
                f"{free / 1e9:.3g} GB free. Make room, or record fewer positions or places."
            )

    def holds(self, number: int) -> bool:
        return number < len(self.shards) and all(
            path.is_file() for path in (self._tensors(number), self._index(number))
        )

    def write(self, number: int, recorded: Activations, first_prompt: int, digest: str) -> None:
        """Add the next shard, or replace one. `digest` stands for its prompts."""
        tensors, index = {label: recorded[label] for label in recorded.places}, recorded.index
        index["prompt_index"] += first_prompt
        index.attrs = {}
        with replacing(self._tensors(number)) as draft:
            safetensors.torch.save_file(tensors, draft)
        export(index, self._index(number))
        checksums = {label: checksum(rows) for label, rows in tensors.items()}
        checksums["index"] = _index_checksum(index)
        counts = {"n_prompts": recorded._n_prompts, "n_rows": len(index)}
        self.shards[number : number + 1] = [{"prompts": digest, **counts, "checksums": checksums}]
        self.write_manifest(self.manifest)

    def finish(self) -> None:
        if not self.manifest["finished"]:
            self.manifest["finished"] = True
            self.write_manifest(self.manifest)

    def index(self, number: int) -> pd.DataFrame:
        path = self._index(number)
        index = read_table(path)
        if _index_checksum(index) != self.shards[number]["checksums"]["index"]:
            raise _damaged(path)
        return index

    def rows(self, number: int, label: str) -> Rows:
        path = self._tensors(number)
        try:
            with safetensors.safe_open(path, "pt") as file:
                rows = file.get_tensor(label)
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot read {path}: {first_line(error)}") from error
        if checksum(rows) != self.shards[number]["checksums"][label]:
            raise _damaged(path)
        return rows

    def _tensors(self, number: int) -> Path:
        return self.path / "shards" / f"{number:05d}.safetensors"

    def _index(self, number: int) -> Path:
        return self.path / "index" / f"{number:05d}.parquet"


class StoredActivations(Activations):
    """Activations that stay on disk until they are asked for."""

    def __init__(self, folder: ActivationFolder) -> None:
        super().__init__(list(folder.manifest["widths"]))
        self._folder, self._n_rows = folder, folder.n_rows
        self._attrs = folder.manifest["attrs"]

    @property
    def index(self) -> pd.DataFrame:
        parts = [self._folder.index(number) for number in range(len(self._folder.shards))]
        empty = pd.DataFrame(columns=["prompt_index", "position", "token", "token_id"])
        return make_table(pd.concat(parts or [empty], ignore_index=True), self._attrs)

    def __getitem__(self, place: PlaceLike) -> Rows:
        folder, label = self._folder, self._label(place)
        size = (folder.n_rows, folder.manifest["widths"][label])
        if 4 * size[0] * size[1] > (free := psutil.virtual_memory().available):
            raise InputError(
                f"{label} is {4 * size[0] * size[1] / 1e9:.3g} GB, and {free / 1e9:.3g} GB of "
                f"memory is free. Go through it with .batches({label!r})."
            )
        rows = torch.empty(size)
        for number, part in enumerate(rows.split([shard["n_rows"] for shard in folder.shards])):
            part.copy_(folder.rows(number, label))
        return rows

    def batches(self, place: PlaceLike) -> Iterator[tuple[pd.DataFrame, Rows]]:
        label = self._label(place)
        for number in range(len(self._folder.shards)):
            yield self._folder.index(number), self._folder.rows(number, label)

    def _start(self, *arguments: object) -> None:
        raise InputError("These activations are a folder's. To record more, make a cp.Activations.")


def checksum(tensor: torch.Tensor, so_far: int = 0) -> int:
    return zlib.crc32(
        tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, so_far
    )


def _is_whole(manifest: dict[str, Any]) -> bool:
    widths, shards = manifest["widths"], manifest["shards"]
    try:
        counts = [*widths.values(), *(x[key] for x in shards for key in ("n_prompts", "n_rows"))]
        counts += [x["checksums"][key] for x in shards for key in (*widths, "index")]
        return (
            bool(widths)
            and all(map(as_place, widths))
            and all(is_integer(count) and count >= 0 for count in counts)
            and all(isinstance(shard["prompts"], str) for shard in shards)
            and isinstance(manifest["attrs"]["settings"], dict)
        )
    except (KeyError, TypeError):
        return False


def _index_checksum(index: pd.DataFrame) -> int:
    numbers = index.reindex(columns=["prompt_index", "position", "token_id"], fill_value=-1)
    return checksum(torch.tensor(numbers.to_numpy("int64")))


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged. Delete it, and the same call of cp.record writes it again."
    )
