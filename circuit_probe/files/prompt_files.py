"""Prompt files: `.txt`, `.csv`, `.tsv`, `.jsonl` and `.json`."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from circuit_probe.errors import InputError
from circuit_probe.files.atomic import PathLike
from circuit_probe.files.prompt_columns import Wanted, group_name, require
from circuit_probe.files.prompt_tables import table_prompts
from circuit_probe.files.text import json_lines, read_text, split_lines

MAX_BYTES = 2**28
SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".json")

_FENCED = re.compile(r"```\w*(\r?\n.*\n)```\s*", re.DOTALL)
"""A table pasted from Markdown, with its code fence."""


@dataclass
class PromptFile:
    prompts: list[str]
    groups: list[Any] | None


def read_prompt_file(
    path: PathLike, column: str | None = None, group_column: str | None = None
) -> PromptFile:
    """Empty rows are skipped. Spaces in and around a prompt are kept: they change its tokens."""
    file, wanted = Path(path).expanduser(), Wanted(path, column, group_column)
    readers = {
        ".txt": _lines,
        ".csv": table_prompts,
        ".tsv": table_prompts,
        ".jsonl": _json,
        ".json": _json,
    }
    if file.suffix.lower() not in readers:
        raise InputError(f"The prompt file {path} must end in one of {', '.join(readers)}.")
    if file.is_file() and file.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Split it.")
    text = read_text(path).removesuffix("\x1a")
    if "\0" in text or text.startswith("PK\x03\x04"):
        raise InputError(f"{path} holds NUL or binary bytes. Save it as plain text or CSV.")
    if file.suffix.lower() != ".txt" and (fenced := _FENCED.fullmatch(text)):
        text = fenced[1]
    rows = [row for row in readers[file.suffix.lower()](text, wanted) if row[0].strip()]
    if not rows:
        raise InputError(f"{path} holds no prompts.")
    return PromptFile([row[0] for row in rows], [row[1] for row in rows] if group_column else None)


def _lines(text: str, wanted: Wanted) -> list[tuple[str, Any]]:
    if wanted.column or wanted.group_column:
        raise InputError(f"{wanted.path} has one prompt a line, and no columns to choose from.")
    return [(line, None) for line in split_lines(text)]


def _json(text: str, wanted: Wanted) -> list[tuple[str, Any]]:
    path = wanted.path
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith("[") and Path(path).suffix.lower() == ".json":
            raise InputError(f"{path} is not valid JSON: {error}.") from error
        items = [(f"line {number}", item) for number, item in json_lines(text, path)]
    else:
        if (
            isinstance(whole, dict)
            and len(whole) == 1
            and isinstance(next(iter(whole.values())), list)
        ):
            (whole,) = whole.values()  # {"prompts": [...]}
        listed = whole if isinstance(whole, list) else [whole]
        items = [(f"item {number}", item) for number, item in enumerate(listed, start=1)]

    rows = []
    for place, item in items:
        where = f"{path}, {place}"
        prompt, group = item, None
        if isinstance(item, dict):
            prompt = list(item.values())[require(list(item), wanted.names, where, "--column")]
        if not isinstance(prompt, str):
            raise InputError(f"{where}: the prompt is {json.dumps(prompt):.60}, but must be text.")
        if wanted.group_column and prompt.strip():
            fields = item if isinstance(item, dict) else {}
            index = require(list(fields), [wanted.group_column], where, "--group-column")
            group = group_name(list(fields.values())[index], where)
        rows.append((prompt, group))
    return rows
