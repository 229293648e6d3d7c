"""From a file of tensors and a config to an attention-only model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.inputs.files.text import read_json_object
from circuit_probe.models.loading.state_files import WEIGHT_SUFFIXES
from circuit_probe.models.toys.config import ModelConfig, attention_window
from circuit_probe.models.toys.layers import rotary_turn
from circuit_probe.models.toys.transformer import AttentionOnlyTransformer

# TransformerLens saves these too: its buffers, and the norm before an MLP that is not there.
_UNUSED = re.compile(r"blocks\.\d+\.(attn\.(mask|IGNORE|rotary_sin|rotary_cos)|ln2\.[wb])")
_BIASES = (".b_U", ".b_Q", ".b_K", ".b_V", ".b_O")
_NOT_WEIGHTS = re.compile(r"optim|schedul|scaler|rng_state|training_args")
_STEP = re.compile(
    r"(?:^|/)checkpoints/[^/.][^/]*_(\d+)\.(?:pth|pt|safetensors)$|^checkpoint-(\d+)$"
)
_MAX_WIDTH = 2**24
"""Far past any real model, so a larger size in a config is a mistake."""


def checkpoint_steps(names: Iterable[str], source: str) -> dict[int, str]:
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


def choose_weights(names: list[str], step: int | None, source: str) -> str:
    """Of a folder's files, the one that holds this step's weights, or the final ones."""
    steps = checkpoint_steps(names, source)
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


def read_fields(config: object) -> dict[str, Any]:
    """A config given as a dict, an object or the path of a JSON file."""
    if isinstance(config, str | Path):
        return read_json_object(config)
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "__dict__"):
        return dict(config.to_dict() if hasattr(config, "to_dict") else vars(config))
    raise InputError(f"config is {config!r}, but must be a dict, a config object or a JSON path.")


def build_model(
    state: dict[str, Tensor], cfg: ModelConfig, source: str
) -> AttentionOnlyTransformer:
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
            window = attention_window(cfg, layer) or len(mask)
            if int((mask[-1] != 0).sum()) != min(window, len(mask)):
                raise InputError(
                    f"In {source}, the mask of layer {layer} disagrees with the config. Check "
                    "use_local_attn, attn_types and window_size."
                )
        sin = state.get(f"blocks.{layer}.attn.rotary_sin")
        if sin is not None and cfg.rotary_dim and sin.ndim == 2 and len(sin) > 1:
            turn = (cfg.rotary_dim, cfg.rotary_base, cfg.rotary_adjacent_pairs)
            ours = rotary_turn(torch.tensor(1), *turn)[1]
            if sin[1].shape != ours.shape or not torch.allclose(sin[1].cpu().float(), ours, 0.02):
                raise InputError(
                    f"In {source}, the rotary table of layer {layer} disagrees with the config. "
                    "Check rotary_dim, rotary_base and rotary_adjacent_pairs."
                )
