"""The loss of predicting each next token, in nats."""

from __future__ import annotations

from collections.abc import Sequence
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
from circuit_probe.inputs.prompts.positions import Positions, Prompt
from circuit_probe.inputs.prompts.score_targets import induction_targets

Losses = Float[Tensor, "batch pos"]
"""NaN at the positions that were not chosen."""
TokenMask = Bool[np.ndarray, "pos"]
"""Some tokens of one prompt."""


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


def predicting(
    batch: Batch, tokens: Sequence[TokenMask] | None = None
) -> Bool[Tensor, "batch pos"]:
    """The positions that predict these tokens, which are given for every prompt.

    By default those are the assistant's in a chat with a reply, and otherwise all.
    """
    if tokens is None:
        return has_next(batch.mask) & batch.counted().roll(-1, dims=1)
    flat = np.concatenate([tokens[index] for index in batch.prompt_index.tolist()])
    chosen = batch.mask.masked_scatter(batch.mask, torch.from_numpy(flat).to(batch.mask.device))
    return F.pad(chosen[:, 1:], (0, 1))


def counted_positions(
    batch: Batch, prompts: Prompts, tokens: Sequence[TokenMask] | None = None
) -> Bool[Tensor, "batch pos"]:
    """`predicting`; on random repeats, only where induction can know the next token."""
    counted = predicting(batch, tokens)
    if prompts.random:
        counted &= induction_targets(batch.tokens, batch.mask).count > 0
    return counted


def predicted_tokens(positions: Positions, prompt: Prompt) -> TokenMask:
    """For a loss, positions choose the tokens that are predicted. So `"generated"` is the reply."""
    entries = tuple("reply" if x == "generated" else x for x in positions.of(prompt.number))
    chosen = np.zeros(len(prompt.ids), dtype=bool)
    chosen[Positions(entries).indices(prompt)] = True
    chosen[0] = False
    if not chosen.any():
        raise InputError(
            f"In prompt {prompt.number}, positions chooses no token after the first, and nothing "
            "predicts the first. Choose the tokens whose loss should count."
        )
    return chosen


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
    has_reply = [any(x.role == "assistant" for x in each.messages) for each in prompts.roles or ()]
    if len(set(has_reply)) > 1:
        raise InputError(
            f"Prompt {has_reply.index(True)} has an assistant's message and prompt "
            f"{has_reply.index(False)} has none, so a mean would mix the loss on replies with that "
            "on whole chats. Give every chat a reply, or measure the two kinds apart."
        )
    for index, roles in enumerate(prompts.roles or ()):
        if not roles.counted(f"Prompt {index}").any():
            raise InputError(
                f"Prompt {index}'s reply is empty, or was cut off, so it has no loss to count."
            )


def per_sequence(losses: Losses) -> Float[np.ndarray, "batch"]:
    return losses.cpu().double().nanmean(1).numpy()
