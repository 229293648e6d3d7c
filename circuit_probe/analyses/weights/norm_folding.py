"""Folding a model's norms into copies of the weights beside them.

A norm centres its input (if it is a LayerNorm), divides it by a scale, multiplies by a gain and
adds a bias. All but the scale is linear, so it can be moved into the matrix that reads the norm's
output. That is *folding*. It changes no output, and leaves the matrices of the paper.
"""

from __future__ import annotations

from functools import cached_property
from itertools import chain

from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.weights.geometry import Geometry
from circuit_probe.engine.runs.head_weights import Wiring
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import unembedding
from circuit_probe.errors import InputError, UnsupportedModelError
from circuit_probe.models.anatomy.read_weights import Norm


class NormFolding:
    """The steps that the embedding, the layers and the unembedding share."""

    def __init__(self, session: Session) -> None:
        self.session, self.dtype = session, session.trial.dtype
        self.final, self._wiring = session.once(unembedding), session.once(Wiring)
        self.geometries: dict[int, Geometry] = {}
        """Of the layers measured so far. Unlike folded weights, they are small enough to keep."""

    def copy(self, weight: Tensor, name: str) -> Tensor:
        """In full precision, on the session's device. `name` is for the error if it holds NaN."""
        return self._finite(weight.detach().to(self.session.device, self.dtype, copy=True), name)

    def fold(
        self, weight: Float[Tensor, "... d_model out"], bias: Float[Tensor, "... out"], norm: Norm
    ) -> tuple[Float[Tensor, "... d_model out"], Float[Tensor, "... out"]]:
        """Fold a norm into the weight and bias that read it. They must be copies: both change."""
        if norm.gain is not None and norm.bias is not None:
            bias += self.copy(norm.bias, "a norm") @ weight
            weight *= self.copy(norm.gain, "a norm")[:, None]
        if norm.centres:
            weight -= weight.mean(-2, keepdim=True)
        return weight, bias

    def written(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """A write to the stream, without its mean if no reader of the stream can see that."""
        return x - x.mean(-1, keepdim=True) if self._all_norms_centre else x

    @cached_property
    def _all_norms_centre(self) -> bool:
        one_of_each = {type(s.norm and s.norm.module): s for s in self.session.stream.sublayers}
        norms = chain([self.final.norm], map(self._wiring.norm, one_of_each.values()))
        try:
            return all(norm.centres for norm in norms)
        except UnsupportedModelError:
            return False

    def _finite(self, weight: Tensor, name: str) -> Tensor:
        if not weight.sum().isfinite():
            raise InputError(f"The weights of {self.session.name} hold NaN or infinity in {name}.")
        return weight
