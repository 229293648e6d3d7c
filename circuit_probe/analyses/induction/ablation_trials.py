"""The causal tests of an induction circuit: what ablating some heads does to others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from jaxtyping import Float
from torch import Tensor

from circuit_probe.analyses.induction.direct_logits import HeadLogits, HeadPath
from circuit_probe.engine.following.pass_runner import check_finite
from circuit_probe.engine.places.ablation_values import Replacement, ablation
from circuit_probe.engine.runs.next_token_loss import counted_positions, per_sequence, run_losses
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.runs.shortcuts import Shortcut
from circuit_probe.engine.sites import Site
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.inputs.prompts.score_targets import induction_targets
from circuit_probe.labels import Head, by_layer
from circuit_probe.models.hooks.attention import Attention
from circuit_probe.models.hooks.attention_hooks import Hook


@dataclass
class Trial:
    """Heads to ablate together on the first `n` sequences, and what that did to each sequence."""

    heads: list[Head]
    n: int
    wants_drops: bool = False
    drops: dict[tuple[str, Head], Float[np.ndarray, "sequence"]] = field(default_factory=dict)
    """By input and reading head: the fall in its score, or through values in its direct logit."""

    def __post_init__(self) -> None:
        self.losses: Float[np.ndarray, "sequence"] = np.full(self.n, np.nan)


@dataclass
class TrialRunner:
    """Runs trials, and fills in their results. A trial with no heads keeps its NaN losses."""

    session: Session
    prompts: Prompts
    replacement: Replacement

    def measure_drops(
        self, trials: Sequence[Trial], readers: Sequence[Head], path: HeadPath | None
    ) -> Float[np.ndarray, "sequence"]:
        """Fill in the trials' losses and the readers' drops, and return the clean losses."""
        session, clean = self.session, np.empty(len(self.prompts))
        for batch, due in self._batches(trials, "Testing heads"):
            at, rows = counted_positions(batch, self.prompts), batch.prompt_index.tolist()
            direct = None if path is None else HeadLogits(path, batch, at, [*by_layer(readers)])
            comparison, memory = _Comparison(batch, readers, direct), session.memory()
            losses = run_losses(session, batch, at, comparison.clean(), remember=memory)
            clean[rows] = per_sequence(losses)
            for trial in due:
                hooks = comparison.ablated(trial) if trial.wants_drops else []
                self._run(trial, batch, hooks, Shortcut(memory, min(trial.heads).layer))
        return clean

    def measure_losses(self, trials: Sequence[Trial]) -> None:
        """Fill in only the losses. The trials share the layers before the first ablated head."""
        for batch, due in self._batches(trials, "Testing the circuit"):
            memory, start = self.session.memory(), min((min(t.heads).layer for t in due), default=0)
            if start:
                self.session.run(
                    batch.tokens, [(Site("z", start), lambda _: None)], remember=memory
                )
            for trial in due:
                self._run(trial, batch, [], Shortcut(memory, start))

    def _run(
        self, trial: Trial, batch: Batch, hooks: list[tuple[Site, Hook]], resume: Shortcut
    ) -> None:
        hooks = ablation(trial.heads, self.replacement, batch) + hooks
        at = counted_positions(batch, self.prompts)
        losses = run_losses(self.session, batch, at, hooks, shortcut=resume)
        trial.losses[batch.prompt_index.tolist()] = per_sequence(losses)

    def _batches(self, trials: Sequence[Trial], label: str) -> Iterator[tuple[Batch, list[Trial]]]:
        """Each batch, with the trials that cover it. No batch crosses the end of a trial."""
        stops = sorted({len(self.prompts), *(trial.n for trial in trials)})
        for start, stop in zip([0, *stops], stops, strict=False):
            part = replace(self.prompts, ids=self.prompts.ids[start:stop])
            for batch in self.session.batches(part, label):
                batch.prompt_index += start
                yield batch, [trial for trial in trials if trial.heads and trial.n >= stop]


class _Comparison:
    """Gives reading heads one input from an ablated run, and the other two from the clean run."""

    def __init__(self, batch: Batch, heads: Sequence[Head], direct: HeadLogits | None) -> None:
        self._batch, self._heads, self._direct = batch, by_layer(heads), direct
        self._targets = induction_targets(batch.tokens, batch.mask)
        self._clean: dict[int, tuple[Attention, Float[np.ndarray, "batch head"]]] = {}
        self._value_readers: dict[int, Tensor] = {}

    def clean(self) -> list[tuple[Site, Hook]]:
        """The hooks for the clean run, which must come first."""

        def read(layer: int, attention: Attention) -> None:
            check_finite(layer, attention, self._batch)
            self._clean[layer] = (attention, self._score(attention, attention, layer))

        hooks = [(Site("view", layer), partial(read, layer)) for layer in self._heads]
        return [*hooks, *(self._direct.hooks if self._direct else [])]

    def ablated(self, trial: Trial) -> list[tuple[Site, Hook]]:
        """The hooks for a trial's run, which fill in its drops."""
        rows = self._batch.prompt_index.tolist()

        def read(layer: int, attention: Attention) -> None:
            check_finite(layer, attention, self._batch)
            clean, score = self._clean[layer]
            falls = {
                "key": score - self._score(clean, attention, layer),
                "query": score - self._score(attention, clean, layer),
                "value": self._value_fall(clean, attention, layer),
            }
            for name, fall in falls.items():
                for head, column in zip(self._heads[layer], fall.T, strict=True):
                    key = (name, Head(layer, head))
                    trial.drops.setdefault(key, np.zeros(trial.n))[rows] = column

        later = [layer for layer in self._heads if layer > min(trial.heads).layer]
        return [(Site("view", layer), partial(read, layer)) for layer in later]

    def _score(
        self, queries: Attention, keys: Attention, layer: int
    ) -> Float[np.ndarray, "batch head"]:
        totals = queries.with_keys_of(keys, self._heads[layer]).on([self._targets])[0]
        counted = (self._targets.count > 0).sum(1, keepdim=True).cpu()
        return (totals.cpu().double().sum(1) / counted).numpy()

    def _value_fall(
        self, clean: Attention, ablated: Attention, layer: int
    ) -> Float[np.ndarray, "batch head"]:
        heads = self._heads[layer]
        if self._direct is None:
            return np.full((clean.shape[0], len(heads)), np.nan)
        if layer not in self._value_readers:
            self._value_readers[layer] = self._direct.value_reader(layer, heads, clean)
        reader = self._value_readers[layer].transpose(1, 2)
        lost = (clean.values()[:, heads] - ablated.values()[:, heads]).to(reader)
        return (lost * reader).sum((2, 3)).cpu().double().numpy()
