"""Putting an attention-only model together: its tensors, its config and its tokenizer."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.inputs.files.text import check_format_version, read_json_object
from circuit_probe.models.loading import classic, hub, saved
from circuit_probe.models.loading.sources import Source
from circuit_probe.models.loading.state_files import config_in, state_in
from circuit_probe.models.toys.config import ModelConfig, merge_fields
from circuit_probe.models.toys.layers import rotary_turn
from circuit_probe.models.toys.transformer import AttentionOnlyTransformer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# TransformerLens saves these too: its buffers, and the norm before an MLP that is not there.
_UNUSED = re.compile(r"blocks\.\d+\.(attn\.(mask|IGNORE|rotary_sin|rotary_cos)|ln2\.[wb])")
_BIASES = (".b_U", ".b_Q", ".b_K", ".b_V", ".b_O")
_MAX_WIDTH = 2**24
"""Far past any real model, so a larger size in a config is a mistake."""


def open_checkpoint(
    content: object, source: Source, config: object, tokenizer: PreTrainedTokenizerBase | None
) -> AttentionOnlyTransformer:
    """Build the model from a weight file's `content`, with any config and tokenizer given."""
    where = str(source.weights or source.name)
    if config is None and source.config is None and config_in(content) is None:
        raise InputError(
            f"No config describes {where}. Pass config= (--config) with HookedTransformerConfig's "
            "fields, normalization_type and positional_embedding_type among them."
        )
    origin = source.config if config is None else config
    fields = {} if origin is None else read_fields(origin)
    if "format_version" in fields:
        check_format_version(source.config or where, fields["format_version"], saved.FORMAT_VERSION)
    try:
        if config is None:
            fields = _stored_fields(fields, config_in(content), source)
        elif "normalization" in fields:
            fields = classic.with_positions(fields)
        cfg = ModelConfig.from_fields(fields)
    except InputError as error:
        named = origin if isinstance(origin, str | Path) else f"The config of {where}"
        raise type(error)(f"{named}: {error}") from error

    model = _build(state_in(content, where), cfg, where)
    if source.folder is not None:
        model.token_frequencies = saved.read_frequencies(source.folder, cfg.d_vocab)
    if tokenizer is None and source.folder is not None:
        tokenizer = saved.read_tokenizer(source.folder, cfg)
    if tokenizer is None and cfg.tokenizer_name:
        tokenizer = hub.optional_tokenizer(cfg.tokenizer_name)
    model.tokenizer = tokenizer
    if source.weights is not None:
        cfg.model_name = source.name
        model.revision = source.label
    return model


def _stored_fields(
    beside: dict[str, Any], inside: dict[str, Any] | None, source: Source
) -> dict[str, Any]:
    """The config, from the file `beside` the weights and from one saved `inside` their file."""
    if source.commit is not None and classic.repository_of(source.name):
        return classic.published_fields(beside)
    fields = beside if inside is None else merge_fields(inside, beside)
    is_classic = source.whole_folder or "normalization" in beside
    if is_classic and source.config is not None and "format_version" not in beside:
        return classic.with_positions(fields)
    return fields


def read_fields(config: object) -> dict[str, Any]:
    """A config given as a dict, an object or the path of a JSON file."""
    if isinstance(config, str | Path):
        return read_json_object(config)
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "__dict__"):
        return dict(config.to_dict() if hasattr(config, "to_dict") else vars(config))
    raise InputError(f"config is {config!r}, but must be a dict, a config object or a JSON path.")


def _build(state: dict[str, Tensor], cfg: ModelConfig, source: str) -> AttentionOnlyTransformer:
    """Every shape is checked against the config before anything is allocated."""
    if any(".mlp." in name for name in state):
        raise UnsupportedModelError(
            f"{source} has MLP weights, and only attention-only checkpoints load here. Load it "
            "with TransformerLens and pass the live model."
        )
    # A model that was trained without one kind of bias has it nowhere. Ours starts at zero.
    absent = tuple(bias for bias in _BIASES if not any(name.endswith(bias) for name in state))
    wanted = set()
    for name, shape in _shapes(cfg, source):
        if name.endswith(absent):
            continue
        if name not in state:
            raise InputError(
                f"{source} has no tensor {name}, which its config calls for (n_layers="
                f"{cfg.n_layers}, normalization_type={cfg.normalization_type!r}, "
                f"positional_embedding_type={cfg.positional_embedding_type!r})."
            )
        if state[name].shape != shape or not state[name].is_floating_point():
            raise InputError(
                f"In {source}, {name} is {state[name].dtype} {tuple(state[name].shape)}, but the "
                f"config calls for floats {tuple(shape)}. Check d_vocab, d_model, n_heads, d_head "
                "and n_ctx."
            )
        if not state[name].isfinite().all():
            raise InputError(f"In {source}, {name} holds NaN or infinity.")
        wanted.add(name)
    if extra := sorted(name for name in state.keys() - wanted if not _UNUSED.fullmatch(name)):
        raise InputError(
            f"{source} has a tensor {extra[0]} ({len(extra)} in all) that its config has no place "
            "for. Check n_layers, normalization_type and positional_embedding_type."
        )
    _check_buffers(state, cfg, source)
    stored_as = reduce(torch.promote_types, {state[name].dtype for name in wanted})
    model = AttentionOnlyTransformer(cfg).to(stored_as)
    model.load_state_dict({name: state[name] for name in wanted}, strict=False)
    return model


def _shapes(cfg: ModelConfig, source: str) -> Iterator[tuple[str, torch.Size]]:
    """Each tensor's shape. Lazy, so a config of a billion layers fails at once."""
    for name in ("d_model", "d_head", "n_heads", "d_vocab", "n_ctx"):
        if getattr(cfg, name) > _MAX_WIDTH:
            raise InputError(f"The config of {source} has {name} over the limit of {_MAX_WIDTH}.")
    with torch.device("meta"):
        sample = AttentionOnlyTransformer(replace(cfg, n_layers=min(1, cfg.n_layers)))
    shapes = {name: tensor.shape for name, tensor in sample.state_dict().items()}
    yield from ((name, shape) for name, shape in shapes.items() if not name.startswith("blocks."))
    for layer in range(cfg.n_layers):
        for name, shape in shapes.items():
            if name.startswith("blocks."):
                yield name.replace("blocks.0.", f"blocks.{layer}."), shape


def _check_buffers(state: Mapping[str, Tensor], cfg: ModelConfig, source: str) -> None:
    """Catch a config that leaves out a window or a rotation, by the buffers that were saved."""
    for layer in range(cfg.n_layers):
        mask = state.get(f"blocks.{layer}.attn.mask")
        if mask is not None and mask.ndim == 2 and mask.numel():
            window = cfg.window(layer) or len(mask)
            if int((mask[-1] != 0).sum()) != min(window, len(mask)):
                raise InputError(
                    f"In {source}, the mask of layer {layer} disagrees with the config. Check "
                    "use_local_attn, attn_types and window_size."
                )
        sin = state.get(f"blocks.{layer}.attn.rotary_sin")
        if sin is not None and cfg.rotary_dim and sin.ndim == 2 and len(sin) > 1:
            ours = rotary_turn(torch.tensor(1), cfg)[1]
            if sin[1].shape != ours.shape or not torch.allclose(sin[1].cpu().float(), ours, 0.02):
                raise InputError(
                    f"In {source}, the rotary table of layer {layer} disagrees with the config. "
                    "Check rotary_dim, rotary_base and rotary_adjacent_pairs."
                )
