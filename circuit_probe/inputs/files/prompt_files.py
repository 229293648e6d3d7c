"""Prompt files: a user's table with a column of text or chats, and perhaps one of groups."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike, user_path
from circuit_probe.inputs.files.columns import matches, require
from circuit_probe.inputs.files.user_tables import chat_in, read_columns

_NAMES = ("prompt", "text", "messages")


class PromptFile(NamedTuple):
    prompts: list[Any]  # Text, or chats.
    groups: list[str] | None  # Each prompt's group, if a column of them was named.


def read_prompt_file(
    path: PathLike,
    column: str | None = None,
    group_column: str | None = None,
    fix: str = "Choose one with --column",
    group_fix: str = "Choose one with --group-column",
) -> PromptFile:
    """Blank lines are skipped. Spaces in and around a prompt are kept: they change its tokens.

    `fix` and `group_fix` are the advice for a file that lacks those columns.
    """
    if (column or group_column) and user_path(path).suffix.lower() == ".txt":
        raise InputError(f"{path} has one prompt a line, and no columns to choose from.")
    names = _NAMES if column is None else (column,)
    fix += ". If it has no header, put the line prompt at its top, or name it .txt"
    wanted = [*names, group_column] if group_column else names
    table = read_columns(path, "prompt", names, fix, bare=column is None, only=wanted)
    if not table.numbers:
        raise InputError(f"{path} holds no prompts.")
    header, columns = list(table.columns), list(table.columns.values())
    require(header, names, str(path), fix)
    # In JSON, each row may use another of the names.
    prompts, *others = (columns[index] for name in names for index in matches(header, [name]))
    for other in others:
        prompts = [b if a is None else a for a, b in zip(prompts, other, strict=True)]
    for row, prompt in enumerate(prompts):
        prompt = prompts[row] = chat_in(prompt)
        is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
        if not is_chat and not (isinstance(prompt, str) and prompt.strip()):
            found = "missing" if prompt is None else repr(prompt)
            raise InputError(
                f"{table.where(row)}: the prompt is {found:.60}, but must be a chat, or text that "
                "is not blank. Fill it in or remove it: to skip it would renumber the others."
            )
    if not group_column:
        return PromptFile(prompts, None)
    cells = columns[require(header, [group_column], str(path), group_fix)]
    groups = [sys.intern(str("" if cell is None else cell).strip()) for cell in cells]
    if "" in groups:
        where = table.where(groups.index(""))
        raise InputError(f"{where}: the prompt has no {group_column}. Give it one.")
    return PromptFile(prompts, groups)
