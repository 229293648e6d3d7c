"""`cp.plot`, and the one list from which it picks a figure. To add a figure, add a line."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from circuit_probe.errors import InputError, known_options
from circuit_probe.views.diagrams.painting import plot_circuit
from circuit_probe.views.facets import plain_table
from circuit_probe.views.plots import attribution_plots as ranked
from circuit_probe.views.plots import direction_plots, score_plots, text_plots, token_plots
from circuit_probe.views.plots.effect_plots import plot_effects, plot_faithfulness
from circuit_probe.views.plots.sweep_plot import plot_sweep

FIGURES: dict[str, Callable[..., Figure]] = {
    "<circuit>": plot_circuit,
    "<induction>": plot_circuit,
    "<prediction>": plot_circuit,
    "<neurons>": plot_effects,
    "<steering>": direction_plots.plot_steering,
    "<comparison>": text_plots.plot_comparison,
    "<patterns>": token_plots.plot_pattern,
    "query_pos key_pos": token_plots.plot_pattern,
    "step <several>": plot_sweep,
    "model jobs": plot_sweep,
    "model does_task": plot_sweep,
    "source target effect_first": plot_circuit,
    "source target acts_at": plot_circuit,
    "accuracy accuracy_shuffled": direction_plots.plot_directions,
    "strength shift fluent": direction_plots.plot_steering,
    "token kl": text_plots.plot_comparison,
    "difference effect": text_plots.plot_parts,
    "effect": plot_effects,
    "source target": plot_circuit,
    "size faithfulness": plot_faithfulness,
    "prompt_index gap": text_plots.plot_gaps,
    "kind excess": score_plots.plot_composition,
    "<chance>": score_plots.plot_scores,
    "induction": score_plots.plot_scores,
    "previous_token": score_plots.plot_scores,
    "duplicate_token": score_plots.plot_scores,
    "copying": score_plots.plot_scores,
    "qk_rank": score_plots.plot_scores,
    "next_token loss": token_plots.plot_token_losses,
    "label loss_change": ranked.plot_ablation,
    "query_source key_source": ranked.plot_explanation,
    "test score": score_plots.plot_profile,
    "token context": token_plots.plot_examples,
    "label logit": ranked.plot_attribution,
    "input_token probability": token_plots.plot_lens,
}
"""What each figure needs: a table's columns, or a result's `<kind>`. The first match is drawn.

`<several>` asks for more than one model or training step, and `<chance>` for any score `x` that
has `x_chance` beside it.
"""


def plot(result: object, **options: Any) -> Figure:
    """Draw a result or a table, with the figure that suits it.

    A table is known by its columns alone, so a filtered one will do, or one read from a CSV file.
    To choose another figure, such as a circuit's faithfulness, call its `plot_` function.

    Args:
        result: Any `cp.Result`, a `cp.Patterns` pass that has been run, or one of our tables.
        **options: `ax`, to draw into axes of your own instead of a new figure; and any other
            option of the `plot_` function that draws it, such as `top_k` or `head`.

    Returns:
        A matplotlib figure.

    Example:
        >>> cp.plot(cp.score_heads("wired-2l", "abcabc")).savefig("scores.pdf")
    """
    if isinstance(result, pd.Series | pd.DataFrame):
        table = plain_table(result, [], "the call")
        several = (table.filter(["model", "step"]).nunique() > 1).any()
        has = {*table, "<several>"} if several else {*table}
        has |= {"<chance>" for name in table if f"{name}_chance" in table}
        refusal = f"There is no figure for a table with the columns {list(table)}."
    else:
        has = {"<patterns>" if hasattr(result, "matrix") else f"<{getattr(result, 'kind', '')}>"}
        refusal = (
            f"cp.plot draws a result, a table or a cp.Patterns pass, not a {type(result).__name__}."
            " Read a file with cp.read_circuit or cp.read_table, and call another pass's .table()."
        )
    for needs, figure in FIGURES.items():
        if has >= set(needs.split()):
            return known_options(figure)(result, **options)
    raise InputError(refusal)
