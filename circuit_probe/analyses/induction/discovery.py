"""`cp.find_induction_circuit`.

1. Score every head on random repeats. Those that attend like induction heads are the *readers*.
2. Choose the earlier heads that may feed them, the *sources*, from gradients and from the weights.
3. On fresh repeats, ablate each source and each reader. That gives the edges and the roles.
4. Ablate all the induction heads together, and as many other heads as a control.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from typing_extensions import Unpack

from circuit_probe.analyses.heads.head_scores import HeadScores
from circuit_probe.analyses.induction import head_roles
from circuit_probe.analyses.induction.ablation_trials import Trial, TrialRunner
from circuit_probe.analyses.induction.account import InductionCircuit
from circuit_probe.analyses.induction.candidates import Evidence, candidates, estimate_effects
from circuit_probe.analyses.induction.direct_logits import HeadLogits, HeadPath
from circuit_probe.analyses.induction.edge_tables import edge_table, joint_table
from circuit_probe.analyses.steering.ablation_controls import draw_controls
from circuit_probe.analyses.weights.composition import Composer
from circuit_probe.analyses.weights.copying import copying_table
from circuit_probe.analyses.weights.folding import fold
from circuit_probe.engine.following.pass_runner import run_passes
from circuit_probe.engine.options import InductionOptions
from circuit_probe.engine.places.ablation_values import Means
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.next_token_loss import counted_positions, require_loss
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Hooks, Site
from circuit_probe.errors import UnsupportedModelError, check_integer, check_number
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.labels import Head, by_layer
from circuit_probe.progress import track
from circuit_probe.tables import make_table, mean_and_sem

T = TypeVar("T")

_LARGE = 10**7
"""In a model with more parameters, a single head is ablated on only a quarter of the sequences."""
_FEWEST_SEQUENCES = 8
"""That quarter is at least this many, so that a standard error means something."""
_GRADIENT_SEQUENCES = 2
"""Gradients only rank the sources, and two sequences hold dozens of repeated tokens."""


@analysis
def find_induction_circuit(
    model: Model,
    *,
    min_score: float = 0.3,
    min_drop: float = 0.05,
    max_sources: int = 16,
    n_sequences: int = 32,
    **options: Unpack[InductionOptions],
) -> InductionCircuit:
    """Find the heads that do induction and the heads that feed them, and test both by ablation.

    An induction head continues a repeat: [a][b] … [a] → [b].

    Args:
        model: A model, or a name or path that `cp.load` takes.
        min_score: The previous-token or induction score that a head needs for that role.
        min_drop: The fall in a head's score, when it loses a source, that makes an edge.
        max_sources: The most earlier heads to ablate one by one. Each costs a forward pass.
        n_sequences: How many random repeats choose the heads. As many fresh ones test them.
        **options: `seq_len`, `period`, `seed`, `prepend_bos`, `tokenizer`, `batch_size` and
            `dtype`.

    Returns:
        An `InductionCircuit`, which prints its finding, and holds it as tables.

    Example:
        >>> print(cp.find_induction_circuit("wired-2l", n_sequences=2, seq_len=21))
        wired-2l has an induction circuit: 1 induction head, 1 with a verified source. ...
    """
    session = open_session(model, n_sequences=n_sequences, **options)
    thresholds = {
        "min_score": check_number("min_score", min_score, 0, 1),
        "min_drop": check_number("min_drop", min_drop, 0, 1),
        "max_sources": check_integer("max_sources", max_sources, low=0),
    }
    choosing, fresh, few = _sequences(session, thresholds)
    n, path = len(fresh), _attempt(lambda: HeadPath(session), [])
    refusals: list[str] = []
    heads, means = _measure(session, choosing, path)
    copying = _attempt(lambda: _copying(session), refusals) or {}

    looks, sign = head_roles.attention_roles(heads, min_score), head_roles.logit_sign(heads)
    previous = head_roles.heads_where(heads, looks == "previous_token", "previous_token")
    logits = dict(zip(session.all_heads(), heads["direct_logit"].where(sign != 0), strict=True))
    readers = {head: logits[head] for head in head_roles.heads_where(heads, looks == "induction")}
    evidence = _attempt(lambda: _composition(session, list(readers)), refusals) or {}
    sample = replace(choosing, ids=choosing.ids[:_GRADIENT_SEQUENCES])
    effects = estimate_effects(session, sample, readers, means.replace, path) if max_sources else {}
    ranked = candidates(previous, list(readers), effects, evidence, min_drop)
    sources = ranked[:max_sources]

    # Unless a reader's direct logit is clearly positive, its role rests on the loss, so it is
    # ablated on all the sequences.
    sizes = dict.fromkeys(sources, few) | {h: few if readers[h] > 0 else n for h in readers}
    singles = {head: Trial([head], size, head in sources) for head, size in sizes.items()}
    conditions = {"previous_token_ablated": Trial(previous, n, wants_drops=True)}
    runner = TrialRunner(session, fresh, means.replace)
    clean = runner.measure_drops([*singles.values(), *conditions.values()], list(readers), path)
    heads = _with_roles(heads, session.all_heads(), singles, clean, copying, min_score)

    induction, suppressors = (
        head_roles.heads_where(heads, heads["role"] == role) for role in ("induction", "suppressor")
    )
    busy, seed = {*previous, *readers}, session.options.seed
    (control,) = draw_controls(induction, busy, session.n_heads, 1, seed) or [()]
    later = {"induction_ablated": Trial(induction, n), "control": Trial(list(control), n)}
    later |= {"suppressor_ablated": Trial(suppressors, n)} if suppressors else {}
    runner.measure_losses(list(later.values()))

    attrs, targets = session.attrs(fresh.settings), {h: readers[h] for h in induction + suppressors}
    edges = edge_table([singles[head] for head in sources], targets, evidence, min_drop)
    joint = joint_table(conditions["previous_token_ablated"], {h: readers[h] for h in induction})
    return InductionCircuit(
        heads=heads,
        edges=make_table(edges, attrs),
        joint=make_table(joint, attrs),
        losses=make_table(_losses(clean, conditions | later), attrs),
        n_untested=len(ranked) - len(sources),
        why_no_weights=next(iter(refusals), ""),
    )


def _attempt(work: Callable[[], T], refusals: list[str]) -> T | None:
    """The work's result. If this model does not allow it, note why, and go on without it."""
    try:
        return work()
    except UnsupportedModelError as error:
        refusals.append(str(error))
        return None


def _sequences(session: Session, thresholds: dict[str, float]) -> tuple[Prompts, Prompts, int]:
    """The repeats that choose heads, those that test them, and how many test a single head."""
    asked = session.options.n_sequences
    n = few = check_integer("n_sequences", 32 if asked is None else asked, low=2)
    if sum(weight.numel() for weight in session.adapter.network.parameters()) > _LARGE:
        few = min(n, max(_FEWEST_SEQUENCES, n // 4))
    session.require_logits()
    drawn = session.with_options(n_sequences=2 * n).prompts(None)
    require_loss(drawn)
    drawn.settings |= {"n_sequences": n, "n_sequences_per_head": few, **thresholds}
    # Testing heads on the sequences that chose them would flatter them.
    return replace(drawn, ids=drawn.ids[:n]), replace(drawn, ids=drawn.ids[n:]), few


def _measure(
    session: Session, prompts: Prompts, path: HeadPath | None
) -> tuple[pd.DataFrame, Means]:
    """Every head's scores, direct logit and mean output, from one run."""
    layers = session.layers(None)
    scores = HeadScores()
    means = Means([Site("z", layer) for layer in layers], session.vocabulary.bos_id)
    logits = np.full((len(prompts), len(layers), session.n_heads), np.nan)

    def forward(batch: Batch, hooks: Hooks) -> None:
        at = counted_positions(batch, prompts)
        direct = None if path is None else HeadLogits(path, batch, at, layers)
        session.run(batch.tokens, [*hooks, *means.hooks(batch), *(direct.hooks if direct else [])])
        for column, layer in enumerate(layers):
            logits[batch.prompt_index.tolist(), column] = direct.of_heads(layer) if direct else None

    run_passes(session, prompts, [scores], forward)
    heads = scores.table()
    mean, sem, _ = mean_and_sem(logits)
    heads["direct_logit"], heads["direct_logit_sem"] = mean.ravel(), sem.ravel()
    return heads, means


def _copying(session: Session) -> dict[str, pd.Series]:
    found = {"copying": copying_table(fold(session))["copying"]}
    if any(sublayer.kind == "mlp" for sublayer in session.stream.sublayers):
        found["copying_effective"] = copying_table(fold(session), "effective")["copying"]
    return found


def _composition(session: Session, readers: Sequence[Head]) -> Evidence:
    weights, evidence, first = fold(session), {}, min(session.layers(None), default=0)
    composer = Composer(weights)
    layers = by_layer(head for head in readers if head.layer > first)
    for index, chosen in track(list(layers.items()), "Composing weights"):
        found = composer.key_scores_and_terms(index, weights.layer(index), chosen)
        scores, terms = (each.T.tolist() for each in found)
        for head, score, term in zip(chosen, scores, terms, strict=True):
            pairs = zip(score, term, strict=True)
            evidence[Head(index, head)] = dict(zip(session.all_heads(), pairs, strict=False))
    return evidence


def _with_roles(
    heads: pd.DataFrame,
    order: list[Head],
    singles: dict[Head, Trial],
    clean: np.ndarray,
    copying: dict[str, pd.Series],
    min_score: float,
) -> pd.DataFrame:
    """The score table, with what each head's ablation did, and the role that follows."""
    changes = np.full((len(clean), len(heads)), np.nan)
    for head, trial in singles.items():
        changes[: trial.n, order.index(head)] = trial.losses - clean[: trial.n]
    heads["loss_change"], heads["loss_change_sem"], heads["loss_change_n"] = mean_and_sem(changes)
    columns = {
        "role": head_roles.roles(heads, min_score),
        "copying": np.nan,
        "copying_effective": np.nan,
    }
    for name, values in (columns | copying).items():
        heads.insert(heads.columns.get_loc("direct_logit"), name, values)
    heads["borderline"] = head_roles.borderline(heads, min_score)
    return heads


def _losses(clean: np.ndarray, conditions: dict[str, Trial]) -> dict[str, Any]:
    losses = np.stack([clean, *(trial.losses for trial in conditions.values())], axis=1)
    loss, sem, _ = mean_and_sem(losses)
    change, change_sem, _ = mean_and_sem(losses - clean[:, None])
    ablated = [[], *(sorted(trial.heads) for trial in conditions.values())]
    return {
        "condition": ["clean", *conditions],
        "loss": loss,
        "loss_sem": sem,
        "ablated": [" ".join(head.label for head in heads) for heads in ablated],
        "n_heads": list(map(len, ablated)),
        "loss_change": change,
        "loss_change_sem": change_sem,
    }
