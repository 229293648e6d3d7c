"""Whether a head's OV circuit copies, judged by its eigenvalues."""

from __future__ import annotations

from typing import Literal

import pandas as pd
import torch
from typing_extensions import Unpack

from circuit_probe.analyses.weights.algebra import eigenvalue_positivity
from circuit_probe.analyses.weights.folding import FoldedWeights, fold
from circuit_probe.engine.options import WeightOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import check_choice
from circuit_probe.progress import track
from circuit_probe.tables import head_columns, make_table


@analysis
def copying_scores(
    model: Model,
    *,
    embedding: Literal["raw", "effective"] = "raw",
    **options: Unpack[WeightOptions],
) -> pd.DataFrame:
    """Measure whether each head copies: whether it raises the logit of the token it attends to.

    The score is `Σλ / Σ|λ|` over a matrix's eigenvalues: 1 if all are positive, −1 if negative.

    Args:
        model: A model, or a name or path that `cp.load` takes.
        embedding: `"effective"` adds the first MLP's output to `W_E`. In a model with MLPs, that
            is nearer to what heads read: GPT-2's L11H10 scores +0.99 without it, and −1.00 with.
        **options: `dtype`.

    Returns:
        A row for each head. `copying` is the score of its OV circuit, `W_E W_OV W_U`, and
        `copying_residual` that of `W_OV` alone.

    Example:
        >>> cp.copying_scores("wired-2l").nlargest(1, "copying")["label"].item()
        'L1H0'
    """
    session = open_session(model, **options)
    check_choice("embedding", embedding, ("raw", "effective"))
    return copying_table(fold(session), embedding)


def copying_table(weights: FoldedWeights, embedding: str = "raw") -> pd.DataFrame:
    W_E = weights.W_E if embedding == "raw" else weights.effective_embedding()
    # The nonzero eigenvalues of A B are those of B A, here a d_head × d_head matrix.
    round_trip = weights.unembed.W_U @ W_E
    copying, residual = [torch.zeros(0)], [torch.zeros(0)]
    for index in track(weights.session.layers(None), "Reading copying"):
        layer = weights.layer(index)
        copying.append(eigenvalue_positivity(layer.W_O @ round_trip @ layer.W_V))
        residual.append(eigenvalue_positivity(layer.W_O @ layer.W_V))
    columns = {"copying": torch.cat(copying), "copying_residual": torch.cat(residual)}
    heads = head_columns(weights.session.all_heads())
    return make_table(heads | columns, weights.attrs(embedding=embedding))
