"""The induction circuit as a diagram: sources on the left, and the heads they feed on the right."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from circuit_probe.labels import parse_head
from circuit_probe.views.canvas import (
    COLUMN,
    GREY,
    INPUTS,
    ROLES,
    SMALL,
    LegendEntry,
    legend,
    message,
    panels,
    role_entries,
)
from circuit_probe.views.drawable import InductionCircuitLike
from circuit_probe.views.lettering import Style, plain

_MOST_REJECTED = 24  # Past this, only each source's strongest rejected edge is drawn.
_REJECTED: Style = {"color": GREY, "linewidth": 0.5, "linestyle": (0, (4, 3))}


def has_diagram(heads: pd.DataFrame) -> bool:
    return bool(heads["role"].isin(["induction", "suppressor"]).any())


def draw_induction(circuit: InductionCircuitLike, with_rejected: bool, ax: Axes | None) -> Figure:
    heads, edges = circuit.heads.set_index("label"), _with_drops(circuit.edges)
    if not has_diagram(heads):
        model = plain(circuit.heads.attrs.get("model", "This model"))
        return message(ax, f"{model} has no induction heads, so there is no circuit to draw.")
    feeds = edges["kind"].isin(list(INPUTS))
    verified, failed = edges[feeds], edges[~feeds & with_rejected]
    rejected = failed if len(failed) <= _MOST_REJECTED else failed.drop_duplicates("source_label")
    drawn = pd.concat([rejected, verified[::-1]])
    previous = heads.index[heads["role"] == "previous_token"]
    sources = sorted(set(drawn["source_label"]) or set(previous), key=parse_head)
    targets = list(heads.index[heads["role"].isin(["induction", "suppressor"])])

    entries = role_entries(heads.loc[sources + targets, "role"]) + _edge_entries(verified)
    if len(rejected):
        some = f", {len(rejected)} of {len(failed)}" if rejected is not failed else ""
        entries.append((Line2D([], [], **_REJECTED), f"rejected{some}"))
    rows = max(len(sources), len(targets))
    figure, (axis,) = panels(
        ax, (COLUMN, max(0.19 * rows, min(0.32 * rows, 1.6)) + 0.135 * -(-len(entries) // 2) + 0.65)
    )
    axis.set_axis_off()
    notes = {"induction": "induction\nscore", "direct_logit": "direct\nlogit"}
    axis.set(xlim=(-0.85, 1.45 + 0.42 * len(notes)), ylim=(rows - 0.4, -2))
    left = _column(axis, heads.loc[sources], rows, 0, {"previous_token": "previous-\ntoken score"})
    right = _column(axis, heads.loc[targets], rows, 1, notes)
    along = np.linspace(0, 1, 40)
    ease = along**2 * (3 - 2 * along)
    for edge in drawn.itertuples():
        start, end = left[edge.source_label], right[edge.label]
        end += {"q": -0.25, "v": 0.25}.get(edge.kind, 0)
        style = _solid(edge.kind, edge.fall) if edge.kind in INPUTS else _REJECTED
        axis.plot(along, start + (end - start) * ease, **style)
    legend(figure, ax, entries, 2)
    return figure


def _with_drops(edges: pd.DataFrame) -> pd.DataFrame:
    """The edges, strongest first, with `fall`: the drop through the input that `kind` names."""
    edges = edges.assign(fall=edges["key_drop"])
    for kind, (name, _) in INPUTS.items():
        edges["fall"] = edges["fall"].mask(edges["kind"] == kind, edges[f"{name}_drop"])
    return edges.sort_values("fall", ascending=False, kind="stable")


def _column(
    axis: Axes, heads: pd.DataFrame, rows: int, x: int, notes: dict[str, str]
) -> dict[str, float]:
    """Draw the left (`x` is 0) or right column of heads, and return each one's height.

    `notes` has the title of each column of `heads` whose numbers are written beside them.
    """
    outward = 1 if x else -1
    centred: Style = {"ha": "center", "va": "center", "size": SMALL}
    places = {
        name: (index + 0.5) * rows / len(heads) - 0.5 for index, name in enumerate(heads.index)
    }
    for label, y in places.items():
        box = {"boxstyle": "round,pad=0.2", "fc": ROLES[heads.loc[label, "role"]], "ec": "#555555"}
        side: Style = {"ha": "left" if x else "right", "bbox": box | {"lw": 0.5}, "zorder": 5}
        axis.text(x, y, label, **centred | side)
    for index, (name, title) in enumerate(notes.items() if places else ()):
        across = x + outward * (0.62 + 0.46 * index)
        axis.text(across, -1.3, title, color="#444444", **centred)
        for label, y in places.items():
            if pd.notna(value := heads.loc[label, name]):
                text = f"{value:+.2f}" if name == "direct_logit" else f"{value:.2f}"
                axis.text(across, y, text.replace("-", "−"), color="#444444", **centred)
    return places


def _edge_entries(verified: pd.DataFrame) -> list[LegendEntry]:
    entries: list[LegendEntry] = []
    for kind, edges in verified.groupby("kind"):
        widest = edges["fall"].max()
        name = f"{INPUTS[kind][0]} edge, drop {widest:.2f}"
        entries.append((Line2D([], [], **_solid(kind, widest)), name))
    return entries


def _solid(kind: str, drop: float) -> Style:
    drop = np.clip(drop, 0, 1)
    return {
        "color": INPUTS[kind][1],
        "linewidth": 0.4 + 3.5 * drop,
        "alpha": min(1.0, 0.4 + 2 * drop),
        "solid_capstyle": "butt",
    }
