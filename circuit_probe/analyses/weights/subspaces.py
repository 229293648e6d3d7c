"""How heads share the residual stream: how much of it each reads and writes, and which part."""

from __future__ import annotations

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.weights.algebra import (
    eigenvalue_positivity,
    frobenius,
    gram,
    reduced,
    unit_norm,
)
from circuit_probe.analyses.weights.folding import Reads, fold
from circuit_probe.engine.options import WeightOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.progress import track
from circuit_probe.tables import head_columns, make_table

_SUBSPACES = ("qk_rank", "ov_rank", "reads_tokens", "reads_positions", "writes_logits", "erases")


@analysis
def subspaces(model: Model, **options: Unpack[WeightOptions]) -> pd.DataFrame:
    """Measure how much of the stream each head uses, and what it reads and writes there.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        **options: `dtype`.

    Returns:
        A row for each head. `qk_rank` and `ov_rank` are the effective ranks of `W_QK` and `W_OV`.
        `reads_tokens`, `reads_positions` and `writes_logits` are composition scores with `W_E`,
        `W_pos` and `W_U`. `erases` is near 1 if the head writes the negative of what it reads.

    Example:
        >>> cp.subspaces("wired-2l").nlargest(1, "writes_logits")["label"].item()
        'L1H0'
    """
    session = open_session(model, **options)
    weights = fold(session)
    tokens, logits = _gram(weights.W_E), _gram(weights.unembed.W_U.T)
    positions = tokens * torch.nan if weights.W_pos is None else _gram(weights.W_pos)
    rows = [torch.zeros(0, len(_SUBSPACES))]
    for index in track(session.layers(None), "Reading subspaces"):
        layer = weights.layer(index)
        ov_reads = reduced(layer.W_V, layer.W_O.mT)
        found = [
            _rank(reduced(layer.W_Q, layer.W_K)),
            _rank(ov_reads),
            _overlap(tokens, ov_reads),
            _overlap(positions, reduced(*layer.position_readers)),
            _overlap(logits, reduced(layer.W_O.mT, layer.W_V)),
            -eigenvalue_positivity(layer.W_O @ layer.W_V),
        ]
        rows.append(torch.stack([column.cpu() for column in found], dim=1))
    columns = dict(zip(_SUBSPACES, torch.cat(rows).T, strict=True))
    return make_table(head_columns(weights.session.all_heads()) | columns, weights.attrs())


def _gram(rows: Float[Tensor, "n d_model"]) -> Float[Tensor, "d_model d_model"]:
    """`XᵀX` for `X` of unit norm."""
    found = gram(rows)
    return found / found.trace()


def _overlap(unit: Float[Tensor, "d_model d_model"], factor: Reads) -> Float[Tensor, "head"]:
    """The composition score `‖X B‖ / (‖X‖ ‖B‖)`, from the `_gram` of `X` and each head's `B`."""
    return ((unit @ factor) * factor).sum((1, 2)).clamp(min=0).sqrt() / frobenius(factor)


def _rank(factor: Reads) -> Float[Tensor, "head"]:
    """The effective rank, `(Σσ²)² / Σσ⁴` of the singular values."""
    unit = unit_norm(factor)
    return frobenius(unit.mT @ unit) ** -2
