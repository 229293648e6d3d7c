"""`cp.evaluate_circuit`: how much of a behaviour a circuit keeps, with all else replaced."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.circuits.circuit_argument import (
    CircuitLike,
    circuit_table,
    edge_positions,
    read_edges,
    row_positions,
)
from circuit_probe.analyses.circuits.edges.circuit_runner import CircuitRunner
from circuit_probe.analyses.circuits.edges.edge_checks import check_batch, check_size, checked_graph
from circuit_probe.analyses.circuits.edges.edge_graph import kl_divergence
from circuit_probe.analyses.circuits.edges.measuring import (
    Runners,
    falls_without,
    measure_circuits,
    summarise,
)
from circuit_probe.analyses.circuits.node_circuit import NodeCircuit, named_nodes, require_a_fall
from circuit_probe.analyses.circuits.result import Circuit
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.pair_batch import PairBatch, pair_batches
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.engine.options import TaskOptions
from circuit_probe.engine.places.ablation_values import Means
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.engine.sites import Site
from circuit_probe.errors import check_choice
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.progress import Bar, track
from circuit_probe.tables import make_table


@analysis
def evaluate_circuit(
    model: Model,
    task: TaskLike,
    circuit: CircuitLike,
    *,
    method: Literal["resample", "mean"] = "resample",
    by_position: bool = False,
    **options: Unpack[TaskOptions],
) -> pd.DataFrame:
    """Measure how much of a behaviour a circuit keeps, when everything else is replaced.

    Args:
        model: A live model, or whatever `cp.load` takes.
        task: A `Task`, its file, or the name of a built-in one.
        circuit: The circuit to test. It is what `find_circuit`, `find_induction_circuit` or
            `find_neurons` found; or edges or nodes, as a list, a table or its file. A table has
            `source` and `target`, or `label`. A column `position` keeps a row only there, unless
            it is a found circuit's `nodes`. A node is a head, an MLP, a mixer, a neuron or a
            feature.
        method: What replaces the rest. `"resample"` is its value in the pair's corrupt run, and
            `"mean"` its mean over all the corrupt prompts.
        by_position: Keep each edge or node only at the positions in its `acts_at`.
        **options: `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        One row: the circuit's `size`; the mean metric of the `clean` and `corrupt` runs, of the
        `empty` circuit and of this `circuit`; `faithfulness`, which is `(circuit − empty) /
        (clean − empty)`, with `faithfulness_sem`; `error`, the mean size of a pair's miss as a
        share of the gap; and `kl`, the divergence of its predictions from the model's, in nats,
        summed over a whole answer's tokens.

    Example:
        >>> edges = ["embed->L0H0.v", "L0H0->L1H0.k", "L1H0->logits"]
        >>> cp.evaluate_circuit("wired-2l", "induction", edges)["faithfulness"].round(2).item()
        1.0
    """
    session = open_session(model, **options)
    check_choice("method", method, ("resample", "mean"))
    check_choice("by_position", by_position, (True, False))
    paired, nodes = PairedTask(session, task), session.once(Nodes)
    table = circuit_table(session, circuit)
    at = row_positions(paired, table, by_position)
    if of_edges := "source" in table:
        check_size(nodes)
        edges, only_at = read_edges(nodes, table), edge_positions(nodes, table, at)
        graph = checked_graph(paired)
        size, outputs = int(edges.sum()), graph.output_sites()
        sites = [*graph.sites(), *graph.input_sites()]
    else:
        kept, size = named_nodes(session, table["label"].tolist(), at)
        outputs = sites = list(kept.kept)
    means = _corrupt_means(paired, outputs) if method == "mean" else None

    def measure(batch: PairBatch) -> Float[Tensor, "3 pair"]:
        """The circuit's metric, its KL divergence, and the empty circuit's metric."""
        slots = torch.arange(batch.mask.shape[1])
        donor = means and {site: x[None, slots.clamp(max=len(x) - 1)] for site, x in means.items()}
        if of_edges:
            check_batch(graph, batch)
            runner = CircuitRunner(graph, batch, donor)
            metric, kl = runner.compare(runner.run(edges, only_at).final)
            empty = runner.measure(runner.base_final)
        else:
            logits, of_empty, clean = _node_logits(kept, batch, donor)
            metric, empty = batch.metric(logits), batch.metric(of_empty)
            kl = batch.metric.per_pair(kl_divergence(clean, logits))
        return batch.metric.finite(torch.stack([metric, kl, empty]))

    values, kl, empty = found = np.empty((3, len(paired)))
    with Bar("Running the circuit", len(paired)) as bar:
        # A mean differs from the twins even at the start that they all share.
        for batch in pair_batches(paired, sites, skip_start=means is None):
            found[:, batch.indices] = measure(batch).numpy()
            bar.advance(len(batch))
            del batch
    advice = "Do twins differ only in their last token, whose embedding a circuit of nodes keeps?"
    require_a_fall(paired.clean, empty, advice)
    row = {
        "size": size,
        "clean": paired.clean.mean(),
        "corrupt": paired.corrupt.mean(),
        "empty": empty.mean(),
        "circuit": values.mean(),
        **summarise(paired, range(len(paired)), values, kl, empty),
    }
    attrs = paired.attrs(method=method, by_position=by_position)
    return make_table({name: [value] for name, value in row.items()}, attrs)


def group_effects(session: Session, task: TaskLike, circuit: Circuit) -> pd.DataFrame:
    """Each group's exact effect in this model, with the circuit's faithfulness in `attrs`."""
    paired, nodes = PairedTask(session, task), session.once(Nodes)
    edges = read_edges(nodes, circuit_table(session, circuit))
    runners, pairs = Runners(checked_graph(paired), paired), list(range(len(paired)))
    (whole,) = measure_circuits(runners, pairs, [edges])
    members = [text.split(", ") for text in circuit.groups["nodes"]]
    parts = [np.isin(nodes.table(edges)["source"], labels) for labels in members]
    effects = falls_without(runners, pairs, edges, parts).columns()
    attrs = paired.attrs() | whole.summary
    return make_table({"group": circuit.groups["group"].to_numpy(), **effects}, attrs)


def _node_logits(
    circuit: NodeCircuit, batch: PairBatch, means: Mapping[Site, Tensor] | None
) -> list[Float[Tensor, "read d_vocab"]]:
    """Of the circuit, of no node at all, and of the whole model."""
    run = partial(batch.session.run, batch.clean.tokens, logits_at=batch.flat(batch.read_at))
    clean = run(shortcut=Shortcut(batch.memory, batch.session.n_layers - 1))
    if not circuit.kept:
        return [clean] * 3
    donor, differing = (batch.corrupt.at, batch.live) if means is None else (means, batch.mask)
    variants = (each.edits(batch, donor, differing) for each in (circuit, circuit.emptied()))
    edited = (each for variant in variants for each in batch.edited([variant]))
    return [*(run(each.hooks, shortcut=each.shortcut) for each in edited), clean]


def _corrupt_means(paired: PairedTask, sites: list[Site]) -> dict[Site, Float[Tensor, "slot ..."]]:
    """A slot is a position; or, if prompts differ in length, position 0 and then all the rest."""
    session, prompts = paired.session, Prompts(paired.ids.corrupt)
    means = Means(sites, apart=int(paired.lengths[0]) - 1 if paired.one_length else 1)
    plan = list(session.plan(prompts, paired.budget, unpadded=paired.customised))
    for indices in track(plan, "Taking means"):
        batch = prompts.batch(indices, session.device)
        session.run(batch.tokens, means.hooks(batch))
    return {site: means[site].to(session.trial.dtype) for site in sites}
