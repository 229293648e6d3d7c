"""The page of one prediction: its figure at several sizes, and each node's edges."""

from __future__ import annotations

from typing import Any

import numpy as np

from circuit_probe.views.diagrams.prediction import USUAL_SIZE, linked_edges, prediction_drawings
from circuit_probe.views.pages.page_data import MOST_STOPS, Section, render

_EDGES_LISTED = 8
"""How many flows are listed into a node, and out of it. The rest are summed."""
_LEAST_FLOW = 0.01
"""A flow is listed only if it is this share of the lead, and this many logits."""
_SUBJECT = ("token", "value", "bias", "untraced", "logit_cap")
_TABLES = {
    "nodes": "The effect is exact. A head gives bos_attention to the BOS, and of the other "
    "positions the most, attention, to attends_to.",
    "edges": "A value or input edge is the flow that passes straight between two nodes. A query or "
    "key edge is the source's share of how far the score of attends_to stands above the others. "
    "Where that margin is small, shares can be huge and of either sign: rely on those that steer.",
    "tokens": "With all biases, and any untraced flow and logit cap, these flows sum to the lead.",
    "checks": "The lead (value) with the ten strongest nodes after the tokens set to their means, "
    "and with ten like them at random.",
    "examples": "Where each neuron and feature is most active in the corpus.",
}


def prediction_page(explanation: Any) -> str:
    nodes, attrs = explanation.nodes, explanation.attrs
    first = min(len(nodes), USUAL_SIZE)
    spread = np.geomspace(1, len(nodes) or 1, MOST_STOPS).round().clip(max=len(nodes))
    sizes = sorted({first, *spread.astype(int).tolist()})

    edges = linked_edges(explanation).sort_values("weight", key=abs, ascending=False)
    flows = edges[edges["kind"].isin(["value", "input"]) & edges["start"].notna()]
    strong = [flows.groupby(end).cumcount() < _EDGES_LISTED for end in ("start", "end")]
    listed = edges.index.isin(flows.index[strong[0] | strong[1]])
    links = edges[listed | edges["steers"] | (edges["source"] == "bias")]

    tables = explanation.tables | {"edges": explanation.edges.loc[edges.index]}
    sections = [Section(n, n.capitalize(), _TABLES[n], t) for n, t in tables.items() if len(t)]
    drawings = prediction_drawings(explanation, sizes)
    data = {
        "links": Section("", "", "", links).packed(),
        "stops": [{"size": n, "drawing": d.packed()} for n, d in zip(sizes, drawings, strict=True)],
        "first": first,
        "listed": _EDGES_LISTED,
        "leastFlow": _LEAST_FLOW * max(abs(attrs["value"]), 1),
        "subject": {name: attrs[name] for name in _SUBJECT},
    }
    sections = [each.within() if each.name == "edges" else each for each in sections]
    return render("prediction.html", sections, data, attrs=attrs, sentences=explanation.sentences())
