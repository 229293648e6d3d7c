"""Finding the files that a name or path stands for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from circuit_probe.errors import (
    InputError,
    UnsupportedModelError,
    check_integer,
    first_line,
    nearest,
)
from circuit_probe.inputs.files.atomic import user_path
from circuit_probe.inputs.files.text import read_json_object
from circuit_probe.models import toys
from circuit_probe.models.loading import classic, fetching
from circuit_probe.models.loading.state_files import WEIGHT_SUFFIXES

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

_BUNDLED = (toys.WIRED, *toys.TRAINED)
_WELL_KNOWN = (
    *("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "distilgpt2", "HuggingFaceTB/SmolLM2-135M"),
    *(f"EleutherAI/pythia-{size}" for size in ("14m", "70m", "160m", "410m", "1b")),
)
"""Offered as corrections of a mistyped name."""
_BESIDE_WEIGHTS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model"),
    *("vocab.json", "merges.txt", "token_frequencies.json"),
)
_NOT_WEIGHTS = re.compile(r"optim|schedul|scaler|rng_state|training_args")
_STEP = re.compile(
    r"(?:^|/)checkpoints/[^/.][^/]*_(\d+)\.(?:pth|pt|safetensors)$|^checkpoint-(\d+)$"
)
_NOT_MODELS = {
    **dict.fromkeys((".csv", ".tsv", ".parquet", ".jsonl"), "cp.read_table opens a table"),
    ".json": "cp.read_circuit opens a circuit or another result, and cp.read_task a task",
    "activations.json": "cp.read_activations opens a folder of activations",
    "cfg.json": "cp.with_features(model, {place: folder}) opens a dictionary",
    CONFIG: "Pass its folder, for the model that it describes",
    ADAPTER_CONFIG: "Pass its folder, for the adapter that it describes",
}
"""By a file's name or ending, what to do with it instead."""


@dataclass
class Source:
    """Where a model's files are, on disk or in the hub's cache."""

    name: str
    config: Path | None = None
    weights: Path | None = None
    """An attention-only checkpoint. `None` for a transformers model, which finds its own."""
    step: int | None = None
    revision: str | None = None
    commit: str | None = None
    """Set for a model on the hub."""
    whole_folder: bool = False
    """Whether the user named a folder or a repository, and not one file in it."""
    folder: Path | None = None
    """Where the tokenizer is, unless transformers fetches it."""
    base: Source | None = None
    """For a PEFT adapter, the model that it changes."""

    @property
    def label(self) -> str | None:
        parts = [self.commit, None if self.step is None else f"step{self.step}"]
        return "/".join(filter(None, parts)) or None


def find_source(source: object, step: int | None, revision: str | None) -> Source:
    if not isinstance(source, str | os.PathLike):
        raise UnsupportedModelError(
            f"A {type(source).__name__} is not a model. Pass a live model, a name or a path."
        )
    step = None if step is None else check_integer("step", step, low=0)
    name, path = os.fspath(source), user_path(source)
    if source in toys.TRAINED:
        refuse_options(name, {"step": step, "revision": revision})
        return _in_folder(name, toys.DATA / name, None)
    if not name:
        raise InputError("The model's name is empty.")
    if not path.exists():
        is_file = path.suffix in (*WEIGHT_SUFFIXES, *_NOT_MODELS)
        if is_file or name.startswith((".", "/", "~")) or not isinstance(source, str):
            raise InputError(
                f"There is no file or folder {name}.{nearest(name, _neighbours(path))}"
            )
        return _on_hub(name, step, revision)
    if revision is not None:
        raise InputError(f"revision= applies to hub models, and {name} is local. Leave it out.")
    if path.is_dir():
        return _in_folder(name, path, step)
    if step is not None:
        raise InputError(f"step= needs a folder of checkpoints, and {name} is one file.")
    folder = path.parent.parent if path.parent.name == "checkpoints" else path.parent
    config = _existing(folder / CONFIG)
    if advice := _NOT_MODELS.get(path.name) or _NOT_MODELS.get(path.suffix.lower()):
        raise InputError(f"{name} is not a model, which is what cp.load opens. {advice}.")
    own_file = path.name in ("model.safetensors", "pytorch_model.bin")
    if own_file and config is not None and _is_transformers(config):
        raise InputError(f"{name} is one file of a transformers model. Pass its folder, {folder}.")
    return Source(name, config, path, folder=folder)


def refuse_options(what: str, options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name}= does not apply to {what}. Leave it out.")


def local_steps(source: str | os.PathLike[str]) -> list[int]:
    """The steps of a training folder's checkpoints; none for anything else."""
    path = user_path(source)
    files = _local_files(path) if path.is_dir() else []
    return list(_steps(files, str(source)))


def _in_folder(name: str, path: Path, step: int | None) -> Source:
    config, files = _existing(path / CONFIG), _local_files(path)
    for file, sign in (("activations.json", ""), ("cfg.json", "sae")):
        if config is None and file in files and any(each.startswith(sign) for each in files):
            raise InputError(f"{name} is not a model. {_NOT_MODELS[file]}.")
    steps = _steps(files, name)
    if step in steps and (path / steps[step]).is_dir():
        found = _in_folder(str(path / steps[step]), path / steps[step], None)
        # The Trainer saves a tokenizer with each checkpoint only if it was given one.
        has_own = any((path / steps[step] / file).exists() for file in _BESIDE_WEIGHTS)
        folder = found.folder if has_own else path
        return replace(found, config=found.config or config, step=step, folder=folder)
    whole = config is not None and _is_transformers(config)
    has_weights = any(file.startswith(("model", "pytorch_model")) for file in files)
    adapter = (path / ADAPTER_CONFIG).is_file() and not (whole and has_weights)
    if (whole or adapter) and not (steps and step is not None):
        if step is not None:
            raise InputError(f"{name} is one transformers model, with no steps. Leave step= out.")
        if adapter:
            return _with_base(Source(str(path), path / ADAPTER_CONFIG, folder=path))
        if has_weights or not steps:
            return Source(str(path), config, folder=path)
    weights = _choose_weights(files, step, name)
    return Source(name, config, path / weights, step, whole_folder=True, folder=path)


def _on_hub(name: str, step: int | None, revision: str | None) -> Source:
    toy = classic.repository_of(name)
    repository = toy or name
    if step is not None and revision is None and toy is None:
        try:
            return _on_hub(name, None, f"step{step}")
        except InputError:
            if _is_transformers(_hub_config(name, repository, None)):
                raise
    config = _hub_config(name, repository, revision)
    found = Source(name, config, revision=revision, commit=config.parent.name)
    adapter = config.name == ADAPTER_CONFIG
    if step is not None and (adapter or _is_transformers(config)):
        raise InputError(f"step={step} means the revision step{step}. Give one or the other.")
    if _is_transformers(config):
        return found
    files = fetching.list_files(repository, revision, config.parent)
    if adapter:
        wanted = [file for file in files if file.startswith("adapter_model.")]
    else:
        candidates = [file for file in files if toy is None or file.endswith(".pth")]
        wanted = [_choose_weights(candidates, step, name)]
    for filename in (*wanted, *(file for file in files if file in _BESIDE_WEIGHTS)):
        with fetching.explained(f"{filename} of {repository}"):
            fetching.download(repository, filename, revision)
    found = replace(found, folder=config.parent)
    if adapter:
        return _with_base(found)
    return replace(found, weights=config.parent / wanted[0], step=step, whole_folder=True)


def _hub_config(name: str, repository: str, revision: str | None) -> Path:
    errors = []
    for filename in (CONFIG, ADAPTER_CONFIG):
        try:
            return fetching.download(repository, filename, revision)
        except Exception as error:  # Each version of the hub's client has its own types.
            if cause := fetching.refusal(error):
                raise InputError(f"Cannot load {repository}: {cause}") from error
            errors.append(error)
    known = [*_BUNDLED, *classic.REPOSITORIES, *_WELL_KNOWN, *fetching.cached_names()]
    hint = "" if name in known else nearest(name, [*known, *_neighbours(Path(name))])
    at = f" at revision {revision}" if revision else ""
    raise InputError(
        f"{name!r} is no file, folder or bundled model ({', '.join(_BUNDLED)}), and {repository}"
        f"{at} cannot be fetched from Hugging Face: {first_line(errors[0])}{hint}"
    ) from errors[0]


def _with_base(adapter: Source) -> Source:
    assert adapter.config is not None
    fields = read_json_object(adapter.config)
    name = fields.get("base_model_name_or_path")
    advice = f"Set base_model_name_or_path in {adapter.config} to the model that it was trained on."
    if not isinstance(name, str) or not name or (user_path(name) / ADAPTER_CONFIG).exists():
        raise InputError(f"The adapter {adapter.name} names no whole base model. {advice}")
    try:
        base = find_source(name, None, None if user_path(name).exists() else fields.get("revision"))
    except InputError as error:
        raise InputError(f"The adapter {adapter.name} needs its base. {error} {advice}") from error
    if base.weights is not None:
        raise InputError(f"The base of {adapter.name}, {name}, is no transformers model. {advice}")
    return replace(adapter, base=base)


def _steps(names: list[str], source: str) -> dict[int, str]:
    """The files `checkpoints/*_N.*` and the Trainer's folders `checkpoint-N`, by step."""
    steps: dict[int, str] = {}
    for name in sorted(names):
        match = _STEP.search(name)
        if match and steps.setdefault(step := int(match[1] or match[2]), name) != name:
            raise InputError(
                f"{source} has two checkpoints of step {step}: {steps[step]} and {name}. Move one "
                "away."
            )
    return dict(sorted(steps.items()))


def _choose_weights(names: list[str], step: int | None, source: str) -> str:
    """Of a folder's files, the one that holds this step's weights, or the final ones."""
    steps = _steps(names, source)
    listed = list(map(str, steps))
    listed = listed if len(listed) <= 12 else [*listed[:6], "…", *listed[-5:]]
    hint = f"Its steps are {', '.join(listed)}." if steps else "It has no checkpoints."
    if step is not None:
        if step not in steps:
            raise InputError(f"{source} has no checkpoint of step {step}. {hint}")
        return steps[step]
    top = [name for name in names if "/" not in name and name.endswith(WEIGHT_SUFFIXES)]
    top = [name for name in top if not _NOT_WEIGHTS.match(name)]
    top = top or [name for name in names if name.endswith("final.pth")]
    final = [name for name in top if name.endswith("final.pth") or name == "model.safetensors"]
    if len(final or top) > 1:
        raise InputError(f"{source} has several weight files, {final or top}. Pass one of them.")
    if not top:
        raise InputError(
            f"{source} has no final weights (model.safetensors or *final.pth). {hint}"
            + (" Pass step=." if steps else "")
        )
    return (final or top)[0]


def _is_transformers(config: Path) -> bool:
    return "model_type" in read_json_object(config)


def _existing(path: Path) -> Path | None:
    return path if path.is_file() else None


def _neighbours(path: Path) -> list[str]:
    return [str(other) for other in path.parent.glob("[!.]*")]


def _local_files(folder: Path) -> list[str]:
    paths = (*folder.glob("[!.]*"), *folder.glob("checkpoints/[!.]*"))
    return [path.relative_to(folder).as_posix() for path in paths]
