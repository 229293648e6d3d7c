"""One forward pass, recorded so that its output can be taken apart.

Hold the attention patterns, the norms' scales and the MLPs' outputs at their real values, which is
called *freezing* them. All that is left is linear, so a logit is an exact sum of parts.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.analyses.weights.folding import FoldedLayer, fold
from circuit_probe.engine.following.pass_runner import check_finite
from circuit_probe.engine.open_blocks import open_edit_hooks
from circuit_probe.engine.runs.feature_sites import host_of
from circuit_probe.engine.runs.head_weights import AttentionWiring
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import Embedding
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.inputs.tasks.answer_check import check_answers
from circuit_probe.models.anatomy.refusals import unsupported

Residual = Float[Tensor, "batch pos d_model"]
"""The residual stream, or a write to it."""
NormScale = Float[Tensor, "batch pos 1"]

LIKELY_CAUSE = "Does a hook, cp.edited or cp.ablated change the model's activations?"
CONSTANT_TERMS = ("unembed.bias", "logit_mean", "logit_cap")
"""The names of the terms that `FrozenRun.constants` may give."""


def allowed_error(size: Tensor, dtype: torch.dtype) -> Tensor:
    """How far a sum may be from the model's own number, if that is about this large.

    It grows with the size because float32 holds a logit of 1000 only to about 1e-4.
    """
    return (1e-3 + 1e-5 * size) * max(1.0, torch.finfo(dtype).eps / 1e-5)


def check_last_token(session: Session, prompt: Prompts) -> None:
    """Refuse typed text that ends in a space, after which the model's prediction means little."""
    by_template = prompt.roles and prompt.roles[0].messages[-1].role != "assistant"
    if prompt.texts and not by_template:
        check_answers(session.vocabulary, prompt.texts[0])


def require_linear_paths(session: Session, wiring: AttentionWiring) -> None:
    """Refuse a layer whose heads are not a linear map of the stream that enters the layer."""
    n_before = sum(each.layer < wiring.layer for each in session.stream.sublayers)
    if wiring.heads.gated or wiring.sublayer.sees != n_before:
        cause = "gates its heads" if wiring.heads.gated else "runs its heads after another part"
        raise unsupported(
            f"In {session.name}, layer {wiring.layer} {cause}, so a path through them is not linear"
        )


class FrozenRun:
    """Runs a batch, and keeps its activations, and its real `logits` at the positions `at`."""

    def __init__(self, session: Session, batch: Batch, at: Bool[Tensor, "batch pos"]) -> None:
        self.session, self.weights, self._batch = session, fold(session), batch
        sites = [Site("residual", layer) for layer in range(session.n_layers + 1)]
        for each in session.stream.sublayers:
            kinds = ("view", "head") if each.heads else (each.kind,)
            sites += [Site(kind, each.layer) for kind in kinds]
        self._edited = {host_of(site) for site, _ in open_edit_hooks(session.adapter, batch.tokens)}
        if self._edited:
            sites += [Site("attention", s.layer) for s in session.stream.sublayers if s.heads]
        self.kept = Recording()
        logits = session.run(batch.tokens, self.kept.hooks(sites), logits_at=at)
        self.logits: Float[Tensor, "chosen d_vocab"] = logits.to(session.device)
        for site in (site for site in sites if site.kind == "view"):
            check_finite(site.layer, self.kept[site], batch)
        self.final_scale: NormScale = self.weights.final.norm.scale(self.stream(session.n_layers))

    def stream(self, layer: int) -> Residual:
        """The stream that enters this layer. One past the last layer is the final stream."""
        return self._here(Site("residual", layer))

    def starts(self) -> dict[str, Residual]:
        """`embed`; `position`, where positions are added to the stream; and any edit of those."""
        embedding, first = self.session.once(Embedding), Site("residual", 0)
        parts = {"embed": self.stream(0)}
        if first in self._edited:
            unedited = Recording()
            self.session.run_bare(self._batch.tokens, unedited.hooks([first]))
            parts["embed"] = unedited[first].to(parts["embed"])
        embedded = parts["embed"]
        if embedding.has_positions and embedding.additive:
            tokens = embedding.tokens(self._batch.tokens)
            parts = {"embed": tokens, "position": embedded - tokens}
        if first in self._edited:
            parts["edit L0"] = self.stream(0) - embedded
        return {name: self.weights.written(part.clone()) for name, part in parts.items()}

    def writes(self, layer: int) -> Iterator[tuple[str, Residual]]:
        """What the layer writes other than through heads."""
        for each in self.session.stream.sublayers:
            if each.layer == layer and each.heads is None:
                yield each.label, self._here(Site(each.kind, layer))

    def edits(self, layer: int) -> Iterator[tuple[str, Residual]]:
        """What open `cp.edited` blocks add to this layer's attention, and to the stream after it.

        An edit of a head or an MLP needs no term of its own: it is in that part's write.
        """
        attention, after = Site("attention", layer), Site("residual", layer + 1)
        if attention in self._edited and self.has_heads(layer):
            wiring, z = self.weights.layer(layer).wiring, self._here(Site("head", layer)).flatten(2)
            of_heads = wiring.heads.gain * wiring.after(wiring.output(z))
            yield f"edit ATTN{layer}", self._here(attention) - of_heads
        if after in self._edited:
            parts = [Site(s.kind, layer) for s in self.session.stream.sublayers if s.layer == layer]
            unedited = self.stream(layer) + sum(map(self._here, parts))
            name = "final" if after.layer == self.session.n_layers else f"L{after.layer}"
            yield f"edit {name}", self.stream(after.layer) - unedited

    def has_heads(self, layer: int) -> bool:
        return Site("head", layer) in self.kept

    def heads(
        self, layer: FoldedLayer
    ) -> tuple[Float[Tensor, "batch pos head d_head"], Residual, NormScale]:
        """A layer's write in two parts, and the scale by which a norm after it has divided both.

        The first is each head's output, which `W_O` reads. The second is the bias, all that the
        layer writes whatever its input: `b_O`, and `b_V` through `W_O`, as in a folded model.
        """
        wiring, z = layer.wiring, self._here(Site("head", layer.wiring.layer))
        joined, heads = z.flatten(2), wiring.heads
        scale = wiring.after.scale(joined if heads.after is None else wiring.output(joined))
        b_V = z.new_zeros(z.shape[2:]) + layer.constant_values()
        if layer.has_sink:
            b_V = self.kept[Site("view", wiring.layer)].pattern().sum(3).mT[..., None].to(z) * b_V
        bias = (b_V.flatten(-2) @ layer.W_O.flatten(0, 1) + layer.b_O) / scale
        if wiring.after.bias is not None:
            bias = bias + heads.gain * wiring.after.bias.to(scale)
        return (z - b_V) / scale[..., None], bias, scale

    def mixing(self, layer: FoldedLayer) -> tuple[Float[Tensor, "batch head query key"], Residual]:
        """The pattern with both norms' scales in it, and the layer's bias."""
        index, wiring = layer.wiring.layer, layer.wiring
        require_linear_paths(self.session, wiring)
        _, bias, scale = self.heads(layer)
        pattern = self.kept[Site("view", index)].pattern().to(scale)
        return pattern / scale[:, None] / wiring.norm.scale(self.stream(index)).mT[:, None], bias

    def constants(
        self, at: Bool[Tensor, "batch pos"], tokens: Int[Tensor, "chosen"]
    ) -> dict[str, Float[Tensor, "chosen"]]:
        """The terms of a logit that belong to no path."""
        unembed, final = self.weights.unembed, self.weights.final
        stream = final.norm.centred(self.stream(self.session.n_layers)[at].cpu().double())
        normalized = stream / self.final_scale[at].cpu()
        mean = normalized @ unembed.mean_W_U.cpu().double() + unembed.mean_b_U.cpu()
        terms = {"unembed.bias": unembed.b_U[tokens].cpu().double(), "logit_mean": mean}
        if final.cap is not None:
            linear = (normalized * unembed.W_U.T[tokens].cpu()).sum(1) + sum(terms.values())
            terms["logit_cap"] = final.capped(linear) - linear
        return terms

    def check(self, what: str, ours: Tensor, real: Tensor) -> None:
        """Refuse a decomposition that does not add up to what the model really computed."""
        gap = (ours - real).abs().max().item()
        if not gap <= allowed_error(self.logits.abs().max(), self.session.dtype):
            raise UnsupportedModelError(
                f"{what} is {gap:.3g} from the real output of {self.session.name}, so it "
                f"would be wrong. {LIKELY_CAUSE}"
            )

    def _here(self, site: Site) -> Tensor:
        """A kept activation, on the folded weights' device and of their type."""
        return self.kept[site].to(self.session.device, self.weights.dtype)
