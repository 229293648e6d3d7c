"""A task's metric on one batch of pairs. Higher is better.

A *read* is a position whose logits are scored: the prompt's last, and in a whole answer each one
that predicts a token of it. A pair's metric is the sum over its reads.

A batch has a row for each pair. A wrong answer that goes on after it has parted from the right one
needs a row of its own, and those come last. Each row's reads are its last tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from circuit_probe.engine.runs.stream_ends import Unembedding
from circuit_probe.errors import InputError
from circuit_probe.inputs.tasks.task_ids import TaskIds
from circuit_probe.models.anatomy.read_weights import Affine

AtReads = Float[Tensor, "read width"]
"""Logits or the final stream, at each read of some copies of the batch one after another."""
Parts = Float[Tensor, "copy token pair"]
"""The metric, split over the answers' tokens. It is zero after a shorter answer's end."""

_BLOCK_LOGITS = 2**23
"""The most logits that are made at once from a stream: 32 MB, however long the answers are."""
_BLOCK_TOKENS = 4096
"""So many of the vocabulary's logits stay in a processor's cache while they are summed."""


class _Read(NamedTuple):
    row: int
    pair: int  # Counted within the batch.
    token: int  # Which of the answer's it predicts.
    right: list[int]
    wrong: list[int]


class Metric:
    """Calling it on the logits at the reads gives a value for each pair of each copy."""

    def __init__(self, task: TaskIds, indices: list[int], device: torch.device) -> None:
        self._kind, self._whole, self._numbers = task.metric, task.whole, task.pair_index[indices]
        self._index, self._lengths = torch.tensor(indices), task.answer_lengths[indices]
        reads = list(_reads(task, indices))
        self.n_reads = torch.tensor([read.row for read in reads]).bincount()
        """How many each row has."""
        width = max(1, *(len(read.right) + len(read.wrong) for read in reads))
        ids, signs = np.zeros((2, len(reads), width), np.int64)
        slots = np.full((2, 1 + max(read.token for read in reads), len(indices)), len(reads))
        for number, (row, pair, token, right, wrong) in enumerate(reads):
            ids[number, : len(right) + len(wrong)] = right + wrong
            signs[number, : len(right) + len(wrong)] = [1] * len(right) + [-1] * len(wrong)
            slots[int(row != pair), token, pair] = number
        self.ids, self._signs = (torch.from_numpy(x).to(device) for x in (ids, signs))
        """Each read's answers (+1), then its wrong ones (−1), then padding (0)."""
        self.slots = torch.from_numpy(slots).to(device)
        """`[own row or wrong answer's, token, pair]`: the read's number, or else one too many."""
        self._one_sided = torch.tensor([not (read.right and read.wrong) for read in reads])
        self.clean: AtReads | None = None
        """The clean log-probabilities, for `kl`. The clean run must be measured first."""

    def __call__(self, logits: AtReads) -> Float[Tensor, "copy*pair"]:
        return self.by_token(logits).sum(1).flatten()

    def of_stream(self, readout: Unembedding, final: AtReads) -> Float[Tensor, "copy*pair"]:
        """From the stream that the logits read. Only the logits that are needed are made."""
        return self.by_token(final, readout).sum(1).flatten()

    def by_token(self, x: AtReads, readout: Unembedding | None = None) -> Parts:
        """From logits, or with a `readout` from the final stream."""
        if callable(self._kind):
            return self._by_function(x, readout)
        reads = torch.arange(len(x)) % len(self.ids)
        if self._kind == "kl" and self.clean is None:
            self.clean = in_blocks(lambda y, _: y.log_softmax(1), x.detach(), readout, reads)
        if self._kind != "logit_diff":
            return self._summed(in_blocks(self._of_logits, x, readout, reads))
        ids, signs = self.ids[reads], self._signs[reads]
        logits = x.gather(1, ids) if readout is None else readout.logits_of(x, ids)
        values = _mean(logits, signs > 0) - _mean(logits, signs < 0)
        # Between two tokens at one position the softmax's total cancels, and elsewhere it does not.
        if len(rest := self._one_sided[reads].nonzero()[:, 0]):
            totals = -signs[rest, 0] * _log_totals(x[rest], readout)
            values = values.index_add(0, rest.to(values.device), totals)
        return self._summed(values)

    def per_pair(self, values: Float[Tensor, "read"]) -> Float[Tensor, "copy*pair"]:
        """Sum any value over the reads of each pair's right answer."""
        return self._summed(values, rows=1).sum(1).flatten()

    def finite(self, values: Float[Tensor, "... pair"]) -> Float[Tensor, "... pair"]:
        """Refuse NaN, and move to float64 on the CPU. A GPU waits, so gather many runs first."""
        values = values.detach().cpu().double()
        broken = ~values.isfinite().reshape(-1, len(self._numbers)).all(0)
        if broken.any():
            fix = "Check your metric, and the" if callable(self._kind) else "Check the"
            raise InputError(
                f"Pair {self._numbers[int(broken.nonzero()[0])]}: the metric or its gradient is "
                f"NaN or infinite. {fix} model's weights, and compute in float32."
            )
        return values

    def _of_logits(self, logits: AtReads, reads: Int[Tensor, "read"]) -> Float[Tensor, "read"]:
        log_probs, reads = logits.log_softmax(1), reads.to(self.ids.device)
        if self.clean is not None:
            clean = self.clean[reads]
            return (clean.exp() * (log_probs - clean).where(clean.isfinite(), 0)).sum(1)
        chosen, signs = log_probs.gather(1, self.ids[reads]), self._signs[reads]
        if self._kind == "prob_diff":
            return (chosen.exp() * signs).sum(1)
        return chosen.masked_fill(signs <= 0, -torch.inf).logsumexp(1)

    def _by_function(self, x: AtReads, readout: Unembedding | None) -> Parts:
        """The user's function gets answers of one length together, so it never sees padding."""
        copies, found, order = x.unflatten(0, (-1, len(self.ids))), [], []
        for length in np.unique(self._lengths):
            pairs = torch.from_numpy(np.flatnonzero(self._lengths == length))
            answers = copies[:, self.slots[0, :length, pairs].T.to(x.device)].flatten(0, 1)
            values = in_blocks(self._call, answers, readout, pairs.repeat(len(copies)))
            found.append(values.view(len(copies), 1, -1))
            order.append(pairs)
        return torch.cat(found, 2)[:, :, torch.cat(order).argsort()]

    def _call(self, logits: Tensor, pairs: Int[Tensor, "row"]) -> Float[Tensor, "row"]:
        assert callable(self._kind)
        logits = logits if self._whole else logits[:, 0]
        values, rows = self._kind(logits, self._index[pairs].to(logits.device)), len(logits)
        if not isinstance(values, Tensor) or values.shape != (rows,):
            got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"The metric returned {got} for {rows} rows of logits, of shape "
                f"{tuple(logits.shape)}, from pair {self._numbers[pairs[0]]} on. It must return "
                f"one value a row: a tensor of ({rows},)."
            )
        if logits.requires_grad and not values.requires_grad:
            raise InputError(
                "The metric has no gradient. Write it in differentiable torch operations, or use "
                'method="exact".'
            )
        return values.to(logits)

    def _summed(self, values: Float[Tensor, "read"], rows: int = 2) -> Parts:
        values = values.view(-1, len(self.ids))
        if not self._whole:
            return values[:, None]
        return F.pad(values, (0, 1))[:, self.slots[:rows].to(values.device)].sum(1)


def in_blocks(
    reduce: Callable[[Tensor, Tensor], Tensor],
    x: Float[Tensor, "row ... width"],
    readout: Unembedding | None,
    numbers: Int[Tensor, "row"],
) -> Float[Tensor, "row ..."]:
    """`reduce(logits, numbers)`, where `x` is the logits or the stream that makes them."""
    if readout is None:
        return reduce(x, numbers)

    def block(some: Tensor, own: Tensor) -> Tensor:
        return reduce(readout.logits(some), own)

    size = max(1, _BLOCK_LOGITS // (len(readout.affine.bias) * x.shape[1:-1].numel()))
    blocks = zip(x.split(size), numbers.split(size), strict=True)
    if len(x) > size and x.requires_grad:  # Each block's logits are made again on the way back.
        return torch.cat([checkpoint(block, *each, use_reentrant=False) for each in blocks])
    return torch.cat([block(*each) for each in blocks])


def _log_totals(x: AtReads, readout: Unembedding | None) -> Float[Tensor, "read"]:
    """The log of the softmax's denominator."""
    parts, rows = [readout], torch.arange(len(x))
    if readout is not None and x.is_cpu and not x.requires_grad:
        whole = readout.affine
        pieces = map(Affine, whole.weight.split(_BLOCK_TOKENS, 1), whole.bias.split(_BLOCK_TOKENS))
        parts = [replace(readout, affine=each) for each in pieces]
    totals = [in_blocks(lambda y, _: y.logsumexp(1), x, part, rows) for part in parts]
    return torch.stack(totals).logsumexp(0)


def _reads(task: TaskIds, indices: list[int]) -> Iterator[_Read]:
    """In the order of the batch's tokens."""
    right, wrong = (
        [rows[i] if rows else [] for i in indices] for rows in (task.answers, task.wrong)
    )
    for pair, index in enumerate(indices):
        if not task.whole:
            yield _Read(pair, pair, 0, right[pair], wrong[pair])
            continue
        shared = wrong[pair][: task.forks.get(index, len(wrong[pair])) + 1]
        for token, answer in enumerate(right[pair]):
            yield _Read(pair, pair, token, [answer], shared[token : token + 1])
    forked = (pair for pair, index in enumerate(indices) if index in task.forks)
    for row, pair in enumerate(forked, len(indices)):
        for token in range(task.forks[indices[pair]] + 1, len(wrong[pair])):
            yield _Read(row, pair, token, [], [wrong[pair][token]])


def _mean(values: Tensor, chosen: Bool[Tensor, "read token"]) -> Float[Tensor, "read"]:
    return values.where(chosen, 0).sum(1) / chosen.sum(1).clamp(min=1)
