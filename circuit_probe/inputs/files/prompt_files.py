"""Prompt files: `.txt`, `.csv`, `.tsv`, `.jsonl` and `.json`."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.files.columns import nearest_column, require
from circuit_probe.inputs.files.sheets import Sheet, is_escaped, split_rows, unescape
from circuit_probe.inputs.files.text import lines_of
from circuit_probe.inputs.files.user_tables import checked_suffix, json_items, read_input

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".json")

_GROUP_FIX = "Choose one with --group-column"

_PromptsAndGroups = Iterator[tuple[str, str | None]]


class PromptFile(NamedTuple):
    prompts: list[str]
    groups: list[str] | None  # Each prompt's group, if a column of them was named.


def read_prompt_file(
    path: PathLike,
    column: str | None = None,
    group_column: str | None = None,
    fix: str = "Choose one with --column",
) -> PromptFile:
    """Empty rows are skipped. Spaces in and around a prompt are kept: they change its tokens.

    `fix` is the advice for a file with no column of prompts.
    """
    suffix, data = checked_suffix(path, "prompt", SUFFIXES), read_input(path)
    names, sheet = ("prompt", "text") if column is None else (column,), None
    rows: _PromptsAndGroups
    if suffix == ".txt":
        if column or group_column:
            raise InputError(f"{path} has one prompt a line, and no columns to choose from.")
        rows = ((line.removesuffix("\n"), None) for line in lines_of(data))
    elif suffix in (".json", ".jsonl"):
        items, _ = json_items(data, path)
        rows = (_from_json(item, where, names, group_column, fix) for where, item in items)
    elif (sheet := Sheet(data, path, names)).header:
        rows = _under_header(sheet, names, group_column, fix)
    else:
        rows = _without_header(sheet, names, column or group_column, fix)

    prompts, groups = [], []
    for prompt, group in rows:
        if prompt.strip():
            prompts.append(prompt)
            groups += [group] if group else []
    if not prompts:
        raise InputError(f"{path} holds no prompts.")
    if sheet and sheet.header and all(map(is_escaped, prompts)):
        prompts = list(map(unescape, prompts))
    return PromptFile(prompts, groups or None)


def _from_json(
    item: object, where: str, names: Sequence[str], group_column: str | None, fix: str
) -> tuple[str, str | None]:
    keys, values = (list(item), list(item.values())) if isinstance(item, dict) else ([], [])
    prompt = values[require(keys, names, where, fix)] if isinstance(item, dict) else item
    if not isinstance(prompt, str):
        raise InputError(f"{where}: the prompt is {json.dumps(prompt):.60}, but must be text.")
    if not group_column or not prompt.strip():
        return prompt, None
    return prompt, _group(values[require(keys, [group_column], where, _GROUP_FIX)], where)


def _under_header(
    sheet: Sheet, names: Sequence[str], group_column: str | None, fix: str
) -> _PromptsAndGroups:
    path, where, empty = sheet.path, f"{sheet.path}, line {sheet.body_line - 1}", []
    column = require(sheet.header, names, where, fix)
    group = require(sheet.header, [group_column], where, _GROUP_FIX) if group_column else 0
    if len(sheet.header) == 1:
        if sheet.delimiter == "\t":
            sheet.check_quoting()
        yield from _one_column(sheet)
        return
    for line, cells, _ in sheet.rows([column, group]):
        if not (prompt := cells[column]).strip():
            empty.append(line)
        else:
            yield prompt, _group(cells[group], f"{path}, line {line}") if group_column else None
    if empty:
        warn(
            f"{path}: {len(empty)} row(s), first line {empty[0]}, have no prompt and were skipped."
        )


def _without_header(
    sheet: Sheet, names: Sequence[str], chosen: str | None, fix: str
) -> _PromptsAndGroups:
    """Every row is a prompt, unless the file turns out to have columns under other names."""
    for sample in sheet.samples.values():
        rows = [row.cells for row in sample]
        # In prose a comma or semicolon is followed by a space. Between columns it is not, unless
        # the first row is a list of short names.
        with_columns = sum(len(cells) > 1 and not cells[1].startswith(" ") for cells in rows)
        even = len(rows) > 1 and len(set(map(len, rows))) == 1 < len(rows[0])
        named = even and all(re.fullmatch(r" ?[a-z_\d]+", cell) for cell in rows[0])
        if named or with_columns > len(rows) / 2:
            require(rows[0], names, str(sheet.path), f"{fix}, or use a .txt file")
    prompts = _one_column(sheet)
    for first in prompts:
        if chosen:
            hint = nearest_column([first[0]], [chosen])
            raise InputError(f"{sheet.path} has no column {chosen!r}.{hint}")
        warn(
            f"{sheet.path} has no header named prompt or text, so every row is a prompt, the first "
            f"({first[0]!r:.40}) too."
        )
        yield from chain([first], prompts)


def _one_column(sheet: Sheet) -> _PromptsAndGroups:
    """With one column, a line that is not one quoted cell is a prompt as it stands."""
    lines, number, delimiter = sheet.body(), sheet.body_line, sheet.delimiter
    for line in lines:
        prompt, source = line.removesuffix("\n"), line
        is_one_cell = re.fullmatch(r'"[^"]*(""[^"]*)*"', prompt.rstrip(delimiter))
        if line.startswith('"') and (is_one_cell or line.count('"') % 2):
            rows = split_rows(chain([line], lines), delimiter, sheet.path, number)
            _, (prompt, *rest), source = next(rows)
            if any(rest):
                raise InputError(f"{sheet.path}, line {number}: a quotation mark is misplaced.")
        if line.startswith('"') or prompt.strip(delimiter):
            yield prompt, None
        number += source.count("\n")


def _group(value: object, where: str) -> str:
    if value is None or not str(value).strip():
        raise InputError(f"{where}: the prompt has no group. Give it one.")
    return sys.intern(str(value).strip())
