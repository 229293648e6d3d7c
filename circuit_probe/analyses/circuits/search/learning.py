"""Learning a score for every edge, so that the best `k` edges are a good circuit for every `k`.

1. Integrated gradients give the first scores, and choose a few thousand candidates to learn.
2. Each step draws a size `k`, and a few pairs. An edge's mask is `sigmoid((score − τ) / T)`, with
   the threshold `τ` set so that the masks sum to `k`.
3. The loss is how far each pair's output is from its clean output, so pairs that overshoot cannot
   make up for pairs that fall short. A small term is added for a miss that they all share.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.circuits.edges.circuit_runner import CircuitRunner, TaskTokens
from circuit_probe.analyses.circuits.edges.edge_gradients import estimate_effects
from circuit_probe.analyses.circuits.edges.edge_graph import StreamRows
from circuit_probe.analyses.circuits.edges.measuring import Runners, kl_divergence
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.progress import track

ObjectiveName = Literal["metric", "kl"]
Scores = Float[np.ndarray, "edge"]
"""For each edge of `Nodes.edges.nonzero()`."""

# Circuits, and the work of finding them, grow about as the root of the number of a model's edges.
# The next three are multiples of that root, which is 180 in GPT-2.
CANDIDATES = 36
"""How many edges are learned."""
SIZES = (0.2, 9)
"""The smallest and the largest size that is drawn."""
STEPS = 1.3
STEP_LIMITS = (30, 400)
"""The number of steps at an effort of 1; and the fewest and the most, whatever the model."""
PAIRS_A_STEP = 8
"""With fewer, a step would take nearly as long, since it must read all the weights."""
KL_WEIGHT = 0.5
"""Of the KL divergence in nats, beside the metric's miss as a share of the gap."""
SMALL_MISS = 0.6
"""Below this share of the gap, a pair's miss counts by its square. Chasing each small miss would
fit the noise of the pairs that are learned on."""
MEAN_WEIGHT = 1.5
"""Of the square of the mean miss. Each pair's own miss is too noisy to show a small common one."""
NEAR_MISS = 0.1
"""Past this, that square grows only in a straight line, so it never outweighs a pair's own miss."""
SIZE_BANDS = 6
"""The mean miss is followed over the steps, for each of this many ranges of size."""
FASTEST_RATE, TOTAL_RATE = 0.2, 19
"""Adam's learning rate is the total over the number of steps, but no faster than the first. It
falls to zero over the second half. Scores start as the logarithms of effects."""
TEMPERATURES = (0.5, 0.2)
"""`T` at the first step and the last. Soft masks pass gradients; hard ones are like a circuit."""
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
        root = math.sqrt(len(self.first_scores))
        order = np.argsort(-self.first_scores, kind="stable")
        candidates, others = np.split(order, [round(CANDIDATES * root)])
        smallest, largest = np.clip(np.multiply(SIZES, root), 1, max(1, len(candidates) / 2))
        n_steps = max(1, round(effort * np.clip(STEPS * root, *STEP_LIMITS)))
        rate = min(FASTEST_RATE, TOTAL_RATE / n_steps)
        where = np.flatnonzero(self.nodes.edges)[candidates]
        scores, adam = self.first_scores[candidates], _Adam(len(candidates))
        mean_miss, queue = np.zeros(SIZE_BANDS), list[int]()
        for step in track(range(n_steps), "Learning the edges' scores"):
            done, along = step / n_steps, np.interp(step * _GOLDEN % 1, *SIZE_SPREAD)
            size, band = smallest * (largest / smallest) ** along, int(along * SIZE_BANDS)
            mask = _soft_top(scores / np.interp(done, (0, 1), TEMPERATURES), size)
            mask[mask < FAINTEST_MASK] = 0
            queue = queue or self.random.permutation(len(self.minibatches)).tolist()
            pairs = self.minibatches[queue.pop()]
            gradient, miss = self._gradient(pairs, where, mask, mean_miss[band])
            mean_miss[band] += (miss - mean_miss[band]) / 4
            # Raising one score raises the threshold, and so lowers every other mask a little.
            slope = mask * (1 - mask)
            gradient = slope * (gradient - slope @ gradient / (slope.sum() + 1e-12))
            scores -= rate * min(1, 2 * (1 - done)) * adam.direction(gradient)
        found = self.first_scores.copy()
        found[candidates] = scores
        if len(others):  # They stay below every candidate, in their first order.
            found[others] -= max(0, found[others[0]] - scores.min()) + 1e-6
        return found

    def _gradient(
        self, pairs: list[int], where: np.ndarray, mask: np.ndarray, mean_miss: float
    ) -> tuple[np.ndarray, float]:
        """Of these pairs' mean loss, by each candidate's mask; and their mean miss.

        `where` has the candidates' flat indices. `mean_miss` is from earlier steps of a like size.
        """
        dense, total = np.zeros((2, *self.nodes.edges.shape), np.float32)
        dense.flat[where], total_miss = mask, 0.0
        mean_slope = MEAN_WEIGHT * 2 * float(np.clip(mean_miss, -NEAR_MISS, NEAR_MISS))
        for whole in self.runners.of(pairs):
            runner = whole.narrowed(self.busy_tokens * (len(self.nodes.stages) + 1))
            run = runner.run(dense, gradients=True)
            with torch.enable_grad():
                miss, kl = self.losses[tuple(runner.indices)](run.final)
                miss = self.weights[0] * miss
                own = F.smooth_l1_loss(
                    miss, torch.zeros_like(miss), reduction="none", beta=SMALL_MISS
                )
                loss = own + mean_slope * miss + self.weights[1] * kl
            (pull,) = torch.autograd.grad(loss, run.final, torch.ones_like(loss))
            total[run.mask != 0] += runner.mask_gradient(run, pull).sum(1).cpu().numpy()
            total_miss += float(runner.metric.finite(torch.stack([miss, kl]))[0].sum())
        return total.flat[where] / len(pairs), total_miss / len(pairs)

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


class _Adam:
    def __init__(self, size: int) -> None:
        self._mean, self._square, self._weight = np.zeros(size), np.zeros(size), 0.0

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        self._mean += (gradient - self._mean) / 5
        self._square += (gradient**2 - self._square) / 100
        self._weight += (1 - self._weight) / 100
        return self._mean / (np.sqrt(self._square / self._weight) + 1e-6)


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
