"""Learning a score for every edge, so that the best `k` edges are a good circuit for every `k`.

1. Integrated gradients give the first scores, which are the logarithms of the edges' effects.
2. Each step draws a size `k`, and a few pairs. Each edge gets a *mask* from its rank: near 1 well
   inside the best `k`, a half at `k`, and near 0 well outside.
3. The loss is how far each pair's output is from its clean output, so pairs that overshoot cannot
   make up for pairs that fall short. An edge's score rises if more of it would lower that loss by
   more than its rivals near rank `k` would.
4. Beyond the largest size that is drawn, edges follow their first scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.circuits.edges.edge_gradients import estimate_effects
from circuit_probe.analyses.circuits.edges.edge_graph import StreamRows
from circuit_probe.analyses.circuits.edges.measuring import Runners
from circuit_probe.analyses.circuits.search.pair_loss import PairLoss
from circuit_probe.analyses.circuits.search.ranking import Scores
from circuit_probe.inputs.tasks.task_ids import TaskTokens
from circuit_probe.progress import track

ObjectiveName = Literal["metric", "kl"]

SIZES = (0.25, 4)
"""The smallest and the largest size that is drawn. Circuits grow about as the square root of the
number of a model's edges, so these are multiples of that root, which is 180 in GPT-2."""
STEPS = 8
"""At an effort of 1, as a multiple of the fourth root of that number: 107 steps in GPT-2."""
PAIRS_A_STEP = 8
"""With fewer, a step would take nearly as long, since it must read all the weights."""
RATE = 0.16
"""Adam's learning rate. It rises over the first few steps, and falls to zero over the last half."""
SHARPNESS = 3.3
"""A mask is `1 / (1 + (rank / k) ** SHARPNESS)`. Soft ones pass gradients; hard ones are truer."""
SHORTFALL = 0.2
"""A pair's error costs this share more if it falls short, and less if it overshoots. With equal
costs the best fit falls short on average, since a stronger circuit is a noisier one too."""
KL_WEIGHT = 0.5
"""Of the KL divergence in nats, beside the metric as a share of the gap. With more, circuits are
larger, and nearer to the model's whole prediction."""
EDGES_A_PAIR = 300
"""With more of a model's edges for each pair, wrong ones fit the metric by chance, as it is one
number a pair. They cannot fit the whole prediction, so its weight grows as the excess's root."""
DELAY = 0.3
"""Taken from a first score if the effect is negative, when those rank the remaining edges. A large
circuit mostly falls short of the model, so the edges that oppose the answer should join late."""

# Two shortcuts, which only the learning takes.
FAINTEST_MASK = 0.05
"""A mask below this is taken as zero, so that most nodes need not be computed."""
IDLE_TOKENS = 0.03
"""The tokens that carry this share of all effects keep their corrupt values."""

_GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples, modulo 1, cover the unit interval more evenly than random numbers do."""


class Learner:
    """Making one runs the pairs and takes the first scores, which all seeds then share."""

    def __init__(
        self, runners: Runners, pairs: list[int], gap: float, objective: ObjectiveName, seed: int
    ) -> None:
        """`gap` sets the metric's scale, and `seed` deals the pairs into minibatches."""
        self._runners, self._nodes = runners, runners.graph.nodes
        self._metric_weight = 1 / gap if objective == "metric" else 0.0
        n_edges, n_pairs = int(self._nodes.edges.sum()), runners.paired.count_distinct(pairs)
        self._kl_weight = KL_WEIGHT * max(1, n_edges / n_pairs / EDGES_A_PAIR) ** 0.5
        shuffled = np.random.default_rng(seed).permutation(pairs)
        parts = np.array_split(shuffled, math.ceil(len(pairs) / PAIRS_A_STEP))
        self._minibatches = [sorted(part.tolist()) for part in parts]
        for minibatch in self._minibatches:
            runners.set_apart(minibatch)
        self._losses: dict[tuple[int, ...], PairLoss] = {}
        effects, self._busy_tokens = self._integrate(pairs)
        self._first_scores, self._opposing = np.log(np.abs(effects) + 1e-12), effects < 0
        self._sizes = np.clip(np.multiply(SIZES, n_edges**0.5), 1, max(1, n_edges / 2))
        self._n_steps = STEPS * n_edges**0.25

    def learn(self, effort: float, seed: int) -> Scores:
        """The seed sets the order of the minibatches and of the sizes."""
        (smallest, largest), n_steps = self._sizes, max(1, round(effort * self._n_steps))
        # The others are too far down ever to get a mask.
        candidates = np.argsort(-self._first_scores, kind="stable")[: round(5 * largest)]
        where = np.flatnonzero(self._nodes.edges)[candidates]
        scores = torch.from_numpy(self._first_scores[candidates])
        adam = torch.optim.Adam([scores], betas=(0.8, 0.99), eps=1e-6, foreach=False)
        random, queue = np.random.default_rng(seed), list[int]()
        for step in track(range(n_steps), f"Learning the edges' scores, with seed {seed}"):
            along = (seed % 2**16 * n_steps + step) * _GOLDEN % 1
            size = smallest * (largest / smallest) ** along
            rank = 1 + np.argsort(np.argsort(-scores.numpy(), kind="stable"))
            mask = 1 / (1 + (rank / size) ** SHARPNESS)
            mask[mask < FAINTEST_MASK] = 0
            queue = queue or random.permutation(len(self._minibatches)).tolist()
            gradient = self._gradient(self._minibatches[queue.pop()], where, mask)
            # An edge that rises pushes its rivals down, so only its lead over them counts.
            slope = mask * (1 - mask)
            scores.grad = torch.from_numpy(slope * (gradient - np.average(gradient, weights=slope)))
            rising, falling = 1 - 0.8 ** (step + 1), min(1, 2 * (1 - step / n_steps))
            adam.param_groups[0]["lr"] = RATE * rising * falling
            adam.step()
        found = self._first_scores.copy()
        found[candidates] = scores.numpy()
        return found

    def ranking(self, learned: Sequence[Scores]) -> Scores:
        """The mean of some seeds' scores for the best edges, and below those the first scores."""
        mean, found = np.mean(learned, 0), self._first_scores - DELAY * self._opposing
        best = np.argsort(-mean, kind="stable")[: round(self._sizes[1])]
        found -= found.max() - mean[best].min() + 1
        found[best] = mean[best]
        return found

    def _gradient(self, pairs: list[int], where: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Of these pairs' mean loss, by each candidate's mask. `where` has their flat indices."""
        dense, total = np.zeros((2, *self._nodes.edges.shape), np.float32)
        dense.flat[where] = mask
        for whole in self._runners.of(pairs):
            runner = whole.narrowed(self._busy_tokens)

            def loss(final: StreamRows, indices: list[int] = runner.indices) -> Tensor:
                error, kl = self._losses[tuple(indices)](final)
                return (
                    self._metric_weight * (error.abs() - SHORTFALL * error) + self._kl_weight * kl
                )

            carrying, by_token = runner.mask_gradient(dense, loss)
            total[carrying] += by_token.sum(1)
        return total.flat[where] / len(pairs)

    def _integrate(self, pairs: list[int]) -> tuple[Float[np.ndarray, "edge"], TaskTokens]:
        """Each edge's effect, and the tokens that matter to those.

        Each pair takes its gradients at its own points of the path, so that with many pairs one
        point each is enough.
        """
        runners, edges = self._runners, torch.from_numpy(self._nodes.edges)
        n_points = int(np.clip(128 // len(pairs), 1, 4))
        offsets = np.zeros(len(runners.paired))
        offsets[pairs] = np.arange(len(pairs)) * _GOLDEN % 1
        effects = np.zeros(int(edges.sum()))
        by_token = np.zeros((len(runners.paired), runners.paired.lengths.max()))
        plan = [indices for part in self._minibatches for indices in runners.plan(part)]
        for indices in track(plan, "Estimating every edge"):
            batch = runners.batch(indices)
            loss = self._losses[tuple(indices)] = PairLoss(runners.graph, batch)

            def objective(final: StreamRows, loss: PairLoss = loss) -> Tensor:
                error, kl = loss(final)
                return self._metric_weight * error - KL_WEIGHT * kl

            fractions = (np.arange(n_points)[:, None] + offsets[indices]) / n_points
            found = estimate_effects(runners.graph, batch, torch.from_numpy(fractions), objective)
            effects += batch.metric.finite(found.edges[edges]).sum(1).numpy() / len(pairs)
            row, column = batch.mask.numpy().nonzero()
            sizes = found.nodes.abs().sum(0).cpu().numpy()[row, column]
            np.add.at(by_token, (batch.pairs[row], column + batch.offset), sizes)
            runners.keep(batch)
            del batch, found
        return effects, _busy(by_token)


def _busy(effects: Float[np.ndarray, "pair pos"]) -> TaskTokens:
    """All but each pair's idlest tokens.

    One estimate can miss a token, so its share is averaged with that of its index in all pairs.
    """
    shares = effects / (effects.sum(1, keepdims=True) + 1e-30)
    shares = (shares + shares.sum(0) / max(shares.sum(), 1)) / 2
    ascending = np.sort(shares, axis=1)
    n_idle = (ascending.cumsum(1) < IDLE_TOKENS).sum(1, keepdims=True).clip(max=shares.shape[1] - 1)
    return shares >= np.take_along_axis(ascending, n_idle, 1)
