"""The commands that test what heads do: ablation, losses, and a head in depth."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import circuit_probe as cp
from circuit_probe.cli.flag_groups import flag, given, listed, one_or_range
from circuit_probe.cli.output import Output, Plot
from circuit_probe.cli.shared_flags import (
    ModelFlags,
    PromptFlags,
    RepeatFlags,
    RequiredPromptFlags,
    RunFlags,
    SeedFlag,
    SequencesFlag,
)

HeadFlag = Annotated[str, Option(help="Such as L5H5.")]
AblateFlag = Annotated[list[str] | None, flag("Ablation", "Heads to ablate, such as L5H5,L6H9.")]
ScoreFlag = Annotated[str | None, Option(help="induction (the default), or another score's name.")]


@dataclass
class AblationFlags:
    method: Annotated[
        str | None,
        flag(
            "Ablation",
            "mean (the default; or reference_mean), zero, or resample (or random_prompt).",
        ),
    ] = None
    reference: Annotated[
        Path | None, flag("Ablation", "A prompt file to take the replacements from.")
    ] = None

    def options(self) -> dict[str, Any]:
        reference = PromptFlags(prompts=self.reference).options().get("prompts")
        return {"method": self.method, "reference": reference}


def ablate_heads(
    model: ModelFlags,
    prompts: PromptFlags,
    repeats: RepeatFlags,
    ablation: AblationFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    heads: Annotated[
        list[str] | None, Option("--heads", "--head", help="Such as L5H5,L6H9; all by default.")
    ] = None,
    joint: Annotated[bool, Option("--joint", help="Together, and not one by one.")] = False,
    by_prompt: Annotated[bool, Option("--by-prompt", help="Rows for each prompt.")] = False,
    controls: Annotated[int | None, Option(help="Random sets of other heads to try.")] = None,
    keep_patterns: Annotated[
        bool, Option("--keep-patterns", help="Hold all attention at its clean value.")
    ] = False,
    where: Annotated[
        str | None, Option(help="The tokens that count: all (the default) or induction_predicts.")
    ] = None,
) -> None:
    """Measure how the loss changes when heads are ablated."""
    options = given(model, prompts, repeats, ablation, running, controls=controls, where=where)
    options |= given(joint=joint, by_prompt=by_prompt, keep_patterns=keep_patterns)
    table = cp.ablate_heads(model.load(), listed(heads), **options)
    output.emit(table, best_by="loss_change")
    plot.draw("plot_ablation", table)


def token_losses(
    model: ModelFlags,
    prompts: PromptFlags,
    repeats: RepeatFlags,
    ablation: AblationFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    ablate: AblateFlag = None,
) -> None:
    """List the loss on each token, and whether induction predicts it."""
    options = given(model, prompts, repeats, ablation, running, ablate=listed(ablate))
    table = cp.token_losses(model.load(), options.pop("prompts", None), **options)
    output.emit(table)
    plot.draw("plot_token_losses", table)


def in_context_score(
    model: ModelFlags,
    prompts: RequiredPromptFlags,
    ablation: AblationFlags,
    running: RunFlags,
    output: Output,
    early: Annotated[
        str | None, Option(help="A position, 50, or a start and a stop, 40,60.")
    ] = None,
    late: Annotated[str | None, Option(help="The same, for the late position.")] = None,
    ablate: AblateFlag = None,
    seed: SeedFlag = None,
) -> None:
    """Compare the loss late in each prompt with the loss early in it."""
    windows = given(early=one_or_range("--early", early), late=one_or_range("--late", late))
    options = given(model, prompts, ablation, running, ablate=listed(ablate), seed=seed, **windows)
    output.emit(cp.in_context_score(model.load(), **options))


def explain_attention(
    head: HeadFlag,
    model: ModelFlags,
    prompts: PromptFlags,
    repeats: RepeatFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    score: ScoreFlag = None,
) -> None:
    """Split a head's attention scores among the sources of its queries and keys."""
    options = given(model, prompts, repeats, running, score=score)
    table = cp.explain_attention(model.load(), head, **options)
    output.emit(table)
    plot.draw("plot_explanation", table)


def induction_profile(
    model: ModelFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    n_sequences: SequencesFlag = None,
    seed: SeedFlag = None,
) -> None:
    """Test each head on longer, fuzzy and distant matches."""
    options = given(model, running, n_sequences=n_sequences, seed=seed)
    table = cp.induction_profile(model.load(), **options)
    output.emit(table, best_by="score")
    plot.draw("plot_profile", table)


def top_examples(
    head: Annotated[
        list[str],
        Option("--head", "--neuron", "--at", help="A head, L5H5; or neurons, L0N780,L3N12."),
    ],
    model: ModelFlags,
    prompts: RequiredPromptFlags,
    running: RunFlags,
    output: Output,
    plot: Plot,
    score: ScoreFlag = None,
    top_k: Annotated[int | None, Option(help="How many; 20 by default.")] = None,
) -> None:
    """Find where in a corpus a head attends most to its targets, or a neuron is most active."""
    options = given(model, prompts, running, score=score, top_k=top_k)
    table = cp.top_examples(model.load(), listed(head) or [], **options)
    output.emit(table)
    plot.draw("plot_examples", table)
