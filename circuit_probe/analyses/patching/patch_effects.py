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


def exact_changes(batch: PairBatch, chosen: PatchSite, spans: Spans, bar: Bar) -> MetricChanges:
    return exact_changes_by_token(batch, chosen, spans, bar).sum(2)


def exact_changes_by_token(
    batch: PairBatch,
    chosen: PatchSite,
    spans: Spans,
    bar: Bar,
    window: Sequence[Site] = (),
    along: Direction | None = None,
    wanted: Bool[Tensor, "unit span"] | None = None,
) -> Float[Tensor, "unit span token pair"]:
    """Each patch is made at all of any `window` together. One that is not `wanted` is zero."""
    spans, sites, base, donor = spans & batch.live, window or [chosen.site], batch.base, batch.donor

    def edit(site: Site, unit: int, where: Tensor) -> SiteEdit:
        units, new = chosen.units and [chosen.units[unit]], donor.at[site]
        if along is None:
            return SiteEdit(site, new, units, where)
        moved = partial(_moved_along, along, new[:, :, units] if units else new)
        return SiteEdit(site, moved, units, where)

    # Where the two runs agree, the change is zero with no run.
    differs = sum(_by_unit(base.at[s] != donor.at[s], chosen).any(3).cpu().float() for s in sites)
    worth_running = torch.einsum("sbp,bpu->su", spans.float(), differs) > 0
    span, unit = (worth_running if wanted is None else worth_running & wanted.T).nonzero().T
    pairs = zip(span.tolist(), unit.tolist(), strict=True)
    variants = [[edit(site, u, spans[s]) for site in sites] for s, u in pairs]
    changes = base.parts.new_zeros(len(chosen), len(spans), *base.parts.shape)
    changes[unit, span] = _changes_by_token(batch, variants, bar)
    bar.advance((worth_running.numel() - len(variants)) * len(batch))
    return changes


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


def _moved_along(along: Direction, donor: Tensor, old: Tensor) -> Tensor:
    return old + _part_along(along, donor - old)


def _part_along(along: Direction, x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
    if len(along) != x.shape[-1]:
        raise InputError(f"along has {len(along)} numbers, but this site's vectors {x.shape[-1]}.")
    return (x * along.to(x)).sum(-1, keepdim=True) * along.to(x)


def _by_unit(x: Tensor, chosen: PatchSite) -> Float[Tensor, "row pos unit width"]:
    if chosen.units is None:
        return x[:, :, None]
    x = x.reshape(*x.shape[:3], -1)
    return x if len(chosen) == x.shape[2] else x[:, :, chosen.units]
