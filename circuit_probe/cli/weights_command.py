"""The `weights` command."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Option

import circuit_probe as cp
from circuit_probe.cli.flag_groups import given, listed, refuse
from circuit_probe.cli.output import Output
from circuit_probe.cli.shared_flags import ModelFlags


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
    model: ModelFlags,
    output: Output,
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
) -> None:
    """Read a table from the weights, with no forward pass."""
    from circuit_probe.inputs.files.text import read_json

    function, flags, best_by = _TABLES[table.value]
    options = given(tokens=tokens, heads=listed(heads), sources=sources, top_k=top_k, offset=offset)
    options |= given(frequencies=frequencies, embedding=embedding, seq_len=seq_len)
    options |= given(induction_term=induction_term)
    refuse({name: options[name] for name in options if name not in flags}, f"to {table.value}")
    if frequencies is not None:
        options["frequencies"] = read_json(frequencies)
    output.emit(getattr(cp, function)(model.load(), **given(model, **options)), best_by=best_by)
