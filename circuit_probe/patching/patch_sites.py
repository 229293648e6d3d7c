"""What `cp.patch` can patch: each kind of site, in one model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from circuit_probe.errors import InputError, UnsupportedModelError, is_integer
from circuit_probe.labels import Head
from circuit_probe.patching.nodes import canonical, listed, unknown
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.sites import Recording, Site

OF_HEADS = ("head", "query", "key", "value", "pattern")
SITES = ("residual", "attention", "mlp", "mixer", *OF_HEADS, "neuron")


@dataclass
class PatchSite:
    site: Site
    units: list[int] | None
    """The heads or neurons to patch one at a time, or `None` for the whole activation."""
    labels: list[str]

    def __len__(self) -> int:
        return len(self.labels)


def patch_sites(session: Session, kind: str, only: Any) -> list[PatchSite]:
    found = _everywhere(session, kind)
    if not found:
        raise InputError(f"{session.name} has no {kind} to patch. Choose another site.")
    if only is None:
        return found
    known = {label.casefold(): label for place in found for label in place.labels}
    layers, labels = set(), set()
    for name in listed(only):
        if is_integer(name) and any(place.site.layer == name for place in found):
            layers.add(name)
        elif (label := known.get(canonical(name).casefold())) is not None:
            labels.add(label)
        else:
            raise unknown(session.name, f"node for site={kind!r} named", name, [*known.values()])
    chosen = []
    for place in found:
        kept = [i for i, x in enumerate(place.labels) if x in labels or place.site.layer in layers]
        if kept:
            chosen.append(
                PatchSite(place.site, place.units and kept, [place.labels[i] for i in kept])
            )
    if not chosen:
        raise InputError("only is empty. Name at least one node, or leave it out.")
    return chosen


def _everywhere(session: Session, kind: str) -> list[PatchSite]:
    if kind in OF_HEADS:
        heads = list(range(session.n_heads))
        return [
            PatchSite(_of_heads(session, kind, i), heads, [Head(i, head).label for head in heads])
            for i in session.layers(None)
        ]
    sublayers = session.stream.sublayers
    if kind == "residual":
        return [PatchSite(Site(kind, i), None, [f"L{i}"]) for i in range(session.n_layers)]
    if kind != "neuron":
        return [
            PatchSite(Site(kind, s.layer), None, [s.label]) for s in sublayers if s.kind == kind
        ]
    mlps, kept = [s for s in sublayers if s.kind == "mlp" and s.neurons is not None], Recording()
    if not mlps and any(s.kind == "mlp" for s in sublayers):
        raise UnsupportedModelError(
            f"The MLPs of {session.name} have no one layer of neurons, as in a mixture of experts. "
            'Use site="mlp".'
        )
    session.run_bare(session.trial.tokens[:1, :1], kept.hooks(Site(kind, s.layer) for s in mlps))
    widths = [x.shape[2] for x in kept.values()]
    return [
        PatchSite(Site(kind, s.layer), list(range(n)), [s.label] * n)
        for s, n in zip(mlps, widths, strict=True)
    ]


def _of_heads(session: Session, kind: str, layer: int) -> Site:
    if kind != "head":
        return Site(kind, layer)
    sublayer = session.stream.find("attention", layer) if session.has_stream else None
    return Site("z" if sublayer is None or sublayer.heads is None else "head", layer)
