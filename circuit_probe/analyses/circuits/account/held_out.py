"""Describing a circuit from pairs that its search never saw: its parts, its groups, its rivals."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd

from circuit_probe.analyses.circuits.account.grouping import (
    describe_groups,
    group_nodes,
    group_sentence,
)
from circuit_probe.analyses.circuits.account.model_effects import WholeModel
from circuit_probe.analyses.circuits.account.node_roles import HeadRole, describe_heads
from circuit_probe.analyses.circuits.account.positions import ByPosition, Positions
from circuit_probe.analyses.circuits.account.random_circuits import random_circuit
from circuit_probe.analyses.circuits.edges.faithfulness import summarise
from circuit_probe.analyses.circuits.edges.measuring import (
    Measured,
    falls_without,
    measure_circuits,
)
from circuit_probe.analyses.circuits.edges.runner_cache import Runners
from circuit_probe.analyses.circuits.result import Position, join_positions
from circuit_probe.analyses.patching.nodes import Edges
from circuit_probe.analyses.patching.paired_task import PairedTask
from circuit_probe.engine.runs.head_weights import INPUTS

N_RANDOM = 5
"""The control is the mean of this many random circuits."""
MIN_LEFT_OUT = 0.1
"""A node outside the circuit is named if its effect in the whole model is this large in size."""

_WORTH_PATCHING = 0.025
"""An estimate this large gets an exact patch. Gradients often give only a third of an effect."""
_ALWAYS_PATCHED = 16
"""With at most this many nodes outside the circuit, all are patched."""
_MAIN_POSITION = 1 / 3
"""A sentence names the positions that have this share of a node's strongest one."""


class HeldOut:
    """`sample` is the held-out pairs on which each part's exact effect is measured."""

    def __init__(
        self,
        runners: Runners,
        sample: list[int],
        edges: Edges,
        positions: Positions,
        acting: ByPosition,
    ) -> None:
        """`acting` is from `where_edges_act`."""
        self.runners, self.paired, self.nodes = runners, runners.paired, runners.graph.nodes
        self.sample, self.edges, self.positions, self.acting = sample, edges, positions, acting
        self.target, self.source = edges.nonzero()
        self.sources: list[int] = np.unique(self.source).tolist()

    def checks(self, pairs: list[int], whole: Measured, seed: int) -> pd.DataFrame:
        """`whole` is the circuit's result on `pairs`. Its two controls use only the sample."""
        random, size = np.random.default_rng(seed), len(self.source)
        controls = [random_circuit(self.nodes, size, random) for _ in range(N_RANDOM)]
        rivals = [self.nodes.edges & ~self.edges, *controls]
        rest, *chance = measure_circuits(self.runners, self.sample, rivals)
        metric, kl = np.mean([(each.metric, each.kl) for each in chance], 0)
        ends = zip(self.target.tolist(), self.source.tolist(), strict=True)
        tokens = (self.positions.tokens(self.positions.listed(row)) for row in self.acting)
        only_at = dict(zip(ends, tokens, strict=True))
        (at_positions,) = measure_circuits(self.runners, pairs, [self.edges], only_at)
        rows = [
            ("circuit", whole.summary, pairs),
            ("without_circuit", rest.summary, self.sample),
            ("random", summarise(self.paired, self.sample, metric, kl), self.sample),
            ("at_positions", at_positions.summary, pairs),
        ]
        return pd.DataFrame([{"condition": c, **row, "n_pairs": len(on)} for c, row, on in rows])

    def tables(self, tokens: list[str]) -> dict[str, pd.DataFrame]:
        """`edges`, `nodes`, `groups`, `group_edges` and `left_out`. `tokens` is an example's."""
        size, whole_model = (
            len(self.source),
            WholeModel(self.runners.graph, self.paired, self.sample),
        )
        each_edge = np.arange(size) == np.arange(size)[:, None]
        falls = self._falls([*each_edge, *(self.source == source for source in self.sources)])
        acts_at = [join_positions(self.positions.listed(row)) for row in self.acting]
        edges = falls[:size].assign(**self.nodes.table(self.edges), acts_at=acts_at)
        nodes, left_out = self._nodes(whole_model, falls[size:].reset_index(drop=True))
        groups, group_edges = self._groups(whole_model, nodes, edges, tokens)
        titles = {
            x: title for title, text in groups[["group", "nodes"]].values for x in text.split(", ")
        }
        nodes["group"] = nodes["label"].map(titles)
        found = {"edges": edges, "nodes": nodes, "groups": groups, "group_edges": group_edges}
        return found | {"left_out": left_out}

    def _falls(self, parts: list[np.ndarray]) -> pd.DataFrame:
        """Each part is a flag for each of the circuit's edges."""
        shares = falls_without(self.runners, self.sample, self.edges, parts)
        return pd.DataFrame({name: values.numpy() for name, values in shares.columns().items()})

    def _nodes(
        self, whole_model: WholeModel, falls: pd.DataFrame
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The circuit's nodes, and those left out."""
        nodes, positions = self.nodes, self.positions
        estimates, by_position = whole_model.estimates(positions)
        outside = [source for source in range(len(nodes.sources)) if source not in self.sources]
        if len(outside) > _ALWAYS_PATCHED:
            outside = [source for source in outside if abs(estimates[source]) >= _WORTH_PATCHING]
        tried = sorted([*self.sources, *outside])
        effects = whole_model.effects([[source] for source in tried]).columns("model_effect")
        table = pd.DataFrame({name: values.numpy() for name, values in effects.items()}, tried)
        table = table[
            table.index.isin(self.sources) | (table["model_effect"].abs() >= MIN_LEFT_OUT)
        ]
        table = table.join(falls.set_axis(self.sources))
        sources: list[int] = table.index.tolist()

        for source in self.sources:
            by_position[source] = self.acting[self.source == source].sum(0)
        at = {source: positions.main(by_position[source]) for source in sources}
        # A head that acts mostly through later ones is no mover, whatever else it writes.
        totals = table["effect"].fillna(table["model_effect"]).abs()
        parts = zip(sources, whole_model.direct_effects(sources), totals, strict=True)
        direct = {source: effect for source, effect, total in parts if abs(effect) >= total / 2}
        heads = describe_heads(self.paired, positions, self.sample, at, direct)
        roles = [heads.get(source, HeadRole()) for source in sources]
        rows = by_position[sources]
        main = np.where(rows >= _MAIN_POSITION * rows.max(1, keepdims=True), rows, 0)
        table = table.assign(
            label=[nodes.sources[source] for source in sources],
            layer=pd.array([nodes.layers[source] for source in sources], dtype="Int64"),
            head=pd.array([nodes.heads[source] for source in sources], dtype="Int64"),
            position=pd.Series(at, dtype=object),
            attends_to=pd.Series([each.attends_to for each in roles], sources, dtype=object),
            role=[each.role for each in roles],
            acts_at=[join_positions(positions.listed(row)) for row in rows],
            main_positions=[positions.listed(row) for row in main],
        )
        left_out = table.drop(self.sources).sort_values("model_effect", key=abs, ascending=False)
        return table.loc[self.sources].reset_index(drop=True), left_out

    def _groups(
        self, whole_model: WholeModel, nodes: pd.DataFrame, edges: pd.DataFrame, tokens: list[str]
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The groups, and the edges between them."""
        members = group_nodes(nodes, edges)
        parts = [[self.sources[row] for row in rows] for rows in members]
        group_of = {source: group for group, part in enumerate(parts) for source in part} | {-1: -1}
        ends = pd.DataFrame(
            {
                "source": [group_of[source] for source in self.source.tolist()],
                "target": [group_of[reader] for reader in self.nodes.owner[self.target].tolist()],
                "kind": [self._kind(target) for target in self.target.tolist()],
            }
        )
        bundles = ends.drop_duplicates().sort_values(["source", "target"], ignore_index=True)
        in_bundle = [(ends.values == row).all(1) for row in bundles.values]
        falls = self._falls([*(np.isin(self.source, part) for part in parts), *in_bundle])
        positions = [self.positions.main(self.acting[rows].sum(0)) for rows in in_bundle]
        bundles = bundles.join(falls[len(parts) :].reset_index(drop=True)).assign(
            n_edges=[int(rows.sum()) for rows in in_bundle],
            position=pd.Series(positions, dtype=object),
        )
        is_wrong = partial(_holds_wrong_answer, self.paired, self.sample)
        groups = describe_groups(nodes, members, bundles, tokens, is_wrong).join(falls)
        for name, values in whole_model.effects(parts).columns("model_effect").items():
            groups[name] = values.numpy()
        groups["sentence"] = [
            group_sentence(title, labels.split(", "), effect, name)
            for title, labels, effect, name in groups[["group", "nodes", "effect", "name"]].values
        ]
        titles = np.array([*groups["group"], "logits"], dtype=object)
        return groups, bundles.assign(
            source=titles[bundles["source"]], target=titles[bundles["target"]]
        )

    def _kind(self, target: int) -> str:
        reader = self.nodes.owner[target]
        is_head = reader >= 0 and self.nodes.heads[reader] is not None
        return INPUTS[self.nodes.kind_of(target)] if is_head else "input"


def _holds_wrong_answer(paired: PairedTask, pairs: list[int], position: Position) -> bool:
    """Whether the token there is a wrong answer, in most of these pairs."""
    ids, at = paired.ids, paired.position(position)
    found = [bool(ids.wrong and ids.clean[pair][at[pair]] in ids.wrong[pair]) for pair in pairs]
    return bool(np.mean(found) > 0.5)
