"""The induction circuit: sources on the left, and the heads that they feed on the right."""

from __future__ import annotations

from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.labels import parse_head
from circuit_probe.views.canvas import GREY, INPUTS, ROLES
from circuit_probe.views.diagrams.edges import role_legend
from circuit_probe.views.diagrams.layout import Diagram, lay_out
from circuit_probe.views.diagrams.shapes import SOFT_INK, Arrow, Box, Drawing, Words
from circuit_probe.views.lettering import number

_MOST_REJECTED = 24  # Past this, only each source's strongest rejected edge is drawn.
_REJECTED = Arrow(GREY, 0.5, dashed=True)
_FED = ["induction", "suppressor"]
_HEADINGS = (["previous-token", "score"], ["induction score,", "direct logit"])


def has_diagram(heads: pd.DataFrame) -> bool:
    return bool(heads["role"].isin(_FED).any())


def induction_drawing(circuit: Any, rejected: bool = False) -> Drawing:
    heads, edges = circuit.heads.set_index("label"), circuit.edges
    drop = edges["key_drop"]  # Through the input that the edge feeds.
    for kind, (name, _) in INPUTS.items():
        drop = drop.mask(edges["kind"] == kind, edges[f"{name}_drop"])
    edges = edges.assign(fall=drop).sort_values("fall", ascending=False, kind="stable")
    feeds = edges["kind"].isin(list(INPUTS))
    verified, failed = edges[feeds], edges[~feeds & rejected]
    few = failed if len(failed) <= _MOST_REJECTED else failed.drop_duplicates("source_label")
    drawn = pd.concat([verified, few])

    sources = set(drawn["source_label"]) or heads.index[heads["role"] == "previous_token"]
    left = {n: _box(heads.loc[n], 0, ["previous_token"]) for n in sorted(sources, key=parse_head)}
    fed = heads[heads["role"].isin(_FED)]
    right = {n: _box(head, 1, ["induction", "direct_logit"]) for n, head in fed.iterrows()}
    columns = [list(boxes.values())[::-1] for boxes in (left, right) if boxes]
    rows = [list(filter(None, row)) for row in zip_longest(*columns)]
    rows.append([_heading(column[0].column or 0) for column in columns])

    arrows = [
        replace(
            _line(edge.kind, edge.fall), source=left[edge.source_label], target=right[edge.label]
        )
        for edge in drawn.itertuples()
    ]
    legend = role_legend([*left.values(), *right.values()])
    for kind, fall in verified.groupby("kind")["fall"].max().items():
        legend[f"{INPUTS[kind][0]} edge, drop {fall:.2f}"] = _line(kind, fall)
    if len(few):
        legend["rejected" + f", {len(few)} of {len(failed)}" * (few is not failed)] = _REJECTED
    rise = float(np.clip(110 / len(rows) - 12, 2, 12))
    named = [("", row) for row in rows]
    return lay_out(Diagram(named, arrows, legend, routing="across", rises=(rise,)))


def _heading(column: int) -> Box:
    return Box([Words(text, 6.5, SOFT_INK) for text in _HEADINGS[column]], "", column)


def _box(head: pd.Series, column: int, names: list[str]) -> Box:
    values = [number(head[name], signed=name == "direct_logit") for name in names]
    text = " ".join([f"{head.name:<6}", *(f"{value:>4}" for value in values)])
    label = str(head.name)
    return Box([Words(text, 6.5, mono=True)], ROLES[head["role"]], column, label, "node", label)


def _line(kind: str, drop: float) -> Arrow:
    if kind not in INPUTS:
        return _REJECTED
    (name, colour), drop = INPUTS[kind], float(np.clip(drop, 0, 1))
    return Arrow(colour, 0.4 + 3.5 * drop, min(1.0, 0.4 + 2 * drop), input=name)
