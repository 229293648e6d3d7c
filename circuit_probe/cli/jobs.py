"""The long-running commands, which write a folder: `sweep` and `train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import circuit_probe as cp
from circuit_probe.cli import options as o
from circuit_probe.cli.output import emit, note

Folder = Annotated[Path, Option(help="The folder to write. Run again to resume.")]


def sweep(
    models: Annotated[list[str], Argument(help="Names or paths; a training folder is many.")],
    out: Folder,
    steps: Annotated[str | None, Option(help="Checkpoints, such as 0,512.")] = None,
    seeds: Annotated[str, Option(help="Such as 0,1.")] = "0",
    seq_lens: Annotated[str | None, Option(help="Such as 51,101.")] = None,
    jobs: Annotated[int, Option(help="Worker processes on this machine.")] = 1,
    scheduler: Annotated[str | None, Option(help="Address of a Dask scheduler.")] = None,
    prompt: o.Prompt = None,
    prompts: o.Prompts = None,
    column: o.Column = None,
    truncate: o.Truncate = False,
    prepend_bos: o.PrependBos = True,
    n_sequences: o.Sequences = None,
    period: o.Period = None,
    batch_size: o.BatchSize = None,
    config: o.Config = None,
    tokenizer: o.Tokenizer = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
) -> None:
    """Score many models, checkpoints, seeds and lengths."""
    given = dict(locals())
    found = o.gather_prompts(prompt, prompts, column)
    table = cp.sweep(
        models,
        out,
        steps=o.integers("--steps", steps),
        seeds=o.integers("--seeds", seeds) or [],
        seq_lens=o.integers("--seq-lens", seq_lens),
        prompts=found and found.prompts,
        **o.repeat_options(given),
        **o.pick(
            given, "jobs", "scheduler", "truncate", "config", "tokenizer", "revision", "device"
        ),
    )
    emit(cp.read_table(out / "summary.csv"), None)
    counts = table.attrs["jobs"]
    note(
        f"{counts['computed']} job(s) computed, {counts['reused']} reused, {counts['failed']} "
        f"failed. Head scores are in {out / 'scores.parquet'}"
    )
    if counts["failed"]:
        raise Exit(1)


def train(
    out: Folder,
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
    given = dict(locals())
    if normalization_type.lower() == "none":
        given["normalization_type"] = None
    cp.train(**given)
    emit(cp.read_table(out / "log.csv"), None)
    note(f"Saved the model in {out}")
