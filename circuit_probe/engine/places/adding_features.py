"""`cp.with_features`: read each dictionary, and check that it belongs where it is put."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.options import RunOptions
from circuit_probe.engine.places.dictionary_folders import find_dictionary
from circuit_probe.engine.places.places import site_of
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.feature_sites import host_of_place
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError, check_choice, warn
from circuit_probe.inputs.prompts.batches import Batch
from circuit_probe.inputs.prompts.reference import bundled_reference
from circuit_probe.labels import Place, parse_place
from circuit_probe.models.adapters.selection import is_live
from circuit_probe.models.anatomy.read_weights import read_norm
from circuit_probe.models.anatomy.trial_run import differ
from circuit_probe.models.dictionaries.coders import EncodesAndDecodes, WeightsCoder
from circuit_probe.models.dictionaries.dictionary import Dictionary, ModelWithFeatures
from circuit_probe.models.dictionaries.hook_names import HookName, parse_hook
from circuit_probe.models.dictionaries.library_formats import (
    Described,
    describe_folder,
    describe_object,
)
from circuit_probe.models.dictionaries.readings import LEAST_EXPLAINED, Reading, Rows, choose
from circuit_probe.models.hooks.changes import Around, unwatched
from circuit_probe.models.hooks.module_io import Change, at_input, at_output
from circuit_probe.progress import track

DictionaryLike: TypeAlias = EncodesAndDecodes | torch.nn.Module | str | os.PathLike[str]
Tap: TypeAlias = Site | tuple[nn.Module, Callable[[Change], Around]]
"""A site, or a module with `at_input` or `at_output`."""

_KINDS = ("embed", "residual", "attention", "mixer", "mlp", "final")
"""The places that can have a dictionary, in the order in which a layer meets them."""
_MAX_TOKENS = 4096
"""Enough to measure the explained variance, and few enough that their features fit in memory."""
_GOOD_FIT = 0.5
"""Published dictionaries explain over this share of the variance. Misplaced ones seldom do."""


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
    change until they are edited.

    Where several tensors could be meant, such as the stream with or without its mean, a dictionary
    is tried on each. It is fed the one that it clearly explains best, or else it is refused.

    Args:
        model: A live model, or whatever `cp.load` takes.
        dictionaries: For each place, an SAE Lens or sparsify object, its saved folder or hub name,
            or any object with `encode` and `decode`. A place is the stream (`"L3"`, `"final"`) or
            what a sublayer writes (`"MLP3"`, `"ATTN3"`). A transcoder's place is its MLP.
        prompts: The text on which the explained variance is measured. The default is sixteen short
            passages, or random tokens for a model with no tokenizer.
        centre: Whether the dictionaries were trained on activations with each token's mean
            subtracted, as TransformerLens gives them. `None` finds out for each.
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
    batches, found = _batches(session, prompts), list(session.subject.dictionaries)
    given = list(zip(places, dictionaries.values(), strict=True))
    for place, each in track(given, "Checking dictionaries"):
        try:
            found.append(_Fitting(session, place, each).dictionary(batches, centre))
        except InputError as error:
            message = f"The dictionary for {place.label} cannot be used: {error}"
            raise type(error)(message) from error
    found.sort(key=lambda d: (host_of_place(session, d.place).layer, _KINDS.index(d.place.kind)))
    if isinstance(model, ModelWithFeatures):
        model = model.original
    return ModelWithFeatures(model if is_live(model) else session.adapter.model, tuple(found))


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


def _batches(session: Session, given: PromptsLike | None) -> list[Batch]:
    """The text of the check."""
    if given is None:
        # This text needs none of the tokens that a guessed tokenizer may lack.
        vocabulary = replace(session.vocabulary, guessed=False)
        prepend_bos = session.options.prepend_bos
        prompts = bundled_reference(vocabulary, session.n_ctx, prepend_bos=prepend_bos)
    else:
        prompts = session.own_prompts(given)
    found, n_tokens = [], 0
    for indices in session.plan(prompts):
        found.append(prompts.batch(indices, session.device))
        if (n_tokens := n_tokens + int(found[-1].mask[:, 1:].sum())) >= _MAX_TOKENS:
            break
    if n_tokens < 2:
        raise InputError("prompts must have a few tokens, on which to check the dictionaries.")
    return found


def _sample(session: Session, batches: list[Batch], taps: list[Tap]) -> dict[Tap, Rows]:
    """These activations, with a row for each token. A module must run before the last site."""
    parts: dict[Tap, list[Rows]] = {tap: [] for tap in taps}

    @unwatched()
    def keep(mask: Tensor, tap: Tap, x: Tensor) -> Tensor:
        # The first token's stream is often many times the size of any other's.
        rows = x.reshape(*mask.shape, -1)[:, 1:][mask[:, 1:].to(x.device)]
        parts[tap].append(rows.to(session.device))
        return x

    for batch in batches:
        kept = [(tap, partial(keep, batch.mask, tap)) for tap in parts]
        hooks = [(tap, hook) for tap, hook in kept if isinstance(tap, Site)]
        around = [(tap[0], tap[1](hook)) for tap, hook in kept if not isinstance(tap, Site)]
        session.run_bare(batch.tokens, hooks, around=around)
    return {tap: torch.cat(rows)[:_MAX_TOKENS] for tap, rows in parts.items()}


class _Fitting:
    """One dictionary, at the place that the user gave it."""

    def __init__(self, session: Session, place: Place, given: DictionaryLike) -> None:
        self.session, self.place = session, place
        self.host = host = host_of_place(session, place)
        wanted = Place(host.kind, host.layer)

        def belongs(name: str) -> bool:
            hook = parse_hook(name)
            near = hook is not None and host.layer - (hook.layer or 0) in (0, 1)
            return hook is not None and near and _place_of(session, hook, None)[0] == wanted

        if isinstance(given, str | os.PathLike):
            folder = find_dictionary(given, belongs)
            self.described, self.source = describe_folder(folder), str(given)
        else:
            self.described, self.source = describe_object(given), type(given).__name__
        self.hook, self.multiplier = parse_hook(self.described.hook), None
        if self.hook is not None or "hook_" in self.described.hook:
            self.multiplier = _check_hook(session, self.described, wanted)
        if self.described.is_transcoder and place.kind != "mlp":
            raise InputError('it is a transcoder, whose place is its MLP, such as "MLP3".')
        self.sublayer = session.stream.find(host.kind, host.layer) if session.has_stream else None
        self.is_unnamed = self.hook is None and isinstance(self.described.coder, WeightsCoder)
        """Whether it is a library's, with no word of where it was trained."""

    def dictionary(self, batches: list[Batch], centre: bool | None) -> Dictionary:
        layer, kinds = self.host.layer, ("residual", "attention", "mlp")
        nearby = [Place(kind, each) for kind in kinds for each in (layer - 1, layer, layer + 1)]
        found = self._best(batches, centre, nearby)
        if found.explained_variance >= _GOOD_FIT:
            return found
        poor = f"explains {found.explained_variance:.0%} of the variance there"
        if self.is_unnamed:  # It may belong to a distant layer.
            layers = range(self.session.n_layers + 1)
            self._best(batches, centre, [Place(self.host.kind, each) for each in layers])
            if found.explained_variance < LEAST_EXPLAINED:
                raise InputError(f"it {poor}, so it may be for another tensor. {self._advice()}")
        warn(
            f"The dictionary for {self.place.label} {poor}, so its features say little of what "
            "the model does. It may be for another place or model. If it was trained on other "
            "text, pass some of that as prompts."
        )
        return found

    def _best(self, batches: list[Batch], centre: bool | None, rivals: list[Place]) -> Dictionary:
        """Try each reading. One that names no place is tried at the `rivals` too."""
        host, sublayer, coder = self.host, self.sublayer, self.described.coder
        others = self._sites(rivals) if isinstance(coder, WeightsCoder) else []
        if Site("mlp", host.layer) in (host, *others):
            others.append(Site("mlp_input", host.layer))
        taps: list[Tap | None] = [host, self._behind(), *others]
        if sublayer is not None:
            taps.append(Site("residual", host.layer + 1))  # So that its modules run to their ends.
        if sublayer is not None and sublayer.norm and host.kind == "mlp":
            taps.append((sublayer.norm.module, at_input))
        self.sample = _sample(self.session, batches, [tap for tap in taps if tap is not None])
        width = self.sample[host].shape[1]
        if isinstance(coder, WeightsCoder) and set(coder.widths) != {width}:
            raise InputError(
                f"it is {next(each for each in coder.widths if each != width):,} wide, but "
                f"{self.place.label} of {self.session.name} is {width:,} wide. Was it trained on "
                "another model?"
            )
        readings = [each for output in self._outputs() for each in self._inputs(output)]
        for site in others if self.is_unnamed and not self.described.is_transcoder else ():
            x, name = self.sample[site], f"at the {site}"
            plain = Dictionary(self.place, coder)
            readings.append(Reading(plain, x, x, name, expected=False, usable=False))
        readings = [each for reading in readings for each in self._centrings(reading, centre)]
        return choose(readings, self._advice())

    def _behind(self) -> Tap | None:
        """What a module gave, before positions, a norm or a multiplier made it this place."""
        if self.sublayer is None:
            return (self.session.anatomy.embed, at_output) if self.host.layer == 0 else None
        writer = self.sublayer.writer
        is_norm = all(weight.ndim < 2 for weight in writer.parameters()) and self.sublayer.readers
        return writer, at_input if is_norm else at_output

    def _sites(self, places: list[Place]) -> list[Site]:
        """The sites of those that the model has, but for its own."""
        found, last = [], Place("residual", self.session.n_layers)
        for place in (each for each in places if each.layer != -1):
            with suppress(InputError):
                found.append(site_of(self.session, Place("final") if place == last else place))
        return [site for site in found if site != self.host]

    def _outputs(self) -> Iterator[Reading]:
        """Each tensor that it may have been trained to give."""
        target = self.sample[self.host]
        dictionary = Dictionary(self.place, self.described.coder, source=self.source)
        plain = Reading(dictionary, target, target, f"at {self.place.label}")
        yield plain.using(multiplier=self.multiplier or 1.0)
        tap = self._behind()
        if self.multiplier is None and tap and self.sample[tap].shape == target.shape:
            hook = parse_hook(self.described.output_hook) or self.hook
            behind, part = self.sample[tap], hook.part if hook else ""
            is_open = self.is_unnamed or part.endswith((".hook_out", "hook_embed"))
            multiplier = _multiple(target, behind)
            if multiplier is None and (is_open or (self.sublayer and "hook_" not in part)):
                how = "before a norm" if self.sublayer else "before positions are added"
                yield plain.varied(how, expected=is_open, usable=False, x=behind, target=behind)
            elif multiplier not in (None, 1):
                scaled = plain.using(multiplier=multiplier)
                yield scaled.varied("before the model's multiplier", expected=is_open)

    def _inputs(self, output: Reading) -> Iterator[Reading]:
        """Each tensor that it may encode, to give that."""
        described, sample, coder = self.described, self.sample, self.described.coder
        if not described.is_transcoder:
            yield output
        if described.is_transcoder is False:
            return
        if self.host.kind != "mlp":
            earlier = Site("residual", self.host.layer - 1)
            if self.host.kind == "residual" and earlier in sample:
                how = "as a transcoder of the whole layer"
                yield output.varied(how, expected=False, usable=False, x=sample[earlier])
            return
        normed = sample[Site("mlp_input", self.host.layer)]
        plain = output.using(is_transcoder=True).varied("as a transcoder", expected=True, x=normed)
        yield plain
        if isinstance(coder, WeightsCoder) and "b_in" in coder.weights:
            weights = {name: weight for name, weight in coder.weights.items() if name != "b_in"}
            unbiased = plain.using(coder=replace(coder, weights=weights))
            yield unbiased.varied("that subtracts no bias", expected=True)
        if self.sublayer is None or (part := self.sublayer.norm) is None:
            return
        norm, is_lens = read_norm(self.session.trial, part), self.hook and not self.hook.is_module
        # TransformerLens may have moved the gain into the MLP's weights.
        undone = plain.using(undone_norm=(norm.gain, norm.bias))
        yield undone.varied("that reads before the norm's gain", expected=bool(is_lens))
        is_open, x = described.hook.endswith("hook_mlp_in"), sample[part.module, at_input]
        yield plain.varied("that reads before the norm", expected=is_open, usable=False, x=x)

    def _centrings(self, plain: Reading, centre: bool | None) -> list[Reading]:
        """TransformerLens centres only models with LayerNorm, to which it makes no difference."""
        session, stated = self.session, self.described.centred
        if centre is not None:
            return [plain.using(centred=centre)]
        centres = session.has_stream and read_norm(session.trial, session.stream.final_norm).centres
        if not centres or (not stated and plain.keeps_means):
            return [plain]
        plain = replace(plain, ignores_means=True)
        centred = plain.using(centred=True).varied("with centring", expected=stated is not False)
        return [centred] if stated else [plain, centred]

    def _advice(self) -> str:
        described = self.described
        ways = ["Pass text like its training data as prompts"]
        if self.is_unnamed:
            ways.append("give it in a folder that is named for its module, such as layers.3.mlp")
        if described.is_transcoder is None and self.host.kind == "mlp":
            saved = 'put "transcode": true or false in its cfg.json'
            is_saved = isinstance(described.coder, WeightsCoder)
            ways.append(saved if is_saved else "set its is_transcoder to True or False")
        if described.centred is None:
            ways.append("pass centre=True or centre=False")
        return ", or ".join(ways) + "."


def _check_hook(session: Session, described: Described, wanted: Place) -> float | None:
    """Refuse one that was trained elsewhere. Gives the multiplier, where a module settles it."""
    hook, output = parse_hook(described.hook), described.output_hook
    transcoder = bool(described.is_transcoder)
    place, multiplier = _place_of(session, hook, transcoder) if hook else (None, None)
    if output and ((given := parse_hook(output)) is None or given.usual_place() != place):
        place = None
    if place is None:
        raise InputError(
            f"it was trained on {described.hook}{f' to give {output}' if output else ''}, which in "
            f"{session.name} is not a place. A dictionary must describe the stream between layers, "
            "with any positions; or what a sublayer writes, after any norm of its own. A "
            "transcoder must read its own MLP's input, after the norm."
        )
    if place != wanted:
        label = "final" if place == Place("residual", session.n_layers) else place.label
        raise InputError(f'it was trained on {described.hook}, which is the place "{label}".')
    return multiplier


def _place_of(
    session: Session, hook: HookName, transcoder: bool | None
) -> tuple[Place | None, float | None]:
    """The place that a hook names. For a module, also how many times its output the place is."""
    usual = hook.usual_place(transcoder is not False)
    module, sites = session.anatomy.embed, [Site("residual", 0)]
    if hook.layer is not None:
        if not (hook.is_module and hook.part and hook.layer < session.n_layers):
            return usual, None
        try:
            module = session.anatomy.blocks[hook.layer].get_submodule(hook.part)
        except AttributeError:  # The model is in another library's form.
            return usual, None
        sites = [
            Site(each.kind, each.layer)
            for each in session.stream.sublayers
            if each.layer == hook.layer and (not transcoder or module in each.readers)
        ]
        sites.append(Site("residual", hook.layer + 1))
    tokens, output = session.trial.tokens, (module, at_output)
    batch = Batch(tokens, torch.ones_like(tokens).bool(), torch.arange(len(tokens)))
    try:
        sample = _sample(session, [batch], [output, *sites])
    except (RuntimeError, ValueError, AssertionError):  # It gives no vector for each token.
        return None, None
    for site in sites:
        if multiplier := _multiple(sample[site], sample[output]):
            return Place(site.kind, site.layer), multiplier if hook.is_module else None
    return None, None


def _multiple(found: Rows, base: Rows) -> float | None:
    """How many times `base` is `found`, if it is a multiple."""
    if found.shape != base.shape:
        return None
    factor = float((found * base).sum() / base.square().sum()) if differ(found, base, 1e-5) else 1.0
    return None if math.isnan(factor) or differ(factor * base, found, 1e-4) else factor
