"""One prediction as a page that works offline, and as a notebook shows it."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.views.diagrams.prediction_geometry import PredictionGeometry, TextBox
from circuit_probe.views.diagrams.prediction_layout import (
    EDGE_STYLES,
    OPPOSES,
    SUPPORTS,
    USUAL_SIZE,
    DrawnEdge,
    ExplanationLike,
    linked_edges,
    prediction_grid,
)
from circuit_probe.views.pages.page_data import Section
from circuit_probe.views.pages.pages import render

_MOST_STOPS = 40
"""Of the slider, since each stores an arrangement."""
_PIXELS = 1.7
"""For each point of the figure."""
_EDGES_LISTED = 8
"""How many edges of each kind are listed into a node, and out of it. The rest are summed."""


def prediction_page(explanation: ExplanationLike) -> str:
    nodes, edges, attrs = explanation.nodes, linked_edges(explanation), explanation.attrs
    first = min(len(nodes), USUAL_SIZE)
    sizes = {first, *np.linspace(min(1, len(nodes)), len(nodes), _MOST_STOPS).round().astype(int)}

    by_size = edges.loc[edges["weight"].abs().sort_values(ascending=False).index]
    between = by_size[by_size["start"].notna()]
    strong = [between.groupby([end, "kind"]).cumcount() < _EDGES_LISTED for end in ("start", "end")]
    listed = by_size.drop(between.index[~(strong[0] | strong[1])])
    promoted = nodes["promotes"].map(lambda tokens: "|".join(tokens))
    sections = [
        Section("nodes", "Nodes", _DESCRIPTIONS["nodes"], nodes.assign(promotes=promoted)),
        Section(
            "edges", "Edges", _DESCRIPTIONS["edges"], explanation.edges.loc[by_size.index]
        ).within(),
        Section("tokens", "Tokens", _DESCRIPTIONS["tokens"], explanation.tokens),
        Section("checks", "Checks", _DESCRIPTIONS["checks"], explanation.checks),
    ]
    subject = ("token", "against", "value", "bias", "untraced", "logit_cap", "n_bos", "leaves")
    return render(
        "prediction.html",
        attrs=attrs,
        sentences=_sentences(explanation),
        sections=sections,
        data={
            "tables": {section.name: section.packed() for section in sections},
            "links": Section(
                "", "", "", listed[["start", "end", "source", "kind", "weight"]]
            ).packed(),
            "examples": Section("", "", "", explanation.examples).packed(),
            "promotes": [list(tokens) for tokens in nodes["promotes"]],
            "stops": [_stop(explanation, edges, int(size)) for size in sorted(sizes)],
            "first": first,
            "listed": _EDGES_LISTED,
            "subject": {name: attrs[name] for name in subject},
            "style": {"edges": EDGE_STYLES, "supports": SUPPORTS, "opposes": OPPOSES},
        },
    )


def _sentences(explanation: ExplanationLike) -> list[str]:
    """A browser would join a token's spaces into one, and break a line at the first."""
    spaces = re.compile(r'(?<= ") +| {2,}')
    return [spaces.sub(lambda m: "\xa0" * len(m[0]), each) for each in explanation.sentences()]


def _stop(explanation: ExplanationLike, edges: pd.DataFrame, size: int) -> dict[str, Any]:
    """The picture of so many nodes, in pixels, with y downward."""
    geometry = PredictionGeometry(explanation, prediction_grid(explanation, edges, size))

    def point(x: float, y: float) -> list[int]:
        return [round(_PIXELS * x), round(_PIXELS * (geometry.height - y))]

    def packed(box: TextBox) -> list[Any]:
        corner = point(box.x - box.width / 2, box.y + box.height / 2)
        size = round(_PIXELS * box.width), round(_PIXELS * box.height)
        return [*corner, *size, box.title, box.text, box.fill]

    def path(edge: DrawnEdge) -> list[Any]:
        start, *rest = ("{} {}".format(*point(*each)) for each in geometry.curve(edge))
        style = round(_PIXELS * edge.width, 1), round(edge.opacity, 2), edge.weight < 0
        return [edge.source, edge.target, edge.kind, f"M{start}C{' '.join(rest)}", *style]

    return {
        "size": size,
        "extent": point(geometry.width, -2),
        "layers": [[name, point(0, y)[1]] for name, y in geometry.layers().items()],
        "boxes": [[row, packed(box)] for row, box in sorted(geometry.boxes.items())],
        "words": [packed(token) for token, *_ in geometry.columns if not token.fill],
        "edges": list(map(path, geometry.grid.edges)),
    }


_DESCRIPTIONS = {
    "nodes": "The effect is exact: the fall in the value when that node alone is set to its mean. "
    "The flow is its share of the value with attention, norms and gates held fixed.",
    "edges": "A value or input edge is the flow that passes straight between two nodes. "
    "A query or key edge is the source's share of why the head looks where it does.",
    "tokens": "With the bias, and any untraced flow and logit cap, these flows sum to the value.",
    "checks": "The value with the ten strongest nodes after the tokens set to their means, and "
    "with ten like them at random.",
}
