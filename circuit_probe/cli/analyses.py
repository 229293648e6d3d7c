"""The commands that look at one model: `score`, `weights`, `circuit` and `report`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Option

import circuit_probe as cp
from circuit_probe.cli import options as o
from circuit_probe.cli.output import check_out, emit, name_best_heads
from circuit_probe.errors import InputError
from circuit_probe.files.text import read_json


def score(
    model: o.Model = o.DEFAULT_MODEL,
    prompt: o.Prompt = None,
    prompts: o.Prompts = None,
    column: o.Column = None,
    group_column: o.GroupColumn = None,
    by_prompt: Annotated[bool, Option("--by-prompt", help="Rows for each prompt.")] = False,
    layers: Annotated[str | None, Option(help="Only these layers, such as 0,1.")] = None,
    truncate: o.Truncate = False,
    prepend_bos: o.PrependBos = True,
    n_sequences: o.Sequences = None,
    seq_len: o.SeqLen = None,
    period: o.Period = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    out: o.Out = None,
    config: o.Config = None,
    tokenizer: o.Tokenizer = None,
    step: o.Step = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
) -> None:
    """Score previous-token, duplicate-token and induction heads."""
    given = dict(locals())
    check_out(out)
    found = o.gather_prompts(prompt, prompts, column, group_column)
    options = o.repeat_options(given) | o.pick(given, "by_prompt", "truncate", "seq_len", "seed")
    options["layers"] = o.integers("--layers", layers)
    if found is not None:
        options |= {"prompts": found.prompts, "groups": found.groups}
    table = cp.score_heads(o.load_model(given), **options)
    per_head = not by_prompt and group_column is None
    emit(table, out, best_by="induction" if per_head else None)
    if per_head:
        name_best_heads(table)


class WeightTable(str, Enum):
    bigrams = "bigrams"
    skip_trigrams = "skip-trigrams"
    copying = "copying"
    composition = "composition"
    subspaces = "subspaces"
    positional_profile = "positional-profile"


# Each table's function, the flags that it takes, and what a terminal sorts it by.
_TABLES = {
    "bigrams": ("bigrams", ("tokens", "top_k"), None),
    "skip-trigrams": (
        "skip_trigrams",
        ("heads", "sources", "top_k", "offset", "frequencies"),
        "score",
    ),
    "copying": ("copying_scores", ("embedding",), "copying"),
    "composition": ("composition_scores", ("induction_term",), "score"),
    "subspaces": ("subspaces", (), None),
    "positional-profile": ("positional_profile", ("seq_len",), "attention"),
}


def weights(
    table: Annotated[WeightTable, Option(help="What to read.")],
    model: o.Model = o.DEFAULT_MODEL,
    tokens: Annotated[
        list[str] | None, Option("--token", "--tokens", help="bigrams: a token. Repeatable.")
    ] = None,
    heads: Annotated[
        list[str] | None, Option("--heads", "--head", help="skip-trigrams: such as L0H1,L0H2.")
    ] = None,
    sources: Annotated[
        list[str] | None,
        Option("--source", "--sources", help="skip-trigrams: a token. Repeatable."),
    ] = None,
    top_k: Annotated[int | None, Option(help="Rows for each token or head; 10 by default.")] = None,
    offset: Annotated[int | None, Option(help="skip-trigrams: the rotary distance.")] = None,
    frequencies: Annotated[
        Path | None, Option(help="skip-trigrams: a JSON list of counts, or counts by token.")
    ] = None,
    embedding: Annotated[str | None, Option(help="copying: raw or effective.")] = None,
    induction_term: Annotated[bool | None, Option(help="composition: on by default.")] = None,
    seq_len: Annotated[int | None, Option(help="positional-profile: its length.")] = None,
    out: o.Out = None,
    config: o.Config = None,
    tokenizer: o.Tokenizer = None,
    step: o.Step = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
) -> None:
    """Read a table from the weights, with no forward pass."""
    heads = heads and [head for listed in heads for head in listed.split(",")]
    given = dict(locals())
    check_out(out)
    function, flags, best_by = _TABLES[table.value]
    options = o.pick(given, *(flag for _, others, _ in _TABLES.values() for flag in others))
    if stray := sorted(options.keys() - set(flags)):
        raise InputError(f"--{stray[0].replace('_', '-')} does not apply to {table.value}.")
    if frequencies is not None:
        options["frequencies"] = read_json(frequencies)
    emit(getattr(cp, function)(o.load_model(given), **options, dtype=dtype), out, best_by=best_by)


class CircuitTable(str, Enum):
    edges = "edges"
    heads = "heads"
    joint = "joint"
    losses = "losses"


def circuit(
    model: o.Model = o.DEFAULT_MODEL,
    table: Annotated[
        CircuitTable, Option(help="The table for --out or a pipe.")
    ] = CircuitTable.edges,
    min_score: Annotated[float, Option(help="The score that gives a head a role.")] = 0.3,
    min_drop: Annotated[float, Option(help="The least key_drop of a verified edge.")] = 0.05,
    max_sources: Annotated[int, Option(help="The most source heads to test.")] = 16,
    prepend_bos: o.PrependBos = True,
    n_sequences: o.Sequences = None,
    seq_len: o.SeqLen = None,
    period: o.Period = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    out: o.Out = None,
    config: o.Config = None,
    tokenizer: o.Tokenizer = None,
    step: o.Step = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
) -> None:
    """Find the induction circuit, and test it by ablation."""
    given = dict(locals())
    check_out(out)
    options = o.pick(given, "min_score", "min_drop", "max_sources", "seq_len", "seed")
    found = cp.find_induction_circuit(o.load_model(given), **options, **o.repeat_options(given))
    emit(getattr(found, table.value), out, account=str(found))


def report(
    out: Annotated[Path, Option(help="The .html file to write.")],
    model: o.Model = o.DEFAULT_MODEL,
    prompt: o.Prompt = None,
    prompts: o.Prompts = None,
    column: o.Column = None,
    truncate: o.Truncate = False,
    prepend_bos: o.PrependBos = True,
    seed: o.Seed = 0,
    config: o.Config = None,
    tokenizer: o.Tokenizer = None,
    step: o.Step = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
) -> None:
    """Write an HTML report that works offline."""
    given = dict(locals())
    found = o.gather_prompts(prompt, prompts, column)
    options = o.pick(given, "truncate", "prepend_bos", "seed", "dtype")
    print(cp.report(o.load_model(given), out, found and found.prompts, **options).resolve())
