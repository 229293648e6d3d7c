"""Learning a score for every edge, so that the best `k` edges are a good circuit for every `k`.

1. Integrated gradients give the first scores, which are the logarithms of the edges' effects.
2. Each step draws a size `k`, and a few pairs. An edge's mask is `sigmoid((score − τ) / T)`, with
   the threshold `τ` set so that the masks sum to `k`.
3. The loss is how far each pair's output is from its clean output, so pairs that overshoot cannot
   make up for pairs that fall short. A small term is added for a miss that they all share.
4. Only the best few hundred edges keep their learned order. The rest follow their first scores,
   which make better large circuits.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.circuits.edges.edge_gradients import estimate_effects
from circuit_probe.analyses.circuits.edges.edge_graph import Graph, StreamRows, kl_divergence
from circuit_probe.analyses.circuits.edges.measuring import Runners
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.inputs.tasks.task_ids import TaskTokens
from circuit_probe.models.anatomy.read_weights import Affine
from circuit_probe.progress import track

ObjectiveName = Literal["metric", "kl"]
Scores = Float[np.ndarray, "edge"]
"""For each edge of `Nodes.edges.nonzero()`."""

# Circuits, and the work of finding them, grow about as the root of the number of a model's edges.
# The next four are multiples of that root, which is 180 in GPT-2.
CANDIDATES = 36
"""How many edges are learned."""
SIZES = (0.2, 9)
"""The smallest and the largest size that is drawn."""
TRUSTED = 4
"""How many edges keep their learned order."""
STEPS = 1.3
STEP_LIMITS = (30, 400)
"""The number of steps at an effort of 1; and the fewest and the most, whatever the model."""
PAIRS_A_STEP = 8
"""With fewer, a step would take nearly as long, since it must read all the weights."""
FASTEST_RATE, TOTAL_RATE = 0.2, 19
"""Adam's learning rate is the total over the number of steps, but no faster than the first. It
rises over the first few steps, and falls to zero over the second half."""
TEMPERATURES = (0.5, 0.2)
"""`T` at the first step and the last. Soft masks pass gradients; hard ones are like a circuit."""
SIZE_SPREAD = ((0, 0.75, 1), (0, 0.55, 1))
"""Of the sizes' range on a log scale, the lower 55% gets three steps in four: people read those."""
DELAY = 0.3
"""Taken from a first score if the effect is negative, when those rank the remaining edges. A large
circuit mostly falls short of the model, so the edges that oppose the answer should join late."""
KL_WEIGHT = 0.5
"""Of the KL divergence in nats, beside the metric's miss as a share of the gap."""
SMALL_MISS = 0.6
"""Below this share of the gap, a pair's miss counts by its square. Chasing each small miss would
fit the noise of the pairs that are learned on."""
MEAN_SLOPE = 0.3
"""The most that a miss which all pairs share adds to the slope of a pair's loss, which is up to 1.
Each pair's own miss is too noisy to show a small common one."""
SIZE_BANDS = 6
"""That common miss is followed over the steps, for each of this many ranges of size."""

# Three shortcuts, which only the learning takes.
FAINTEST_MASK = 0.05
"""A mask below this is taken as zero, so that most nodes need not be computed."""
LIKELY_TOKENS = 2048
"""Only so many logits of a batch are computed. They hold nearly all probability."""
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
        self._weights = (1 / gap, KL_WEIGHT) if objective == "metric" else (0.0, 1.0)
        shuffled = np.random.default_rng(seed).permutation(pairs)
        parts = np.array_split(shuffled, math.ceil(len(pairs) / PAIRS_A_STEP))
        self._minibatches = [sorted(part.tolist()) for part in parts]
        self._losses: dict[tuple[int, ...], _PairLoss] = {}
        effects, self._busy_tokens = self._integrate(pairs)
        self._first_scores, self._opposing = np.log(np.abs(effects) + 1e-12), effects < 0
        self._root = math.sqrt(len(self._first_scores))

    def learn(self, effort: float, seed: int) -> Scores:
        """The seed sets the order of the minibatches and of the sizes."""
        order = np.argsort(-self._first_scores, kind="stable")
        candidates = order[: round(CANDIDATES * self._root)]
        smallest, largest = np.clip(np.multiply(SIZES, self._root), 1, max(1, len(candidates) / 2))
        n_steps = max(1, round(effort * np.clip(STEPS * self._root, *STEP_LIMITS)))
        random = np.random.default_rng(seed)
        random.permutation(sum(map(len, self._minibatches)))  # These draws dealt the minibatches.
        where = np.flatnonzero(self._nodes.edges)[candidates]
        scores = torch.from_numpy(self._first_scores[candidates])
        adam = torch.optim.Adam([scores], betas=(0.8, 0.99), eps=1e-6, foreach=False)
        mean_miss, queue = np.zeros(SIZE_BANDS), list[int]()
        for step in track(range(n_steps), f"Learning the edges' scores, with seed {seed}"):
            along = np.interp((seed * n_steps + step) * _GOLDEN % 1, *SIZE_SPREAD)
            size, band = smallest * (largest / smallest) ** along, int(along * SIZE_BANDS)
            done = step / n_steps
            mask = _soft_top(scores.numpy() / np.interp(done, (0, 1), TEMPERATURES), size)
            mask[mask < FAINTEST_MASK] = 0
            queue = queue or random.permutation(len(self._minibatches)).tolist()
            pairs = self._minibatches[queue.pop()]
            gradient, miss = self._gradient(pairs, where, mask, mean_miss[band])
            mean_miss[band] += (miss - mean_miss[band]) / 4
            # Raising one score raises the threshold, and so lowers every other mask a little.
            slope = mask * (1 - mask)
            gradient -= slope @ gradient / (slope.sum() + 1e-12)
            scores.grad = torch.from_numpy(slope * gradient)
            rate = min(FASTEST_RATE, TOTAL_RATE / n_steps) * (1 - 0.8 ** (step + 1))
            adam.param_groups[0]["lr"] = rate * min(1, 2 * (1 - done))
            adam.step()
        found = self._first_scores.copy()
        found[candidates] = scores.numpy()
        return found

    def ranking(self, learned: Sequence[Scores]) -> Scores:
        """The mean of some seeds' scores for the best edges, and below those the first scores."""
        mean, found = np.mean(learned, 0), self._first_scores - DELAY * self._opposing
        best = np.argsort(-mean, kind="stable")[: round(TRUSTED * self._root)]
        found -= found.max() - mean[best].min() + 1
        found[best] = mean[best]
        return found

    def _gradient(
        self, pairs: list[int], where: np.ndarray, mask: np.ndarray, mean_miss: float
    ) -> tuple[np.ndarray, float]:
        """Of these pairs' mean loss, by each candidate's mask; and their mean miss.

        `where` has the candidates' flat indices. `mean_miss` is from earlier steps of a like size.
        """
        dense, total = np.zeros((2, *self._nodes.edges.shape), np.float32)
        dense.flat[where], misses = mask, []
        mean_slope = MEAN_SLOPE * float(np.clip(10 * mean_miss, -1, 1))
        for whole in self._runners.of(pairs):
            runner = whole.narrowed(self._busy_tokens)
            run = runner.run(dense, gradients=True)
            with torch.enable_grad():
                miss, kl = self._losses[tuple(runner.indices)](run.final)
                miss = self._weights[0] * miss
                own = F.smooth_l1_loss(
                    miss, torch.zeros_like(miss), reduction="none", beta=SMALL_MISS
                )
                loss = own + mean_slope * miss + self._weights[1] * kl
            (pull,) = torch.autograd.grad(loss, run.final, torch.ones_like(loss))
            total[run.mask != 0] += runner.mask_gradient(run, pull).sum(1).cpu().numpy()
            misses += runner.metric.finite(torch.stack([miss, kl]))[0].tolist()
        return total.flat[where] / len(pairs), float(np.mean(misses))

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
            loss = self._losses[tuple(indices)] = _PairLoss(runners.graph, batch)

            def objective(final: StreamRows, loss: _PairLoss = loss) -> Tensor:
                miss, kl = loss(final)
                return self._weights[0] * miss - self._weights[1] * kl

            fractions = (np.arange(n_points)[:, None] + offsets[indices]) / n_points
            found = estimate_effects(runners.graph, batch, torch.from_numpy(fractions), objective)
            effects += batch.metric.finite(found.edges[edges]).sum(1).numpy() / len(pairs)
            row, column = batch.mask.numpy().nonzero()
            sizes = found.nodes.abs().sum(0).cpu().numpy()[row, column]
            np.add.at(by_token, (batch.pairs[row], column + batch.offset), sizes)
            runners.keep(batch)
            del batch, found
        return effects, _busy(by_token)


class _PairLoss:
    """How far one batch's outputs are from its clean ones, as a function of the final stream."""

    def __init__(self, graph: Graph, batch: PairBatch) -> None:
        self._graph, self._metric, self._kind = graph, batch.metric, batch.paired.ids.metric
        reads, self._ids = batch.flat(batch.read_at), None
        clean, corrupt = (graph.rows(x.at[graph.last], reads) for x in (batch.clean, batch.corrupt))
        self._clean, self._clean_metric = clean, batch.clean.metric.to(clean)
        # A user's own metric may read any logit.
        if callable(self._kind) or len(graph.readout.affine.bias) <= 2 * LIKELY_TOKENS:
            return
        blocks = torch.cat([clean, corrupt]).split(64)
        chances = torch.stack([graph.readout.logits(x).softmax(1).amax(0) for x in blocks]).amax(0)
        chances[batch.metric.ids] = 2
        self._ids = chances.topk(max(LIKELY_TOKENS, int((chances == 2).sum()))).indices
        self._metric = copy.copy(batch.metric)
        """The same metric, of the likely logits followed by one for all the rest."""
        slots = torch.zeros_like(chances, dtype=torch.long)
        slots[self._ids] = torch.arange(len(self._ids), device=slots.device)
        self._metric.ids = slots[batch.metric.ids]
        self._logits = torch.cat([self._gathered(graph.readout.logits(x)) for x in clean.split(64)])

    def __call__(self, final: StreamRows) -> tuple[Float[Tensor, "pair"], Float[Tensor, "pair"]]:
        """The metric minus its clean value, and the KL divergence from the clean prediction."""
        copies, graph, readout = len(final) // len(self._clean), self._graph, self._graph.readout
        clean_metric = self._clean_metric.repeat(copies)
        if self._ids is None:
            miss = graph.measure(self._metric, final) - clean_metric
            return miss, graph.divergence(self._metric, self._clean, final)
        weight, bias = readout.affine.weight.T, readout.affine.bias
        few = Affine(weight[self._ids.to(weight.device)].T, bias[self._ids.to(bias.device)])
        clean, likely = self._logits.repeat(copies, 1), replace(readout, affine=few).logits(final)
        # All other logits move together, as the less likely of these do.
        shift = (likely - clean[:, :-1])[:, -LIKELY_TOKENS // 2 :].mean(1, keepdim=True)
        logits = torch.cat([likely, clean[:, -1:] + shift], 1)
        kl = self._metric.per_pair(kl_divergence(clean, logits))
        return -kl if self._kind == "kl" else self._metric(logits) - clean_metric, kl

    def _gathered(self, logits: Float[Tensor, "read d_vocab"]) -> Float[Tensor, "read likely+1"]:
        assert self._ids is not None
        rest = logits.index_fill(1, self._ids, -torch.inf).logsumexp(1, keepdim=True)
        return torch.cat([logits[:, self._ids], rest], 1)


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
