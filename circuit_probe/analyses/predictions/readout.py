"""The value that is explained: a token's logit, minus another's or minus the mean logit."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.induction.direct_logits import DirectPath
from circuit_probe.engine.runs.session import Session

Streams = Float[Tensor, "row d_model"]
"""A row for each run: its final residual stream at the last position. On the CPU."""

_COLUMNS = 8192
"""The unembedding is read this many tokens at a time, so that it is never copied whole."""


class Readout:
    def __init__(self, session: Session, token: int, against: int | None) -> None:
        self.token, self.against, self.path = token, against, session.once(DirectPath)
        self._end, self._dtype = self.path.end, session.dtype
        ids = torch.tensor([token] if against is None else [token, against])
        own, *rival = self.path.directions(ids).cpu().double()
        self._direction = own - sum(rival)
        bias = self._end.norm.bias
        normed = torch.zeros_like(own) if bias is None else bias
        self.constant = float(self.of_logits(self._uncapped(normed[None])))
        """The part of the value that comes from the last norm's bias, and the unembedding's."""

    def of_logits(self, logits: Float[Tensor, "... d_vocab"]) -> Float[Tensor, "..."]:
        logits = logits.cpu().double()
        rival = logits.mean(-1) if self.against is None else logits[..., self.against]
        return logits[..., self.token] - rival

    def gradient(self, streams: Streams) -> Streams:
        """Of the value before any soft cap, with the last norm's scale held fixed."""
        return self._direction / self._end.norm.scale(streams.double())

    def before_cap(self, streams: Streams) -> Float[Tensor, "row"]:
        return (streams * self.gradient(streams)).sum(1) + self.constant

    def of_streams(self, streams: Streams) -> Float[Tensor, "row"]:
        """The value. Without a soft cap, this spares computing every token's logit."""
        if self._end.cap is None:
            return self.before_cap(streams)
        return self.of_logits(self._end.capped(self._uncapped(self._end.norm(streams))))

    def _uncapped(self, normed: Streams) -> Float[Tensor, "row d_vocab"]:
        end = self._end
        rows = (end.scale * normed).to(self._dtype).to(end.affine.weight.device)
        parts = [rows @ part.to(rows) for part in end.affine.weight.split(_COLUMNS, 1)]
        return end.gain * (torch.cat(parts, 1).cpu() + end.affine.bias.cpu())
