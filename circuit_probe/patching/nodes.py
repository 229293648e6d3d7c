"""The names of a model's nodes and targets, and which edges join them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from circuit_probe.anatomy.parts import Sublayer
from circuit_probe.errors import InputError, is_integer, nearest
from circuit_probe.labels import Head, parse_head
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.sites import Site

Edges = Bool[np.ndarray, "target source"]
Flags = Any
"""One truth value for each source, or for each target."""

_LISTED = 6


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
            heads: Any = range(session.n_heads) if attends else [None]
            names = [Head(sublayer.layer, h).label if attends else sublayer.label for h in heads]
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

    @cached_property
    def edges(self) -> Edges:
        edges = np.zeros((len(self.targets), len(self.sources)), bool)
        edges[-1] = True
        for stage in self.stages:
            edges[stage.targets, : stage.n_readable] = True
        return edges

    def stage_of(self, source: int) -> Stage:
        return next(stage for stage in self.stages if source < stage.sources.stop)

    def source(self, name: Any) -> int:
        return self._look_up(name, self._sources, "node")

    def target(self, name: Any) -> int:
        return self._look_up(name, self._targets, "target")

    def inputs(self, name: Any) -> list[int]:
        """One target, or a head's three."""
        head = self._sources.get(canonical(name).casefold(), 0)
        return np.flatnonzero(self.owner == head).tolist() if head else [self.target(name)]

    def read_edges(self, given: Any) -> Edges:
        """From a table with `source` and `target`, pairs, or strings like `"L9H9->logits"`."""
        if isinstance(given, pd.DataFrame):
            if missing := [name for name in ("source", "target") if name not in given]:
                hint = nearest(missing[0], given.columns)
                raise InputError(f"The table of edges has no column {missing[0]!r}.{hint}")
            given = zip(given["source"], given["target"], strict=True)
        elif isinstance(given, tuple) and all(isinstance(x, str) and ">" not in x for x in given):
            given = [given]
        chosen = np.zeros_like(self.edges)
        for edge in listed(given):
            ends = edge.replace("→", "->").split("->") if isinstance(edge, str) else edge
            if not isinstance(ends, tuple | list) or len(ends) != 2:
                raise InputError(f'{edge!r:.60} is not an edge. Write ("L0H1", "L1H2.k").')
            source, target = self.source(ends[0]), self.target(ends[1])
            if not self.edges[target, source]:
                raise InputError(
                    f"In {self.model}, there is no edge from {self.sources[source]} to "
                    f"{self.targets[target]}, which does not come after it."
                )
            chosen[target, source] = True
        return chosen

    def table(self, edges: Edges) -> dict[str, np.ndarray]:
        target, source = edges.nonzero()
        names = (np.array(each, dtype=object) for each in (self.sources, self.targets))
        return {"source": next(names)[source], "target": next(names)[target]}

    def connected(self, edges: Edges) -> Edges:
        """Without the edges that lead from or to nowhere."""
        edges, fed = edges.copy(), np.zeros(len(self.sources), bool)
        fed[0] = True
        for stage in self.stages:
            edges[stage.targets] &= fed
            fed[stage.sources] = by_node(stage, edges[stage.targets].any(1))
        edges[-1] &= fed
        used = edges[-1].copy()
        for stage in reversed(self.stages):
            edges[stage.targets] &= used[self.owner[stage.targets], None]
            used |= edges[stage.targets].any(0)
        return edges

    @cached_property
    def _sources(self) -> dict[str, int]:
        return {name.casefold(): index for index, name in enumerate(self.sources)}

    @cached_property
    def _targets(self) -> dict[str, int]:
        return {name.casefold(): index for index, name in enumerate(self.targets)}

    def _look_up(self, name: Any, known: dict[str, int], what: str) -> int:
        if (index := known.get(canonical(name).casefold())) is None:
            names = self.sources if what == "node" else self.targets
            raise unknown(self.model, what, name, names)
        return index


def by_node(stage: Stage, of_targets: Flags) -> Flags:
    """Whether it is true of any of a node's inputs."""
    return of_targets.reshape(3 if stage.attends else 1, -1).any(0)


def canonical(name: Any) -> str:
    try:
        return parse_head(name).label
    except InputError:
        if isinstance(name, float) and name == name:
            raise
        return str(name).strip()


def listed(given: Any) -> list[Any]:
    """One name or several. Two integers in a tuple are one head."""
    given = given.tolist() if hasattr(given, "tolist") else given
    one = isinstance(given, str) or not isinstance(given, Iterable)
    head = isinstance(given, tuple) and len(given) == 2 and all(map(is_integer, given))
    return [given] if one or head else list(given)


def unknown(model: str, what: str, name: Any, names: list[str]) -> InputError:
    shown = names if len(names) <= _LISTED else [*names[:3], "…", *names[-2:]]
    return InputError(
        f"{model} has no {what} {name!r:.60}: it has {', '.join(shown)}.{nearest(name, names)}"
    )
