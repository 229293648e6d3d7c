"""`cp.plot`, and the one list from which it picks a figure. To add a figure, add a line."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from circuit_probe.errors import InputError, known_options
from circuit_probe.views.diagrams.circuit_diagram import plot_circuit
from circuit_probe.views.plots.attribution_plots import plot_attribution, plot_lens
from circuit_probe.views.plots.composition_plot import plot_composition
from circuit_probe.views.plots.effect_plots import plot_effects
from circuit_probe.views.plots.faithfulness_plot import plot_faithfulness
from circuit_probe.views.plots.head_plots import plot_ablation, plot_explanation, plot_profile
from circuit_probe.views.plots.pattern_plot import plot_pattern
from circuit_probe.views.plots.score_plots import plot_scores
from circuit_probe.views.plots.sweep_plot import plot_sweep
from circuit_probe.views.plots.token_plots import plot_examples, plot_token_losses

FIGURES: dict[str, Callable[..., Figure]] = {
    "kind:circuit": plot_circuit,
    "kind:induction": plot_circuit,
    "kind:prediction": plot_circuit,
    "kind:neurons": plot_faithfulness,
    "kind:patterns": plot_pattern,
    "query_pos key_pos": plot_pattern,
    "several:step": plot_sweep,
    "model jobs": plot_sweep,
    "model does_task": plot_sweep,
    "source target effect_first": plot_circuit,
    "source target acts_at": plot_circuit,
    "effect": plot_effects,
    "source target": plot_circuit,
    "size faithfulness": plot_faithfulness,
    "kind excess": plot_composition,
    "label induction": plot_scores,
    "label previous_token": plot_scores,
    "label duplicate_token": plot_scores,
    "next_token loss": plot_token_losses,
    "label loss_change": plot_ablation,
    "query_source key_source": plot_explanation,
    "test score": plot_profile,
    "token context": plot_examples,
    "label logit": plot_attribution,
    "input_token probability": plot_lens,
}
"""What each figure needs, first match first: a result's kind, or a table's columns."""


def plot(result: object, **options: Any) -> Figure:
    """Draw a result or a table, with the figure that suits it.

    A table is known by its columns alone, so a filtered one will do, or one read from a CSV file.
    To choose the figure yourself, call one of the `plot_` functions.

    Args:
        result: Any `cp.Result`, a `cp.Patterns` pass that has been run, or one of our tables.
        options: Those of the `plot_` function that draws it, such as `ax=`, `top_k=` or `head=`.

    Returns:
        A matplotlib figure.

    Example:
        >>> cp.plot(cp.score_heads("wired-2l", "abcabc")).savefig("scores.pdf")
    """
    has = _features(result)
    for needs, figure in FIGURES.items():
        if has >= set(needs.split()):
            return known_options(figure)(result, **options)
    raise InputError(f"There is no figure for a {type(result).__name__}.")


def _features(result: object) -> set[str]:
    if isinstance(result, pd.Series | pd.DataFrame):
        table = pd.DataFrame(result)
        several = "step" in table and table["step"].nunique() > 1
        return {*table, *table.index.names, *["several:step"] * several}
    return {f"kind:{'patterns' if hasattr(result, 'matrix') else getattr(result, 'kind', '')}"}
