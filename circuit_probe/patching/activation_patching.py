"""`cp.patch`: how much of the gap between two prompts one activation carries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.argument_types import PositionLike
from circuit_probe.errors import InputError, check_choice
from circuit_probe.labels import PlaceLike, one_or_many
from circuit_probe.patching.effect_shares import Shares
from circuit_probe.patching.gradients import metric_gradients
from circuit_probe.patching.pair_batch import PairBatch, pair_batches
from circuit_probe.patching.paired_task import PairedTask
from circuit_probe.patching.patch_sites import OF_HEADS, SITES, PatchSite, SiteName, patch_sites
from circuit_probe.patching.task_argument import TaskLike
from circuit_probe.progress import Bar
from circuit_probe.runtime.edits import SiteEdit
from circuit_probe.runtime.entry import Model, analysis, open_session
from circuit_probe.runtime.options import TaskOptions
from circuit_probe.tables import make_table

MAX_ROWS = 20_000_000
"""A table of this many rows takes a few gigabytes."""

Positions = dict[PositionLike, Int[np.ndarray, "pair"]]
"""Each position as the user named it, with its index in every pair."""
Spans = Bool[Tensor, "span batch pos"]
"""The tokens that are patched together: all of them, or one position."""
MetricChanges = Float[Tensor, "unit span pair"]


@analysis
def patch(
    model: Model,
    task: TaskLike,
    site: SiteName = "head",
    *,
    by_position: bool | PositionLike | Iterable[PositionLike] = False,
    direction: Literal["denoise", "noise"] = "denoise",
    method: Literal["exact", "gradient"] = "exact",
    only: PlaceLike | int | Iterable[PlaceLike | int] | None = None,
    by_prompt: bool = False,
    **options: Unpack[TaskOptions],
) -> pd.DataFrame:
    """Measure how much of a behaviour each activation carries.

    Runs each corrupt prompt with one activation taken from its clean twin.

    Args:
        model: A live model, or a name or path to load.
        task: A `cp.Task`, its file, or the name of a built-in one.
        site: Which activations to try, one at a time.
        by_position: Patch one position at a time. `True` is every index if the pairs have one
            length, and otherwise the task's named positions. Or list indices and names.
        direction: `"noise"` does the reverse: one corrupt activation in the clean run.
        method: `"gradient"` estimates every row from one backward pass.
        only: The labels, or the layer numbers, to try.
        by_prompt: Give each pair rows of its own.
        **options: `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A row for each activation, named by `site`, `layer`, `head` and `label`, and by `neuron`,
        `position`, `token` and `prompt_index` where they apply. `effect` is the share of the gap
        between clean and corrupt that it carries: 0 is none, and 1 is all. `effect_sem` is its
        standard error. `attrs` has the `clean` and `corrupt` metrics.

    Example:
        >>> cp.patch("toy-2l", "induction").nlargest(1, "effect")["label"].item()
        'L0H5'
    """
    session = open_session(model, **options)
    check_choice("site", site, SITES)
    check_choice("direction", direction, ("denoise", "noise"))
    check_choice("method", method, ("exact", "gradient"))
    paired, chosen = PairedTask(session, task), patch_sites(session, site, only)
    positions = _positions(paired, by_position)
    n_patches = sum(map(len, chosen)) * max(1, len(positions))
    _check_work(paired, n_patches, by_prompt, method, direction, site == "neuron" and only is None)

    measure, denoising = _exact if method == "exact" else _by_gradient, direction == "denoise"
    shares = [Shares(paired.groups) for _ in chosen]
    each_pair = torch.empty(len(paired), n_patches if by_prompt else 0, dtype=torch.float64)
    sites = [each.site for each in chosen]
    with Bar("Patching", len(paired) * n_patches) as bar:
        for batch in pair_batches(paired, sites, "corrupt" if denoising else "clean"):
            spans = torch.stack([batch.at(at) for at in positions.values()] or [batch.mask])
            kept = []
            for share, changes in zip(shares, measure(batch, chosen, spans, bar), strict=True):
                changes = batch.metric.finite(changes) * (1 if denoising else -1)
                share.add(changes, batch.gaps, batch.indices)
                kept += [changes.flatten(0, 1)] if by_prompt else []
            if by_prompt:
                each_pair[batch.indices] = torch.cat(kept).T
            del batch

    table = _row_names(paired, site, chosen, positions, by_prompt)
    if by_prompt:
        effects = each_pair.flatten().numpy() / (paired.clean - paired.corrupt).mean()
        table = table.assign(effect=effects + 0.0, effect_sem=np.nan)
    else:
        for name in ("effect", "effect_sem"):
            table[name] = torch.cat([share.columns()[name] for share in shares]).numpy()
    return make_table(table, paired.attrs(site=site, direction=direction, method=method))


def _exact(
    batch: PairBatch, chosen: list[PatchSite], spans: Spans, bar: Bar
) -> Iterator[MetricChanges]:
    spans = spans & batch.live
    for each in chosen:
        base, donor = batch.base.at[each.site], batch.donor.at[each.site]
        # Where the two runs agree, the effect is zero with no run.
        differs = _by_unit(base != donor, each).any(3).cpu()
        worth_running = torch.einsum("sbp,bpu->su", spans.float(), differs.float()) > 0
        span, unit = worth_running.nonzero(as_tuple=True)
        variants = [
            [SiteEdit(each.site, donor, each.units and [each.units[u]], spans[s])]
            for s, u in zip(span.tolist(), unit.tolist(), strict=True)
        ]
        changes, found = torch.zeros(len(each), len(spans), len(batch), dtype=torch.float64), []
        for metrics in batch.patched(variants):
            found.append(metrics)
            bar.advance(metrics.numel())
        if found:
            changes[unit, span] = torch.cat(found).cpu().double() - batch.base.metric
        bar.advance((worth_running.numel() - len(variants)) * len(batch))
        yield changes


def _by_gradient(
    batch: PairBatch, chosen: list[PatchSite], spans: Spans, bar: Bar
) -> Iterator[MetricChanges]:
    gradients = metric_gradients(batch, [each.site for each in chosen])
    for each, gradient in zip(chosen, gradients, strict=True):
        difference = batch.donor.at[each.site] - batch.base.at[each.site]
        terms = _by_unit(difference * gradient, each).sum(3)
        terms = terms.where(batch.live[..., None].to(terms.device), 0)
        yield torch.einsum("sbp,bpu->usb", spans.to(terms), terms)
        bar.advance(len(each) * len(spans) * len(batch))


def _by_unit(x: Tensor, chosen: PatchSite) -> Float[Tensor, "batch pos unit width"]:
    if chosen.units is None:
        return x[:, :, None]
    x = x.reshape(*x.shape[:3], -1)
    return x if len(chosen) == x.shape[2] else x[:, :, chosen.units]


def _positions(paired: PairedTask, given: object) -> Positions:
    if given is None or isinstance(given, bool | np.bool_):
        if not given:
            return {}
        named = sorted(paired.ids.positions, key=lambda name: paired.ids.positions[name].mean())
        given = range(int(paired.lengths[0])) if paired.one_length else named
    given = given.tolist() if hasattr(given, "tolist") else given
    # Two integers are two positions here, and not one head.
    names: list = list(given) if isinstance(given, tuple | list) else one_or_many(given)
    if not names:
        raise InputError("by_position is empty. List some positions, or pass True.")
    indices = [paired.position(name) for name in names]
    return dict(zip(names, indices, strict=True))


def _check_work(
    paired: PairedTask,
    n_patches: int,
    by_prompt: bool,
    method: str,
    direction: str,
    every_neuron: bool,
) -> None:
    cheaper = 'Use method="gradient", which costs about one, or name fewer with only=.'
    if method == "exact":
        if every_neuron:
            raise InputError(f"{paired.estimate(n_patches)}. {cheaper}")
        paired.refuse_above_limit(n_patches, cheaper)
    elif paired.ids.metric == "kl" and direction == "noise":
        raise InputError(
            'The gradient of kl is zero in the clean run. Use direction="denoise", or '
            'method="exact".'
        )
    if (rows := n_patches * (len(paired) if by_prompt else 1)) > MAX_ROWS:
        raise InputError(
            f"This table would have {rows:,} rows, and the limit is {MAX_ROWS:,}. Name fewer nodes "
            "with only=, or fewer positions."
        )


def _row_names(
    paired: PairedTask, site: str, chosen: list[PatchSite], positions: Positions, by_prompt: bool
) -> pd.DataFrame:
    """The columns that say which pair, activation and position each row is about."""
    units = [unit for each in chosen for unit in each.units or ()]
    table = pd.DataFrame(
        {
            "site": site,
            "layer": [each.site.layer for each in chosen for _ in each.labels],
            "head": units if site in OF_HEADS else pd.NA,
            "label": [label for each in chosen for label in each.labels],
            **({"neuron": units} if site == "neuron" else {}),
        }
    ).astype({} if site in OF_HEADS else {"head": "Int64"})
    n_activations, pairs = len(table), range(len(paired) if by_prompt else 1)
    if positions:
        table = table.merge(pd.DataFrame({"position": list(positions)}), how="cross")
    if by_prompt:
        table = pd.DataFrame({"prompt_index": pairs}).merge(table, how="cross")
    if positions:
        tokens = [[paired.token(pair, at[pair]) for at in positions.values()] for pair in pairs]
        table["token"] = np.tile(np.array(tokens, dtype=object), n_activations).ravel()
    return table
