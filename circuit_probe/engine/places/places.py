"""Where a labelled place is in one model: which activation, and which slice of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.engine.runs.feature_sites import feature_site
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import InputError
from circuit_probe.labels import Place, parse_place
from circuit_probe.models.anatomy.find_attention import remembered
from circuit_probe.models.anatomy.refusals import unsupported

_OF_HEADS = ("head", "query", "key", "value")
_SUBLAYERS = {"attention": "attention", "mlp": "MLP", "mixer": "mixer", "neuron": "MLP"}


@dataclass(frozen=True)
class Located:
    """A place that this model has."""

    place: Place
    site: Site
    width: int
    """How many numbers it has for each token."""

    @property
    def units(self) -> list[int] | None:
        """Its head, neuron or feature, on the activation's third axis. `None` for all of it."""
        return None if self.place.unit is None else [self.place.unit]

    def of(self, x: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos width"]:
        """Its slice of the site's activation, as a view."""
        unit = self.place.unit
        return (x if unit is None else x[:, :, unit : unit + 1]).flatten(2)


def locate(session: Session, places: Iterable[object]) -> list[Located]:
    """Check places, or their labels, against the model, and measure each."""
    sites = {place: site_of(session, place) for place in map(parse_place, places)}
    shapes, found = _shapes(session, set(sites.values())), []
    for place, site in sites.items():
        shape = shapes[site]
        if place.unit is not None and place.unit >= shape[2]:
            raise InputError(
                f"{session.name} has no {place.kind} {place.label}: there are {shape[2]:,} there, "
                "counted from 0."
            )
        found.append(Located(place, site, shape[2 if place.unit is None else 3 :].numel()))
    return found


def _shapes(session: Session, sites: set[Site]) -> dict[Site, torch.Size]:
    """On one token. The stream's is remembered, since steering must start at once."""

    def measure(wanted: set[Site]) -> dict[Site, torch.Size]:
        sample = Recording()
        session.run_bare(session.trial.tokens[:1, :1], sample.hooks(wanted))
        return {site: x.shape for site, x in sample.items()}

    shapes = measure({site for site in sites if site.kind != "residual"})
    for site in sites - set(shapes):
        shapes[site] = remembered(session.trial, str(site), lambda: measure({site})[site])  # noqa: B023
    return shapes


def site_of(session: Session, place: Place) -> Site:
    """The activation that holds a place. Refuses a layer or a part that the model lacks."""
    if place.kind == "logits":
        raise InputError('"logits" is only the target of an edge. The last activation is "final".')
    if place.of is not None:
        return feature_site(session, place, site_of(session, place.of))
    if place.kind == "final" or (place.kind == "embed" and not session.n_layers):
        final = Site("residual", session.n_layers)
        session.port(final)  # Refuses a model whose stream has no end that was found.
        return final
    if place.kind == "embed":
        place = Place("residual", 0)
    assert place.layer is not None
    if place.kind in _OF_HEADS:
        session.heads([(place.layer, place.unit or 0)])
        return (
            head_site(session, place.layer)
            if place.kind == "head"
            else Site(place.kind, place.layer)
        )
    if place.layer >= session.n_layers:
        raise InputError(
            f"{session.name} has no {place.label}: it has {session.n_layers} layers, counted from "
            '0. The stream after the last is "final".'
        )
    if place.kind == "residual" and not remembered(
        session.trial, "passes on only the stream", lambda: session.trace.resumable
    ):
        raise unsupported(
            f"The layers of {session.name} do not pass one stream from each to the next, so it has "
            f"no {place.label}"
        )
    if place.kind in _SUBLAYERS:
        sublayer = session.stream.find("mlp" if place.kind == "neuron" else place.kind, place.layer)
        if sublayer is None:
            raise InputError(
                f"{session.name} has no {place.label}: layer {place.layer} has no "
                f"{_SUBLAYERS[place.kind]}."
            )
        if place.kind == "neuron" and sublayer.neurons is None:
            raise unsupported(
                f"{sublayer.label} of {session.name} has no one layer of neurons, as in a mixture "
                f"of experts, so it has no {place.label}"
            )
    return Site(place.kind, place.layer)


def head_site(session: Session, layer: int) -> Site:
    """What the output projection reads, where that was found; otherwise pattern times values."""
    sublayer = session.stream.find("attention", layer) if session.has_stream else None
    return Site("z" if sublayer is None or sublayer.heads is None else "head", layer)
