"""A task's circuit as a paper would draw it: its groups of nodes, over an example prompt.

Each group stands over the token where it acts. Each arrow is one row of `.group_edges`, from its
`position` to its `target_position`. If that is not a group's own, the group gets a small box there.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.views.canvas import INPUTS, ROLES
from circuit_probe.views.diagrams.edges import LINE, show_doubts
from circuit_probe.views.diagrams.layout import TALLEST, WIDE, Diagram, lay_out
from circuit_probe.views.diagrams.shapes import SOFT_INK, Arrow, Box, Drawing, Words, wrapped
from circuit_probe.views.lettering import Prompt, as_typed, number, titled

_MIN_ARROW = 0.05  # A weaker connection is drawn only if a group would otherwise have no arrow.
_MOST_ARROWS = 18  # More cannot be followed by eye.
_MOST_COLUMNS = 9  # Up to this, a position that is only named or looked at gets a column too.
_MOST_LISTED = 6
_LISTED_BOX, _FLAT_BOX = 78, 150  # Widths. A flat box has fewer lines.
_NOWHERE = -1  # The column of what acts at no one position.


def has_groups(circuit: Any) -> bool:
    """A circuit that was read from another tool's file has only edges."""
    return bool(len(circuit.groups) and circuit.example)


def group_drawing(circuit: Any, on_paper: bool = False) -> Drawing:
    figure = _GroupFigure(circuit, on_paper)
    room = (WIDE - 50) / max(figure.groups["position"].map(figure.column).nunique(), 1) - 36
    drawing = lay_out(figure.diagram(float(np.clip(room, 74, 84))))
    return drawing if drawing.top <= TALLEST else lay_out(figure.diagram(_FLAT_BOX))


class _GroupFigure:
    """A *column* is the index of a position's last token in the example."""

    def __init__(self, circuit: Any, on_paper: bool) -> None:
        self.circuit, self.on_paper, example = circuit, on_paper, circuit.example
        self.names = list(map(str, example["names"]))
        self.prompt = Prompt(example["clean"], example.get("roles"), on_paper)
        groups = circuit.groups[circuit.groups["group"] != "embed"]
        is_minor = groups["minor"].astype(bool)
        self.minor, shown = groups[is_minor], ["embed", *groups["group"][~is_minor], "logits"]

        every = circuit.group_edges.query("source != target")
        placed = every[["source", "target"]].isin(shown).all(axis=1)
        ranked = every[placed].dropna(subset=["position", "target_position"])
        ranked = ranked.sort_values("effect", key=abs, ascending=False, kind="stable")
        needed = ~ranked["source"].duplicated() | ~ranked["target"].duplicated()
        strong = (ranked["effect"].abs() >= _MIN_ARROW) & ~needed
        drawn = ranked[needed | (strong & (strong.cumsum() <= _MOST_ARROWS - needed.sum()))]
        start, end = (drawn[name].map(self.column) for name in ("position", "target_position"))
        self.drawn, self.hidden = drawn.assign(start=start, end=end), every.drop(drawn.index)
        self.groups = _upwards(groups[~is_minor], drawn)

    def column(self, position: object) -> int:
        name = str(
            int(position) if isinstance(position, float) and pd.notna(position) else position
        )
        own = [index for index, each in enumerate(self.names) if each == name != "unnamed"]
        return max(own, default=_NOWHERE)

    def diagram(self, width: float) -> Diagram:
        drawn, boxes = self.drawn, {}
        for row in self.groups.itertuples():
            notes = [*self._looks(row), f"effect {number(row.effect)}"]
            lines = self._title(row, width) + _members(row, width, 2) + _notes(notes, width)
            box = self._box(row, lines, width)
            box.strongest = bool(abs(row.effect) == self.groups["effect"].abs().max())
            boxes[row.group, self.column(row.position)] = box
            starts, ends = drawn["start"][drawn["source"] == row.group], drawn["end"]
            for at in sorted({*starts, *ends[drawn["target"] == row.group]} - {box.column}):
                name = [replace(words, size=6, bold=False) for words in self._title(row, 74)]
                lines = name + _notes(["here too"], width)
                boxes[row.group, at] = replace(self._box(row, lines, 0), column=at)
        last = max(drawn["end"][drawn["target"] == "logits"], default=len(self.names) - 1)
        logits = Box(self._answer(width), "white", last, "logits", "node", "logits", width=width)
        tokens = self._tokens({last, *(at for _, at in boxes), *drawn["start"]})

        arrows = []
        for row in drawn.itertuples():
            source = tokens[row.start] if row.source == "embed" else boxes[row.source, row.start]
            target = logits if row.target == "logits" else boxes[row.target, row.end]
            title = f"{row.source} → {row.target} ({row.kind}): {row.effect:.3f}"
            arrow = replace(_line(row.effect), source=source, target=target, title=title)
            if colour := dict(INPUTS.values()).get(row.kind):
                arrow.colour, arrow.input = colour, row.kind
            arrows.append(arrow)
        legend: dict[str, Box | Arrow] = {"effect 1": _line(1), "effect 0.1": _line(0.1)}
        legend |= {"negative": _line(-0.1)} if (drawn["effect"] < 0).any() else {}
        note = "Effect: the share of the gap between clean and corrupt lost without that part."
        if len(self.hidden):
            most = np.ceil(100 * self.hidden["effect"].abs().max()) / 100
            count = f"{len(self.hidden)} of {len(self.hidden) + len(drawn)}"
            note += f" Not drawn: {count} connections between groups, none above {most:.2f}."
        rows = [list(tokens.values()), *([box] for box in boxes.values()), [logits]]
        diagram = Diagram([("", row) for row in rows], arrows, legend, note, self.prompt)
        diagram.asides, diagram.compact = self._asides(), self.on_paper
        diagram.routing, diagram.rises = "apart", (26, 18, 12)
        show_doubts(diagram, drawn)
        return diagram

    def _tokens(self, columns: set[int]) -> dict[int, Box]:
        """The box of each column's text, with the name of its position."""
        most = _MOST_COLUMNS if len(self.groups) > 4 else 3
        for position in (*self.groups["attends_to"].dropna(), *self.circuit.example["positions"]):
            columns |= {self.column(position)} - {_NOWHERE} if len(columns) < most else set()
        length, boxes = int(np.clip(64 / len(columns), 4, 20)), {}
        for at in sorted(columns):
            text, name, first = "…", "unnamed", at
            if at != _NOWHERE:
                while first and self.names[first - 1] == self.names[at]:
                    first -= 1
                text, name = self.prompt.span(first, at, length), self.names[at]
            name = self.prompt.word(name, length + 2)
            lines = [Words(text, 7, mono=True), Words(name, colour=SOFT_INK)]
            boxes[at] = Box(lines, column=at, key="embed")
        return boxes

    def _asides(self) -> dict[str, list[Box]]:
        width, asides = _LISTED_BOX, {}
        absent = self.circuit.left_out.sort_values("model_effect", key=abs, ascending=False)
        minor = self.minor.sort_values("effect", key=abs, ascending=False)

        def left_out(row: Any) -> Box:
            lines = [Words(f"{row.label}  {number(row.model_effect)}", 6.5, bold=True)]
            lines += [Words(titled(row.role).lower())] * bool(row.role)
            at = [] if pd.isna(row.position) else [f"at {self._describe(row.position)},"]
            lines += _notes([*at, *self._looks(row)], width)
            fill = ROLES.get(row.role, ROLES[""])
            return Box(lines, fill, None, row.label, "node", row.label, dashed=True, width=width)

        def small(row: Any) -> Box:
            lines = self._title(row, width) + _members(row, width, 1)
            lines += _notes([f"effect {number(row.effect)}"], width)
            return replace(self._box(row, lines, width), fill="white")

        for heading, table, box in (
            ("Left out of the circuit{}, with its effect in the whole model", absent, left_out),
            ("In the circuit, with less effect{}", minor, small),
        ):
            if boxes := list(map(box, table.head(_MOST_LISTED).itertuples())):
                some = f" ({len(boxes)} of {len(table)})" * (len(boxes) < len(table))
                asides[heading.format(some)] = boxes
        return asides

    def _box(self, row: Any, lines: list[Words], width: float) -> Box:
        fill, title = ROLES.get(row.role, ROLES[""]), f"{row.group}, effect {number(row.effect)}"
        return Box(lines, fill, self.column(row.position), row.group, "group", title, width=width)

    def _title(self, row: Any, width: float) -> list[Words]:
        words = (row.group[0].upper() + row.group[1:]).split()
        return wrapped(
            (self.prompt.word(word, 40) for word in words), width - 6, size=6.5, bold=True
        )[:3]

    def _answer(self, width: float) -> list[Words]:
        sides = [self.circuit.example.get(side) for side in ("answers", "wrong")]
        if self.circuit.example.get("whole"):  # Each is then a reply's tokens, not alternatives.
            sides = [each and ["".join(as_typed(each))] for each in sides]
        some = [self.prompt.word(each[0]) + "…" * (len(each) > 1) for each in sides if each]
        phrases = [*some[:1], *(f"over {wrong}" for wrong in some[1:])] if sides[0] else []
        return [Words("Logits", 6.5, bold=True), *wrapped(phrases, width - 6)]

    def _looks(self, row: Any) -> list[str]:
        if pd.isna(row.attends_to):
            return []
        at = self.column(row.attends_to)
        one_token = at != _NOWHERE and self.names.count(self.names[at]) == 1
        own = one_token and at == self.column(row.position)
        return [f"looks at {'itself' if own else self._describe(row.attends_to)},"]

    def _describe(self, position: object) -> str:
        """A position by its name, or if that is a number, by its token."""
        if (at := self.column(position)) == _NOWHERE or isinstance(position, str):
            return self.prompt.word(str(position))
        return f"“{self.prompt.token(at)}”"


def _upwards(groups: pd.DataFrame, arrows: pd.DataFrame) -> pd.DataFrame:
    """Two groups can feed each other. Move each to where the least effect points downwards."""
    links = list(zip(arrows["source"], arrows["target"], arrows["effect"].abs(), strict=True))

    def downwards(order: list[str]) -> float:
        rank = {name: place for place, name in enumerate(order)}
        return sum(size for a, b, size in links if rank.get(a, -1) > rank.get(b, len(rank)))

    order = list(groups["group"])
    for name in groups["group"]:
        rest = [other for other in order if other != name]
        moves = ([*rest[:place], name, *rest[place:]] for place in range(len(order)))
        order = min([order, *moves], key=downwards)
    return groups.set_index("group", drop=False).loc[order]


def _members(row: Any, width: float, n_lines: int) -> list[Words]:
    """As many of a group's nodes as fit, and the number of the rest."""
    labels = str(row.nodes).replace(",", " ").split()
    for shown in range(len(labels), 0, -1):
        more = [f"+{len(labels) - shown}"] * (shown < len(labels))
        if len(lines := wrapped([*labels[:shown], *more], width - 6)) <= n_lines:
            break
    return [] if labels == row.group.split()[-1:] else lines  # Its title may name its only node.


def _notes(phrases: list[str], width: float) -> list[Words]:
    lines = wrapped(phrases, width - 6, colour=SOFT_INK)
    return [replace(line, text=line.text.removesuffix(",")) for line in lines]


def _line(effect: float) -> Arrow:
    return Arrow(LINE, 0.4 + 2 * min(abs(np.nan_to_num(effect)), 1.5) ** 0.7, 1, bool(effect < 0))
