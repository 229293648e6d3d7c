"""Arranging one prediction's nodes in a grid: the prompt along the bottom, and layers upward.

This chooses what is drawn. `prediction_geometry.py` then gives it coordinates.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

import numpy as np
import pandas as pd

from circuit_probe.labels import Place, parse_place
from circuit_probe.views.canvas import EDGES, PINK, ROLES

EDGE_STYLES = {
    "value": ("flow through a head", EDGES["v"][1]),
    "input": ("other flow", EDGES[""][1]),
    "query": ("steers a query", EDGES["q"][1]),
    "key": ("steers a key", EDGES["k"][1]),
    "gaze": ("a head looks here", PINK),
}
"""Each kind's name and colour. `gaze` joins a head to its token, where no drawn edge does."""
SUPPORTS, OPPOSES = ROLES["mover"], ROLES["suppressor"]
"""The fill of a node whose effect is positive, and of one whose effect is negative."""
LOGITS = -1
"""Stands for the logits, where an edge's ends are rows of `.nodes`."""
USUAL_SIZE = 16
"""How many nodes are drawn at first, since more are hard to follow."""

_WHOLE_PROMPT = 18
"""A prompt with more tokens than this has its stretches with no node cut out."""
_STRONG_FLOW, _FAINT_FLOW = 0.2, 0.01
"""As shares of the largest flow: an edge is always drawn above the first, and never below the
second. Between them, it is drawn if it is a node's strongest way in or out."""
_STEERS, _FOCUSED = 0.1, 0.15
"""A query or key edge is drawn only if it gives the first share of a key's margin, and the head
gives that key the second share of its attention."""
_ABREAST = 2
"""The most nodes side by side at one position."""


class ExplanationLike(Protocol):
    """The result of `cp.explain_prediction`."""

    nodes: pd.DataFrame
    edges: pd.DataFrame
    tokens: pd.DataFrame
    checks: pd.DataFrame
    examples: pd.DataFrame
    attrs: dict[str, Any]

    def _sentences(self) -> list[str]: ...


def is_explanation(result: object) -> TypeGuard[ExplanationLike]:
    return hasattr(result, "tokens") and hasattr(result, "examples")


@dataclass
class DrawnEdge:
    source: int
    target: int
    kind: str
    weight: float
    strength: float
    """From 0 to 1."""

    @property
    def width(self) -> float:
        """In points."""
        return 0.35 + 2.2 * self.strength

    @property
    def opacity(self) -> float:
        return 0.4 + 0.5 * self.strength


@dataclass
class PredictionGrid:
    """Nodes are given by their row in `.nodes`."""

    columns: list[int | None]
    """Each column's position. `None` stands for a stretch of the prompt that is left out."""
    tokens: dict[int, int]
    """The token nodes, by position."""
    rows: list[tuple[str, dict[int, list[int]]]]
    """From the bottom: a row's name, and its nodes by position, with the strongest last."""
    edges: list[DrawnEdge]
    """The weakest first, so that the strongest is drawn on top."""


def _without_attrs(table: pd.DataFrame) -> pd.DataFrame:
    """pandas copies a table's `attrs` for every column that is read, which is slow."""
    return pd.DataFrame(table)


def linked_edges(explanation: ExplanationLike) -> pd.DataFrame:
    """`.edges`, with the row in `.nodes` of each end that is a node, as `start` and `end`."""
    nodes, edges = explanation.nodes, _without_attrs(explanation.edges)
    row_of = {
        key: row for row, key in enumerate(zip(nodes["label"], nodes["position"], strict=True))
    }
    row_of["logits", len(explanation.tokens) - 1] = LOGITS

    def rows(side: str) -> pd.Series:
        keys = zip(edges[side], edges[f"{side}_position"].fillna(-1), strict=True)
        return pd.Series([row_of.get(key) for key in keys], index=edges.index, dtype="Int64")

    return edges.assign(start=rows("source"), end=rows("target"))


def prediction_grid(explanation: ExplanationLike, edges: pd.DataFrame, size: int) -> PredictionGrid:
    """The `size` strongest nodes, with the best of these `linked_edges` between them."""
    tokens: dict[int, int] = {}
    cells: dict[tuple[float, str], dict[int, list[int]]] = {}
    nodes = _without_attrs(explanation.nodes).head(size)
    for row, node in enumerate(nodes.itertuples()):
        if node.kind == "token":
            tokens[node.position] = row
        else:
            level = cells.setdefault(_level(parse_place(node.label)), {})
            level.setdefault(node.position, []).append(row)
    rows = [(name, row) for height, name in sorted(cells) for row in _wrapped(cells[height, name])]
    used = {*nodes["position"], len(explanation.tokens) - 1}
    columns = list(_columns(range(explanation.attrs["n_bos"], len(explanation.tokens)), used))
    return PredictionGrid(columns, tokens, rows, _drawn(edges, nodes, tokens))


def _level(place: Place) -> tuple[float, str]:
    """How high a node is drawn, and the name of its layer."""
    if place.of is not None:
        height, name = _level(place.of)
        return height + 0.01, name
    if place.layer is None:
        return (-1, "") if place.kind == "embed" else (1e9, "")
    within = {"residual": 0.0, "head": 0.2, "attention": 0.2, "mixer": 0.4}.get(place.kind, 0.6)
    return place.layer + within, f"L{place.layer}"


def _wrapped(cells: dict[int, list[int]]) -> Iterator[dict[int, list[int]]]:
    """One level as several rows, where a position has more nodes than fit side by side."""
    for start in reversed(range(0, max(map(len, cells.values())), _ABREAST)):
        parts = {position: rows[start : start + _ABREAST] for position, rows in cells.items()}
        yield {position: rows[::-1] for position, rows in parts.items() if rows}


def _columns(positions: range, used: set[int]) -> Iterator[int | None]:
    for position in positions:
        alone = {position - 1, position + 1} <= used
        if len(positions) <= _WHOLE_PROMPT or position in used or alone:
            yield position
        elif position == positions[0] or position - 1 in used:
            yield None


def _drawn(edges: pd.DataFrame, nodes: pd.DataFrame, tokens: dict[int, int]) -> list[DrawnEdge]:
    edges = edges.dropna(subset=["start", "end"])
    edges = edges[(edges["start"] < len(nodes)) & (edges["end"] < len(nodes))]
    edges = edges.assign(size=edges["weight"].abs()).sort_values("size", ascending=False)
    steers = edges["kind"].isin(["query", "key"])
    flows = edges[~steers]
    flows = flows.assign(size=flows["size"] / flows["size"].max())
    flows = flows[flows["size"] >= _FAINT_FLOW]
    best = ~flows.duplicated("start") | ~flows.duplicated("end")
    flows = flows[best | (flows["size"] >= _STRONG_FLOW)]
    focused = np.flatnonzero(nodes["attention"] >= _FOCUSED)
    steering = edges[steers & (edges["weight"] >= _STEERS) & edges["end"].isin(focused)]
    # A source elsewhere only makes a rival key less attractive, which is not worth a line.
    attended = nodes["attends_to"].iloc[steering["end"].to_numpy(int)].to_numpy(int)
    steering = steering[(steering["kind"] == "query") | (steering["source_position"] == attended)]
    only_way_out = ~steering.duplicated("start") & ~steering["start"].isin(flows["start"])
    chosen = [flows, steering[~steering.duplicated(["end", "kind"]) | only_way_out]]
    found = [
        DrawnEdge(int(e.start), int(e.end), e.kind, e.weight, min(1.0, e.size) ** 0.5)
        for table in chosen
        for e in table.itertuples()
    ]
    positions = nodes["position"].tolist()
    fed_from = {(edge.target, positions[edge.source]) for edge in found}
    for head in nodes[nodes["attention"] >= 0.5].itertuples():
        if head.attends_to in tokens and (head.Index, head.attends_to) not in fed_from:
            found.append(
                DrawnEdge(tokens[head.attends_to], head.Index, "gaze", head.attention, 0.2)
            )
    return sorted(found, key=lambda edge: edge.strength)
