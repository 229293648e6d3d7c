"""A training run's folder: claiming it, checkpointing into it, and resuming from it."""

from __future__ import annotations

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import safetensors.torch
import torch

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import check_writable, write_bytes
from circuit_probe.inputs.files.export import export, read_table
from circuit_probe.inputs.files.folders import ResumableFolder
from circuit_probe.jobs.training.corpus import Corpus
from circuit_probe.jobs.training.recipe import Settings
from circuit_probe.models.loading import saved
from circuit_probe.models.loading.sources import local_steps
from circuit_probe.models.loading.state_files import read_tensors
from circuit_probe.models.toys.transformer import AttentionOnlyTransformer

LOG, RESUME, SAMPLE = "log.csv", "resume.safetensors", "held_out.jsonl"
LOG_COLUMNS = ("step", "loss", "previous_token", "induction", "in_context_score")


class RunFolder(ResumableFolder):
    kind, manifest_name, format_version = "training run", "run.json", 1
    required: ClassVar = {"settings": dict}

    def check_run(self, settings: Settings, corpus: Corpus) -> None:
        """The folder must be new, empty, this very run's, or that of one that learned nothing."""
        self.check_free()
        if (stored := self.read_manifest()) and self._has_progress():
            self.check_same(stored["settings"], asdict(settings))
            if stored.get("corpus_sha256") != corpus.digest():
                raise self.mismatch("another corpus")
        if not self.finished:
            check_writable(self.path / self.manifest_name)

    def begin(self, settings: Settings, corpus: Corpus) -> None:
        """Record the run's settings, once the folder is claimed."""
        self.check_run(settings, corpus)
        if not self._has_progress():
            (self.path / RESUME).unlink(missing_ok=True)
            text = {"corpus": corpus.name, "corpus_sha256": corpus.digest()}
            self.write_manifest({"settings": asdict(settings), **text})

    @property
    def finished(self) -> bool:
        return (self.path / saved.WEIGHTS).exists()

    def checkpoint(
        self,
        step: int,
        model: AttentionOnlyTransformer,
        optimizer: torch.optim.Optimizer,
        log: list[dict[str, Any]],
    ) -> None:
        """The resume file goes last, so whatever it refers to is already there."""
        write_bytes(self.weights(step), saved.weight_bytes(model))
        export(pd.DataFrame(log), self.path / LOG)
        state = {"step": torch.tensor(step)}
        for index, slots in optimizer.state_dict()["state"].items():
            state |= {f"{index}.{name}": value.cpu() for name, value in slots.items()}
        checksum = {"sha256": _digest(state | model.state_dict())}
        write_bytes(self.path / RESUME, safetensors.torch.save(state, checksum))

    def resume(
        self, model: AttentionOnlyTransformer, optimizer: torch.optim.Optimizer
    ) -> int | None:
        """Restore the last checkpoint, and return its step, if there is one."""
        path = self.path / RESUME
        if not path.exists():
            return None
        try:
            state = read_tensors(path)
            step = int(state.get("step", -1))
            weights = read_tensors(self.weights(step))
            with safetensors.safe_open(path, "pt") as file:
                checksum = (file.metadata() or {}).get("sha256")
            if checksum not in (None, _digest(state | weights)):
                raise InputError(f"{path} or {self.weights(step)} has changed since it was saved.")
        except InputError as error:
            raise InputError(f"{error} To train again from step 0, delete {path}.") from error
        model.load_state_dict(weights)
        slots: dict[int, dict[str, torch.Tensor]] = {}
        for key in state.keys() - {"step"}:
            index, name = key.split(".")
            slots.setdefault(int(index), {})[name] = state[key]
        optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
        return step

    def logged(self) -> dict[int, dict[str, Any]]:
        """The complete rows of the log, by step. A user may have sorted, cut or emptied it."""
        try:
            log = read_table(self.path / LOG)
        except InputError:
            return {}
        if not all(name in log and log[name].dtype.kind in "if" for name in LOG_COLUMNS):
            return {}
        return {row["step"]: row for row in log.dropna(subset=["step", "loss"]).to_dict("records")}

    def finish(self, model: AttentionOnlyTransformer, log: list[dict[str, Any]]) -> None:
        export(pd.DataFrame(log), self.path / LOG)
        write_bytes(self.path / saved.WEIGHTS, saved.weight_bytes(model))
        (self.path / RESUME).unlink(missing_ok=True)

    def _has_progress(self) -> bool:
        return self.finished or any(local_steps(self.path))

    def weights(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step}.safetensors"


def _digest(tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].cpu().numpy().tobytes())
    return digest.hexdigest()
