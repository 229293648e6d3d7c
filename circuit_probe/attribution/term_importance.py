"""How much each order of paths lowers the loss."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from typing_extensions import Unpack

from circuit_probe.attribution.frozen_run import FrozenRun, Stream
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.next_token_loss import (
    counted_positions,
    next_token_losses,
    per_sequence,
    require_loss,
)
from circuit_probe.runtime.options import ScoringOptions
from circuit_probe.tables import make_table, mean_and_sem
from circuit_probe.weights.folding import fold


@analysis
def term_importance(
    model: Model, prompts: Any = None, **options: Unpack[ScoringOptions]
) -> pd.DataFrame:
    """The loss with only the paths through at most `order` heads, and its fall from the last."""
    session = open_session(model, **options)
    weights = fold(session)
    read = session.prompts(prompts)
    require_loss(read)
    losses = np.empty((len(read), len(session.layers(None)) + 1))
    for batch in session.batches(read, "Freezing patterns"):
        at, rows = counted_positions(batch, read), batch.prompt_index.tolist()
        trace = FrozenRun(session, batch, at)
        for order, stream in enumerate(_streams_by_order(trace)):
            logits = weights.logits(weights.final.norm.centred(stream[at]) / trace.final_scale[at])
            losses[rows, order] = per_sequence(next_token_losses(logits, batch, at))
        real = per_sequence(next_token_losses(trace.logits, batch, at))
        trace.check("The loss of all orders", torch.tensor(losses[rows, -1]), torch.tensor(real))

    uniform = np.full((len(read), 1), math.log(len(weights.unembed.b_U)))
    marginal, sem, _ = mean_and_sem(-np.diff(losses, prepend=uniform))
    columns = {
        "order": np.arange(losses.shape[1]),
        "loss": losses.mean(0),
        "marginal": marginal,
        "marginal_sem": sem,
    }
    return make_table(columns, session.attrs(read.settings))


def _streams_by_order(trace: FrozenRun) -> list[Stream]:
    """Stream `n` holds the paths up to order `n`: its heads read stream `n − 1`."""
    streams = [torch.stack(list(trace.starts().values())).sum(0)]
    for index in range(trace.session.n_layers):
        if index in trace.session.anatomy.attention:
            layer = trace.weights.layer(index)
            mixing, bias = trace.mixing(layer)
            written = [bias]
            for stream in streams:
                values = torch.einsum("bpd,hde->bhpe", stream, layer.W_V)
                written.append(bias + torch.einsum("bhpe,hed->bpd", mixing @ values, layer.W_O))
            streams = [s + w for s, w in zip([*streams, streams[-1]], written, strict=True)]
        frozen = sum(write for _, write in trace.writes(index))
        streams = [stream + frozen for stream in streams]
    return streams
