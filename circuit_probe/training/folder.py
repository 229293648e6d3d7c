"""A training run's folder: claiming it, checkpointing into it, and resuming from it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
import torch

from circuit_probe.errors import InputError
from circuit_probe.files.atomic import locked, visible_files, write_bytes, write_text
from circuit_probe.files.export import export, read_table
from circuit_probe.files.text import check_format_version, read_json_object
from circuit_probe.loading import saved
from circuit_probe.loading.checkpoints import read_tensors
from circuit_probe.models.toy.transformer import AttentionOnlyTransformer
from circuit_probe.training.corpus import Corpus
from circuit_probe.training.settings import Settings

FORMAT_VERSION = 1
RUN, LOG, RESUME, SAMPLE = "run.json", "log.csv", "resume.safetensors", "held_out.jsonl"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check_free(self, settings: Settings, corpus: Corpus) -> None:
        """The folder must be new, empty, or this very run's."""
        if (self.path / RUN).is_file():
            found = read_json_object(self.path / RUN)
            check_format_version(self.path / RUN, found.get("format_version"), FORMAT_VERSION)
            changes = [
                f"{name}={found['settings'].get(name)!r}, not {value!r}"
                for name, value in asdict(settings).items()
                if found["settings"].get(name) != value
            ]
            if found["corpus_sha256"] != corpus.digest():
                changes.append("another corpus")
            if changes:
                raise InputError(
                    f"{self.path} holds another run ({'; '.join(changes)}). Choose a new folder, "
                    "or give the same settings to resume it."
                )
        elif self.path.is_dir() and visible_files(self.path):
            raise InputError(f"{self.path} is not empty and is not a training run. Choose another.")

    @contextmanager
    def claimed(self, settings: Settings, corpus: Corpus) -> Iterator[None]:
        with locked(self.path):
            self.check_free(settings, corpus)
            record = {
                "format_version": FORMAT_VERSION,
                "settings": asdict(settings),
                "corpus": corpus.name,
                "corpus_sha256": corpus.digest(),
            }
            if not (self.path / RUN).exists():
                write_text(self.path / RUN, json.dumps(record, indent=2, default=_plain) + "\n")
            yield

    @property
    def finished(self) -> bool:
        return (self.path / saved.WEIGHTS).exists()

    def start(self, model: AttentionOnlyTransformer, held_out: list[str]) -> None:
        saved.write_folder(model, self.path, weights=False)
        export(pd.DataFrame({"prompt": held_out}), self.path / SAMPLE)

    def checkpoint(
        self,
        step: int,
        model: AttentionOnlyTransformer,
        optimizer: torch.optim.Optimizer,
        log: list[dict[str, Any]],
    ) -> None:
        """The resume file goes last, so whatever it refers to is already there."""
        write_bytes(self._weights(step), saved.weight_bytes(model))
        export(pd.DataFrame(log), self.path / LOG)
        state = {"step": torch.tensor(step)}
        for index, slots in optimizer.state_dict()["state"].items():
            state |= {f"{index}.{name}": value.cpu() for name, value in slots.items()}
        write_bytes(self.path / RESUME, safetensors.torch.save(state))

    def resume(
        self, model: AttentionOnlyTransformer, optimizer: torch.optim.Optimizer
    ) -> list[dict[str, Any]]:
        """Restore the last checkpoint, and return the log up to it: empty if there is none."""
        if not (self.path / RESUME).exists():
            return []
        state = read_tensors(self.path / RESUME)
        step = int(state.pop("step"))
        model.load_state_dict(read_tensors(self._weights(step)))
        slots: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in state.items():
            index, name = key.split(".")
            slots.setdefault(int(index), {})[name] = value
        optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
        return [
            row for row in read_table(self.path / LOG).to_dict("records") if row["step"] <= step
        ]

    def finish(self, model: AttentionOnlyTransformer) -> None:
        write_bytes(self.path / saved.WEIGHTS, saved.weight_bytes(model))
        (self.path / RESUME).unlink(missing_ok=True)

    def _weights(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step}.safetensors"


def _plain(number: Any) -> Any:
    return number.item()
