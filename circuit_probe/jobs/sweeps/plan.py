"""What a sweep has to do: one bundle for each model and step, and one job for each setting."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import user_path
from circuit_probe.inputs.files.text import json_value
from circuit_probe.models import toys
from circuit_probe.models.adapters.selection import adapter_for
from circuit_probe.models.loading.opening import find_source
from circuit_probe.models.loading.sources import Source, local_steps
from circuit_probe.version import __version__

_DESCRIPTIONS = (
    r"config\.json|.*token.*\.(json|model)|vocab\..*|merges\.txt|spiece\.model|chat_template\..*"
)
"""The names of a model's config and tokenizer files. Others in its folder do not change a key."""
_TRANSFORMERS_WEIGHTS = r"|.*\.safetensors|pytorch_model.*|.*\.index\.json|adapter_.*"
"""The same for the weights in a transformers folder."""


@dataclass
class Job:
    seed: int | None
    seq_len: int | None
    key: str
    error: str | None
    result: pd.DataFrame | None = None


@dataclass(eq=False)
class Bundle:
    """All the jobs that share one loading of a model."""

    name: str
    source: Any
    """A name or a path, as a string; or a live model."""
    step: int | None
    loading: dict[str, Any]
    """The options of `cp.load`."""
    options: dict[str, Any]
    """The shared options of `engine/options.py`, apart from each job's seed and length."""
    measured: dict[str, Any]
    """The prompts to score, or a task with a circuit or a way to patch."""
    jobs: list[Job] = field(default_factory=list)
    identity: str | None = None
    """A digest of the model. `None` for a live one, which may have hooks that none could cover."""
    version: str = field(default_factory=lambda: __version__)

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.source, str)

    @property
    def kind(self) -> str:
        return next(name for name in ("circuit", "task", "prompts") if name in self.measured)

    @property
    def results(self) -> list[pd.DataFrame]:
        return [job.result for job in self.jobs if job.result is not None]


def make_bundles(
    models: Any,
    steps: Sequence[int] | None,
    settings: Sequence[tuple[int | None, int | None]],
    loading: dict[str, Any],
    options: dict[str, Any],
    measured: dict[str, Any],
) -> list[Bundle]:
    """A bundle for each model and step, with a job for each `(seed, seq_len)` in `settings`.

    If a model cannot be found, each of its jobs has the cause as its `error`.
    """
    what = measured | ({"task": measured["task"].identity} if "task" in measured else {})
    if (circuit := measured.get("circuit")) is not None:
        what["circuit"] = [
            circuit.edges[["source", "target"]].to_numpy(),
            circuit.groups[["group", "name", "nodes"]].to_numpy(),
        ]
    placement = [loading[name] for name in ("config", "device", "device_map", "dtype")]
    shared = _digest([__version__, options, what, placement])
    bundles = []
    for name, source in _named(models):
        local = isinstance(source, str) and source not in (toys.WIRED, *toys.TRAINED)
        source = portable(source) if local else source
        try:
            found: Sequence[int | None] = steps or (local and local_steps(source)) or [None]
        except InputError:
            found = [None]  # `identify` meets the same fault, and it is recorded there.
        for step in found:
            bundle, error = Bundle(name, source, step, loading, options, measured), None
            try:
                bundle.identity = identify(bundle)
            except (InputError, OSError) as fault:
                error = describe(fault)
            for seed, seq_len in settings:
                key = _digest([shared, bundle.identity or [name, step], seed, seq_len])[:32]
                bundle.jobs.append(Job(seed, seq_len, key, error))
            bundles.append(bundle)
    return bundles


def identify(bundle: Bundle) -> str | None:
    """A digest of the weights, the config and the tokenizer, whatever they are called."""
    if bundle.in_memory:
        return None
    parts, revision = [_tokenizer_identity(bundle.loading["tokenizer"])], bundle.loading["revision"]
    if bundle.source == toys.WIRED:
        return _digest([*parts, bundle.source, bundle.step, revision])
    return _digest([*parts, *_contents(find_source(bundle.source, bundle.step, revision))])


def _contents(source: Source) -> list[Any]:
    """What identifies these files: a hub commit, or their digests. An adapter includes its base."""
    base = [] if source.base is None else _contents(source.base)
    if source.commit is not None:
        return [source.name, source.commit, source.step, *base]
    names = _DESCRIPTIONS + (_TRANSFORMERS_WEIGHTS if source.weights is None else "")
    beside_config = source.config and _files_digest(source.config.parent, names)
    return [_files_digest(source.weights), beside_config, _files_digest(source.folder), *base]


def portable(given: Any) -> Any:
    """A model or a tokenizer, with a path made absolute, since workers start in other folders."""
    is_path = isinstance(given, str | os.PathLike) and user_path(given).exists()
    return str(user_path(given).resolve()) if is_path else given


def describe(error: BaseException) -> str:
    """An error as one line of `failures.csv`."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _named(models: Any) -> Iterator[tuple[str, Any]]:
    """Each model with a name of its own for the table. A path that is given twice counts once."""
    several = isinstance(models, list | tuple | Iterator) or hasattr(models, "tolist")
    if isinstance(models, Mapping):
        pairs = [(str(name), model) for name, model in models.items()]
    else:
        pairs = [("", model) for model in (models if several else [models])]
    if not pairs:
        raise InputError("There are no models to sweep. Name at least one.")
    seen: Counter[str] = Counter()
    paths = set()
    for name, model in pairs:
        if isinstance(model, str | os.PathLike):
            name = name or os.fspath(model)
            model = model if isinstance(model, str) else os.path.abspath(user_path(model))
            if name in paths:
                continue
            paths.add(name)
        else:
            name = name or adapter_for(model).name
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} ({seen[name]})", model


def _tokenizer_identity(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str):
        return _files_digest(Path(tokenizer)) or tokenizer
    if tokenizer is None:
        return None
    if hasattr(tokenizer, "backend_tokenizer"):
        # Padding and truncation are left over from its last call.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": 0, "truncation": 0}
    else:
        # What it puts before a text is no part of its vocabulary.
        rules = [sorted(tokenizer.get_vocab().items()), tokenizer("a")["input_ids"]]
    return [rules, tokenizer.special_tokens_map, getattr(tokenizer, "chat_template", None)]


def _files_digest(path: Path | None, names: str = _DESCRIPTIONS) -> Any:
    """Of a file, or of those in a folder that have such names. `None` if there is neither."""
    if path is None or not path.exists():
        return None
    if path.is_dir():
        files = [file for file in path.iterdir() if re.fullmatch(names, file.name)]
        return {file.name: _files_digest(file) for file in files}
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(
        json.dumps(value, sort_keys=True, default=json_value).encode()
    ).hexdigest()
