"""The projections on either side of a traced block's heads, and what follows them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from circuit_probe.models.adapters.base import InlineHeads
from circuit_probe.models.anatomy.dataflow import Node, Visit, part, scaled
from circuit_probe.models.anatomy.parts import Heads, Part
from circuit_probe.models.anatomy.traced_run import TracedRun
from circuit_probe.models.anatomy.trial_run import differ


@dataclass
class HeadFinder:
    """Looks in one block, whose attention reads the stream at the nodes `sources`."""

    trace: TracedRun
    layer: int
    block: Visit
    sources: set[Node | None]

    def heads(
        self, write: Node, gain: float, body: set[Node], states: Iterable[Node]
    ) -> Heads | None:
        """The heads behind `write`, or `None` if it is not a sum over heads.

        `body` holds the nodes from the stream, whose values are `states`, up to `write`.
        """
        attention = self.trace.visits[self.trace.anatomy.attention[self.layer].module]
        inline = self.trace.trial.adapter.inline_heads(self.layer)
        found = (
            self._inline(attention, inline) if inline else self._modular(attention, body, states)
        )
        if found is None:
            return None
        (heads, projected), (last, factor) = found, scaled(write)
        if last is not projected:
            norms = [v for v in self.block.all() if v.source is projected and v.result is last]
            if not norms or norms[0].has_matrix:
                return None
            heads.after = part(norms[0])
        heads.gain = gain * factor
        return heads

    def _inline(self, attention: Visit, inline: InlineHeads) -> tuple[Heads, Node | None]:
        """The heads and their projected output, where the attention holds its own weights."""
        norms = (part(visit).y for visit in self.block.all() if visit.result in self.sources)
        normed, visits = next(norms, part(self.block).x), self.trace.visits
        inputs = [Part(m, normed, part(visits[m]).y.flatten(2)) for m, _, _ in inline.projections]
        z, sample = self.trace.z_values[self.layer], self.trace.samples[self.layer]
        output = Part(inline.output[0], z.flatten(2), part(attention).y)
        return Heads(inputs, output, None, 1.0, attention.module, False, sample), attention.result

    def _modular(
        self, attention: Visit, body: set[Node], states: Iterable[Node]
    ) -> tuple[Heads, Node | None] | None:
        """The same, where each projection is a module."""
        trace = self.trace
        z, values = trace.z[self.layer], trace.z_values[self.layer]
        later = {n for n in body if n.order >= z.order and z in n.ancestors([z, *states])}
        outputs = self.block.outermost(lambda v: v.has_matrix and v.source in later)
        if len(outputs) != 1 or not trace.takes_tokens(outputs[0]):
            return None
        output, source = part(outputs[0]), outputs[0].source
        assert source is not None
        gated = differ(output.x, values, 1e-6)
        before_gate = (parent.value for parent in source.parents if parent in later)
        if gated and (source.op != "mul" or all(differ(x, values, 1e-6) for x in before_gate)):
            return None

        earlier, whole = body - later, attention
        inputs = self.block.outermost(
            lambda v: v.has_matrix and v.source in self.sources and v.result in earlier
        )
        inputs = inputs if all(map(trace.takes_tokens, inputs)) else []
        while whole.outer is not None and not all(map(whole.holds, inputs)):
            whole = whole.outer
        sample = trace.samples[self.layer]
        heads = Heads(list(map(part, inputs)), output, None, 1.0, whole.module, gated, sample)
        return heads, outputs[0].result
