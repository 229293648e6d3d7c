"""Decoding text files as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from circuit_probe.errors import InputError, warn
from circuit_probe.files.atomic import PathLike

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def read_text(path: PathLike) -> str:
    """UTF-8, UTF-16 or UTF-32; failing those, Windows-1252 with a warning."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = _declared_encoding(data)
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        # Valid multi-byte characters beside the bad byte mean a damaged or mixed UTF-8 file.
        if encoding is None and data.decode("utf-8", "ignore").isascii() and b"\0" not in data:
            try:
                text = data.decode("cp1252")
            except UnicodeDecodeError:
                pass
            else:
                warn(f"{path} is not UTF-8, so it was read as Windows-1252.")
                return text
        raise InputError(
            f"{path} is not text in one known encoding (see byte {error.start}). Save it as UTF-8."
        ) from error


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def read_json_object(path: PathLike) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this leaves form feeds and Unicode separators inside a line."""
    return re.split(r"\r\n|\r|\n", text)


def json_lines(text: str, path: PathLike) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(split_lines(text), start=1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"{path}, line {number}: not valid JSON ({error.msg}).") from error


def check_format_version(path: PathLike, found: Any, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(
            f"{path} has format_version {found!r}, but this circuit-probe reads versions up to "
            f"{newest}. Upgrade circuit-probe."
        )


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark shows as a zero in every other byte.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > min(len(data), 4096) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
