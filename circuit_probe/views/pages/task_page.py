"""The page of a task's report: the task in words, the figure of its circuit, and the tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from circuit_probe.views.canvas import EDGES, ROLES
from circuit_probe.views.diagrams.diagram_layout import (
    NODE_HEIGHT,
    NODE_WIDTH,
    DrawnEdge,
    Point,
    lay_out,
)
from circuit_probe.views.diagrams.group_diagram import group_drawing
from circuit_probe.views.diagrams.group_plan import has_groups
from circuit_probe.views.drawable import TaskCircuitLike
from circuit_probe.views.pages.page_data import RecordedPair, Section
from circuit_probe.views.pages.pages import render

_MOST_STOPS = 24  # Of the slider, since each stores a diagram.


def task_page(
    circuit: TaskCircuitLike,
    sections: Sequence[Section],
    maps: Sequence[Section],
    pairs: Sequence[RecordedPair],
    notes: Mapping[str, str],
) -> str:
    """`maps` are tables of `cp.patch`, which are drawn as well as listed."""
    tables = {section.name: section for section in (*sections, *maps)}
    ends = pd.concat([circuit.edges["source"], circuit.edges["target"], circuit.scores["source"]])
    named = ends.drop_duplicates().astype(str).str.split(".").str[0]
    sentences, groups = circuit.sentences(), list(circuit.groups.itertuples())
    return render(
        "task.html",
        model=circuit.attrs.get("model") or "A stored circuit",
        attrs={"versions": None} | circuit.attrs,
        sentences=sentences,
        group_of={s: row.group for s in sentences for row in groups if s.endswith(row.sentence)},
        drawing=group_drawing(circuit) if has_groups(circuit) else None,
        sections=tables,
        maps=maps,
        notes=notes,
        data={
            "example": circuit.example or None,
            "modelNodes": list(circuit.attrs.get("model_nodes") or named),
            "tables": {name: section.packed() for name, section in tables.items()},
            "maps": [section.name for section in maps],
            "stops": _stops(circuit),
            "pairs": {pair.index: pair.packed() for pair in pairs},
            "notes": {"positions": notes["positions"]},
            "style": {"roles": ROLES, "edges": EDGES, "node": [NODE_WIDTH, NODE_HEIGHT]},
        },
    )


def _stops(circuit: TaskCircuitLike) -> list[dict[str, Any]]:
    """The sizes that the slider stops at, each with its diagram."""
    sizes, found = sorted(set(circuit.curve["size"]) - {0}), len(circuit.edges)
    stops = []
    for size in sorted({*sizes[:: -(-len(sizes) // _MOST_STOPS) or 1], found} - {0}):
        exact = size == found and bool(circuit.edges["effect"].notna().all())
        edges = circuit.edges if exact else circuit.at(size)
        if size == found and not exact:
            edges = circuit.edges[["source", "target"]].merge(circuit.scores, how="left")
        facts = {"size": int(size), "found": bool(size == found), "exact": bool(exact)}
        stops.append(facts | _packed_diagram(edges, "effect" if exact else "score"))
    return stops


def _packed_diagram(edges: pd.DataFrame, column: str) -> dict[str, Any]:
    """A layout as the page's script draws it, with y downwards. Each edge carries `column`."""
    values = dict(
        zip(zip(edges["source"], edges["target"], strict=True), edges[column], strict=True)
    )
    # A score says only which edge is better than which, so its rank sets the width.
    # The more edges there are, the smaller the share of them that can be wide.
    by_rank = edges[column].astype(float).rank(pct=True) ** min(1 + len(edges) / 20, 12)
    strengths = edges[column] if column == "effect" else by_rank
    layout = lay_out(edges.assign(effect=strengths))

    def path(points: Sequence[Point]) -> str:
        return " ".join(f"{x:.0f} {layout.height - y:.0f}" for x, y in points)

    def packed(edge: DrawnEdge) -> list[object]:
        value = values[edge.source, edge.target]
        number = None if pd.isna(value) else float(f"{value:.6g}")
        curve = f"M{path(edge.curve[:1])}C{path(edge.curve[1:])}"
        return [edge.source, edge.node, edge.input, number, round(edge.strength, 2), curve]

    return {
        "width": layout.width,
        "height": layout.height,
        "layers": [[layer, layout.height - y] for layer, y in layout.layers.items()],
        "nodes": [[n, round(x), round(layout.height - y)] for n, (x, y) in layout.nodes.items()],
        "edges": list(map(packed, layout.edges)),
    }
