"""Two sets of prompts: reading them, splitting them, and comparing a number between them."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import InputError, check_choice
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.files.user_tables import read_prompt_file
from circuit_probe.inputs.prompts.batches import Prompts

SetsLike: TypeAlias = Mapping[Any, PromptsLike] | PathLike
"""Two sets of prompts, by name; or one file of prompts, with a column of two labels."""
GroupsLike: TypeAlias = Mapping[Any, Iterable[Hashable]] | str
"""For each set, a name for each prompt's group; or the file's column that holds those."""

CLEAR_GAP = 3
"""How many standard errors apart the sets must be, for a share of their gap to mean anything."""
_FEWEST = 3
"""Of each set's prompts in each part of a split."""


@dataclass
class Samples:
    """Which set each prompt is in, and which prompts are related and so count as one."""

    is_first: Bool[np.ndarray, "prompt"]
    groups: Int[np.ndarray, "prompt"]
    rank: Int[np.ndarray, "prompt"]
    """Each prompt's place when they are sorted by their ids. Every random draw goes by this, so
    that no result depends on the order in which they were given."""

    def split(self, n_parts: int, seed: int, kinds: Any = None) -> Int[np.ndarray, "prompt"]:
        """Each prompt's part. Whole groups are dealt out, evenly for each set or of the `kinds`."""
        kinds = self.is_first if kinds is None else kinds
        prompts = pd.DataFrame({"rank": self.rank, "kind": kinds}).groupby(self.groups)
        groups = prompts.agg(rank=("rank", "min"), kind=("kind", "mean"), size=("rank", "size"))
        shuffled = groups.sort_values("rank").sample(frac=1, random_state=seed % 2**32)
        dealt = shuffled.sort_values(["kind", "size"], kind="stable").index
        return pd.Series(np.arange(len(dealt)) % n_parts, dealt)[self.groups].to_numpy()

    def gap(
        self, values: Float[np.ndarray, "prompt"], among: Bool[np.ndarray, "prompt"]
    ) -> tuple[float, float]:
        """The first set's mean minus the second's, and its standard error, `among` some prompts."""
        gap, pulls = 0.0, np.zeros(self.groups.max() + 1)
        for sign, in_set in ((1, self.is_first), (-1, ~self.is_first)):
            chosen = among & in_set & ~np.isnan(values)
            if not chosen.any():
                return np.nan, np.nan
            own, n_groups = sign * values[chosen], len(np.unique(self.groups[chosen]))
            unbiased = np.sqrt(n_groups / (n_groups - 1)) if n_groups > 1 else np.nan
            np.add.at(pulls, self.groups[chosen], (own - own.mean()) * unbiased / len(own))
            gap += own.mean()
        return float(gap), float(np.linalg.norm(pulls))


@dataclass
class Sets:
    """Two sets as one model reads them: the first set's prompts, and then the second's."""

    names: list[str]
    prompts: Prompts
    samples: Samples
    parts: Int[np.ndarray, "prompt"]

    def name(self, number: int) -> str:
        """What a message calls a prompt."""
        second = not self.samples.is_first[number]
        return f"Prompt {number - second * self.samples.is_first.sum()} of {self.names[second]!r}"

    @property
    def settings(self) -> dict[str, Any]:
        """For a table's `attrs`."""
        n_first = int(self.samples.is_first.sum())
        sizes = [n_first, len(self.prompts) - n_first]
        return self.prompts.settings | {"sets": self.names, "n_prompts": sizes}


def read_sets(
    session: Session,
    given: SetsLike,
    n_parts: int,
    label_column: str | None,
    towards: Hashable | None,
    groups: GroupsLike | None,
) -> Sets:
    """Encode the sets, and split them into `n_parts` by the session's seed."""
    if isinstance(given, str | os.PathLike):
        given, groups = labelled_sets(given, label_column, group_column=groups)
    elif label_column is not None or isinstance(groups, str):
        raise InputError("label_column, and groups given as text, name the columns of a file.")
    if not isinstance(given, Mapping) or len(given) != 2:
        raise InputError(
            f'The sets are {given!r:.60}, but must be two, such as {{"story": requests, "plain": '
            "questions}; or a file, with label_column=."
        )
    spelled = {str(name).casefold(): name for name in given}  # A file's labels are text.
    if towards is not None and towards not in list(given):
        towards = spelled.get(str(towards).casefold(), towards)
    check_choice("towards", towards, (None, *given))
    names = sorted(given, key=lambda name: name != towards)
    first, second = (_encoded(session, name, given[name]) for name in names)
    prompts = Prompts(
        [*first.ids, *second.ids],
        [*session.texts(first), *session.texts(second)],
        settings=first.settings,
        roles=first.roles and second.roles and [*first.roles, *second.roles],
    )
    is_first, rank = np.arange(len(prompts)) < len(first), ranks([x.tobytes() for x in prompts.ids])
    if len(both := np.flatnonzero(is_first & np.isin(rank, rank[~is_first]))):
        raise InputError(
            f"Prompt {both[0]} of {names[0]!r} is in {names[1]!r} too: "
            f"{session.texts(prompts)[both[0]]!r:.200}. Each prompt belongs in one set."
        )
    named = rank if groups is None else _group_numbers(groups, names, (len(first), len(second)))
    samples = Samples(is_first, _linked(rank, named), rank)
    parts = samples.split(n_parts, session.options.seed)
    for name, in_set in zip(names, (is_first, ~is_first), strict=True):
        counts = [len(set(samples.groups[in_set & (parts == part)])) for part in range(n_parts)]
        if min(counts) < _FEWEST:
            raise InputError(
                f"The set {name!r} has {sum(counts)} distinct prompts or groups, which is too few: "
                f"it is split in {n_parts}, and each part needs {_FEWEST}. Give 24 or more."
            )
    return Sets(list(map(str, names)), prompts, samples, parts)


def labelled_sets(
    path: PathLike, label_column: str | None, column: str | None = None, group_column: Any = None
) -> tuple[dict[str, list[Any]], dict[str, list[str]] | None]:
    """A file's two sets, and their groups. First is the label that sorts last, such as 1."""
    if label_column is None or not isinstance(group_column, str | None):
        raise InputError(
            f"Say which column of {path} tells the two sets apart, with label_column= "
            "(--label-column). Any groups are a column's name too."
        )
    prompts, labels = read_prompt_file(path, column, label_column)
    assert labels is not None
    if len(names := sorted(set(labels), key=_as_sorted, reverse=True)) != 2:
        raise InputError(
            f"{path}: the column {label_column!r} has {len(names)} value(s), {names!r:.200}, but "
            "must have exactly two."
        )

    def by_set(values: Sequence[Any]) -> dict[str, list[Any]]:
        return {
            x: [v for v, label in zip(values, labels, strict=True) if label == x] for x in names
        }

    groups = group_column and read_prompt_file(path, column, group_column).groups
    return by_set(prompts), by_set(groups) if groups else None


def ranks(keys: Sequence[Any]) -> Int[np.ndarray, "key"]:
    """Each key's place in their sorted order. Equal keys have one place."""
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    return np.array([places[key] for key in keys])


def _as_sorted(label: str) -> tuple[int, str]:
    return int(label) if label.isdecimal() else 0, label


def _encoded(session: Session, name: Hashable, prompts: PromptsLike) -> Prompts:
    try:
        return session.own_prompts(prompts)
    except InputError as error:
        raise InputError(f"In the set {name!r}: {error}") from None


def _group_numbers(
    groups: Any, names: list[Any], sizes: Sequence[int]
) -> Int[np.ndarray, "prompt"]:
    given = [groups.get(name) if isinstance(groups, Mapping) else None for name in names]
    listed = [list(own) if isinstance(own, Iterable) else [] for own in given]
    for name, own, size in zip(names, listed, sizes, strict=True):
        if len(own) != size:
            raise InputError(
                f"groups has {len(own)} entries for the {size} prompts of {name!r}. Like the sets, "
                "it is a dictionary, with a list for each."
            )
    return ranks([str(group) for own in listed for group in own])


def _linked(
    rank: Int[np.ndarray, "prompt"], named: Int[np.ndarray, "prompt"]
) -> Int[np.ndarray, "prompt"]:
    """Copies of a prompt are one group, and so are the prompts that the user put in one."""
    n = len(rank)
    links = coo_array((np.ones(n), (rank, n + named)), shape=(2 * n, 2 * n))
    return connected_components(links, directed=False)[1][rank]
