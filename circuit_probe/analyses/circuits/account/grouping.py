"""Sorting a circuit's nodes into groups, and saying in words what each group does.

A *group* is the nodes of one kind, role and sign that act most at one position, and look from
there at one position. Unlike nodes are never merged, so what is said of a group holds for each.
A *connection* is the edges from one group into one kind of input of another, that start at one
position and end at one. Each clause of a sentence is filled from one row of those two tables.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.analyses.circuits.result import (
    MINOR,
    join_positions,
    position_words,
    some,
    split_positions,
)
from circuit_probe.analyses.results import listing, two_places
from circuit_probe.labels import parse_place

MOST_TOLD = 12
"""More groups would not fit in a figure, or in a reader's head. The weaker ones are minor."""
NEGATIVE = -0.02
"""A node works against the answer if its effects in the circuit and the model are below this."""

_NOUNS = {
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
    rows, taken = [], Counter({"head": 1})  # "Heads" alone would say nothing.
    for members in sorted(alike.values(), key=lambda each: -sum(x["strength"] for x in each)):
        members.sort(key=lambda node: -node["strength"])
        first = members[0]
        noun = _noun(first["role"], first["label"])
        if len(members) == 1 and not first["role"]:
            title = first["label"]
        else:
            title = f"{noun}s like {first['label']}" if taken[noun] else f"{noun}s"
            taken[noun] += 1
        shared = [x for x in first["strong_at"] if all(x in node["strong_at"] for node in members)]
        weights = [node["strength"] for node in members]
        rows.append(
            {
                "group": title,
                "nodes": ", ".join(node["label"] for node in members),
                **{name: first[name] for name in ("position", "attends_to", "role")},
                "acts_at": join_positions(list(dict.fromkeys([first["position"], *shared]))),
                "order": np.average([node["order"] for node in members], weights=weights),
            }
        )
    return pd.DataFrame(sorted(rows, key=lambda row: row["order"]), dtype=object)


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
        names.append("; ".join([_acting(group, len(labels), example), *clauses]))
        sentences.append(f"{_subject(group, labels)} ({two_places(group['effect'])}): {names[-1]}.")
    return groups.assign(minor=minor, name=names, sentence=sentences)


def _noun(role: str, label: str) -> str:
    return _NOUNS.get(role or parse_place(label).kind, "embedding")


def _told(connections: pd.DataFrame, title: str) -> list[Row]:
    """A group's strongest connections to others, if at least half as strong as the first."""
    own = connections[(connections["source"] == title) & (connections["target"] != title)]
    rows = sorted(own.to_dict("records"), key=lambda row: -round(abs(row["effect"]), 3))
    least = max(0.01, abs(rows[0]["effect"]) / 2) if rows else 0
    return [row for row in rows[:_MOST_FED] if abs(row["effect"]) >= least]


def _subject(group: Row, labels: list[str]) -> str:
    """Such as "Movers L9H9 and L9H6"."""
    if group["group"] == "embed":
        return "The embedding"
    if group["group"] == labels[0]:
        return labels[0]
    noun = _noun(group["role"], labels[0]) + "s" * (len(labels) > 1)
    return f"{noun[0].upper()}{noun[1:]} {some(labels, _MOST_NAMED)}"


def _acting(group: Row, n_nodes: int, example: Row) -> str:
    """Such as "at b, looks at a; also acts at d"."""
    looks_at = group["attends_to"]
    main, *others = (position_words(at, example) for at in split_positions(group["acts_at"]))
    if looks_at is None:
        return f"at {some([main, *others], _MOST_NAMED)}"
    looked_at = position_words(looks_at, example)
    if looks_at == group["position"] and example["names"].count(looks_at) == 1:
        looked_at = "itself" if n_nodes == 1 else "themselves"
    also = f"; also {_verb('act', n_nodes)} at {some(others, _MOST_NAMED)}" if others else ""
    return f"at {main}, {_verb('look', n_nodes)} at {looked_at}{also}"


def _feeding(connection: Row, sizes: dict[str, int], say_where: bool, example: Row) -> str:
    """Such as "at b, L0H5 steers the keys of 2 of the induction heads at end (0.95)"."""
    start, end, kind = connection["position"], connection["target_position"], connection["kind"]
    sources, targets = (connection[f"{side}_nodes"].split(", ") for side in ("source", "target"))
    words = [f"at {position_words(start, example)},"] if say_where else []
    if len(sources) < sizes[connection["source"]]:
        words.append(listing(sources) if len(sources) <= 2 else f"{len(sources)} of them")
    elif len(sources) > 1:
        words.append("both" if len(sources) == 2 else "all")
    words.append(_verb("steer" if kind in ("query", "key") else "feed", len(sources)))
    target = f"the {connection['target']}"
    if len(targets) < sizes.get(connection["target"], 0):
        target = targets[0] if len(targets) == 1 else f"{len(targets)} of {target}"
    elif connection["target"] in sizes and targets == [connection["target"]]:
        target = targets[0]
    words.append(_INPUTS.get(kind, "") + target)
    if end not in (None, start):
        words.append(f"at {position_words(end, example)}")
    return f"{' '.join(words)} ({two_places(connection['effect'])})"


def _verb(stem: str, n_subjects: int) -> str:
    return f"{stem}s" if n_subjects == 1 else stem
