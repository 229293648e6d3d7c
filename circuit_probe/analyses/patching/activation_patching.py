"""`cp.patch`: how much of the gap between two prompts one activation carries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pandas as pd
import torch
from typing_extensions import Unpack

from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.gradients import (
    EMBEDDING,
    MAX_STEPS,
    base_gradients,
    integrated_gradients,
)
from circuit_probe.analyses.patching.pair_batch import PairBatch, pair_batches
from circuit_probe.analyses.patching.paired_task import PairedTask, Positions
from circuit_probe.analyses.patching.patch_effects import (
    MetricChanges,
    estimated_changes,
    exact_changes,
)
from circuit_probe.analyses.patching.patch_sites import (
    ALL_SITES,
    OF_HEADS,
    OnlyLike,
    PatchSite,
    SiteName,
    narrowed,
    patch_sites,
    read_only,
)
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.analyses.patching.twins import require_twins
from circuit_probe.argument_types import PositionLike
from circuit_probe.engine.options import TaskOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError, check_choice, check_integer, warn
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table

MAX_ROWS = 20_000_000
"""A table of this many rows takes a few gigabytes."""

_WHOLE = ("residual", "attention", "mlp", "mixer")
"""The sites that have one patch in each layer."""


@analysis
def patch(
    model: Model,
    task: TaskLike,
    site: SiteName = "head",
    *,
    by_position: bool | PositionLike | Iterable[PositionLike] = False,
    direction: Literal["denoise", "noise"] = "denoise",
    method: Literal["exact", "gradient", "integrated"] = "exact",
    only: OnlyLike | None = None,
    by_prompt: bool = False,
    window: int = 1,
    steps: int = 5,
    **options: Unpack[TaskOptions],
) -> pd.DataFrame:
    """Measure how much of a behaviour each activation carries.

    Runs each corrupt prompt with one activation taken from its clean twin.

    Args:
        model: A live model, or a name or path to load.
        task: A `cp.Task`, its file, or the name of a built-in one.
        site: Which activations to try, one at a time. `"feature"` needs `cp.with_features`.
        by_position: Patch one position at a time. `True` is every index if the pairs have one
            length, and otherwise the task's named positions. Or list indices and names.
        direction: `"noise"` does the reverse: one corrupt activation in the clean run.
        method: `"gradient"` estimates every row from one backward pass. `"integrated"` averages
            the gradient on the way from corrupt to clean, which is closer for large effects.
        only: The labels or layer numbers to try; or rows of an earlier table, or its file.
        by_prompt: Give each pair rows of its own.
        window: Patch this many neighbouring layers together, centred on each row's.
        steps: How many gradients `"integrated"` averages.
        **options: `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A row for each activation, named by `site`, `layer`, `head` and `label`, and by `neuron`,
        `feature`, `position`, `token` and `prompt_index` where they apply. `effect` is the share of
        the gap between clean and corrupt that it carries: 0 is none, and 1 is all. `effect_sem` is
        its standard error. `place` is the activation's own label, such as `L3H0.k` or `L3N589`,
        which other functions take. `attrs` has the `clean` and `corrupt` metrics.

    Example:
        >>> cp.patch("toy-2l", "induction").nlargest(1, "effect")["label"].item()
        'L0H5'
    """
    session = open_session(model, **options)
    check_choice("site", site, ALL_SITES)
    check_choice("direction", direction, ("denoise", "noise"))
    check_choice("method", method, ("exact", "gradient", "integrated"))
    check_integer("steps", steps, 1, MAX_STEPS)
    _check_window(check_integer("window", window), site, method)
    paired, everywhere = PairedTask(session, task), patch_sites(session, site)
    positions, only = paired.positions(by_position), read_only(only)
    if isinstance(only, pd.DataFrame) and "position" in only and not positions:
        warn(
            "only chooses activations, so its column position is not used, and each is patched at "
            "every position at once. Pass by_position too."
        )
    chosen = everywhere if only is None else narrowed(session, everywhere, site, only)
    n_patches = sum(map(len, chosen)) * max(1, len(positions))
    all_units = site in ("neuron", "feature") and only is None
    _check_work(paired, n_patches, by_prompt, method, direction, all_units)

    windows = [_window(each.site, everywhere, window) for each in chosen]
    sites = list(dict.fromkeys(each for window_sites in windows for each in window_sites))
    require_twins(paired, sites)
    recorded = list({*sites, EMBEDDING}) if method == "integrated" else sites
    shares, denoising = [Shares(paired.groups) for _ in chosen], direction == "denoise"
    each_pair = torch.empty(len(paired), n_patches if by_prompt else 0, dtype=torch.float64)

    def measure(batch: PairBatch, bar: Bar) -> Iterator[MetricChanges]:
        spans = torch.stack([batch.at(at) for at in positions.values()] or [batch.mask])
        if method == "exact":
            for each, together in zip(chosen, windows, strict=True):
                yield exact_changes(batch, each, spans, bar, together)
            return
        if method == "gradient":
            gradients = base_gradients(batch, sites)
        else:
            gradients = integrated_gradients(batch, sites, steps)
        yield from estimated_changes(batch, chosen, gradients, spans)
        bar.advance(n_patches * len(batch))

    with Bar("Patching", len(paired) * n_patches) as bar:
        for batch in pair_batches(paired, recorded, "corrupt" if denoising else "clean"):
            kept = []
            for share, changes in zip(shares, measure(batch, bar), strict=True):
                changes = changes if denoising else -changes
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
    table["place"] = table.pop("place")  # It is the newest column, so it goes last.
    settings: dict[str, object] = {"site": site, "direction": direction, "method": method}
    settings |= {"steps": int(steps)} if method == "integrated" else {}
    settings |= {"window": int(window)} if window > 1 else {}
    return make_table(table, paired.attrs(**settings))


def _check_window(window: int, site: str, method: str) -> None:
    if window > 1 and site not in _WHOLE:
        raise InputError(
            f"window joins neighbouring layers, but a {site} has no counterpart in the next layer. "
            f"Use it with the sites {', '.join(_WHOLE)}."
        )
    if window > 1 and method != "exact":
        raise InputError(
            "Each layer of a window overwrites what the earlier ones did to it, so their estimates "
            'do not add up. Use method="exact".'
        )


def _window(centre: Site, everywhere: list[PatchSite], size: int) -> list[Site]:
    """An even size has one more layer below the centre than above it."""
    layers = range(centre.layer - size // 2, centre.layer + (size + 1) // 2)
    return [centre] if size == 1 else [x.site for x in everywhere if x.site.layer in layers]


def _check_work(
    paired: PairedTask,
    n_patches: int,
    by_prompt: bool,
    method: str,
    direction: str,
    all_units: bool,
) -> None:
    cheaper = 'Use method="gradient", which costs about one, or name fewer with only=.'
    if method == "exact":
        if all_units:
            raise InputError(f"{paired.estimate(n_patches)}. {cheaper}")
        paired.refuse_above_limit(n_patches, cheaper)
    elif (paired.ids.metric, direction, method) == ("kl", "noise", "gradient"):
        raise InputError(
            'The gradient of kl is zero in the clean run. Use direction="denoise", or '
            'method="integrated" or "exact".'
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
    units = [unit for each in chosen for unit in each.unit_column]
    table = pd.DataFrame(
        {
            "site": site,
            "layer": [each.site.layer for each in chosen for _ in each.labels],
            "head": units if site in OF_HEADS else pd.array([None] * len(units), dtype="Int64"),
            "label": [label for each in chosen for label in each.labels],
            "place": [place for each in chosen for place in each.places],
            **({"neuron": units} if site == "neuron" else {}),
            **({"feature": pd.array(units, dtype="Int64")} if site == "feature" else {}),
        }
    )
    n_activations, pairs = len(table), range(len(paired) if by_prompt else 1)
    if positions:
        table = table.merge(pd.DataFrame({"position": list(positions)}), how="cross")
    if by_prompt:
        table = pd.DataFrame({"prompt_index": paired.ids.pair_index}).merge(table, how="cross")
    if positions:
        tokens = [[paired.token(pair, at[pair]) for at in positions.values()] for pair in pairs]
        table["token"] = np.tile(np.array(tokens, dtype=object), n_activations).ravel()
    return table
