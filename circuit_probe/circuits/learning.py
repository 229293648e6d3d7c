"""Learning a score for every edge, so that the best `k` edges are a good circuit for every `k`.

1. Integrated gradients give the first scores, and choose a few thousand candidates to learn.
2. Each step draws a size `k`, and a few pairs. An edge's mask is `sigmoid((score − τ) / T)`, with
   the threshold `τ` set so that the masks sum to `k`.
3. The loss is how far each pair's output is from its clean output. So pairs that overshoot cannot
   make up for pairs that fall short, as they would in a mean.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.circuits.circuit_runner import CircuitRunner, TaskTokens
from circuit_probe.circuits.edge_gradients import estimate_effects
from circuit_probe.circuits.edge_graph import StreamRows
from circuit_probe.circuits.faithfulness import kl_divergence
from circuit_probe.circuits.runner_cache import Runners
from circuit_probe.patching.nodes import Edges
from circuit_probe.patching.paired_task import PairedTask, PairValues
from circuit_probe.progress import Bar, track

ObjectiveName = Literal["metric", "kl"]
Scores = Float[np.ndarray, "edge"]
"""For each edge of `Nodes.edges.nonzero()`."""

PAIRS_A_STEP = 8
"""With fewer, a step would take nearly as long, since it must read all the weights."""
KL_WEIGHT = 0.5
"""Of the KL divergence in nats, beside the metric's miss as a share of the gap."""
LEARNING_RATE = 0.2
"""Adam's, at the start. Scores are natural logarithms, so a dozen steps can pass a rival by e³."""
TEMPERATURES = (0.5, 0.3)
"""`T` at the first step and the last. Soft masks pass gradients; hard ones are like a circuit."""
SHARPENING = ((0.3, 0.8), (1, 4))
"""Between these shares of the steps, the mask that is run grows this much harder than the one that
passes the gradient on. Many faint edges would otherwise do work that the final circuit lacks."""
SIZE_SPREAD = ((0, 0.75, 1), (0, 0.55, 1))
"""Of the sizes' range on a log scale, the lower 55% gets three steps in four: people read those."""
FAINTEST_MASK = 0.05
"""A mask below this is taken as zero, so that most nodes need not be computed."""
LIKELY_TOKENS = 512
"""While learning, only so many logits of a pair are computed. They hold nearly all probability."""
IDLE_TOKENS = 0.03
"""While learning, the tokens that carry this share of all effects keep their corrupt values."""

_GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples, modulo 1, cover the unit interval more evenly than random numbers do."""


class PairLoss:
    """How far one batch's outputs are from its clean ones, as a function of the final stream."""

    def __init__(self, runner: CircuitRunner, paired: PairedTask) -> None:
        self._readout, self._metric = runner.graph.readout, runner.metric
        self._logits, base = map(self._readout.logits, (runner.clean_final, runner.base_final))
        self._clean_metric, self._ids = self._metric(self._logits), None
        task = paired.ids
        # A user's own metric may read any logit.
        if not callable(task.metric) and base.shape[1] > 4 * LIKELY_TOKENS:
            likely = torch.maximum(self._logits.log_softmax(1), base.log_softmax(1))
            for row, pair in enumerate(runner.indices):
                for tokens in filter(None, (task.answers, task.wrong)):
                    likely[row, tokens[pair]] = 0
            n_answers = int((likely == 0).sum(1).max())
            self._ids = likely.topk(min(LIKELY_TOKENS + n_answers, base.shape[1])).indices

    def __call__(self, final: StreamRows) -> tuple[Float[Tensor, "row"], Float[Tensor, "row"]]:
        """The metric minus its clean value, and the KL divergence from the clean prediction."""
        copies = len(final) // len(self._logits)
        clean = self._logits.repeat(copies, 1)
        if self._ids is None:
            logits = self._readout.logits(final)
        else:
            ids = self._ids.repeat(copies, 1)
            likely = self._readout.logits_of(final, ids)
            # All other logits move together, as the less likely of these do.
            shift = (likely - clean.gather(1, ids))[:, -LIKELY_TOKENS // 2 :].mean(1, keepdim=True)
            logits = (clean + shift).scatter(1, ids, likely)
        miss = self._metric(logits) - self._clean_metric.repeat(copies)
        return miss, kl_divergence(clean, logits)


class Learner:
    """Making one runs the pairs, and takes the first scores. `gap` sets the metric's scale."""

    def __init__(
        self, runners: Runners, pairs: list[int], gap: float, objective: ObjectiveName, seed: int
    ) -> None:
        self.runners, self.nodes = runners, runners.graph.nodes
        self.random = np.random.default_rng(seed)
        self.weights = (1 / (gap or 1), KL_WEIGHT) if objective == "metric" else (0.0, 1.0)
        parts = np.array_split(self.random.permutation(pairs), -(-len(pairs) // PAIRS_A_STEP))
        self.minibatches = [sorted(part.tolist()) for part in parts]
        self.losses: dict[tuple[int, ...], PairLoss] = {}
        self.first_scores, self.busy_tokens = self._integrate(pairs)

    def learn(self, effort: float) -> Scores:
        # Circuits, and the work of finding them, grow about as the root of the number of edges.
        root = math.sqrt(len(self.first_scores))
        n_candidates = min(len(self.first_scores), round(36 * root))
        smallest, largest = max(1, root / 5), max(1, min(18 * root, n_candidates / 2))
        n_steps = max(1, round(effort * np.clip(1.5 * root, 40, 400)))
        order = np.argsort(-self.first_scores, kind="stable")
        candidates, others = order[:n_candidates], order[n_candidates:]
        where = np.flatnonzero(self.nodes.edges)[candidates]
        scores = self.first_scores[candidates].copy()
        mean, square = np.zeros((2, n_candidates))
        queue: list[int] = []
        with Bar("Learning the edges' scores", n_steps) as bar:
            for step in range(n_steps):
                done = step / n_steps
                queue = queue or self.random.permutation(len(self.minibatches)).tolist()
                size = smallest * (largest / smallest) ** np.interp(
                    step * _GOLDEN % 1, *SIZE_SPREAD
                )
                temperature = np.interp(done, (0, 1), TEMPERATURES)
                mask = _soft_top(scores / temperature, size)
                sharp = _soft_top(scores / temperature * np.interp(done, *SHARPENING), size)
                used = np.where(mask >= FAINTEST_MASK, sharp.clip(min=1e-4), 0)
                gradient = self._gradient(self.minibatches[queue.pop()], where, used)
                # Raising one score raises the threshold, and so lowers every other mask a little.
                slope = mask * (1 - mask) * (mask >= FAINTEST_MASK)
                gradient = slope * (gradient - slope @ gradient / (slope.sum() + 1e-12))
                mean, square = 0.8 * mean + 0.2 * gradient, 0.99 * square + 0.01 * gradient**2
                spread = np.sqrt(square / (1 - 0.99 ** (step + 1))) + 1e-6
                scores -= LEARNING_RATE * min(1, 2 * (1 - done)) * mean / spread
                bar.advance()
        found = self.first_scores.copy()
        found[candidates] = scores
        if len(others):  # They stay below every candidate, in their first order.
            found[others] -= max(0, found[others[0]] - scores.min()) + 1e-6
        return found

    def metrics(self, edges: Edges) -> PairValues:
        """A circuit's metric on each of the pairs that were learned on, in their order."""
        found = np.empty(len(self.runners.paired))
        for runner in (each for part in self.minibatches for each in self.runners.of(part)):
            metric = runner.measure(runner.run(edges).final)
            found[runner.indices] = runner.metric.finite(metric).numpy()
        return found[np.sort(np.concatenate(self.minibatches))]

    def _gradient(self, pairs: list[int], where: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Of these pairs' mean loss, by each candidate's mask. `where` has their flat indices."""
        dense, total = np.zeros((2, *self.nodes.edges.shape), np.float32)
        dense.flat[where] = mask
        for whole in self.runners.of(pairs):
            runner = whole.narrowed(self.busy_tokens)
            run = runner.run(dense, gradients=True)
            with torch.enable_grad():
                miss, kl = self.losses[tuple(runner.indices)](run.final)
                loss = (self.weights[0] * miss).abs() + self.weights[1] * kl
            (pull,) = torch.autograd.grad(loss, run.final, torch.ones_like(loss))
            total[run.mask != 0] += runner.mask_gradient(run, pull).sum(1).cpu().numpy()
            runner.metric.finite(loss)
        return total.flat[where] / len(pairs)

    def _integrate(self, pairs: list[int]) -> tuple[Scores, TaskTokens]:
        """The first scores, and the tokens that matter to them.

        Each pair takes its gradients at its own points of the path, so that with many pairs one
        point each is enough.
        """
        runners, paired = self.runners, self.runners.paired
        n_points = int(np.clip(128 // len(pairs), 1, 4))
        offsets = np.zeros(len(paired))
        offsets[pairs] = np.arange(len(pairs)) * _GOLDEN % 1
        effects = np.zeros(int(self.nodes.edges.sum()))
        by_token = np.zeros((len(paired), paired.lengths.max()))
        plan = [indices for part in self.minibatches for indices in paired.plan(part)]
        for indices in track(plan, "Estimating every edge"):
            batch = runners.batch(indices)
            loss = self.losses[tuple(indices)] = PairLoss(runners.keep(batch), paired)

            def objective(final: StreamRows, loss: PairLoss = loss) -> Tensor:
                miss, kl = loss(final)
                return self.weights[0] * miss - self.weights[1] * kl

            fractions = (np.arange(n_points)[:, None] + offsets[indices]) / n_points
            found = estimate_effects(runners.graph, batch, torch.from_numpy(fractions), objective)
            by_pair = batch.metric.finite(found.edges[torch.from_numpy(self.nodes.edges)])
            effects += by_pair.sum(1).numpy() / len(pairs)
            by_token[indices, : batch.mask.shape[1]] = found.nodes.abs().sum(0).cpu().numpy()
            del batch, found
        return np.log(np.abs(effects) + 1e-12), _busy(by_token)


def _busy(effects: Float[np.ndarray, "pair pos"]) -> TaskTokens:
    """All but each pair's idlest tokens. One estimate can miss a token, so its index counts too."""
    shares = effects / (effects.sum(1, keepdims=True) + 1e-30)
    shares = (shares + shares.sum(0) / max(shares.sum(), 1)) / 2
    ascending = np.sort(shares, axis=1)
    n_idle = (ascending.cumsum(1) < IDLE_TOKENS).sum(1, keepdims=True).clip(max=shares.shape[1] - 1)
    return shares >= np.take_along_axis(ascending, n_idle, 1)


def _soft_top(logits: np.ndarray, size: float) -> np.ndarray:
    """`sigmoid(logits − threshold)`, with the threshold at which they sum to `size`."""
    low, high = logits.min() - 20, logits.max() + 20
    for _ in range(24):
        threshold = (low + high) / 2
        mask = (1 + np.tanh((logits - threshold) / 2)) / 2
        low, high = (threshold, high) if mask.sum() > size else (low, threshold)
    return mask
