"""Reading a projection or a norm by what it does, whatever its class and however it is stored."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.anatomy.parts import Part
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.anatomy.trial_run import TrialRun, differ
from circuit_probe.models.hooks.changes import unwatched
from circuit_probe.models.hooks.stored_weights import dequantised, is_quantised, stored_parameters
from circuit_probe.models.hooks.upcasting import disposable, linear

Vectors = Float[Tensor, "... d_model"]


@dataclass
class Affine:
    """`x @ weight + bias`, in the type of `x` and on its device.

    The weight may be the model's own, in its own type and on any device, so never write to it.
    """

    weight: Float[Tensor, "d_in d_out"]
    bias: Float[Tensor, "d_out"]

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        return linear(x, self.weight.T, self.bias)


class _QuantisedAffine(Affine):
    """Unpacks its weight at each use, since the result is four to eight times as large."""

    def __init__(self, module: nn.Module, bias: Float[Tensor, "d_out"]) -> None:
        self._module, self.bias = module, bias

    @property
    def weight(self) -> Float[Tensor, "d_in d_out"]:  # type: ignore[override]
        with unwatched():
            return disposable(partial(dequantised, self._module)).T


@dataclass
class Norm:
    """`gain × centred(x) / scale(x) + bias`. With no `eps` it is no norm, and changes nothing."""

    centres: bool = False
    eps: float | None = None
    gain: Float[Tensor, "d_model"] | None = None
    bias: Float[Tensor, "d_model"] | None = None

    def centred(self, x: Vectors) -> Vectors:
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def scale(self, x: Vectors) -> Float[Tensor, "... 1"]:
        if self.eps is None:
            return torch.ones_like(x[..., :1])
        return (self.centred(x).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def __call__(self, x: Vectors) -> Vectors:
        if self.eps is None or self.gain is None or self.bias is None:
            return x
        if self.centres:
            return torch.layer_norm(x, x.shape[-1:], self.gain.to(x), self.bias.to(x), self.eps)
        return torch.addcmul(self.bias.to(x), x / self.scale(x), self.gain.to(x))


def read_affine(trial: TrialRun, part: Part) -> Affine:
    """A plain layer's own weight. Any other, such as LoRA's, is found by running it on a basis."""
    x, y = part.x.flatten(0, -2), part.y.flatten(0, -2)
    d_in, d_out = x.shape[1], y.shape[1]
    stored = stored_parameters(part.module)
    quantised = [module for module in part.module.modules() if is_quantised(module)]
    matrices, biases = ([w for w in stored if w.ndim == n] for n in (2, 1))
    if len(matrices) == 1 and len(biases) < 2 and not any(w.is_meta for w in stored):
        bias = biases[0] if biases else y.new_zeros(d_out)
        plain = [Affine(matrices[0].T, bias), Affine(matrices[0], bias)]
        for found in [_QuantisedAffine(quantised[0], bias)] if quantised else plain:
            weight = found.weight
            fits = weight.shape == (d_in, d_out) and bias.shape == (d_out,)
            # Some columns are enough to check an unembedding, and far cheaper.
            some = slice(None, None, max(1, d_out // 4096))
            if fits and not differ(Affine(weight[:, some], bias[some])(x), y[:, some], 1e-4):
                return found
    basis = torch.cat([x.new_zeros(1, d_in), torch.eye(d_in).to(x)])
    outputs = _run(trial, part, basis)
    found = Affine(outputs[1:] - outputs[0], outputs[0])
    if differ(found(x), y):
        raise _refusal(trial, part, "is not linear, so its weights cannot be read")
    return found


def read_norm(trial: TrialRun, part: Part | None) -> Norm:
    """Measure a norm's gain, bias, eps and centring, by running it on five chosen vectors."""
    if part is None:
        return Norm()
    signs = part.x.new_ones(part.x.shape[-1])
    signs[::2] = -1
    unit = signs - signs.mean()
    unit /= unit.square().mean().sqrt()
    # A large input shows the gain, a small one eps, and one with an offset whether it centres.
    large, small = 1e4, 2.0**-8
    inputs = [large * unit, -large * unit, small * unit, -small * unit, large * (unit + 1)]
    up, down, small_up, small_down, offset = _run(trial, part, torch.stack(inputs)).cpu().double()
    swing = (up - down) / 2
    shrunk = float((small_up - small_down) / 2 @ swing / (swing @ swing)) if swing.any() else 1.0
    found = Norm(
        centres=bool((offset - up).norm() < 1e-2 * swing.norm()),
        eps=max(0.0, small**2 * (shrunk**-2 - 1)) if shrunk else 0.0,
        gain=(swing / unit.cpu()).to(part.x.dtype).to(trial.device),
        bias=((up + down) / 2).to(part.x.dtype).to(trial.device),
    )
    if differ(found(part.x), part.y):
        raise _refusal(trial, part, "is neither LayerNorm nor RMSNorm, so it cannot be folded")
    return found


def _run(
    trial: TrialRun, part: Part, rows: Float[Tensor, "row d_in"]
) -> Float[Tensor, "row d_out"]:
    shaped = rows[(None,) * (part.x.ndim - 2)]
    try:
        return trial.quietly(lambda: part.module(shaped)).detach().flatten(0, -2)
    except (TypeError, AttributeError) as error:
        raise _refusal(trial, part, "needs more than the stream, so it cannot be read") from error


def _refusal(trial: TrialRun, part: Part, cause: str) -> UnsupportedModelError:
    return unsupported(f"A {type(part.module).__name__} of {trial.adapter.name} {cause}")
