"""Describing a circuit from pairs that its search never saw: its parts, its groups, its rivals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from circuit_probe.analyses.circuits.account.grouping import group_nodes, tell_groups
from circuit_probe.analyses.circuits.account.model_effects import WholeModel
from circuit_probe.analyses.circuits.account.node_roles import Look, head_role, measure_looks
from circuit_probe.analyses.circuits.account.positions import (
    ByPosition,
    Positions,
    tokens_at,
)
from circuit_probe.analyses.circuits.account.words import Position, join_positions
from circuit_probe.analyses.circuits.edges.measuring import (
    Measured,
    Runners,
    falls_without,
    measure_circuits,
    summarise,
)
from circuit_probe.analyses.patching.nodes import Edges, Flags, Nodes
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.runs.head_weights import INPUTS
from circuit_probe.tables import make_table

N_RANDOM = 5
"""The control is the mean of this many random circuits."""
MIN_LEFT_OUT = 0.1
"""A node outside the circuit is named if its effect in the whole model is this large in size."""

_WORTH_PATCHING = 0.025
"""An estimate this large gets an exact patch. Gradients often give only a third of an effect."""
_ALWAYS_PATCHED = 16
"""With at most this many nodes outside the circuit, all are patched."""
_STRONG = 1 / 3
"""A sentence names the positions that have this share of a node's strongest one."""
_CONNECTION = ["source", "target", "kind", "position", "target_position"]


def describe(
    runners: Runners,
    held_out: list[int],
    sample: list[int],
    edges: Edges,
    acting: ByPosition,
    whole: Measured,
    seed: int,
    stability: Float[np.ndarray, "target source"] | None = None,
) -> dict[str, pd.DataFrame]:
    """A `Circuit`'s `checks`, `edges`, `nodes`, `left_out`, `groups` and `group_edges`.

    `whole` is the circuit's result on the `held_out` pairs. Each part's exact effect is measured
    on the `sample` of those. `acting` is from `where_edges_act`.
    """
    circuit = _Described(runners, sample, edges, acting)
    checks = circuit.checks(held_out, whole, seed)
    edge_table = circuit.edge_table().assign(
        stability=np.nan if stability is None else stability[edges]
    )
    nodes, left_out = circuit.node_tables(edge_table)
    groups = circuit.group_table(nodes)
    titles = {x: row.group for row in groups.itertuples() for x in row.nodes.split(", ")}
    nodes["group"] = nodes["label"].map(titles)
    connections = circuit.connection_table(edge_table, nodes, groups["group"].tolist())
    return {
        "checks": checks,
        "edges": edge_table,
        "nodes": nodes,
        "left_out": left_out,
        "groups": tell_groups(groups, connections, example_of(runners.paired, sample)),
        "group_edges": connections,
    }


def example_of(paired: PairedTask, pairs: list[int]) -> dict[str, Any]:
    """A `Circuit`'s `example`: of these pairs, the one with the median gap."""
    pair = pairs[np.argsort((paired.clean - paired.corrupt)[pairs])[len(pairs) // 2]]
    ids, strings, positions = paired.ids, paired.session.vocabulary.strings, Positions(paired)
    return {
        "prompt_index": int(ids.pair_index[pair]),
        "clean": strings(ids.clean[pair].tolist()),
        "corrupt": strings(ids.corrupt[pair].tolist()),
        "answers": strings(ids.answers[pair]) if ids.answers else [],
        "wrong": strings(ids.wrong[pair]) if ids.wrong else [],
        "positions": {name: int(at[pair]) for name, at in ids.positions.items()},
        "names": [positions.names[each] for each in positions.column[pair, : len(ids.clean[pair])]],
        "roles": ids.roles[pair].names() if ids.roles else None,
        "whole": ids.whole,
    }


def random_circuit(nodes: Nodes, size: int, random: np.random.Generator) -> Edges:
    """Connected, of this size: random paths from the logits back, then edges among their nodes."""
    edges = np.zeros_like(nodes.edges)
    while (room := size - int(edges.sum())) > 0:
        path, target = np.zeros_like(edges), len(edges) - 1
        while source := random.choice(np.flatnonzero(nodes.edges[target])):
            path[target, source] = True
            target = random.choice(np.flatnonzero(nodes.owner == source))
        path[target, 0] = True
        if (path & ~edges).sum() <= room:
            edges |= path
            continue
        inside = edges.any(0) | (np.arange(edges.shape[1]) == 0)
        readers = inside[nodes.owner] | (nodes.owner < 0)
        spare = np.flatnonzero(nodes.edges & ~edges & inside & readers[:, None])
        if not spare.size and room == 1:  # One edge cannot bring in a node, so start again.
            edges[:] = False
        edges.flat[random.permutation(spare)[:room]] = True
    return edges


class _Described:
    """Makes the tables, in the order of its methods. Those of nodes are indexed by source."""

    def __init__(
        self, runners: Runners, sample: list[int], edges: Edges, acting: ByPosition
    ) -> None:
        self.runners, self.paired, self.nodes = runners, runners.paired, runners.graph.nodes
        self.sample, self.edges, self.acting = sample, edges, acting
        self.positions = Positions(self.paired)
        self.whole_model = WholeModel(runners.graph, self.paired, sample)
        self.target, self.source = edges.nonzero()
        self.reader = self.nodes.owner[self.target]
        """For each edge, the node that it feeds; −1 for the logits."""
        self.sources: list[int] = np.unique(self.source).tolist()
        self.looks: dict[int, dict[Position, Look]] = {}
        self._fallen: dict[bytes, Sequence[float]] = {}

    def checks(self, pairs: list[int], whole: Measured, seed: int) -> pd.DataFrame:
        """The two controls use only the sample, as all later tables do."""
        ends = zip(self.target.tolist(), self.source.tolist(), strict=True)
        tokens = (tokens_at(self.paired, self.positions.listed(row)) for row in self.acting)
        only_at = dict(zip(ends, tokens, strict=True))
        (at_positions,) = measure_circuits(self.runners, pairs, [self.edges], only_at)
        self.runners.finish_with(self.sample)
        random, size = np.random.default_rng(seed), len(self.source)
        controls = [random_circuit(self.nodes, size, random) for _ in range(N_RANDOM)]
        rivals = [self.nodes.edges & ~self.edges, *controls]
        rest, *chance = measure_circuits(self.runners, self.sample, rivals)
        metric, kl = np.mean([(each.metric, each.kl) for each in chance], 0)
        rows = [
            ("circuit", whole.summary, pairs),
            ("without_circuit", rest.summary, self.sample),
            ("random", summarise(self.paired, self.sample, metric, kl), self.sample),
            ("at_positions", at_positions.summary, pairs),
        ]
        return pd.DataFrame([{"condition": c, **row, "n_pairs": len(on)} for c, row, on in rows])

    def edge_table(self) -> pd.DataFrame:
        def kind(target: int, reader: int) -> str:
            is_head = reader >= 0 and self.nodes.heads[reader] is not None
            return INPUTS[self.nodes.kind_of(target)] if is_head else "input"

        return self._falls(list(np.eye(len(self.source), dtype=bool))).assign(
            **self.nodes.table(self.edges),
            acts_at=[join_positions(self.positions.listed(row)) for row in self.acting],
            kind=list(map(kind, self.target.tolist(), self.reader.tolist())),
        )

    def node_tables(self, edges: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The circuit's nodes, and those left out."""
        nodes, positions = self.nodes, self.positions
        estimates, acting, of_values = self.whole_model.estimates(positions)
        outside = [source for source in range(len(nodes.sources)) if source not in self.sources]
        if len(outside) > _ALWAYS_PATCHED:
            outside = [s for s in outside if abs(estimates[s].sum()) >= _WORTH_PATCHING]
        tried = sorted([*self.sources, *outside])
        table = self.whole_model.effects([[source] for source in tried]).set_axis(tried)
        table = table[np.isin(tried, self.sources) | (table["model_effect"].abs() >= MIN_LEFT_OUT)]
        falls = self._falls([self.source == source for source in self.sources])
        table = table.join(falls.set_axis(self.sources))
        sources: list[int] = table.index.tolist()

        acting[self.sources] = [self._acting_of(source) for source in self.sources]
        main = {source: positions.main(acting[source]) for source in sources}
        at = {s: positions.listed(acting[s]) if s in self.sources else [main[s]] for s in sources}
        self.looks = measure_looks(self.paired, positions, self.sample, at)
        # A head that acts mostly through later ones is no mover, whatever else it writes.
        direct = self.whole_model.direct_effects(sources)
        direct[np.abs(direct) < table["effect"].fillna(table["model_effect"]).abs() / 2] = 0
        rows = []
        for source, to_logits in zip(sources, direct, strict=True):
            looks_at, role, sizes = None, "", acting[source]
            if source in self.looks:
                carried = of_values[source] / (estimates[source].sum() or np.inf)
                look = self.looks[source][main[source]]
                looks_at, role = head_role(positions, main[source], look, to_logits, carried)
            rows.append(
                {
                    "label": nodes.sources[source],
                    "layer": nodes.layers[source],
                    "head": nodes.heads[source],
                    "position": main[source],
                    "attends_to": looks_at,
                    "role": role,
                    "acts_at": join_positions(at[source]),
                    "strong_at": positions.listed(sizes * (sizes >= _STRONG * sizes.max())),
                }
            )
        table = table.join(pd.DataFrame(rows, sources, dtype=object))
        table = table.astype({"layer": "Int64", "head": "Int64"})
        table.loc[self._inhibiting(table, edges), "role"] = "inhibition"
        left_out = table.drop(self.sources).sort_values("model_effect", key=abs, ascending=False)
        return table.loc[self.sources], left_out

    def group_table(self, nodes: pd.DataFrame) -> pd.DataFrame:
        groups = group_nodes(nodes)
        parts = [[self.nodes.source(x) for x in text.split(", ")] for text in groups["nodes"]]
        # A lone node's effect is known already.
        effects = nodes.loc[[part[0] for part in parts], ["model_effect", "model_effect_sem"]]
        effects = effects.reset_index(drop=True)
        if several := [row for row, part in enumerate(parts) if len(part) > 1]:
            effects.loc[several] = self.whole_model.effects([parts[i] for i in several]).to_numpy()
        return groups.join(effects).join(self._falls([np.isin(self.source, x) for x in parts]))

    def connection_table(
        self, edges: pd.DataFrame, nodes: pd.DataFrame, order: list[str]
    ) -> pd.DataFrame:
        titles, order = {**nodes["group"], -1: "logits"}, [*order, "logits"]
        members: dict[tuple[Any, ...], list[int]] = {}
        for edge, (source, reader) in enumerate(zip(self.source, self.reader, strict=True)):
            kind = edges["kind"][edge]
            key = titles[source], titles[reader], kind, *self._route(edge, kind)
            members.setdefault(key, []).append(edge)
        keys = sorted(members, key=lambda key: (order.index(key[0]), order.index(key[1])))
        parts = [np.isin(range(len(edges)), members[key]) for key in keys]
        readers = edges["target"].str.partition(".")[0]
        return pd.DataFrame(keys, columns=_CONNECTION, dtype=object).assign(
            **self._falls(parts),
            n_edges=[int(part.sum()) for part in parts],
            source_nodes=[", ".join(edges["source"][part].unique()) for part in parts],
            target_nodes=[", ".join(readers[part].unique()) for part in parts],
            stability=[edges["stability"][part].mean() for part in parts],
        )

    def _falls(self, parts: list[Flags]) -> pd.DataFrame:
        """Each part has a flag for each edge. Many a node or connection is one edge, or a group."""
        if new := {x.tobytes(): x for x in parts if x.tobytes() not in self._fallen}:
            shares = falls_without(self.runners, self.sample, self.edges, list(new.values()))
            self._fallen.update(zip(new, make_table(shares.columns(), {}).to_numpy(), strict=True))
        rows = [self._fallen[part.tobytes()] for part in parts]
        return pd.DataFrame(rows, columns=["effect", "effect_sem"])

    def _acting_of(self, source: int) -> ByPosition:
        return self.acting[self.source == source].sum(0)

    def _route(self, edge: int, kind: str) -> tuple[Position, Position | None]:
        """Where an edge mainly starts, and where its target acts on that, if there is such a place.

        A route counts by how much the edge acts at its start, the target at its end, and the end
        attends to the start. A query, an MLP and the logits read only their own position.
        """
        positions, reader, own = self.positions, self.reader[edge], self.acting[edge]
        ends = self._acting_of(reader) if reader >= 0 else np.ones_like(own)
        is_mixer = reader >= 0 and self.nodes.stage_of(reader).sublayer.kind == "mixer"
        if kind not in ("key", "value") and not is_mixer:
            start = positions.main(own * ends if (own * ends).any() else own)
            return start, start
        routes = np.zeros((len(ends), len(own)))
        for column in np.flatnonzero(ends):
            end = positions.names[column]
            # A key may matter though it is not looked at in the clean run.
            attention = 1 if is_mixer else self.looks[reader][end][0, :2].sum(0) + 1e-6
            routes[column] = ends[column] * own * attention * positions.seen_from(end)
        if not routes.any():
            return positions.main(own), None
        start = positions.main(routes.max(0))
        return start, positions.main(routes[:, positions.names.index(start)])

    def _inhibiting(self, nodes: pd.DataFrame, edges: pd.DataFrame) -> list[int]:
        """The heads that read a wrong answer, and mostly tell movers' queries not to look at it."""
        ids, found = self.paired.ids, []
        movers = nodes.index[nodes["role"] == "mover"]
        steering = np.isin(self.reader, movers) & (edges["kind"] == "query")
        for source, looks_at in nodes.loc[nodes["role"] == "", "attends_to"].dropna().items():
            sizes = edges["effect"].abs() * (self.source == source)
            if ids.wrong and sizes[steering].sum() > sizes.sum() / 2:
                there = tokens_at(self.paired, [looks_at])
                read = {i: ids.clean[i][there[i, : len(ids.clean[i])]] for i in self.sample}
                if np.mean([np.isin(read[i], ids.wrong[i]).all() for i in read]) > 0.5:
                    found.append(source)
        return found
