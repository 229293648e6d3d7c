"""What each patch does to each pair's metric in one batch: exactly, or by a gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_probe.analyses.patching.pair_batch import PairBatch
from circuit_probe.analyses.patching.patch_sites import PatchSite
from circuit_probe.engine.runs.edited_runs import Variant
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.sites import Site
from circuit_probe.progress import Bar

Spans = Bool[Tensor, "span batch pos"]
"""The tokens that are patched together: all of them, or one position."""
MetricChanges = Float[Tensor, "unit span pair"]
"""The patched run's metric minus the base run's, in float64 on the CPU."""


def exact_changes(
    batch: PairBatch, chosen: PatchSite, spans: Spans, bar: Bar, window: Sequence[Site] = ()
) -> MetricChanges:
    """Each patch is made at every site of the `window` together, or else at the chosen one."""
    spans, sites, base, donor = spans & batch.live, window or [chosen.site], batch.base, batch.donor
    # Where the two runs agree, the change is zero with no run.
    differs = sum(_by_unit(base.at[s] != donor.at[s], chosen).any(3).cpu().float() for s in sites)
    worth_running = torch.einsum("sbp,bpu->su", spans.float(), differs) > 0
    span, unit = worth_running.nonzero(as_tuple=True)
    variants = [
        [SiteEdit(x, donor.at[x], chosen.units and [chosen.units[u]], spans[s]) for x in sites]
        for s, u in zip(span.tolist(), unit.tolist(), strict=True)
    ]
    changes = torch.zeros(len(chosen), len(spans), len(batch), dtype=torch.float64)
    changes[unit, span] = changes_by(batch, variants, bar)
    bar.advance((worth_running.numel() - len(variants)) * len(batch))
    return changes


def changes_by(
    batch: PairBatch, variants: Sequence[Variant], bar: Bar
) -> Float[Tensor, "variant pair"]:
    """How far each variant's edits move the base run's metric."""
    found = [torch.empty(0, len(batch), device=batch.session.device)]
    for metrics in batch.patched(variants):
        found.append(metrics.to(batch.session.device))
        bar.advance(metrics.numel())
    return batch.metric.finite(torch.cat(found)) - batch.base.metric


def estimated_changes(
    batch: PairBatch, chosen: list[PatchSite], gradients: Sequence[Tensor], spans: Spans
) -> Iterator[MetricChanges]:
    """For each chosen site, (donor − base activation) · gradient."""
    for each, gradient in zip(chosen, gradients, strict=True):
        difference = batch.donor.at[each.site] - batch.base.at[each.site]
        terms = _by_unit(difference * gradient, each).sum(3)
        terms = terms.where(batch.live[..., None].to(terms.device), 0)
        yield batch.metric.finite(torch.einsum("sbp,bpu->usb", spans.to(terms), terms))


def _by_unit(x: Tensor, chosen: PatchSite) -> Float[Tensor, "batch pos unit width"]:
    if chosen.units is None:
        return x[:, :, None]
    x = x.reshape(*x.shape[:3], -1)
    return x if len(chosen) == x.shape[2] else x[:, :, chosen.units]
