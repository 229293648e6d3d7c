"""A circuit of nodes: the clean run, in which every other node's output is replaced.

A circuit of only neurons or features keeps all attention. One that lists a head, an MLP or a mixer
replaces every other of those too. The embedding is always kept.

One that lists a feature or an error replaces every other, in all of the model's dictionaries. But a
sublayer that is listed only by its own heads or neurons is judged by those, and not by its
dictionary; and one that is listed whole keeps all of its dictionary.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.circuits.edges.circuit_runner import TaskTokens
from circuit_probe.analyses.patching.nodes import Nodes
from circuit_probe.analyses.patching.pair_batch import CpuMask, PairBatch
from circuit_probe.engine.places.places import locate, site_of
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.runs.feature_sites import feature_places, host_of
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.engine.sites import Site
from circuit_probe.errors import warn
from circuit_probe.labels import as_place

_FINE = ("neuron", "feature", "error")
"""The kinds of node that are only a part of a sublayer's write, or of the stream."""


class NodeCircuit:
    def __init__(
        self, session: Session, labels: Sequence[object], at: Sequence[TaskTokens | None]
    ) -> None:
        nodes = session.once(Nodes)
        places = [
            place if (place := as_place(label)) and place.kind in _FINE else None
            for label in labels
        ]
        fine = {each.place: each for each in locate(session, filter(None, places))}
        has_features = any(place.of is not None for place in fine)
        features = feature_places(session) if has_features else []
        self._kept: list[tuple[Site, int | None, TaskTokens | None]] = []
        """Each node's site, its unit there, and the tokens at which it is kept."""
        coarse = not fine
        for label, place, tokens in zip(labels, places, at, strict=True):
            if place is not None:
                site, whole_layer = fine[place].site, place.unit is None and place.kind != "error"
                units = range(fine[place].width) if whole_layer else [place.unit]
                self._kept += [(site, unit, tokens) for unit in units]
            elif source := nodes.source(label):
                stage, coarse = nodes.stage_of(source), True
                self._kept.append((stage.site, nodes.heads[source], tokens))
        self.size = len({(site, unit) for site, unit, _ in self._kept})

        has_neurons = any(place.kind == "neuron" for place in fine)
        listed = {site for site, _, _ in self._kept}
        spliced = {
            host_of(site_of(session, each)): [
                site_of(session, replace(each, kind=kind)) for kind in _FINE[1:]
            ]
            for each in features
        }
        self.sites: list[Site] = []
        """Where outputs are replaced."""
        for stage in nodes.stages:
            sublayer = stage.sublayer
            write, neurons = Site(sublayer.kind, sublayer.layer), Site("neuron", sublayer.layer)
            by_neuron = sublayer.kind == "mlp" and neurons in listed
            if by_neuron or stage.site in listed:
                self.sites.append(neurons if by_neuron else stage.site)
                if not listed.intersection(spliced.get(write, [])):
                    spliced.pop(write, None)
                parts = [neurons] * by_neuron + spliced.get(write, [])
                whole = [tokens for site, _, tokens in self._kept if site == write]
                self._kept += [(part, None, tokens) for part in parts for tokens in whole]
            elif write not in spliced and (coarse or (has_neurons and sublayer.kind == "mlp")):
                self.sites.append(stage.site)
        for each in features:
            host = host_of(site_of(session, each))
            self.sites += spliced.get(host, [])
            if host.kind == "residual" and not listed.intersection(spliced[host]):
                error = replace(each, kind="error").label
                warn(
                    f"The circuit keeps nothing of {each.label} or {error}, which together are the "
                    "whole stream there. So it does no more than the empty circuit. To let the "
                    "stream pass, list both."
                )

    def logits(
        self, batch: PairBatch, donor: Mapping[Site, Tensor], differing: CpuMask
    ) -> Float[Tensor, "3 pair d_vocab"]:
        """Of the circuit, of no node at all, and of the whole model.

        `donor` has the outputs to put in, which are the clean ones but at the `differing` tokens.
        """
        session, tokens, ends = batch.session, batch.clean.tokens, batch.flat(batch.end)
        last_layer_only = Shortcut(batch.memory, session.n_layers - 1)
        clean = session.run(tokens, logits_at=ends, shortcut=last_layer_only)
        if not self.sites:
            return clean.expand(3, -1, -1)
        replaced = {}
        for site in self.sites:
            n_units = 1 if site.kind in ("mlp", "mixer", "error") else donor[site].shape[2]
            replaced[site] = differing[..., None].repeat(1, 1, n_units)
        for site, unit, at in self._kept:
            if site in replaced:
                kept = batch.mask if at is None else _of_batch(at, batch)
                replaced[site][kept, slice(None) if unit is None else unit] = False
        variants = [
            [SiteEdit(site, donor[site], where=replaced[site]) for site in self.sites],
            [SiteEdit(site, donor[site], where=differing) for site in self.sites],
        ]
        runs = (run for variant in variants for run in batch.edited([variant]))
        found = [session.run(tokens, x.hooks, logits_at=ends, shortcut=x.shortcut) for x in runs]
        return torch.stack([*found, clean])


def _of_batch(tokens: TaskTokens, batch: PairBatch) -> CpuMask:
    return torch.from_numpy(tokens[batch.indices, : batch.mask.shape[1]])
