"""`cp.find_steering`: the layer and strength at which a direction changes whole replies.

The effect on one token keeps rising up to the last layer, where an edit merely writes that token
again and again. So trials are judged by their replies, as the unedited model reads them
(`jury.py`).

1. Split each set in three. The first gives the vectors, and the line between the sets' replies.
2. On the second, try each layer and strength, and choose a fluent one with a large shift.
3. On the third, report that trial beside a random vector of its length.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import product

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from typing_extensions import Unpack

from circuit_probe.analyses.directions.compare_models import kl_divergence
from circuit_probe.analyses.directions.fitting import mean_difference, with_control
from circuit_probe.analyses.directions.jury import CHOOSE, FIT, REPORT, Jury, summary
from circuit_probe.analyses.directions.likeness import SetRuns
from circuit_probe.analyses.directions.sets import CLEAR_GAP, GroupsLike, Sets, SetsLike, read_sets
from circuit_probe.analyses.directions.steering_result import Steering
from circuit_probe.analyses.directions.trials import Trial
from circuit_probe.analyses.results import two_places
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

_DEPTHS = np.linspace(0.4, 0.9, 6)
"""The layers to try, as shares of the model's depth."""

Vectors = dict[int, Float[np.ndarray, "d_model"]]
"""By layer."""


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
    jury = Jury(session, read, n_new, judge)
    tables, why_none = _choose_and_test(jury, vectors, strengths)
    tables["vectors"] = pd.DataFrame(
        [(f"L{layer}", layer, vector) for layer, vector in vectors.items()],
        columns=list(Steering.columns["vectors"]),
    )
    settings = {"strengths": strengths, "max_new_tokens": n_new, "seed": session.options.seed}
    settings |= {"positions": str(positions)}
    settings |= {"judge": None if judge is None else getattr(judge, "__name__", "function")}
    attrs = session.attrs(read.settings | settings)
    whole = {
        name: make_table(tables.get(name, pd.DataFrame()).reindex(columns=list(columns)), attrs)
        for name, columns in Steering.columns.items()
    }
    return Steering(**whole, why_none=why_none)


def _choose_and_test(
    jury: Jury, vectors: Vectors, strengths: Sequence[float]
) -> tuple[dict[str, pd.DataFrame], str]:
    """The tables, as far as the work got, and why no edit was found if none was."""
    if np.isnan(jury.gap_sem):
        return {}, "Too many of one set's own replies are empty: the model ends its text at once."
    if not abs(jury.gap) > CLEAR_GAP * jury.gap_sem:
        return {}, (
            f"The sets' own replies do not clearly differ: their gap is {jury.gap:.3g} ± "
            f"{jury.gap_sem:.2g}, under {CLEAR_GAP} standard errors."
        )
    grid = pd.DataFrame(product(vectors, strengths), columns=["layer", "strength"])
    trials = [Trial(row.layer, row.strength * vectors[row.layer]) for row in grid.itertuples()]
    grid = grid.join(summary(jury.try_out(trials, CHOOSE)))
    choice = _choice(grid[grid["fluent"]])
    tables = {
        "trials": grid.assign(label=grid["layer"].map("L{}".format), chosen=grid.index == choice)
    }
    if choice is None:
        return tables, f"None of the {len(trials)} trials gave fluent replies. Try lower strengths."

    session, chosen = jury.session, trials[choice]
    _, (random,) = with_control(chosen.vector[None], [[session.options.seed]])
    tested = [chosen, Trial(chosen.layer, random)]
    replies = jury.try_out(tested, REPORT)
    tables["checks"] = summary(replies).assign(
        condition=["no_edit", "edit", "random"], side_effect=[0, *_side_effects(session, tested)]
    )
    tables["replies"] = _side_by_side(session, jury.sets, replies)
    _, by_edit, by_chance = replies.pivot(
        index="trial", columns="prompt", values="shift"
    ).to_numpy()
    lead, sem, count = mean_and_sem(np.stack([by_edit, by_edit - by_chance], 1))
    if (lead > margin(sem, count)).all():
        return tables, ""
    return tables, (
        f"The best fluent trial shifts held-out replies by {two_places(lead[0], sem[0])}, which "
        f"does not clearly beat no edit and a random vector's {two_places(by_chance.mean())}."
    )


def _choice(fluent: pd.DataFrame) -> int | None:
    """Of the trials within a standard error of the largest shift, the least surprising."""
    if fluent.empty:
        return None
    largest = fluent.loc[fluent["shift"].idxmax()]
    return fluent["surprise"][fluent["shift"] >= largest["shift"] - largest["shift_sem"]].idxmin()


def _side_by_side(session: Session, sets: Sets, replies: pd.DataFrame) -> pd.DataFrame:
    """A row for each prompt. A chat is shown by its last user message."""
    table = replies.pivot(index="prompt", columns="trial", values="text")
    table.columns = ["text", "text_edited", "text_random"]
    prompts = sets.prompts.select(table.index.tolist())
    shown = list(session.texts(prompts))
    for row, roles in enumerate(prompts.roles or ()):
        for role, start, stop in roles.messages:
            if role == "user" and stop > start:
                shown[row] = session.vocabulary.text(prompts.ids[row][start:stop].tolist())
    return table.assign(prompt_index=table.index - sets.samples.is_first.sum(), prompt=shown)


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
) -> Vectors:
    places = locate(session, [Place("residual", layer) for layer in layers])
    runs, fitted = SetRuns(session, sets, positions), sets.parts == FIT
    if len(runs.names) > 1:
        raise InputError("A vector is taken at one position, span or role, and several were given.")
    with Bar("Reading activations", int(fitted.sum())) as bar:
        activations = runs.activations(places, bar, fitted)
    is_first = sets.samples.is_first[fitted]
    return {
        layer: mean_difference(x[fitted], is_first).astype(np.float32)
        for layer, (x,) in zip(layers, activations, strict=True)
    }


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
