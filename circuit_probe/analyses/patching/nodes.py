"""A model's nodes, and the edges that can join them.

A *node* writes to the residual stream: the embedding, a head, an MLP or a mixer. A *target* reads
it: a head's query, key or value, an MLP, a mixer, or the logits. An *edge* joins a node, as its
*source*, to a later target. A set of edges is one matrix of targets by sources.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError, nearest
from circuit_probe.labels import Head, as_place, parse_head
from circuit_probe.models.anatomy.parts import Sublayer

Edges = Bool[np.ndarray, "target source"]
Flags = Bool[np.ndarray, "n"]
"""One truth value for each source, or for each target."""

_LISTED = 6
"""An error lists all the right names if there are at most this many."""


@dataclass(frozen=True, eq=False)
class Stage:
    """One sublayer's rows and columns. An attention's targets are queries, keys, then values."""

    sublayer: Sublayer
    sources: slice
    targets: slice
    n_readable: int
    """It reads the first so many sources."""

    @property
    def attends(self) -> bool:
        return self.sublayer.kind == "attention"

    @property
    def n_nodes(self) -> int:
        return self.sources.stop - self.sources.start

    @property
    def n_inputs(self) -> int:
        """How many targets each of its nodes has."""
        return 3 if self.attends else 1

    def target(self, kind: int, node: int) -> int:
        """The query (0), key (1) or value (2) of its `node`-th head, or else its one input."""
        return self.targets.start + kind * self.n_nodes + node

    @property
    def site(self) -> Site:
        """Where its nodes' outputs are."""
        kind = self.sublayer.kind
        heads = "z" if self.sublayer.heads is None else "head"
        return Site(heads if self.attends else kind, self.sublayer.layer)


class Nodes:
    """Source 0 is the embedding, and the last target is the logits."""

    def __init__(self, session: Session) -> None:
        self.model, self.sources = session.name, ["embed"]
        self.targets: list[str] = []
        self.layers: list[int | None] = [None]
        self.heads: list[int | None] = [None]
        self.stages: list[Stage] = []
        owners, firsts = [], []
        for sublayer in session.stream.sublayers:
            attends, first = sublayer.kind == "attention", len(self.sources)
            heads: list[int | None] = [*range(session.n_heads)] if attends else [None]
            names = [sublayer.label if h is None else Head(sublayer.layer, h).label for h in heads]
            inputs = [f"{name}.{kind}" for kind in "qkv" for name in names] if attends else names
            firsts.append(first)
            targets = slice(len(self.targets), len(self.targets) + len(inputs))
            sources = slice(first, first + len(names))
            self.stages.append(Stage(sublayer, sources, targets, firsts[sublayer.sees]))
            self.sources += names
            self.targets += inputs
            self.layers += [sublayer.layer] * len(names)
            self.heads += heads
            owners += [*range(first, first + len(names))] * (len(inputs) // len(names))
        self.targets.append("logits")
        self.owner: Int[np.ndarray, "target"] = np.array([*owners, -1])
        """The source that each target feeds; −1 for the logits."""
        self._sources = {name: index for index, name in enumerate(self.sources)}
        self._targets = {name: index for index, name in enumerate(self.targets)}

    @cached_property
    def edges(self) -> Edges:
        """Every edge that the model has."""
        edges = np.zeros((len(self.targets), len(self.sources)), bool)
        edges[-1] = True
        for stage in self.stages:
            edges[stage.targets, : stage.n_readable] = True
        return edges

    def stage_of(self, source: int) -> Stage:
        return next(stage for stage in self.stages if source < stage.sources.stop)

    def source(self, name: object) -> int:
        return self._look_up(name, self._sources, "node")

    def target(self, name: object) -> int:
        return self._look_up(name, self._targets, "target")

    def inputs(self, name: object) -> list[int]:
        """One target, or a head's three."""
        head = self._sources.get(_label(name), 0)
        return np.flatnonzero(self.owner == head).tolist() if head else [self.target(name)]

    def edge(self, source: object, target: object) -> tuple[int, int]:
        """The row and the column of the edge between two labels."""
        column, row = self.source(source), self.target(target)
        if not self.edges[row, column]:
            raise InputError(
                f"In {self.model}, there is no edge from {self.sources[column]} to "
                f"{self.targets[row]}, which does not come after it."
            )
        return row, column

    def kind_of(self, target: int) -> int:
        """0 for a query, 1 for a key and 2 for a value; 0 for any other target too."""
        if self.owner[target] < 0:
            return 0
        stage = self.stage_of(self.owner[target])
        return (target - stage.targets.start) // stage.n_nodes

    def table(self, edges: Edges) -> dict[str, np.ndarray]:
        """The columns `source` and `target`, in the order of `edges.nonzero()`."""
        target, source = edges.nonzero()
        names = (np.array(each, dtype=object) for each in (self.sources, self.targets))
        return {"source": next(names)[source], "target": next(names)[target]}

    def _look_up(self, name: object, known: dict[str, int], what: str) -> int:
        # A large table names each node thousands of times, and most often as we do.
        if isinstance(name, str) and name in known:
            return known[name]
        if (index := known.get(_label(name))) is None:
            raise unknown(self.model, what, name, list(known))
        return index


def by_node(stage: Stage, of_targets: Flags) -> Flags:
    """Whether it is true of any of a node's inputs."""
    return np.asarray(of_targets.reshape(stage.n_inputs, -1).any(0))


def _label(name: object) -> str:
    if isinstance(name, float) and name == name:
        parse_head(name)  # It explains why 5.10 must be text.
    place = as_place(name)
    return str(name) if place is None else place.label


def unknown(model: str, what: str, name: object, names: list[str]) -> InputError:
    """The error for a name that the model lacks, with some that it has."""
    shown = names if len(names) <= _LISTED else [*names[:3], "…", *names[-2:]]
    return InputError(
        f"{model} has no {what} {name!r:.60}: it has {', '.join(shown)}.{nearest(name, names)}"
    )
