"""One attention layer's weights, with its norms folded in."""

from __future__ import annotations

from functools import cached_property

from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.weights.geometry import Geometry
from circuit_probe.analyses.weights.norm_folding import NormFolding
from circuit_probe.engine.runs.head_weights import AttentionWiring
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.anatomy.trial_run import differ

Reads = Float[Tensor, "head d_model d_head"]
"""A matrix for each head, which reads the stream."""
HeadBias = Float[Tensor, "head d_head"]


class FoldedLayer:
    """One layer's `W_Q`, `W_K`, `W_V`, `W_O` and biases, with a slice for each query head.

    Keys and values that several heads share are repeated. Each part is folded when it is first
    asked for, and raises `UnsupportedModelError` if this model has no such matrix.
    """

    def __init__(self, weights: NormFolding, wiring: AttentionWiring) -> None:
        self._weights, self.wiring, self._name = weights, wiring, f"layer {wiring.layer}"

    W_Q = property(lambda self: self._queries[0])
    b_Q = property(lambda self: self._queries[1])
    W_K = property(lambda self: self._keys[0])
    b_K = property(lambda self: self._keys[1])
    W_V = property(lambda self: self._values[0])
    b_V = property(lambda self: self._values[1])

    @cached_property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        """A norm after the attention is folded in too, apart from its scale at each position."""
        weight = self._weights.copy(self.wiring.output.weight, self._name)
        return self._written(weight).unflatten(0, (self._weights.session.n_heads, -1))

    @cached_property
    def b_O(self) -> Float[Tensor, "d_model"]:
        return self._written(self._weights.copy(self.wiring.output.bias, self._name))

    @property
    def geometry(self) -> Geometry:
        known, layer = self._weights.geometries, self.wiring.layer
        if layer not in known:
            known[layer] = Geometry(self._weights.session, self.wiring)
        return known[layer]

    @property
    def position_readers(self) -> tuple[Reads, Reads]:
        """The `W_Q` and `W_K` that positions meet. Shortformer positions skip the norm's gain."""
        if self._weights.session.adapter.query_key_positions is None:
            return self.W_Q, self.W_K
        return self._unfolded(0)[0], self._unfolded(1)[0]

    @cached_property
    def _queries(self) -> tuple[Reads, HeadBias]:
        _ = self.geometry  # Refuses if the score is not a product of queries and keys.
        return self._weights.fold(*self._unfolded(0), self.wiring.norm)

    @cached_property
    def _keys(self) -> tuple[Reads, HeadBias]:
        _ = self.geometry
        return self._weights.fold(*self._unfolded(1), self.wiring.norm)

    def require_linear_values(self) -> None:
        """Refuse a layer that changes its values between their projection and the attention."""
        heads, wire = self.wiring.heads, self.wiring.wires[2]
        given, met = wire.of(heads.projections[wire.projection].y), heads.sample.v.transpose(1, 2)
        if differ(given, met[:, :, :: met.shape[2] // given.shape[2]], 1e-5):
            raise unsupported(
                f"{self._weights.session.name} normalises, scales or clips its values, so it has "
                "no OV circuit that can be read"
            )
        _ = self.wiring.norm, self.wiring.projections  # Each refuses if it cannot be read.

    @cached_property
    def _values(self) -> tuple[Reads, HeadBias]:
        self.require_linear_values()
        return self._weights.fold(*self._unfolded(2), self.wiring.norm)

    def _unfolded(self, index: int) -> tuple[Reads, HeadBias]:
        """Copies of the weight and bias of the queries (0), keys (1) or values (2)."""
        weight, bias = (self._weights.copy(x, self._name) for x in self.wiring.reader(index))
        group = self._weights.session.n_heads // len(weight)
        return weight.repeat_interleave(group, dim=0), bias.repeat_interleave(group, dim=0)

    def constant_values(self) -> HeadBias | float:
        """The part of each head's output that no input changes: `b_V`, or 0 if none is known."""
        try:
            return 0.0 if self.wiring.heads.gated else self.b_V
        except UnsupportedModelError:
            return 0.0

    @property
    def has_sink(self) -> bool:
        """Whether some attention goes to no token, so that a pattern's rows sum to less than 1."""
        return bool(self.wiring.heads.sample.pattern().sum(3).min() < 1 - 1e-5)

    def _written(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        after = self.wiring.after
        x = after.centred(x) * self.wiring.heads.gain
        return self._weights.written(x if after.gain is None else x * after.gain.to(x))
