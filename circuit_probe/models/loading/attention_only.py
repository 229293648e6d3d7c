"""Putting an attention-only model together: its tensors, its config and its tokenizer."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.text import check_format_version
from circuit_probe.models.loading import checkpoints, classic, hub, saved
from circuit_probe.models.loading.sources import Source
from circuit_probe.models.loading.state_files import config_in, state_in
from circuit_probe.models.toys.config import ModelConfig, merge_fields
from circuit_probe.models.toys.transformer import AttentionOnlyTransformer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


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
    fields = {} if origin is None else checkpoints.read_fields(origin)
    if "format_version" in fields:
        check_format_version(source.config or where, fields["format_version"], saved.FORMAT_VERSION)
    try:
        if config is None:
            fields = _stored_fields(fields, config_in(content), source)
        elif "normalization" in fields:
            fields = _with_classic_positions(fields)
        cfg = ModelConfig.from_fields(fields)
    except InputError as error:
        named = origin if isinstance(origin, str | Path) else f"The config of {where}"
        raise type(error)(f"{named}: {error}") from error

    model = checkpoints.build_model(state_in(content, where), cfg, where)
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
        return _with_classic_positions(fields)
    return fields


def _with_classic_positions(fields: dict[str, Any]) -> dict[str, Any]:
    """In TransformerLens's toy folders, a config that names no positions means standard ones."""
    kind = "shortformer" if fields.get("shortformer_pos") else "standard"
    return {"positional_embedding_type": kind} | fields
