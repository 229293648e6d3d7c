"""One folded view of any model's weights.

Each norm's gain and bias are folded into the weights beside it, what LayerNorm centres is
centred, and `W_U` is centred over the vocabulary. All that is left of a norm is a scale for each
token. Layers are folded on demand, as copies, so a large model is never copied whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.anatomy.read_weights import Norm
from circuit_probe.anatomy.refusals import unsupported
from circuit_probe.errors import InputError, UnsupportedModelError, check_integer
from circuit_probe.hooks.changes import Changes
from circuit_probe.hooks.fast_matmul import use_faster_products
from circuit_probe.runtime.head_weights import Wiring
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.sites import Recording, Site
from circuit_probe.runtime.stream_ends import Embedding, unembedding
from circuit_probe.weights.folded_layer import FoldedLayer as FoldedLayer
from circuit_probe.weights.folded_layer import Reads as Reads
from circuit_probe.weights.geometry import Geometry

Stream = Float[Tensor, "... d_model"]


@dataclass
class FoldedUnembed:
    W_U: Float[Tensor, "d_model d_vocab"]
    b_U: Float[Tensor, "d_vocab"]
    mean_W_U: Float[Tensor, "d_model"]
    mean_b_U: Float[Tensor, ""]
    """With `mean_W_U`, what centring took out: the mean of the logits, before any soft cap."""


class FoldedWeights:
    def __init__(self, session: Session) -> None:
        self.session, self.dtype = session, session.trial.dtype
        self.final, self._wiring = session.once(unembedding), session.once(Wiring)
        self.d_model = session.stream.embedded.shape[-1]
        self.geometries: dict[int, Geometry] = {}

    @cached_property
    def _centred(self) -> bool:
        """A write may be centred only if everything that reads it centres too."""
        kinds = {type(s.norm and s.norm.module): s for s in self.session.stream.sublayers}
        norms = chain([self.final.norm], map(self._wiring.norm, kinds.values()))
        try:
            return all(norm.centres for norm in norms)
        except UnsupportedModelError:
            return False

    @cached_property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        return self._centre(self._embedded())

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
        """Centred, from a stream that has been divided by its scale."""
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
        for rows in W_E.split(1024):
            normed = norm(rows)[:, None]
            if mlp.readers == [mlp.writer] == mlp.units:
                with Changes() as changes:
                    use_faster_products(changes, W_E)
                    output = session.trial.quietly(partial(mlp.writer, normed))
                rows += mlp.gain * (output if isinstance(output, Tensor) else output[0]).view_as(
                    rows
                )
                continue
            kept, tokens = Recording(), session.trial.tokens[:1, :1].expand(len(rows), 1)
            hooks: Any = [
                (Site("mlp_input", mlp.layer), lambda _, x=normed: x),
                *kept.hooks([written]),
            ]
            session.run_bare(tokens, hooks, shortcut=session.only(mlp.layer))
            rows += kept[written][:, 0]
        return self._centre(W_E)

    def normalized_tokens(self, norm: Norm) -> Float[Tensor, "d_vocab d_model"]:
        return self.W_E / norm.scale(self.W_E)

    def written(self, x: Stream) -> Stream:
        return x - x.mean(-1, keepdim=True) if self._centred else x

    def check_offset(self, offset: Any) -> int:
        n_ctx = self.session.n_ctx
        return check_integer("offset", offset, 0, None if n_ctx is None else n_ctx - 1)

    def attrs(self, **settings: Any) -> dict[str, Any]:
        return self.session.attrs(settings, self.dtype)

    def copy(self, weight: Tensor, name: str) -> Tensor:
        return self._finite(weight.detach().to(self.session.device, self.dtype, copy=True), name)

    def fold(
        self, weight: Float[Tensor, "... d_model out"], bias: Float[Tensor, "... out"], norm: Norm
    ) -> tuple[Float[Tensor, "... d_model out"], Float[Tensor, "... out"]]:
        """Both are copies, and are changed in place."""
        if norm.gain is not None and norm.bias is not None:
            bias += self.copy(norm.bias, "a norm") @ weight
            weight *= self.copy(norm.gain, "a norm")[:, None]
        if norm.centres:
            weight -= weight.mean(-2, keepdim=True)
        return weight, bias

    def require_token_tables(self) -> None:
        if not self.session.once(Embedding).additive:
            cause = "mixes a token with its position as it embeds it"
        elif len(self.final.affine.bias) != self.session.d_vocab:
            cause = "predicts other tokens than it reads"
        else:
            return
        raise unsupported(
            f"{self.session.name} {cause}, so its weights cannot be read as tables of tokens"
        )

    def _centre(self, x: Stream) -> Stream:
        """`written`, in place."""
        return x.sub_(x.mean(-1, keepdim=True)) if self._centred else x

    def _embedded(self) -> Float[Tensor, "d_vocab d_model"]:
        self.require_token_tables()
        ids = torch.arange(self.session.d_vocab, device=self.session.device)
        return self._finite(self.session.once(Embedding).tokens(ids), "W_E")

    def _finite(self, weight: Tensor, name: str) -> Tensor:
        if not weight.sum().isfinite():
            raise InputError(f"The weights of {self.session.name} hold NaN or infinity in {name}.")
        return weight


def fold(session: Session) -> FoldedWeights:
    return session.once(FoldedWeights)
