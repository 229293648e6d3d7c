"""What each patch does to each pair's metric in one batch: exactly, or by a gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.patch_sites import PatchSite
from circuit_probe.engine.runs.edited_runs import Variant
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError
from circuit_probe.progress import Bar

Spans = Bool[Tensor, "span row pos"]
"""The tokens that are patched together: all of them, or one position's."""
MetricChanges = Float[Tensor, "unit span pair"]
"""The patched run's metric minus the base run's, in float64 on the CPU."""
Direction = Float[Tensor, "width"]
"""A unit vector. A patch along it moves only that one coordinate of the activation."""


def exact_changes(
    batch: PairBatch,
    chosen: Sequence[PatchSite],
    spans: Spans,
    bar: Bar,
    windows: Sequence[Sequence[Site]] = (),
    along: Direction | None = None,
    wanted: Sequence[Bool[Tensor, "unit span"]] | None = None,
) -> Iterator[Float[Tensor, "unit span token pair"]]:
    """For each chosen site, by each token of the answers.

    A patch is made at all of its site's window together. One that is not `wanted` is zero.
    """
    spans, base, donor = spans & batch.live, batch.base, batch.donor
    windows = windows or [[each.site] for each in chosen]

    def edit(site: Site, units: list[int] | None, where: Tensor) -> SiteEdit:
        new = donor.at[site]
        moved = new if along is None else partial(_moved_along, along, new, units)
        return SiteEdit(site, moved, units, where)

    def differs(site: Site, each: PatchSite) -> Bool[Tensor, "row pos unit"]:
        return _by_unit(base.at[site] != donor.at[site], each).any(3).cpu()

    # Where the two runs agree, the change is zero with no run.
    variants, slots = list[Variant](), list[Tensor]()
    for index, (each, window) in enumerate(zip(chosen, windows, strict=True)):
        differing = torch.stack([differs(site, each) for site in window]).any(0)
        worth_running = torch.einsum("sbp,bpu->su", spans.float(), differing.float()) > 0
        slots.append((worth_running & wanted[index].T if wanted else worth_running).nonzero())
        for span, unit in slots[-1].tolist():
            units = each.units and [each.units[unit]]
            variants.append([edit(site, units, spans[span]) for site in window])
    bar.advance((sum(map(len, chosen)) * len(spans) - len(variants)) * len(batch))
    found = _changes_by_token(batch, variants, bar).split(list(map(len, slots)))
    for each, ran, measured in zip(chosen, slots, found, strict=True):
        changes = base.parts.new_zeros(len(each), len(spans), *base.parts.shape)
        changes[ran[:, 1], ran[:, 0]] = measured
        yield changes


def changes_by(
    batch: PairBatch, variants: Sequence[Variant], bar: Bar
) -> Float[Tensor, "variant pair"]:
    """How far each variant's edits move the base run's metric."""
    return _changes_by_token(batch, variants, bar).sum(1)


def estimated_changes(
    batch: PairBatch,
    chosen: list[PatchSite],
    gradients: Sequence[Tensor],
    spans: Spans,
    along: Direction | None = None,
) -> Iterator[MetricChanges]:
    """For each chosen site, (donor − base activation) · gradient."""
    for each, gradient in zip(chosen, gradients, strict=True):
        difference = batch.donor.at[each.site] - batch.base.at[each.site]
        difference = difference if along is None else _part_along(along, difference)
        terms = _by_unit(difference * gradient, each).sum(3)
        terms = terms.where(batch.live[..., None].to(terms.device), 0)
        by_row = torch.einsum("sbp,bpu->usb", spans.to(terms), terms)
        yield batch.metric.finite(batch.per_pair(by_row))


def _changes_by_token(
    batch: PairBatch, variants: Sequence[Variant], bar: Bar
) -> Float[Tensor, "variant token pair"]:
    tokens = batch.base.tokens
    found = [torch.empty(0, *batch.base.parts.shape, device=tokens.device)]
    for run in batch.edited(variants):
        parts = batch.by_token(tokens, run.hooks, copies=run.copies, shortcut=run.shortcut)
        found.append(parts.to(tokens.device))
        bar.advance(run.copies * len(batch))
    return batch.metric.finite(torch.cat(found)) - batch.base.parts


def _moved_along(along: Direction, donor: Tensor, units: list[int] | None, old: Tensor) -> Tensor:
    return old + _part_along(along, (donor[:, :, units] if units else donor) - old)


def _part_along(along: Direction, x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
    if len(along) != x.shape[-1]:
        raise InputError(f"along has {len(along)} numbers, but this site's vectors {x.shape[-1]}.")
    return (x * along.to(x)).sum(-1, keepdim=True) * along.to(x)


def _by_unit(x: Tensor, chosen: PatchSite) -> Float[Tensor, "row pos unit width"]:
    if chosen.units is None:
        return x[:, :, None]
    x = x.reshape(*x.shape[:3], -1)
    return x if len(chosen) == x.shape[2] else x[:, :, chosen.units]
