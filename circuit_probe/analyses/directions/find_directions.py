"""`cp.find_directions`: where a model tells two sets of prompts apart, and whether it uses that.

1. A direction is the first set's mean activation minus the second's. For a task, the sets are the
   clean prompts and the corrupt ones.
2. The prompts are split in two halves, and each is tested with the other's direction: how well it
   *reads* the set (`fitting.py`), and whether the model *uses* it. For that, it is added to the
   second set's activations (`likeness.py`), or a task is patched along it (`along_pairs.py`).
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from typing_extensions import Unpack

from circuit_probe.analyses.directions import fitting
from circuit_probe.analyses.directions.along_pairs import PairRuns
from circuit_probe.analyses.directions.likeness import SetRuns
from circuit_probe.analyses.directions.sets import GroupsLike, Samples, SetsLike, read_sets
from circuit_probe.analyses.patching.task_argument import TaskLike
from circuit_probe.argument_types import TokenLike
from circuit_probe.engine.options import SeededRunOptions
from circuit_probe.engine.places.places import locate
from circuit_probe.engine.runs.entry import Model, analysis, open_session
from circuit_probe.errors import InputError, check_choice
from circuit_probe.inputs.prompts.positions import PositionsLike
from circuit_probe.labels import Place, PlacesLike, parse_places
from circuit_probe.progress import Bar
from circuit_probe.tables import make_table

MAX_BYTES = 2**32
"""For the activations, which are all held at once."""

_FITS = {
    "mean": fitting.mean_difference,
    "logistic": fitting.logistic,
    "singular": fitting.singular,
}


@analysis
def find_directions(
    model: Model,
    task: TaskLike | SetsLike,
    *,
    at: PlacesLike | None = None,
    positions: PositionsLike = None,
    method: Literal["mean", "logistic"] = "mean",
    answers: TokenLike | Iterable[TokenLike] | None = None,
    wrong: TokenLike | Iterable[TokenLike] | None = None,
    label_column: str | None = None,
    towards: Hashable | None = None,
    groups: GroupsLike | None = None,
    **options: Unpack[SeededRunOptions],
) -> pd.DataFrame:
    """Find the direction that tells two sets of prompts apart, and test whether the model uses it.

    Every figure is measured on one half of the prompts with the other half's direction.

    Args:
        model: A live model, or a name or path to load.
        task: Two sets of any sizes, such as `{"story": requests, "plain": questions}`, or their
            file. Or a `cp.Task`, its file or its name, with its clean and corrupt prompts.
        at: The places to look in. By default, the stream that enters each layer.
        positions: Where to look; a span or a role is averaged. For sets, `"end"` by default. For a
            task, every index if its prompts have one length, and otherwise those that it names.
        method: `"mean"` is the difference of the sets' means, and `"logistic"` a linear probe's
            direction. Where a task's pairs go both ways, as singular and plural do, their mean
            cancels. It is then replaced by their first singular vector, if the task has `wrong`.
        answers, wrong: For sets, tokens on which to measure the effect, as a task does. By default
            it is measured on all the tokens that one set's predictions favour over the other's.
        label_column: The file's column that says which set each prompt is in.
        towards: The set that the direction points to. By default the first one, and in a file the
            label that sorts last, such as 1 or true.
        groups: Related prompts, which stay on one side of every split. For each set, a name for
            each prompt's group; or the file's column of those.
        **options: The shared ones.

    Returns:
        A row for each place (`label`) and `position`. `accuracy` is that of a threshold on the
        direction, with both sets weighted equally, and `accuracy_shuffled` the same with the labels
        shuffled. `effect` is the share of the gap between the sets' predictions that adding the
        vector to the second set closes; for a task, that patching along it restores. `random` is
        the same for random directions. `vector` is a NumPy array for `cp.Edit`, which is fitted on
        all prompts by `method`, points `towards` a set or an answer, and is as long as the sets
        differ along it. `token` is the first prompt's. `attrs["halves"]` lists the prompts or pairs
        of each half, with the second set's numbered after the first's.

    Example:
        >>> cues = "cdefghij"
        >>> sets = {"a": [f"{x}ay{x}" for x in cues], "b": [f"{x}by{x}" for x in cues]}
        >>> related = {"a": list(cues), "b": list(cues)}
        >>> found = cp.find_directions("wired-2l", sets, at=["L0", "final"], groups=related)
        >>> found[["accuracy", "effect"]].round(1).abs().to_numpy().tolist()
        [[0.5, 0.0], [1.0, 1.0]]
    """
    check_choice("method", method, ("mean", "logistic"))
    session = open_session(model, **options)
    seed, every_layer = (
        session.options.seed,
        [Place("residual", i) for i in range(session.n_layers)],
    )
    places = locate(session, (every_layer or ["final"]) if at is None else parse_places(at))
    runs: SetRuns | PairRuns
    if isinstance(task, Mapping) or label_column is not None:
        sets = read_sets(session, task, 2, label_column, towards, groups)  # type: ignore[arg-type]
        runs = SetRuns(session, sets, positions, answers, wrong)
    elif any(each is not None for each in (answers, wrong, towards, groups)):
        raise InputError(
            "answers, wrong, towards and groups describe two sets, and this is a task."
        )
    else:
        runs = PairRuns(session, task, positions, places)
    n_rows, n_prompts = len(places) * len(runs.names), len(runs.halves)
    if (size := 4 * n_prompts * len(runs.names) * sum(x.width for x in places)) > MAX_BYTES:
        raise InputError(
            f"These activations would take {size / 2**30:.1f} GB, and the limit is "
            f"{MAX_BYTES / 2**30:g}. Name fewer places with at=, or fewer positions."
        )

    rows, tested = [], {place: list[np.ndarray]() for place in places}
    with Bar("Reading activations", n_prompts) as bar:
        activations = runs.activations(places, bar)
    with Bar("Fitting directions", n_rows) as bar:
        for place, by_position in zip(places, activations, strict=True):
            for position, x in zip(runs.names, by_position, strict=True):
                own_method, is_first, target = runs.contrast(x, method)
                row, by_half = _fitted(
                    x, replace(runs.samples, is_first=is_first), runs.halves, own_method, seed
                )
                where = {
                    "label": place.place.label,
                    "layer": place.site.layer,
                    "position": position,
                }
                rows.append(where | row | {"towards": target, "token": runs.token(position)})
                tested[place].append(by_half)
                bar.advance()
    del activations
    effects, sems = runs.effects(tested)

    table = pd.DataFrame(rows)
    table["effect"], table["effect_sem"], table["random"] = effects[:, 0], sems, effects[:, 1]
    first = ["label", "position", "effect", "effect_sem", "random", "vector", "token"]
    table = table[[*first, *table.columns.drop(first)]]
    return make_table(table, runs.attrs(method=method, seed=seed))


def _fitted(
    x: fitting.Activations,
    samples: Samples,
    halves: Int[np.ndarray, "prompt"],
    method: str,
    seed: int,
) -> tuple[dict[str, Any], Float[np.ndarray, "half width"]]:
    """One row's columns about reading, and the vector that each half is tested with."""
    fit, is_first = _FITS[method], samples.is_first
    by_half = fitting.for_each_half(fit, x, is_first, halves)
    accuracy, sem, shuffled = np.nan, np.nan, np.nan
    # A task of many answers has no two classes for its singular vector to tell apart.
    if method != "singular" or 2 * is_first.sum() == len(is_first):
        accuracy, sem = fitting.accuracy(x, samples, halves, by_half)
        shuffled = fitting.shuffled_accuracy(x, samples, halves, fit, seed)
    row = {"accuracy": accuracy, "accuracy_sem": sem, "accuracy_shuffled": shuffled}
    return row | {"method": method, "vector": fit(x, is_first).astype(np.float32)}, np.stack(
        by_half
    )
