"""Taking one block apart, into sublayers that each read the residual stream and add to it.

1. Go back from the block's output through its additions. Each term but its input is a *write*.
2. Go back from each write to the stream. The nodes on the way are that sublayer's *body*.
3. In the body, find the norm, the modules that read the stream, and the heads or neurons.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

from circuit_probe.models.adapters.base import InlineHeads
from circuit_probe.models.anatomy.dataflow import Node, TracedRun, Visit, part, scaled
from circuit_probe.models.anatomy.parts import Heads, Part, Sublayer
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.hooks.attention_hooks import Stop
from circuit_probe.models.hooks.changes import Changes
from circuit_probe.models.hooks.module_io import at_input, at_output, input_of, replaced

_Sources = set[Node | None]
"""The nodes at which a sublayer reads the stream: after its norm, if it has one."""
_Projected = tuple[Heads, Node | None] | None


class NoStream(Exception):
    """The model has no plain residual stream. The message says what it has instead."""


class BlockSplitter:
    def __init__(self, trace: TracedRun, layer: int, visit: Visit) -> None:
        assert visit.source is not None and visit.result is not None
        self.trace, self.layer, self.visit = trace, layer, visit
        self.start, self.end = visit.source, visit.result
        self.makers: dict[Node | None, Visit] = {}
        """The outermost module that gave each tensor, and did not merely pass it on."""
        for inner in list(visit.all())[1:]:
            if inner.result is not inner.source:
                self.makers.setdefault(inner.result, inner)
        self.states: dict[Node, set[Node]] = {self.start: set()}
        """Each value that the stream takes in this block, and the writes that it holds by then."""

    def sublayers(self, n_earlier: int) -> list[Sublayer]:
        terms = list(self._terms(self.end, 1.0))
        if [gain for node, gain in terms if node is self.start] != [1]:
            raise NoStream(f"layer {self.layer} norms or scales the stream itself")
        writes = sorted((t for t in terms if t[0] is not self.start), key=lambda t: t[0].order)
        total: Any = self.visit.x
        for node, gain in writes:
            maker = self.makers.get(node)
            if maker is None or maker.y is None or self.trace.runs[maker.module] > 1:
                raise NoStream(f"layer {self.layer} adds something that no one module gives")
            if maker.y.numel() == total.numel():
                total = total + gain * maker.y.reshape(total.shape).to(total)
        if self.visit.y is None or differ(total, self.visit.y, 1e-4):
            raise NoStream(f"the writes of layer {self.layer} do not sum to its output")
        order = [node for node, _ in writes]
        found = [self._sublayer(node, gain, order, n_earlier) for node, gain in writes]
        kinds = [each.kind for each in found]
        attends = self.layer in self.trace.samples
        if len(set(kinds)) < len(kinds) or ("attention" in kinds) != attends:
            raise NoStream(f"layer {self.layer} has writes of the kinds {', '.join(kinds)}")
        return found

    def _terms(self, node: Node, gain: float) -> Iterator[tuple[Node, float]]:
        """Expand a node into the terms that it sums, each with its multiplier."""
        if node is self.start or (node in self.makers and not self._carries(node)):
            yield node, gain
        elif node.op == "add" and len(node.parents) == 2:
            terms = [term for parent in node.parents for term in self._terms(parent, gain)]
            if self._carries(node):
                self.states[node] = {each for each, _ in terms} - {self.start}
            yield from terms
        elif node.factor is not None:
            yield from self._terms(node.parents[0], gain * node.factor)
        else:
            yield node, gain

    def _carries(self, node: Node) -> bool:
        """Whether a node is the block's input, or a sum that includes it."""
        linear = node.op == "add" or node.factor is not None
        return node is self.start or (linear and any(map(self._carries, node.parents)))

    def _sublayer(self, write: Node, gain: float, order: list[Node], n_earlier: int) -> Sublayer:
        reached = write.ancestors(self.states)
        states, body = reached & self.states.keys(), reached - self.states.keys()
        seen = [self.states[state] for state in states]
        if len(states) != 1 or seen[0] != set(order[: len(seen[0])]):
            raise NoStream(f"a part of layer {self.layer} reads more than one stage of the stream")
        (state,) = states
        norms = self.visit.outermost(
            lambda v: v.source is state and v.result in body and not v.has_matrix
        )
        sources = {norm.result for norm in norms} or {state}
        writer = self.makers[write]
        z = self.trace.z.get(self.layer)

        def reads_stream(visit: Visit) -> bool:
            return visit.has_matrix and visit.source in sources and self._in(visit, body)

        readers = self.visit.outermost(reads_stream)
        attends = z in body
        # Whatever uses the stream must do so inside these, or an edit of their input would miss it.
        users = [node for node in body if {state, *sources} & set(node.parents)]
        covered = all(any(v.holds(node.visit) for v in (*norms, *readers)) for node in users)
        if len({norm.module for norm in norms}) > 1 or not (attends or (readers and covered)):
            raise NoStream(
                f"a part of layer {self.layer} does not read the stream through one norm"
            )
        kind = "attention" if attends else "mixer" if self._mixes(readers, writer) else "mlp"
        found = Sublayer(
            *(kind, self.layer, n_earlier + len(seen[0]), part(norms[0]) if norms else None),
            *([reader.module for reader in readers], writer.module, gain),
        )
        if attends:
            found.heads = self._heads(write, gain, body, sources)
            if found.heads is not None and not self.trace.trial.adapter.inline_heads(self.layer):
                parts = [*found.heads.projections, found.heads.output]
                found.units = [each.module for each in parts]
        elif kind == "mlp":
            units = self.visit.outermost(lambda v: self._in(v, body) and self.trace.takes_tokens(v))
            found.units = [unit.module for unit in units]
            found.down = self._down_projection(body, write, sources)
            found.neurons = None if found.down is None else found.down.module
        return found

    def _in(self, visit: Visit, body: set[Node]) -> bool:
        """Whether a module makes some of the body. A hook point, which only passes on, does not."""
        return any(v.result in body and v.result is not v.source for v in visit.all())

    def _down_projection(self, body: set[Node], write: Node, sources: _Sources) -> Part | None:
        """The last projection, if all that the MLP writes goes through it."""
        visits = [v for v in self.visit.all() if v.result in body and self.trace.takes_tokens(v)]
        ends = [
            (v.result.order, v.source.order, v)
            for v in visits
            if v.result and v.source and v.source in body
        ]
        if not ends:
            return None
        # Of modules with the same input and output, the first is the outermost.
        last = max(ends, key=lambda end: end[:2])[2]
        assert last.result is not None
        if last.source in sources:  # The whole MLP is one module, as a mixture of experts may be.
            inline = self.trace.trial.adapter.inline_neurons(self.layer)
            return inline and Part(inline[0], part(self.trace.visits[inline[0]]).y, part(last).y)
        bypassed = write.ancestors([last.result]) & self.states.keys()
        # A low-rank adapter has two matrices in a row, which are still one linear map.
        read = {v.source for v in last.all() if v.has_matrix} - {last.source, None}
        deep = any(x and (x.op != "linear" or x.parents != (last.source,)) for x in read)
        return None if bypassed or deep else part(last)

    def _mixes(self, readers: list[Visit], writer: Visit) -> bool:
        """Whether a sublayer moves information between positions, as a convolution does."""
        key = (type(self.visit.module), *(type(v.module) for v in (*readers, writer)))
        if key not in self.trace.mixes:
            writes = []

            def disturb(x: Tensor) -> Tensor:
                rows = x.reshape(-1, x.shape[-1]).clone()
                rows[0] = rows[1:].sum(0) + 1
                return rows.view(x.shape)

            def catch(y: Tensor) -> Tensor:
                writes.append(y.reshape(-1, y.shape[-1]))
                raise Stop

            def again() -> None:
                args, kwargs = self.visit.args, self.visit.kwargs
                old, new = input_of(args, kwargs), part(self.visit).x.clone()
                with Changes() as changes, suppress(Stop):
                    for module in {reader.module for reader in readers}:
                        changes.wrap(module, at_input(disturb))
                    changes.wrap(writer.module, at_output(catch))
                    self.visit.module(*replaced(args, old, new), **replaced(kwargs, old, new))

            self.trace.trial.quietly(again)
            assert writer.y is not None
            before = writer.y.reshape(writes[0].shape)
            self.trace.mixes[key] = differ(writes[0][1:], before[1:], 1e-5)
        return self.trace.mixes[key]

    def _heads(self, write: Node, gain: float, body: set[Node], sources: _Sources) -> Heads | None:
        """The heads behind `write`, or `None` if it is not a sum over heads."""
        attention = self.trace.visits[self.trace.anatomy.attention[self.layer].module]
        inline = self.trace.trial.adapter.inline_heads(self.layer)
        if inline:
            found = self._inline(attention, inline, sources)
        else:
            found = self._modular(attention, body, sources)
        if found is None:
            return None
        (heads, projected), (last, factor) = found, scaled(write)
        if last is not projected:
            norms = [v for v in self.visit.all() if v.source is projected and v.result is last]
            if not norms or norms[0].has_matrix:
                return None
            heads.after = part(norms[0])
        heads.gain = gain * factor
        return heads

    def _inline(self, attention: Visit, inline: InlineHeads, sources: _Sources) -> _Projected:
        """The heads and their projected output, where the attention holds its own weights."""
        norms = (part(visit).y for visit in self.visit.all() if visit.result in sources)
        normed, visits = next(norms, part(self.visit).x), self.trace.visits
        inputs = [Part(m, normed, part(visits[m]).y.flatten(2)) for m, _, _ in inline.projections]
        z, sample = self.trace.z_values[self.layer], self.trace.samples[self.layer]
        output = Part(inline.output[0], z.flatten(2), part(attention).y)
        return Heads(inputs, output, None, 1.0, attention.module, False, sample), attention.result

    def _modular(self, attention: Visit, body: set[Node], sources: _Sources) -> _Projected:
        """The same, where each projection is a module."""
        trace = self.trace
        z, values = trace.z[self.layer], trace.z_values[self.layer]
        later = {n for n in body if n.order >= z.order and z in n.ancestors([z, *self.states])}
        outputs = self.visit.outermost(lambda v: v.has_matrix and v.source in later)
        if len(outputs) != 1 or not trace.takes_tokens(outputs[0]):
            return None
        output, source = part(outputs[0]), outputs[0].source
        assert source is not None
        gated = differ(output.x, values, 1e-6)
        before_gate = (parent.value for parent in source.parents if parent in later)
        if gated and (source.op != "mul" or all(differ(x, values, 1e-6) for x in before_gate)):
            return None

        earlier, whole = body - later, attention
        inputs = self.visit.outermost(
            lambda v: v.has_matrix and v.source in sources and v.result in earlier
        )
        inputs = inputs if all(map(trace.takes_tokens, inputs)) else []
        while whole.outer is not None and not all(map(whole.holds, inputs)):
            whole = whole.outer
        sample = trace.samples[self.layer]
        heads = Heads(list(map(part, inputs)), output, None, 1.0, whole.module, gated, sample)
        return heads, outputs[0].result
