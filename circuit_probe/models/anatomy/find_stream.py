"""Finding the residual stream in the dataflow of a trial run: its readers and its writers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

from torch import Tensor

from circuit_probe.models.anatomy.dataflow import Node, TracedRun, Visit, part, scaled
from circuit_probe.models.anatomy.find_sublayers import BlockSplitter, NoStream
from circuit_probe.models.anatomy.parts import Anatomy, Stream, Sublayer
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.anatomy.trial_run import TrialRun


class Trace:
    """How a model's layers are joined. Only analyses that need more than attention ask for it."""

    def __init__(self, trial: TrialRun, anatomy: Anatomy) -> None:
        self.run, self.anatomy = TracedRun(trial, anatomy), anatomy

    @cached_property
    def blocks(self) -> list[Visit]:
        if any(self.run.runs[block] != 1 for block in self.anatomy.blocks):
            raise NoStream("it does not run each of its layers once")
        return [self.run.visits[block] for block in self.anatomy.blocks]

    def _detours(self) -> Iterator[str]:
        """Describe whatever reaches a layer, or the logits, other than by the stream."""
        for layer, visit in enumerate(self.blocks):
            if visit.source is None or visit.result is None or visit.x is None:
                yield f"layer {layer} is not given the stream"
            elif visit.x.shape[:-1] != self.run.tokens.shape:
                yield f"layer {layer} takes {tuple(visit.x.shape)}, not [batch, pos, width]"
            elif layer and visit.source is not self.blocks[layer - 1].result:
                yield f"the stream is changed between layers {layer - 1} and {layer}"
            elif _from_outside(visit.result, visit.source, visit):
                yield f"layer {layer} is given more than the stream"
        last = self.blocks[-1].result if self.blocks else None
        logits = self.run.flow.node(self.run.logits)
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
        """Ask only once: a stream that is found keeps what it needs, and the rest is freed."""
        try:
            if cause := next(self._detours(), None):
                raise NoStream(cause)
            sublayers: list[Sublayer] = []
            for layer, visit in enumerate(self.blocks):
                sublayers += BlockSplitter(self.run, layer, visit).sublayers(len(sublayers))
            found = self._ends(sublayers)
        except NoStream as error:
            adapter = self.run.trial.adapter
            raise unsupported(
                f"{adapter.name} has no residual stream that is the sum of its layers' writes: "
                f"{error}",
                adapter.advice("blocks" if self._has_gaps() else None),
            ) from None
        self.resumable, self.blocks = True, [copy.copy(visit) for visit in self.blocks]
        self.run.flow.release()
        return found

    def _has_gaps(self) -> bool:
        """Whether something acts on the stream between layers, as if one had been missed."""
        visits = filter(None, map(self.run.visits.get, self.anatomy.blocks))
        return any(a.result is not b.source for a, b in pairwise(visits))

    def _ends(self, sublayers: list[Sublayer]) -> Stream:
        """Add what comes before the first layer and after the last, to make the `Stream`."""
        unembed = next((v for m, v in self.run.visits.items() if m is self.anatomy.unembed), None)
        logits = self.run.flow.node(self.run.logits)
        assert logits is not None
        last = self.blocks[-1].result if self.blocks else self._last_without_layers(unembed)
        assert last is not None
        used = logits.ancestors([last])
        norms = self.run.flow.root.outermost(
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
        if final.x.shape[:-1] != self.run.tokens.shape:
            raise NoStream("the stream is cut to its last position before the final norm")

        earlier = [
            v for v in self.run.flow.root.all() if v.module is final.module and v is not final
        ]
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
            *(None if unembed is None else part(unembed), normed[1], self.run.logits),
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
