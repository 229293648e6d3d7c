"""`cp.find_circuit`: the smallest circuit of edges that does a task.

The pairs are split in three, and pairs that share a prompt stay together.

1. On some, every edge gets a score (`learning.py`), which gives a circuit of each size.
2. On others, the smallest size that is faithful enough is chosen (`sizing.py`), and where its edges
   act. Larger circuits are kept faithful too (`balancing.py`).
3. The rest are held out. They choose nothing, and give every figure (`held_out.py`).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from typing_extensions import Unpack

from circuit_probe.analyses.circuits.account.held_out import describe, example_of
from circuit_probe.analyses.circuits.account.positions import ByPosition, where_edges_act
from circuit_probe.analyses.circuits.circuit_argument import model_shape
from circuit_probe.analyses.circuits.edges.edge_checks import check_size, checked_graph
from circuit_probe.analyses.circuits.edges.measuring import (
    Runners,
    measure_circuits,
    metric_of,
    summarise,
)
from circuit_probe.analyses.circuits.result import Circuit, make_circuit
from circuit_probe.analyses.circuits.search.balancing import Growth
from circuit_probe.analyses.circuits.search.judging import Judge
from circuit_probe.analyses.circuits.search.learning import Learner, ObjectiveName
from circuit_probe.analyses.circuits.search.ranking import Scores, Sizes
from circuit_probe.analyses.circuits.search.sizing import balance_larger, choose_size, curve_sizes
from circuit_probe.analyses.patching.gradient_check import check_gradients
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.task_argument import TaskLike, as_task
from circuit_probe.engine.options import SeededTaskOptions, WeightOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError, check_choice, check_integer, check_number
from circuit_probe.progress import Bar, track

MIN_PAIRS = 4
"""With fewer, neither half of the pairs has a standard error."""
DEFAULT_SIZE, MAX_SIZE = 4096, 20_000
"""The most edges in a circuit, unless the caller allows more; and the most that they may allow."""
MAX_EFFORT = 100
STANDARD_ERRORS = 3
"""The gap must be so many of them above zero, or the search would explain noise."""
FEW_PAIRS = 32
"""Each edge's exact effect is a run of its own, so it uses at most this many held-out pairs: three
quarters as many if there are more to draw from, and half as many if they have whole replies."""

_ENOUGH_HELD_OUT = 64
"""Half of the pairs are held out, up to this many. Of a larger task, it is a quarter."""
_MOST_USED = 256
"""Pairs to learn on, and to choose on. More would cost time, and change little."""
_FEWEST_CHOOSING = 4
"""If fewer pairs could be spared to choose the size, those that were learned on choose it."""
_PAIRS_NEEDED = {1000: 64, 50_000: 256, np.inf: 1024}
"""For a model of up to so many edges. GPT-2 has 32,491."""


class _Split(NamedTuple):
    learning: list[int]
    choosing: list[int]
    held_out: list[int]


@analysis
def find_circuit(
    model: Model,
    task: TaskLike,
    *,
    faithfulness: float = 0.9,
    max_edges: int | None = None,
    objective: ObjectiveName = "metric",
    effort: float = 1,
    seeds: Sequence[int] | None = None,
    **options: Unpack[SeededTaskOptions],
) -> Circuit:
    """Find a small circuit of edges that does a task, and test it on pairs that it never saw.

    Args:
        model: A live model, or whatever `cp.load` takes.
        task: A `Task`, its file, or the name of a built-in one, of which enough pairs are drawn.
        faithfulness: How much of the gap to keep. The circuit is the smallest found that is within
            `1 − faithfulness` of 1, on either side, as far as pairs that were not learned on
            can tell.
        max_edges: The most edges that it may have; 4,096 if left out.
        objective: What the search makes right on each pair. `"metric"` is the task's metric, and
            the rest of the prediction too. `"kl"` is the whole prediction alone.
        effort: Multiplies the number of learning steps.
        seeds: Learn once with each of these seeds, and rank the edges by their mean score. An
            edge's `stability` is the share of seeds whose own circuit of that size has it, once
            any edges that the search held back are left out. All share the split that `seed` fixes.
        **options: `seed`, `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A `Circuit`, which prints its finding and holds its tables.

    Example:
        >>> circuit = cp.find_circuit("wired-2l", cp.make_task("induction", "wired-2l", n=8))
        >>> sorted(circuit.edges["source"] + "->" + circuit.edges["target"])
        ['L0H0->L1H0.k', 'L1H0->logits', 'embed->L0H0.v']
    """
    session = open_session(model, **options)
    wanted, seed = check_number("faithfulness", faithfulness, 0.01, 1), session.options.seed
    max_edges = None if max_edges is None else check_integer("max_edges", max_edges, 1, MAX_SIZE)
    check_choice("objective", objective, ("metric", "kl"))
    effort = check_number("effort", effort, 0.01, MAX_EFFORT)
    seeds = None if seeds is None else _checked_seeds(seeds)
    nodes = session.once(Nodes)
    check_size(nodes)
    task = as_task(session, task, n=pairs_needed(session))
    paired = PairedTask(session, task)
    search = _Search(paired, seed)
    why_none = search.run(objective, effort, seeds or [seed], max_edges or DEFAULT_SIZE, 1 - wanted)
    settings = {"faithfulness": wanted, "max_edges": max_edges, "seed": seed, "seeds": seeds}
    attrs = paired.attrs(**settings, objective=objective, effort=effort)
    attrs |= _about(session, nodes) | search.attrs
    pairs = {
        "prompt_index": paired.ids.pair_index,
        "held_out": np.isin(np.arange(len(paired)), search.split.held_out),
        "clean": paired.clean,
        "corrupt": paired.corrupt,
        "circuit": search.metrics,
    }
    tables = search.tables | {"pairs": pd.DataFrame(pairs)}
    return make_circuit(tables, attrs, example_of(paired, search.sample), task, why_none)


class _Search:
    """Each part of the pairs has its runs made in turn, since all together take much memory."""

    def __init__(self, paired: PairedTask, seed: int) -> None:
        self.paired, self.seed = paired, seed
        self.split = split = _split(paired, seed)
        self.graph = checked_graph(paired)
        check_gradients(paired)
        count = FEW_PAIRS // 2 if paired.ids.whole else FEW_PAIRS
        self.few = split.choosing[:count]
        if len(split.held_out) > FEW_PAIRS:
            count = min(count, FEW_PAIRS * 3 // 4)
        self.sample = sorted(_some(split.held_out, count, seed))
        self.tables: dict[str, pd.DataFrame] = {}
        self.metrics = np.full(len(paired), np.nan)
        """The circuit's, on each pair."""
        self.stability = np.full(self.graph.nodes.edges.shape, np.nan)
        self.attrs: dict[str, float] = {
            "n_distinct_pairs": paired.n_distinct,
            "n_distinct_held_out": paired.count_distinct(split.held_out),
            "n_effect_pairs": len(self.sample),
        }

    def run(
        self, objective: ObjectiveName, effort: float, seeds: list[int], limit: int, allowed: float
    ) -> str:
        """Fill in the tables. If there is no circuit of at most `limit` edges, say why."""
        paired, held_out, nodes = self.paired, self.split.held_out, self.graph.nodes
        # Some pairs mostly show that the model does the task, and the rest are run when needed.
        if self._why_no_search(self.few) and (why_none := self._why_no_search()):
            return why_none
        runners = Runners(self.graph, paired)
        judge = Judge(runners, self.split.choosing, len(self.few), allowed)
        rankings = self._learn(runners, objective, effort, seeds)
        sizes, size, acting = self._choose(judge, rankings, limit)
        del judge  # Its runners take the room that the next need.
        runners = Runners(self.graph, paired)
        runners.set_apart(self.sample)
        shown = curve_sizes(np.unique(sizes[nodes.edges]), size or limit // 4 + 1)
        curve = measure_circuits(runners, held_out, [sizes <= each for each in shown])
        if why_none := self._why_no_search():
            self.metrics[:] = np.nan
            return why_none

        scores = pd.DataFrame(nodes.table(nodes.edges)).assign(
            score=rankings[0], size=sizes[nodes.edges], stability=self.stability[nodes.edges]
        )
        self.tables["scores"] = scores.sort_values(["size", "score"], ascending=[True, False])
        self.tables["curve"] = pd.DataFrame([each.summary for each in curve]).assign(size=shown)
        if size is None:
            return (
                f"No circuit of at most {limit:,} edges was found within {allowed:.2g} of full "
                "faithfulness. Raise max_edges or effort, or lower faithfulness; .curve has the "
                "circuits of other sizes."
            )
        whole, edges = curve[shown.index(size)], sizes <= size
        self.metrics[held_out] = whole.metric
        self.tables |= describe(
            runners, held_out, self.sample, edges, acting, whole, self.seed, self.stability
        )
        return ""

    def _learn(
        self, runners: Runners, objective: ObjectiveName, effort: float, seeds: list[int]
    ) -> list[Scores]:
        """The ranking by all seeds together; and then, if there are several, by each."""
        gap = np.abs(self.paired.clean - self.paired.corrupt)[self.few].mean() or 1
        learner = Learner(runners, self.split.learning, gap, objective, self.seed)
        learned = [learner.learn(effort, seed) for seed in seeds]
        alone = [[each] for each in learned] if len(seeds) > 1 else []
        return [learner.ranking(some) for some in (learned, *alone)]

    def _choose(
        self, judge: Judge, rankings: list[Scores], limit: int
    ) -> tuple[Sizes, int | None, ByPosition]:
        """The circuits of all sizes, the size that is chosen, and where its edges act."""
        paired, choosing, runners = self.paired, self.split.choosing, judge.runners
        runners.make_room(len(choosing))
        growth = Growth(judge, rankings[0])
        if (block := choose_size(growth, limit, judge.allowed)) is None:
            return growth.sizes, None, np.zeros(0)
        growth.keep(block)
        edges = growth.kept
        if len(rankings) > 1:  # What waited is left out of each seed's circuit too.
            own = (Growth(judge, each).sizes_with_last(block.waiting) for each in rankings[1:])
            self.stability = np.mean([sizes <= edges.sum() for sizes in own], 0)
        balance_larger(growth)
        acting = where_edges_act(runners, self.few, edges)
        others = np.setdiff1d(range(len(paired)), choosing + self.split.held_out).tolist()
        with Bar("Running the circuit", len(choosing) + len(others)) as bar:
            self.metrics[choosing] = metric_of(runners, choosing, edges, bar)
            runners.finish_with(others)
            self.metrics[others] = metric_of(runners, others, edges, bar)
        found = summarise(paired, choosing, self.metrics[choosing])
        self.attrs["search_faithfulness"] = found["faithfulness"]
        return growth.sizes, int(edges.sum()), acting

    def _why_no_search(self, among: list[int] | None = None) -> str:
        """Judged on these pairs, or on all. Those that have not been run yet are run."""
        paired = self.paired
        pairs = among or list(range(len(paired)))
        if waiting := [pair for pair in pairs if np.isnan(paired.clean[pair])]:
            for indices in track(paired.plan(waiting, skip_start=True), "Running the task"):
                PairBatch(paired, indices, skip_start=True)
        gaps = paired.clean - paired.corrupt
        gap, sem = paired.mean_and_sem(gaps[pairs], pairs)
        if gap > STANDARD_ERRORS * sem and (among or all(gaps[x].mean() > 0 for x in self.split)):
            return ""
        return (
            f"It does not clearly do this task: the gap is {gap:.3g} ± {sem:.2g}. A search needs "
            f"it to be {STANDARD_ERRORS} standard errors above zero, and positive in each part of "
            "the pairs."
        )


@analysis
def pairs_needed(model: Model, **options: Unpack[WeightOptions]) -> int:
    """With fewer, the search fits the pairs that it learns on much better than others."""
    n_edges = open_session(model, **options).once(Nodes).edges.sum()
    return next(pairs for most, pairs in _PAIRS_NEEDED.items() if n_edges <= most)


def _checked_seeds(seeds: object) -> list[int]:
    several = isinstance(seeds, Iterable) and not isinstance(seeds, str)
    found = [check_integer("A seed", each, low=0) for each in seeds] if several else []  # type: ignore[attr-defined]
    if not found or len(set(found)) < len(found):
        raise InputError(
            f"seeds is {seeds!r:.60}, but must be a list of different integers, such as [0, 1, 2]."
        )
    return found


def _split(paired: PairedTask, seed: int) -> _Split:
    if paired.n_distinct < 2 or len(paired) < MIN_PAIRS or not paired.groups.any():
        raise InputError(
            f"The search holds out some of the pairs, so it needs at least {MIN_PAIRS}, not all of "
            f"the same prompts. This task has {len(paired)}. Add more, or use cp.score_edges."
        )
    share = float(np.clip(_ENOUGH_HELD_OUT / len(paired), 1 / 4, 1 / 2))
    held_out, seen = paired.split(seed, share=share)
    choosing = learning = seen
    if len(set(paired.groups[seen])) >= 3 * _FEWEST_CHOOSING:
        choosing, learning = paired.split(seed, seen, share=1 / 3)
    return _Split(_some(learning, _MOST_USED, seed), _some(choosing, _MOST_USED, seed), held_out)


def _some(pairs: list[int], count: int, seed: int) -> list[int]:
    """In random order."""
    return np.random.default_rng(seed).permutation(pairs)[:count].tolist()


def _about(session: Session, nodes: Nodes) -> dict[str, Any]:
    """What a reader of the circuit needs to know of the model."""
    mlps = [stage for stage in nodes.stages if stage.sublayer.kind == "mlp"]
    return {
        "n_edges": int(nodes.edges.sum()),
        "n_pairs_needed": pairs_needed(session),
        "parallel_attn_mlp": any(stage.n_readable < stage.sources.start for stage in mlps),
        **model_shape(session),
    }
