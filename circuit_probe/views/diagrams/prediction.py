"""One prediction: the prompt along the bottom, layers upward, and the predicted token on top."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import to_hex, to_rgb

from circuit_probe.labels import Place, parse_place
from circuit_probe.views.canvas import EDGES, PINK, ROLES
from circuit_probe.views.diagrams.layout import Diagram, fits_a_page, lay_out
from circuit_probe.views.diagrams.shapes import SOFT_INK, Arrow, Box, Drawing, Words
from circuit_probe.views.lettering import Prompt, number

LOGITS = -1
"""Stands for the logits, where an edge's ends are rows of `.nodes`."""
USUAL_SIZE, _LEAST_SIZE = 16, 12
"""How many nodes are drawn, since more are hard to follow; and how few, to fit a page."""

_LINES = {
    "value": ("flow through a head", EDGES["v"][1]),
    "input": ("other flow", EDGES[""][1]),
    "query": ("steers a query", EDGES["q"][1]),
    "key": ("steers a key", EDGES["k"][1]),
    "gaze": ("a head looks here", PINK),
}
"""Each kind's name and colour. `gaze` joins a head to its token, where no drawn edge does."""
_FILLS = {True: ("supports it", ROLES["mover"]), False: ("works against it", ROLES["suppressor"])}
_STRONG_FLOW, _FAINT_FLOW = 0.2, 0.01
"""As shares of the largest flow: an edge is always drawn above the first, and never below the
second. Between them, it is drawn if it is a node's strongest way in or out."""
_ABREAST = 2
"""The most nodes side by side at one position."""


def prediction_drawings(explanation: Any, sizes: Iterable[int]) -> list[Drawing]:
    """For a page: a drawing of each of these numbers of the strongest nodes."""
    edges = linked_edges(explanation)
    return [lay_out(_diagram(explanation, edges, size, on_paper=False)) for size in sizes]


def prediction_drawing(explanation: Any, detail: bool) -> Drawing:
    """For a figure: with `detail`, every node, and otherwise as many as fit a paper's page."""
    edges = linked_edges(explanation)
    for size in [len(explanation.nodes)] if detail else range(USUAL_SIZE, _LEAST_SIZE - 1, -1):
        if fits_a_page(diagram := _diagram(explanation, edges, size, on_paper=True)):
            break
    return lay_out(diagram)


def linked_edges(explanation: Any) -> pd.DataFrame:
    """`.edges`, with the row in `.nodes` of each end that is a node, as `start` and `end`."""
    nodes, edges = explanation.nodes, pd.DataFrame(explanation.edges)  # Faster with no `attrs`.
    keys = zip(nodes["label"], nodes["position"], strict=True)
    row_of = {key: row for row, key in enumerate(keys)}
    row_of["logits", len(explanation.tokens) - 1] = LOGITS

    def rows(side: str) -> pd.Series:
        keys = zip(edges[side], edges[f"{side}_position"].fillna(-1), strict=True)
        return pd.Series([row_of.get(key) for key in keys], index=edges.index, dtype="Int64")

    return edges.assign(start=rows("source"), end=rows("target"))


def _diagram(why: Any, edges: pd.DataFrame, size: int, on_paper: bool) -> Diagram:
    nodes, attrs = pd.DataFrame(why.nodes).head(size), why.attrs
    roles = list(why.tokens.get("role", [""] * len(why.tokens)))
    prompt = Prompt(
        list(why.tokens.get("piece", why.tokens["token"])), roles, on_paper, start=attrs["n_bos"]
    )
    largest = nodes["effect"].abs().max()
    boxes = {n.Index: _node_box(n, prompt, attrs, largest) for n in nodes.itertuples()}
    tokens = {
        at: Box([Words(prompt.token(at, spaced=False), 7, SOFT_INK, mono=True)], "", at)
        for at in {*nodes["position"], len(why.tokens) - 1}
    }
    levels: dict[tuple[float, str], dict[int, list[Box]]] = {}
    for node in nodes.itertuples():
        if node.kind == "token":
            tokens[node.position] = boxes[node.Index]
        else:
            cells = levels.setdefault(_level(parse_place(node.label)), {})
            cells.setdefault(node.position, []).append(boxes[node.Index])
    rows = [("", [tokens[at] for at in sorted(tokens)])]
    for (_, name), cells in sorted(levels.items()):
        for start in reversed(range(0, max(map(len, cells.values())), _ABREAST)):
            rows.append((name, [b for own in cells.values() for b in own[start:][:_ABREAST][::-1]]))

    rival = "the mean" if attrs["against"] is None else prompt.quoted(attrs["against"])
    lead = Words(f"{number(attrs['value'], signed=True)} over {rival}", 6.5, mono=True)
    lines = [Words(prompt.quoted(attrs["token"]), 10, bold=True, mono=True), lead]
    boxes[LOGITS] = Box(lines, "#FFF1D6", len(why.tokens), "logits", "node", f"logits, {lead.text}")
    arrows = _arrows(edges, nodes, boxes)

    legend: dict[str, Box | Arrow] = {
        name: Box([], fill) for up, (name, fill) in _FILLS.items() if up in set(nodes["effect"] > 0)
    }
    colours = {arrow.colour for arrow in arrows}
    legend |= {name: Arrow(colour) for name, colour in _LINES.values() if colour in colours}
    if any(arrow.dashed for arrow in arrows):
        legend["negative flow"] = Arrow(SOFT_INK, dashed=True)
    kinds = [kind for kind in ("head", "neuron", "feature") if kind in set(nodes["kind"])]
    notes = ["A node's number is the logits lost without it."] * bool(len(nodes))
    notes += [f"{kind[0].upper()}: {kind}." for kind in kinds]
    notes += ["↑: what it promotes."] * any(len(b.lines) > 1 for _, row in rows[1:] for b in row)
    notes += [f"The strongest {len(nodes)} of {len(why.nodes)} nodes."] * (size < len(why.nodes))
    rise = float(np.clip(260 / len(rows) - 12, 10, 26))
    rows.append(("", [boxes[LOGITS]]))
    return Diagram(rows, arrows, legend, " ".join(notes), prompt, rises=(rise,))


def _level(place: Place) -> tuple[float, str]:
    """How high a node is drawn, and the name of its layer."""
    if place.of is not None:
        height, name = _level(place.of)
        return height + 0.01, name
    if place.layer is None:
        return (-1, "") if place.kind == "embed" else (1e9, "final")
    within = {"residual": 0.0, "head": 0.2, "attention": 0.2, "mixer": 0.4}.get(place.kind, 0.6)
    return place.layer + within, f"L{place.layer}"


def _node_box(node: Any, prompt: Prompt, attrs: dict[Any, Any], largest: float) -> Box:
    effect, token = number(node.effect, signed=True), prompt.token(node.position, spaced=False)
    if node.kind == "token":
        lines = [Words(token, 7, bold=True, mono=True), Words(effect, 6.5, mono=True)]
    else:
        lines = [Words(f"{node.label} {effect}", 6.5, mono=True)]
        promoted = list(node.promotes)[:3]
        if node.position == len(prompt) - 1 and {attrs["token"], attrs["against"]} & set(promoted):
            words = dict.fromkeys(prompt.word(each, 8, spaced=False) for each in promoted)
            lines.append(Words("↑ " + ", ".join(words), colour=SOFT_INK))
    depth = 0.4 + 1.3 * (abs(node.effect) / (largest or 1)) ** 0.5  # Paler for a smaller effect.
    fill = to_hex(
        tuple((1 - depth * (1 - np.array(to_rgb(_FILLS[node.effect > 0][1])))).clip(0, 1))
    )
    title = f"{node.label} at {token} [{node.position}], effect {effect}"
    box = Box(lines, fill, node.position, f"{node.label}@{node.position}", "node", title)
    box.radius, box.strongest = 6 if node.kind == "head" else 1.5, node.Index == 0
    return box


def _arrows(edges: pd.DataFrame, nodes: pd.DataFrame, boxes: dict[int, Box]) -> list[Arrow]:
    edges = edges[edges["start"].isin(list(boxes)) & edges["end"].isin(list(boxes))]
    edges = edges.assign(share=edges["weight"].abs()).sort_values("share", ascending=False)
    flows = edges[edges["kind"].isin(["value", "input"])]
    flows = flows.assign(share=flows["share"] / flows["share"].max())
    flows = flows[flows["share"] >= _FAINT_FLOW]
    best = ~flows.duplicated("start") | ~flows.duplicated("end")
    chosen = flows[best | (flows["share"] >= _STRONG_FLOW)], edges[edges["steers"]]
    found = [
        (min(1.0, e.share) ** 0.5, boxes[e.start], boxes[e.end], e.kind, e.weight)
        for table in chosen
        for e in table.itertuples()
    ]
    fed_from = {(target, source.column) for _, source, target, _, _ in found}
    tokens = {n.position: boxes[n.Index] for n in nodes.itertuples() if n.kind == "token"}
    for head in nodes[nodes["attention"] >= 0.5].itertuples():
        if head.attends_to in tokens and (boxes[head.Index], head.attends_to) not in fed_from:
            found.append((0.2, tokens[head.attends_to], boxes[head.Index], "gaze", head.attention))
    arrows = []
    for strength, source, target, kind, weight in sorted(found, key=lambda each: -each[0]):
        name, colour = _LINES[kind]
        line = (colour, 0.35 + 2.2 * strength, 0.4 + 0.5 * strength, bool(weight < 0))
        title = f"{source.key} → {target.key}, {name}: {weight:.2f}"
        arrows.append(Arrow(*line, source, target, kind, title))
    return arrows
