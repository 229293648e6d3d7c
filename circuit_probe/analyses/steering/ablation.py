"""`cp.ablate_heads`: removing heads, and measuring what the model loses."""

from __future__ import annotations

from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd
from typing_extensions import Unpack

from circuit_probe.analyses.attribution.token_losses import chosen_tokens, induction_predicts
from circuit_probe.analyses.steering.ablation_controls import Group, against_controls, controls_for
from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.options import ScoringOptions
from circuit_probe.engine.places.ablation_values import (
    AblationMethod,
    Replacement,
    check_method,
    head_edits,
    head_slices,
    prepare,
)
from circuit_probe.engine.runs.edited_runs import BaseRun
from circuit_probe.engine.runs.edits import SiteEdit
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.next_token_loss import (
    TokenMask,
    counted_positions,
    per_sequence,
    predicting,
    require_loss,
    run_losses,
)
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Recording, Site
from circuit_probe.errors import InputError, check_choice, check_integer, warn
from circuit_probe.inputs.prompts.batches import Prompts
from circuit_probe.inputs.prompts.positions import PositionsLike
from circuit_probe.labels import Head, HeadsLike
from circuit_probe.progress import Bar
from circuit_probe.tables import head_columns, make_table, mean_and_sem


@analysis
def ablate_heads(
    model: Model,
    heads: HeadsLike | None,
    prompts: PromptsLike | None = None,
    *,
    method: AblationMethod = "mean",
    joint: bool = False,
    reference: PromptsLike | None = None,
    by_prompt: bool = False,
    controls: int = 0,
    keep_patterns: bool = False,
    where: Literal["all", "induction_predicts"] = "all",
    positions: PositionsLike = None,
    **options: Unpack[ScoringOptions],
) -> pd.DataFrame:
    """Measure how much the loss rises when a head's output is replaced.

    Args:
        model: A live model, or a name or path to load.
        heads: The heads to ablate, one at a time. `None` is every head.
        prompts: Text, ids or chats on which to measure the loss. Of a chat with a reply, only the
            assistant's tokens count. `None` is random repeats, on which only the tokens that
            induction can know count.
        method: What replaces the output. `"mean"` is its mean over the reference; `"resample"` its
            value on another of the reference's prompts; `"zero"` is zeros.
        joint: Ablate all of the heads at once.
        reference: The prompts that give those means or values. `None` is `prompts`.
        by_prompt: Give rows for each prompt.
        controls: How many random sets of other heads, from the same layers, to compare with.
        keep_patterns: Hold all attention at its clean value, so that only values carry the change.
        where: `"induction_predicts"` counts only the tokens that follow an earlier pair.
        positions: The tokens whose loss counts, such as `"user"`, `-1` or a `cp.Span`. The heads
            are still ablated at every token.
        **options: `n_sequences`, `seq_len`, `period`, `seed`, `prepend_bos`, `truncate`,
            `tokenizer`, `batch_size`, `dtype`.

    Returns:
        A row for each head: `layer, head, label, loss_clean, loss_ablated, loss_change,
        loss_change_sem`, in nats a token. `by_prompt` adds `prompt_index, prompt`, and has no
        `_sem`. `controls` adds `control_mean, control_sd, p_value, n_controls, control_size`.

    Example:
        >>> table = cp.ablate_heads("wired-2l", ["L1H0", "L1H1"], n_sequences=2)
        >>> table["loss_change"].round(1).tolist()
        [5.0, 0.0]
    """
    check_method(method)
    session = open_session(model, **options)
    check_choice("where", where, ("all", "induction_predicts"))
    controls, chosen = check_integer("controls", controls, low=0), session.heads(heads)
    if not chosen:
        raise InputError(f"{session.name} has no heads to ablate.")
    read = session.prompts(prompts)
    tokens, settings = chosen_tokens(session, read, positions, prompts)
    if tokens is None:
        require_loss(read)
    source = read if reference is None else session.own_prompts(reference)
    groups = [tuple(sorted(chosen))] if joint else [(head,) for head in chosen]
    drawn = controls_for(groups, session.n_heads, controls, session.options.seed)
    tried = list(dict.fromkeys(chain(groups, *drawn)))
    replacement = prepare(session, method, head_slices(sorted(set(chain(*tried)))), source)
    clean, changed = _losses(session, read, tried, replacement, keep_patterns, where, tokens)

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
    settings |= {"method": method, "joint": joint, "seed": session.options.seed}
    settings |= {"controls": controls, "keep_patterns": keep_patterns, "where": where}
    return make_table(columns, session.attrs(read.settings | settings))


def _losses(
    session: Session,
    prompts: Prompts,
    groups: list[Group],
    replacement: Replacement,
    keep_patterns: bool,
    where: str,
    tokens: list[TokenMask] | None,
) -> tuple[np.ndarray, dict[Group, np.ndarray]]:
    """Each prompt's loss, clean and without each group. NaN where no token counts."""
    clean, *changed = np.full((1 + len(groups), len(prompts)), np.nan)
    lowest = min(group[0].layer for group in groups)
    held = [Site("pattern", i) for i in session.layers(None) if keep_patterns and i > lowest]
    with Bar("Ablating", len(prompts) * len(groups)) as bar:
        for rows in session.plan(prompts):
            batch = prompts.batch(rows, session.device)
            memory, patterns = session.memory(), Recording()
            if where == "all":
                at = counted_positions(batch, prompts, tokens)
            else:
                at = predicting(batch, tokens) & induction_predicts(batch)
            if not at.any():
                bar.advance(len(rows) * len(groups))
                continue
            losses = run_losses(session, batch, at, patterns.hooks(held), remember=memory)
            clean[rows] = per_sequence(losses)
            variants = [
                head_edits(group, replacement, batch)
                + [SiteEdit(site, x) for site, x in patterns.items() if site.layer > group[0].layer]
                for group in groups
            ]
            base = BaseRun(session, memory, batch.mask.cpu(), at.cpu())
            for run, found in zip(base.edited(variants), changed, strict=True):
                losses = run_losses(session, batch, at, run.hooks, shortcut=run.shortcut)
                found[rows] = per_sequence(losses)
                bar.advance(len(rows))
    if (lacking := int(np.isnan(clean).sum())) == len(prompts):
        raise InputError(
            "No token that counts repeats an earlier pair, so induction predicts none."
        )
    if lacking:
        warn(f"Induction predicts no token of {lacking} prompt(s), which are left out.")
    return clean, dict(zip(groups, changed, strict=True))


def _keys(
    session: Session, chosen: list[Head], joint: bool, prompts: Prompts | None
) -> dict[str, pd.Series]:
    keys = pd.DataFrame(head_columns(chosen))
    if joint:
        missing = pd.array([None], dtype="Int64")
        keys = pd.DataFrame({"layer": missing, "head": missing, "label": ["+".join(keys["label"])]})
    if prompts is not None:
        texts = session.texts(prompts)
        each = pd.DataFrame({"prompt_index": np.arange(len(prompts)), "prompt": texts})
        keys = each.merge(keys, how="cross")
    return dict(keys.items())
