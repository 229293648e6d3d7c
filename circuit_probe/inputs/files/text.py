"""Text and JSON files, as editors and spreadsheets save them."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

import webencodings

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.atomic import PathLike, user_path

MAX_DEPTH = 100  # Deeper JSON would fail later, in `repr` or `copy`, and far from its cause.


def read_text(path: PathLike) -> str:
    """UTF-8, or UTF-16 with its mark. Other encodings cannot be told apart, so none is guessed."""
    try:
        return webencodings.decode(user_path(path).read_bytes(), "utf-8", errors="strict")[0]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        near = error.object[error.start : error.start + 20]
        raise InputError(
            f"{path} is not Unicode text (see {near!r}). Save it as UTF-8: in Excel, as the type "
            '"CSV UTF-8"; or with iconv -f ITS_ENCODING -t UTF-8.'
        ) from error


def lines_of(data: bytes) -> Iterator[str]:
    """Each line, with its end. Files are held as bytes: one emoji makes a `str` four times that."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", "surrogateescape", newline="")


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


def json_lines(lines: Iterable[str], path: PathLike) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line that is not blank."""
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield number, parse_json(line.rstrip("\r\n"), f"{path}, line {number}")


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
