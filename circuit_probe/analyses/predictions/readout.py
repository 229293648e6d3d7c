"""The value that is explained: a token's logit, minus another's or minus the mean logit."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.stream_ends import unembedding

Streams = Float[Tensor, "row d_model"]
"""A row for each run: its final residual stream at the last position. On the CPU."""

_COLUMNS = 8192
"""The unembedding is read this many tokens at a time, so that it is never copied whole."""
_NO_RISE = 1e-6
"""A write that raises a logit by less than this does not promote its token."""


class Readout:
    def __init__(self, session: Session, token: int, against: int | None) -> None:
        self.token, self.against = token, against
        self._end, self._dtype = session.once(unembedding), session.dtype
        self._n_tokens = session.vocabulary.n_tokens
        end = self._end
        weight, bias = end.affine.weight, end.affine.bias.cpu().double()
        if against is None:
            totals = (part.to(self._dtype).sum(1).cpu() for part in weight.split(_COLUMNS, 1))
            rival = torch.stack(list(totals)).double().sum(0) / weight.shape[1]
        else:
            rival = weight[:, against].cpu().double()
        read = end.gain * end.scale * (weight[:, token].cpu().double() - rival)
        self._direction = end.norm.centred(read * self._norm_gain())
        self.constant = end.gain * float(self.of_logits(bias))
        """The part of the value that comes from the last norm's bias, and the unembedding's."""
        if end.norm.bias is not None:
            self.constant += float(read @ end.norm.bias.cpu().double())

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
        end = self._end
        if end.cap is None:
            return self.before_cap(streams)
        linear = self._times_unembedding(end.scale * end.norm(streams)) + end.affine.bias.cpu()
        return self.of_logits(end.capped(end.gain * linear))

    def promoted(self, writes: Streams, count: int) -> list[list[int]]:
        """The tokens whose logits each write raises most above the rest, by its direct path."""
        read = self._end.norm.centred(writes) * self._norm_gain()
        logits = self._times_unembedding(read)[:, : self._n_tokens]
        top = logits.topk(min(count, self._n_tokens))
        raised = top.values > logits.mean(1, keepdim=True) + _NO_RISE
        return [ids[kept].tolist() for ids, kept in zip(top.indices, raised, strict=True)]

    def _norm_gain(self) -> Tensor | float:
        return 1.0 if self._end.norm.gain is None else self._end.norm.gain.cpu()

    def _times_unembedding(self, rows: Streams) -> Float[Tensor, "row d_vocab"]:
        weight = self._end.affine.weight
        rows = rows.to(self._dtype).to(weight.device)
        return torch.cat([rows @ part.to(rows) for part in weight.split(_COLUMNS, 1)], 1).cpu()
