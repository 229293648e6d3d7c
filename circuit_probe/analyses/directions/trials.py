"""Many steering trials on the same prompts: writing each one's replies, and reading them unedited.

A *trial* adds one vector to the stream, at each position that predicts a new token. Nothing before
the prompt's last token can change, so all trials share the work on those, and run in one batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import DynamicCache

from circuit_probe.analyses.steering.edit import Edit
from circuit_probe.analyses.steering.generation import end_ids, generate, pads_safely
from circuit_probe.engine.places.places import locate
from circuit_probe.engine.runs.edited_runs import BaseRun
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.engine.sites import Recording, Site, tap_port
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.containers import Unpadded
from circuit_probe.models.hooks.changes import Changes
from circuit_probe.models.hooks.fast_kernels import use_faster_products
from circuit_probe.models.hooks.module_io import at_input
from circuit_probe.progress import Bar

Replies = list[list[list[int]]]
"""For each trial, the ids of its reply to each prompt."""

_MOST_ROWS = 256
"""Of prompts times trials, in one batch."""
_CACHED = 16
"""How many times more tokens a batch may hold when all but its last are cached."""


@dataclass
class Trial:
    layer: int
    vector: Float[np.ndarray, "d_model"]
    """Zero is no edit."""

    @property
    def edit(self) -> Edit:
        return Edit(f"L{self.layer}", add=self.vector, positions="generated")


def write_replies(
    session: Session, prompts: Prompts, trials: Sequence[Trial], n_new: int, bar: Bar
) -> Replies:
    """The greedy replies, as `cp.generate` gives them with each trial's edit."""
    if session.is_altered or not pads_safely(session) or min(map(len, prompts.ids)) < 2:
        replies, ids = [], [Unpadded(row.tolist()) for row in prompts.ids]
        for trial in trials:
            edits = [trial.edit] if trial.vector.any() else []
            table = generate(session, ids, *edits, max_new_tokens=n_new)
            replies.append(table.iloc[:, -1].tolist())
            bar.advance(len(prompts) * n_new)
        return replies
    longest = max(map(len, prompts.ids)) + n_new
    fitting = min(_MOST_ROWS, _CACHED * session.batch_tokens(longest) // longest)
    most, ends = session.options.batch_size or fitting, end_ids(session)
    replies = [[[] for _ in prompts.ids] for _ in trials]
    for indices in prompts.plan(0, max(1, most // len(trials))):
        written = _decode(session, prompts.select(indices), trials, n_new, bar)
        for own, rows in zip(replies, written.tolist(), strict=True):
            for index, row in zip(indices, rows, strict=True):
                own[index] = list(takewhile(lambda token: token not in ends, row))
    return replies


def _decode(
    session: Session, prompts: Prompts, trials: Sequence[Trial], n_new: int, bar: Bar
) -> Int[Tensor, "trial prompt new"]:
    """Run the prompts once, and then copy their keys and values for each trial."""
    n_prompts, anatomy = len(prompts), session.anatomy
    batch = Prompts([ids[::-1] for ids in prompts.ids]).batch(range(n_prompts), session.device)
    tokens, mask = batch.tokens.flip(1), batch.mask.flip(1).long()  # Padded on the left.

    def step(tokens: Tensor, mask: Tensor, cache: object) -> Any:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        session.room.note(tokens)
        return session.adapter.network(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            return_dict=True,
        )

    with Changes() as changes:
        use_faster_products(changes, next(anatomy.embed.parameters()))
        session.precision.apply(changes)
        if anatomy.unembed is not None:
            changes.wrap(anatomy.unembed, at_input(lambda x: x[..., -1:, :]))
        cache = step(tokens[:, :-1], mask[:, :-1], None).past_key_values
        copies = torch.arange(n_prompts, device=tokens.device).repeat(len(trials))
        cache = DynamicCache.from_legacy_cache(cache) if isinstance(cache, tuple) else cache
        cache.reorder_cache(copies)
        for layer in {trial.layer for trial in trials if trial.vector.any()}:
            vectors = np.stack([trial.vector * (trial.layer == layer) for trial in trials])
            added = torch.tensor(vectors, dtype=session.dtype).to(session.device)
            add = partial(_add, added.repeat_interleave(n_prompts, 0)[:, None])
            tap_port(
                changes, session.port(Site("residual", layer)), add, lambda _: (len(copies), 1)
            )
        written, mask = [tokens[copies, -1:]], mask[copies]
        for _ in range(n_new):
            logits = step(written[-1], mask, cache).logits
            written.append(logits[:, -1:].argmax(2).to(tokens.device))
            mask = F.pad(mask, (0, 1), value=1)
            bar.advance(len(copies))
    return torch.cat(written[1:], 1).view(len(trials), n_prompts, n_new)


def _add(vectors: Float[Tensor, "row 1 d_model"], stream: Float[Tensor, "row 1 d_model"]) -> Tensor:
    return stream + vectors.to(stream.device)


def read_replies(
    session: Session, prompts: Prompts, replies: Replies, bar: Bar
) -> tuple[Float[np.ndarray, "trial prompt d_model"], Float[np.ndarray, "trial prompt"]]:
    """What the unedited model makes of each reply: its middle layer's mean stream over the reply's
    tokens, and its median loss on them. Both are NaN for an empty reply."""
    lengths = torch.tensor([list(map(len, own)) for own in replies])
    width, room = locate(session, ["embed"])[0].width, max(1, int(lengths.max()))
    streams, surprise = torch.empty(*lengths.shape, width), torch.empty(lengths.shape)
    # Each prompt gets room for the longest reply, so that all trials' batches have one shape.
    for batch in session.batches(Prompts([np.pad(ids, (0, room)) for ids in prompts.ids]), bar):
        rows, mask = batch.prompt_index.tolist(), batch.mask.cpu()
        past_prompt = torch.arange(mask.shape[1]) - (mask.sum(1, keepdim=True) - room)
        in_reply = (past_prompt >= 0) & (past_prompt < lengths[:, rows, None])
        tokens = batch.tokens.cpu().repeat(len(replies), 1, 1)
        flat = [token for own in replies for row in rows for token in own[row]]
        tokens[in_reply] = torch.tensor(flat, dtype=torch.long)
        reads, max_tokens = in_reply.any(0).roll(-1, 1), session.batch_tokens(mask.shape[1])
        base = BaseRun(session, session.memory(tokens=True), mask, reads, max_tokens)
        session.run(batch.tokens, logits_at=base.flat(past_prompt == -1), remember=base.memory)
        for some in base.stacks(in_reply.sum((1, 2)).tolist()):
            streams[some, rows], surprise[some, rows] = _read(base, tokens[some], in_reply[some])
            bar.advance(len(tokens[some]) * len(rows))
    return streams.numpy(), surprise.double().numpy()


def _read(
    base: BaseRun,
    tokens: Int[Tensor, "trial prompt pos"],
    in_reply: Bool[Tensor, "trial prompt pos"],
) -> tuple[Float[Tensor, "trial prompt d_model"], Float[Tensor, "trial prompt"]]:
    """One run, which computes only the replies and takes the prompts from `base`."""
    session, kept = base.session, Recording()
    middle = Site("residual", session.n_layers // 2)
    fresh = base.fresh(in_reply) if base.memory.sublayers else None
    logits = session.run(
        tokens.flatten(0, 1).to(session.device),
        kept.hooks([middle]),
        logits_at=base.flat(in_reply.roll(-1, 2)),
        shortcut=Shortcut(base.memory, fresh=fresh, copies=len(tokens)),
    )
    chosen = F.cross_entropy(logits, tokens[in_reply].to(logits.device), reduction="none")
    losses = torch.full(tokens.shape, torch.nan).masked_scatter(in_reply, chosen.float().cpu())
    stream = kept[middle].float().cpu().view(*tokens.shape, -1)
    mean = (stream * in_reply[..., None]).sum(2) / in_reply.sum(2, keepdim=True)
    return mean, losses.nanquantile(0.5, 2)
