"""The activations that `cp.patch` tries in one model, for each choice of `site` and `only`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

import numpy as np
import pandas as pd

from circuit_probe.analyses.patching.nodes import unknown
from circuit_probe.engine.places.places import locate, site_of
from circuit_probe.engine.runs.feature_sites import feature_places
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError, UnsupportedModelError, is_integer, nearest
from circuit_probe.inputs.files.user_tables import read_user_table
from circuit_probe.labels import Place, PlaceLike, as_place, one_or_many

SiteName = Literal[
    "residual",
    "attention",
    "mlp",
    "mixer",
    "head",
    "query",
    "key",
    "value",
    "pattern",
    "neuron",
    "feature",
]
ALL_SITES: tuple[SiteName, ...] = get_args(SiteName)
SITES = tuple(name for name in ALL_SITES if name != "feature")
"""Those of the model itself. Features need a dictionary."""
OF_HEADS = ("head", "query", "key", "value", "pattern")
OnlyLike: TypeAlias = PlaceLike | int | Iterable[PlaceLike | int] | pd.DataFrame | os.PathLike[str]
"""Labels or layer numbers; or a table of them, or its file."""

_TABLE_FILES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")


@dataclass
class PatchSite:
    """One layer's activation, and the parts of it that are patched one at a time."""

    site: Site
    whole: Place
    units: list[int] | None = None
    """Heads, neurons or features. `None` is one patch of the whole activation."""

    def __len__(self) -> int:
        return 1 if self.units is None else len(self.units)

    @property
    def unit_column(self) -> Sequence[int | None]:
        return self.units or [None]

    @property
    def places(self) -> list[str]:
        """Each patch's label."""
        if self.units is None:
            return [self.whole.label]
        # One label is made and filled in, since a layer can have a million features.
        before, _, after = replace(self.whole, unit=-1).label.partition("-1")
        return [f"{before}{unit}{after}" for unit in self.units]

    def named_by(self, place: Place) -> list[int] | None:
        """Which of its patches a place names, counted from 0. `None` if it names none."""
        # A head names its key, an MLP its neurons, and a dictionary's place its features.
        node = {"neuron": "mlp", **dict.fromkeys(OF_HEADS, "head")}.get(self.whole.kind, "")
        holders = (self.whole, Place(node, self.whole.layer))
        if place == self.whole.of:
            place = self.whole
        elif replace(place, unit=None) not in holders:
            return None
        if place.unit is None:
            return list(range(len(self)))
        return [place.unit] if place.unit < len(self) else None


def patch_sites(session: Session, kind: str, only: object = None) -> list[PatchSite]:
    """The sites of one kind, cut down to those that `only` names."""
    found = _everywhere(session, kind)
    if not found and kind == "neuron":
        raise InputError(f"{session.name} has no neurons, since it has no MLPs. Look at its heads.")
    if not found:
        raise InputError(f"{session.name} has no {kind} to patch. Choose another site.")
    return found if only is None else narrowed(session, found, kind, read_only(only))


def narrowed(session: Session, found: list[PatchSite], kind: str, only: object) -> list[PatchSite]:
    kept: list[set[int]] = [set() for _ in found]
    for name in dict.fromkeys(_names(only, kind)):
        place = as_place(name)
        if is_integer(name):
            named = [list(range(len(x))) if x.site.layer == name else None for x in found]
        else:
            named = [each.named_by(place) if place else None for each in found]
        if not any(named):
            layer = [x for x in found if place and place.unit and x.site.layer == place.layer]
            known = [label for each in layer or found for label in each.places]
            error = unknown(session.name, f"node for site={kind!r} named", name, known)
            if place and place.kind != kind and place.kind in ALL_SITES:
                raise InputError(f"{error} For {place.label}, pass site={place.kind!r}.")
            raise error
        for indices, more in zip(kept, named, strict=True):
            indices.update(more or ())
    if not any(kept):
        raise InputError("only is empty. Name at least one node, or leave it out.")
    return [
        replace(each, units=each.units and sorted(indices))
        for each, indices in zip(found, kept, strict=True)
        if indices
    ]


def read_only(only: object) -> object:
    """If `only` is a file, its table; and if it is one row of a table, a table of that."""
    if isinstance(only, os.PathLike) or (
        isinstance(only, str) and only.lower().endswith(_TABLE_FILES)
    ):
        return read_user_table(only, key_columns=("place", "label"))
    if isinstance(only, tuple) and "label" in getattr(only, "_fields", ()):
        return pd.DataFrame([only])
    return only.to_frame().T if isinstance(only, pd.Series) and "label" in only.index else only


def _names(only: object, kind: str) -> Iterator[object]:
    if isinstance(only, Mapping) and any(np.isscalar(x) and not x for x in only.values()):
        raise InputError("only is a dict, whose values would be ignored. Pass a list of labels.")
    if not isinstance(only, pd.DataFrame):
        # Two integers are a head in a tuple, but two layers in a list or an array.
        several = getattr(only, "tolist", lambda: only)()
        several = several if isinstance(several, list) else one_or_many(several)
        yield from (tuple(x) if isinstance(x, list) else x for x in several)
    elif kind == "neuron" and {"layer", "neuron"} <= set(only):
        rows = zip(only["layer"], only["neuron"], strict=True)
        yield from (f"L{layer}N{neuron}" for layer, neuron in rows)
    elif "place" in only or "label" in only:  # Tables that were stored earlier have a `place`.
        yield from (_holder(x, kind) for x in only["place" if "place" in only else "label"])
    else:
        raise InputError(
            "A table given as only needs the column label, as cp.patch's own tables have."
            + nearest("label", only.columns)
        )


def _holder(label: object, kind: str) -> object:
    """A table of keys also chooses among heads or values, and one of neurons among MLPs."""
    place = as_place(label)
    if place and place.kind in OF_HEADS and kind in OF_HEADS:
        return replace(place, kind="head").label
    is_part = place is not None and (place.kind, kind) == ("neuron", "mlp")
    return Place("mlp", place.layer).label if place and is_part else label


def _everywhere(session: Session, kind: str) -> list[PatchSite]:
    if kind == "feature":
        return list(_features(session))
    if kind in OF_HEADS:
        heads = list(range(session.n_heads))
        if kind == "pattern":  # A pattern has no label of its own, and takes its head's.
            return [PatchSite(Site(kind, i), Place("head", i), heads) for i in session.layers(None)]
        places = [Place(kind, layer) for layer in session.layers(None)]
        return [PatchSite(site_of(session, place), place, heads) for place in places]
    sublayers = session.stream.sublayers
    if kind == "residual":
        return [PatchSite(Site(kind, i), Place(kind, i)) for i in range(session.n_layers)]
    if kind != "neuron":
        layers = [each.layer for each in sublayers if each.kind == kind]
        return [PatchSite(Site(kind, i), Place(kind, i)) for i in layers]
    mlps = [s for s in sublayers if s.kind == "mlp" and s.neurons is not None]
    if not mlps and any(s.kind == "mlp" for s in sublayers):
        raise UnsupportedModelError(
            f"The MLPs of {session.name} have no one layer of neurons, as in a mixture of experts. "
            'Use site="mlp".'
        )
    located = locate(session, [Place(kind, mlp.layer) for mlp in mlps])
    return [PatchSite(each.site, each.place, list(range(each.width))) for each in located]


def _features(session: Session) -> Iterator[PatchSite]:
    """Each dictionary's features, and then its error: the part that they leave unexplained."""
    if not (places := feature_places(session)):
        raise InputError(
            f"{session.name} has no dictionary, so it has no features. Pass "
            "cp.with_features(model, dictionaries) as the model."
        )
    for features in locate(session, places):
        error = replace(features.place, kind="error")
        yield PatchSite(features.site, features.place, list(range(features.width)))
        yield PatchSite(site_of(session, error), error)
