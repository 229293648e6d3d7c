"""A task as columns, and a user's table as the arguments of a task."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from circuit_probe.errors import InputError, is_integer, nearest
from circuit_probe.inputs.files.atomic import PathLike
from circuit_probe.inputs.files.columns import (
    Columns,
    UserTable,
    matches,
    nearest_column,
    require,
    standard_name,
)
from circuit_probe.inputs.files.sheets import Quoted
from circuit_probe.inputs.files.text import parse_json
from circuit_probe.inputs.files.user_tables import chat_in, list_in, read_columns

FUNCTION = "function"
"""What stands for a metric that a file cannot hold."""

_SETTINGS = ("metric", "unequal", "long_answers", "reply_tokens", "chat_template_kwargs")
"""These have one value for the whole task."""
# Each argument of `Task`, and the names that its column may have.
_NAMES = {
    "clean": ("clean", "clean_ids", "clean_messages"),
    "corrupt": ("corrupt", "corrupted", "corrupt_ids", "corrupt_messages"),
    "answers": ("answers", "answer", "answer_ids", "answer_id", "correct_idx"),
    "wrong": ("wrong", "wrong_answers", "wrong_answer", "wrong_ids", "wrong_id", "incorrect_idx"),
} | {name: (name,) for name in _SETTINGS}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in names}
_POSITION, _SPAN, _ROLE = "position_", "span:", "role:"  # How a position's column or cell starts.
_ROLES = ("system", "user")
_BOOKKEEPING = re.compile(
    r"(pair_|prompt_)?(id|idx|index|number)|n|no|row|notes?|comments?|source|split|template"
    r"|category|kind|type|group|name|description|version|model|unnamed.*|.*_pos(ition)?s?"
)
"""The names of columns that surely hold no answers."""
_NUMBER = re.compile(r"\s*[-+]?\d{1,18}(\.0+|(\.\d+)?E\+\d\d)?\s*")
_ITEM_OF_COLUMN = re.compile(r"(.+)\[(\d{1,9})\]")  # As in "answers[0]".
_YEARS = re.compile(r".*\b(\d\d)(\d\d)\D+\1")  # As in "from 1732 to 17".


def task_columns(fields: Mapping[str, Any]) -> Columns:
    """Columns that mean the same in every format: text that looks like a number is in a list."""
    first = fields["clean"][0]
    form = "" if isinstance(first, str) else "_ids" if isinstance(first[0], int) else "_messages"
    columns = {
        side + form: list(map(json.dumps, fields[side])) if form == "_messages" else fields[side]
        for side in ("clean", "corrupt")
    }
    for name in ("answers", "wrong"):
        if rows := fields.get(name):
            if len({type(token) for row in rows for token in row}) > 1:
                columns[name] = list(map(json.dumps, rows))
            else:
                words = all(len(row) == 1 and _is_word(row[0]) for row in rows)
                columns[name] = [row[0] for row in rows] if words else rows
    n_pairs = len(fields["clean"])
    columns["metric"] = [fields["metric"]] * n_pairs
    for name, places in fields["positions"].items():
        columns[_POSITION + name] = _position_cells(places, form == "_messages")
    for name in _SETTINGS[1:]:
        if (value := fields.get(name)) is not None:
            columns[name] = [json.dumps(value) if isinstance(value, dict) else value] * n_pairs
    return columns


def read_task_file(
    path: PathLike, own_names: Mapping[str, str] | str | None, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of `Task`. Those of the `settings` that are not `None` replace the file's."""
    own_names = _checked_names(own_names)
    clean = [theirs for ours, theirs in own_names.items() if _role(ours) == "clean"]
    keys = [_ITEM_OF_COLUMN.sub(r"\1", name) for name in clean] or _NAMES["clean"]
    table = read_columns(path, "task", keys, _naming_fix("clean"))
    if not table.numbers:
        raise InputError(f"{path} holds no pairs.")
    columns = _renamed(_flattened(table, own_names), own_names, path)
    fields: dict[str, Any] = {}
    for field in _NAMES:
        if settings.get(field) is not None:
            fields[field] = settings[field]
        elif (name := _column_for(field, columns, path)) is None:
            continue
        elif field in ("clean", "corrupt"):
            fields[field] = _ids(name, columns[name], field, path) or [*map(chat_in, columns[name])]
        elif field in ("answers", "wrong"):
            fields[field] = _answers(name, columns[name], field, fields["clean"], table)
        elif (value := _setting(field, columns[name], path)) is not None:
            fields[field] = value
    fields["positions"] = {
        each.strip()[len(_POSITION) :]: _positions(each, cells, fields["clean"], path)
        for each, cells in columns.items()
        if _role(each).startswith(_POSITION)
    }
    if settings.get("reply_tokens") is not None:  # The model's replies replace the file's answers.
        if "wrong" in fields or "answers" not in fields:
            fields["metric"] = settings.get("metric")
        unused = {"answers": None, "wrong": None, "long_answers": settings.get("long_answers")}
        return fields | unused
    fields = _greater_than(fields, columns, path)
    if "metric" not in fields:
        _check_nothing_was_missed(fields, list(columns), path)
    return fields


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
                f"{_POSITION}NAME; the file's own names are the values.{nearest(ours, _FIELD_OF)}"
            )
    return dict(given)


def _flattened(table: UserTable, own_names: dict[str, str]) -> Columns:
    """With a column for each entry of `positions`, and for each value that serves every pair."""
    columns, beside = dict(table.columns), dict(table.beside)
    if isinstance(beside.get("positions"), dict):
        beside |= {_POSITION + name: at for name, at in beside["positions"].items()}
    if any(isinstance(cell, dict) for cell in columns.get("positions", ())):
        cells = [cell if isinstance(cell, dict) else {} for cell in columns.pop("positions")]
        for name in dict.fromkeys(name for cell in cells for name in cell):
            columns[_POSITION + name] = [cell.get(name) for cell in cells]
    for name, value in beside.items():
        is_column = _is_known(name) or matches([name], list(own_names.values()))
        if value is not None and (is_column or (table.unit == "row" and name != "positions")):
            for_each = value if isinstance(value, list) else [value] * len(table.numbers)
            columns.setdefault(name, for_each)
    return columns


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
    return [item] if is_integer(_integer(item)) else item


def _column_for(field: str, columns: Columns, path: PathLike) -> str | None:
    """Text is read before its ids. Two columns of one form must agree."""
    header = list(columns)
    if field not in ("clean", "corrupt") and not matches(header, _NAMES[field]):
        return None
    name = header[require(header, _NAMES[field], str(path), _naming_fix(field))]
    for other in header:
        same_form = _holds_text(other) == _holds_text(name)
        if _role(other) == field and same_form and columns[other] != columns[name]:
            raise InputError(
                f"{path}: {name!r} and {other!r} both give the {field}, and differ. Choose one, as "
                f"with columns={{{standard_name(other)!r}: {other!r}}} (--columns)."
            )
    return name


def _ids(name: str, cells: list[Any], field: str, path: PathLike) -> list[Any] | None:
    """The values of a column whose name says that it holds ids, or messages."""
    if _holds_text(name):
        return None
    values = [_integer(list_in(cell)) for cell in cells]
    if odd := [index for index, value in enumerate(values) if isinstance(value, str)]:
        raise InputError(
            f"{path}: Pair {odd[0]}: {name} is {values[odd[0]]!r:.60}, but must hold token ids, "
            f"or messages as JSON. For text, name the column {field}."
        )
    return values


def _answers(name: str, cells: list[Any], field: str, clean: Any, table: UserTable) -> list[Any]:
    """After "1+1=", a bare 2 could be a text or an id. In CSV, numbers among text are text too."""
    if ids := _ids(name, cells, field, path := table.path):
        return ids
    all_bare = table.separator and all(
        not isinstance(cell, Quoted) and re.fullmatch(r"(0|[1-9]\d*)(\.0)?", str(cell))
        for cell in cells
    )
    numbers = cells if all_bare else list(filter(is_integer, cells))
    if numbers and isinstance(clean[0], list) and all(map(is_integer, clean[0])):
        return list(map(_integer, cells)) if all_bare else cells
    if numbers:
        ids_name = "answer_ids" if field == "answers" else "wrong_ids"
        raise InputError(
            f"{path}: the numbers under {name}, such as {numbers[0]}, may be text or token ids. "
            f"For ids, name the column {ids_name}, or pass columns={{{ids_name!r}: {name!r}}} "
            f'(--columns). For text, put each in quotation marks: "{numbers[0]}", or '
            f'" {numbers[0]}" with its space; in a spreadsheet, type ["{numbers[0]}"].'
        )
    return [list_in(str(cell) if isinstance(cell, str) else cell) for cell in cells]


def _position_cells(places: list[Any], of_chats: bool) -> list[Any]:
    places = [_ROLE + at if of_chats and at in _ROLES else at for at in places]
    if all(isinstance(at, dict) and _is_word(at.get("span")) for at in places):
        return [_SPAN + at["span"] for at in places]
    if all(_is_word(at) and _integer(at) is at for at in places):
        return places
    return [at if is_integer(at) else json.dumps([at]) for at in places]


def _positions(name: str, cells: list[Any], clean: list[Any], path: PathLike) -> list[object]:
    """Indices, spans, roles or text to find. Text that looks like an index is in a list of one."""
    values = [_integer(list_in(str(c) if isinstance(c, str) else c)) for c in cells]
    texts = [index for index, value in enumerate(values) if isinstance(value, str)]
    if texts and any(map(is_integer, values)):  # More likely a damaged number than text.
        raise InputError(
            f"{path}: Pair {texts[0]}: {name} is {values[texts[0]]!r:.60}, among indices. Give an "
            'integer; or, for text to find, write such cells as lists, like ["1732"].'
        )
    values = [at[0] if isinstance(at, list) and len(at) == 1 else at for at in values]
    for index, (at, prompt) in enumerate(zip(values, clean, strict=False)):
        if at in _ROLES and isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            raise InputError(
                f"{path}: Pair {index}: {name} is {at!r}, which in a chat may be a message or a "
                f"word. For the message, write {_ROLE}{at}. For the word, write {_SPAN}{at}."
            )
        if not isinstance(at, str) or at in str(prompt):  # What the prompt holds is text to find.
            continue
        if at.startswith(_SPAN):
            values[index] = {"span": at.removeprefix(_SPAN)}
        elif at.removeprefix(_ROLE) in _ROLES:
            values[index] = at.removeprefix(_ROLE)
    return values


def _setting(name: str, cells: list[Any], path: PathLike) -> object:
    """The one value that a column gives the whole task, or `None` if it is blank."""
    texts = (json.dumps(cell) if isinstance(cell, dict) else cell for cell in cells)
    stored = sorted({str(text).strip() for text in texts if text is not None} - {""})
    if len(stored) > 1 or FUNCTION in stored:
        raise InputError(f"{path} gives the {name} as {' and '.join(stored)}. Pass {name}=.")
    if stored and name == "chat_template_kwargs":
        return parse_json(stored[0], f"{path}, column {name}")
    return _integer(stored[0]) if stored else None


def _greater_than(fields: dict[str, Any], columns: Columns, path: PathLike) -> dict[str, Any]:
    """EAP-IG's greater-than file gives the first year's last two digits, in place of answers.

    If this is such a file, the later years become the answers, and the others the wrong tokens.
    """
    header = list(columns)
    found = matches(header, ("correct_idx", "label"))
    if "wrong" in fields or not found or matches(header, _NAMES["answers"][:-1]):
        return fields
    years = list(map(_integer, columns[header[found[0]]]))
    spans = [_YEARS.fullmatch(text) if isinstance(text, str) else None for text in fields["clean"]]
    fits = [
        span is not None and is_integer(year) and year == int(span[2])
        for span, year in zip(spans, years, strict=False)
    ]
    if sum(fits) <= len(spans) / 2:
        return fields
    if not all(fits):
        odd = fits.index(False)
        raise InputError(
            f"{path}: Pair {odd}: {header[found[0]]} is {years[odd]!r:.60} for "
            f"{fields['clean'][odd]!r:.200}. In the other pairs it is the first year's last two "
            "digits, and the prompt ends with that century. Correct the pair, or remove it."
        )
    answers = [[f"{later:02}" for later in range(year + 1, 100)] for year in years]
    wrong = [[f"{rest:02}" for rest in range(year + 1)] for year in years]
    return {"metric": "prob_diff"} | fields | {"answers": answers, "wrong": wrong}


def _check_nothing_was_missed(fields: dict[str, Any], header: list[str], path: PathLike) -> None:
    """Which answers a task has decides its metric, so a column that holds them must not be lost."""
    unread = [n for n in header if not _is_known(n) and not _BOOKKEEPING.fullmatch(_role(n))]
    missing = "wrong" if "answers" in fields else "answers"
    if unread and missing not in fields and "reply_tokens" not in fields:
        metric = "log_prob" if missing == "wrong" else "kl"
        raise InputError(
            f"{path} has no column named {missing}, and {unread!r:.200} would not be read. "
            f"{_naming_fix(missing)}. If the task has none, pass metric={metric!r} (--metric)."
            + nearest_column(unread, _NAMES[missing])
        )


def _naming_fix(field: str) -> str:
    return f'Name a column {field}, or pass columns={{"{field}": "…"}} (--columns {field}=…)'


def _role(name: str) -> str:
    """What a column is for: an argument of `Task`, or else its own name."""
    return _FIELD_OF.get(standard_name(name), standard_name(name))


def _holds_text(name: str) -> bool:
    return not standard_name(name).endswith(("_ids", "_id", "_idx", "_messages"))


def _is_known(name: str) -> bool:
    return _role(name) in _NAMES or _role(name).startswith(_POSITION)


def _is_word(token: object) -> bool:
    """Whether this is text that would read back as text from any format."""
    plain = isinstance(token, str) and token.isprintable() and token.strip()
    return bool(plain) and not str(token).isdecimal() and list_in(token) is token


def _integer(cell: object) -> Any:
    """The whole number that a cell spells, such as 3, 3.0 or 3E+00; or else the cell."""
    if not isinstance(cell, str | float) or not _NUMBER.fullmatch(str(cell)):
        return cell
    return int(float(cell)) if float(cell).is_integer() else cell
