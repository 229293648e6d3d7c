"""The commands that survey a model: `score`, `check` and `report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import circuit_probe as cp
from circuit_probe.cli.flag_groups import flag, given, integers, refuse
from circuit_probe.cli.output import Output, Plot
from circuit_probe.cli.shared_flags import (
    BosFlags,
    ModelFlags,
    OptionalTaskFlags,
    PromptFlags,
    RepeatFlags,
    RunFlags,
    SeedFlag,
)
from circuit_probe.cli.terminal import SCORE_COLUMNS, STRONG_SCORE, note, say

if TYPE_CHECKING:
    import pandas as pd

_BEST_HEADS = 8
"""How many heads `score` names for each score."""


def score(
    model: ModelFlags,
    prompts: PromptFlags,
    repeats: RepeatFlags,
    running: RunFlags,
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


def _name_highest(table: "pd.DataFrame") -> None:
    for name in SCORE_COLUMNS:
        best = table[table[name] >= STRONG_SCORE].nlargest(_BEST_HEADS, name)
        named = ", ".join(f"{row['label']} {row[name]:.2f}" for _, row in best.iterrows())
        if table[name].notna().any():
            named = named or f"none reaches {STRONG_SCORE}"
            note(f"Highest {name.replace('_', '-')} scores: {named}")
    if (table["induction"] >= STRONG_SCORE).any():
        note(
            "A score says only where a head looks. `circuit` tests whether it copies or suppresses."
        )


def check(model: ModelFlags, output: Output) -> None:
    """List the analyses that work on a model, and why the rest do not."""
    output.emit(cp.check(model.load(), **given(model)))


def report(
    out: Annotated[Path, flag("Output", "The .html file to write.")],
    model: ModelFlags,
    prompts: PromptFlags,
    task: OptionalTaskFlags,
    bos: BosFlags,
    seed: SeedFlag = None,
    circuit: Annotated[
        Path | None, flag("Task", "A stored circuit of this model, instead of a new search.")
    ] = None,
) -> None:
    """Write an HTML report that works offline: of a task's circuit, or of the induction circuit.

    MODEL may also be the .json file of a stored circuit or explanation, which needs no model.
    """
    from circuit_probe.analyses.circuits.result import Circuit
    from circuit_probe.analyses.circuits.storage import is_circuit_file, read_circuit_fields
    from circuit_probe.inputs.files.atomic import check_writable

    check_writable(out)
    options = prompts.options()
    if is_circuit_file(model.model):
        others = given(bos, task=task.task, circuit=circuit, seed=seed, step=model.step)
        refuse(options | others, "to a stored circuit's own report")
        say(str(cp.report(cp.read_circuit(model.model), out).resolve()))
        return
    if task.task is not None:
        refuse(options, "with --task")
    if circuit is not None:
        refuse(options, "with --circuit")
        options["circuit"] = Circuit(**read_circuit_fields(circuit))
    loaded = model.load()
    if task.task is not None:
        options["task"] = task.fitted(loaded, bos, seed)
    say(str(cp.report(loaded, out, **options, **given(model, bos, seed=seed)).resolve()))
