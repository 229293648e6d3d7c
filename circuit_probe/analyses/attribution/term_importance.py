"""How much each order of paths lowers the loss."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd
import torch
from typing_extensions import Unpack

from circuit_probe.analyses.attribution.frozen_run import FrozenRun, Residual
from circuit_probe.analyses.weights.folding import fold
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.options import ScoringOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.next_token_loss import (
    counted_positions,
    next_token_losses,
    per_sequence,
    require_loss,
)
from circuit_probe.tables import make_table, mean_and_sem


@analysis
def term_importance(
    model: Model, prompts: PromptsLike | None = None, **options: Unpack[ScoringOptions]
) -> pd.DataFrame:
    """Measure how much the paths through no head, one head, two heads and so on lower the loss.

    Attention patterns, the norms' scales and the MLPs' outputs are held at their real values.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        prompts: Text, ids, or what holds them. `None` means `cp.repeated_tokens`.
        **options: `n_sequences`, `seq_len`, `period`, `seed`, `prepend_bos`, `truncate`,
            `tokenizer`, `batch_size` and `dtype`.

    Returns:
        A row for each `order`. `loss` is in nats, with only the paths through at most that many
        heads. `marginal` is its fall from the row before, or for order 0 from a uniform guess.
        In a chat with a reply, only the assistant's tokens count.

    Example:
        >>> cp.term_importance("wired-2l", n_sequences=2).nlargest(1, "marginal")["order"].item()
        1
    """
    session = open_session(model, **options)
    weights = fold(session)
    read = session.prompts(prompts)
    require_loss(read)
    losses = np.empty((len(read), len(session.layers(None)) + 1))
    for batch in session.batches(read, "Freezing patterns"):
        at, rows = counted_positions(batch, read), batch.prompt_index.tolist()
        frozen = FrozenRun(session, batch, at)
        for order, stream in enumerate(_streams_by_order(frozen)):
            logits = weights.logits(weights.final.norm.centred(stream[at]) / frozen.final_scale[at])
            losses[rows, order] = per_sequence(next_token_losses(logits, batch, at))
        real = per_sequence(next_token_losses(frozen.logits, batch, at))
        frozen.check("The loss of all orders", torch.tensor(losses[rows, -1]), torch.tensor(real))

    uniform = np.full((len(read), 1), math.log(len(weights.unembed.b_U)))
    marginal, sem, _ = mean_and_sem(-np.diff(losses, prepend=uniform))
    columns = {
        "order": np.arange(losses.shape[1]),
        "loss": losses.mean(0),
        "marginal": marginal,
        "marginal_sem": sem,
    }
    return make_table(columns, session.attrs(read.settings))


def _streams_by_order(frozen: FrozenRun) -> list[Residual]:
    """Residual `n` holds the paths up to order `n`: its heads read stream `n − 1`."""
    streams = [torch.stack(list(frozen.starts().values())).sum(0)]
    for index in range(frozen.session.n_layers):
        if index in frozen.session.anatomy.attention:
            layer = frozen.weights.layer(index)
            mixing, bias = frozen.mixing(layer)
            written = [bias]
            for stream in streams:
                values = torch.einsum("bpd,hde->bhpe", stream, layer.W_V)
                written.append(bias + torch.einsum("bhpe,hed->bpd", mixing @ values, layer.W_O))
            streams = [s + w for s, w in zip([*streams, streams[-1]], written, strict=True)]
        others = sum(write for _, write in frozen.writes(index))
        streams = [stream + others for stream in streams]
    return streams
