"""Every edge of a circuit, or of two, with layers running upwards from the embedding."""

from __future__ import annotations

from itertools import compress

import numpy as np
import pandas as pd

from circuit_probe.errors import InputError
from circuit_probe.labels import as_place
from circuit_probe.views.canvas import BLUE, EDGES, INPUTS, RED, ROLES
from circuit_probe.views.diagrams.layout import Diagram, lay_out
from circuit_probe.views.diagrams.shapes import SOFT_INK, Arrow, Box, Drawing, Words
from circuit_probe.views.lettering import plain, titled

MOST_EDGES = 600
"""More would be a solid block, so only the strongest are drawn."""
LINE = EDGES[""][1]
_OWNERS = {"in both": "#404040", "only in the first": BLUE, "only in the second": RED}


def edge_drawing(edges: pd.DataFrame, nodes: pd.DataFrame | None = None) -> Drawing:
    """`edges` has `source` and `target`. Its `effect`, or else its `rank`, sets their widths.

    `nodes` gives each `label` a `role` and a `position`.
    """
    measure = next((n for n in ("effect", "rank") if n in edges and edges[n].notna().any()), "")
    values = edges[measure].astype(float) if measure else pd.Series(1.0, edges.index)
    sizes = values.abs()
    if measure == "rank":  # The more edges there are, the smaller the share that can be wide.
        best = -values.nsmallest(MOST_EDGES)
        sizes = (best.rank(pct=True) ** min(1 + len(best) / 20, 12)).reindex(edges.index)
    diagram, drawn = _by_layer(edges.assign(value=values), sizes.fillna(0), nodes)
    for arrow, edge in zip(diagram.arrows, drawn.itertuples(), strict=True):
        arrow.dashed = bool(edge.value < 0)
        arrow.title += (
            f": {measure} {edge.value:.{3 if measure == 'effect' else 9}g}" if measure else ""
        )

    legend, colours = diagram.legend, {arrow.colour for arrow in diagram.arrows}
    legend |= {name: Arrow(colour) for name, colour in EDGES.values() if colour in colours}
    if measure == "effect":
        legend |= {f"effect {sizes.max() * s**2:.2g}": _line(LINE, s) for s in (1, 0.2)}
        legend |= {"negative effect": Arrow(LINE, dashed=True)} if (values < 0).any() else {}
    if measure == "rank":
        diagram.note += " A wider edge ranks higher in the search. Its effect was not measured."
    elif measure and (missing := values.isna().sum()):
        diagram.note += f" The effects of {missing:,} edges, drawn thinnest, were not measured."
    show_doubts(diagram, drawn)
    return lay_out(diagram)


def comparison_drawing(table: pd.DataFrame) -> Drawing:
    """Two circuits as one diagram, coloured by which of them has each edge."""
    first, second = (
        table.get(f"in_{side}", table[f"effect_{side}"].notna()) for side in ("first", "second")
    )
    table = table.assign(owner=np.select([first & second, first, second], list(_OWNERS), ""))
    sizes = table[["effect_first", "effect_second"]].astype(float).abs().max(axis=1)
    sizes = (sizes / sizes.max()).fillna(0 if sizes.any() else 1).clip(lower=0.15**2)
    diagram, drawn = _by_layer(table[table["owner"] != ""], sizes, None)
    for arrow, owner in zip(diagram.arrows, drawn["owner"], strict=True):
        arrow.colour = _OWNERS[owner]
    for owner, colour in _OWNERS.items():
        diagram.legend[f"{owner} ({(table['owner'] == owner).sum():,})"] = Arrow(colour)
    if {"overlap", "chance"} <= set(table.attrs):
        diagram.note += " Overlap {overlap:.2f}, by chance {chance:.2f}.".format_map(table.attrs)
    return lay_out(diagram)


def show_doubts(diagram: Diagram, rows: pd.DataFrame) -> None:
    """Say which arrows are estimates, and make paler those that fewer seeds chose.

    `rows` has one for each arrow.
    """
    estimated = rows["exact"].isin([False]) if "exact" in rows else []
    for arrow in compress(diagram.arrows, estimated):
        arrow.title += ", estimated"
    if any(estimated) and "effect" in rows:
        most = np.ceil(100 * rows["effect"][estimated].abs().max()) / 100
        some = f"{sum(estimated)} of the effects, none above {most:.2f},"
        diagram.note += f" {'The effects' if all(estimated) else some} are estimates."
    if "stability" in rows and rows["stability"].notna().any():
        shares = rows["stability"].astype(float).fillna(0)
        for arrow, share in zip(diagram.arrows, shares, strict=True):
            arrow.opacity = 0.15 + 0.85 * share**2
            arrow.title += f", stability {share:.2f}"
        for at in (shares.argmax(), shares.argmin()):
            sample = Arrow(LINE, opacity=diagram.arrows[at].opacity)
            diagram.legend[f"chosen by {shares.iloc[at]:.0%} of seeds"] = sample


def role_legend(boxes: list[Box]) -> dict[str, Box | Arrow]:
    fills = {box.fill for box in boxes}
    return {titled(role).lower(): Box([], f) for role, f in ROLES.items() if role and f in fills}


def _by_layer(
    edges: pd.DataFrame, sizes: pd.Series, nodes: pd.DataFrame | None
) -> tuple[Diagram, pd.DataFrame]:
    """A diagram of the largest edges, and their rows in the order of its arrows."""
    ranked = edges.assign(strength=np.sqrt(sizes / (sizes.max() or 1)))
    drawn = ranked.sort_values("strength", ascending=False, kind="stable").head(MOST_EDGES)
    targets = drawn["target"].astype(str).str.partition(".")
    facts = {} if nodes is None else {row["label"]: row for row in nodes.to_dict("records")}
    labels = sorted({*map(str, drawn["source"]), *targets[0]}, key=lambda n: (len(n), n))
    boxes = {label: _node_box(label, facts.get(label, {})) for label in labels}
    levels: dict[tuple[float, bool, str], list[Box]] = {}
    for label, box in boxes.items():
        levels.setdefault(_level(label), []).append(box)
    arrows = []
    for edge, node, port in zip(drawn.itertuples(), targets[0], targets[2], strict=True):
        if port not in EDGES:
            raise InputError(f'{edge.target!r} is not an input. Write "L9H9.q", ".k" or ".v".')
        arrow = _line(EDGES[port][1], edge.strength)
        arrow.source, arrow.target = boxes[str(edge.source)], boxes[node]
        arrow.input, arrow.title = INPUTS.get(port, [""])[0], f"{edge.source} → {edge.target}"
        arrows.append(arrow)
    arrows[0].source.strongest = True
    rows = [(level[2], levels[level]) for level in sorted(levels)]
    note = "Under a node's name is where it mainly acts." * any(
        len(b.lines) > 1 for b in boxes.values()
    )
    note += f" The strongest {len(drawn)} of {len(edges):,} edges." * (len(drawn) < len(edges))
    return Diagram(rows, arrows, role_legend(list(boxes.values())), note), drawn


def _level(label: str) -> tuple[float, bool, str]:
    """A node's layer; whether it is an MLP, which is above the rest; and the layer's name."""
    if label in ("embed", "logits"):
        return -1 if label == "embed" else np.inf, False, ""
    place = as_place(label)
    if place is None or place.layer is None or place.kind not in ("head", "mlp", "mixer"):
        raise InputError(f'{label!r} is not a node. Write "embed", "L9H9", "MLP0" or "logits".')
    return place.layer, place.kind == "mlp", f"L{place.layer}"


def _node_box(label: str, facts: dict[str, object]) -> Box:
    lines = [Words(label, 6.5)]
    if pd.notna(position := facts.get("position")):
        lines.append(Words(plain(position, 10), colour=SOFT_INK))
    fill, lane = ROLES.get(str(facts.get("role")), ROLES[""]), 0 if _level(label)[1] else None
    return Box(lines, fill, lane, label, "node", label, width=36, height=14)


def _line(colour: str, strength: float) -> Arrow:
    return Arrow(colour, 0.25 + 3 * strength, 0.25 + 0.7 * strength)
