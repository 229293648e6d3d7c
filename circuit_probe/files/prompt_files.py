"""Prompt files: `.txt`, `.csv`, `.tsv`, `.jsonl` and `.json`."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from circuit_probe.errors import InputError, warn
from circuit_probe.files.atomic import PathLike
from circuit_probe.files.columns import nearest_column, require
from circuit_probe.files.formulas import is_escaped, unescape
from circuit_probe.files.grids import Grid, Sheet
from circuit_probe.files.inputs import checked_suffix, json_items, read_input
from circuit_probe.files.records import records
from circuit_probe.files.text import lines_of

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".json")

_COLUMN, _GROUP_COLUMN = "Choose one with --column", "Choose one with --group-column"

Rows = Iterator[tuple[str, str | None]]
"""Each prompt, and its group."""


@dataclass
class PromptFile:
    prompts: list[str]
    groups: list[Any] | None


def read_prompt_file(
    path: PathLike, column: str | None = None, group_column: str | None = None
) -> PromptFile:
    """Empty rows are skipped. Spaces in and around a prompt are kept: they change its tokens."""
    suffix, data = checked_suffix(path, "prompt", SUFFIXES), read_input(path)
    names, grid = ("prompt", "text") if column is None else (column,), None
    rows: Rows
    if suffix == ".txt":
        if column or group_column:
            raise InputError(f"{path} has one prompt a line, and no columns to choose from.")
        rows = ((line.removesuffix("\n"), None) for line in lines_of(data))
    elif suffix in (".json", ".jsonl"):
        items, _ = json_items(data, path)
        rows = (_from_json(item, where, names, group_column) for where, item in items)
    elif grid := (sheet := Sheet.of(data, path)).grid(names):
        rows = _under_header(grid, names, group_column)
    else:
        rows = _headless(sheet, names, column or group_column)

    prompts, groups = [], []
    for prompt, group in rows:
        if prompt.strip():
            prompts.append(prompt)
            groups += [group] if group_column else []
    if not prompts:
        raise InputError(f"{path} holds no prompts.")
    if grid and all(map(is_escaped, prompts)):
        prompts = list(map(unescape, prompts))
    return PromptFile(prompts, groups if group_column else None)


def _from_json(
    item: Any, where: str, names: Sequence[str], group_column: str | None
) -> tuple[str, str | None]:
    fields, prompt = item if isinstance(item, dict) else {}, item
    if isinstance(item, dict):
        prompt = list(item.values())[require(list(item), names, where, _COLUMN)]
    if not isinstance(prompt, str):
        raise InputError(f"{where}: the prompt is {json.dumps(prompt):.60}, but must be text.")
    if not group_column or not prompt.strip():
        return prompt, None
    index = require(list(fields), [group_column], where, _GROUP_COLUMN)
    return prompt, _group(list(fields.values())[index], where)


def _under_header(grid: Grid, names: Sequence[str], group_column: str | None) -> Rows:
    path, header, empty = grid.sheet.path, grid.header.cells, []
    where = f"{path}, line {grid.header.line}"
    column = require(header, names, where, _COLUMN)
    group = require(header, [group_column], where, _GROUP_COLUMN) if group_column else None
    if len(header) == 1:
        if grid.delimiter == "\t":
            grid.check_quoting()
        yield from _one_column(*grid.body(), grid.delimiter, path)
        return
    for line, cells, _ in grid.rows([column, group or 0]):
        if not cells[column].strip():
            empty.append(line)
        elif group is None:
            yield cells[column], None
        else:
            yield cells[column], _group(cells[group], f"{path}, line {line}")
    if empty:
        warn(
            f"{path}: {len(empty)} row(s), first line {empty[0]}, have no prompt and were skipped."
        )


def _headless(sheet: Sheet, names: Sequence[str], chosen: str | None) -> Rows:
    for delimiter in sheet.delimiters:
        rows = [row.cells for row in sheet.sample(delimiter)]
        # In prose a comma or semicolon is followed by a space. Between columns it is not, unless
        # the first row is a list of short names.
        columns = [len(cells) > 1 and not cells[1].startswith(" ") for cells in rows]
        even = len(rows) > 1 and len(set(map(len, rows))) == 1 < len(rows[0])
        named = even and all(re.fullmatch(r" ?[a-z_\d]+", cell) for cell in rows[0])
        if named or sum(columns) > len(rows) / 2:
            require(rows[0], names, str(sheet.path), f"{_COLUMN}, or use a .txt file")
    prompts = _one_column(1, sheet.lines(), sheet.delimiters[0], sheet.path)
    for first in prompts:
        if chosen:
            hint = nearest_column([first[0]], [chosen])
            raise InputError(f"{sheet.path} has no column {chosen!r}.{hint}")
        warn(
            f"{sheet.path} has no header named prompt or text, so every row is a prompt, the first "
            f"({first[0]!r:.40}) too."
        )
        yield from chain([first], prompts)


def _one_column(number: int, lines: Iterator[str], delimiter: str, path: PathLike) -> Rows:
    """With one column, a line that is not one quoted cell is a prompt as it stands."""
    for line in lines:
        prompt, source = line.removesuffix("\n"), line
        inside = prompt.rstrip(delimiter)[1:-1].replace('""', "")
        whole = prompt.rstrip(delimiter).endswith('"') and '"' not in inside
        if line.startswith('"') and (whole or line.count('"') % 2):
            _, (prompt, *rest), source = next(
                records(chain([line], lines), delimiter, path, number)
            )
            if any(rest):
                raise InputError(f"{path}, line {number}: a quotation mark is misplaced.")
        if line.startswith('"') or prompt.strip(delimiter):
            yield prompt, None
        number += source.count("\n")


def _group(value: Any, where: str) -> str:
    if value is None or not str(value).strip():
        raise InputError(f"{where}: the prompt has no group. Give it one.")
    return sys.intern(str(value).strip())
