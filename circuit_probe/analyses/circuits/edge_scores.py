"""`cp.score_edges`: what each node's write does to each later node's input."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.circuits.circuit_argument import CircuitLike, circuit_table, read_edges
from circuit_probe.analyses.circuits.edges.edge_checks import check_batch, check_size, checked_graph
from circuit_probe.analyses.circuits.edges.edge_gradients import estimate_effects
from circuit_probe.analyses.circuits.edges.edge_graph import Graph, Taps
from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.gradient_check import check_gradients
from circuit_probe.analyses.patching.nodes import Edges, Nodes
from circuit_probe.analyses.patching.pair_batch import PairBatch, pair_batches
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.engine.options import TaskOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.errors import InputError, check_choice, check_integer
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table

MAX_STEPS = 200
"""Each step of an integral is a backward pass, and a few are enough to rank the edges."""


@analysis
def score_edges(
    model: Model,
    task: TaskLike,
    *,
    method: Literal["integrated", "gradient", "exact"] = "integrated",
    steps: int = 5,
    only: CircuitLike | None = None,
    **options: Unpack[TaskOptions],
) -> pd.DataFrame:
    """Measure how much of a behaviour each edge carries.

    An edge joins what one node writes to what a later one reads.

    Args:
        model: A live model, or whatever `cp.load` takes.
        task: A `Task`, its file, or the name of a built-in one.
        method: `"integrated"` and `"gradient"` estimate every edge at once. `"exact"` runs the
            clean prompts once for each edge, with that edge alone carrying its corrupt write.
        steps: How many runs, between the corrupt and the clean embeddings, `"integrated"` averages.
        only: The edges to score: a table with `source` and `target`, its file, or a list like
            `["L0H5->L1H2.k"]`.
        **options: `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A row for each edge, the largest in size first: `source`, `target`, and its `effect` as a
        share of the gap between the clean and corrupt metrics, with `effect_sem`. Where `exact` is
        false the effect is an estimate, whose own error `effect_sem` does not include.

    Example:
        >>> cp.score_edges("toy-2l", "induction").loc[0, ["source", "target"]].tolist()
        ['embed', 'L0H5.v']
    """
    session = open_session(model, **options)
    check_choice("method", method, ("integrated", "gradient", "exact"))
    steps = check_integer("steps", steps, 1, MAX_STEPS)
    paired, nodes, exact = PairedTask(session, task), session.once(Nodes), method == "exact"
    check_size(nodes)
    chosen = nodes.edges if only is None else _chosen(session, only)
    if exact:
        cheaper = 'Use method="integrated", and pass its largest edges as only=.'
        paired.refuse_above_limit(int(chosen.sum()), cheaper)
    elif method == "gradient" and paired.ids.metric == "kl":
        raise InputError('The gradient of kl is zero in the clean run. Use method="integrated".')
    graph = checked_graph(paired)
    if not exact:
        check_gradients(paired)

    shares = Shares(paired.groups)
    fractions = torch.ones(1) if method == "gradient" else torch.arange(steps) / steps
    sites = [*graph.sites(), *(graph.input_sites() if exact else ())]
    with Bar("Scoring edges", len(paired) * (int(chosen.sum()) if exact else 1)) as bar:
        for batch in pair_batches(paired, sites, skip_start=True):
            check_batch(graph, batch)
            if exact:
                patched = torch.stack(list(_without_each_edge(graph, batch, chosen, bar)))
                changes = batch.clean.metric - batch.metric.finite(patched)
            else:
                estimates = estimate_effects(graph, batch, fractions[:, None]).edges
                changes = batch.metric.finite(estimates[torch.from_numpy(chosen)])
                bar.advance(len(batch))
            shares.add(changes, batch.gaps, batch.indices)
            del batch
    attrs = paired.attrs(method=method, steps=steps if method == "integrated" else None)
    columns = nodes.table(chosen) | shares.columns() | {"exact": np.full(chosen.sum(), exact)}
    table = make_table(columns, {}).sort_values("effect", key=abs, ascending=False, kind="stable")
    return make_table(table, attrs)


def _chosen(session: Session, only: CircuitLike) -> Edges:
    one_edge = isinstance(only, tuple) and all(isinstance(x, str) and ">" not in x for x in only)
    table = circuit_table(session, [only] if one_edge and only else only)
    if "source" in table and "position" in table:
        raise InputError(
            "only= has a column of positions, but an edge is scored at all positions together. "
            "Drop that column, or use cp.evaluate_circuit."
        )
    if not (chosen := read_edges(session.once(Nodes), table)).any():
        raise InputError("only is empty. Name at least one edge, or leave it out.")
    return chosen


def _without_each_edge(
    graph: Graph, batch: PairBatch, edges: Edges, bar: Bar
) -> Iterator[Float[Tensor, "pair"]]:
    """For each edge, the metric of the clean run in which it alone carries the corrupt write."""
    nodes, clean, tokens = graph.nodes, batch.clean, batch.flat(batch.live)
    fresh = batch.fresh(batch.live[None])
    for target, source in np.argwhere(edges).tolist():
        shift = graph.write_change(source, batch.corrupt.at, clean.at, tokens)
        taps, start = Taps(), graph.session.n_layers - 1
        if (reader := nodes.owner[target]) < 0:
            final = clean.at[graph.last]
            rows = final.flatten(0, 1).index_add(0, tokens.to(final.device), shift.to(final))
            taps.hooks.append((graph.last, rows.view_as))
        else:
            stage = nodes.stage_of(reader)
            stream, kind = graph.stream(clean.at, stage, tokens), nodes.kind_of(target)
            fed = [[reader - stage.sources.start] * (k == kind) for k in range(stage.n_inputs)]
            inputs = [(stream + shift)[None]] * stage.n_inputs
            graph.feed(taps, stage, clean.at, stream, tokens, fed, inputs.copy)
            start = stage.sublayer.layer
        shortcut = Shortcut(clean.memory, start, fresh)
        yield batch.measure(clean.tokens, taps.hooks, shortcut=shortcut, around=taps.around)[0]
        bar.advance(len(batch))
