"""The long-running commands, which write a folder: `sweep` and `train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import circuit_probe as cp
from circuit_probe.cli.flag_groups import flag, given, integers
from circuit_probe.cli.output import Output, Plot
from circuit_probe.cli.shared_flags import (
    LoadingFlags,
    OptionalTaskFlags,
    PromptFlags,
    RepeatShapeFlags,
    RunFlags,
)
from circuit_probe.cli.terminal import note

FolderFlag = Annotated[Path, Option(help="The folder to write. Run again to resume.")]


def sweep(
    models: Annotated[list[str], Argument(help="Names or paths; a training folder is many.")],
    out: FolderFlag,
    loading: LoadingFlags,
    prompts: PromptFlags,
    repeats: RepeatShapeFlags,
    task: OptionalTaskFlags,
    running: RunFlags,
    plot: Plot,
    steps: Annotated[str | None, Option(help="Checkpoints, such as 0,512.")] = None,
    seeds: Annotated[str, Option(help="Such as 0,1.")] = "0",
    seq_lens: Annotated[str | None, Option(help="Such as 51,101.")] = None,
    jobs: Annotated[int, Option(help="Worker processes on this machine.")] = 1,
    scheduler: Annotated[str | None, Option(help="Address of a Dask scheduler.")] = None,
    direction: Annotated[str | None, flag("Task", "denoise (the default) or noise.")] = None,
    method: Annotated[
        str | None, flag("Task", "exact (the default), gradient or integrated.")
    ] = None,
    circuit: Annotated[
        Path | None, flag("Task", "Test this stored circuit, or table of edges, on each model.")
    ] = None,
) -> None:
    """Score or patch heads, or test a circuit, on many models and checkpoints."""
    table = cp.sweep(
        models,
        out,
        steps=integers("--steps", steps),
        seeds=integers("--seeds", seeds) or [],
        seq_lens=integers("--seq-lens", seq_lens),
        jobs=jobs,
        scheduler=scheduler,
        circuit=circuit,
        **given(loading, prompts, repeats, task, running, direction=direction, method=method),
    )
    Output().emit(cp.read_table(out / "summary.csv"))
    counts = table.attrs["jobs"]
    note("{computed} job(s) computed, {reused} reused, {failed} failed.".format(**counts))
    note(f"Every row is in {out / 'scores.parquet'}")
    if len(table):
        plot.draw("plot_sweep", table)
    if counts["failed"]:
        raise Exit(1)


def train(
    out: FolderFlag,
    n_layers: Annotated[int, Option("--layers", "--n-layers", help="Attention layers.")] = 2,
    corpus: Annotated[
        Path | None, Option(help="A text file or folder; Python's standard library by default.")
    ] = None,
    steps: int = 4000,
    seed: int = 0,
    d_model: int = 128,
    n_heads: int = 8,
    d_head: int = 32,
    n_ctx: int = 128,
    vocab_size: int = 2048,
    normalization_type: Annotated[str, Option(help="none, LN, LNPre, RMS or RMSPre.")] = "LNPre",
    positional_embedding_type: Annotated[
        str, Option(help="standard, shortformer or rotary.")
    ] = "shortformer",
    repeat_share: Annotated[float, Option(help="Share of sequences that repeat a passage.")] = 0.5,
    batch_size: int = 16,
    learning_rate: float = 4e-3,
    checkpoint_every: Annotated[int | None, Option(help="Steps; at most 250 by default.")] = None,
    device: Annotated[str | None, Option(help="A GPU by default, if there is one.")] = None,
) -> None:
    """Train a tokenizer and an attention-only model."""
    options = dict(locals())
    if normalization_type.lower() == "none":
        options["normalization_type"] = None
    cp.train(**options)
    Output().emit(cp.read_table(out / "log.csv"))
    note(f"Saved the model in {out}")
