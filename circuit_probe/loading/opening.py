"""From a name or path to a model, and back to a folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from circuit_probe import toys
from circuit_probe.adapters.huggingface import check_causal
from circuit_probe.adapters.selection import adapter_for, is_live
from circuit_probe.errors import (
    InputError,
    UnsupportedModelError,
    check_integer,
    first_line,
    known_options,
)
from circuit_probe.files.atomic import PathLike, user_path, visible_files
from circuit_probe.hooks.precision import parse_dtype
from circuit_probe.loading import hub, peft_folders, saved
from circuit_probe.loading.attention_only import open_checkpoint
from circuit_probe.loading.sources import Source, locate
from circuit_probe.loading.state_files import read_tensors
from circuit_probe.toys.transformer import AttentionOnlyTransformer
from circuit_probe.toys.wired import build_wired


@known_options
def load(
    source: Any,
    *,
    config: Any = None,
    tokenizer: Any = None,
    step: int | None = None,
    revision: str | None = None,
    device: Any = None,
    dtype: Any = "float32",
) -> Any:
    """Load a model in eval mode. Code in a file is never run.

    `source` is a bundled name, a TransformerLens toy name, a checkpoint folder or file, a state
    dict, or the name or folder of a Hugging Face model or PEFT adapter. `config` describes a bare
    state dict, and `step` picks a checkpoint. A live model comes back untouched.
    """
    options = {"config": config, "step": step, "revision": revision}
    if is_live(source):
        _refuse_options("a live model, which comes back untouched", options)
        adapter_for(source)
        return source
    dtype, device = parse_dtype(dtype), parse_device(device)
    tokenizer = hub.as_tokenizer(tokenizer)
    if isinstance(source, Mapping):
        _refuse_options("a state dict", {"step": step, "revision": revision})
        model = open_checkpoint(source, Source("the state dict"), config, tokenizer)
    elif source == toys.WIRED:
        _refuse_options(toys.WIRED, options)
        model = build_wired()
        model.tokenizer = model.tokenizer if tokenizer is None else tokenizer
    else:
        found = find_source(source, step, revision)
        if found.weights is None:
            _refuse_options("a transformers model", {"config": config})
            return _transformers_model(found, tokenizer, dtype).to(device).eval()
        model = open_checkpoint(read_tensors(found.weights), found, config, tokenizer)
    return model.to(device, dtype).eval()


def save(model: Any, folder: PathLike) -> None:
    """Save an attention-only model, with its tokenizer and token frequencies if it has them."""
    model = load(model)
    if not isinstance(model, AttentionOnlyTransformer):
        if not getattr(getattr(model, "cfg", None), "attn_only", False):
            raise UnsupportedModelError(
                f"Only attention-only models can be saved here, not a {type(model).__name__}. Use "
                "its own library's way, such as save_pretrained."
            )
        model = load(model.state_dict(), config=model.cfg, tokenizer=model.tokenizer)
    path = user_path(folder)
    if path.is_dir() and not saved.is_ours(path):
        ours = {saved.CONFIG, saved.WEIGHTS, saved.TOKENIZER, saved.FREQUENCIES}
        if clashes := [file.name for file in visible_files(path) if file.name in ours]:
            raise InputError(f"{folder} holds another model's {clashes[0]}. Choose another folder.")
    if (path / "checkpoints").is_dir():
        raise InputError(f"{folder} holds a training run. Choose another folder.")
    saved.write_folder(model, path)


def find_source(source: Any, step: int | None, revision: str | None) -> Source:
    if not isinstance(source, str | os.PathLike):
        raise UnsupportedModelError(
            f"A {type(source).__name__} is not a model. Pass a live model, a name or a path."
        )
    if step is not None:
        step = check_integer("step", step, low=0)
    if source in toys.TRAINED:
        _refuse_options(source, {"step": step, "revision": revision})
        return locate(str(toys.DATA / source), None, None, name=source)
    return locate(source, step, revision)


def parse_device(device: Any) -> torch.device:
    try:
        found = torch.empty(0, device="cpu" if device in (None, "") else device).device
    except (RuntimeError, AssertionError, TypeError, ImportError, ValueError) as error:
        raise InputError(f"Cannot use the device {device!r}: {first_line(error)}") from error
    if found.type == "meta":
        raise InputError("The device 'meta' holds no numbers. Use one such as cpu or cuda.")
    return found


def _refuse_options(what: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name}= does not apply to {what}. Leave it out.")


def _transformers_model(source: Source, tokenizer: Any, dtype: torch.dtype) -> Any:
    assert source.config is not None
    if tokenizer is None and source.folder is not None:
        tokenizer = hub.optional_tokenizer(str(source.folder))
    if source.base is not None:
        peft_folders.import_peft(source.name)
        base = _transformers_model(source.base, tokenizer, dtype)
        tokenizer = hub.tokenizer_of(base)
        model = peft_folders.merge_adapter(base, source.config.parent, source.name)
    else:
        hub.check_size(source.config, local=source.commit is None)
        config = hub.load_config(source.name, source.revision)
        check_causal(config, source.name)
        model = hub.load_model(source.name, config, source.revision, dtype)
        if tokenizer is None and source.folder is None:
            tokenizer = hub.optional_tokenizer(source.name, source.revision)
    hub.remember_revision(model, source.label)
    hub.remember_tokenizer(model, tokenizer)
    return model
