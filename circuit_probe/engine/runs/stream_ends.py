"""The embedding and the unembedding as plain arithmetic, checked against the model's own."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.models.anatomy.read_weights import Affine, Norm, read_affine, read_norm
from circuit_probe.models.anatomy.refusals import unsupported
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.hooks.stored_weights import stored_parameters

_LOOKUP_ROWS = 8192
"""Tokens in each run, where the embedding has to be run because it is no plain table."""


@dataclass
class Unembedding:
    """`cap × tanh(gain × affine(scale × norm(stream)) / cap)`, or the same with no cap."""

    norm: Norm
    affine: Affine
    scale: float
    gain: float = 1.0
    cap: float | None = None

    def capped(self, logits: Tensor) -> Tensor:
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()

    def logits(self, stream: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_vocab"]:
        return self.capped(self.gain * self.affine(self.scale * self.norm(stream)))

    def logits_of(
        self, stream: Float[Tensor, "row d_model"], ids: Int[Tensor, "row token"]
    ) -> Float[Tensor, "row token"]:
        """The logits of only these tokens, which is far cheaper than all of them."""
        weight, bias = self.affine.weight, self.affine.bias
        rows, normed = weight.T[ids.to(weight.device)].to(stream), self.scale * self.norm(stream)
        linear = (rows * normed[:, None]).sum(2) + bias[ids.to(bias.device)].to(stream)
        return self.capped(self.gain * linear)


def unembedding(session: Session) -> Unembedding:
    session.require_logits()
    stream, trial = session.stream, session.trial
    norm = read_norm(trial, stream.final_norm)
    if stream.unembed is None:  # The model multiplies by its embedding itself.
        tied = stored_parameters(session.anatomy.embed)[0]
        found = Unembedding(norm, Affine(tied.T, stream.logits.new_zeros(len(tied))), 1.0)
        made = found.affine(stream.normed)
    else:
        found = Unembedding(norm, read_affine(trial, stream.unembed), stream.final_gain)
        small, large = _small_and_huge(session, stream.unembed.module, stream.unembed.y.shape[-1])
        found.gain = round(small * 2**12, 6) if round(small * 2**12, 4) == 1 else small * 2**12
        found.cap = large if large < found.gain * 2**19 else None
        made = found.capped(found.gain * stream.unembed.y)
    if differ(made, stream.logits, 1e-4):
        raise unsupported(
            f"The logits of {session.name} are not a linear map of its stream, with at most a soft "
            "cap, so they cannot be taken apart"
        )
    return found


def _small_and_huge(session: Session, unembed: nn.Module, width: int) -> tuple[float, float]:
    """The logits that the model makes of a small output of its unembedding, and of a huge one.

    The first shows any gain that follows the unembedding, and the second any soft cap.
    """
    tokens = session.trial.tokens[:, :1]
    values = torch.tensor([2.0**-12, 2.0**20], dtype=session.trial.dtype, device=session.device)

    def given(forward: Any, args: Any, kwargs: Any) -> Tensor:
        return values.to(args[0].device)[None, :, None].repeat(1, 1, width)

    at = torch.ones_like(tokens).bool()
    logits = session.run_bare(
        tokens, logits_at=at, shortcut=session.only(None), around=[(unembed, given)]
    )
    small, large = logits[-2:].cpu().median(1).values.tolist()
    return small, large


class Embedding:
    """What a token and a position put into the stream, after any scaling or norm."""

    def __init__(self, session: Session) -> None:
        self._session, stream = session, session.stream
        self._table = stored_parameters(session.anatomy.embed)[0]
        self.has_positions = stream.positions is not None
        self._first = 0 if stream.positions is None else stream.positions[0, 0].to(session.device)
        of_tokens = stream.embedded - (0 if stream.positions is None else stream.positions)
        tokens = session.trial.tokens
        self._plain = not self._table.is_meta and not differ(self._rows(tokens), of_tokens, 1e-5)
        self.additive = self._plain or not differ(self.tokens(tokens), of_tokens)

    def tokens(self, ids: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        """A copy, in full precision."""
        if self._plain:
            return self._rows(ids)
        pieces = ids.reshape(-1, 1).split(_LOOKUP_ROWS)
        return (torch.cat([self._run(each) for each in pieces]) - self._first).view(*ids.shape, -1)

    @cached_property
    def positions(self) -> Float[Tensor, "n_ctx d_model"] | None:
        if not self.has_positions:
            return None
        ids = self._session.trial.tokens[:1, :1].expand(1, self._session.n_ctx or 1024)
        return (self._run(ids) - self.tokens(ids[:, :1]))[0]

    def _rows(self, ids: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        rows = self._table[ids.to(self._table.device)]
        return rows.to(self._session.device).to(self._session.trial.dtype)

    def _run(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_model"]:
        kept, site = Recording(), Site("residual", 0)
        self._session.run_bare(tokens, kept.hooks([site]))
        return kept[site].to(self._session.device)
