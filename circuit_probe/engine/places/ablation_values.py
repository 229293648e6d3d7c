"""What an ablated activation is replaced by: zeros, its mean, or another prompt's."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Literal, TypeAlias, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.open_blocks import CurrentRows, edits_must_reach
from circuit_probe.engine.row_positions import PromptRows, RowPositions
from circuit_probe.engine.runs.edits import Activation, SiteEdit, as_hooks
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Hooks, Site
from circuit_probe.errors import InputError, check_choice
from circuit_probe.inputs.prompts.batches import Batch, Ids, Prompts
from circuit_probe.inputs.prompts.reference import bundled_reference
from circuit_probe.labels import Head, HeadsLike, by_layer
from circuit_probe.models.hooks.attention_hooks import Hook

AblationMethod: TypeAlias = Literal["mean", "resample", "zero"]
Slices = Mapping[Site, list[int] | None]
"""What to ablate: by site, its heads or neurons, or `None` for all of it."""
Replacement = Callable[[Site, list[int] | None, Activation, CurrentRows], Tensor]
"""From a site, some of its units and their present values, to the values that replace them."""


def reference_prompts(session: Session, reference: PromptsLike | None) -> Prompts:
    """The user's text; or else the bundled text, or random tokens if there is no tokenizer."""
    if reference is not None:
        return Prompts(session.own_prompts(reference).ids, settings={"reference": "given text"})
    prepend_bos, seed = session.options.prepend_bos, session.options.seed
    return bundled_reference(session.vocabulary, session.n_ctx, prepend_bos=prepend_bos, seed=seed)


def check_method(method: str) -> None:
    check_choice("method", method, get_args(AblationMethod))


def head_slices(heads: Sequence[Head]) -> dict[Site, list[int] | None]:
    """A head is ablated at its pattern times its values, which needs no residual stream."""
    return {Site("z", layer): units for layer, units in by_layer(heads).items()}


def ablation_edits(slices: Slices, replacement: Replacement, rows: CurrentRows) -> list[SiteEdit]:
    def edit(site: Site, units: list[int] | None) -> SiteEdit:
        return SiteEdit(site, lambda old: replacement(site, units, old, rows), units)

    return [edit(site, units) for site, units in slices.items()]


def head_edits(heads: Sequence[Head], replacement: Replacement, batch: Batch) -> list[SiteEdit]:
    """For one of our own runs of this batch."""
    rows = RowPositions.of_batch(batch.tokens, batch.mask)
    return ablation_edits(head_slices(heads), replacement, lambda: rows)


def ablation(
    heads: Sequence[Head], replacement: Replacement, batch: Batch
) -> list[tuple[Site, Hook]]:
    """`head_edits`, as hooks."""
    return as_hooks(head_edits(heads, replacement, batch))


def prepare(session: Session, method: str, slices: Slices, reference: Prompts) -> Replacement:
    """Run the reference prompts, and keep what the method needs of them."""
    check_method(method)
    if method == "zero":
        return zeros
    collector: Means | Samples
    if method == "mean":
        collector = Means(slices, session.vocabulary.bos_id)
    else:
        collector = Samples(slices, reference, session.options.seed)
    with edits_must_reach(None):
        for batch in session.batches(reference, "Running the reference"):
            session.run(batch.tokens, collector.hooks(batch))
    return collector.replace


def ablator(
    session: Session,
    heads: HeadsLike | None,
    method: str,
    reference: PromptsLike | None,
    prompts: Prompts,
) -> tuple[Callable[[Batch], Hooks] | None, dict[str, object]]:
    """For an option `ablate=`: each batch's hooks, or `None` with no heads; and the settings."""
    check_method(method)
    if heads is None:
        if reference is not None or method != "mean":
            raise InputError("method and reference describe an ablation. Name its heads in ablate.")
        return None, {}
    chosen = session.heads(heads)
    source = prompts if reference is None else session.own_prompts(reference)
    hooks = partial(ablation, chosen, prepare(session, method, head_slices(chosen), source))
    labels = [head.label for head in chosen]
    return hooks, {"ablate": labels, "method": method, "seed": session.options.seed}


def zeros(site: Site, units: list[int] | None, old: Activation, rows: CurrentRows) -> Tensor:
    return old.new_zeros(())


class Means:
    """Sites' means over the real tokens of some batches. Every reference mean is one of these.

    Each of the first `apart` positions has a mean of its own, and all later ones share the last.
    A first token that is `bos_id` is left out.
    """

    def __init__(self, sites: Collection[Site], bos_id: int | None = None, apart: int = 0) -> None:
        self._sites, self._bos_id, self._apart = sites, bos_id, apart
        self.counts: Int[Tensor, "slot"] = torch.zeros(apart + 1, dtype=torch.long)
        self._sums: dict[Site, Float[Tensor, "slot ..."]] = {}

    def hooks(self, batch: Batch) -> list[tuple[Site, Hook]]:
        """For one run of this batch."""
        counted = batch.mask.clone()
        if self._bos_id is not None:
            counted[:, 0] &= batch.tokens[:, 0] != self._bos_id
        slots = torch.arange(counted.shape[1]).clamp(max=self._apart)
        self.counts.index_add_(0, slots, counted.sum(0).cpu())

        def add(site: Site, x: Activation) -> None:
            real = counted.to(x.device)[(..., *[None] * (x.ndim - 2))]
            wide = torch.promote_types(x.dtype, torch.float32)
            by_position = x.detach().masked_fill(~real, 0).sum(0, dtype=wide).cpu().double()
            if site not in self._sums:
                self._sums[site] = by_position.new_zeros(len(self.counts), *x.shape[2:])
            self._sums[site].index_add_(0, slots, by_position)

        return [(site, partial(add, site)) for site in self._sites]

    def __getitem__(self, site: Site) -> Float[Tensor, "slot ..."]:
        """In float64, on the CPU. A slot that no token fell in is zero."""
        sums = self._sums[site]
        return sums / self.counts.clamp(min=1)[(..., *[None] * (sums.ndim - 1))]

    def replace(
        self, site: Site, units: list[int] | None, old: Activation, rows: CurrentRows
    ) -> Tensor:
        """A `Replacement`, by the shared mean."""
        if not self.counts[-1]:
            raise InputError("The reference has no token after BOS, so there is no mean.")
        mean = self[site][-1]
        return (mean if units is None else mean[units]).to(old.dtype)


class Samples:
    """A donor prompt's activation at the same position. A shorter donor's activations repeat.

    The donor is drawn from the seed and the prompt's own tokens, so neither batching nor the tokens
    that are generated change it, and it is never the prompt itself.
    """

    def __init__(self, slices: Slices, reference: Prompts, seed: int) -> None:
        self._slices, self._seed = slices, seed
        index_of = {_fingerprint(ids): index for index, ids in enumerate(reference.ids)}
        self._donors = [index_of[name] for name in sorted(index_of)]
        self._rank = {name: rank for rank, name in enumerate(sorted(index_of))}
        self._latest: list[int] = []
        self._kept: dict[tuple[Site, int], Float[Tensor, "pos unit ..."]] = {}

    def hooks(self, batch: Batch) -> list[tuple[Site, Hook]]:
        def keep(site: Site, x: Activation) -> None:
            units, lengths = self._slices[site], batch.mask.sum(1).tolist()
            chosen = (x.clone() if units is None else x[:, :, units]).cpu()
            for row, index in enumerate(batch.prompt_index.tolist()):
                self._kept[site, index] = chosen[row, : lengths[row]]

        return [(site, partial(keep, site)) for site in self._slices]

    def replace(
        self, site: Site, units: list[int] | None, old: Activation, rows: CurrentRows
    ) -> Tensor:
        this_pass = rows()
        prompt, positions = this_pass.known_prompt, this_pass.of(old.shape[1]).clamp(min=0).cpu()
        if prompt is not None:
            self._latest = prompt.once(self, partial(self._draw, prompt))
        elif len(self._latest) != len(old):  # A cache of unknown origin keeps the latest donors.
            new = this_pass.real[:, -this_pass.n_new :]
            self._latest = self._draw(PromptRows(new, this_pass.tokens))
        donors = self._latest
        found = []
        for donor, at in zip(donors, positions, strict=True):
            kept = self._kept[site, donor]
            found.append(kept[_wrapped(at, len(kept))])
        stored = self._slices[site]
        if units is None or stored is None:
            return torch.stack(found)
        return torch.stack(found)[:, :, [stored.index(unit) for unit in units]]

    def _draw(self, prompt: PromptRows) -> list[int]:
        if prompt.tokens is None:  # Rows of embeddings are told apart by their number alone.
            return [
                self._donor(np.full(n, row)) for row, n in enumerate(prompt.real.sum(1).tolist())
            ]
        return [self._donor(ids) for ids in prompt.ids()]

    def _donor(self, ids: Ids) -> int:
        name = _fingerprint(ids)
        own = self._rank.get(name)
        choices = len(self._donors) - (own is not None)
        if not choices:
            raise InputError("Resampling needs a prompt other than the one being run. Add some.")
        rank = np.random.RandomState([self._seed % 2**32, zlib.crc32(name)]).randint(choices)
        return self._donors[rank + (own is not None and rank >= own)]


def _fingerprint(ids: Ids) -> bytes:
    # Our own batches pad with zeros, and give the model no mask to say so.
    return np.trim_zeros(ids.astype("<i8"), "b").tobytes()


def _wrapped(positions: Int[Tensor, "pos"], length: int) -> Int[Tensor, "pos"]:
    """Positions past the donor's end go round again, leaving out its first."""
    again = (positions - 1) % (length - 1) + 1 if length > 1 else positions * 0
    return torch.where(positions < length, positions, again)
