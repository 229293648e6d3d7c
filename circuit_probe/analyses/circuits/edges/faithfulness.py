"""How close a circuit's outputs are to the whole model's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.paired_task import PairedTask, PairValues


def summarise(
    paired: PairedTask,
    pairs: Sequence[int],
    circuit: PairValues,
    kl: PairValues,
    empty: PairValues | None = None,
) -> dict[str, float]:
    """`faithfulness`, `faithfulness_sem`, `error` and `kl`, from values for each of `pairs`.

    Faithfulness is `(circuit − empty) / (clean − empty)`. With no `empty`, that is the corrupt run.
    """
    clean, corrupt = paired.clean[list(pairs)], paired.corrupt[list(pairs)]
    empty = corrupt if empty is None else empty
    shares = Shares(paired.groups)
    shares.add(torch.from_numpy(circuit - empty), torch.from_numpy(clean - empty), pairs)
    found = {name: float(value) for name, value in shares.columns("faithfulness").items()}
    error = np.abs(circuit - clean).mean() / abs((clean - corrupt).mean())
    return found | {"error": float(error), "kl": max(0.0, float(kl.mean()))}


def kl_divergence(clean: Float[Tensor, "row d_vocab"], logits: Tensor) -> Float[Tensor, "row"]:
    """Of a prediction from the clean one, in nats. Both are given as logits."""
    wanted = clean.log_softmax(1)
    return (wanted.exp() * (wanted - logits.log_softmax(1)).where(wanted.isfinite(), 0)).sum(1)
