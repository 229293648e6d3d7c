"""Any model's weights in the paper's form: `W_E`, `W_pos`, each layer's heads, and `W_U`.

Norms are folded in (see `norm_folding.py`), and `W_U` is centred over the vocabulary, since a
number added to every logit changes no prediction. Layers are folded one at a time, when asked for,
so a large model is never copied whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.weights.folded_layer import FoldedLayer
from circuit_probe.analyses.weights.norm_folding import NormFolding
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import Embedding
from circuit_probe.engine.sites import Hooks, Recording, Site
from circuit_probe.errors import check_integer
from circuit_probe.models.anatomy.read_weights import Norm
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.hooks.changes import Changes
from circuit_probe.models.hooks.fast_matmul import use_faster_products
from circuit_probe.progress import track

_TOKENS_AT_ONCE = 1024
"""The vocabulary goes through the first MLP in batches of this size."""


@dataclass
class FoldedUnembed:
    W_U: Float[Tensor, "d_model d_vocab"]
    b_U: Float[Tensor, "d_vocab"]
    mean_W_U: Float[Tensor, "d_model"]
    mean_b_U: Float[Tensor, ""]
    """With `mean_W_U`, what centring took out: the mean of the logits, before any soft cap."""


class FoldedWeights(NormFolding):
    @property
    def d_model(self) -> int:
        return self.session.stream.embedded.shape[-1]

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
        return self._centre(W_E)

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

    def _centre(self, x: Float[Tensor, "d_vocab d_model"]) -> Float[Tensor, "d_vocab d_model"]:
        """As `written`, but in place, since the embedding is large."""
        return x.sub_(x.mean(-1, keepdim=True)) if self._all_norms_centre else x

    def _embedded(self) -> Float[Tensor, "d_vocab d_model"]:
        self.require_token_tables()
        ids = torch.arange(self.session.d_vocab, device=self.session.device)
        return self._finite(self.session.once(Embedding).tokens(ids), "W_E")


def fold(session: Session) -> FoldedWeights:
    """The model's folded weights, which all the analyses of one session share."""
    return session.once(FoldedWeights)
