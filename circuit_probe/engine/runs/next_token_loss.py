"""The loss of predicting each next token, in nats."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.engine.runs.forward_pass import Logits
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Hooks
from circuit_probe.errors import InputError
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.inputs.prompts.score_targets import induction_targets

Losses = Float[Tensor, "batch pos"]
"""NaN at the positions that were not chosen."""


def run_losses(
    session: Session, batch: Batch, at: Bool[Tensor, "batch pos"], hooks: Hooks = (), **options: Any
) -> Losses:
    return next_token_losses(session.run(batch.tokens, hooks, logits_at=at, **options), batch, at)


def next_token_losses(logits: Logits, batch: Batch, at: Bool[Tensor, "batch pos"]) -> Losses:
    following = batch.tokens.roll(-1, dims=1)[at]
    # A few rows at a time, so that the softmax stays in the processor's cache.
    rows = max(1, 2**19 // logits.shape[1]) if logits.device.type == "cpu" else max(1, len(logits))
    pieces = zip(logits.split(rows), following.split(rows), strict=True)
    chosen = torch.cat([F.cross_entropy(x, y, reduction="none") for x, y in pieces])
    if not chosen.isfinite().all():
        raise InputError("The model's loss is not finite. Compute in float32; check the weights.")
    losses = chosen.new_full(at.shape, torch.nan)
    losses[at] = chosen
    return losses


def has_next(mask: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
    return mask & F.pad(mask[:, 1:], (0, 1))


def counted_positions(batch: Batch, prompts: Prompts) -> Bool[Tensor, "batch pos"]:
    """Positions with a next token; on random repeats, only those where induction can know it."""
    counted = has_next(batch.mask)
    if prompts.random:
        counted &= induction_targets(batch.tokens, batch.mask).count > 0
    return counted


def lacking_loss(prompts: Prompts) -> int | None:
    """The first prompt with no position that counts."""
    for index, ids in enumerate(prompts.ids):
        if len(ids) < 2 or (prompts.random and len(set(ids[:-1])) == len(ids) - 1):
            return index
    return None


def require_loss(prompts: Prompts) -> None:
    if (index := lacking_loss(prompts)) is not None:
        fix = "Lower period." if prompts.random else "Lengthen it."
        raise InputError(f"Prompt {index} has no token to predict, and so no loss. {fix}")


def per_sequence(losses: Losses) -> Float[np.ndarray, "batch"]:
    return losses.cpu().double().nanmean(1).numpy()
