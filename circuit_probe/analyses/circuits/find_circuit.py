"""`cp.find_circuit`: the smallest circuit of edges that does a task.

The pairs are split in three, and pairs that share a prompt stay together.

1. On some, every edge gets a score (`learning.py`), which gives a circuit of each size.
2. On others, the smallest size that is faithful enough is chosen, and where its edges act.
3. The rest are held out. They choose nothing, and give every figure (`held_out.py`).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from typing_extensions import Unpack

from circuit_probe.analyses.circuits.account.held_out import describe, example_of
from circuit_probe.analyses.circuits.account.positions import where_edges_act
from circuit_probe.analyses.circuits.circuit_argument import model_shape
from circuit_probe.analyses.circuits.edges.edge_checks import check_size, checked_graph
from circuit_probe.analyses.circuits.edges.measuring import Runners, measure_circuits, metric_of
from circuit_probe.analyses.circuits.result import Circuit, make_circuit
from circuit_probe.analyses.circuits.search.learning import Learner, ObjectiveName
from circuit_probe.analyses.circuits.search.ranking import joining_sizes
from circuit_probe.analyses.circuits.search.sizing import SizeChooser, curve_sizes
from circuit_probe.analyses.patching.gradient_check import check_gradients
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.task_argument import TaskLike, as_task, make_task
from circuit_probe.engine.options import SeededTaskOptions, WeightOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError, check_choice, check_integer, check_number
from circuit_probe.inputs.tasks.builtin_tasks import TASK_NAMES

MIN_PAIRS = 4
"""With fewer, neither half of the pairs has a standard error."""
DEFAULT_SIZE, MAX_SIZE = 4096, 20_000
"""The most edges in a circuit, unless the caller allows more; and the most that they may allow."""
MAX_EFFORT = 100
STANDARD_ERRORS = 3
"""The gap must be so many of them above zero, or the search would explain noise."""
EFFECT_PAIRS = 32
"""Each edge's exact effect is a run of its own, so it uses only this many of the held-out pairs."""

_ENOUGH_HELD_OUT = 64
"""Half of the pairs are held out, up to this many. Of a larger task, it is a quarter."""
_MOST_LEARNED, _MOST_CHOOSING = 512, 256
"""More pairs than these would cost time, and change little."""
_FEWEST_CHOOSING = 4
"""If fewer pairs could be spared to choose the size, those that were learned on choose it."""
_SMALL_MODEL = 1000
"""In edges. A search in such a model needs fewer pairs."""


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
    **options: Unpack[SeededTaskOptions],
) -> Circuit:
    """Find a small circuit of edges that does a task, and test it on pairs that it never saw.

    Args:
        model: A live model, or whatever `cp.load` takes.
        task: A `Task`, its file, or the name of a built-in one, of which enough pairs are drawn.
        faithfulness: How much of the gap to keep. The circuit is the smallest found that is within
            `1 − faithfulness` of 1, on either side.
        max_edges: The most edges that it may have; 4,096 if left out.
        objective: What the search makes right on each pair. `"metric"` is the task's metric, and
            the rest of the prediction too. `"kl"` is the whole prediction alone.
        effort: Multiplies the number of learning steps.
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
    nodes = session.once(Nodes)
    check_size(nodes)
    if isinstance(task, str) and task in TASK_NAMES:
        task = make_task(task, session, n=pairs_needed(session), seed=0)
    task = as_task(session, task)
    paired = PairedTask(session, task)
    search = _Search(paired, objective, seed)
    attrs = paired.attrs(
        faithfulness=wanted, max_edges=max_edges, seed=seed, objective=objective, effort=effort
    )
    why_none, limit = _why_no_search(paired, search.split), max_edges or DEFAULT_SIZE
    if not why_none and not search.run(effort, limit, 1 - wanted):
        why_none = (
            f"No circuit of at most {limit:,} edges was found within {1 - wanted:.2g} of full "
            "faithfulness. Raise max_edges or effort, or lower faithfulness; .curve has the "
            "circuits of other sizes."
        )
    attrs |= _about(session, nodes) | search.attrs
    return make_circuit(search.tables, attrs, search.example, task, why_none)


class _Search:
    """Making one runs every pair once. `run` then fills in the tables."""

    def __init__(self, paired: PairedTask, objective: ObjectiveName, seed: int) -> None:
        self.paired, self.seed = paired, seed
        self.split = split = _split(paired, seed)
        self.graph = graph = checked_graph(paired)
        check_gradients(paired)
        self.few = _some(split.choosing, EFFECT_PAIRS, seed)
        self.sample = _some(split.held_out, EFFECT_PAIRS, seed)
        self.choosing = Runners(graph, paired, apart=self.few)
        self.testing = Runners(graph, paired, apart=self.sample)
        self.choosing.prepare(split.choosing)
        self.testing.prepare(split.held_out)
        gap = np.abs(paired.clean - paired.corrupt)[split.choosing].mean()
        self.learner = Learner(Runners(graph, paired), split.learning, gap, objective, seed)
        self.unused = np.flatnonzero(np.isnan(paired.clean)).tolist()
        self.choosing.prepare(self.unused)
        self.example = example_of(paired, self.sample)
        self.attrs: dict[str, float] = {
            "n_distinct_pairs": paired.n_distinct,
            "n_distinct_held_out": paired.count_distinct(split.held_out),
            "n_effect_pairs": len(self.sample),
        }
        pairs = {
            "prompt_index": paired.ids.pair_index,
            "held_out": np.isin(np.arange(len(paired)), split.held_out),
            "clean": paired.clean,
            "corrupt": paired.corrupt,
        }
        self.tables = {"pairs": pd.DataFrame(pairs)}

    def run(self, effort: float, limit: int, tolerance: float) -> bool:
        """Whether there is a circuit of at most `limit` edges."""
        nodes, held_out, tables = self.graph.nodes, self.split.held_out, self.tables
        scores = self.learner.learn(effort)
        sizes = joining_sizes(nodes, scores)
        ranked = pd.DataFrame(nodes.table(nodes.edges)).assign(
            score=scores, size=sizes[nodes.edges]
        )
        tables["scores"] = ranked.sort_values(["size", "score"], ascending=[True, False])

        possible = np.unique(sizes[nodes.edges])
        chooser = SizeChooser(self.learner, self.choosing, self.split.choosing, sizes)
        size = chooser.smallest(possible[possible <= limit], tolerance)
        shown = curve_sizes(possible, size or limit // 4 + 1)
        curve = measure_circuits(self.testing, held_out, [sizes <= each for each in shown])
        tables["curve"] = pd.DataFrame([each.summary for each in curve]).assign(size=shown)
        if size is None:
            return False

        edges, whole, metrics = sizes <= size, curve[shown.index(size)], np.empty(len(self.paired))
        self.attrs["search_faithfulness"] = chooser.faithfulness(size, chooser.pairs)[0]
        metrics[chooser.pairs], metrics[held_out] = (
            chooser.metrics(size, chooser.pairs),
            whole.metric,
        )
        metrics[self.unused] = metric_of(self.choosing, self.unused, edges)
        tables["pairs"]["circuit"] = metrics
        acting = where_edges_act(self.choosing, self.few, edges)
        del self.choosing, self.learner, chooser  # Their batches take much memory.
        tables |= describe(self.testing, held_out, self.sample, edges, acting, whole, self.seed)
        return True


@analysis
def pairs_needed(model: Model, **options: Unpack[WeightOptions]) -> int:
    """With fewer, the search fits the pairs that it learns on much better than others."""
    nodes = open_session(model, **options).once(Nodes)
    return 64 if nodes.edges.sum() <= _SMALL_MODEL else 256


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
    return _Split(
        _some(learning, _MOST_LEARNED, seed), _some(choosing, _MOST_CHOOSING, seed), held_out
    )


def _some(pairs: list[int], count: int, seed: int) -> list[int]:
    return sorted(np.random.default_rng(seed).permutation(pairs)[:count].tolist())


def _why_no_search(paired: PairedTask, split: _Split) -> str:
    gaps = paired.clean - paired.corrupt
    gap, sem = paired.mean_and_sem(gaps)
    if gap > STANDARD_ERRORS * sem and all(gaps[pairs].mean() > 0 for pairs in split):
        return ""
    return (
        f"It does not clearly do this task: the gap is {gap:.3g} ± {sem:.2g}. A search needs it to "
        f"be {STANDARD_ERRORS} standard errors above zero, and positive in each part of the pairs."
    )


def _about(session: Session, nodes: Nodes) -> dict[str, Any]:
    """What a reader of the circuit needs to know of the model."""
    mlps = [stage for stage in nodes.stages if stage.sublayer.kind == "mlp"]
    return {
        "n_edges": int(nodes.edges.sum()),
        "n_pairs_needed": pairs_needed(session),
        "parallel_attn_mlp": any(stage.n_readable < stage.sources.start for stage in mlps),
        **model_shape(session),
    }
