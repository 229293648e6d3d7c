"""Removing heads, and measuring what the model loses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.attribution.token_losses import induction_predicts
from circuit_probe.errors import (
    InputError,
    UnsupportedModelError,
    check_choice,
    check_integer,
    known_options,
    warn,
)
from circuit_probe.hooks.changes import this_thread
from circuit_probe.hooks.module_io import at_input
from circuit_probe.labels import Head, by_layer
from circuit_probe.loading.live import take_live
from circuit_probe.prompts.batches import Prompts
from circuit_probe.runtime.ablation_values import (
    Replacement,
    ablation,
    ablation_edits,
    check_method,
    prepare,
    zeros,
)
from circuit_probe.runtime.entry import Model, analysis, in_session, open_session, uncompiled
from circuit_probe.runtime.next_token_loss import (
    counted_positions,
    per_sequence,
    require_loss,
    run_losses,
)
from circuit_probe.runtime.options import Options, ScoringOptions
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.shortcuts import Shortcut
from circuit_probe.runtime.sites import Recording, Site
from circuit_probe.runtime.user_runs import hook_user_runs, note_ablation
from circuit_probe.steering.ablation_controls import Group, against_controls, controls_for
from circuit_probe.tables import head_columns, make_table, mean_and_sem


@analysis
def ablate_heads(
    model: Model,
    heads: Any,
    prompts: Any = None,
    *,
    method: str = "mean",
    joint: bool = False,
    reference: Any = None,
    by_prompt: bool = False,
    controls: int = 0,
    keep_patterns: bool = False,
    where: str = "all",
    **options: Unpack[ScoringOptions],
) -> pd.DataFrame:
    """The change in loss when each head is ablated, or with `joint` all at once.

    `method` is `"mean"`, `"zero"` or `"resample"`. Means and resamples come from `reference`, by
    default the prompts themselves. `heads=None` means every head. `controls` is how many random
    sets of other heads to compare with. `keep_patterns` holds all attention at its clean value.
    `where="induction_predicts"` counts only the tokens that induction predicts.
    """
    session = open_session(model, **options)
    check_method(method)
    check_choice("where", where, ("all", "induction_predicts"))
    controls, chosen = check_integer("controls", controls, low=0), session.heads(heads)
    if not chosen:
        raise InputError(f"{session.name} has no heads to ablate.")
    read = session.prompts(prompts)
    require_loss(read)
    source = read if reference is None else session.own_prompts(reference)
    groups = [tuple(sorted(chosen))] if joint else [(head,) for head in chosen]
    drawn = controls_for(groups, session.n_heads, controls, session.options.seed)
    tried = list(dict.fromkeys(chain(groups, *drawn)))
    replacement = prepare(session, method, sorted(set(chain(*tried))), source)
    clean, changed = _losses(session, read, tried, replacement, keep_patterns, where)

    def summary(losses: np.ndarray) -> np.ndarray:
        return losses if by_prompt else mean_and_sem(losses)[0][None]

    changes = {group: summary(losses - clean) for group, losses in changed.items()}
    rows = {
        "loss_clean": [summary(clean)] * len(groups),
        "loss_ablated": [summary(changed[group]) for group in groups],
        "loss_change": [changes[group] for group in groups],
    }
    if not by_prompt:
        rows["loss_change_sem"] = [mean_and_sem(changed[g] - clean)[1][None] for g in groups]
    for group, others in zip(groups, drawn, strict=True) if controls else ():
        for name, values in against_controls(group, others, changes).items():
            rows.setdefault(name, []).append(values)
    keys = _keys(session, chosen, joint, read if by_prompt else None)
    columns = keys | {name: np.stack(values, axis=1).ravel() for name, values in rows.items()}
    settings = {"method": method, "joint": joint, "seed": session.options.seed}
    settings |= {"controls": controls, "keep_patterns": keep_patterns, "where": where}
    return make_table(columns, session.attrs(read.settings | settings))


def _losses(
    session: Session,
    prompts: Prompts,
    groups: list[Group],
    replacement: Replacement,
    keep_patterns: bool,
    where: str,
) -> tuple[np.ndarray, dict[Group, np.ndarray]]:
    """Each prompt's loss, clean and without each group. NaN where no token counts."""
    clean, *changed = np.full((1 + len(groups), len(prompts)), np.nan)
    lowest = min(group[0].layer for group in groups)
    held = [Site("pattern", i) for i in session.layers(None) if keep_patterns and i > lowest]
    for batch in session.batches(prompts, "Ablating"):
        at = counted_positions(batch, prompts) if where == "all" else induction_predicts(batch)
        if not at.any():
            continue
        rows, memory, patterns = batch.prompt_index.tolist(), session.memory(), Recording()
        losses = run_losses(session, batch, at, patterns.hooks(held), remember=memory)
        clean[rows] = per_sequence(losses)
        for group, found in zip(groups, changed, strict=True):
            hooks, start = ablation(group, replacement, batch), group[0].layer
            hooks += [(s, lambda _, p=p: p) for s, p in patterns.items() if s.layer > start]
            losses = run_losses(session, batch, at, hooks, shortcut=Shortcut(memory, start))
            found[rows] = per_sequence(losses)
    if (lacking := int(np.isnan(clean).sum())) == len(prompts):
        raise InputError("No pair of tokens repeats in any prompt, so induction predicts none.")
    if lacking:
        warn(f"Induction predicts no token of {lacking} prompt(s), which are left out.")
    return clean, dict(zip(groups, changed, strict=True))


def _keys(
    session: Session, chosen: list[Head], joint: bool, prompts: Prompts | None
) -> dict[str, Any]:
    keys = pd.DataFrame(head_columns(chosen))
    if joint:
        missing = pd.array([None], dtype="Int64")
        keys = pd.DataFrame({"layer": missing, "head": missing, "label": ["+".join(keys["label"])]})
    if prompts is not None:
        vocabulary = session.vocabulary
        texts = prompts.texts or [
            vocabulary.text(ids[int(ids[0] == vocabulary.bos_id) :].tolist()) for ids in prompts.ids
        ]
        each = pd.DataFrame({"prompt_index": np.arange(len(prompts)), "prompt": texts})
        keys = each.merge(keys, how="cross")
    return dict(keys.items())


@known_options
@contextmanager
def ablated(
    model: Any,
    heads: Any,
    *,
    method: str = "mean",
    reference: Any = None,
    seed: int = 0,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    tokenizer: Any = None,
    dtype: Any = "float32",
) -> Iterator[None]:
    """Ablate heads in every forward pass inside the block.

    `reference` is the prompts that give the mean or the resamples; by default, random repeats.
    """
    check_method(method)
    subject = take_live(model, "cp.ablated", tokenizer)

    def prepared(session: Session) -> tuple[Session, list[Head], Replacement]:
        chosen = session.heads(heads)
        if method == "zero" or not chosen:
            return session, chosen, zeros
        return session, chosen, prepare(session, method, chosen, session.prompts(reference))

    options = Options(seed=seed, prepend_bos=prepend_bos, truncate=truncate, dtype=dtype)
    session, chosen, replacement = in_session(subject, options, prepared)
    edits = ablation_edits(chosen, replacement)
    with hook_user_runs(subject.adapter, session.anatomy, edits, own_runs=True) as (changes, calls):
        uncompiled(changes, subject)
        what = {"heads": [head.label for head in chosen], "method": method}
        note_ablation(changes, subject.adapter, what)

        def check_reached(stream: Tensor) -> Tensor:
            missed = sorted(set(by_layer(chosen)) - calls.current.layers)
            if missed and calls.current.tokens is not None and not this_thread.own_run:
                raise UnsupportedModelError(
                    f"This forward pass never ran the attention of layer {missed[0]}, so its heads "
                    "were not ablated. Does a hook, or the model's own code, pass over that layer?"
                )
            return stream

        if session.anatomy.unembed is not None:
            changes.wrap(session.anatomy.unembed, at_input(check_reached))
        yield
