"""Sorting a circuit's nodes into groups, and saying in words what each group does.

A *group* is the nodes of one kind, role and sign that act most at one position, and look from
there at one position. Unlike nodes are never merged, so what is said of a group holds for each.
A *connection* is the edges from one group into one kind of input of another, that start at one
position and end at one. Each clause of a sentence is filled from one row of those two tables.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.analyses.circuits.account.words import (
    join_positions,
    position_words,
    some,
    split_positions,
)
from circuit_probe.analyses.results import listing, two_places
from circuit_probe.labels import parse_place

MINOR = 0.1
"""A group with a smaller effect than this is only listed."""
MOST_TOLD = 12
"""More groups would not fit in a figure, or in a reader's head. The weaker ones are minor."""
NEGATIVE = -0.02
"""A node works against the answer if its effects in the circuit and the model are below this."""

_NOUNS = {
    "embed": "embedding",
    "head": "head",
    "mlp": "MLP",
    "mixer": "mixer",
    "previous_token": "previous-token head",
    "duplicate_token": "duplicate-token head",
    "induction": "induction head",
    "inhibition": "inhibition head",
    "mover": "mover",
    "suppressor": "suppressor",
}
"""By a node's role, or else by its kind."""
_INPUTS = {"query": "the queries of ", "key": "the keys of ", "value": "the values of "}
_MOST_NAMED, _MOST_FED = 6, 2
"""A sentence names at most so many nodes, and so many connections."""

Row = dict[Any, Any]


def group_nodes(nodes: pd.DataFrame) -> pd.DataFrame:
    """The groups, from the input to the answer. The rows of `nodes` are in the model's order."""
    strength = nodes[["effect", "model_effect"]].abs().max(axis=1) + 1e-9
    alike: dict[tuple[object, ...], list[Row]] = {}
    for node in nodes.assign(strength=strength, order=range(len(nodes))).to_dict("records"):
        largest = max(node["effect"], node["model_effect"])
        negative = node["role"] == "suppressor" or largest < NEGATIVE
        key = _noun(node["role"], node["label"]), node["position"], node["attends_to"], negative
        alike.setdefault(key, []).append(node)
    rows = []
    for members in sorted(alike.values(), key=lambda each: -sum(x["strength"] for x in each)):
        members.sort(key=lambda node: -node["strength"])
        first = members[0]
        shared = [x for x in first["strong_at"] if all(x in node["strong_at"] for node in members)]
        weights = [node["strength"] for node in members]
        rows.append(
            {
                "nodes": ", ".join(node["label"] for node in members),
                **{name: first[name] for name in ("position", "attends_to", "role")},
                "acts_at": join_positions(list(dict.fromkeys([first["position"], *shared]))),
                "order": np.average([node["order"] for node in members], weights=weights),
            }
        )
    groups = pd.DataFrame(rows, dtype=object)
    return groups.assign(group=titles_of(groups)).sort_values("order", ignore_index=True)


def titles_of(groups: pd.DataFrame) -> pd.Series:
    """Of groups with one noun, the first has it for its title, and the rest name a node too."""
    titles, taken = [], {"head"}  # "Heads" alone would say nothing.
    for role, text in zip(groups["role"], groups["nodes"], strict=True):
        first, *others = text.split(", ")
        noun = _noun(role, first)
        if role or others:
            titles.append(f"{noun}s like {first}" if noun in taken else f"{noun}s")
            taken.add(noun)
        else:
            titles.append(first)
    return pd.Series(titles, groups.index)


def tell_groups(groups: pd.DataFrame, connections: pd.DataFrame, example: Row) -> pd.DataFrame:
    """Add whether each group is `minor`, its job in words (`name`), and its whole `sentence`."""
    effects = groups["effect"].abs()
    minor = (effects < MINOR) | (effects.rank(method="first", ascending=False) > MOST_TOLD)
    sizes = {group.group: len(group.nodes.split(", ")) for group in groups.itertuples()}
    names, sentences = [], []
    for group in groups.to_dict("records"):
        labels, told = group["nodes"].split(", "), _told(connections, group["group"])
        places = {*split_positions(group["acts_at"]), *(each["position"] for each in told)}
        clauses = [_feeding(each, sizes, len(places) > 1, example) for each in told]
        names.append(". ".join([_acting(group, len(labels), example), *clauses]))
        sentences.append(f"{_subject(group, labels)} ({two_places(group['effect'])}) {names[-1]}.")
    return groups.assign(minor=minor, name=names, sentence=sentences)


def _noun(role: str, label: str) -> str:
    return _NOUNS[role or parse_place(label).kind]


def _told(connections: pd.DataFrame, title: str) -> list[Row]:
    """A group's strongest connections to others, if at least half as strong as the first."""
    own = connections[(connections["source"] == title) & (connections["target"] != title)]
    rows = sorted(own.to_dict("records"), key=lambda row: -round(abs(row["effect"]), 3))
    least = max(0.01, abs(rows[0]["effect"]) / 2) if rows else 0
    return [row for row in rows[:_MOST_FED] if abs(row["effect"]) >= least]


def _subject(group: Row, labels: list[str]) -> str:
    """Such as "Movers L9H9 and L9H6"."""
    noun, named = _noun(group["role"], labels[0]), some(labels, _MOST_NAMED)
    if noun == "embedding":
        return "The embedding"
    return named if noun == "MLP" else f"{noun.capitalize()}{'s' * (len(labels) > 1)} {named}"


def _acting(group: Row, n_nodes: int, example: Row) -> str:
    """Such as "acts mainly at b, where it looks at a, and at d"."""
    act, looks_at = _verb("act", n_nodes), group["attends_to"]
    places = [position_words(at, example) for at in split_positions(group["acts_at"])]
    if looks_at is None or not places:
        return f"{act} mainly at {some(places, _MOST_NAMED) or 'different positions'}"
    looked_at = position_words(looks_at, example) + " itself" * (looks_at == group["position"])
    look = "it looks" if n_nodes == 1 else "they look"
    also = f", and at {some(places[1:], _MOST_NAMED)}" if places[1:] else ""
    return f"{act} mainly at {places[0]}, where {look} at {looked_at}{also}"


def _feeding(connection: Row, sizes: dict[str, int], say_where: bool, example: Row) -> str:
    """Such as "From b, L0H5 steers the keys of 3 of the induction heads at end (0.95)"."""
    start, end, kind = connection["position"], connection["target_position"], connection["kind"]
    sources, targets = (connection[f"{side}_nodes"].split(", ") for side in ("source", "target"))
    subject = listing(sources) if len(sources) <= 2 else f"{len(sources)} of them"
    if len(sources) == sizes[connection["source"]]:
        subject = "it" if len(sources) == 1 else "together they"
    if say_where and start is not None:
        subject = f"From {position_words(start, example)}, {subject}"
    target = f"the {connection['target']}"
    if size := sizes.get(connection["target"]):  # The logits are no group.
        if len(targets) == 1 or len(targets) == 2 < size:
            target = listing(targets)
        elif len(targets) < size:
            target = f"{len(targets)} of {target}"
    verb = _verb("steer" if kind in ("query", "key") else "feed", len(sources))
    at = "" if end in (None, start) else f" at {position_words(end, example)}"
    clause = f"{subject} {verb} {_INPUTS.get(kind, '')}{target}{at}"
    return f"{clause[0].upper()}{clause[1:]} ({two_places(connection['effect'])})"


def _verb(stem: str, n_subjects: int) -> str:
    return f"{stem}s" if n_subjects == 1 else stem
