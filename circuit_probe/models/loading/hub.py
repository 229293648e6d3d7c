"""Hugging Face models and tokenizers, by name or folder. Code in a repository is never run."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
import transformers
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from torch import Tensor

from circuit_probe.argument_types import TokenizerLike
from circuit_probe.errors import InputError, is_integer, warn
from circuit_probe.inputs.files.atomic import user_path
from circuit_probe.inputs.files.text import read_json_object
from circuit_probe.models.adapters.huggingface import check_causal
from circuit_probe.models.loading.fetching import check_access, explained
from circuit_probe.models.loading.sources import Source
from circuit_probe.models.loading.state_files import unwrapped_state
from circuit_probe.progress import track

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

MAX_LAYERS = 2048
"""Far past any real model. Building a config that asks for more could take hours."""
_COMPARED_ROWS = 4
"""Training changes every row of a matrix, so a few tell one checkpoint from another."""

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")

# Kept beside the model and not on it, so that a user's model gains no attribute.
_tokenizers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_revisions: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()

DeviceMap = str | Mapping[str, int | str | torch.device]
"""A device for each module, by name, or one of accelerate's strategies for choosing them."""


def _check_size(config: Path, *, local: bool) -> None:
    """Refuse a config that asks for far more than its files hold, before anything is built."""
    fields = read_json_object(config)
    fields |= fields.get("text_config") or {}

    def size(*names: str) -> tuple[str, int]:
        found = [(name, fields[name]) for name in names if is_integer(fields.get(name))]
        return found[0] if found else (names[0], 0)

    layers_name, layers = size("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    width_name, width = size("hidden_size", "n_embd", "n_embed", "d_model")
    if layers > MAX_LAYERS:
        raise InputError(f"{config} has {layers_name}={layers}, and the limit is {MAX_LAYERS}.")
    mlp_name, mlp = size("intermediate_size", "n_inner", "ffn_dim")
    at_least = width * (layers * max(width, mlp) + size("vocab_size")[1])
    files = [path for path in config.parent.iterdir() if path.suffix in (".safetensors", ".bin")]
    # Even at four bits each, the files hold at most two parameters a byte.
    if local and files and at_least > 2 * sum(path.stat().st_size for path in files):
        raise InputError(
            f"{config} ({layers_name}={layers}, {width_name}={width}, {mlp_name}, vocab_size) asks "
            f"for over {at_least:,} parameters, which {', '.join(path.name for path in files)} "
            "cannot hold. Is the config wrong, or a file cut short?"
        )


def load_model(
    source: Source, dtype: torch.dtype | None, device_map: DeviceMap | None
) -> PreTrainedModel:
    """A `dtype` of `None` keeps the type that the weights were saved in."""
    assert source.config is not None
    _check_size(source.config, local=source.commit is None)
    name, which = source.name, {"revision": source.revision, "trust_remote_code": False}
    with explained(f"the config of {name}"):
        config = transformers.AutoConfig.from_pretrained(name, **which)
    check_causal(config, name)
    try:
        return _read_model(name, config, dtype, device_map, **which)
    except InputError:
        check_access(name, "model.safetensors", source.revision)
        if not (state := unwrapped_state(Path(name))):
            raise
    model = _read_model(name, config, dtype, device_map, state_dict=state)
    model.name_or_path = model.config.name_or_path = name
    return model


def _read_model(
    source: str, config: PretrainedConfig, dtype: object, device_map: Any, **options: Any
) -> PreTrainedModel:
    # accelerate needs a folder for the weights that it sends to the disk.
    may_spill = isinstance(device_map, str) or "disk" in dict(device_map or {}).values()
    spill = TemporaryDirectory(prefix="circuit-probe-") if may_spill else None
    old = int(transformers.__version__.split(".")[0]) < 5
    with explained(f"the weights of {source}"), torch.random.fork_rng(devices=[]), _with_our_bar():
        kind = transformers.AutoModelForCausalLM
        if "state_dict" in options:
            kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model, report = kind.from_pretrained(
            None if "state_dict" in options else source,
            config=config,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            # The fused kernel has no soft cap, and would drop it or fail.
            attn_implementation="eager" if getattr(config, "attn_logit_softcapping", 0) else None,
            **{"torch_dtype" if old else "dtype": dtype or "auto"},
            device_map=device_map,
            offload_folder=spill and spill.name,
            **options,
        )
    if spill is not None:
        weakref.finalize(model, spill.cleanup)
    # transformers fills these with random numbers and carries on.
    misshapen = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    for fault, keys in (("the wrong shape for", misshapen), ("no", report["missing_keys"])):
        if keys:
            raise InputError(
                f"The checkpoint {source} has {fault} tensor {min(keys)} ({len(keys)} in all). "
                "Its weights do not match its config.json."
            )
    return model


def remember(network: PreTrainedModel, tokenizer: Any, revision: str | None) -> None:
    _tokenizers[network], _revisions[network] = tokenizer, revision


def revision_of(network: PreTrainedModel) -> str | None:
    """The commit that a model was loaded from. Before version 5, transformers recorded it."""
    if network not in _revisions:
        recorded = getattr(network.config, "_commit_hash", None)
        _revisions[network] = recorded or _cached_commit(network)
    return _revisions[network]


def as_tokenizer(
    given: TokenizerLike | None, revision: str | None = None
) -> PreTrainedTokenizerBase | None:
    """A tokenizer object, from one, or from a name or folder."""
    if isinstance(given, str | os.PathLike):
        given = user_path(given) if os.fspath(given).startswith("~") else given
        if _lacks_tokenizer(Path(given)):
            raise InputError(f"The folder {given} holds no tokenizer.")
        with explained(f"the tokenizer {given}"):
            if file := _lone_file(Path(given)):
                return transformers.PreTrainedTokenizerFast(tokenizer_file=str(file))
            return transformers.AutoTokenizer.from_pretrained(
                os.fspath(given), revision=revision, trust_remote_code=False
            )
    if type(given).__module__ == "tokenizers":
        return transformers.PreTrainedTokenizerFast(tokenizer_object=given)
    if given is not None and not hasattr(given, "all_special_ids"):
        raise InputError(
            f"tokenizer is a {type(given).__name__}, but must be a transformers tokenizer, or its "
            "name or folder."
        )
    return given


def _lone_file(path: Path) -> Path | None:
    """A tokenizer.json with no config to name its class, as the tokenizers library saves one."""
    if not path.is_dir():
        return path if path.is_file() else None
    config = path / "config.json"
    named = (path / "tokenizer_config.json").exists() or (
        config.exists() and "model_type" in read_json_object(config)
    )
    return None if named else _lone_file(path / "tokenizer.json")


def _lacks_tokenizer(folder: Path) -> bool:
    # Given a folder without one, transformers makes up an empty tokenizer.
    return folder.is_dir() and not any((folder / name).exists() for name in _TOKENIZER_FILES)


def optional_tokenizer(source: str, revision: str | None = None) -> PreTrainedTokenizerBase | None:
    """The tokenizer under this name, or `None`, with a warning if it could not be fetched."""
    if not source or _lacks_tokenizer(Path(source)):
        return None
    try:
        tokenizer = as_tokenizer(source, revision)
        if tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids):
            return tokenizer
        check_access(source, "tokenizer.json", revision)
    except InputError as error:
        warn(f"{error} Going on without: only ids can be scored, and any id may be drawn.")
    return None


def tokenizer_of(network: PreTrainedModel) -> PreTrainedTokenizerBase | None:
    """The tokenizer that a model was loaded with, or else the one under its name."""
    if network not in _tokenizers:
        name = network.config.name_or_path
        found, rows = optional_tokenizer(name), len(network.get_input_embeddings().weight)
        if found is not None and found.vocab_size > rows:
            # A model built from another's config keeps that one's name.
            warn(f"The tokenizer of {name} has more than this model's {rows} ids. Pass tokenizer=.")
            found = None
        _tokenizers[network] = found
    return _tokenizers[network]


@contextmanager
def _with_our_bar() -> Iterator[None]:
    """transformers' bar for reading weights shows at once, and fills logs with carriage returns."""

    def bar(default: Any, args: Any, kwargs: Any) -> Any:
        is_ours = kwargs.get("desc") == "Loading weights" and len(args) == 1
        return track(list(args[0]), kwargs["desc"]) if is_ours else default(*args, **kwargs)

    set_hook = getattr(transformers.utils.logging, "set_tqdm_hook", lambda hook: None)
    previous = set_hook(bar)
    try:
        yield
    finally:
        set_hook(previous)


def _cached_commit(network: PreTrainedModel) -> str | None:
    """The cached snapshot that holds this model's weights; of several, that of `main`."""
    name = network.config.name_or_path
    if Path(name).exists():  # The empty name of a model built from a config is the working folder.
        return Path(name).name if Path(name).parent.name == "snapshots" else None
    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    snapshots = list(repository.glob("snapshots/*"))
    weights = network.base_model.named_parameters() if snapshots else ()
    matrices = [(key, w) for key, w in weights if w.ndim == 2 and not w.is_meta]
    if not matrices:
        return None
    key, weight = matrices[-1]
    keys = {key, f"{network.base_model_prefix}.{key}"}
    commits = [each.name for each in snapshots if _holds(each, keys, weight)]
    if len(commits) > 1 and (main := repository / "refs" / "main").is_file():
        commits = [each for each in commits if each == main.read_text().strip()]
    return commits[0] if len(commits) == 1 else None


def _holds(snapshot: Path, keys: set[str], weight: Tensor) -> bool:
    live = weight.detach()[:_COMPARED_ROWS].cpu()
    for path in snapshot.glob("*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            for key in keys.intersection(file.keys()):
                return file.get_slice(key)[:_COMPARED_ROWS].to(live.dtype).equal(live)
    return False
