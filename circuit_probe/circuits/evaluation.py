"""`cp.evaluate_circuit`: how much of a behaviour a circuit keeps, with all else ablated."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.circuits.circuit_runner import CircuitRunner
from circuit_probe.circuits.edge_scores import check_size, checked_graph
from circuit_probe.errors import InputError, check_choice, nearest
from circuit_probe.patching.effect_shares import Shares
from circuit_probe.patching.nodes import Nodes, listed
from circuit_probe.patching.pair_batch import PairBatch, Side
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.progress import track
from circuit_probe.prompts.batches import Prompts
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import TaskOptions
from circuit_probe.runtime.shortcuts import Shortcut
from circuit_probe.runtime.sites import Site
from circuit_probe.tables import make_table

Metrics = Float[np.ndarray, "pair"]
Kept = list[tuple[int, np.ndarray | None]]
"""Nodes, each at some position of every pair, or at all."""


@analysis
def evaluate_circuit(
    model: Model,
    task: Any,
    circuit: Any,
    *,
    method: str = "resample",
    **options: Unpack[TaskOptions],
) -> pd.DataFrame:
    """Faithfulness is `(circuit − empty) / (clean − empty)`, where `empty` keeps nothing.

    `circuit` is from `find_circuit`, or a table of edges (`source, target`), or of nodes (`label`,
    and optionally `position`). The rest carries the corrupt run's writes, or their `"mean"`.
    """
    session = open_session(model, **options)
    check_choice("method", method, ("resample", "mean"))
    paired, nodes = PairedTask(session, task), session.once(Nodes)
    circuit = getattr(circuit, "edges", circuit)
    outputs = [Site("residual", 0), *(stage.site for stage in nodes.stages)]
    measure: Callable[[PairBatch, Side | None], list[Tensor]]
    if _is_of_nodes(circuit):
        kept, sites = _read_nodes(paired, nodes, circuit), outputs
        size, measure = len({node for node, _ in kept}), partial(_of_nodes, nodes, kept)
    else:
        check_size(nodes)
        edges, graph = nodes.read_edges(circuit), checked_graph(paired)
        size, sites = int(edges.sum()), [*graph.sites(), *graph.input_sites()]

        def measure(batch: PairBatch, base: Side | None) -> list[Tensor]:
            return [
                CircuitRunner(graph, batch, base).run(edges).metric,
                (base or batch.corrupt).metric,
            ]

    means = _means(paired, outputs) if method == "mean" else None
    values, empty = np.empty((2, len(paired)))
    for indices in track(paired.plan(), "Running the circuit"):
        batch, base = PairBatch(paired, indices, sites), None
        if means is not None:
            edits = [(site, partial(_spread, mean)) for site, mean in means.items()]
            base = batch.side(batch.corrupt.tokens, sites, edits)
        values[indices], empty[indices] = (
            batch.metric.finite(x).numpy() for x in measure(batch, base)
        )
        del batch, base
    if abs((paired.clean - empty).mean()) <= 1e-6 * np.abs([paired.clean, empty]).mean():
        raise InputError(
            "The empty circuit gives the clean metric, so faithfulness is not defined. Do the "
            "prompts differ only in their last token, whose embedding a circuit of nodes keeps?"
        )
    columns = {
        "size": size,
        "clean": paired.clean.mean(),
        "corrupt": paired.corrupt.mean(),
        "empty": empty.mean(),
        "circuit": values.mean(),
        **faithfulness(values, empty, paired.clean, paired.corrupt),
    }
    return make_table({k: [v] for k, v in columns.items()}, paired.attrs(method=method))


def faithfulness(
    circuit: Metrics, empty: Metrics, clean: Metrics, corrupt: Metrics
) -> dict[str, float]:
    shares = Shares()
    shares.add(torch.from_numpy(circuit - empty), torch.from_numpy(clean - empty))
    found = {name: float(value) for name, value in shares.columns("faithfulness").items()}
    return found | {"error": float(np.abs(circuit - clean).mean() / abs((clean - corrupt).mean()))}


def _is_of_nodes(circuit: Any) -> bool:
    if isinstance(circuit, pd.DataFrame):
        if "source_label" in circuit:
            raise InputError(
                "These are an induction circuit's tested edges, which leave out the embedding and "
                "the logits. Pass its heads as nodes: circuit.heads.query(\"role != ''\")."
            )
        if "label" not in circuit and not {"source", "target"} & set(circuit):
            raise InputError(
                "A circuit's table needs the columns source and target, or the column label."
                + nearest("label", circuit.columns)
            )
        return "label" in circuit and "source" not in circuit
    names = listed(circuit)
    edge = (isinstance(x, str) and ("->" in x or "→" in x) for x in names)
    pair = (isinstance(x, tuple | list) and any(isinstance(end, str) for end in x) for x in names)
    return not any(edge) and not any(pair)


def _read_nodes(paired: PairedTask, nodes: Nodes, circuit: Any) -> Kept:
    table = (
        circuit if isinstance(circuit, pd.DataFrame) else pd.DataFrame({"label": listed(circuit)})
    )
    positions = table["position"].tolist() if "position" in table else [None] * len(table)
    kept = [
        (nodes.source(label), None if pd.isna(at) or at == "" else paired.position(at))
        for label, at in zip(table["label"], positions, strict=True)
    ]
    return [(node, at) for node, at in kept if node]  # The embedding is always kept.


def _of_nodes(nodes: Nodes, kept: Kept, batch: PairBatch, base: Side | None) -> list[Tensor]:
    """The circuit's metric, and that of no node at all."""
    keep = torch.zeros(2, *batch.mask.shape, len(nodes.sources), dtype=torch.bool)
    for node, at in kept:
        keep[0, :, :, node] |= batch.mask if at is None else batch.at(at)

    def ablate(site: Site, where: Tensor, x: Tensor) -> Tensor:
        where = where.to(x.device).reshape(*x.shape[:2], *[-1, 1][: x.ndim - 2])
        return x.where(where, (base or batch.corrupt).at[site])

    found = []
    for chosen in keep:
        hooks = [(s.site, partial(ablate, s.site, chosen[..., s.sources])) for s in nodes.stages]
        changed = batch.live if base is None else batch.mask
        shortcut = Shortcut(batch.clean.memory, fresh=batch.fresh(changed[None]))
        found.append(batch.measure(batch.clean.tokens, hooks, shortcut=shortcut)[0])
    return found


def _means(paired: PairedTask, sites: list[Site]) -> dict[Site, Float[Tensor, "slot ..."]]:
    """Over the corrupt prompts. With mixed lengths, one for position 0 and one for the rest."""
    session = paired.session
    sums: dict[Site, Tensor] = {}
    slots = int(paired.lengths[0]) if paired.one_length else 2
    counts = torch.zeros(slots, dtype=torch.float64)

    def add(site: Site, weights: Tensor, x: Tensor) -> None:
        total = torch.einsum("bps,bp...->s...", weights.to(x.device), x.double())
        sums[site] = sums.get(site, 0) + total.cpu()

    for indices in track(paired.plan(), "Taking means"):
        batch = Prompts(paired.ids.corrupt).batch(indices, session.device)
        slot = torch.arange(batch.mask.shape[1]).clamp(max=slots - 1)
        weights = (batch.mask.cpu()[..., None] & (slot[:, None] == torch.arange(slots))).double()
        counts += weights.sum((0, 1))
        session.run(batch.tokens, [(site, partial(add, site, weights)) for site in sites])
    return {site: (total.movedim(0, -1) / counts).movedim(-1, 0) for site, total in sums.items()}


def _spread(mean: Float[Tensor, "slot ..."], x: Tensor) -> Tensor:
    return mean[torch.arange(x.shape[1]).clamp(max=len(mean) - 1)].to(x).expand_as(x).clone()
