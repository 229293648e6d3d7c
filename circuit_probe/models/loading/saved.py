"""Our own model folders: `config.json`, `model.safetensors`, and optional extras."""

from __future__ import annotations

import json
from contextlib import ExitStack
from pathlib import Path

import safetensors.torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import make_folder, replacing
from circuit_probe.inputs.files.text import read_json, read_json_object
from circuit_probe.models.loading import hub
from circuit_probe.models.loading.fetching import explained
from circuit_probe.models.toys.config import ModelConfig
from circuit_probe.models.toys.transformer import AttentionOnlyTransformer

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
TOKENIZER, FREQUENCIES = "tokenizer.json", "token_frequencies.json"

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


def weight_bytes(model: AttentionOnlyTransformer) -> bytes:
    state = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    return safetensors.torch.save(state)


def write_folder(model: AttentionOnlyTransformer, folder: Path, *, weights: bool = True) -> None:
    """Every file is written in full before any takes the place of an earlier one."""
    config = {"format_version": FORMAT_VERSION, **model.cfg.to_dict()}
    config["bos_token_id"] = model._vocabulary.bos_id
    files: dict[str, bytes] = {}
    if model.tokenizer is not None:
        if not hasattr(model.tokenizer, "backend_tokenizer"):
            raise InputError("Only a fast tokenizer can be saved. Load it with use_fast=True.")
        # Not `save_pretrained`, whose files name classes that other versions do not have.
        files[TOKENIZER] = model.tokenizer.backend_tokenizer.to_str().encode()
        named = model.tokenizer.special_tokens_map
        config["special_tokens"] = {k: str(named[k]) for k in _SPECIAL_TOKENS if k in named}
    if model.token_frequencies is not None:
        files[FREQUENCIES] = json.dumps(model.token_frequencies.tolist()).encode()
    if weights:
        files[WEIGHTS] = weight_bytes(model)
    files[CONFIG] = json.dumps(config, indent=2).encode() + b"\n"

    make_folder(folder)
    with ExitStack() as drafts:
        for name, data in reversed(files.items()):
            drafts.enter_context(replacing(folder / name)).write_bytes(data)
    for name in {TOKENIZER, FREQUENCIES} - files.keys():
        (folder / name).unlink(missing_ok=True)


def is_ours(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and "format_version" in read_json_object(folder / CONFIG)


def read_tokenizer(folder: Path, cfg: ModelConfig) -> PreTrainedTokenizerFast | None:
    """The tokenizer in a folder of ours, or in one of TransformerLens's toys."""
    if not is_ours(folder):
        return _with_bos(hub.optional_tokenizer(str(folder)), cfg)
    fields = read_json_object(folder / CONFIG)
    if "special_tokens" not in fields:
        return None
    with explained(str(folder / TOKENIZER)):
        return PreTrainedTokenizerFast(
            tokenizer_file=str(folder / TOKENIZER), **fields["special_tokens"]
        )


def _with_bos(
    tokenizer: PreTrainedTokenizerFast | None, cfg: ModelConfig
) -> PreTrainedTokenizerFast | None:
    """A tokenizer.json alone lists its special tokens, but does not say which is BOS."""
    if tokenizer is None or tokenizer.all_special_ids:
        return tokenizer
    special = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
    added = tokenizer("")["input_ids"]
    bos = added[0] if cfg.bos_token_id is None and added else cfg.bos_token_id
    if bos is not None:
        tokenizer.bos_token = tokenizer.convert_ids_to_tokens(bos)
    elif special and cfg.default_prepend_bos:
        raise InputError(
            f"Nothing says whether this model's prompts start with one of {special[:4]}. If they "
            "do, put its id in the config as bos_token_id. If not, make default_prepend_bos false."
        )
    return tokenizer


def read_frequencies(folder: Path, d_vocab: int) -> Float[Tensor, "d_vocab"] | None:
    if not (folder / FREQUENCIES).exists():
        return None
    with explained(str(folder / FREQUENCIES)):
        return Tensor(read_json(folder / FREQUENCIES)).view(d_vocab)
