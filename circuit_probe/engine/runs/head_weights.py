"""Which columns of an attention's projections belong to which head.

The gradient of each head's query, key and value shows which columns it is made from. So fused,
interleaved and grouped projections need no table of layouts.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.anatomy.parts import Heads, Sublayer
from circuit_probe.models.anatomy.read_weights import Affine, Norm, read_affine, read_norm
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.hooks.attention_hooks import Hook

INPUTS = ("query", "key", "value")


@dataclass
class Wire:
    """Where the queries, the keys or the values are: in which projection, and in which columns."""

    projection: int
    columns: Int[Tensor, "head width"]
    separate: bool
    """False where a norm across all heads makes each depend a little on the others' columns."""

    def of(self, x: Float[Tensor, "... column"]) -> Float[Tensor, "... head width"]:
        """Split a projection's columns by head. It is a view, where they are evenly spaced."""
        if self._spacing is None:
            return x[..., self.columns.to(x.device)]
        (n, width), (first, step) = self.columns.shape, self._spacing
        return x[..., first:].unfold(-1, width, step)[..., :n, :]

    @cached_property
    def _spacing(self) -> tuple[int, int] | None:
        """The first column, and the step from one head's to the next's, if that is even."""
        (n, width), first = self.columns.shape, int(self.columns[0, 0])
        step = int(self.columns[1, 0]) - first if n > 1 else width
        even = first + step * torch.arange(n)[:, None] + torch.arange(width)
        return (first, step) if step > 0 and self.columns.equal(even) else None


class Wiring:
    """Each sublayer's norm and weights, read when first asked for."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._norms: dict[Sublayer, Norm] = {}
        self._layers: dict[int, AttentionWiring] = {}
        self.known: dict[tuple[object, ...], list[Wire]] = {}

    def norm(self, sublayer: Sublayer) -> Norm:
        if sublayer not in self._norms:
            self._norms[sublayer] = read_norm(self.session.trial, sublayer.norm)
        return self._norms[sublayer]

    def down(self, sublayer: Sublayer) -> Affine:
        """An MLP's last projection: each row of its weight is what one neuron writes."""
        if (part := sublayer.down) is None:
            raise unsupported(f"{sublayer.label} of {self.session.name} has no neurons")
        if (inline := self.session.adapter.inline_neurons(sublayer.layer)) is None:
            return read_affine(self.session.trial, part)
        found = Affine(inline[1].detach(), inline[2].detach())
        if differ(found(part.x), part.y):
            raise unsupported(f"{sublayer.label} of {self.session.name} does not end in its W_out")
        return found

    def attention(self, layer: int) -> AttentionWiring:
        if layer not in self._layers:
            sublayer = self.session.stream.find("attention", layer)
            if sublayer is None or sublayer.heads is None:
                raise unsupported(
                    f"In {self.session.name}, what layer {layer}'s attention writes is not a sum "
                    "over its heads"
                )
            self._layers[layer] = AttentionWiring(self, sublayer, sublayer.heads)
        return self._layers[layer]


class AttentionWiring:
    """One layer's attention weights, by head."""

    def __init__(self, wiring: Wiring, sublayer: Sublayer, heads: Heads) -> None:
        self._wiring, self._session = wiring, wiring.session
        self.sublayer, self.heads, self.layer = sublayer, heads, sublayer.layer
        self._inline = self._session.adapter.inline_heads(self.layer)

    @property
    def norm(self) -> Norm:
        return self._wiring.norm(self.sublayer)

    @cached_property
    def after(self) -> Norm:
        """The norm between the output projection and the stream, as in Gemma 2."""
        return read_norm(self._session.trial, self.heads.after)

    @cached_property
    def output(self) -> Affine:
        if self._inline is None:
            return read_affine(self._session.trial, self.heads.output)
        _, weight, bias = self._inline.output
        found = Affine(weight.detach().flatten(0, 1), bias.detach())
        if differ(found(self.heads.output.x), self.heads.output.y):
            raise self._refusal("writes something other than its heads' outputs times W_O")
        return found

    @cached_property
    def projections(self) -> list[Affine]:
        parts = self.heads.projections
        if self._inline is None:
            return [read_affine(self._session.trial, part) for part in parts]
        found = [
            Affine(weight.detach().transpose(0, 1).flatten(1), bias.detach().flatten())
            for _, weight, bias in self._inline.projections
        ]
        for affine, part in zip(found, parts, strict=True):
            # Shortformer positions are the same in both rows.
            made, real = affine(part.x), part.y
            if differ(made[0] - made[1] + real[1], real[0]):
                raise self._refusal("does not multiply the stream by W_Q, W_K and W_V alone")
        return found

    @cached_property
    def wires(self) -> list[Wire]:
        """The queries, the keys and the values. Layers of one class and shape share the answer."""
        parts, sample = self.heads.projections, self.heads.sample
        shapes = [x.shape for x in (*(part.y for part in parts), sample.q, sample.k, sample.v)]
        key = (type(self.heads.whole), *shapes)
        if key not in self._wiring.known:
            self._wiring.known[key] = self._find_wires()
        return self._wiring.known[key]

    @property
    def group(self) -> int:
        """How many query heads share a key and a value."""
        return self._session.n_heads // len(self.wires[2].columns)

    def reader(self, index: int) -> tuple[Float[Tensor, "head d_model width"], Tensor]:
        """The weight and bias of the queries (0), keys (1) or values (2)."""
        wire = self.wires[index]
        affine = self.projections[wire.projection]
        return wire.of(affine.weight).transpose(0, 1), wire.of(affine.bias)

    def _find_wires(self) -> list[Wire]:
        dependence = self._dependence()
        reached = [[each.sum(0) > 0 for each in kind] for kind in dependence]
        owners = [[i for i, columns in enumerate(kind) if columns.any()] for kind in reached]
        overlap = any(torch.stack(each).sum(0).max() > 1 for each in zip(*reached, strict=True))
        if overlap or any(len(each) != 1 for each in owners):
            raise self._refusal("makes its heads' queries, keys and values from shared columns")
        of = [each[0] for each in owners]
        group = int((dependence[2][of[2]] > 0).sum(0).max())
        wires = []
        for index, projection in enumerate(of):
            strength = dependence[index][projection]
            if len(strength) % group:
                raise self._refusal("does not share keys and values evenly")
            strength = strength.unflatten(0, (-1, group if index else 1)).sum(1)
            n, width = strength.shape
            if of.count(projection) == 1 and width % n == 0:
                # Columns that reach no query, such as a gate's, go with those beside them.
                columns = list(torch.arange(width).view(n, -1))
            else:
                owner = strength.argmax(0).masked_fill(~reached[index][projection], -1)
                columns = [(owner == head).nonzero()[:, 0] for head in range(n)]
            shares = torch.stack([strength[:, own].sum(1) for own in columns])
            if len({len(own) for own in columns}) > 1 or (shares.diag() <= shares.sum(1) / 2).any():
                raise self._refusal(f"makes each head's {INPUTS[index]} from shared columns")
            wires.append(Wire(projection, torch.stack(columns), int((shares > 0).sum()) == n))
        return wires

    def _dependence(self) -> list[list[Float[Tensor, "head column"]]]:
        """For each input and projection, the squared gradient of each head by each column."""
        session, leaves = self._session, {}
        made: dict[str, Tensor] = {}
        if not self.heads.projections:
            raise self._refusal("has no projections that read the stream")

        def leaf(index: int, x: Tensor) -> Tensor:
            leaves[index] = x.detach().nan_to_num().requires_grad_()
            return leaves[index] + 0

        parts = range(len(self.heads.projections))
        hooks: list[tuple[Site, Hook]] = [
            (Site("projection", self.layer, i), partial(leaf, i)) for i in parts
        ]
        hooks += [(Site(kind, self.layer), partial(made.__setitem__, kind)) for kind in INPUTS]
        session.run_bare(
            session.trial.tokens, hooks, gradients=True, shortcut=session.only(self.layer)
        )
        inputs, generator = [leaves[i] for i in parts], torch.Generator().manual_seed(0)

        def strength(x: Tensor, head: int) -> list[Tensor]:
            if not x.requires_grad:
                return [torch.zeros(each.shape[-1]) for each in inputs]
            push = torch.zeros_like(x)
            push[:, :, head] = torch.randn(push[:, :, head].shape, generator=generator).to(x)
            found = torch.autograd.grad(x, inputs, push, retain_graph=True, materialize_grads=True)
            return [each.square().sum((0, 1)).cpu() for each in found]

        by_head = [[strength(made[kind], h) for h in range(session.n_heads)] for kind in INPUTS]
        return [[torch.stack(each) for each in zip(*kind, strict=True)] for kind in by_head]

    def _refusal(self, cause: str) -> UnsupportedModelError:
        return unsupported(
            f"In {self._session.name}, the attention of layer {self.layer} {cause}, so a head has "
            "no weights of its own"
        )
