"""The pass that scores previous-token, duplicate-token and induction heads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Shaped

from circuit_probe.analyses.heads.recorder import Recorder
from circuit_probe.engine.pass_protocol import AttentionView, Start
from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.prompts.score_targets import (
    SCORES,
    Detector,
    Targets,
    detected,
    real_positions,
)
from circuit_probe.labels import parse_layers
from circuit_probe.tables import head_columns, make_table, mean_and_sem

_KEY_COLUMNS = ("layer", "head", "label", "prompt", "prompt_index", "group")
_SUFFIXES = ("", "_sem", "_chance", "_n", "_queries")
"""Each score has a column with each of these endings, in one table or another."""

Scores = Float[np.ndarray, "prompt score layer head"]


class HeadScores(Recorder):
    """A pass that scores every head, on all the prompts that it has seen since `reset()`.

    Give it to `cp.attach` or `cp.run`. In a training loop, set its `step` before each forward
    pass, and ask for `table(by_step=True)`.

    Args:
        layers: The layers to score. All, if left out.
        detectors: More scores, by name. Each is a function from one prompt's ids `[pos]` to a
            boolean mask `[query, key]` of the keys that count.

    Example:
        >>> model, scores = cp.load("wired-2l"), cp.HeadScores()
        >>> with cp.attach(model, scores):
        ...     logits = model("abcd abcd")
        >>> scores.table().nlargest(1, "induction")["label"].item()
        'L1H0'
        >>> scores.reset()
    """

    needs_values = False

    def __init__(
        self,
        *,
        layers: Iterable[int] | None = None,
        detectors: Mapping[str, Detector] | None = None,
    ) -> None:
        self.layers = parse_layers(layers)
        self._detectors = _checked(detectors)
        self._names = [*SCORES, *self._detectors]
        # A record for each prompt, in one array. Many small arrays, kept between a model's large
        # temporary ones, would fragment memory.
        self._records: Shaped[np.ndarray, "prompt"] = np.zeros(0)
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._records = np.zeros(0, self._records.dtype)
        self._batch: torch.Tensor | None = None

    def on_start(self, start: Start) -> None:
        super().on_start(start)
        if not self._seen:
            scores, layers = len(self._names), len(self._layers)
            fields: list[Any] = [
                ("scores", float, (scores, layers, self._n_heads)),
                ("reached", bool, (layers,)),
                ("chance", float, (scores,)),
                ("queries", np.int64, (scores,)),
            ]
            self._records = np.zeros(0, np.dtype(fields, align=True))

    def on_attention(self, view: AttentionView) -> None:
        if self._batch is not view.prompt_index:
            self._begin(view)
        totals = view.attention_on(self._targets).cpu().double().sum(3).transpose(0, 1).numpy()
        column = self._layers.index(view.layer)
        with np.errstate(invalid="ignore"):
            self._records["scores"][self._rows, :, column] = totals / self._queries[..., None]
        self._records["reached"][self._rows, column] = True

    def _begin(self, view: AttentionView) -> None:
        """Find a new batch's targets, which all its layers share, and the chance level.

        A score is the attention on a query's targets, averaged over the queries that have one.
        """
        marks = [detected(*named, view.tokens, view.mask) for named in self._detectors.items()]
        wanted: list[str | torch.Tensor] = [*SCORES, *marks]
        self._targets: list[Targets] = [view.targets(each) for each in wanted]
        self._batch, self._rows = view.prompt_index, self._admit(view)
        if (lacking := int(self._rows.max()) + 1 - len(self._records)) > 0:
            more = np.zeros(max(lacking, len(self._records)), self._records.dtype)
            more["scores"] = np.nan
            self._records = np.concatenate([self._records, more])
        queries = torch.stack([(each.count > 0).sum(1) for each in self._targets], dim=1)
        visible = torch.stack([each.visible for each in self._targets], dim=1).cpu().double()
        uniform = visible / (real_positions(view.mask).cpu()[:, None] + 1)
        self._records["queries"][self._rows] = self._queries = queries.cpu().numpy()
        self._records["chance"][self._rows] = (uniform.sum(2) / queries.cpu()).numpy()

    def table(self, by_prompt: bool = False, *, by_step: bool = False) -> pd.DataFrame:
        """The scores so far.

        Args:
            by_prompt: Give rows for each prompt, instead of their mean.
            by_step: Keep steps apart. A step is the value last given to `step`, or else the
                count of forward passes and runs.

        Returns:
            The table of `cp.score_heads`, with a column `step` if asked for.
        """
        if not by_step:
            return self._table(by_prompt, None)
        if "step" in self._names:
            raise InputError("The detector's name 'step' clashes with by_step's column. Rename it.")
        steps = [self._seen[number].step for number in self._numbers()]
        return self._table(by_prompt, steps, "step")

    def _table(
        self, by_prompt: bool, groups: Sequence[Any] | None, key: str = "group"
    ) -> pd.DataFrame:
        """`groups` has a name for each prompt, which goes in the column `key`."""
        # A model with no layers has no heads, and so a table with no rows.
        headless = getattr(self, "_layers", None) == []
        numbers = [] if headless else self._numbers()
        records = self._records[numbers]
        self._warn_of_gaps(records["reached"], records["queries"])
        scores, chance, queries = records["scores"], records["chance"], records["queries"]
        heads = [(layer, head) for layer in self._layers for head in range(self._n_heads)]
        if by_prompt:
            columns: dict[str, Any] = {
                "prompt_index": np.repeat(np.array(numbers, dtype=np.int64), len(heads)),
                "prompt": np.repeat(np.array(self._prompt_texts(numbers), object), len(heads)),
            }
            if groups is not None:
                columns[key] = pd.Series(groups).repeat(len(heads)).to_numpy()
            columns |= {k: np.tile(v, len(numbers)) for k, v in head_columns(heads).items()}
            for index, name in enumerate(self._names):
                columns[name] = scores[:, index].ravel()
                columns[f"{name}_chance"] = chance[:, index].repeat(len(heads))
                columns[f"{name}_queries"] = queries[:, index].repeat(len(heads))
        elif groups is None or headless:
            columns = head_columns(heads) | self._summary(scores, chance)
        else:
            codes, names = pd.factorize(pd.Series(groups))
            parts = []
            for code, name in enumerate(names):
                summary = self._summary(scores[codes == code], chance[codes == code])
                keys = {key: [name] * len(heads), **head_columns(heads)}
                parts.append(pd.DataFrame(keys | summary))
            columns = dict(pd.concat(parts, ignore_index=True).items())
        return make_table(columns, self._described(layers=self.layers, scores=self._names))

    def _summary(self, scores: Scores, chance: Float[np.ndarray, "prompt score"]) -> dict[str, Any]:
        columns = {}
        for index, name in enumerate(self._names):
            values = scores[:, index]
            mean, sem, count = mean_and_sem(values)
            baseline = np.where(np.isnan(values), np.nan, chance[:, index, None, None])
            columns[name], columns[f"{name}_sem"] = mean.ravel(), sem.ravel()
            columns[f"{name}_chance"] = mean_and_sem(baseline)[0].ravel()
            columns[f"{name}_n"] = count.ravel()
        return columns

    def _warn_of_gaps(self, reached: np.ndarray, queries: np.ndarray) -> None:
        if not reached.all():
            missed = [self._layers[column] for column in np.flatnonzero(~reached.all(0))]
            warn(
                f"Some forward passes stopped before layers {missed}. Those layers' scores cover "
                "fewer prompts (see the _n columns), and are NaN if there were none."
            )
        lacking = zip(self._names, (queries == 0).sum(0), strict=True)
        if counts := [f"{name} in {count}" for name, count in lacking if count]:
            warn(
                f"Of {len(queries)} prompt(s), no query has a target for {', '.join(counts)}. Such "
                "a prompt's score is NaN, and is left out of the mean. The induction and "
                "duplicate_token scores need a token that repeats."
            )


def _checked(detectors: Mapping[str, Detector] | None) -> dict[str, Detector]:
    if detectors is not None and not isinstance(detectors, Mapping):
        raise InputError('detectors must map names to functions, as in {"first": function}.')
    taken = {*_KEY_COLUMNS, *(name + suffix for name in SCORES for suffix in _SUFFIXES)}
    for name, detector in (detectors or {}).items():
        if not isinstance(name, str) or not name or not callable(detector):
            raise InputError(f"The detector {name!r} must have a name and be a function.")
        columns = {name + suffix for suffix in _SUFFIXES}
        if columns & taken:
            raise InputError(f"The detector's name {name!r} clashes with a column. Rename it.")
        taken |= columns
    return dict(detectors or {})
