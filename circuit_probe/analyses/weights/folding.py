"""Any model's weights in the paper's form: `W_E`, `W_pos`, each layer's heads, and `W_U`.

A norm centres its input (if it is a LayerNorm), divides it by a scale, multiplies by a gain and
adds a bias. All but the scale is linear, so it can be moved into a copy of the matrix that reads
it. That is *folding*, and it changes no output. `W_U` is also centred over the vocabulary, which
changes no prediction. Layers are folded when asked for, so a large model is never copied whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.weights.geometry import Geometry
from circuit_probe.engine.runs.head_weights import AttentionWiring, Wiring
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import Embedding, unembedding
from circuit_probe.engine.sites import Hooks, Recording, Site
from circuit_probe.errors import InputError, UnsupportedModelError, check_integer
from circuit_probe.models.anatomy.read_weights import Norm
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.hooks.changes import Changes
from circuit_probe.models.hooks.fast_kernels import use_faster_products
from circuit_probe.progress import track

Reads = Float[Tensor, "head d_model d_head"]
"""A matrix for each head, which reads the stream."""
HeadBias = Float[Tensor, "head d_head"]

_TOKENS_AT_ONCE = 1024
"""The vocabulary goes through the first MLP in batches of this size."""


@dataclass
class FoldedUnembed:
    W_U: Float[Tensor, "d_model d_vocab"]
    b_U: Float[Tensor, "d_vocab"]
    mean_W_U: Float[Tensor, "d_model"]
    mean_b_U: Float[Tensor, ""]
    """With `mean_W_U`, what centring took out: the mean of the logits, before any soft cap."""


class FoldedWeights:
    """The embedding and the unembedding, and the steps that they share with each layer."""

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
        """A write to the stream. It loses its mean, in place, if no reader could see that."""
        return x.sub_(x.mean(-1, keepdim=True)) if self._all_norms_centre else x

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

    @cached_property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        return self.written(self._embedded())

    @cached_property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"] | None:
        """Shortformer positions are not in the stream, and so are not centred."""
        if (shortformer := self.session.adapter.query_key_positions) is not None:
            return self.copy(shortformer, "W_pos")
        positions = self.session.once(Embedding).positions
        return None if positions is None else self.written(self.copy(positions, "W_pos"))

    @cached_property
    def unembed(self) -> FoldedUnembed:
        final = self.final
        W_U = self.copy(final.affine.weight, "W_U").mul_(final.scale * final.gain)
        W_U, b_U = self.fold(W_U, final.gain * self.copy(final.affine.bias, "b_U"), final.norm)
        mean_W_U, mean_b_U = W_U.mean(1), b_U.mean()
        return FoldedUnembed(W_U.sub_(mean_W_U[:, None]), b_U - mean_b_U, mean_W_U, mean_b_U)

    def logits(self, normalized: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        """The centred logits of a stream that is already divided by the final norm's scale."""
        unembed = self.unembed
        logits = torch.addmm(unembed.b_U, normalized, unembed.W_U)
        if self.final.cap is None:
            return logits
        mean = normalized @ unembed.mean_W_U + unembed.mean_b_U
        logits = self.final.capped(logits + mean[:, None])
        return logits - logits.mean(1, keepdim=True)

    def layer(self, index: int) -> FoldedLayer:
        return FoldedLayer(self, self._wiring.attention(index))

    def effective_embedding(self) -> Float[Tensor, "d_vocab d_model"]:
        """`W_E + MLP₀(norm(W_E))`, through the model's own modules. With no MLP, `W_E`."""
        session = self.session
        mlp = next((each for each in session.stream.sublayers if each.kind == "mlp"), None)
        if mlp is None:
            return self.W_E
        W_E, norm, written = self._embedded(), self._wiring.norm(mlp), Site("mlp", mlp.layer)
        for rows in track(W_E.split(_TOKENS_AT_ONCE), "Running the first MLP"):
            normed = norm(rows)[:, None]
            if mlp.readers == [mlp.writer] == mlp.units:  # One module, which can be called alone.
                with Changes() as changes:
                    use_faster_products(changes, W_E)
                    output = session.trial.quietly(partial(mlp.writer, normed))
                write = output if isinstance(output, Tensor) else output[0]
                rows += mlp.gain * write.view_as(rows).to(rows)
                continue
            kept, tokens = Recording(), session.trial.tokens[:1, :1].expand(len(rows), 1)
            hooks: Hooks = [
                (Site("mlp_input", mlp.layer), partial(lambda new, _: new, normed)),
                *kept.hooks([written]),
            ]
            session.run_bare(tokens, hooks, shortcut=session.only(mlp.layer))
            rows += kept[written][:, 0].to(rows)
        return self.written(W_E)

    def normalized_tokens(self, norm: Norm) -> Float[Tensor, "d_vocab d_model"]:
        """Each embedding, divided by the scale that this norm gives it."""
        return self.W_E / norm.scale(self.W_E)

    def check_offset(self, offset: int) -> int:
        n_ctx = self.session.n_ctx
        return check_integer("offset", offset, 0, None if n_ctx is None else n_ctx - 1)

    def attrs(self, **settings: Any) -> dict[str, Any]:
        """Weights are read as they are stored, so no edit in force is noted."""
        found = self.session.attrs(settings, self.dtype)
        return {name: value for name, value in found.items() if name not in ("edited", "ablated")}

    def require_token_tables(self) -> None:
        """Refuse a model in which a token has no one embedding, or no logit."""
        if not self.session.once(Embedding).additive:
            cause = "mixes a token with its position as it embeds it"
        elif len(self.final.affine.bias) != self.session.d_vocab:
            cause = "predicts other tokens than it reads"
        else:
            return
        raise unsupported(
            f"{self.session.name} {cause}, so its weights cannot be read as tables of tokens"
        )

    def _embedded(self) -> Float[Tensor, "d_vocab d_model"]:
        self.require_token_tables()
        ids = torch.arange(self.session.d_vocab, device=self.session.device)
        return self._finite(self.session.once(Embedding).tokens(ids), "W_E")


def fold(session: Session) -> FoldedWeights:
    """The model's folded weights, which all the analyses of one session share."""
    return session.once(FoldedWeights)


class FoldedLayer:
    """One layer's `W_Q`, `W_K`, `W_V`, `W_O` and biases, with a slice for each query head.

    Keys and values that several heads share are repeated. Each part is folded when it is first
    asked for, and raises `UnsupportedModelError` if this model has no such matrix.
    """

    def __init__(self, weights: FoldedWeights, wiring: AttentionWiring) -> None:
        self._weights, self.wiring, self._name = weights, wiring, f"layer {wiring.layer}"
        self._readers: dict[int, tuple[Reads, HeadBias]] = {}

    W_Q = property(lambda self: self._folded(0)[0])
    b_Q = property(lambda self: self._folded(0)[1])
    W_K = property(lambda self: self._folded(1)[0])
    b_K = property(lambda self: self._folded(1)[1])
    W_V = property(lambda self: self._folded(2)[0])
    b_V = property(lambda self: self._folded(2)[1])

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

    def _folded(self, index: int) -> tuple[Reads, HeadBias]:
        if index not in self._readers:
            if index == 2:
                self.require_linear_values()
            else:
                _ = self.geometry  # Refuses if the score is not a product of queries and keys.
            self._readers[index] = self._weights.fold(*self._unfolded(index), self.wiring.norm)
        return self._readers[index]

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
