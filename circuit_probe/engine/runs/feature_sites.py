"""Hooks on a dictionary's features and error, made into hooks on the activation that it describes.

That activation `x` is the *host* of both. The hooks see `encode(x)` and `x − decode(encode(x))`,
and `x` then moves by just what they changed:

    x + decode(edited features) − decode(encode(x)) + edited error − error

Nothing is detached. So with no edit, neither the model's output nor any gradient changes.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from circuit_probe.engine.runs.prepared_model import PreparedModel
from circuit_probe.engine.sites import Hooks, Site, chained
from circuit_probe.errors import InputError, nearest
from circuit_probe.labels import Place
from circuit_probe.models.dictionaries.dictionary import Dictionary
from circuit_probe.models.hooks.attention_hooks import Hook

_STREAM = ("embed", "residual", "final")


def feature_places(model: PreparedModel) -> list[Place]:
    """All the features of each of the model's dictionaries, in the order in which it meets them."""
    places = (each.place for each in model.subject.dictionaries)
    return [Place("feature", place.layer, None, place) for place in places]


def feature_site(model: PreparedModel, place: Place, host: Site) -> Site:
    """The site of a feature or an error, given that of the place which it is `of`."""
    assert place.of is not None
    dictionaries = model.subject.dictionaries
    for index, dictionary in enumerate(dictionaries):
        if host_of_place(model, dictionary.place) == host:
            return Site(place.kind, host.layer, index, dictionary)
    labels = [each.place.label for each in dictionaries]
    advice = (
        f"It has them at {', '.join(labels)}.{nearest(place.of.label, labels)}"
        if labels
        else "Pass cp.with_features(model, dictionaries) as the model."
    )
    raise InputError(
        f"{place.label} belongs to a dictionary at {place.of.label}, and the model has none "
        f"there. {advice}"
    )


def host_of_place(model: PreparedModel, place: Place) -> Site:
    """The activation that a dictionary at this place describes."""
    layer = model.n_layers if place.kind == "final" else place.layer or 0
    return _host(place, layer)


def host_of(site: Site) -> Site:
    """The activation that a feature or an error is part of. Any other site is its own."""
    return site if site.dictionary is None else _host(site.dictionary.place, site.layer)


def input_of_dictionary(site: Site) -> Site:
    """The activation that is encoded to give this feature or error."""
    is_transcoder = site.dictionary is not None and site.dictionary.is_transcoder
    return Site("mlp_input", site.layer) if is_transcoder else host_of(site)


def spliced(hooks: Hooks) -> dict[Site, Hook]:
    """`chained`, for hooks that may be on features and errors. Those move to their hosts."""
    by_host: dict[Site, list[tuple[Site, Hook]]] = defaultdict(list)
    for site, hook in hooks:
        by_host[host_of(site)].append((site, hook))
    plain: list[tuple[Site, Hook]] = []
    input_readers: list[tuple[Site, Hook]] = []
    for host, chain in by_host.items():
        if all(site == host for site, _ in chain):
            plain += chain
            continue
        mlp_input = threading.local()  # A user's threads may each be in a forward pass.
        plain.append((host, partial(_in_turn, chain, mlp_input)))
        for source in {input_of_dictionary(site) for site, _ in chain} - {host}:
            input_readers.append((source, partial(setattr, mlp_input, "x")))
    # A transcoder reads its MLP's input as any edit has left it.
    return chained([*plain, *input_readers])


def _host(place: Place, layer: int) -> Site:
    return Site("residual" if place.kind in _STREAM else place.kind, layer)


def _in_turn(
    chain: list[tuple[Site, Hook]], mlp_input: threading.local, x: Tensor
) -> Tensor | None:
    """Hooks on one dictionary share one encoding, until a hook on the host itself changes it."""
    given, read_by_mlp, split = x, vars(mlp_input).pop("x", None), None
    for site, hook in chain:
        if split is not None and split.dictionary is not site.dictionary:
            x = split.joined()
        if site.dictionary is None:
            if (new := hook(x)) is not None:
                x, split = new, None
            continue
        if split is None or split.dictionary is not site.dictionary:
            source = read_by_mlp if site.dictionary.is_transcoder else x
            split = _Split(site.dictionary, x, source)
        split.show(site.kind, hook)
    x = x if split is None else split.joined()
    return None if x is given else x


class _Split:
    """One activation, as a dictionary's features and its error."""

    def __init__(self, dictionary: Dictionary, x: Tensor, source: Tensor) -> None:
        self.dictionary, self.x, self.source = dictionary, x, source.to(x.device)
        self.original = {"feature": dictionary.encode(self.source)}
        self.shown: dict[str, Tensor] = {}
        """What the hooks have left of each part, where the model must go on from that."""

    def show(self, kind: str, hook: Hook) -> None:
        if kind not in self.original:
            decoded = self.dictionary.decode(self.original["feature"], self.source)
            self.original["error"] = self.x - decoded
        # A copy is a node of its own in autograd's graph. At the original, a gradient would cancel.
        part = self.shown[kind] if kind in self.shown else self.original[kind].clone()
        new = hook(part)
        if new is not None:
            self.shown[kind] = new.to(part.device, part.dtype)
        elif part.requires_grad and torch.is_grad_enabled():
            self.shown[kind] = part  # The hook may ask for the gradient there.

    def joined(self) -> Tensor:
        x, shown, original = self.x, self.shown, self.original
        if "feature" in shown:
            x = x + self.dictionary.change(shown["feature"], original["feature"], self.source)
        if "error" in shown:
            x = x + (shown["error"] - original["error"])
        return x.to(self.x.dtype)
