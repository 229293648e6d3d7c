"""The nodes of an explanation. A node is a token, a head, a neuron or a feature at one position.

The nodes that share one activation, such as a layer's neurons, are handled together as a set.
A dictionary's features and error take the place of whatever wrote the activation that they split.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from circuit_probe.engine.places.places import site_of
from circuit_probe.engine.runs.feature_sites import feature_places, host_of
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.labels import Place
from circuit_probe.models.anatomy.parts import Sublayer

ByUnit = Float[Tensor, "pos unit width"]
"""One prompt's activation. A unit is a head, a neuron or a feature, or else the whole of it."""

_WITH_UNITS = ("head", "neuron", "feature")


@dataclass(eq=False)
class NodeSet:
    kind: str
    """`token`, `head`, `neuron`, `feature`, `error`, or `sublayer` for one that is not split.

    `skip` is what a dictionary decodes from no feature, such as a transcoder's skip connection. It
    carries flow, but is no place, so it is never shown."""
    place: Place
    site: Site
    sublayer: Sublayer | None = None
    """The sublayer that computes these nodes from the stream, if one does."""
    sources: list[NodeSet] = field(default_factory=list)
    """The sets whose writes make up what these nodes read."""

    @property
    def name(self) -> str:
        """For a message."""
        return self.sublayer.label if self.sublayer else self.place.label

    @property
    def has_units(self) -> bool:
        return self.kind in _WITH_UNITS

    def by_unit(self, x: Float[Tensor, "1 pos ..."]) -> ByUnit:
        return x[0].reshape(x.shape[1], x.shape[2] if self.has_units else 1, -1)


class PlacedNode(NamedTuple):
    node_set: NodeSet
    position: int
    unit: int = 0

    @property
    def label(self) -> str:
        return replace(
            self.node_set.place, unit=self.unit if self.node_set.has_units else None
        ).label


class ModelNodes:
    """Every set of nodes in a model, in the order in which they are computed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._features = {host_of(site_of(session, p)): p for p in feature_places(session)}
        self.tokens = NodeSet("token", Place("embed"), Site("residual", 0))
        self.sets = [self.tokens]
        stream = [self.tokens]
        streams: dict[int, list[NodeSet]] = {}
        """By a sublayer's index, the sets that make up the stream just before it writes."""
        for layer in range(session.n_layers + 1):
            stream = self._add_dictionary(Site("residual", layer), None, stream) or stream
            for index, sublayer in enumerate(session.stream.sublayers):
                if sublayer.layer == layer:
                    streams[index] = stream
                    stream = stream + self._writers(sublayer, streams[sublayer.sees])
        self.final_sources = stream
        """The sets whose writes make up the stream that the logits are read from."""
        self.places = [each for each in self.sets if each.kind != "skip"]
        """The sets that can be read and edited in the real model."""

    def _writers(self, sublayer: Sublayer, sources: list[NodeSet]) -> list[NodeSet]:
        """Add a sublayer's sets, and give those that write to the stream."""
        host = Site(sublayer.kind, sublayer.layer)
        # Heads stay beneath a dictionary, since only they say where attention went.
        if sublayer.kind != "attention" and (
            features := self._add_dictionary(host, sublayer, sources)
        ):
            return features
        units = "head" if sublayer.heads else None if sublayer.neurons is None else "neuron"
        place = Place(units or sublayer.kind, sublayer.layer)
        own = NodeSet(units or "sublayer", place, Site(place.kind, host.layer), sublayer, sources)
        self.sets.append(own)
        return self._add_dictionary(host, None, [own]) or [own]

    def _add_dictionary(
        self, host: Site, sublayer: Sublayer | None, sources: list[NodeSet]
    ) -> list[NodeSet]:
        """Add the sets of the dictionary at this activation, if there is one, and give them."""
        if host not in self._features:
            return []
        features = self._features[host]
        parts = {
            "feature": features,
            **dict.fromkeys(("error", "skip"), replace(features, kind="error")),
        }
        found = [
            NodeSet(kind, place, site_of(self._session, place), sublayer, sources)
            for kind, place in parts.items()
        ]
        self.sets += found
        return found
