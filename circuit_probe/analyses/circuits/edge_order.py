"""Which nodes can feed which, judged from their labels alone, for work that has no model."""

from __future__ import annotations

from circuit_probe.labels import Place

SOURCE_KINDS = ("embed", "head", "mlp", "mixer")
HEAD_INPUTS = ("query", "key", "value")
TARGET_KINDS = (*HEAD_INPUTS, "mlp", "mixer", "logits")


def can_feed(source: Place, target: Place, parallel: bool) -> bool:
    """Whether that edge exists. In a `parallel` block, an MLP does not read its layer's heads."""
    if source.kind not in SOURCE_KINDS or target.kind not in TARGET_KINDS:
        return False
    if source.layer is None or target.layer is None:  # The embedding, or the logits.
        return True
    in_one_block = source.kind != "mlp" and target.kind == "mlp" and not parallel
    return source.layer < target.layer or (source.layer == target.layer and in_one_block)


def node_of(target: Place) -> Place:
    """The head whose query, key or value this is. Any other target is its own node."""
    return Place("head", target.layer, target.unit) if target.kind in HEAD_INPUTS else target
