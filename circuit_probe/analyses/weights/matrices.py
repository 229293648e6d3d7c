"""QK circuits, OV circuits and virtual weights, as `FactoredMatrix` objects."""

from __future__ import annotations

from typing import Literal

from transformer_lens import FactoredMatrix
from typing_extensions import Unpack

from circuit_probe.analyses.weights.folding import FoldedWeights, fold
from circuit_probe.engine.options import WeightOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import InputError, check_choice
from circuit_probe.labels import Head, HeadLike, parse_head


@analysis
def qk_circuit(
    model: Model,
    head: HeadLike,
    *,
    offset: int | None = None,
    key_via: HeadLike | None = None,
    **options: Unpack[WeightOptions],
) -> FactoredMatrix:
    """Read a head's QK circuit, `W_E W_QK W_Eᵀ`: how much each token attends to each other one.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        head: Such as `"L1H2"`.
        offset: The query's position minus the key's. Models with rotary positions need it.
        key_via: An earlier head, through whose `W_OV` the key's token goes first.
        **options: `dtype`.

    Returns:
        A TransformerLens `FactoredMatrix` `[destination, source]`, without the softmax's scale.
        Index it, or take `.AB` for the whole product.

    Example:
        >>> qk = cp.qk_circuit("wired-2l", "L1H0", key_via="L0H0")
        >>> qk.AB[65].argmax().item()  # A token looks for the key that follows itself.
        65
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
def ov_circuit(model: Model, head: HeadLike, **options: Unpack[WeightOptions]) -> FactoredMatrix:
    """Read a head's OV circuit, `W_E W_OV W_U`: how attending to a token changes each logit.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        head: Such as `"L1H2"`.
        **options: `dtype`.

    Returns:
        A TransformerLens `FactoredMatrix` `[source, output]`.

    Example:
        >>> cp.ov_circuit("wired-2l", "L1H0").AB[65].argmax().item()  # It copies.
        65
    """
    session = open_session(model, **options)
    weights = fold(session)
    ov = _ov(weights, _one(weights, head))
    return FactoredMatrix(weights.W_E @ ov.A, ov.B @ weights.unembed.W_U)


@analysis
def virtual_weights(
    model: Model,
    source: HeadLike,
    head: HeadLike,
    kind: Literal["Q", "K", "V"],
    **options: Unpack[WeightOptions],
) -> FactoredMatrix:
    """Read the matrix by which a head reads what an earlier head writes.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        source: The earlier head, marked ¹ below.
        head: The later head, marked ².
        kind: `"Q"` gives `W_OV¹ W_QK²`, `"K"` gives `W_QK² W_OV¹ᵀ`, and `"V"` `W_OV¹ W_OV²`.
        **options: `dtype`.

    Returns:
        A TransformerLens `FactoredMatrix` `[d_model, d_model]`.

    Example:
        >>> tuple(cp.virtual_weights("toy-2l", "L0H5", "L1H2", "K").shape)
        (128, 128)
    """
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


def _one(weights: FoldedWeights, head: HeadLike) -> Head:
    return weights.session.heads(head if isinstance(head, str) else [parse_head(head)])[0]


def _earlier(weights: FoldedWeights, source: HeadLike, head: Head) -> Head:
    found = _one(weights, source)
    if found.layer >= head.layer:
        raise InputError(
            f"{head.label} cannot read {found.label}. Name a head of an earlier layer."
        )
    return found
