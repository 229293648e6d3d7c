"""How heads share the residual stream, and which act as convolutions over positions."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.errors import check_integer
from circuit_probe.models.toy.positions import causal_mask
from circuit_probe.progress import track
from circuit_probe.tables import head_columns, make_table
from circuit_probe.weights.algebra import eigenvalue_positivity, frobenius, reduced
from circuit_probe.weights.folding import Reads, fold, norm_scale

DEFAULT_PROFILE_LENGTH, MAX_PROFILE_LENGTH = 1024, 8192

_SUBSPACES = ("qk_rank", "ov_rank", "reads_tokens", "reads_positions", "writes_logits", "erases")


def subspaces(model: Any, *, dtype: Any = "float32") -> pd.DataFrame:
    """Each head's effective ranks, what it reads and writes, and whether it erases."""
    weights = fold(model, dtype=dtype)
    tokens, logits = _gram(weights.W_E), _gram(weights.unembed.W_U.T)
    positions = tokens * torch.nan if weights.W_pos is None else _gram(weights.W_pos)
    rows = [torch.zeros(0, len(_SUBSPACES))]
    for index in range(weights.adapter.n_layers):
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
    return make_table(head_columns(weights.adapter.all_heads()) | columns, weights.attrs())


def positional_profile(
    model: Any, *, seq_len: int | None = None, dtype: Any = "float32"
) -> pd.DataFrame:
    """Attention by `offset = query − key`, when every token is the mean embedding.

    Earlier layers are taken to write nothing, so this describes layer 0 best. Key 0 is left out.
    `seq_len` defaults to the context, or 1024 if that is longer.
    """
    weights = fold(model, dtype=dtype)
    adapter = weights.adapter
    longest = min(adapter.n_ctx or MAX_PROFILE_LENGTH, MAX_PROFILE_LENGTH)
    seq_len = min(longest, DEFAULT_PROFILE_LENGTH) if seq_len is None else seq_len
    n = check_integer("seq_len", seq_len, 2, longest)
    at = torch.arange(n, device=adapter.device)
    stream = weights.W_E.mean(0).expand(n, -1)
    if weights.W_pos is not None and not weights.layout.shortformer:
        stream = stream + weights.W_pos[:n]
    query, key = torch.tril_indices(n - 1, n - 1, device=adapter.device) + 1

    profiles = [torch.zeros(0)]
    for index in track(range(adapter.n_layers), "Reading positions"):
        layer = weights.layer(index)
        normalized = stream / norm_scale(stream, layer.norm)
        q = normalized @ layer.W_Q + layer.b_Q[:, None]
        k = normalized @ layer.W_K + layer.b_K[:, None]
        if weights.W_pos is not None and weights.layout.shortformer:
            to_q, to_k = layer.position_readers
            q, k = q + weights.W_pos[:n] @ to_q, k + weights.W_pos[:n] @ to_k
        hidden = ~causal_mask(n, layer.window, adapter.device)
        for head_q, head_k in zip(layer.turned(q, at), layer.turned(k, at), strict=True):
            pattern = (head_q @ head_k.T * layer.scale).masked_fill_(hidden, -torch.inf).softmax(1)
            total = pattern.new_zeros(n - 1).index_add_(0, query - key, pattern[query, key])
            profiles.append((total / (n - 1 - at[:-1])).cpu())
    heads = adapter.all_heads()
    columns = {name: values.repeat(n - 1) for name, values in head_columns(heads).items()}
    columns |= {"offset": np.tile(np.arange(n - 1), len(heads))}
    return make_table(columns | {"attention": torch.cat(profiles)}, weights.attrs(seq_len=n))


def _gram(rows: Float[Tensor, "n d_model"]) -> Float[Tensor, "d_model d_model"]:
    """`XᵀX` for `X` of unit norm."""
    gram = rows.T @ rows
    return gram / gram.trace()


def _overlap(gram: Float[Tensor, "d_model d_model"], factor: Reads) -> Float[Tensor, "head"]:
    """The composition formula `‖X B‖ / (‖X‖ ‖B‖)`."""
    return ((gram @ factor) * factor).sum((1, 2)).clamp(min=0).sqrt() / frobenius(factor)


def _rank(factor: Reads) -> Float[Tensor, "head"]:
    """`(Σσ²)² / Σσ⁴`."""
    unit = factor / frobenius(factor)[:, None, None]
    return frobenius(unit.mT @ unit) ** -2
