"""A task as columns, and the files that hold them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from circuit_probe.errors import InputError, is_integer, nearest, warn
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.files.columns import matches, mistyped, require, standard_name
from circuit_probe.inputs.files.user_tables import POSITION, Columns, list_in, read_user_columns

FUNCTION = "function"
"""What stands for a metric that a file cannot hold."""

# Each argument of `Task`, and the names that its column may have.
_NAMES = {
    "clean": ("clean", "clean_ids", "clean_messages"),
    "corrupt": ("corrupt", "corrupted", "corrupt_ids", "corrupt_messages"),
    "answers": ("answers", "answer", "correct_idx"),
    "wrong": ("wrong", "wrong_answers", "wrong_answer", "incorrect_idx"),
    "metric": ("metric",),
    "unequal": ("unequal",),
    "long_answers": ("long_answers",),
}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in names}
_SETTINGS = ("metric", "unequal", "long_answers")  # These have one value for the whole task.
_NUMBER = re.compile(r"\s*[-+]?\d{1,18}(\.0+|(\.\d+)?E\+\d\d)?\s*")
_ITEM_OF_COLUMN = re.compile(r"(.+)\[(\d{1,9})\]")  # As in "answers[0]".
_SPAN = re.compile(r".*\b(\d\d)(\d\d)\D+\1")  # As in "from 1732 to 17".


def task_columns(fields: Mapping[str, Any]) -> Columns:
    """Columns that mean the same in every format: text that looks like a number is in a list."""
    first = fields["clean"][0]
    form = "" if isinstance(first, str) else "_ids" if isinstance(first[0], int) else "_messages"
    columns = {side + form: fields[side] for side in ("clean", "corrupt")}
    if form == "_messages":
        columns = {name: list(map(json.dumps, chats)) for name, chats in columns.items()}
    for name in ("answers", "wrong"):
        if rows := fields[name]:
            if len({type(token) for row in rows for token in row}) > 1:
                columns[name] = list(map(json.dumps, rows))
            else:
                words = all(len(row) == 1 and _is_word(row[0]) for row in rows)
                columns[name] = [row[0] for row in rows] if words else rows
    n_pairs = len(fields["clean"])
    columns["metric"] = [fields["metric"]] * n_pairs
    for name, places in fields["positions"].items():
        plain = all(_is_word(at) and _integer(at) is at for at in places)
        columns[POSITION + name] = [
            at if plain or is_integer(at) else json.dumps([at]) for at in places
        ]
    return columns | {name: [fields[name]] * n_pairs for name in _SETTINGS[1:] if name in fields}


def read_task_file(
    path: PathLike, own_names: Mapping[str, str] | str | None, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of `Task`. Those of the `settings` that are not `None` replace the file's."""
    own_names = _checked_names(own_names)
    columns = _renamed(_read(path, own_names), own_names, path)
    header, fields = list(columns), dict[str, Any]()
    if not any(columns.values()):
        raise InputError(f"{path} holds no pairs.")
    for field, names in _NAMES.items():
        if field in ("clean", "corrupt") or matches(header, names):
            name = header[require(header, names, str(path), _naming_fix(field))]
            fields[field] = _values(name, columns[name], field, path)
            if field in ("answers", "wrong"):
                _check_numbers(name, columns[name], field, fields["clean"], path)
            if others := [n for n in header if n != name and standard_name(n) in names]:
                warn(
                    f"{path}: the column {name!r} was read, and not {others[0]!r}. To choose, pass "
                    f"columns={{{standard_name(others[0])!r}: {others[0]!r}}} (--columns)."
                )
    fields["positions"] = {
        name.strip()[len(POSITION) :]: _positions(name, cells, path)
        for name, cells in columns.items()
        if standard_name(name).startswith(POSITION)
    }

    if _read_spans(fields, columns, path):
        fields["metric"] = ["prob_diff"]
    for name in _SETTINGS:
        stored = sorted({str(cell).strip() for cell in fields.pop(name, []) if cell})
        if settings[name] is None and (len(stored) > 1 or FUNCTION in stored):
            raise InputError(f"{path} gives the {name} as {' and '.join(stored)}. Pass {name}=.")
        if settings[name] is not None or stored:
            fields[name] = stored[0] if settings[name] is None else settings[name]
    _check_unread(fields, [name for name in header if not _is_known(name)], path)
    if "metric" not in fields and looks_like_right_and_wrong(fields):
        fields["metric"] = "log_prob"
        name = header[matches(header, _NAMES["answers"])[0]]
        warn(
            f"{path}: every pair has two answers and no wrong one, so both count as right. If the "
            f'second is wrong, pass columns={{"answers": "{name}[0]", "wrong": "{name}[1]"}} '
            '(--columns). If both are right, pass metric="log_prob".'
        )
    return fields


def looks_like_right_and_wrong(fields: Mapping[str, Any]) -> bool:
    """Whether each pair's answers may be `[right, wrong]`, as many notebooks write them."""
    rows = fields.get("answers") or [None]
    two_each = all(isinstance(row, list) and len(row) == 2 for row in rows)
    if not two_each or fields.get("wrong"):
        return False
    is_one_answer = fields.get("long_answers") == "first" and is_integer(rows[0][0])
    return not is_one_answer and any(str(a).strip() != str(b).strip() for a, b in rows)


def _checked_names(given: Mapping[str, str] | str | None) -> dict[str, str]:
    """The argument `columns`, as a dict from our name for a column to the file's."""
    if isinstance(given, str):
        items = [item.partition("=") for item in given.split(",")]
        given = {ours.strip(): theirs.strip() for ours, _, theirs in items}
        if len(given) < len(items):
            raise InputError("columns names one thing twice. Give each a single column.")
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(n, str) and n for n in given.values()):
        raise InputError(
            f"columns is {given!r:.100}, but must give the file's name for each of ours, as in "
            '{"clean": "prefix"} (--columns clean=prefix).'
        )
    for ours in given:
        if not isinstance(ours, str) or not _is_known(ours):
            raise InputError(
                f"columns has the key {ours!r}, but the keys are {', '.join(_NAMES)} and "
                f"{POSITION}NAME; the file's own names are the values.{nearest(ours, _FIELD_OF)}"
            )
    return dict(given)


def _read(path: PathLike, own_names: dict[str, str]) -> Columns:
    theirs = {ours: _ITEM_OF_COLUMN.sub(r"\1", name) for ours, name in own_names.items()}
    named = [*theirs.values(), *own_names.values()]
    clean = [name for ours, name in theirs.items() if standard_name(ours) in _NAMES["clean"]]
    return read_user_columns(
        path,
        "task",
        clean or _NAMES["clean"],
        is_used=lambda name: _is_known(name) or bool(matches([name], named)),
        fix=_naming_fix("clean"),
    )


def _renamed(columns: Columns, own_names: dict[str, str], path: PathLike) -> Columns:
    """With the columns that the user named under our names, in place of any that have those."""
    header, chosen, taken = list(columns), {}, set()
    for ours, theirs in own_names.items():
        item = None if matches(header, [theirs]) else _ITEM_OF_COLUMN.fullmatch(theirs)
        name = header[require(header, [item[1] if item else theirs], str(path), "Correct columns=")]
        cells = columns[name]
        if item:
            cells = [_item(list_in(cell), int(item[2]), theirs, path) for cell in cells]
        chosen[ours] = cells
        taken.add(name)
    replaced = set(map(_role, chosen))
    return chosen | {
        n: c for n, c in columns.items() if n not in taken and _role(n) not in replaced
    }


def _item(cell: object, index: int, name: str, path: PathLike) -> object:
    """One item of a list. It stays in a list if it is a token, so that an id stays an id."""
    if not isinstance(cell, list) or index >= len(cell):
        raise InputError(f"{path}: columns names {name}, but a cell there is {cell!r:.60}.")
    item = cell[index]
    return (
        [item] if is_integer(item) or (isinstance(item, str) and _NUMBER.fullmatch(item)) else item
    )


def _values(name: str, cells: list[Any], field: str, path: PathLike) -> list[Any]:
    name = standard_name(name)
    if name.endswith(("_ids", "_idx", "_messages")):
        values = [_integer(list_in(cell)) for cell in cells]
        if odd := [index for index, value in enumerate(values) if isinstance(value, str)]:
            raise InputError(
                f"{path}: Pair {odd[0]}: {name} is {values[odd[0]]!r:.60}, but must hold token "
                f"ids. For text, name the column {field}."
            )
        return values
    return list(map(list_in, cells)) if field in ("answers", "wrong") else cells


def _check_numbers(name: str, cells: list[Any], field: str, clean: Any, path: PathLike) -> None:
    """After "1+1=", the answer 2 could be a text or an id."""
    start, ids = f"{path}: the numbers under {name} were read as", _NAMES[field][-1]
    if standard_name(name) == ids:
        return
    as_ids = list(filter(is_integer, cells))
    if as_ids and any(isinstance(prompt, str) for prompt in clean):
        warn(
            f"{start} token ids. If they are, name the column {ids}. If they are text, store "
            f'them as such: "{as_ids[0]}", or " {as_ids[0]}" with its space.'
        )
    elif as_text := [cell for cell in cells if isinstance(cell, str) and cell.isdecimal()]:
        warn(f"{start} text, such as {as_text[0]!r}. If they are token ids, name the column {ids}.")


def _check_unread(fields: dict[str, Any], unread: list[str], path: PathLike) -> None:
    """Warn of columns that were probably meant to count. Only a misspelling gets a hint."""
    for name in unread:
        if (meant := mistyped(name, list(_FIELD_OF))) and _FIELD_OF[meant] not in fields:
            field = _FIELD_OF[meant]
            warn(
                f"{path} has no column named {field}, so the task has none. Did you mean {name!r}?"
            )
            unread = [other for other in unread if other != name]
    like_answers = [n for n in unread if re.search("answer|wrong|correct", standard_name(n))]
    if "answers" not in fields and "metric" not in fields and unread:
        warn(
            f"{path} has no column named answers, only {unread!r:.200}: the metric is kl. "
            f"{_naming_fix('answers')}."
        )
    elif like_answers and "wrong" not in fields and "metric" not in fields:
        warn(
            f"{path} has no column named wrong, and {like_answers!r:.200} was not read. "
            f"{_naming_fix('wrong')}."
        )
    like_positions = [n for n in unread if re.search(r"(^|_)pos(ition)?s?(_|$)", standard_name(n))]
    if like_positions and not fields["positions"]:
        warn(f"{path}: {like_positions!r:.200} was not read. {_naming_fix(POSITION + 'subject')}.")


def _read_spans(fields: dict[str, Any], columns: Columns, path: PathLike) -> bool:
    """EAP-IG's greater-than file gives the first year's last two digits, in place of answers.

    If this is such a file, the later years become the answers, and the others the wrong tokens.
    """
    header = list(columns)
    found = matches(header, ("correct_idx", "label"))
    if "wrong" in fields or not found or matches(header, ("answers", "answer")):
        return False
    years = list(map(_integer, columns[header[found[0]]]))
    spans = [_SPAN.fullmatch(text) if isinstance(text, str) else None for text in fields["clean"]]
    fits = [
        span is not None and is_integer(year) and year == int(span[2])
        for span, year in zip(spans, years, strict=False)
    ]
    if sum(fits) <= len(spans) / 2:
        return False
    if not all(fits):
        odd = fits.index(False)
        raise InputError(
            f"{path}: Pair {odd}: {header[found[0]]} is {years[odd]!r:.60} for "
            f"{fields['clean'][odd]!r:.200}. In the other pairs it is the first year's last two "
            "digits, and the prompt ends with that century. Correct the pair, or remove it."
        )
    fields["answers"] = [[f"{later:02}" for later in range(year + 1, 100)] for year in years]
    fields["wrong"] = [[f"{rest:02}" for rest in range(year + 1)] for year in years]
    return True


def _naming_fix(field: str) -> str:
    return f'Name a column {field}, or pass columns={{"{field}": "…"}} (--columns {field}=…)'


def _role(name: str) -> str:
    """What a column is for: an argument of `Task`, or else its own name."""
    return _FIELD_OF.get(standard_name(name), standard_name(name))


def _is_known(name: str) -> bool:
    return _role(name) in _NAMES or _role(name).startswith(POSITION)


def _is_word(token: object) -> bool:
    """Whether this is text that would read back as text from any format."""
    plain = isinstance(token, str) and token.isprintable() and token.strip()
    return bool(plain) and not str(token).isdecimal() and list_in(token) is token


def _positions(name: str, cells: list[Any], path: PathLike) -> list[object]:
    """Indices, or text to find. Text that could be taken for an index is in a list of one."""
    values = [_integer(list_in(cell)) for cell in cells]
    texts = [index for index, value in enumerate(values) if isinstance(value, str)]
    if texts and any(map(is_integer, values)):  # More likely a damaged number than text.
        raise InputError(
            f"{path}: Pair {texts[0]}: {name} is {values[texts[0]]!r:.60}, among indices. Give an "
            'integer; or, for text to find, write such cells as lists, like ["1732"].'
        )
    return [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]


def _integer(cell: object) -> Any:
    """The whole number that a cell spells, such as 3, 3.0 or 3E+00; or else the cell."""
    if not isinstance(cell, str | float) or not _NUMBER.fullmatch(str(cell)):
        return cell
    number = Decimal(str(cell).strip())
    return int(number) if number == int(number) else cell
