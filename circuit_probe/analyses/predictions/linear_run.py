"""One prompt in the frozen model, where the value is linear in every node (see `freezing.py`).

1. A forward and a backward pass give each node's flow: its distance from its mean, times the
   value's gradient there.
2. A second forward pass sets every node to its mean, and notes what each would have been. How far
   that is from its own mean is its bias: the part of its flow that comes from no other node.
3. Each sublayer is tested: what it reads, times its gradient, must give what it computes. One that
   fails is a leaf, whose flow is not traced further, and the run is made again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuit_probe.analyses.predictions.freezing import Freezer
from circuit_probe.analyses.predictions.frozen_pass import FrozenPass, calling_projections
from circuit_probe.analyses.predictions.node_sets import ByUnit, ModelNodes, NodeSet
from circuit_probe.analyses.predictions.readout import Readout
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import UnsupportedModelError

Stream = Float[Tensor, "pos d_model"]
"""On the CPU."""

_TOLERANCE = 1e-3
"""How far a sum may be from what it should equal, in logits."""
_ROUNDING = 1e-5
"""More is allowed where the terms are huge: this share of their size, for float32's rounding."""
_NONLINEAR = 1e-4
"""A sublayer is a leaf if its test misses by this share of the size of its terms."""


class LinearRun:
    """Tensors in its dicts are on the CPU."""

    def __init__(
        self,
        session: Session,
        nodes: ModelNodes,
        tokens: Int[Tensor, "1 pos"],
        n_bos: int,
        means: Mapping[NodeSet, Float[Tensor, "1 pos ..."]],
        readout: Readout,
    ) -> None:
        self.session, self.nodes, self.tokens, self.readout = session, nodes, tokens, readout
        self.n_bos, self.length, self.baseline = n_bos, tokens.shape[1], means
        """Each activation with every node at its mean. At a BOS it is the real one."""
        self.leaves = {
            each for each in nodes.sets if each.sublayer and each.sublayer.kind == "mixer"
        }
        self._run()
        if nonlinear := set(filter(self._is_nonlinear, self.traced)):
            self.leaves |= nonlinear
            self._run()

    @property
    def traced(self) -> list[NodeSet]:
        """The sets whose flow is followed back to their sources."""
        return [each for each in self.nodes.sets[1:] if each not in self.leaves]

    def tensor(self, each: NodeSet, name: str) -> Tensor:
        return self._real.tensors[each][name]

    def read_gradient(self, each: NodeSet, output: Tensor, gradient: Tensor) -> Stream:
        """Pass a gradient back from one of a set's tensors to the stream that the set reads."""
        reads = self._real.reads[each]
        pushed = gradient.reshape(output.shape).to(output)
        found = torch.autograd.grad(output, reads, pushed, retain_graph=True, allow_unused=True)
        parts = [part.reshape(self.length, -1).cpu() for part in found if part is not None]
        return sum(parts, torch.zeros_like(self.final))

    def written_by(self, sources: Sequence[NodeSet]) -> Stream:
        """How far these sets together move the stream from where their means would put it."""
        return sum((self._written[each] for each in sources), torch.zeros_like(self.final))

    def require_sum(self, what: str, terms: Sequence[float], total: float) -> None:
        """Refuse a decomposition that does not add up."""
        size = max(float(self.logits.abs().max()), sum(map(abs, terms)))
        if not (gap := abs(sum(terms) - total)) <= max(_TOLERANCE, _ROUNDING * size):
            raise UnsupportedModelError(
                f"In {self.session.name}, {what} miss their total by {gap:.3g}, so the explanation "
                f"would be wrong. {self._cause()}"
            )

    def _run(self) -> None:
        session, sets, freezer = self.session, self.nodes.sets, Freezer(self.session)
        arguments = session, self.nodes, self.tokens, freezer, self.leaves
        self._real = FrozenPass(*arguments)
        self.logits: Float[Tensor, "d_vocab"] = self._real.logits.detach()[0].cpu()
        self.final: Stream = self._real.final.detach()[0].cpu()
        self.final_gradient: Stream = torch.zeros_like(self.final)
        self.final_gradient[-1:] = self.readout.gradient(self.final[-1:])
        gradients = torch.autograd.grad(
            self._real.final,
            [self.tensor(each, "activation") for each in sets],
            self.final_gradient[None].to(self._real.final),
            retain_graph=True,
            materialize_grads=True,
        )

        real = {each: self.tensor(each, "activation").detach().cpu() for each in sets}
        for each, baseline in self.baseline.items():
            baseline[:, : self.n_bos] = real[each][:, : self.n_bos]
        freezer.rewind()
        self._at_means = FrozenPass(*arguments, self.baseline.__getitem__)
        final_at_means = self._at_means.final.detach()[0].cpu().double()
        self.logits_bias = self.readout.constant + float(
            (final_at_means * self.final_gradient).sum()
        )

        self.deviation: dict[NodeSet, ByUnit] = {}
        self.gradient: dict[NodeSet, ByUnit] = {}
        self.flow: dict[NodeSet, Float[Tensor, "pos unit"]] = {}
        self.bias: dict[NodeSet, Float[Tensor, "pos unit"]] = {}
        for each, gradient in zip(sets, gradients, strict=True):
            computed = self._at_means.tensors[each]["activation"].cpu()
            baseline = self.baseline.get(each, computed)
            self.deviation[each] = each.by_unit(real[each] - baseline)
            self.gradient[each] = each.by_unit(gradient.cpu()).clone()
            self.gradient[each][: self.n_bos] = 0
            self.flow[each] = (self.gradient[each] * self.deviation[each]).sum(2)
            self.bias[each] = (self.gradient[each] * each.by_unit(computed - baseline)).sum(2)

        self.writes = {each: self._real.write_map(each) for each in sets}
        with calling_projections(session):
            self._written = {
                each: self.writes[each].to_stream(deviation.flatten(1), range(self.length))
                for each, deviation in self.deviation.items()
            }

    def _read_change(self, each: NodeSet) -> Stream:
        """How far the stream that a set reads is from that in the run with every mean."""
        real, at_means = (run.reads[each][0].detach().cpu() for run in (self._real, self._at_means))
        return (real - at_means).reshape(self.length, -1)

    def _is_nonlinear(self, each: NodeSet) -> bool:
        activation = self.tensor(each, "activation")
        read = self.read_gradient(each, activation, self.gradient[each])
        if not read.any():  # Nothing that it computes has a gradient, as with a tanh MLP.
            return bool(self.gradient[each].any())
        terms = (read * self._read_change(each)).double()
        flow, bias = self.flow[each].double(), self.bias[each].double()
        size = float(terms.abs().sum() + flow.abs().sum() + bias.abs().sum())
        gap = float(terms.sum() + bias.sum() - flow.sum())
        return abs(gap) > min(_NONLINEAR * size, max(_TOLERANCE / 2, _ROUNDING * size))

    def _cause(self) -> str:
        """The first place where the stream is not the sum of what the nodes write."""
        where = "the logits"
        for each in self.traced:
            expected = self.written_by(each.sources)
            if (self._read_change(each) - expected).abs().max() > 1e-3 * expected.abs().max():
                where = each.name
                break
        return (
            f"Something changes the stream before {where}, other than by adding to it. Is it a "
            "hook, an edit, or a projection that rounds its input?"
        )
