"""Reading the dictionaries of SAE Lens and of sparsify, as objects or as saved folders.

Both libraries save a `cfg.json` and one safetensors file, and their objects hold the same config
and weights. Neither library is imported, and reading a folder runs no code.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from circuit_probe.errors import InputError, check_number, first_line, is_integer
from circuit_probe.models.dictionaries.coders import (
    Coder,
    EncodesAndDecodes,
    Normalising,
    ObjectCoder,
    Sparsity,
    WeightsCoder,
)

CONFIG_FILE = "cfg.json"
SAE_LENS_WEIGHTS, SPARSIFY_WEIGHTS = "sae_weights.safetensors", "sae.safetensors"
SCALER, WHITENING = "activation_scaler.json", "activation_whitening.safetensors"
"""SAE Lens keeps these beside a checkpoint, and folds them into the weights as training ends."""
_NEEDS_SCALER = (True, "expected_average_only_in", "covariance_whitening")

_SAE_LENS_SPARSITY: dict[str, Sparsity] = {
    **dict.fromkeys(("standard", "transcoder", "skip_transcoder"), "relu"),
    **dict.fromkeys(("jumprelu", "jumprelu_transcoder", "jumprelu_skip_transcoder"), "jumprelu"),
    "gated": "gated",
    "topk": "topk",
    "abstopk": "abstopk",
}
"""By the `architecture` of its config."""

_FEATURE_VECTORS = {"gated": ("b_gate", "b_mag", "r_mag"), "jumprelu": ("b_enc", "threshold")}
"""The weights with one number for each feature, where they are not just `b_enc`."""

_OLDER_NAMES = {"hook_point": "hook_name", "activation_fn_str": "activation_fn"}
"""In SAE Lens configs from before its version 6."""


@dataclass(frozen=True)
class Described:
    """A dictionary's arithmetic, with whatever its config says of where it belongs."""

    coder: Coder
    is_transcoder: bool | None = None
    hook: str = ""
    """The name of the activation that it was trained on, where that is known."""
    output_hook: str = ""
    centred: bool | None = False
    """`None` where TransformerLens may have centred its activations, and the config is silent."""


def describe_object(given: object) -> Described:
    """The weights of a library's object are copied. Any other object is called."""
    if not isinstance(given, EncodesAndDecodes):
        raise InputError(
            f"it is a {type(given).__name__}, with no encode and decode. Give an SAE Lens or "
            "sparsify object, its folder or hub name, or an object with those two methods."
        )
    # A subclass from elsewhere may encode in its own way, so only a library's own classes count.
    library, own = type(given).__module__.partition(".")[0], ObjectCoder(given)
    if library not in ("sae_lens", "sparsify"):
        return Described(own, getattr(given, "is_transcoder", None))
    module: Any = given
    config = module.cfg.to_dict()
    if library == "sae_lens" and config["architecture"] not in _SAE_LENS_SPARSITY:
        _normalising(_flattened(config), None)
        return _with_hooks(_flattened(config), own)
    weights = {name: weight.clone() for name, weight in module.state_dict().items()}
    if library == "sae_lens":
        return _from_sae_lens(config, weights, None)
    # sparsify takes a config with no `transcode` for an autoencoder's, so only `True` is sure.
    return _from_sparsify(config | {"transcode": config.get("transcode") or None}, weights)


def hook_of_folder(folder: Path) -> str:
    """sparsify names a folder for its module, with one inside it for each of several seeds."""
    return folder.parent.name if re.fullmatch(r"seed\d+", folder.name) else folder.name


def describe_folder(folder: Path) -> Described:
    is_sae_lens = (folder / SAE_LENS_WEIGHTS).is_file()
    if not is_sae_lens and not (folder / SPARSIFY_WEIGHTS).is_file():
        raise InputError(
            f"{folder} has neither {SAE_LENS_WEIGHTS} nor {SPARSIFY_WEIGHTS}. "
            "No other file is read, since a pickled one could run code."
        )
    config = _read(folder / CONFIG_FILE)
    weights = _read(folder / (SAE_LENS_WEIGHTS if is_sae_lens else SPARSIFY_WEIGHTS))
    try:
        if is_sae_lens:
            return _from_sae_lens(config, weights, folder)
        return replace(_from_sparsify(config, weights), hook=hook_of_folder(folder))
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / CONFIG_FILE} is not a config of SAE Lens or sparsify: {first_line(error)}"
        ) from error


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.suffix == ".json" else load_file(path)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """An SAE Lens config of any version, with its metadata at the top."""
    merged = {**config, **(config.get("metadata") or {})}
    return {_OLDER_NAMES.get(name, name): value for name, value in merged.items()}


def _from_sae_lens(
    given: Mapping[str, Any], weights: dict[str, Tensor], folder: Path | None
) -> Described:
    config = _flattened(given)
    architecture, k = config.get("architecture", "standard"), config.get("k")
    if (activation := config.get("activation_fn", "relu")) == "topk":
        architecture, k = "topk", config.get("activation_fn_kwargs", {}).get("k")
    elif activation != "relu":
        architecture = activation
    elif k and "architecture" not in config:
        raise InputError(f'its config has k={k!r}, but no "architecture", such as "topk".')
    if architecture not in _SAE_LENS_SPARSITY:
        raise InputError(
            f"its architecture is {architecture!r}, which is not read from a folder. Load it with "
            "SAE Lens, and give the object."
        )
    if "scaling_factor" in weights and not (weights.pop("scaling_factor") == 1).all():
        raise InputError("its features have a scaling_factor, which SAE Lens 6 no longer reads.")
    if "log_threshold" in weights:  # As some versions train it.
        weights["threshold"] = weights.pop("log_threshold").exp()
    is_transcoder = "transcoder" in architecture
    normalising = _normalising(config, None if is_transcoder else folder)
    sparsity = _SAE_LENS_SPARSITY[architecture]
    coder = _checked(WeightsCoder(weights, sparsity, k or 0, normalising, not is_transcoder))
    if config.get("apply_b_dec_to_input", True) and not is_transcoder:
        weights["b_in"] = weights["b_dec"]
    if config.get("rescale_acts_by_decoder_norm"):
        norms = weights["W_dec"].float().norm(dim=-1)
        weights["W_enc"], weights["b_enc"] = weights["W_enc"] * norms, weights["b_enc"] * norms
        weights["W_dec"] = weights["W_dec"] / norms.masked_fill(norms == 0, 1)[:, None]
    if folder is not None and config.get("normalize_activations") in _NEEDS_SCALER:
        _fold_scaler(weights, folder, config["normalize_activations"] == "covariance_whitening")
    return _with_hooks(config, coder)


def _normalising(config: Mapping[str, Any], folder: Path | None) -> Normalising:
    """What is done to each token. Refuses a scale for all tokens that the folder does not hold."""
    kind = config.get("normalize_activations") or "none"
    if kind in _NEEDS_SCALER:
        if folder is None or not (folder / SCALER).is_file():
            raise InputError(
                f"it was trained on rescaled activations (normalize_activations is {kind!r}), and "
                f"no {SCALER} gives the scale. Give the checkpoint's folder with that file. If the "
                'scale is in its weights already, set normalize_activations to "none".'
            )
        return "none"
    if kind not in get_args(Normalising):
        raise InputError(f"its normalize_activations is {kind!r}, which is not computed here.")
    return kind  # type: ignore[return-value]


def _fold_scaler(weights: dict[str, Tensor], folder: Path, whitens: bool) -> None:
    """It was trained on `x * factor`, or on `(x − mean) @ matrix`. Make it take and give `x`."""
    weights |= {name: weight.cpu().double() for name, weight in weights.items()}
    zero = torch.zeros_like(weights["b_dec"])
    if whitens:
        stored, width = _read(folder / WHITENING), len(zero)
        shapes = {"mean": (width,), "matrix": (width, width), "inverse_matrix": (width, width)}
        if {name: each.shape for name, each in stored.items()} != shapes:
            raise InputError(f"{folder / WHITENING} must hold tensors of the shapes {shapes}.")
        mean, matrix, inverse = (stored[name].double() for name in shapes)
        weights["W_enc"] = matrix @ weights["W_enc"]
    else:
        factor = _read(folder / SCALER).get("scaling_factor")
        factor = check_number(f"the scaling_factor in {SCALER}", factor, 1e-12, 1e12)
        mean, inverse = zero, (zero + 1 / factor).diag()
        weights["W_enc"] = factor * weights["W_enc"]
    weights["W_dec"] = weights["W_dec"] @ inverse
    weights |= {name: weights.get(name, zero) @ inverse + mean for name in ("b_in", "b_dec")}
    weights |= {name: weight.float() for name, weight in weights.items()}


def _with_hooks(config: Mapping[str, Any], coder: Coder) -> Described:
    hook, loading = config.get("hook_name") or "", config.get("model_from_pretrained_kwargs") or {}
    return Described(
        coder,
        is_transcoder="transcoder" in config.get("architecture", ""),
        hook=hook,
        output_hook=config.get("hook_name_out") or "",
        centred=loading.get("center_writing_weights", None if "hook_" in hook else False),
    )


def _from_sparsify(config: Mapping[str, Any], weights: dict[str, Tensor]) -> Described:
    activation = config.get("activation", "topk")
    if activation not in ("topk", "groupmax") or config.get("signed"):
        kind = "signed" if config.get("signed") else activation
        raise InputError(f"its features are {kind!r}, which sparsify 1 does not compute.")
    if "encoder.weight" in weights:
        weights["W_enc"] = weights.pop("encoder.weight").t()
    if "encoder.bias" in weights:
        weights["b_enc"] = weights.pop("encoder.bias")
    coder = _checked(WeightsCoder(weights, activation, config.get("k", 0)))
    if not config.get("transcode"):
        weights["b_in"] = weights["b_dec"]
    return Described(coder, config.get("transcode"))


def _checked(coder: WeightsCoder) -> WeightsCoder:
    """Refuse weights that are missing, that do not fit each other, or that are not finite."""
    weights = coder.weights
    vectors = _FEATURE_VECTORS.get(coder.sparsity, ("b_enc",))
    if missing := [name for name in ("W_enc", "W_dec", "b_dec", *vectors) if name not in weights]:
        raise InputError(f"its weights lack {', '.join(missing)}.")
    d_in, n_features = (*weights["W_enc"].shape, 0, 0)[:2]
    d_out = weights["b_dec"].numel()
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(vectors, (n_features,))
    shapes |= {"W_enc": (d_in, n_features), "W_dec": (n_features, d_out), "b_dec": (d_out,)}
    shapes |= {"W_skip": (d_out, d_in)}
    for name, weight in weights.items():
        if name not in shapes:
            raise InputError(f"it has a weight {name!r}, which its config gives no use for.")
        if weight.shape != shapes[name]:
            raise InputError(
                f"its {name} has the shape {tuple(weight.shape)}, where its other weights need "
                f"{shapes[name]}."
            )
        if not weight.isfinite().all():
            raise InputError(f"its {name} holds NaN or infinite numbers.")
    if coder.sparsity in ("topk", "abstopk", "groupmax"):
        fits = is_integer(coder.k) and 0 < coder.k <= n_features
        if not fits or (coder.sparsity == "groupmax" and n_features % coder.k):
            raise InputError(f"its config has k={coder.k!r}, for {n_features:,} features.")
    return coder
