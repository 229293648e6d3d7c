"""QK circuits, OV circuits and virtual weights, as `FactoredMatrix` objects."""

from __future__ import annotations

from typing import Any

from transformer_lens import FactoredMatrix
from typing_extensions import Unpack

from circuit_probe.errors import InputError, check_choice
from circuit_probe.labels import Head, parse_head
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import WeightOptions
from circuit_probe.weights.folding import FoldedWeights, fold


@analysis
def qk_circuit(
    model: Model,
    head: Any,
    *,
    offset: int | None = None,
    key_via: Any = None,
    **options: Unpack[WeightOptions],
) -> FactoredMatrix:
    """`W_E W_QK W_Eᵀ`, `[destination, source]`.

    With rotary positions it depends on `offset`, the query's position less the key's. `key_via`
    sends the source through an earlier head's OV circuit first.
    """
    session = open_session(model, **options)
    weights = fold(session)
    head = _one(weights, head)
    layer = weights.layer(head.layer)
    if offset is None and layer.geometry.rotary:
        raise InputError(
            f"{weights.session.name} has rotary positions, so its QK circuit depends on the "
            "distance from key to query. Pass offset=, such as offset=1 for the previous token."
        )
    offset = weights.check_offset(0 if offset is None else offset)
    W_Q = layer.geometry.turned(layer.W_Q[head.head], 0, offset)
    W_K = layer.geometry.turned(layer.W_K[head.head], 1, 0)
    if key_via is not None:
        W_K = (_ov(weights, _earlier(weights, key_via, head)) @ W_K).AB
    return FactoredMatrix(weights.W_E @ W_Q, (weights.W_E @ W_K).T)


@analysis
def ov_circuit(model: Model, head: Any, **options: Unpack[WeightOptions]) -> FactoredMatrix:
    """`W_E W_OV W_U`, `[source, output]`."""
    session = open_session(model, **options)
    weights = fold(session)
    ov = _ov(weights, _one(weights, head))
    return FactoredMatrix(weights.W_E @ ov.A, ov.B @ weights.unembed.W_U)


@analysis
def virtual_weights(
    model: Model, source: Any, head: Any, kind: str, **options: Unpack[WeightOptions]
) -> FactoredMatrix:
    """How `head` reads `source`: `W_OV¹ W_QK²` (Q), `W_QK² W_OV¹ᵀ` (K) or `W_OV¹ W_OV²` (V)."""
    session = open_session(model, **options)
    check_choice("kind", kind, ("Q", "K", "V"))
    weights = fold(session)
    head = _one(weights, head)
    written = _ov(weights, _earlier(weights, source, head))
    if kind == "V":
        first, second = written, _ov(weights, head)
    else:
        layer = weights.layer(head.layer)
        qk = FactoredMatrix(layer.W_Q[head.head], layer.W_K[head.head].T)
        first, second = (written, qk) if kind == "Q" else (qk, written.T)
    return FactoredMatrix(first.A, first.B @ second.A @ second.B)


def _ov(weights: FoldedWeights, head: Head) -> FactoredMatrix:
    layer = weights.layer(head.layer)
    return FactoredMatrix(layer.W_V[head.head], layer.W_O[head.head])


def _one(weights: FoldedWeights, head: Any) -> Head:
    return weights.session.heads(head if isinstance(head, str) else [parse_head(head)])[0]


def _earlier(weights: FoldedWeights, source: Any, head: Head) -> Head:
    found = _one(weights, source)
    if found.layer >= head.layer:
        raise InputError(
            f"{head.label} cannot read {found.label}. Name a head of an earlier layer."
        )
    return found
