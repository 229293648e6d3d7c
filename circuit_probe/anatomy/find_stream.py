"""Finding the residual stream in the dataflow of a probe run: who reads it, and who adds to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from circuit_probe.anatomy.dataflow import Dataflow, Node, Visit, part, scaled
from circuit_probe.anatomy.find_sublayers import Block, NoStream
from circuit_probe.anatomy.parts import Anatomy, Stream, Sublayer
from circuit_probe.anatomy.refusals import unsupported
from circuit_probe.anatomy.trial_run import TrialRun, differ
from circuit_probe.hooks.attention import Attention
from circuit_probe.hooks.attention_hooks import AttentionLayer, Hook
from circuit_probe.hooks.changes import Changes, Forward


class Trace:
    """A second probe run, made only for analyses that need more than attention."""

    def __init__(self, trial: TrialRun, anatomy: Anatomy) -> None:
        self.trial, self.anatomy, self.tokens = trial, anatomy, trial.tokens
        self.flow = Dataflow(self.tokens)
        self.z: dict[int, Node] = {}
        self.z_values: dict[int, Tensor] = {}
        self.samples: dict[int, Attention] = {}
        self.mixes: dict[Any, bool] = {}
        """By the classes of a block and a writer, whether that sublayer mixes positions."""
        self.logits = trial.quietly(self._run)
        visits = list(self.flow.root.all())
        self.runs = Counter(visit.module for visit in visits)
        self._visits = {visit.module: visit for visit in visits}

    def _run(self) -> Tensor:
        with Changes() as changes:
            for layer in self.anatomy.attention.values():
                changes.wrap(layer.module, partial(self._attend, layer))
            self.flow.record(changes, self.trial.modules)
            return self.trial.adapter.call(self.tokens)

    def _attend(self, layer: AttentionLayer, forward: Forward, args: Any, kwargs: Any) -> Any:
        first = len(self.flow.nodes)

        def mark(z: Tensor) -> None:
            def is_z(node: Node) -> bool:
                if layer.pieces > 1:  # The model has joined the pieces itself.
                    return node.op == "cat" and not differ(node.value, z, 0)
                return node.value.untyped_storage().data_ptr() == z.untyped_storage().data_ptr()

            self.z_values[layer.layer] = z.clone()
            if node := next(filter(is_z, self.flow.nodes[first:]), None):
                self.z[layer.layer] = node

        hooks: dict[str, Hook] = {"z": mark, "view": partial(self.samples.__setitem__, layer.layer)}
        return layer.run(partial(forward, *args, **kwargs), hooks)

    @cached_property
    def blocks(self) -> list[Visit]:
        if any(self.runs[block] != 1 for block in self.anatomy.blocks):
            raise NoStream("it does not run each of its layers once")
        return [self._visits[block] for block in self.anatomy.blocks]

    def _detours(self) -> Iterator[str]:
        """Whatever reaches a layer, or the logits, other than by the stream."""
        for layer, visit in enumerate(self.blocks):
            if visit.source is None or visit.result is None or visit.x is None:
                yield f"layer {layer} is not given the stream"
            elif visit.x.shape[:-1] != self.tokens.shape:
                yield f"layer {layer} takes {tuple(visit.x.shape)}, not [batch, pos, width]"
            elif layer and visit.source is not self.blocks[layer - 1].result:
                yield f"the stream is changed between layers {layer - 1} and {layer}"
            elif _from_outside(visit.result, visit.source, visit):
                yield f"layer {layer} is given more than the stream"
        last, logits = self.blocks[-1].result if self.blocks else None, self.flow.node(self.logits)
        if last and logits and _from_outside(logits, last, None):
            yield "its logits are made from more than the stream"

    @cached_property
    def resumable(self) -> bool:
        """Whether layers pass on nothing but the stream, so that a run can start midway."""
        try:
            return next(self._detours(), None) is None
        except NoStream:
            return False

    def stream(self) -> Stream:
        try:
            if cause := next(self._detours(), None):
                raise NoStream(cause)
            sublayers: list[Sublayer] = []
            for layer, visit in enumerate(self.blocks):
                sublayers += Block(self, layer, visit).sublayers(len(sublayers))
            return self._ends(sublayers)
        except NoStream as error:
            adapter = self.trial.adapter
            raise unsupported(
                f"{adapter.name} has no residual stream that is the sum of its layers' writes: "
                f"{error}",
                adapter.advice("blocks" if self._has_gaps() else None),
            ) from None

    def _has_gaps(self) -> bool:
        """Whether something acts on the stream between layers, as if one had been missed."""
        visits = [self._visits[block] for block in self.anatomy.blocks if block in self._visits]
        return any(a.result is not b.source for a, b in pairwise(visits))

    def _ends(self, sublayers: list[Sublayer]) -> Stream:
        """What comes before the first layer, and after the last."""
        unembed = None if self.anatomy.unembed is None else self._visits.get(self.anatomy.unembed)
        logits = self.flow.node(self.logits)
        assert logits is not None
        last = self.blocks[-1].result if self.blocks else self._last_without_layers(unembed)
        assert last is not None
        used = logits.ancestors([last])
        norms = self.flow.root.outermost(
            lambda v: v.source is last and v.result in used - {last} and not v.has_matrix
        )
        if len(norms) > 1 or not (norms or unembed):
            raise NoStream("the stream does not end in one norm and an unembedding")
        final = norms[0] if norms else unembed
        assert final is not None and final.x is not None and final.y is not None
        normed, gain = (final.result, final.y) if norms else (last, final.x), 1.0
        if unembed is not None and self.anatomy.before_unembed is None:
            source, gain = scaled(unembed.source)
            if source is not normed[0]:
                raise NoStream("more than a norm lies between the last layer and the unembedding")
        if final.x.shape[:-1] != self.tokens.shape:
            raise NoStream("the stream is cut to its last position before the final norm")

        earlier = [v for v in self.flow.root.all() if v.module is final.module and v is not final]
        if any(block.holds(visit) for block in self.blocks for visit in earlier):
            raise NoStream("its layers share its final norm")

        first = self.blocks[0] if self.blocks else final
        assert first.source is not None and first.x is not None
        start, scale = scaled(first.source)
        assert start is not None
        positions = None
        added = start.constant if start.op == "add" else None
        if isinstance(added, Tensor) and added.numel() % first.x[0].numel() == 0:
            positions = (scale * added).reshape(-1, *first.x.shape[1:])[:1]
        return Stream(
            *(sublayers, first.x, positions, final.module, part(final) if norms else None, gain),
            *(None if unembed is None else part(unembed), normed[1], self.logits),
            final_call=len(earlier),
        )

    def _last_without_layers(self, unembed: Visit | None) -> Node | None:
        assert unembed is not None and unembed.outer is not None
        before = [v for v in unembed.outer.inner if v.result is unembed.source is not v.source]
        return before[0].source if before and not before[0].has_matrix else unembed.source


def _from_outside(result: Node, source: Node, visit: Visit | None) -> bool:
    """Whether `result` uses an activation from before `source`. Ids and masks do not count."""
    for node in result.ancestors([source]):
        outside = node.order < source.order or (visit is not None and not visit.holds(node.visit))
        if node is not source and outside and node.value.is_floating_point():
            return True
    return False
