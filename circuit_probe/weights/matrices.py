"""QK circuits, OV circuits and virtual weights, as `FactoredMatrix` objects."""

from __future__ import annotations

from typing import Any

from transformer_lens import FactoredMatrix

from circuit_probe.data.heads import Head, parse_head
from circuit_probe.errors import InputError, check_choice
from circuit_probe.weights.folding import FoldedWeights, fold


def qk_circuit(
    model: Any, head: Any, *, offset: int | None = None, key_via: Any = None, dtype: Any = "float32"
) -> FactoredMatrix:
    """`W_E W_QK W_Eᵀ`, `[destination, source]`.

    With rotary positions it depends on `offset`, the query's position less the key's. `key_via`
    sends the source through an earlier head's OV circuit first.
    """
    weights = fold(model, dtype=dtype)
    head = _one(weights, head)
    layer = weights.layer(head.layer)
    if offset is None and layer.rotary is not None:
        raise InputError(
            f"{weights.adapter.name} has rotary positions, so its QK circuit depends on the "
            "distance from key to query. Pass offset=, such as offset=1 for the previous token."
        )
    W_Q = layer.turned(layer.W_Q[head.head], weights.check_offset(0 if offset is None else offset))
    W_K = layer.turned(layer.W_K[head.head], 0)
    if key_via is not None:
        W_K = (_ov(weights, _earlier(weights, key_via, head)) @ W_K).AB
    return FactoredMatrix(weights.W_E @ W_Q, (weights.W_E @ W_K).T)


def ov_circuit(model: Any, head: Any, *, dtype: Any = "float32") -> FactoredMatrix:
    """`W_E W_OV W_U`, `[source, output]`."""
    weights = fold(model, dtype=dtype)
    ov = _ov(weights, _one(weights, head))
    return FactoredMatrix(weights.W_E @ ov.A, ov.B @ weights.unembed.W_U)


def virtual_weights(
    model: Any, source: Any, head: Any, kind: str, *, dtype: Any = "float32"
) -> FactoredMatrix:
    """How `head` reads `source`: `W_OV¹ W_QK²` (Q), `W_QK² W_OV¹ᵀ` (K) or `W_OV¹ W_OV²` (V)."""
    check_choice("kind", kind, ("Q", "K", "V"))
    weights = fold(model, dtype=dtype)
    head = _one(weights, head)
    written = _ov(weights, _earlier(weights, source, head))
    layer = weights.layer(head.layer)
    qk = FactoredMatrix(layer.W_Q[head.head], layer.W_K[head.head].T)
    first, second = {"Q": (written, qk), "K": (qk, written.T), "V": (written, _ov(weights, head))}[
        kind
    ]
    return FactoredMatrix(first.A, first.B @ second.A @ second.B)


def _ov(weights: FoldedWeights, head: Head) -> FactoredMatrix:
    layer = weights.layer(head.layer)
    return FactoredMatrix(layer.W_V[head.head], layer.W_O[head.head])


def _one(weights: FoldedWeights, head: Any) -> Head:
    return weights.adapter.heads([parse_head(head)])[0]


def _earlier(weights: FoldedWeights, source: Any, head: Head) -> Head:
    found = _one(weights, source)
    if found.layer >= head.layer:
        raise InputError(
            f"{head.label} cannot read {found.label}. Name a head of an earlier layer."
        )
    return found
