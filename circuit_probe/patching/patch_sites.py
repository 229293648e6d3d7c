"""The activations that `cp.patch` tries in one model, for each choice of `site` and `only`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from circuit_probe.errors import InputError, UnsupportedModelError, is_integer
from circuit_probe.labels import Head, Place, as_place, one_or_many
from circuit_probe.patching.nodes import unknown
from circuit_probe.runtime.places import head_site, locate
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.sites import Site

SiteName = Literal[
    "residual", "attention", "mlp", "mixer", "head", "query", "key", "value", "pattern", "neuron"
]
SITES: tuple[SiteName, ...] = get_args(SiteName)
OF_HEADS = ("head", "query", "key", "value", "pattern")


@dataclass
class PatchSite:
    """One layer's activation, and a label for each patch of it."""

    site: Site
    units: list[int] | None
    """The heads or neurons to patch one at a time, or `None` for the whole activation."""
    labels: list[str]

    def __len__(self) -> int:
        return len(self.labels)


def patch_sites(session: Session, kind: str, only: object) -> list[PatchSite]:
    """The sites of one kind, cut down to the labels and layer numbers in `only`."""
    found = _everywhere(session, kind)
    if not found:
        raise InputError(f"{session.name} has no {kind} to patch. Choose another site.")
    if only is None:
        return found
    known = dict.fromkeys(label for each in found for label in each.labels)
    layers, labels = set(), set()
    for name in one_or_many(only):
        if is_integer(name) and any(each.site.layer == name for each in found):
            layers.add(name)
        elif (place := as_place(name)) and place.label in known:
            labels.add(place.label)
        else:
            raise unknown(session.name, f"node for site={kind!r} named", name, list(known))
    chosen = []
    for each in found:
        kept = [i for i, x in enumerate(each.labels) if x in labels or each.site.layer in layers]
        if kept:
            chosen.append(PatchSite(each.site, each.units and kept, [each.labels[i] for i in kept]))
    if not chosen:
        raise InputError("only is empty. Name at least one node, or leave it out.")
    return chosen


def _everywhere(session: Session, kind: str) -> list[PatchSite]:
    if kind in OF_HEADS:
        heads = list(range(session.n_heads))
        return [
            PatchSite(
                head_site(session, layer) if kind == "head" else Site(kind, layer),
                heads,
                [Head(layer, head).label for head in heads],
            )
            for layer in session.layers(None)
        ]
    sublayers = session.stream.sublayers
    if kind == "residual":
        return [PatchSite(Site(kind, i), None, [f"L{i}"]) for i in range(session.n_layers)]
    if kind != "neuron":
        return [
            PatchSite(Site(kind, s.layer), None, [s.label]) for s in sublayers if s.kind == kind
        ]
    mlps = [s for s in sublayers if s.kind == "mlp" and s.neurons is not None]
    if not mlps and any(s.kind == "mlp" for s in sublayers):
        raise UnsupportedModelError(
            f"The MLPs of {session.name} have no one layer of neurons, as in a mixture of experts. "
            'Use site="mlp".'
        )
    located = locate(session, [Place(kind, mlp.layer) for mlp in mlps])
    return [
        PatchSite(each.site, list(range(each.width)), [mlp.label] * each.width)
        for mlp, each in zip(mlps, located, strict=True)
    ]
