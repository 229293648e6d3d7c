"""`cp.find_steering`: the layer and strength at which a direction changes whole replies.

The effect on one token keeps rising up to the last layer, where an edit merely writes that token
again and again. So trials are judged by their replies, as the unedited model reads them.

1. Split each set in three. The first gives the vectors, and the line between the sets' replies.
2. On the second, try each layer and strength, and choose a fluent one with a large shift.
3. On the third, report that trial beside a random vector of its length.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from typing_extensions import Unpack

from circuit_probe.analyses.directions.compare_models import kl_divergence
from circuit_probe.analyses.directions.fitting import mean_difference, with_control
from circuit_probe.analyses.directions.likeness import SetRuns
from circuit_probe.analyses.directions.sets import CLEAR_GAP, GroupsLike, Sets, SetsLike, read_sets
from circuit_probe.analyses.directions.steering_result import Steering
from circuit_probe.analyses.directions.trials import Replies, Trial, read_replies, write_replies
from circuit_probe.analyses.results import two_places
from circuit_probe.analyses.steering.generation import continuation
from circuit_probe.engine.options import SeededRunOptions
from circuit_probe.engine.places.places import locate
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.engine.runs.session import Session
from circuit_probe.engine.sites import Site
from circuit_probe.errors import InputError, check_integer, check_number
from circuit_probe.inputs.prompts.positions import Position
from circuit_probe.inputs.prompts.reference import bundled_reference
from circuit_probe.labels import Place, parse_layers
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table, margin, mean_and_sem

FLUENT_RISES = {"surprise": 1.2, "repetition": 0.1}
"""How much higher each may be than with no edit, in replies that count as fluent."""
_DEPTHS = np.linspace(0.4, 0.9, 6)
"""The layers to try, as shares of the model's depth."""
_MOST_REPLIES = 32
"""How many of each set's prompts in each part get replies. The vectors use all of their part."""
_FIT, _CHOOSE, _REPORT = range(3)

Mask = Bool[np.ndarray, "prompt"]


@analysis
def find_steering(
    model: Model,
    sets: SetsLike,
    *,
    layers: Iterable[int] | None = None,
    strengths: Iterable[float] = (1, 1.5, 2, 3),
    positions: Position = "end",
    max_new_tokens: int = 16,
    judge: Callable[[str], float] | None = None,
    label_column: str | None = None,
    towards: Hashable | None = None,
    groups: GroupsLike | None = None,
    **options: Unpack[SeededRunOptions],
) -> Steering:
    """Find an edit that makes the replies to one set of prompts like those to another.

    Args:
        model: A live model, or a name or path to load.
        sets: Two sets of any sizes, such as `{"story": requests, "plain": questions}`, or their
            file. Replies to the second are steered towards those to the first.
        layers: The layers whose stream to try. By default six, across the middle and late depth.
        strengths: The multiples to try of each layer's vector, the difference of the sets' means.
        positions: Where in the prompts those means are taken; a span or a role is averaged.
        max_new_tokens: How much of each reply is written and judged.
        judge: A function from a reply's text to a number. By default, a reply's number is where
            the unedited model's middle layer puts it, on the line between the sets' own replies.
        label_column: The file's column that says which set each prompt is in.
        towards: The set to steer towards. By default the first one, and in a file the label that
            sorts last, such as 1 or true.
        groups: Related prompts, which stay on one side of every split. For each set, a name for
            each prompt's group; or the file's column of those.
        **options: The shared ones.

    Returns:
        A `Steering`. Print it for the finding, and pass its `.edit` to `cp.generate`.

    Example:
        >>> cues = "cdefghijklmn"
        >>> sets = {"a": [f"{x}aaa" for x in cues], "b": [f"{x}bbb" for x in cues]}
        >>> cp.find_steering("wired-2l", sets, strengths=[1, 2]).trials["label"].tolist()
        ['L1', 'L1']
    """
    listed = strengths if isinstance(strengths, Iterable) else [strengths]
    strengths = sorted({check_number("A strength", each, 1e-6, 1e6) for each in listed})
    n_new = check_integer("max_new_tokens", max_new_tokens, 2, 10_000)
    if not strengths or not (judge is None or callable(judge)):
        raise InputError("strengths must list some numbers, and any judge must be a function.")
    session = open_session(model, **options)
    session.require_logits()
    read = read_sets(session, sets, 3, label_column, towards, groups)
    _check_room(session, read, n_new)
    spread = {min(round(depth * session.n_layers), session.n_layers - 1) for depth in _DEPTHS}
    layers = parse_layers(layers) or sorted(spread)
    vectors = _fit_vectors(session, read, layers, positions)
    settings = {"strengths": strengths, "max_new_tokens": n_new, "seed": session.options.seed}
    settings |= {"judge": None if judge is None else getattr(judge, "__name__", "function")}
    labels = [f"L{layer}" for layer in layers]
    tables = {"vectors": pd.DataFrame({"label": labels, "layer": layers, "vector": vectors})}

    def result(why_none: str = "") -> Steering:
        attrs = session.attrs(read.settings | settings)
        whole = {
            name: pd.DataFrame(columns=list(x)) for name, x in Steering.columns.items()
        } | tables
        return Steering(
            **{name: make_table(x, attrs) for name, x in whole.items()}, why_none=why_none
        )

    jury = _Jury(session, read, n_new, judge, Trial(layers[0], 0 * vectors[0]))
    if not abs(jury.gap) > CLEAR_GAP * jury.gap_sem:
        return result(
            f"The sets' own replies do not clearly differ: their gap is {jury.gap:.3g} ± "
            f"{jury.gap_sem:.2g}, under {CLEAR_GAP} standard errors."
        )
    grid = list(product(zip(layers, vectors, strict=True), strengths))
    trials = [Trial(layer, strength * vector) for (layer, vector), strength in grid]
    table = jury.try_out(trials, _CHOOSE)[0][1:].reset_index(drop=True)
    table["label"] = [f"L{trial.layer}" for trial in trials]
    table["layer"], table["strength"] = (
        [x.layer for x in trials],
        [strength for _, strength in grid],
    )
    table["chosen"] = table.index == _choice(table[table["fluent"]])
    tables["trials"] = table[list(Steering.columns["trials"])]
    if not table["chosen"].any():
        return result(f"None of the {len(trials)} trials gave fluent replies. Try lower strengths.")

    chosen = trials[table["chosen"].argmax()]
    random = Trial(chosen.layer, with_control(chosen.vector[None], [[session.options.seed]])[1][0])
    checks, shifts, tables["replies"] = jury.try_out([chosen, random], _REPORT)
    checks.insert(0, "condition", ["no_edit", "edit", "random"])
    tables["checks"] = checks.assign(side_effect=[0, *_side_effects(session, [chosen, random])])
    tables["replies"].columns = list(Steering.columns["replies"])
    lead, sem, count = mean_and_sem(np.stack([shifts[1], shifts[1] - shifts[2]], 1))
    if (lead > margin(sem, count)).all():
        return result()
    best, control = (two_places(*row) for row in checks[["shift", "shift_sem"]][1:].to_numpy())
    return result(
        f"The best fluent trial shifts held-out replies by {best}, which does not clearly beat no "
        f"edit and a random vector's {control}."
    )


def _choice(fluent: pd.DataFrame) -> Hashable | None:
    """Of the trials within a standard error of the largest shift, the least surprising."""
    if fluent.empty:
        return None
    largest = fluent.loc[fluent["shift"].idxmax()]
    return fluent["surprise"][fluent["shift"] >= largest["shift"] - largest["shift_sem"]].idxmin()


class _Jury:
    """Judges the replies of trials against the sets' own, which it writes first."""

    def __init__(
        self, session: Session, sets: Sets, n_new: int, judge: Any, no_edit: Trial
    ) -> None:
        self.session, self.sets, self.n_new, self.judge = session, sets, n_new, judge
        samples, draw = sets.samples, np.random.default_rng(session.options.seed)
        order = draw.permutation(len(sets.prompts))[samples.rank]
        drawn = pd.Series(order).groupby([sets.parts, samples.is_first]).rank("dense")
        self._asked: Mask = (drawn <= _MOST_REPLIES).to_numpy()
        (replies,), (streams,), (surprise,) = self._replies([no_edit], self._asked, "Replying")
        numbers = np.flatnonzero(self._asked)
        self._own = dict(zip(numbers, zip(replies, streams, surprise, strict=True), strict=True))
        fitted = (sets.parts[numbers] == _FIT) & ~np.isnan(surprise)
        is_first = samples.is_first[numbers][fitted]
        both = is_first.any() and not is_first.all()
        self._line = mean_difference(streams[fitted], is_first) if both else streams[0] * np.nan
        scores = np.full(len(sets.prompts), np.nan)
        scores[numbers] = self._scores(numbers, [replies], streams[None])[0]
        # The prompts that gave the line would overstate the gap along it.
        self.gap, self.gap_sem = samples.gap(scores, (sets.parts != _FIT) | (judge is not None))

    def try_out(
        self, trials: Sequence[Trial], part: int
    ) -> tuple[pd.DataFrame, Float[np.ndarray, "trial prompt"], pd.DataFrame]:
        """On one part of the second set: a row for no edit and then for each trial, each prompt's
        shift, and the prompts with their replies."""
        among = self._asked & (self.sets.parts == part) & ~self.sets.samples.is_first
        numbers = np.flatnonzero(among)
        own = zip(*(self._own[number] for number in numbers), strict=True)
        edited = self._replies(trials, among, "Trying edits")
        replies, streams, surprise = ([list(x), *rest] for x, rest in zip(own, edited, strict=True))
        scores = self._scores(numbers, replies, np.array(streams))
        # An unchanged reply has no shift, whatever rounding says, and nor has an empty one.
        changed = [
            [x != plain for x, plain in zip(each, replies[0], strict=True)] for each in replies
        ]
        shifts = np.where(changed, np.nan_to_num((scores - scores[0]) / self.gap), 0)
        table = pd.DataFrame(
            dict(zip(("shift", "shift_sem"), mean_and_sem(shifts.T), strict=False))
        )
        table["surprise"] = mean_and_sem(np.array(surprise).T)[0]
        table["repetition"] = [np.mean([repetition(reply) for reply in each]) for each in replies]
        rises = table[list(FLUENT_RISES)] - table.loc[0, list(FLUENT_RISES)]
        table["fluent"] = (rises <= pd.Series(FLUENT_RISES)).all(axis=1)
        texts = [self._texts(numbers, each) for each in replies]
        in_set = numbers - self.sets.samples.is_first.sum()
        shown = pd.DataFrame(dict(enumerate([in_set, list(map(self._prompt, numbers)), *texts])))
        return table, shifts, shown

    def _replies(
        self, trials: Sequence[Trial], among: Mask, description: str
    ) -> tuple[
        Replies, Float[np.ndarray, "trial prompt d_model"], Float[np.ndarray, "trial prompt"]
    ]:
        prompts = self.sets.prompts.select(np.flatnonzero(among).tolist())
        with Bar(description, len(trials) * len(prompts) * self.n_new) as bar:
            replies = write_replies(self.session, prompts, trials, self.n_new, bar)
        with Bar("Reading replies", (len(trials) + 1) * len(prompts)) as bar:
            return replies, *read_replies(self.session, prompts, replies, bar)

    def _scores(
        self, numbers: Any, replies: Replies, streams: Float[np.ndarray, "trial prompt d_model"]
    ) -> Float[np.ndarray, "trial prompt"]:
        if self.judge is None:
            return streams @ self._line
        verdicts = [[self.judge(text) for text in self._texts(numbers, x)] for x in replies]
        return np.array([list(map(_number, each)) for each in verdicts])

    def _texts(self, numbers: Any, replies: Sequence[list[int]]) -> list[str]:
        prompts = (self.sets.prompts.ids[number].tolist() for number in numbers)
        return [
            continuation(self.session.vocabulary, *x) for x in zip(prompts, replies, strict=True)
        ]

    def _prompt(self, number: int) -> str:
        """As typed; of a chat, its last user message."""
        prompts = self.sets.prompts
        for role, start, stop in reversed(prompts.roles[number].messages if prompts.roles else ()):
            if role == "user" and stop > start:
                return self.session.vocabulary.text(prompts.ids[number][start:stop].tolist())
        return self.session.texts(prompts)[number]


def repetition(reply: Sequence[int]) -> float:
    """The share of a reply's pairs of neighbouring tokens that came before."""
    pairs = list(pairwise(reply))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def _number(verdict: Any) -> float:
    try:
        if np.isfinite(float(verdict)) and not isinstance(verdict, str):
            return float(verdict)
    except (TypeError, ValueError):
        pass
    raise InputError(f"The judge returned {verdict!r:.60}, but must return a finite number.")


def _check_room(session: Session, sets: Sets, n_new: int) -> None:
    if not session.n_layers or session.edits_by_position:
        raise InputError(
            "find_steering needs a model with layers, and with no open edit that chooses positions."
        )
    for number, ids in enumerate(sets.prompts.ids):
        if session.n_ctx is not None and len(ids) + n_new > session.n_ctx:
            raise InputError(
                f"{sets.name(number)} has {len(ids)} tokens, so {n_new} more would pass the "
                f"model's context of {session.n_ctx}. Shorten it, or lower max_new_tokens."
            )


def _fit_vectors(
    session: Session, sets: Sets, layers: Sequence[int], positions: Position
) -> list[Float[np.ndarray, "d_model"]]:
    places = locate(session, [Place("residual", layer) for layer in layers])
    runs, fitted = SetRuns(session, sets, positions), sets.parts == _FIT
    if len(runs.names) > 1:
        raise InputError("A vector is taken at one position, span or role, and several were given.")
    with Bar("Reading activations", int(fitted.sum())) as bar:
        activations = runs.activations(places, bar, fitted)
    is_first = sets.samples.is_first[fitted]
    return [mean_difference(x[fitted], is_first).astype(np.float32) for (x,) in activations]


def _side_effects(session: Session, trials: Sequence[Trial]) -> list[float]:
    """For each, the mean KL divergence on the bundled text, when every token of it is edited."""
    text = bundled_reference(
        session.vocabulary, session.n_ctx, prepend_bos=session.options.prepend_bos
    )
    divergences: list[list[torch.Tensor]] = [[] for _ in trials]
    for batch in session.batches(text, "Measuring side effects"):
        plain = session.run(batch.tokens, logits_at=batch.mask)
        for trial, found in zip(trials, divergences, strict=True):
            vector = torch.from_numpy(trial.vector).float()
            add = (Site("residual", trial.layer), lambda x, v=vector: x + v.to(x))
            edited = session.run(batch.tokens, [add], logits_at=batch.mask)
            found.append(kl_divergence(plain, edited))
    return [float(torch.cat(each).mean()) for each in divergences]
