"""Text and JSON files, as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.files.atomic import PathLike, user_path

MAX_DEPTH = 100  # Deeper JSON would fail later, in `repr` or `copy`, and far from its cause.


def read_text(path: PathLike) -> str:
    """UTF-8, UTF-16 or UTF-32; failing those, Windows-1252 with a warning."""
    return read_utf8(path).decode()


def read_utf8(path: PathLike) -> bytes:
    """A file's text in UTF-8. As one `str`, a single emoji would make it four times the size."""
    try:
        data = user_path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        blocks = (data[at : at + 2**20] for at in range(0, len(data), 2**20))
        return b"".join(text.encode() for text in codecs.iterdecode(blocks, _unicode_form(data)))
    except UnicodeDecodeError as error:
        # Valid multi-byte characters beside the bad byte mean a damaged or mixed UTF-8 file.
        legacy = b"\0" not in data and data.decode("utf-8", "ignore").isascii()
        if not legacy or "\ufffd" in (text := data.decode("cp1252", "replace")):
            near = error.object[error.start : error.start + 20]
            raise InputError(
                f"{path} is not text in one known encoding (see {near!r}). Save it as UTF-8."
            ) from error
    warn(f"{path} is not UTF-8, so it was read as Windows-1252.")
    return text.encode()


def lines_of(data: bytes, keep_ends: bool = False) -> Iterator[str]:
    """Each line with its end, which becomes `\\n` unless it is kept."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="" if keep_ends else None)


def parse_json(text: str, where: PathLike) -> Any:
    try:
        value = json.loads(text)
        if text.count("[") + text.count("{") <= MAX_DEPTH or not _is_deep(value):
            return value
    except RecursionError:
        pass
    except ValueError as error:
        cause = str(error) if "\n" in text.rstrip() else str(error).replace("line 1 ", "")
        raise InputError(f"{where}: not valid JSON ({cause}).") from error
    raise InputError(f"{where}: the JSON is nested more than {MAX_DEPTH} deep.")


def read_json(path: PathLike) -> Any:
    return parse_json(read_text(path), path)


def read_json_object(path: PathLike) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def json_lines(lines: Iterable[str], path: PathLike) -> Iterator[tuple[str, Any]]:
    """Each line as (where it is, its value)."""
    for number, line in enumerate(lines, start=1):
        if line.strip():
            where = f"{path}, line {number}"
            yield where, parse_json(line.rstrip("\r\n"), where)


def json_value(value: object) -> object:
    """What `json.dumps` should write for a value that it does not know, such as an array."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def check_format_version(path: PathLike, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(
            f"{path} has format_version {found!r}, but this circuit-probe reads versions up to "
            f"{newest}. Upgrade circuit-probe."
        )


def _is_deep(value: object) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        inner = (item for v in level for item in (v.values() if isinstance(v, dict) else v))
        level = [item for item in inner if isinstance(item, list | dict)]
    return bool(level)


def _unicode_form(data: bytes) -> str:
    # UTF-16 without a mark shows as a zero in every other byte.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if not (found := json.detect_encoding(data)).endswith(("8", "-le", "-be")):
        return found
    if max(even, odd) > min(len(data), 4096) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
