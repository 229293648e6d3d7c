"""How much each order of paths lowers the loss."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
import torch

from circuit_probe.data.repeats import Period
from circuit_probe.explain.losses import counted_positions, per_sequence, require_loss
from circuit_probe.explain.trace import Stream, Trace, record_trace
from circuit_probe.runtime.inputs import prompts_for
from circuit_probe.runtime.session import next_token_losses, open_session
from circuit_probe.tables import make_table, mean_and_sem
from circuit_probe.weights.folding import fold, norm_scale


def term_importance(
    model: Any,
    prompts: Any = None,
    *,
    batch_size: int | None = None,
    n_sequences: int | None = None,
    seq_len: int | None = None,
    period: Period = None,
    seed: int = 0,
    prepend_bos: bool = True,
    truncate: bool = False,
    tokenizer: Any = None,
    dtype: Any = "float32",
) -> pd.DataFrame:
    """The loss with only the paths through at most `order` heads, and its fall from the last."""
    weights = fold(model, tokenizer, dtype)
    adapter, unembed = weights.adapter, weights.unembed
    repeats: Any = {"n_sequences": n_sequences, "seq_len": seq_len, "period": period, "seed": seed}
    read = prompts_for(adapter, prompts, prepend_bos=prepend_bos, truncate=truncate, **repeats)
    require_loss(read)
    losses = np.empty((len(read), adapter.n_layers + 1))
    with open_session(adapter, dtype, batch_size) as session:
        for batch in session.batches(read, "Freezing patterns"):
            at, rows = counted_positions(batch, read), batch.prompt_index.tolist()
            trace = record_trace(session, weights, batch, at)
            scale = trace.final_scale[at]
            for order, stream in enumerate(_streams_by_order(trace)):
                logits = torch.addmm(unembed.b_U, stream[at] / scale, unembed.W_U)
                losses[rows, order] = per_sequence(next_token_losses(logits, batch, at))
            real = per_sequence(next_token_losses(trace.logits, batch, at))
            trace.check(
                "The loss of all orders", torch.tensor(losses[rows, -1]), torch.tensor(real)
            )

    uniform = np.full((len(read), 1), math.log(len(unembed.b_U)))
    marginal, sem, _ = mean_and_sem(-np.diff(losses, prepend=uniform))
    columns = {
        "order": np.arange(losses.shape[1]),
        "loss": losses.mean(0),
        "marginal": marginal,
        "marginal_sem": sem,
    }
    return make_table(columns, adapter.attrs(dtype, read.settings))


def _streams_by_order(trace: Trace) -> list[Stream]:
    """Stream `n` holds the paths up to order `n`: its heads read stream `n − 1`."""
    streams = [torch.stack(list(trace.starts.values())).sum(0)]
    for index in range(trace.weights.adapter.n_layers):
        layer = trace.weights.layer(index)
        scale = norm_scale(trace.streams[index], layer.norm)
        pattern = trace.attention[index].pattern().to(scale)
        written = [torch.zeros_like(streams[0])]
        for stream in streams:
            values = torch.einsum("bpd,hde->bhpe", stream / scale, layer.W_V)
            written.append(torch.einsum("bhpe,hed->bpd", pattern @ values, layer.W_O))
        frozen = layer.bias + trace.mlp.get(index, 0)
        streams = [s + w + frozen for s, w in zip([*streams, streams[-1]], written, strict=True)]
    return streams
