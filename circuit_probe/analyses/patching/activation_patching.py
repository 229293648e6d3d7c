"""`cp.patch`: how much of the gap between two prompts one activation carries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.analyses.patching.effect_shares import Shares
from circuit_probe.analyses.patching.gradients import (
    EMBEDDING,
    MAX_STEPS,
    base_gradients,
    integrated_gradients,
)
from circuit_probe.analyses.patching.pair_batch import (
    PairBatch,
    SideName,
    pair_batches,
    require_twins,
)
from circuit_probe.analyses.patching.paired_task import PairedTask, Positions
from circuit_probe.analyses.patching.patch_effects import (
    Direction,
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
from circuit_probe.engine.options import TaskOptions
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError, check_choice, check_integer
from circuit_probe.inputs.prompts.positions import PositionsLike
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table

MAX_ROWS = 20_000_000
"""A table of this many rows takes a few gigabytes."""

_WHOLE = ("residual", "attention", "mlp", "mixer")
"""The sites that have one patch in each layer."""
_MANY = ("neuron", "feature")
"""The sites that have too many to patch them all exactly."""


@analysis
def patch(
    model: Model,
    task: TaskLike,
    site: SiteName = "head",
    *,
    by_position: bool | PositionsLike = False,
    direction: Literal["denoise", "noise"] = "denoise",
    method: Literal["exact", "gradient", "integrated"] = "exact",
    only: OnlyLike | None = None,
    by_prompt: bool = False,
    by_token: bool = False,
    along: Tensor | np.ndarray | Sequence[float] | None = None,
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
        by_position: Patch one position at a time: indices, names, roles such as `"user"`, or a
            `cp.Span`, each of which is patched whole. `True` is every index if the pairs have one
            length; otherwise the task's names and roles; and with none, indices from the end.
        direction: `"noise"` does the reverse: one corrupt activation in the clean run.
        method: `"gradient"` estimates every row from one backward pass. `"integrated"` averages
            the gradient on the way from corrupt to clean, which is closer for large effects.
        only: The labels or layer numbers to try; or rows of an earlier table, or its file. Each
            row is patched at its own `position`, if it has one and `by_position` is not given.
        by_prompt: Give each pair rows of its own. Each is that pair's change over the mean gap.
        by_token: Split each effect over the tokens of a whole answer. The parts sum to the whole.
        along: A direction, as a vector as wide as the activation. Only the activation's coordinate
            along it is patched.
        window: Patch this many neighbouring layers together, centred on each row's. It is cut
            short at the model's ends, and an even one has its extra layer below.
        steps: How many gradients `"integrated"` averages.
        **options: `prepend_bos`, `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A row for each activation: `site`, `layer`, `head`, and its `label`, such as `L3H0.k` or
        `L3N589`, which other functions take. `neuron`, `feature`, `prompt_index`, `position` and
        `reply_index` are there where they apply. A position has the first pair's `token`, and in
        chats its `role`; a `reply_index` has its `reply_token`. `effect` is the share of the gap
        between clean and corrupt that the row carries: 0 is none, 1 is all, and NaN means that the
        position has no twin to patch. `effect_sem` is its standard error, and `exact` is false for
        an estimate. `attrs` has the `clean` and `corrupt` metrics, and any `replies`.

    Example:
        >>> cp.patch("toy-2l", "induction").nlargest(1, "effect")["label"].item()
        'L0H5'
    """
    session = open_session(model, **options)
    check_choice("site", site, ALL_SITES)
    if not isinstance(direction, str):
        raise InputError('direction is "denoise" or "noise". To patch along a vector, pass along=.')
    check_choice("direction", direction, ("denoise", "noise"))
    check_choice("method", method, ("exact", "gradient", "integrated"))
    check_integer("steps", steps, 1, MAX_STEPS)
    _check_window(check_integer("window", window), site, method)
    unit_vector = None if along is None else _unit_vector(along, site)
    paired, everywhere = PairedTask(session, task), patch_sites(session, site)
    only, n_parts = read_only(only), int(paired.n_answer_tokens(by_token).max())
    chosen = everywhere if only is None else narrowed(session, everywhere, site, only)
    positions, wanted = paired.positions(by_position), None
    if not positions and isinstance(only, pd.DataFrame) and "position" in only:
        positions, wanted = _own_positions(paired, site, only, everywhere, chosen)
    n_slots = sum(map(len, chosen)) * max(1, len(positions))
    n_patches = n_slots if wanted is None else int(torch.cat(wanted).sum())
    if method == "exact":
        cheaper = 'Use method="gradient", which costs about one, or name fewer with only=.'
        paired.refuse_above_limit(n_patches, cheaper, always=site in _MANY and only is None)
    elif (paired.ids.metric, direction, method) == ("kl", "noise", "gradient"):
        raise InputError(
            'The gradient of kl is zero in the clean run. Use direction="denoise", or '
            'method="integrated" or "exact".'
        )
    if (n_rows := n_slots * n_parts * (len(paired) if by_prompt else 1)) > MAX_ROWS:
        raise InputError(
            f"This table would have {n_rows:,} rows, and the limit is {MAX_ROWS:,}. Name fewer "
            "nodes with only=, or fewer positions."
        )

    windows = [_window(each.site, everywhere, window) for each in chosen]
    sites = list(dict.fromkeys(each for window_sites in windows for each in window_sites))
    require_twins(paired, sites)
    recorded = list({*sites, EMBEDDING}) if method == "integrated" else sites
    each_pair = torch.empty(len(paired), n_slots * n_parts if by_prompt else 0, dtype=torch.float64)

    def measure(batch: PairBatch, spans: Tensor, bar: Bar) -> Iterator[Tensor]:
        """For each chosen site, the changes by `[unit, span, token, pair]`."""
        if method == "exact":
            yield from exact_changes(batch, chosen, spans, bar, windows, unit_vector, wanted)
            return
        n_tokens, found = len(batch.base.parts) if by_token else 1, []
        work = n_slots * len(batch) // n_tokens

        def on_steps(n: int) -> None:
            bar.advance(work * n // steps)

        for tokens in (slice(i, i + 1 if by_token else None) for i in range(n_tokens)):
            if method == "gradient":
                gradients = base_gradients(batch, sites, tokens)
                bar.advance(work)
            else:
                gradients = integrated_gradients(batch, sites, steps, tokens, on_steps)
            changes = estimated_changes(batch, chosen, gradients, spans, unit_vector)
            found.append(list(changes) if by_token else changes)
        yield from (torch.stack(parts, 2) for parts in zip(*found, strict=True))

    base: SideName = "corrupt" if direction == "denoise" else "clean"
    shares, sign = [Shares(paired.groups) for _ in chosen], 1 if direction == "denoise" else -1
    with Bar("Patching", len(paired) * n_slots) as bar:
        for batch in pair_batches(paired, recorded, base, skip_start=True):
            spans = torch.stack([batch.at(at) for at in positions.values()] or [batch.mask])
            counted, kept = _has_twin(batch, positions, spans)[:, None], []
            for share, changes in zip(shares, measure(batch, spans, bar), strict=True):
                changes = changes if by_token else changes.sum(2, keepdim=True)
                changes = sign * F.pad(changes, (0, 0, 0, n_parts - changes.shape[2]))
                share.add(changes, batch.gaps, batch.indices, counted)
                kept += [changes.where(counted, torch.nan).flatten(0, 2)] if by_prompt else []
            if by_prompt:
                each_pair[batch.indices] = torch.cat(kept).T
            del batch

    table = _row_names(paired, site, chosen, positions, by_prompt, n_parts if by_token else 0)
    if by_prompt:
        effects = each_pair.flatten().numpy() / (paired.clean - paired.corrupt).mean()
        table = table.assign(effect=effects + 0.0, effect_sem=np.nan)
    else:
        for name in ("effect", "effect_sem"):
            table[name] = torch.cat([share.columns()[name] for share in shares]).numpy()
    if wanted is not None:
        table = table[np.resize(torch.cat(wanted).numpy().repeat(n_parts), len(table))]
    settings: dict[str, object] = {"site": site, "direction": direction, "method": method}
    settings |= {"steps": int(steps)} if method == "integrated" else {}
    settings |= {"window": int(window)} if window > 1 else {}
    settings |= {} if unit_vector is None else {"along": unit_vector.tolist()}
    return make_table(table.assign(exact=method == "exact"), paired.attrs(**settings))


def _unit_vector(along: object, site: str) -> Direction:
    if site in (*_MANY, "pattern"):
        raise InputError(f"A {site} is not a vector, so it cannot be patched along a direction.")
    try:
        given = along.detach().cpu() if isinstance(along, Tensor) else np.array(along, np.float64)
        vector = torch.as_tensor(given).double()
    except (TypeError, ValueError):
        vector = torch.zeros(0)
    if vector.squeeze().ndim != 1 or not 0 < vector.norm() < torch.inf:
        raise InputError(f"along is {along!r:.60}, but must be one vector, finite and not zero.")
    return (vector.flatten() / vector.norm()).float()


def _own_positions(
    paired: PairedTask,
    site: str,
    rows: pd.DataFrame,
    everywhere: list[PatchSite],
    chosen: list[PatchSite],
) -> tuple[Positions, list[Bool[Tensor, "unit span"]] | None]:
    """The positions of an earlier table's rows, and at which of them each activation is wanted."""
    if (blank := rows["position"].isna()).all():
        return {}, None
    if blank.any():
        raise InputError(
            "Some rows of only have a position and some have none. Give each one, drop the column "
            "to patch every position at once, or pass by_position."
        )
    if "span" in set(rows["position"]) - set(paired.ids.positions):
        raise InputError(
            "The position 'span' in only was a cp.Span with a text for each prompt, and a table "
            "does not keep those. Pass it again as by_position, or name it in the task's positions."
        )
    positions: Positions = {}
    labels: dict[object, set[str]] = {}
    for position, some in rows.groupby("position", sort=False):
        ((name, positions[name]),) = paired.positions(position).items()
        named = narrowed(paired.session, everywhere, site, some)
        labels.setdefault(name, set()).update(label for each in named for label in each.places)
    return positions, [
        torch.tensor([[label in labels[name] for name in positions] for label in each.places])
        for each in chosen
    ]


def _has_twin(batch: PairBatch, positions: Positions, spans: Tensor) -> Bool[Tensor, "span pair"]:
    """False where no token of the base stands for a position, so that nothing can be patched."""
    named = [
        torch.from_numpy(at[batch.indices, batch.offset :]).any(1) for at in positions.values()
    ]
    patched = batch.per_pair(spans.sum(2)) > 0
    return patched | ~torch.stack(named) if named else patched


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


def _row_names(
    paired: PairedTask,
    site: str,
    chosen: list[PatchSite],
    positions: Positions,
    by_prompt: bool,
    n_answer_tokens: int,
) -> pd.DataFrame:
    """The columns that say which pair, activation, position and answer's token a row is about."""
    units = [unit for each in chosen for unit in each.unit_column]
    table = pd.DataFrame(
        {
            "site": site,
            "layer": [each.site.layer for each in chosen for _ in each.unit_column],
            "head": units if site in OF_HEADS else pd.array([None] * len(units), dtype="Int64"),
            "label": [place for each in chosen for place in each.places],
            **({"neuron": units} if site == "neuron" else {}),
            **({"feature": pd.array(units, dtype="Int64")} if site == "feature" else {}),
        }
    )
    n_activations, pairs = len(table), range(len(paired) if by_prompt else 1)
    parts = range(max(1, n_answer_tokens))
    for name, values in (("position", list(positions)), ("reply_index", range(n_answer_tokens))):
        table = table.merge(pd.DataFrame({name: values}), how="cross") if values else table
    if by_prompt:
        table = pd.DataFrame({"prompt_index": paired.ids.pair_index}).merge(table, how="cross")
    about: dict[str, list[list[str | None]]] = {}  # For each pair, one activation's rows.
    for name, read in (("token", paired.token), ("role", paired.role)):
        if positions and (name == "token" or paired.ids.roles):
            about[name] = [
                [read(i, x[i]) for x in positions.values() for _ in parts] for i in pairs
            ]
    if n_answer_tokens:
        repeats = max(1, len(positions))
        about["reply_token"] = [[paired.reply_token(i, j) for j in parts] * repeats for i in pairs]
    for name, texts in about.items():
        table[name] = np.tile(np.array(texts, dtype=object), n_activations).ravel()
    return table
