"""The causal tests of an induction circuit: what ablating some heads does to others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Float

from circuit_probe.data.batches import Batch, Prompts
from circuit_probe.data.heads import Head, by_layer
from circuit_probe.data.targets import induction_targets
from circuit_probe.models.attention import Attention
from circuit_probe.models.interception import Hook
from circuit_probe.passes.replacements import Replacement, ablation
from circuit_probe.runtime.audience import check_finite
from circuit_probe.runtime.losses import (
    counted_positions,
    per_sequence,
    run_losses,
)
from circuit_probe.runtime.session import Session
from circuit_probe.runtime.shortcuts import Shortcut
from circuit_probe.runtime.sites import Site


@dataclass
class Trial:
    """One set of heads to ablate, and what to measure. Results have a row for each sequence."""

    heads: list[Head]
    wants_drops: bool
    wants_loss: bool
    losses: Float[np.ndarray, "sequence"]
    key_drops: dict[Head, Float[np.ndarray, "sequence"]]
    query_drops: dict[Head, Float[np.ndarray, "sequence"]]

    @classmethod
    def of(cls, heads: Sequence[Head], n: int, *, drops: bool = False, loss: bool = False) -> Trial:
        return cls(list(heads), drops, loss, np.full(n, np.nan), {}, {})


def run_trials(
    session: Session,
    prompts: Prompts,
    trials: Sequence[Trial],
    induction_heads: Sequence[Head],
    replacement: Replacement,
) -> Float[np.ndarray, "sequence"]:
    """Fill in the trials, and return the clean losses. A trial with no heads stays empty."""
    trials = [trial for trial in trials if trial.heads]
    clean_losses = np.empty(len(prompts))
    for batch in session.batches(prompts, "Testing the circuit"):
        at, rows = counted_positions(batch, prompts), batch.prompt_index.tolist()
        comparison = _Comparison(batch, induction_heads)
        memory = session.memory()
        clean = run_losses(session, batch, at, comparison.clean(), remember=memory)
        clean_losses[rows] = per_sequence(clean)
        for trial in trials:
            hooks = ablation(trial.heads, replacement, batch)
            hooks += comparison.ablated(trial) if trial.wants_drops else []
            resume = Shortcut(memory, min(trial.heads).layer)
            if trial.wants_loss:
                losses = run_losses(session, batch, at, hooks, shortcut=resume)
                trial.losses[rows] = per_sequence(losses)
            else:
                session.run(batch.tokens, hooks, shortcut=resume)
    return clean_losses


class _Comparison:
    """Scores induction heads with the queries of one run and the keys of another."""

    def __init__(self, batch: Batch, heads: Sequence[Head]) -> None:
        self._batch, self._heads = batch, by_layer(heads)
        self._targets = induction_targets(batch.tokens, batch.mask)
        self._clean: dict[int, tuple[Attention, Float[np.ndarray, "batch head"]]] = {}

    def clean(self) -> list[tuple[Site, Hook]]:
        def read(layer: int, attention: Attention) -> None:
            check_finite(layer, attention, self._batch)
            self._clean[layer] = (attention, self._score(attention, attention, layer))

        return [(Site("view", layer), partial(read, layer)) for layer in self._heads]

    def ablated(self, trial: Trial) -> list[tuple[Site, Hook]]:
        rows = self._batch.prompt_index.tolist()

        def read(layer: int, attention: Attention) -> None:
            check_finite(layer, attention, self._batch)
            clean, score = self._clean[layer]
            for drops, queries, keys in (
                (trial.key_drops, clean, attention),
                (trial.query_drops, attention, clean),
            ):
                fall = score - self._score(queries, keys, layer)
                for head, column in zip(self._heads[layer], fall.T, strict=True):
                    drops.setdefault(Head(layer, head), np.zeros(len(trial.losses)))[rows] = column

        later = [layer for layer in self._heads if layer > min(trial.heads).layer]
        return [(Site("view", layer), partial(read, layer)) for layer in later]

    def _score(
        self, queries: Attention, keys: Attention, layer: int
    ) -> Float[np.ndarray, "batch head"]:
        totals = queries.with_keys_of(keys, self._heads[layer]).on([self._targets])[0]
        counted = (self._targets.count > 0).sum(1, keepdim=True).cpu()
        return (totals.cpu().double().sum(1) / counted).numpy()
