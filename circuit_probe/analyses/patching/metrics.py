"""A task's metric on one batch of pairs. Higher is better."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_probe.errors import InputError
from circuit_probe.inputs.tasks.task_ids import TaskIds

LastLogits = Float[Tensor, "row d_vocab"]
"""At the last position of each prompt, for some copies of the batch one after another."""


class Metric:
    """Calling it on the last position's logits gives a value for each row."""

    def __init__(self, task: TaskIds, indices: list[int], device: torch.device) -> None:
        self._kind, self._numbers = task.metric, task.pair_index[indices]
        self._index = torch.tensor(indices, device=device)
        right, wrong = (
            [rows[i] if rows else [] for i in indices] for rows in (task.answers, task.wrong)
        )
        width = max(1, *(len(a) + len(b) for a, b in zip(right, wrong, strict=True)))
        ids, signs = torch.zeros(2, len(indices), width, dtype=torch.long)
        for row, (a, b) in enumerate(zip(right, wrong, strict=True)):
            ids[row, : len(a) + len(b)] = torch.tensor([*a, *b])
            signs[row, : len(a) + len(b)] = torch.tensor([1] * len(a) + [-1] * len(b))
        self._ids, self._signs = ids.to(device), signs.to(device)
        """Each pair's answers (+1), then its wrong ones (−1), then padding (0)."""
        self.clean: LastLogits | None = None
        """The clean log-probabilities, for `kl`. The clean run must be measured first."""

    def tokens(self, rows: int) -> Int[Tensor, "row token"] | None:
        """The tokens whose logits `of_tokens` takes. `None` if the metric needs every token."""
        return self._repeated(self._ids, rows) if self._kind == "logit_diff" else None

    def of_tokens(self, logits: Float[Tensor, "row token"]) -> Float[Tensor, "row"]:
        signs = self._repeated(self._signs, len(logits)).to(logits.device)
        return _mean(logits, signs > 0) - _mean(logits, signs < 0)

    def __call__(self, logits: LastLogits) -> Float[Tensor, "row"]:
        rows = len(logits)
        if callable(self._kind):
            return self._checked(self._kind(logits, self._repeated(self._index, rows)), logits)
        ids, signs = self._repeated(self._ids, rows), self._repeated(self._signs, rows)
        if self._kind == "logit_diff":
            return self.of_tokens(logits.gather(1, ids))
        log_probs = logits.log_softmax(1)
        if self._kind == "kl":
            self.clean = log_probs.detach() if self.clean is None else self.clean
            clean = self._repeated(self.clean, rows)
            return (clean.exp() * (log_probs - clean).where(clean.isfinite(), 0)).sum(1)
        chosen = log_probs.gather(1, ids)
        if self._kind == "prob_diff":
            return (chosen.exp() * signs).sum(1)
        return chosen.masked_fill(signs <= 0, -torch.inf).logsumexp(1)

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

    def _checked(self, values: object, logits: LastLogits) -> Float[Tensor, "row"]:
        rows = len(logits)
        if not isinstance(values, Tensor) or values.shape != (rows,):
            got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"The metric returned {got} for {rows} rows of logits, from pair "
                f"{self._numbers[0]} on. It must return one value a row: a tensor of ({rows},)."
            )
        if logits.requires_grad and not values.requires_grad:
            raise InputError(
                "The metric has no gradient. Write it in differentiable torch operations, or use "
                'method="exact".'
            )
        return values.to(logits)

    def _repeated(self, x: Tensor, rows: int) -> Tensor:
        return x if rows == len(x) else torch.cat([x] * (rows // len(x)))


def _mean(values: Tensor, chosen: Bool[Tensor, "row token"]) -> Float[Tensor, "row"]:
    return values.where(chosen, 0).sum(1) / chosen.sum(1)
