"""Opening a file of tensors without running code, and finding the state dict and config in it."""

from __future__ import annotations

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from circuit_probe.errors import InputError, first_line

WEIGHT_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".ckpt")

# What DataParallel and torch.compile add to each name.
_WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod)\.)+|_orig_mod\.")
_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "weights")
_CONFIG_KEYS = ("cfg", "config", "model_cfg", "model_config", "model_args", "hyper_parameters")


class _Fields:
    """Stands in for a pickled config object, of which only the attributes are wanted."""


class _NumberType:
    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # The byte order.


def _number(kind: _NumberType, data: bytes) -> float:
    return np.frombuffer(data, kind.code).item()


# The only pickled objects that are opened, each by a stand-in that runs none of its code. A
# TransformerLens config holds numpy numbers, even as a dict.
_STAND_INS: list[Any] = [
    (_Fields, "transformer_lens.HookedTransformerConfig.HookedTransformerConfig"),
    (_Fields, "transformer_lens.config.HookedTransformerConfig.HookedTransformerConfig"),
    (_Fields, "transformer_lens.config.hooked_transformer_config.HookedTransformerConfig"),
    (_Fields, "argparse.Namespace"),
    (_NumberType, "numpy.dtype"),
    (_number, "numpy.core.multiarray.scalar"),
    (_number, "numpy._core.multiarray.scalar"),
]


def read_tensors(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_STAND_INS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can fail in any of the readers' many ways.
        if isinstance(error, pickle.UnpicklingError) and "global" in str(error).lower():
            raise InputError(
                f"{path} holds pickled objects, and opening those could run code. Where you trust "
                "it, save it again with torch.save(model.state_dict(), path), and pass config=."
            ) from error
        raise InputError(
            f"{path} is damaged, cut short or not a checkpoint ({first_line(error)[:120]}). "
            "Copy or save it again."
        ) from error


def state_in(content: object, source: str) -> dict[str, Tensor]:
    """The model's tensors, under the names that they had before it was wrapped."""
    for key in _STATE_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if isinstance(content, Mapping):
        content = {name: value for name, value in content.items() if name not in _CONFIG_KEYS}
    if not isinstance(content, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()
    ):
        raise InputError(f"{source} is not a state dict: a mapping from names to tensors.")
    # Blocks can be compiled one by one, and any module can hold the model as an attribute.
    names = [_WRAPPERS.sub("", name) for name in content]
    found = [match[1] for name in names if (match := re.fullmatch(r"(.*\.)embed\.W_E", name))]
    names = [name.removeprefix(found[0] if found else "") for name in names]
    if len(set(names)) < len(names):
        raise InputError(f"{source} holds the tensors of two models. Save one of them alone.")
    return dict(zip(names, content.values(), strict=True))


def unwrapped_state(folder: Path) -> dict[str, Tensor] | None:
    """The tensors of a transformers folder, if they were saved from inside a wrapper."""
    files = [*folder.glob("model*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    contents = {file: read_tensors(file) for file in files}
    state = {k: v for file in files for k, v in state_in(contents[file], str(file)).items()}
    return state if any(state.keys().isdisjoint(names) for names in contents.values()) else None


def config_in(content: Any) -> dict[str, Any] | None:
    """The model's config, if it was saved with the tensors. A trainer's settings are not one."""
    for key in _CONFIG_KEYS if isinstance(content, Mapping) else ():
        fields = getattr(content.get(key), "__dict__", None) or content.get(key)
        if isinstance(fields, Mapping):
            if found := config_in(fields):
                return found
            if "d_model" in fields:
                return dict(fields)
    return None
