"""Which heads attend by distance alone, whatever the tokens are."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from typing_extensions import Unpack

from circuit_probe.analyses.weights.folding import fold
from circuit_probe.engine.options import WeightOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.stream_ends import Embedding
from circuit_probe.engine.sites import Hooks, Site
from circuit_probe.errors import check_integer
from circuit_probe.models.hooks.attention import Attention
from circuit_probe.progress import track
from circuit_probe.tables import head_columns, make_table

_DEFAULT_LENGTH = 1024
"""Positional heads look at nearby tokens, so a longer profile adds little."""
_MAX_LENGTH = 8192
"""One head's pattern at this length takes 256 MiB."""


@analysis
def positional_profile(
    model: Model, *, seq_len: int | None = None, **options: Unpack[WeightOptions]
) -> pd.DataFrame:
    """Read how far back each head attends when all tokens are alike.

    Every token is given the mean embedding, and earlier layers are taken to write nothing, so
    this describes layer 0 best. The first position, where idle heads rest, is left out.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        seq_len: The number of positions. By default the model's context, up to 1,024.
        **options: `dtype`.

    Returns:
        A row for each head and `offset`, the query's position minus the key's, with the mean
        `attention` there.

    Example:
        >>> profile = cp.positional_profile("wired-2l", seq_len=8).query("label == 'L0H0'")
        >>> profile.nlargest(1, "attention")["offset"].item()
        1
    """
    session = open_session(model, **options)
    weights = fold(session)
    longest = min(session.n_ctx or _MAX_LENGTH, _MAX_LENGTH)
    seq_len = min(longest, _DEFAULT_LENGTH) if seq_len is None else seq_len
    n = check_integer("seq_len", seq_len, 2, longest)
    weights.require_token_tables()
    embedding, tokens = session.once(Embedding), session.trial.tokens[:1, :1].expand(1, n)
    everything = torch.arange(session.d_vocab, device=session.device)
    # Added to the stream, this turns the token that is run into the mean token.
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
            (Site("residual", index), lambda stream: stream + shift.to(stream)),
            (Site("view", index), measure),
        ]
        session.run_bare(tokens, hooks, shortcut=session.only(index))
    heads = session.all_heads()
    columns = {name: values.repeat(n - 1) for name, values in head_columns(heads).items()}
    columns |= {"offset": np.tile(np.arange(n - 1), len(heads))}
    return make_table(columns | {"attention": torch.cat(profiles)}, weights.attrs(seq_len=n))
