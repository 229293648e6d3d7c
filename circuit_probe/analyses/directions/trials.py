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
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache

from circuit_probe.analyses.steering.edit import Edit
from circuit_probe.analyses.steering.generation import end_ids, generate, pads_safely
from circuit_probe.engine.runs.edited_runs import BaseRun
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.engine.sites import Site, tap_port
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


@dataclass
class Trial:
    layer: int
    vector: Float[np.ndarray, "d_model"]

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
    most = session.options.batch_size or min(
        _MOST_ROWS, 16 * session.batch_tokens(longest) // longest
    )
    ends, replies = end_ids(session), [[[] for _ in prompts.ids] for _ in trials]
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
        for layer in {trial.layer for trial in trials}:
            vectors = np.stack([trial.vector * (trial.layer == layer) for trial in trials])
            added = torch.tensor(vectors, dtype=session.dtype).repeat_interleave(n_prompts, 0)
            add = partial(lambda v, x: x + v.to(x.device), added[:, None].to(session.device))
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


def read_replies(
    session: Session, prompts: Prompts, replies: Replies, bar: Bar
) -> tuple[Float[np.ndarray, "trial prompt d_model"], Float[np.ndarray, "trial prompt"]]:
    """What the unedited model makes of each reply: its middle layer's mean stream over the reply's
    tokens, and its median loss on them. Both are NaN for an empty reply."""
    middle, n_new = (
        Site("residual", session.n_layers // 2),
        max(1, *(len(x) for r in replies for x in r)),
    )
    streams, surprise = {}, np.empty((len(replies), len(prompts)))
    # Every prompt gets room for the longest reply, so that the trials' batches have one shape.
    padded = Prompts([np.pad(ids, (0, n_new)) for ids in prompts.ids])
    for batch in session.batches(padded, bar):
        rows, mask = batch.prompt_index.tolist(), batch.mask.cpu()
        offset = torch.arange(mask.shape[1]) - (mask.sum(1, keepdim=True) - n_new)
        lengths = torch.tensor([[len(own[row]) for row in rows] for own in replies])
        in_reply = (offset >= 0) & (offset < lengths[..., None])
        tokens = batch.tokens.cpu().repeat(len(replies), 1, 1)
        tokens[in_reply] = torch.tensor(
            [i for own in replies for row in rows for i in own[row]]
        ).long()
        predicts = in_reply.roll(-1, 2)
        base = BaseRun(session, session.memory(tokens=True), mask, predicts.any(0))
        session.run(batch.tokens, logits_at=base.flat(offset == -1), remember=base.memory)
        for some in base.stacks(lengths.sum(1).tolist(), session.batch_tokens(mask.shape[1])):
            seen, own = list[Tensor](), tokens[some].to(session.device)
            fresh = base.fresh(in_reply[some]) if base.memory.sublayers else None
            logits = session.run(
                own.flatten(0, 1),
                [(middle, lambda x, seen=seen: seen.append(x.float().cpu().clone()))],
                logits_at=base.flat(predicts[some]),
                shortcut=Shortcut(base.memory, fresh=fresh, copies=len(own)),
            )
            losses = torch.full(own.shape, torch.nan)
            following = tokens[some][in_reply[some]].to(logits.device)
            losses[in_reply[some]] = (
                F.cross_entropy(logits, following, reduction="none").float().cpu()
            )
            surprise[some, rows] = losses.nanquantile(0.5, 2).numpy()
            weights = in_reply[some] / lengths[some, :, None]
            means = torch.einsum("trp,trpw->trw", weights, seen[0].view(*own.shape, -1))
            for trial, by_row in zip(range(some.start, some.stop), means.numpy(), strict=True):
                streams |= {(trial, row): mean for row, mean in zip(rows, by_row, strict=True)}
            bar.advance(len(own) * len(rows))
    return np.array([streams[key] for key in sorted(streams)]).reshape(
        *surprise.shape, -1
    ), surprise
