"""What prompt files and task files share: their limits, and the layouts of their JSON."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from circuit_probe.errors import InputError
from circuit_probe.files.atomic import PathLike, user_path
from circuit_probe.files.columns import matches
from circuit_probe.files.text import json_lines, lines_of, parse_json, read_utf8

MAX_BYTES = 2**28

_FENCED = re.compile(rb"```\w*(\r?\n.*\n)```\s*", re.DOTALL)
"""A table pasted from Markdown, with its code fence."""


def checked_suffix(path: PathLike, kind: str, suffixes: Sequence[str]) -> str:
    file = user_path(path)
    if file.suffix.lower() not in suffixes:
        raise InputError(f"The {kind} file {path} must end in one of {', '.join(suffixes)}.")
    if os.path.isfile(file) and file.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Split it.")
    return file.suffix.lower()


def read_input(path: PathLike) -> bytes:
    data = read_utf8(path).removesuffix(b"\x1a")
    if b"\0" in data or data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} holds NUL or binary bytes. Save it as plain text or CSV.")
    fenced = Path(path).suffix.lower() != ".txt" and _FENCED.fullmatch(data)
    return fenced[1] if fenced else data


def json_items(data: bytes, path: PathLike) -> tuple[Iterable[tuple[str, Any]], dict[str, Any]]:
    """Each item after its place for a message, and the object around them if there is one."""
    if _has_a_value_on_each_line(data):
        return json_lines(lines_of(data), path), {}
    whole, around = parse_json(data.decode(), path), {}
    if isinstance(whole, dict):
        keys = list(whole)
        listing = [0] if len(keys) == 1 else matches(keys, ["prompts"])
        if listing and isinstance(whole[keys[listing[0]]], list):
            whole, around = whole[keys[listing[0]]], whole
    items = whole if isinstance(whole, list) else [whole]
    return ((f"{path}, item {number}", item) for number, item in enumerate(items, 1)), around


def _has_a_value_on_each_line(data: bytes) -> bool:
    """People give either suffix to either layout, so the first two lines decide."""
    lines = filter(str.strip, lines_of(data))
    first, second = next(lines, None), next(lines, None)
    if first is None or second is None:
        return first is None
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return False
    return True
