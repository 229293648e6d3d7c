"""Retelling a circuit that was stored in version 1 of the format, from its own tables.

That version merged unlike nodes, and said of a group what held for most of it. Its groups stay,
since their effects were measured together, but keep only what holds for every node or edge.
"""

from __future__ import annotations

from typing import Any

import pandas as pd

from circuit_probe.analyses.circuits.account.grouping import Row, tell_groups, titles_of
from circuit_probe.analyses.circuits.account.words import Position, split_positions

_RETOLD = {
    "groups": ["group", "name", "position", "attends_to", "role", "sentence"],
    "group_edges": ["source", "target", "position"],
    "nodes": ["group", "role"],
}
"""The columns that may change."""
_KINDS = {"q": "query", "k": "key", "v": "value", "": "input"}


def retell(tables: dict[str, pd.DataFrame], example: Row) -> dict[str, dict[str, list[Any]]]:
    """Bring the tables and the example up to date. Return the changed columns, as they were."""
    groups, nodes, n = tables["groups"], tables["nodes"], len(example["clean"])
    from_end = any(isinstance(at, int) and at < 0 for at in nodes["position"])
    named = {at: name for name, at in reversed(example["positions"].items())} | {n - 1: "end"}
    example["names"] = [named.get(i, i - n * from_end) for i in range(n)]
    example |= {"roles": None, "whole": False}
    if groups.empty:
        return {}
    stored = {name: {x: tables[name][x].tolist() for x in _RETOLD[name]} for name in _RETOLD}

    # This role was then given to a group, and not to its nodes.
    for group in groups[groups["role"] == "inhibition"].itertuples():
        alike = (nodes["group"] == group.group) & (nodes["attends_to"] == group.attends_to)
        nodes.loc[alike & (nodes["role"] == ""), "role"] = "inhibition"
    members = [nodes[nodes["group"] == title] for title in groups["group"]]
    for name in ("position", "attends_to", "role"):
        groups[name] = pd.Series([_shared(each[name]) for each in members], dtype=object)
    groups["role"] = [role or "" for role in groups["role"]]
    groups["acts_at"] = ["" if at is None else str(at) for at in groups["position"]]
    titles = titles_of(groups.sort_values("effect", key=abs, ascending=False, kind="stable"))
    connections = _connections(tables["group_edges"], tables["edges"], nodes)
    renamed = dict(zip(groups["group"], titles.sort_index(), strict=True)) | {"logits": "logits"}
    for name, column in [("groups", "group"), ("nodes", "group")]:
        tables[name][column] = tables[name][column].map(renamed)
    for column in ("source", "target"):
        connections[column] = connections[column].map(renamed)
    tables |= {"group_edges": connections, "groups": tell_groups(groups, connections, example)}
    return stored


def _connections(stored: pd.DataFrame, edges: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """Each starts at its position only if all of its edges act there."""
    nodes, parts = nodes.set_index("label"), edges["target"].str.partition(".")
    group_of = {**nodes["group"], "logits": "logits"}
    edges = edges.assign(reader=parts[0])
    keys = [edges["source"].map(group_of), parts[0].map(group_of), parts[2].map(_KINDS)]
    by_connection, rows = edges.groupby(keys), []
    for row in stored.itertuples():
        own = by_connection.get_group((row.source, row.target, row.kind))
        start: Any = row.position
        if not all(start in split_positions(cell) for cell in own["acts_at"]):
            start = None
        end = None if own["reader"].str.startswith("MIX").any() else start
        if row.kind in ("key", "value"):  # Where a head reads them is known only where it looks.
            readers = nodes.loc[own["reader"]]
            looking = start is not None and (readers["attends_to"] == start).all()
            end = _shared(readers["position"]) if looking else None
        rows.append([start, end, *(", ".join(own[x].unique()) for x in ("source", "reader"))])
    columns = ["position", "target_position", "source_nodes", "target_nodes"]
    return stored.assign(**pd.DataFrame(rows, columns=columns, dtype=object))


def _shared(values: pd.Series) -> Position | None:
    first = values.iloc[0]
    return first if (values == first).all() else None
