"""`cp.score_edges`: what each node's write does to each later node's input."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.circuits.circuit_runner import check_graph
from circuit_probe.circuits.edge_gradients import edge_scores
from circuit_probe.circuits.edge_graph import Graph, Taps
from circuit_probe.errors import InputError, check_choice, check_integer
from circuit_probe.patching.effect_shares import Shares
from circuit_probe.patching.nodes import Edges, Nodes
from circuit_probe.patching.pair_batch import PairBatch, pair_batches
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.progress import Bar
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import TaskOptions
from circuit_probe.runtime.shortcuts import Shortcut
from circuit_probe.tables import make_table

MAX_EDGES, MAX_STEPS = 20_000_000, 200

_BATCH_BYTES = 2**29


@analysis
def score_edges(
    model: Model,
    task: Any,
    *,
    method: str = "integrated",
    steps: int = 5,
    only: Any = None,
    **options: Unpack[TaskOptions],
) -> pd.DataFrame:
    """Each edge's share of the gap, largest in size first.

    `"gradient"` and `"integrated"` estimate every edge at once. `"exact"` runs the model for each
    of `only`: a table with `source` and `target`, or a list of such pairs.
    """
    session = open_session(model, **options)
    check_choice("method", method, ("integrated", "gradient", "exact"))
    steps = check_integer("steps", steps, 1, MAX_STEPS)
    paired, nodes = PairedTask(session, task), session.once(Nodes)
    check_size(nodes)
    chosen = nodes.edges if only is None else nodes.read_edges(only)
    if not chosen.any():
        raise InputError("only is empty. Name at least one edge, or leave it out.")
    if method == "exact":
        cheaper = 'Use method="integrated", and pass its largest edges as only=.'
        paired.refuse_above_limit(int(chosen.sum()), cheaper)
    elif method == "gradient" and paired.ids.metric == "kl":
        raise InputError('The gradient of kl is zero in the clean run. Use method="integrated".')
    graph = checked_graph(paired)

    shares, exact = Shares(), method == "exact"
    fractions = [1.0] if method == "gradient" else [k / steps for k in range(steps)]
    with Bar("Scoring edges", len(paired) * (int(chosen.sum()) if exact else 1)) as bar:
        for batch in pair_batches(
            paired, [*graph.sites(), *(graph.input_sites() if exact else ())]
        ):
            if exact:
                found = batch.metric.finite(
                    torch.stack(list(without_each_edge(graph, batch, chosen, bar)))
                )
                shares.add(batch.clean.metric - found, batch.gaps)
            else:
                scores = edge_scores(graph, batch, fractions)[torch.from_numpy(chosen)]
                shares.add(batch.metric.finite(scores), batch.gaps)
                bar.advance(len(batch))
            del batch
    settings = {"method": method, "steps": steps if method == "integrated" else None}
    return largest_first(
        make_table(nodes.table(chosen) | shares.columns(), paired.attrs(**settings))
    )


def largest_first(table: pd.DataFrame) -> pd.DataFrame:
    order = np.argsort(-table["effect"].abs().to_numpy(), kind="stable")
    return make_table(table.iloc[order], table.attrs)


def check_size(nodes: Nodes) -> None:
    count = len(nodes.sources) + sum(
        (s.targets.stop - s.targets.start) * s.n_readable for s in nodes.stages
    )
    if count > MAX_EDGES:
        raise InputError(
            f"{nodes.model} has {count:,} edges, and the limit is {MAX_EDGES:,}. Use cp.patch with "
            'method="gradient", which scores its nodes.'
        )


def checked_graph(paired: PairedTask) -> Graph:
    """Batches are also made small enough to hold every source's write, and every edge's score."""
    session = paired.session
    graph = session.once(Graph)
    nodes, width = graph.nodes, session.stream.embedded.shape[-1]
    a_token = 4 * len(nodes.sources) * (width + 3 * len(nodes.targets) / paired.lengths.min())
    room = _BATCH_BYTES * (1 if session.device.type == "cpu" else 8)
    paired.budget = max(1, min(paired.budget, int(room / a_token)))
    check_graph(graph, paired)
    return graph


def without_each_edge(
    graph: Graph, batch: PairBatch, edges: Edges, bar: Bar
) -> Iterator[Float[Tensor, "pair"]]:
    """The metric of the clean run, in which one edge carries the corrupt write."""
    nodes, clean, tokens = graph.nodes, batch.clean, batch.flat(batch.live)
    fresh = batch.fresh(batch.live[None])
    for target, source in np.argwhere(edges).tolist():
        stage = nodes.stage_of(source) if source else None
        site = graph.first if stage is None else stage.site
        new, old = (graph.rows(side.at[site], tokens) for side in (batch.corrupt, clean))
        if stage is None:
            shift = new - old
        else:
            shift = graph.difference(stage, new, old, [source - stage.sources.start])[0]
        taps, start = Taps(), graph.session.n_layers - 1
        if nodes.owner[target] < 0:
            final = clean.at[graph.last]
            final = (
                final.flatten(0, 1)
                .index_add(0, tokens.to(final.device), shift.to(final))
                .view(final.shape)
            )
            taps.hooks.append((graph.last, lambda _, final=final: final))  # type: ignore[misc]
        else:
            stage = nodes.stage_of(nodes.owner[target])
            kind, node = divmod(
                target - stage.targets.start, stage.sources.stop - stage.sources.start
            )
            x = (graph.stream(clean.at, stage, tokens) + shift)[None]
            inputs = [
                ([node] if each == kind else [], x) for each in range(3 if stage.attends else 1)
            ]
            graph.feed(taps, stage, clean.at, tokens, inputs.copy)
            start = stage.sublayer.layer
        shortcut = Shortcut(clean.memory, start, fresh)
        yield batch.measure(clean.tokens, taps.hooks, shortcut=shortcut, around=taps.around)[0]
        bar.advance(len(batch))
