"""From a name or path to a model, and back to a folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from circuit_probe.argument_types import DtypeLike, TokenizerLike
from circuit_probe.errors import InputError, UnsupportedModelError, first_line, known_options
from circuit_probe.inputs.files.atomic import PathLike, user_path, visible_files
from circuit_probe.models import toys
from circuit_probe.models.adapters.plain import NamedParts
from circuit_probe.models.adapters.selection import adapter_for, is_live
from circuit_probe.models.dictionaries.dictionary import ModelWithFeatures
from circuit_probe.models.hooks.precision import parse_dtype
from circuit_probe.models.loading import hub, peft_folders, saved
from circuit_probe.models.loading.checkpoints import open_checkpoint
from circuit_probe.models.loading.hub import DeviceMap
from circuit_probe.models.loading.sources import Source, find_source, refuse_options
from circuit_probe.models.loading.state_files import read_tensors
from circuit_probe.models.toys.transformer import AttentionOnlyTransformer
from circuit_probe.models.toys.wired import build_wired
from circuit_probe.progress import never_silent

ModelSource = (
    str | os.PathLike[str] | Mapping[str, Any] | torch.nn.Module | NamedParts | ModelWithFeatures
)
"""A name, a path, a state dict, or a model that is already in memory."""


@known_options
@never_silent("load")
def load(
    source: ModelSource,
    *,
    config: object = None,
    tokenizer: TokenizerLike | None = None,
    step: int | None = None,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: DtypeLike = "float32",
    device_map: DeviceMap | None = None,
) -> Any:
    """Load a model by its name or from its files. Code in a file is never run.

    Args:
        source: A bundled toy such as `"toy-2l"`; the name or folder of a Hugging Face model or PEFT
            adapter; one of TransformerLens's attention-only toys; or an attention-only checkpoint,
            as a folder, a file or a state dict. A live model comes back untouched.
        config: For a state dict with no config: `HookedTransformerConfig`'s fields, as a dict, an
            object or a JSON file.
        tokenizer: A tokenizer, or its name or folder, to use instead of the model's own.
        step: Which checkpoint of a training run to load.
        revision: A branch, tag or commit on the hub.
        device: Where to put the weights: the CPU if left out. `"auto"` uses any accelerator, and
            spreads a transformers model over all the GPUs, then the CPU, then the disk.
        dtype: The type to store the weights in. `"auto"` keeps the type that they were saved in.
            Analyses compute in float32 either way.
        device_map: Instead of `device`, for a transformers model: accelerate's map from module
            names to devices, or one of its strategies, such as `"balanced"`.

    Returns:
        The model, in eval mode: a plain transformers model, or for a toy an attention-only one with
            `HookedTransformer`'s hooks and weights.

    Example:
        >>> model = cp.load("toy-2l")
        >>> model.cfg.n_layers, model.cfg.n_heads
        (2, 8)
    """
    options = {"config": config, "step": step, "revision": revision, "device_map": device_map}
    if is_live(source):
        refuse_options("a live model, which comes back untouched", options)
        adapter_for(source)
        return source
    if device is not None and device_map is not None:
        raise InputError("device= and device_map= both say where the model goes. Give only one.")
    stored_as, place = None if dtype == "auto" else parse_dtype(dtype), parse_device(device)
    tokenizer = hub.as_tokenizer(tokenizer)
    if isinstance(source, Mapping):
        refuse_options("a state dict", options | {"config": None})
        model = open_checkpoint(source, Source("the state dict"), config, tokenizer)
    elif source == toys.WIRED:
        refuse_options(toys.WIRED, options)
        model = build_wired()
        model.tokenizer = model.tokenizer if tokenizer is None else tokenizer
    else:
        found = find_source(source, step, revision)
        if found.weights is None:
            refuse_options("a transformers model", {"config": config})
            if device is not None:
                device_map = "auto" if device == "auto" else {"": place}
            return _transformers_model(found, tokenizer, stored_as, device_map).eval()
        refuse_options("an attention-only model, which takes device=", {"device_map": device_map})
        model = open_checkpoint(read_tensors(found.weights), found, config, tokenizer)
    return model.to(place, stored_as or model.W_E.dtype).eval()


def save(model: ModelSource, folder: PathLike) -> None:
    """Save an attention-only model in a folder that `cp.load` opens.

    Args:
        model: A toy, an attention-only `HookedTransformer`, or whatever `cp.load` turns into one.
        folder: Where to write its config and weights, with its tokenizer and token frequencies if
            it has them. A folder that holds another kind of model is refused.

    Example:
        >>> cp.save("wired-2l", "my-model")
        >>> cp.load("my-model").cfg.n_layers
        2
    """
    toy = load(model.original if isinstance(model, ModelWithFeatures) else model)
    if not isinstance(toy, AttentionOnlyTransformer):
        if not getattr(getattr(toy, "cfg", None), "attn_only", False):
            raise UnsupportedModelError(
                f"Only attention-only models can be saved here, not a {type(toy).__name__}. Use "
                "its own library's way, such as save_pretrained."
            )
        toy = load(toy.state_dict(), config=toy.cfg, tokenizer=toy.tokenizer)
    path = user_path(folder)
    if path.is_dir() and not saved.is_ours(path):
        ours = {saved.CONFIG, saved.WEIGHTS, saved.TOKENIZER, saved.FREQUENCIES}
        if clashes := [file.name for file in visible_files(path) if file.name in ours]:
            raise InputError(f"{folder} holds another model's {clashes[0]}. Choose another folder.")
    if (path / "checkpoints").is_dir():
        raise InputError(f"{folder} holds a training run. Choose another folder.")
    saved.write_folder(toy, path)


def parse_device(device: str | torch.device | None) -> torch.device:
    """`"auto"` is the accelerator if there is one, and `None` is the CPU."""
    if device == "auto":
        device = (
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        )
    try:
        found = torch.empty(0, device="cpu" if device in (None, "") else device).device
    except (RuntimeError, AssertionError, TypeError, ImportError, ValueError) as error:
        raise InputError(f"Cannot use the device {device!r}: {first_line(error)}") from error
    if found.type == "meta":
        raise InputError("The device 'meta' holds no numbers. Use one such as cpu or cuda.")
    return found


def _transformers_model(
    source: Source, tokenizer: Any, dtype: torch.dtype | None, device_map: DeviceMap | None
) -> Any:
    assert source.config is not None
    if tokenizer is None and source.folder is not None:
        tokenizer = hub.optional_tokenizer(str(source.folder))
    if source.base is not None:
        peft_folders.import_peft(source.name)
        base = _transformers_model(source.base, tokenizer, dtype, device_map)
        tokenizer = hub.tokenizer_of(base)
        model = peft_folders.merge_adapter(base, source.config.parent, source.name)
    else:
        model = hub.load_model(source, dtype, device_map)
        if tokenizer is None and source.folder is None:
            tokenizer = hub.optional_tokenizer(source.name, source.revision)
    hub.remember(model, tokenizer, source.label)
    return model
