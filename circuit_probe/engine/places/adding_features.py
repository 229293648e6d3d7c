"""`cp.with_features`: read each dictionary, and check that it belongs where it is put."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.options import RunOptions
from circuit_probe.engine.places.dictionary_folders import find_dictionary
from circuit_probe.engine.places.places import site_of
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.feature_sites import host_of_place
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import InputError, check_choice, first_line, warn
from circuit_probe.inputs.prompts.encoding import read_prompts
from circuit_probe.labels import Place, parse_place
from circuit_probe.models.adapters.selection import is_live
from circuit_probe.models.anatomy.read_weights import read_norm
from circuit_probe.models.dictionaries.coders import EncodesAndDecodes, WeightsCoder
from circuit_probe.models.dictionaries.dictionary import Dictionary, ModelWithFeatures
from circuit_probe.models.dictionaries.library_formats import (
    Described,
    describe_folder,
    describe_object,
)

DictionaryLike: TypeAlias = EncodesAndDecodes | torch.nn.Module | str | os.PathLike[str]
Rows: TypeAlias = Float[Tensor, "token width"]

_KINDS = ("embed", "residual", "attention", "mixer", "mlp", "final")
"""The places that can have a dictionary, in the order in which a layer meets them."""
_MIN_EXPLAINED = 0.5
"""Published dictionaries explain over this share of the variance. Misplaced ones seldom do."""
_MAX_TOKENS = 4096
"""Enough to measure that share, and few enough that their features fit in memory."""
_ROUNDING = 0.02
"""How far a token's features may move with the size of the batch, in half precision."""
_RANDOM_SHAPE = (8, 32)
"""The prompts and tokens of the check, for a model with no tokenizer."""
_SAMPLE_TEXTS = [
    "The river rose for three days in March, and by Friday the council had closed both bridges. "
    "Most of the 400 families who live below the old mill were moved to a school on the hill.",
    "She put down her cup and looked at him. \"I don't think that's what happened,\" she said. "
    '"You were late, the shop was shut, and nobody had told you why."',
    "Plants use light to make sugar from water and carbon dioxide. The rate depends on the "
    "temperature, so growers keep their greenhouses warm at night and test the soil each week.",
    'def read_lines(path, limit=None):\n    """Return the lines of a file."""\n    with '
    "open(path) as file:\n        lines = [line.strip() for line in file]\n"
    "    return lines[:limit]",
]


@analysis
def with_features(
    model: Model,
    dictionaries: Mapping[str, DictionaryLike],
    prompts: PromptsLike | None = None,
    *,
    centre: bool | None = None,
    **options: Unpack[RunOptions],
) -> ModelWithFeatures:
    """Make the features of sparse autoencoders and transcoders places of a model.

    A dictionary at `"L3"` adds the places `"L3.F17"` for a feature, `"L3.F"` for all of them, and
    `"L3.error"` for what they leave out. They work wherever neurons do. The model's output does not
    change until they are edited. One that explains under half of the variance gets a warning.

    Args:
        model: A live model, or whatever `cp.load` takes.
        dictionaries: For each place, an SAE Lens or sparsify object, its saved folder or hub name,
            or any object with `encode` and `decode`. A place is the stream (`"L3"`, `"final"`) or
            what a sublayer writes (`"MLP3"`, `"ATTN3"`). A transcoder's place is its MLP.
        prompts: The text on which the explained variance is measured. The default is four short
            passages, or random tokens for a model with no tokenizer.
        centre: Whether the dictionaries were trained on activations with each token's mean
            subtracted, as TransformerLens gives them. `None` follows each one's config.
        **options: `prepend_bos`, `truncate`, `tokenizer`, `batch_size` and `dtype`, for that check.

    Returns:
        An object to pass as `model` to any call. Printing it lists the dictionaries.

    Example:
        >>> from types import SimpleNamespace
        >>> axes = SimpleNamespace(encode=lambda x: x, decode=lambda features: features)
        >>> cp.with_features("wired-2l", {"L1": axes})
        AttentionOnlyTransformer with features
          L1.F: 176 features of a sparse autoencoder, which explain 100% of the variance
    """
    check_choice("centre", centre, (True, False, None))
    if not isinstance(dictionaries, Mapping) or not dictionaries:
        raise InputError(
            'dictionaries must give a place for each dictionary, as in {"L3": sae, "MLP0": '
            "transcoder}."
        )
    session = open_session(model, **options)
    places = _places(session, list(dictionaries))
    described = {}
    for place, given in zip(places, dictionaries.values(), strict=True):
        with _naming(place):
            described[place] = _read(session, place, given)
    sample = _sample(session, places, prompts)
    found = list(session.subject.dictionaries)
    for place, each in described.items():
        with _naming(place):
            found.append(_fitted(session, place, each, sample, centre))
    found.sort(key=lambda d: (host_of_place(session, d.place).layer, _KINDS.index(d.place.kind)))
    if isinstance(model, ModelWithFeatures):
        model = model.original
    return ModelWithFeatures(model if is_live(model) else session.adapter.model, tuple(found))


@contextmanager
def _naming(place: Place) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"The dictionary for {place.label} cannot be used: {error}") from error


def _places(session: Session, labels: list[str]) -> list[Place]:
    places = [parse_place(label) for label in labels]
    hosts = {host_of_place(session, each.place) for each in session.subject.dictionaries}
    for place in places:
        if place.kind not in _KINDS:
            raise InputError(
                f'{place.label} cannot have a dictionary. Its place is the stream, such as "L3" or '
                '"final", or what a sublayer writes, such as "MLP3" or "ATTN3".'
            )
        if (host := site_of(session, place)) in hosts:
            raise InputError(f"{place.label} has two dictionaries, but a place can have only one.")
        hosts.add(host)
    return places


def _read(session: Session, place: Place, given: DictionaryLike) -> Described:
    host = host_of_place(session, place)
    wanted = Place(host.kind, host.layer)
    if isinstance(given, str | os.PathLike):
        described = replace(describe_folder(find_dictionary(given, wanted)), source=str(given))
    else:
        described = replace(describe_object(given), source=type(given).__name__)
    if (trained_at := described.trained_at) not in (None, wanted):
        assert trained_at is not None
        label = "final" if trained_at == Place("residual", session.n_layers) else trained_at.label
        raise InputError(f'it was trained on {described.hook}, which is the place "{label}".')
    if described.is_transcoder and place.kind != "mlp":
        raise InputError('it is a transcoder, whose place is its MLP, such as "MLP3".')
    return described


def _default_prompts(session: Session) -> PromptsLike:
    vocabulary = session.vocabulary
    if vocabulary.tokenizer is None or vocabulary.guessed:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(session.d_vocab, _RANDOM_SHAPE, generator=generator)[
            :, : session.n_ctx
        ]
    bos = session.options.prepend_bos
    texts = read_prompts(_SAMPLE_TEXTS, vocabulary, None, prepend_bos=bos, truncate=False)
    return [ids[: session.n_ctx].tolist() for ids in texts.ids]


def _sample(session: Session, places: list[Place], given: PromptsLike | None) -> dict[Site, Rows]:
    """What each place holds, and each MLP reads, on some text."""
    prompts = session.own_prompts(_default_prompts(session) if given is None else given)
    sites = [host_of_place(session, place) for place in places]
    sites += [Site("mlp_input", site.layer) for site in sites if site.kind == "mlp"]
    parts: dict[Site, list[Rows]] = {site: [] for site in sites}
    n_tokens = 0
    for indices in session.plan(prompts):
        batch, recording = prompts.batch(indices, session.device), Recording()
        session.run_bare(batch.tokens, recording.hooks(sites))
        for site, x in recording.items():
            # The first token's stream is often many times the size of any other's.
            parts[site].append(x[:, 1:][batch.mask[:, 1:].to(x.device)])
        if (n_tokens := n_tokens + len(parts[sites[0]][-1])) >= _MAX_TOKENS:
            break
    if n_tokens < 2:
        raise InputError("prompts must have a few tokens, on which to check the dictionaries.")
    return {site: torch.cat(rows)[:_MAX_TOKENS] for site, rows in parts.items()}


def _fitted(
    session: Session,
    place: Place,
    described: Described,
    sample: dict[Site, Rows],
    centre: bool | None,
) -> Dictionary:
    """Where its config leaves open what it reads, the reading that explains the most is right."""
    host = host_of_place(session, place)
    target, coder = sample[host], described.coder
    if isinstance(coder, WeightsCoder) and set(coder.widths) != {target.shape[1]}:
        width = next(each for each in coder.widths if each != target.shape[1])
        raise InputError(
            f"it is {width:,} wide, but {place.label} of {session.name} is {target.shape[1]:,} "
            "wide. Was it trained on another model?"
        )
    if centre is None:
        # TransformerLens centres only models with LayerNorm, to which it makes no difference.
        centre = described.centred and read_norm(session.trial, session.stream.final_norm).centres
    plain = Dictionary(place, coder, centred=centre, source=described.source)
    readings = [] if described.is_transcoder else [plain]
    if place.kind == "mlp" and described.is_transcoder is not False:
        readings.append(replace(plain, is_transcoder=True))
    if described.is_transcoder and described.may_read_before_gain:
        sublayer = session.stream.find("mlp", host.layer)
        norm = read_norm(session.trial, sublayer.norm if sublayer else None)
        if norm.gain is not None and norm.bias is not None:
            readings.insert(0, replace(readings[0], undone_norm=(norm.gain, norm.bias)))

    def measured(reading: Dictionary) -> Dictionary:
        x = sample[Site("mlp_input", host.layer)] if reading.is_transcoder else target
        return _measured(reading, x.to(target.device), target)

    best = max(map(measured, readings), key=lambda reading: reading.explained_variance)
    if not best.explained_variance >= _MIN_EXPLAINED:
        other = measured(replace(best, centred=not centre)).explained_variance
        advice = (
            f"With centre={not centre} it explains {other:.0%}."
            if other >= _MIN_EXPLAINED
            else "It may be for another place or model. If it was trained on other text, pass some "
            "of that as prompts."
        )
        warn(
            f"The dictionary for {place.label} explains {best.explained_variance:.0%} of the "
            f"variance there, so its features say little of what the model does. {advice}"
        )
    return best


def _measured(dictionary: Dictionary, x: Rows, target: Rows) -> Dictionary:
    """Run it, and fill in its number of features and the share of the variance that it explains."""
    try:
        features = dictionary.encode(x)
        alone = torch.cat([dictionary.encode(x[:1]), dictionary.encode(x[-1:])])
        dictionary.change(features[:1], features[:1], x[:1])
        output = dictionary.decode(features, x)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(
            f"it failed on rows that are {x.shape[1]:,} wide, as that place is: {first_line(error)}"
        ) from error
    if output.shape != target.shape:
        raise InputError(
            f"its decode gives rows that are {output.shape[1]:,} wide, but that place is "
            f"{target.shape[1]:,} wide."
        )
    if not output.isfinite().all():
        raise InputError("it gives NaN or infinite numbers.")
    together = features[[0, -1]]
    if not isinstance(dictionary.coder, WeightsCoder) and (
        (alone - together).norm() > _ROUNDING * together.norm()
    ):
        raise InputError(
            "a token's features depend on the other tokens in the batch, or on chance. Put it in "
            "eval mode; or if it is a BatchTopK, give the folder from its save_inference_model."
        )
    unexplained, spread = target - output, target - target.mean(0)
    if dictionary.centred:
        unexplained, spread = (each - each.mean(1, keepdim=True) for each in (unexplained, spread))
    explained = 1 - float(unexplained.square().sum() / spread.square().sum())
    return replace(dictionary, n_features=features.shape[1], explained_variance=explained)
