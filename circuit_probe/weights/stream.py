"""How heads share the residual stream, and which act as convolutions over positions."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.errors import check_integer
from circuit_probe.hooks.attention import Attention
from circuit_probe.progress import track
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import WeightOptions
from circuit_probe.runtime.sites import Hooks, Site
from circuit_probe.runtime.stream_ends import Embedding
from circuit_probe.tables import head_columns, make_table
from circuit_probe.weights.algebra import eigenvalue_positivity, frobenius, reduced
from circuit_probe.weights.folding import Reads, fold

DEFAULT_PROFILE_LENGTH, MAX_PROFILE_LENGTH = 1024, 8192

_SUBSPACES = ("qk_rank", "ov_rank", "reads_tokens", "reads_positions", "writes_logits", "erases")


@analysis
def subspaces(model: Model, **options: Unpack[WeightOptions]) -> pd.DataFrame:
    """Each head's effective ranks, what it reads and writes, and whether it erases."""
    session = open_session(model, **options)
    weights = fold(session)
    tokens, logits = _gram(weights.W_E), _gram(weights.unembed.W_U.T)
    positions = tokens * torch.nan if weights.W_pos is None else _gram(weights.W_pos)
    rows = [torch.zeros(0, len(_SUBSPACES))]
    for index in session.layers(None):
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


@analysis
def positional_profile(
    model: Model, *, seq_len: int | None = None, **options: Unpack[WeightOptions]
) -> pd.DataFrame:
    """Attention by `offset = query − key`, when every token is the mean embedding.

    Earlier layers are taken to write nothing, so this describes layer 0 best. Key 0 is left out.
    `seq_len` defaults to the context, or 1024 if that is longer.
    """
    session = open_session(model, **options)
    weights = fold(session)
    longest = min(session.n_ctx or MAX_PROFILE_LENGTH, MAX_PROFILE_LENGTH)
    seq_len = min(longest, DEFAULT_PROFILE_LENGTH) if seq_len is None else seq_len
    n = check_integer("seq_len", seq_len, 2, longest)
    weights.require_token_tables()
    embedding, tokens = session.once(Embedding), session.trial.tokens[:1, :1].expand(1, n)
    everything = torch.arange(session.d_vocab, device=session.device)
    shift = embedding.tokens(everything).mean(0) - embedding.tokens(tokens[:, :1])
    query, key = torch.tril_indices(n - 1, n - 1, device=session.device) + 1
    profiles = [torch.zeros(0)]

    def measure(attention: Attention) -> None:
        for head in range(session.n_heads):
            pattern = attention.of_heads([head]).pattern()[0, 0].to(query.device)
            total = pattern.new_zeros(n - 1).index_add_(0, query - key, pattern[query, key])
            profiles.append(total.cpu() / torch.arange(n - 1, 0, -1))

    for index in track(session.layers(None), "Reading positions"):
        hooks: Hooks = [
            (Site("residual", index), shift.to(session.trial.dtype).add),
            (Site("view", index), measure),
        ]
        session.run_bare(tokens, hooks, shortcut=session.only(index))
    heads = session.all_heads()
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
