"""The commands that survey a model: `score`, `check` and `report`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import circuit_probe as cp
from circuit_probe.cli import shared_flags as o
from circuit_probe.cli.flag_groups import flag, given, integers, refuse
from circuit_probe.cli.output import Output, Plot
from circuit_probe.cli.terminal import SCORES, STRONG, note, say

_BEST_HEADS = 8


def score(
    model: o.Model,
    prompts: o.Prompts,
    repeats: o.Repeats,
    running: o.Running,
    output: Output,
    plot: Plot,
    group_column: Annotated[str | None, flag("Prompts", "The file's column of groups.")] = None,
    by_prompt: Annotated[bool, Option("--by-prompt", help="Rows for each prompt.")] = False,
    layers: Annotated[str | None, Option(help="Only these layers, such as 0,1.")] = None,
) -> None:
    """Score each head's previous-token, duplicate-token and induction attention."""
    options = given(model, repeats, running, layers=integers("--layers", layers))
    options |= prompts.options(group_column)
    table = cp.score_heads(model.load(), by_prompt=by_prompt, **options)
    per_head = not by_prompt and group_column is None
    output.emit(table, best_by="induction" if per_head else None)
    if per_head:
        _name_highest(table)
    plot.draw("plot_scores", table)


def _name_highest(table: Any) -> None:
    for name in SCORES:
        best = table[table[name] >= STRONG].nlargest(_BEST_HEADS, name)
        named = ", ".join(f"{row['label']} {row[name]:.2f}" for _, row in best.iterrows())
        if table[name].notna().any():
            note(f"Highest {name.replace('_', '-')} scores: {named or f'none reaches {STRONG}'}")
    if (table["induction"] >= STRONG).any():
        note(
            "A score says only where a head looks. `circuit` tests whether it copies or suppresses."
        )


def check(model: o.Model, output: Output) -> None:
    """List the analyses that work on a model, and why the rest do not."""
    output.emit(cp.check(model.load(), **given(model)))


def report(
    out: Annotated[Path, flag("Output", "The .html file to write.")],
    model: o.Model,
    prompts: o.Prompts,
    task: o.OptionalTask,
    bos: o.Bos,
    seed: o.Seed = None,
) -> None:
    """Write an HTML report that works offline: of a task's circuit, or of the induction circuit."""
    from circuit_probe.files.atomic import check_writable

    check_writable(out)
    options = prompts.options()
    if task.task is not None:
        refuse(options, "with --task")
    loaded = model.load()
    if task.task is not None:
        options["task"] = task.fitted(loaded, bos, seed)
    say(str(cp.report(loaded, out, **options, **given(model, bos, seed=seed)).resolve()))
