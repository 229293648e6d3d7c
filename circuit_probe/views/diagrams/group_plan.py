"""What the figure of a circuit's groups shows: which boxes, in which columns, with which arrows.

A *column* is the index of a token in the circuit's example prompt. A *connection* is all the edges
from one group into one kind of input of another.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import pandas as pd

from circuit_probe.views.diagrams.prompt_line import NOWHERE
from circuit_probe.views.drawable import TaskCircuitLike
from circuit_probe.views.lettering import plain, visible

_MINOR_GROUP = 0.1  # A group with a smaller effect is only listed, so that the main story shows.
_FEW_GROUPS = 4  # Up to this many, there is room for them all.
_MIN_ARROW = 0.05  # A weaker connection is drawn only if a group would otherwise have no arrow.
_MOST_ARROWS = 18  # More cannot be followed by eye.


class ExamplePrompt:
    """A circuit's example, and where the positions that its tables name lie in it."""

    def __init__(self, circuit: TaskCircuitLike) -> None:
        example, cited = circuit.example, circuit.groups["position"].dropna()
        self.tokens, self.named = example["clean"], example["positions"]
        self.answers, self.wrong = example.get("answers"), example.get("wrong")
        self._from_end = any(_is_index(at) and float(at) < 0 for at in cited)

    def column(self, position: object) -> int:
        if str(position) in self.named:
            return self.named[str(position)]
        if pd.isna(position) or not _is_index(position):
            return NOWHERE
        return int(float(str(position))) % len(self.tokens)

    def name(self, column: int) -> str:
        names = [name for name, at in self.named.items() if at == column]
        number = column - len(self.tokens) if self._from_end else column
        return "various" if column == NOWHERE else plain(", ".join(names)) or str(number)

    def describe(self, position: object) -> str:
        """A position by its name, or else by its token."""
        if not _is_index(position):
            return plain(position)
        return f"“{visible(self.tokens[self.column(position)])}”"


@dataclass
class GroupPlan:
    example: ExamplePrompt
    groups: pd.DataFrame
    """Those that are joined by arrows, from the input to the answer."""
    minor: pd.DataFrame
    """Those that are only listed."""
    columns: dict[str, int]
    """The column of each of `groups`, and of the logits."""
    arrows: pd.DataFrame
    """The connections to draw, strongest first, with the columns where they `start` and `end`."""
    hidden: pd.DataFrame
    """The other connections."""


def has_groups(circuit: TaskCircuitLike) -> bool:
    """A circuit that was read from another tool's file has only edges."""
    return bool(len(circuit.groups) and circuit.example)


def plan_groups(circuit: TaskCircuitLike) -> GroupPlan:
    example = ExamplePrompt(circuit)
    groups = circuit.groups[circuit.groups["group"] != "embed"]
    sizes = groups["effect"].abs()
    is_minor = (sizes < _MINOR_GROUP * min(sizes.max(), 1)) & (len(groups) > _FEW_GROUPS)
    groups, minor = groups[~is_minor], groups[is_minor]
    columns = dict(zip(groups["group"], map(example.column, groups["position"]), strict=True))
    columns["logits"] = example.column(-1)

    connections = circuit.group_edges.query("source != target")
    of_minor = connections[["source", "target"]].isin(list(minor["group"])).any(axis=1)
    arrows = _with_columns(_strongest(connections[~of_minor]), circuit, columns, example)
    hidden = connections.drop(arrows.index)
    return GroupPlan(example, _upwards(groups, arrows), minor, columns, arrows, hidden)


def _strongest(connections: pd.DataFrame) -> pd.DataFrame:
    """Each group keeps its best way in and out, and the strongest of the rest fill the room."""
    ranked = connections.sort_values("effect", key=abs, ascending=False, kind="stable")
    needed = ~ranked["source"].duplicated() | ~ranked["target"].duplicated()
    strong = (ranked["effect"].abs() >= _MIN_ARROW) & ~needed
    return ranked[needed | (strong & (strong.cumsum() <= _MOST_ARROWS - needed.sum()))]


def _with_columns(
    arrows: pd.DataFrame, circuit: TaskCircuitLike, columns: dict[str, int], example: ExamplePrompt
) -> pd.DataFrame:
    """A connection may act at several positions, and its arrow shows one of them.

    That is the one which its target's own column reads, if it acts there, and else its main one.
    A query or an MLP reads only its own position, so such an arrow stays within one column.
    """
    groups, acting = circuit.groups.set_index("group"), _acting_columns(circuit, example)
    looks = {name: example.column(at) for name, at in groups["attends_to"].items()}
    starts, ends = [], []
    for row in arrows.itertuples():
        start, end = example.column(row.position), columns[row.target]
        home, in_place = columns.get(row.source, start), row.kind in ("query", "input")
        read = end if in_place else looks.get(row.target, NOWHERE)
        # The embedding, an MLP or a head that looks at its own token does one job everywhere.
        anywhere = looks.get(row.source, NOWHERE) in (NOWHERE, home)
        if NOWHERE in (home, start):
            start = home
        elif read in acting[row.source, row.target, row.kind] and (anywhere or read == home):
            start = read
        if in_place and NOWHERE not in (start, end) and row.target != "logits":
            end = start
        starts.append(start)
        ends.append(end)
    return arrows.assign(start=starts, end=ends)


def _acting_columns(
    circuit: TaskCircuitLike, example: ExamplePrompt
) -> defaultdict[tuple[str, str, str], set[int]]:
    """By a connection's source, target and kind, every column at which one of its edges acts."""
    group_of = dict(zip(circuit.nodes["label"], circuit.nodes["group"], strict=True))
    kinds = {"q": "query", "k": "key", "v": "value", "": "input"}
    acting: defaultdict[tuple[str, str, str], set[int]] = defaultdict(set)
    for edge in circuit.edges.itertuples():
        node, _, port = edge.target.partition(".")
        key = (group_of.get(edge.source, ""), group_of.get(node, node), kinds[port])
        acting[key] |= set(map(example.column, str(edge.acts_at).split(", "))) - {NOWHERE}
    return acting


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


def _is_index(position: object) -> bool:
    return not isinstance(position, str) or position.removeprefix("-").isdecimal()
