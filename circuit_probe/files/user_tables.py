"""The tables that users write, of prompts, pairs or edges: their limits, and their layouts."""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from circuit_probe.errors import InputError
from circuit_probe.files.atomic import PathLike, user_path
from circuit_probe.files.columns import matches
from circuit_probe.files.text import json_lines, lines_of, parse_json, read_utf8

MAX_BYTES = 2**28  # A file is read whole, and takes several times its size in memory.

_MARKDOWN_FENCE = re.compile(rb"```\w*(\r?\n.*\n)```\s*", re.DOTALL)
_LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)\s*,?""")


def checked_suffix(path: PathLike, kind: str, suffixes: Sequence[str]) -> str:
    """The file's suffix in lower case. Another format, or too large a file, is refused."""
    file = user_path(path)
    if file.suffix.lower() not in suffixes:
        raise InputError(f"The {kind} file {path} must end in one of {', '.join(suffixes)}.")
    if os.path.isfile(file) and file.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Split it.")
    return file.suffix.lower()


def read_input(path: PathLike) -> bytes:
    """The file in UTF-8, without DOS's end mark, or the code fence of a pasted table."""
    data = read_utf8(path).removesuffix(b"\x1a")
    if b"\0" in data or data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} holds NUL or binary bytes. Save it as plain text or CSV.")
    fenced = user_path(path).suffix.lower() != ".txt" and _MARKDOWN_FENCE.fullmatch(data)
    return fenced[1] if fenced else data


def json_items(data: bytes, path: PathLike) -> tuple[Iterable[tuple[str, Any]], dict[str, Any]]:
    """Each item as (where it is, its value); and the object around the items, if there is one."""
    if _is_json_lines(data):
        return json_lines(lines_of(data), path), {}
    whole, around = parse_json(data.decode(), path), {}
    if isinstance(whole, dict):
        keys = list(whole)
        listing = [0] if len(keys) == 1 else matches(keys, ["prompts"])
        if listing and isinstance(whole[keys[listing[0]]], list):
            whole, around = whole[keys[listing[0]]], whole
    items = whole if isinstance(whole, list) else [whole]
    return ((f"{path}, item {number}", item) for number, item in enumerate(items, 1)), around


def list_in(cell: Any) -> Any:
    """The list that a cell spells, as JSON, Python or numpy prints one; or else the cell."""
    if isinstance(cell, str) and cell.startswith("["):
        # numpy writes no commas, and Python would join ['3' '4'] into one string.
        for parse, text in ((json.loads, cell), (ast.literal_eval, _LIST_ITEM.sub(r"\1,", cell))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text) or cell
    return cell


def _is_json_lines(data: bytes) -> bool:
    """People give either suffix to either layout, so the first two lines decide."""
    top = list(islice(filter(str.strip, lines_of(data)), 2))
    with suppress(ValueError, RecursionError):
        if len(top) == 2:
            json.loads(top[0])
        return len(top) != 1
    return False
