"""One prediction as a page that works offline, and as a notebook shows it."""

from __future__ import annotations

from dataclasses import asdict, astuple
from typing import Any

import numpy as np

from circuit_probe.viz.page_data import Section
from circuit_probe.viz.pages import render, svg_url
from circuit_probe.viz.prediction_layout import (
    EDGE_COLOURS,
    OPPOSES,
    SUPPORTS,
    ExplanationLike,
    linked_edges,
    prediction_grid,
)
from circuit_probe.viz.prediction_plot import draw_prediction

_MOST_STOPS = 40
"""Of the slider, since each stores an arrangement."""
_FIRST_SIZE = 16
"""How many nodes the page opens with."""
_EDGES_LISTED = 8
"""How many edges of each kind are listed into a node, and out of it. The rest are summed."""


def prediction_fragment(explanation: ExplanationLike) -> str:
    diagram = svg_url(draw_prediction(explanation, False, None))
    return render("finding.html", sentences=explanation._sentences(), diagram=diagram)


def prediction_page(explanation: ExplanationLike) -> str:
    nodes, edges, attrs = explanation.nodes, linked_edges(explanation), explanation.attrs
    first = min(len(nodes), _FIRST_SIZE)
    sizes = {first, *np.linspace(min(1, len(nodes)), len(nodes), _MOST_STOPS).round().astype(int)}

    def stop(size: int) -> dict[str, Any]:
        grid = prediction_grid(explanation, edges, size)
        return asdict(grid) | {"size": size, "edges": list(map(astuple, grid.edges))}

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
        sentences=explanation._sentences(),
        sections=sections,
        data={
            "tables": {section.name: section.packed() for section in sections},
            "links": Section(
                "", "", "", listed[["start", "end", "source", "kind", "weight"]]
            ).packed(),
            "examples": Section("", "", "", explanation.examples).packed(),
            "promotes": [list(tokens) for tokens in nodes["promotes"]],
            "stops": [stop(int(size)) for size in sorted(sizes)],
            "first": first,
            "listed": _EDGES_LISTED,
            "subject": {name: attrs[name] for name in subject},
            "style": {"edges": EDGE_COLOURS, "supports": SUPPORTS, "opposes": OPPOSES},
        },
    )


_DESCRIPTIONS = {
    "nodes": "The effect is exact: the fall in the value when that node alone is set to its mean. "
    "The flow is its share of the value with attention, norms and gates held fixed.",
    "edges": "A value or input edge is the flow that passes straight between two nodes. "
    "A query or key edge is the source's share of why the head looks where it does.",
    "tokens": "With the bias, and any untraced flow and logit cap, these flows sum to the value.",
    "checks": "The value with the ten strongest nodes after the tokens set to their means, and "
    "with ten like them at random.",
}
