"""A circuit of nodes: the clean run, in which every other node's output is replaced.

A circuit of only neurons or features keeps all attention. One that lists a head, an MLP or a mixer
replaces every other of those too. The embedding is always kept.

One that lists a feature or an error replaces every other, in all of the model's dictionaries. But a
sublayer that is listed only by its own heads or neurons is judged by those, and not by its
dictionary; and one that is listed whole keeps all of its dictionary.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool
from torch import Tensor

from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.pair_batch import CpuMask, PairBatch
from circuit_probe.analyses.patching.paired_task import PairValues
from circuit_probe.engine.places.places import locate, site_of
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.runs.feature_sites import feature_places, host_of
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.tasks.task_ids import TaskTokens
from circuit_probe.labels import as_place

_FINE = ("neuron", "feature", "error")
"""The kinds of node that are only a part of a sublayer's write, or of the stream."""

Kept = tuple[slice | Bool[Tensor, "unit"], TaskTokens | None]
"""Some of a site's heads, neurons or features, and the only tokens at which they are kept."""


@dataclass
class NodeCircuit:
    kept: Mapping[Site, Sequence[Kept]]
    """The sites whose outputs are replaced, each with what is spared there."""

    def edits(
        self, batch: PairBatch, donor: Mapping[Site, Tensor], differing: CpuMask
    ) -> list[SiteEdit]:
        """`donor` has the outputs to put in, which differ from the clean ones at these tokens."""
        edits = []
        for site, kept in self.kept.items():
            n_units = 1 if site.kind in ("mlp", "mixer", "error") else donor[site].shape[2]
            where = differing[..., None].repeat(1, 1, n_units)
            for units, tokens in kept:
                where[:, :, units] &= False if tokens is None else ~batch.at(tokens)[..., None]
            edits.append(SiteEdit(site, donor[site], where=where))
        return edits

    def emptied(self) -> NodeCircuit:
        return NodeCircuit(dict.fromkeys(self.kept, ()))


def named_nodes(
    session: Session, labels: Sequence[object], at: Sequence[TaskTokens | None]
) -> tuple[NodeCircuit, int]:
    """The circuit that keeps each of these nodes at its tokens, and its number of nodes."""
    nodes = session.once(Nodes)
    places = [place if (place := as_place(x)) and place.kind in _FINE else None for x in labels]
    fine = {each.place: each for each in locate(session, filter(None, places))}
    listed: dict[Site, list[Kept]] = defaultdict(list)
    counted: set[tuple[Site, int | None]] = set()
    coarse = not fine
    for label, place, tokens in zip(labels, places, at, strict=True):
        if place is not None:
            site, unit = fine[place].site, place.unit
            n_units = 1 if place.kind == "error" else fine[place].width
        elif source := nodes.source(label):
            site, unit, n_units, coarse = nodes.stage_of(source).site, nodes.heads[source], 1, True
        else:
            continue
        listed[site].append((slice(None) if unit is None else slice(unit, unit + 1), tokens))
        counted.update((site, each) for each in (range(n_units) if unit is None else [unit]))

    kinds = {place.kind for place in fine}
    dictionaries = feature_places(session) if kinds - {"neuron"} else []
    spliced = {
        host_of(site_of(session, each)): [
            site_of(session, replace(each, kind=x)) for x in _FINE[1:]
        ]
        for each in dictionaries
    }
    kept: dict[Site, list[Kept]] = {}
    for stage in nodes.stages:
        sublayer = stage.sublayer
        write, neurons = Site(sublayer.kind, sublayer.layer), Site("neuron", sublayer.layer)
        by_neuron = sublayer.kind == "mlp" and neurons in listed
        if by_neuron or stage.site in listed:
            if listed.keys().isdisjoint(spliced.get(write, [])):
                spliced.pop(write, None)
            for part in [neurons] * by_neuron + spliced.get(write, []):
                listed[part] += listed.get(write, [])  # Listing it whole keeps all of its parts.
            site = neurons if by_neuron else stage.site
            kept[site] = listed[site]
        elif write not in spliced and (coarse or ("neuron" in kinds and sublayer.kind == "mlp")):
            kept[stage.site] = []
    for each in dictionaries:
        host = host_of(site_of(session, each))
        if host.kind == "residual" and listed.keys().isdisjoint(spliced[host]):
            warn(
                f"The circuit keeps nothing of {each.label} or {replace(each, kind='error').label}"
                ", which together are the whole stream there. So it does no more than the "
                "empty circuit. To let the stream pass, list both."
            )
        kept |= {site: listed.get(site, []) for site in spliced.get(host, [])}
    return NodeCircuit(kept), len(counted)


def require_a_fall(clean: PairValues, empty: PairValues, advice: str) -> None:
    """Faithfulness is a share of the fall from the clean metric to the empty circuit's."""
    if abs((clean - empty).mean()) <= 1e-5 * np.abs([clean, empty]).mean():
        raise InputError(
            f"The empty circuit gives the clean metric, so faithfulness is not defined. {advice}"
        )
