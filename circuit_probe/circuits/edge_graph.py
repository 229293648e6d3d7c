"""A model as a graph: what each source writes to the stream, and giving a target its own input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuit_probe.circuits.shared_keys import Split
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.hooks.attention_hooks import Hook
from circuit_probe.hooks.changes import Around
from circuit_probe.patching.nodes import Nodes, Stage
from circuit_probe.runtime.head_weights import AttentionWiring, Wiring
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.shortcuts import TokenIndex
from circuit_probe.runtime.sites import Recording, Site
from circuit_probe.runtime.stream_ends import unembedding

StreamRows = Float[Tensor, "token d_model"]
Inputs = Sequence[tuple[list[int], Float[Tensor, "node token d_model"]]]
"""For queries, keys and values, or for an MLP alone: some nodes, and the stream that each reads.

The tokens may be only the first of those in hand.
"""


class Taps:
    """What to give `session.run`."""

    def __init__(self) -> None:
        self.hooks: list[tuple[Site, Hook]] = []
        self.around: list[tuple[nn.Module, Around]] = []


class Graph:
    def __init__(self, session: Session) -> None:
        self.session, self.nodes = session, session.once(Nodes)
        self.wiring, self.readout = session.once(Wiring), session.once(unembedding)
        self.first, self.last = Site("residual", 0), Site("residual", session.n_layers)
        self.coupled: set[Stage] = set()
        """Attentions in which a norm makes each head's write depend on the others."""
        for stage in self.nodes.stages:
            self.wiring.norm(stage.sublayer)
            if stage.attends:
                heads = self.heads(stage)
                if len({wire.projection for wire in heads.wires}) < len(heads.projections):
                    raise UnsupportedModelError(
                        f"In {session.name}, layer {heads.layer}'s attention reads the stream by "
                        "more than queries, keys and values, so it has no edges. cp.patch works."
                    )
                assert heads.output is not None
                if heads.after.eps is not None or not all(w.separate for w in heads.wires):
                    self.coupled.add(stage)

    def heads(self, stage: Stage) -> AttentionWiring:
        return self.wiring.attention(stage.sublayer.layer)

    def stream_sites(self) -> list[Site]:
        """From which the stream that any stage reads can be added up."""
        sites = [Site("residual", layer) for layer in range(self.session.n_layers + 1)]
        return [*sites, *dict.fromkeys(w for s in self.nodes.stages for w in self._earlier(s))]

    def sites(self) -> list[Site]:
        """All that a run must record for the methods here."""
        sites = [*self.stream_sites(), *(stage.site for stage in self.nodes.stages)]
        return list(dict.fromkeys(sites))

    def input_sites(self) -> list[Site]:
        """And these too, if `feed` is to start from that run."""
        return [site for stage in self.nodes.stages for site in self.inputs(stage)]

    def inputs(self, stage: Stage) -> list[Site]:
        layer = stage.sublayer.layer
        if not stage.attends:
            return [Site(f"{stage.sublayer.kind}_input", layer)]
        return [Site("projection", layer, i) for i in range(len(self.heads(stage).projections))]

    def stream(self, run: Recording, stage: Stage, tokens: TokenIndex) -> StreamRows:
        sites = [Site("residual", stage.sublayer.layer), *self._earlier(stage)]
        return torch.stack([self.rows(run[site], tokens) for site in sites]).sum(0)

    def rows(
        self, x: Float[Tensor, "batch pos ..."], tokens: TokenIndex
    ) -> Float[Tensor, "token ..."]:
        found = x.flatten(0, 1).index_select(0, tokens.to(x.device))
        return found.to(self.session.device, self.session.trial.dtype)

    def difference(
        self, stage: Stage, new: Tensor, old: Tensor, nodes: list[int] | None = None
    ) -> Float[Tensor, "node token d_model"]:
        """Between two writes of a stage, from its nodes' outputs at some tokens.

        Under a norm after the attention, each head's write is divided by the scale of their sum,
        and the heads share the output bias equally.
        """
        if not stage.attends:
            return (new - old)[None]
        wiring, chosen = self.heads(stage), slice(None) if nodes is None else nodes
        output, after = wiring.output, wiring.after
        W_O = output.weight.unflatten(0, (new.shape[1], -1))[chosen].to(new)
        if after.gain is None:
            written = (new - old)[:, chosen].transpose(0, 1) @ W_O
        else:
            now, then = (after.scale(output(z.flatten(1)))[..., None] for z in (new, old))
            written = (new / now - old / then)[:, chosen].transpose(0, 1) @ W_O
            written = written + (1 / now - 1 / then)[:, 0] * output.bias.to(new) / new.shape[1]
            written = after.centred(written) * after.gain.to(new)
        return written if wiring.heads.gain == 1 else written * wiring.heads.gain

    def feed(
        self,
        taps: Taps,
        stage: Stage,
        base: Recording,
        tokens: TokenIndex,
        given: Callable[[], Inputs],
    ) -> None:
        """Have some of a stage's targets read these streams, and the rest those of `base`."""
        norm = self.wiring.norm(stage.sublayer)
        if not stage.attends:
            (site,) = self.inputs(stage)

            def read(_: Tensor) -> Tensor:
                x, old = given()[0][1][0], base[site]
                at = tokens[: len(x)].to(old.device)
                return old.flatten(0, 1).index_copy(0, at, norm(x).to(old)).view(old.shape)

            taps.hooks.append((site, read))
            return
        wiring, inputs = self.heads(stage), cache(given)
        normed = cache(lambda: norm(self.stream(base, stage, tokens)))

        def project(part: int, _: Tensor) -> Tensor:
            old = base[Site("projection", wiring.layer, part)]
            shares = wiring.group if part in (w.projection for w in wiring.wires[1:]) else 1
            shift = old.new_zeros(shares, len(tokens), old.shape[-1])
            for kind, (heads, x) in enumerate(inputs()):
                wire, group = wiring.wires[kind], wiring.group if kind else 1
                if heads and wire.projection == part:
                    own, n = [head // group for head in heads], x.shape[1]
                    moved = (norm(x) - normed()[:n]) @ wiring.reader(kind)[0][own].to(x)
                    member = torch.tensor([head % group for head in heads])[:, None]
                    shift[member, :n, wire.columns[own]] = moved.mT.to(shift)
            whole = old.flatten(0, 1).expand(shares, -1, -1)
            return whole.index_add(1, tokens.to(old.device), shift).view(shares, *old.shape)

        self.split(taps, stage, project)

    def split(self, taps: Taps, stage: Stage, project: Callable[[int, Tensor], Tensor]) -> None:
        """`project` takes a projection's output, and gives one for each head of a key's group.

        The attention then runs up to its keys and values once for each, and keeps that head's.
        """
        wiring = self.heads(stage)
        split = Split(project, wiring.group)
        taps.hooks += [(site, partial(split.project, site.part)) for site in self.inputs(stage)]
        if wiring.group > 1:
            taps.hooks += [
                (Site(kind, wiring.layer), partial(split.meet, kind)) for kind in ("key", "value")
            ]
            parts = enumerate(wiring.heads.projections)
            taps.around += [(part.module, partial(split.again, i)) for i, part in parts]
            taps.around.append((wiring.heads.whole, split.each_member))

    def _earlier(self, stage: Stage) -> list[Site]:
        """The writes of its own layer that a stage reads."""
        seen = self.session.stream.sublayers[: stage.sublayer.sees]
        return [Site(s.kind, s.layer) for s in seen if s.layer == stage.sublayer.layer]
