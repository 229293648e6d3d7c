"""The flags that several commands share, and reading their values."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import circuit_probe as cp
from circuit_probe.errors import InputError
from circuit_probe.files.prompt_files import PromptFile, read_prompt_file

DEFAULT_MODEL = "toy-2l"


def _flag(panel: str, text: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **options)


Model = Annotated[str, Argument(help="A bundled name, a checkpoint, or a Hugging Face name.")]
Config = Annotated[Path | None, _flag("Model", "JSON config of a bare state dict.")]
Tokenizer = Annotated[str | None, _flag("Model", "Name or folder of another tokenizer.")]
Step = Annotated[int | None, _flag("Model", "Checkpoint to load.")]
Revision = Annotated[str | None, _flag("Model", "Hugging Face revision.")]
Device = Annotated[str | None, _flag("Model", "Such as cpu or cuda.")]
Dtype = Annotated[str, _flag("Model", "Type to compute in.")]

Prompt = Annotated[list[str] | None, _flag("Prompts", "A prompt. Repeat for more.")]
Prompts = Annotated[Path | None, _flag("Prompts", "A .txt, .csv, .tsv, .jsonl or .json file.")]
Column = Annotated[str | None, _flag("Prompts", "The file's column of prompts.")]
GroupColumn = Annotated[str | None, _flag("Prompts", "The file's column of group names.")]
Truncate = Annotated[bool, _flag("Prompts", "Cut prompts to the context.", "--truncate")]
PrependBos = Annotated[bool, _flag("Prompts", "Start each prompt with BOS.")]

Sequences = Annotated[int | None, _flag("Random repeats", "How many; 32 by default.")]
SeqLen = Annotated[int | None, _flag("Random repeats", "Their length; 101 by default.")]
Period = Annotated[str | None, _flag("Random repeats", "Block length: 40, or a range, 25,50.")]
Seed = Annotated[int, _flag("Random repeats", "Seed of the random tokens.")]

BatchSize = Annotated[int | None, Option(help="Prompts in a batch; automatic by default.")]
Out = Annotated[Path | None, Option(help="Write a .parquet, .csv, .tsv or .jsonl file.")]


def load_model(arguments: dict[str, Any]) -> Any:
    names = ("config", "tokenizer", "step", "revision", "device", "dtype")
    return cp.load(arguments["model"], **pick(arguments, *names))


def pick(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    """The named arguments of a command, where the user gave them or they have a default."""
    return {name: arguments[name] for name in names if arguments[name] is not None}


def repeat_options(arguments: dict[str, Any]) -> dict[str, Any]:
    period = integers("--period", arguments["period"])
    options = pick(arguments, "n_sequences", "batch_size", "prepend_bos", "dtype")
    return options | ({"period": period[0] if len(period) == 1 else period} if period else {})


def gather_prompts(
    typed: list[str] | None, file: Path | None, column: str | None, group_column: str | None = None
) -> PromptFile | None:
    if file is None:
        if column or group_column:
            raise InputError("--column and --group-column name columns of a file. Add --prompts.")
        return PromptFile(typed, None) if typed else None
    if typed and group_column:
        raise InputError("A --prompt has no group. With --group-column, put it in the file.")
    found = read_prompt_file(file, column, group_column)
    return PromptFile([*(typed or []), *found.prompts], found.groups)


def integers(flag: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*,?", text):
        raise InputError(f"{flag} is {text!r}, but must be whole numbers and commas, such as 0,1.")
    return [int(number) for number in re.findall(r"\d+", text)]
