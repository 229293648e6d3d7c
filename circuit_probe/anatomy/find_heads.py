"""The projections on either side of a traced block's heads, and what follows them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from circuit_probe.adapters.base import InlineHeads
from circuit_probe.anatomy.dataflow import Node, Visit, part, scaled
from circuit_probe.anatomy.parts import Heads, Part
from circuit_probe.anatomy.trial_run import differ

if TYPE_CHECKING:
    from circuit_probe.anatomy.find_sublayers import Block


def find_heads(
    block: Block, write: Node, body: set[Node], sources: set[Any], gain: float
) -> Heads | None:
    """`body` made `write` from `sources`. `None` where the write is not a sum over heads."""
    core = block.trace.anatomy.attention[block.layer].module
    attention = next(v for v in block.visit.all() if v.module is core)
    if inline := block.trace.trial.adapter.inline_heads(block.layer):
        found = _inline(block, attention, inline, sources)
    else:
        found = _of_modules(block, attention, body, sources)
    if found is None:
        return None
    (heads, made), (last, factor) = found, scaled(write)
    if last is not made:
        norms = [v for v in block.visit.all() if v.source is made and v.result is last]
        if not norms or norms[0].has_matrix:
            return None
        heads.after = part(norms[0])
    heads.gain = gain * factor
    return heads


Found = tuple[Heads, Node | None] | None
"""The heads, and what their output projection gives."""


def _inline(block: Block, attention: Visit, inline: InlineHeads, sources: set[Any]) -> Found:
    trace, shown = block.trace, {v.module: v for v in attention.all()}
    normed = next(
        (part(v).y for v in block.visit.all() if v.result in sources), part(block.visit).x
    )
    projections = [Part(m, normed, part(shown[m]).y.flatten(2)) for m, _, _ in inline.projections]
    output = Part(inline.output[0], trace.z_values[block.layer].flatten(2), part(attention).y)
    sample = trace.samples[block.layer]
    return Heads(projections, output, None, 1.0, attention.module, False, sample), attention.result


def _of_modules(block: Block, attention: Visit, body: set[Node], sources: set[Any]) -> Found:
    z, values = block.trace.z[block.layer], block.trace.z_values[block.layer]
    later = {n for n in body if n.order >= z.order and z in n.ancestors([z, *block.states])}
    outputs = block.visit.outermost(lambda v: v.has_matrix and v.source in later)
    if len(outputs) != 1 or not block.takes_tokens(outputs[0]):
        return None
    output, source = part(outputs[0]), outputs[0].source
    assert source is not None
    gated = differ(output.x, values, 1e-6)
    before_gate = (parent.value for parent in source.parents if parent in later)
    if gated and (source.op != "mul" or all(differ(x, values, 1e-6) for x in before_gate)):
        return None

    earlier, whole = body - later, attention
    inputs = block.visit.outermost(
        lambda v: v.has_matrix and v.source in sources and v.result in earlier
    )
    inputs = inputs if all(map(block.takes_tokens, inputs)) else []
    while whole.outer is not None and not all(map(whole.holds, inputs)):
        whole = whole.outer
    sample = block.trace.samples[block.layer]
    heads = Heads(list(map(part, inputs)), output, None, 1.0, whole.module, gated, sample)
    return heads, outputs[0].result
