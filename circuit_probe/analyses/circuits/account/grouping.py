"""Sorting a circuit's nodes into a few groups, and saying in words what each group does.

Nodes are alike if they are of one kind, act at one position, have one sign, look at one position,
and feed the same kind of target. Where that gives too many groups, the weakest are merged.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import chain

import numpy as np
import pandas as pd

from circuit_probe.analyses.circuits.result import Position, listing, position_words, two_places
from circuit_probe.labels import parse_place

MAX_GROUPS = 12
"""More would not fit in a figure, or in a reader's head."""
MINOR = 0.05
"""A group weaker than this is not set apart just for what it feeds."""
NEGATIVE = -0.02
"""A node works against the answer if its effects in the circuit and the model are below this."""

_KINDS = {"embed": "embed", "head": "heads", "mlp": "MLPs", "mixer": "mixers"}
_TITLES = {
    "previous_token": "previous-token heads",
    "duplicate_token": "duplicate-token heads",
    "induction": "induction heads",
    "inhibition": "inhibition heads",
    "mover": "movers",
    "suppressor": "negative movers",
}
_INPUTS = {"query": "queries", "key": "keys", "value": "values"}
_MOST_NAMED, _MOST_FED = 4, 2
"""A sentence names at most so many nodes or positions, and so many targets that they feed."""

_DOMINANT = 0.8
"""A group with this share of the strength of all that would have its title keeps the title."""

_Key = tuple[Hashable, ...]
"""Kind, position, sign, `attends_to`, and whether it feeds the logits; or the first few."""


def group_nodes(nodes: pd.DataFrame, edges: pd.DataFrame) -> list[list[int]]:
    """Each group's rows of `nodes`, the strongest first. Groups go from the input to the answer."""
    strength = _strength(nodes).to_numpy()
    strongest_edges = edges.sort_values("effect", key=abs).drop_duplicates("source", keep="last")
    to_logits = set(strongest_edges.loc[strongest_edges["target"] == "logits", "source"])
    groups: dict[_Key, list[int]] = {}
    for row, node in enumerate(nodes.to_dict("records")):
        negative = (
            node["role"] == "suppressor" or max(node["effect"], node["model_effect"]) < NEGATIVE
        )
        kind, feeds_logits = parse_place(node["label"]).kind, node["label"] in to_logits
        key: _Key = (kind, node["position"], negative, node["attends_to"], feeds_logits)
        groups.setdefault(key, []).append(row)

    def weight(key: _Key) -> float:
        return float(strength[groups[key]].sum())

    for key in sorted(groups, key=weight):
        sibling = (*key[:-1], not key[-1])
        if weight(key) < MINOR and sibling in groups:
            groups[sibling] += groups.pop(key)
    while len(groups) > MAX_GROUPS:
        key = min((key for key in groups if len(key) > 1), key=weight)
        groups.setdefault(key[: 2 if len(key) > 2 else 1], []).extend(groups.pop(key))
    # The rows of `nodes` are in the model's order.
    members = [sorted(rows, key=lambda row: -strength[row]) for rows in groups.values()]
    return sorted(members, key=lambda rows: np.average(rows, weights=strength[rows] + 1e-9))


def describe_groups(
    nodes: pd.DataFrame,
    members: list[list[int]],
    bundles: pd.DataFrame,
    tokens: list[str],
    holds_wrong_answer: Callable[[Position], bool],
) -> pd.DataFrame:
    """Each group's title (`group`), `name`, `nodes`, `position`, `attends_to` and `role`.

    `bundles` are the edges between groups, which it numbers as in `members`; the logits are −1.
    """
    tables = [nodes.iloc[rows] for rows in members]
    groups = pd.DataFrame(
        {
            "nodes": [", ".join(table["label"]) for table in tables],
            "position": pd.Series([_shared(table, "position") for table in tables], dtype=object),
            "attends_to": pd.Series(
                [_shared(table, "attends_to") for table in tables], dtype=object
            ),
            "role": [_shared(table, "role") or "" for table in tables],
        }
    )
    fed = [_main_targets(bundles, group) for group in range(len(groups))]
    for group, ((target, kind), *_) in enumerate(fed):
        # Such heads read the wrong answer, and tell the movers' queries not to look at it.
        looks, role = groups.loc[group, ["attends_to", "role"]]
        steers_movers = kind == "query" and groups.at[target, "role"] == "mover"
        if steers_movers and not role and looks is not None and holds_wrong_answer(looks):
            groups.at[group, "role"] = "inhibition"
    kinds = [_KINDS[parse_place(table["label"].iloc[0]).kind] for table in tables]
    titles = _titles(groups, kinds, [float(_strength(table).sum()) for table in tables])
    names = []
    for table, group, targets in zip(tables, groups.to_dict("records"), fed, strict=True):
        places = [group["position"]] if group["position"] is not None else []
        if not places or group["attends_to"] is None:
            places = _main_positions(table)
        words = ["at " + listing([position_words(place, tokens) for place in places])]
        if group["attends_to"] is not None:
            own = group["attends_to"] == group["position"]
            words.append(
                f"looks at {'itself' if own else position_words(group['attends_to'], tokens)}"
            )
        against = (table["role"] == "suppressor").all() or table["effect"].sum() < NEGATIVE
        words.append(_feeding(targets, titles) + (" against the answer" if against else ""))
        names.append(", ".join(words))
    return groups.assign(group=titles, name=names)


def group_sentence(title: str, labels: list[str], effect: float, name: str) -> str:
    """Such as "Movers, L9H9 and L9H6 (0.84): at end, look at io, feed the logits", in full."""
    if title == "embed":
        return f"The embedding ({two_places(effect)}): {name}."
    title = title.removesuffix(f" ({labels[0]})")  # That label comes next anyway.
    if len(labels) == 1:
        title = re.sub(r"\b(head|mover|MLP|mixer)s\b", r"\1", title, count=1)
    else:
        name = re.sub(r", (look|feed|steer)s ", r", \1 ", name).replace("itself", "themselves")
    more = [f"{len(labels) - _MOST_NAMED} more"] if len(labels) > _MOST_NAMED else []
    members = listing([*labels[:_MOST_NAMED], *more])
    return f"{title[0].upper()}{title[1:]}, {members} ({two_places(effect)}): {name}."


def _strength(nodes: pd.DataFrame) -> pd.Series:
    return nodes[["effect", "model_effect"]].abs().max(axis=1)


def _shared(nodes: pd.DataFrame, column: str) -> Position | None:
    """The value that nodes with over half of a group's strength have, if there is one."""
    weights: Counter[Position | None] = Counter()
    for value, strength in zip(nodes[column], _strength(nodes) + 1e-9, strict=True):
        weights[value] += strength
    ((value, weight),) = weights.most_common(1)
    return value if weight > weights.total() / 2 else None


def _main_positions(nodes: pd.DataFrame) -> list[Position]:
    """The first few positions at which a group's strongest nodes act."""
    strong = nodes[_strength(nodes) >= _strength(nodes).max() / 3]
    return list(dict.fromkeys(chain(*strong["main_positions"])))[:_MOST_NAMED]


def _main_targets(bundles: pd.DataFrame, group: int) -> list[tuple[int, str]]:
    """The other groups that it feeds most, if at least half as much as the first."""
    own = bundles[bundles["source"] == group]
    if (outward := own["target"] != group).any():
        own = own[outward]
    sizes = own["effect"].abs().round(3).sort_values(ascending=False, kind="stable")
    main = own.loc[sizes.index[sizes >= sizes.iloc[0] / 2][:_MOST_FED]]
    return list(zip(main["target"], main["kind"], strict=True))


def _feeding(targets: list[tuple[int, str]], titles: list[str]) -> str:
    named = []
    for target in dict.fromkeys(target for target, _ in targets):
        inputs = [_INPUTS[kind] for each, kind in targets if each == target and kind in _INPUTS]
        part = f"the {listing(inputs)} of " if inputs else ""
        named.append(f"{part}the {'logits' if target < 0 else titles[target]}")
    return f"{'steers' if targets[0][1] in ('query', 'key') else 'feeds'} {listing(named)}"


def _titles(groups: pd.DataFrame, kinds: list[str], strengths: list[float]) -> list[str]:
    """Short and unique. Of groups that would share one, all but a dominant one say more."""
    titles, details = [], []
    for kind, group in zip(kinds, groups.to_dict("records"), strict=True):
        at = "" if group["position"] is None else f" at {group['position']}"
        looking = "" if group["attends_to"] is None else f" looking at {group['attends_to']}"
        term = "embed" if kind == "embed" else _TITLES.get(group["role"])
        titles.append(term or (kind + at if at else f"other {kind}"))
        details.append([at if term else "", looking, f" ({group['nodes'].split(', ')[0]})"])
    for index, title in enumerate(titles):
        alike = sum(size for other, size in zip(titles, strengths, strict=True) if other == title)
        if strengths[index] > _DOMINANT * alike:
            details[index] = ["", "", ""]
    for level in range(3):
        counts = Counter(titles)
        longer = [title + more[level] for title, more in zip(titles, details, strict=True)]
        for index, title in enumerate(titles):
            if Counter(longer)[longer[index]] < counts[title]:
                titles[index] = longer[index]
    return titles
