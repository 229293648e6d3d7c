"""A head's role, by Olsson et al.'s two criteria: where it attends, and what its output does."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.labels import Head
from circuit_probe.tables import margin

# Standard errors are so small that, with no floor, a negligible effect would decide a role.
MIN_LOGIT = 0.05
"""The smallest direct logit that counts."""
MIN_LOSS = 0.01
"""The smallest change in loss that counts, in nats."""
_BORDERLINE = 0.99
"""The confidence level of the intervals within which a role must not change."""


def clear_of_chance(attention: Any, chance: Any) -> Any:
    """Whether it is twice what even attention gives, or half way from that to all of it."""
    return attention >= np.minimum(2 * chance, (1 + chance) / 2)


def attention_roles(heads: pd.DataFrame, min_score: float) -> np.ndarray:
    """By attention alone: the higher of the two scores, if that reaches `min_score`."""
    induction, previous = (
        heads[name].where(clear_of_chance(heads[name], heads[f"{name}_chance"]), -1)
        for name in ("induction", "previous_token")
    )
    higher = np.where(induction >= previous, "induction", "previous_token")
    return np.where(np.maximum(induction, previous) >= min_score, higher, "").astype(object)


def roles(heads: pd.DataFrame, min_score: float) -> np.ndarray:
    """A head that attends like an induction head must also raise the token, or lower the loss."""
    direct, loss = logit_sign(heads), _sign(heads, "loss_change", heads["loss_change_n"], MIN_LOSS)
    # Where the direct logit cannot be read, the loss must speak for it.
    direct = np.where(heads["direct_logit"].isna(), loss, direct)
    by_output = np.select([(direct > 0) | (loss > 0), direct < 0], ["induction", "suppressor"], "")
    found = attention_roles(heads, min_score)
    return np.where(found == "induction", by_output, found).astype(object)


def logit_sign(heads: pd.DataFrame) -> np.ndarray:
    """1 or −1 where a head clearly raises or lowers the token's logit, and otherwise 0."""
    return _sign(heads, "direct_logit", heads["induction_n"], MIN_LOGIT)


def borderline(heads: pd.DataFrame, min_score: float) -> np.ndarray:
    """Whether values within the 99% intervals would give another role."""
    names = ["previous_token", "induction", "direct_logit", "loss_change"]
    counts = [heads["previous_token_n"], *[heads["induction_n"]] * 2, heads["loss_change_n"]]
    sems = heads[[f"{name}_sem" for name in names]].to_numpy()
    margins = np.nan_to_num(margin(sems, np.stack(counts, axis=1), _BORDERLINE))
    columns = {name: column.to_numpy() for name, column in heads.items()}

    def outcome(signs: tuple[int, ...]) -> np.ndarray:
        values = heads[names].to_numpy() + margins * signs
        moved = pd.DataFrame(columns | dict(zip(names, values.T, strict=True)))
        # A head just short of the score was never ablated, so its other criterion is unknown.
        return attention_roles(moved, min_score) + roles(moved, min_score)

    found = outcome((0, 0, 0, 0))
    # The ends of the intervals that could change a role: signs for the two attention scores, and
    # then for the two effects.
    ends = product([(-1, 1), (1, -1), (-1, -1)], [(-1, -1), (1, 1)])
    return np.any([outcome(scores + effects) != found for scores, effects in ends], axis=0)


def heads_where(heads: pd.DataFrame, chosen: np.ndarray, by: str = "induction") -> list[Head]:
    """The heads of the chosen rows, highest in the column `by` first."""
    rows = heads[chosen].sort_values(by, ascending=False, kind="stable")
    return [Head(*pair) for pair in rows[["layer", "head"]].to_numpy().tolist()]


def _sign(heads: pd.DataFrame, name: str, count: pd.Series, floor: float) -> np.ndarray:
    """1 or −1 where the mean reaches the floor and its 95% interval leaves out zero; else 0."""
    mean = heads[name].to_numpy()
    bar = np.maximum(floor, margin(heads[f"{name}_sem"].to_numpy(), count))
    return np.where(abs(mean) >= bar, np.sign(mean), 0)
