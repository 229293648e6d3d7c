"""Testing a circuit on pairs that its search never saw."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.circuits.circuit_runner import CircuitRunner, Outcome
from circuit_probe.circuits.edge_graph import Graph
from circuit_probe.circuits.edge_scores import without_each_edge
from circuit_probe.circuits.evaluation import faithfulness
from circuit_probe.circuits.node_roles import describe_heads, positions_of, strongest
from circuit_probe.circuits.random_circuits import random_circuit
from circuit_probe.circuits.search import Runners
from circuit_probe.patching.effect_shares import Shares
from circuit_probe.patching.nodes import Edges
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.progress import Bar

N_RANDOM = 5


class HeldOut:
    """One pass over the held-out batches measures the circuit, its parts and its rivals."""

    def __init__(
        self,
        graph: Graph,
        paired: PairedTask,
        pairs: list[int],
        edges: Edges,
        others: list[Edges],
        seed: int,
    ) -> None:
        self.nodes, self.paired, self.pairs, self.edges = graph.nodes, paired, pairs, edges
        self.sources = np.flatnonzero(edges.any(0)).tolist()
        self.positions = positions_of(paired)
        random, size = np.random.RandomState(seed % 2**32), int(edges.sum())
        controls = [random_circuit(self.nodes, size, random) for _ in range(N_RANDOM)]
        rivals = [*others, *([self.nodes.edges & ~edges, *controls] if size else [])]
        self._values = np.full((1 + len(rivals), len(paired)), np.nan)
        self._n_others, self._parts = len(others), Shares()
        self._direct = Shares()
        """Each node's edge to the logits in the whole model, whose heads the roles describe."""
        into_logits = np.zeros_like(edges)
        into_logits[-1, self.sources] = True
        self._by_position = np.zeros((len(self.sources), len(self.positions)))

        with Bar(
            "Testing the circuit", len(pairs) * (size + 2 * len(self.sources) + len(rivals))
        ) as bar:
            for runner in Runners(graph, paired, pairs):
                batch, whole = runner.batch, runner.run(edges)
                metrics = [whole.metric]
                for rival in rivals:
                    metrics.append(runner.run(rival).metric)
                    bar.advance(len(batch))
                self._values[:, batch.indices] = batch.metric.finite(torch.stack(metrics))
                if size:
                    falls = batch.metric.finite(
                        whole.metric - self._without_each(runner, whole, bar)
                    )
                    self._parts.add(falls, batch.gaps)
                    self._locate(runner)
                    patched = torch.stack([*without_each_edge(graph, batch, into_logits, bar)])
                    self._direct.add(batch.clean.metric - batch.metric.finite(patched), batch.gaps)

    @property
    def metrics(self) -> Float[np.ndarray, "pair"]:
        return self._values[0]

    def faithfulness(self, row: int | slice) -> dict[str, float]:
        clean, corrupt = self.paired.clean[self.pairs], self.paired.corrupt[self.pairs]
        values = np.atleast_2d(self._values[row])[:, self.pairs].mean(0)
        return faithfulness(values, corrupt, clean, corrupt)

    def checks(self) -> list[dict[str, Any]]:
        rest = 1 + self._n_others
        rows = {"circuit": 0, "without_circuit": rest, "random": slice(rest + 1, None)}
        return [{"condition": name} | self.faithfulness(row) for name, row in rows.items()]  # type: ignore[arg-type]

    def edge_columns(self) -> dict[str, Any]:
        size = int(self.edges.sum())
        return self.nodes.table(self.edges) | {
            k: v[:size] for k, v in self._parts.columns().items()
        }

    def node_columns(self) -> dict[str, Any]:
        nodes, size, effects = self.nodes, int(self.edges.sum()), self._parts.columns()
        # A head that acts mostly through later ones is no mover, whatever else it writes.
        parts = zip(self.sources, self._direct.mean.tolist(), effects["effect"][size:], strict=True)
        direct = {
            source: effect for source, effect, whole in parts if abs(effect) >= abs(whole) / 2
        }
        names = list(self.positions)
        at = {
            s: strongest(row, names) for s, row in zip(self.sources, self._by_position, strict=True)
        }
        heads = describe_heads(self.paired, nodes, self.pairs, at, direct)
        looks, roles = zip(*(heads.get(source, (None, "")) for source in self.sources), strict=True)
        return {
            "label": [nodes.sources[source] for source in self.sources],
            "layer": pd.array([nodes.layers[source] for source in self.sources], dtype="Int64"),
            "head": pd.array([nodes.heads[source] for source in self.sources], dtype="Int64"),
            "effect": effects["effect"][size:],
            "position": pd.Series(list(at.values()), dtype=object),
            "attends_to": pd.Series(looks, dtype=object),
            "role": list(roles),
            "effect_sem": effects["effect_sem"][size:],
        }

    def position_columns(self) -> dict[str, Any]:
        """By index where the pairs line up, and otherwise by name."""
        gap = (self.paired.clean - self.paired.corrupt)[self.pairs].sum()
        lined_up = all(np.ptp(at) == 0 for at in self.paired.ids.positions.values())
        shown = [isinstance(name, str) != lined_up for name in self.positions]
        names = [name for name, kept in zip(self.positions, shown, strict=True) if kept]
        return {
            "label": np.repeat([self.nodes.sources[source] for source in self.sources], len(names)),
            "position": names * len(self.sources),
            "effect": self._by_position[:, shown].ravel() / gap,
        }

    def _without_each(self, runner: CircuitRunner, whole: Outcome, bar: Bar) -> Tensor:
        """The metric without each edge alone, and then without each node."""
        metrics: dict[Any, Tensor] = {}
        edges = [tuple(edge) for edge in np.argwhere(self.edges).tolist()]
        nodes = [(None, source) for source in self.sources]
        # Early edges cost the most. In order, they would make the time left far too long.
        mixed = [edges[index] for index in np.random.RandomState(0).permutation(len(edges))]
        for target, source in (*mixed, *nodes):
            readers = np.flatnonzero(self.edges[:, source]).tolist() if target is None else [target]
            if target is None and len(readers) == 1:
                metrics[None, source] = metrics[readers[0], source]
            else:
                fewer = self.edges.copy()
                fewer[readers, source] = False
                metrics[target, source] = runner.run(fewer, like=whole).metric
            bar.advance(len(runner.batch))
        return torch.stack([metrics[key] for key in (*edges, *nodes)])

    def _locate(self, runner: CircuitRunner) -> None:
        by_token = (
            runner.gradients(runner.run(self.edges, gradients=True))[1][self.sources].cpu().numpy()
        )
        pairs = np.array(runner.batch.indices)[runner.row]
        here = np.stack([at[pairs] == runner.position for at in self.positions.values()], axis=1)
        self._by_position += by_token @ here
