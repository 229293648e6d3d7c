"""Listing the prompts in a list, tensor, dataset, tokenizer's output or file, with no model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from circuit_probe.errors import InputError
from circuit_probe.inputs.files.columns import matches
from circuit_probe.inputs.files.user_tables import SUFFIXES, read_prompt_file

_FIELDS = ("input_ids", "prompt", "text", "messages")  # Where prompts are, in order of preference.
_COLUMN_FIX = "Name that column prompt, or read the file yourself and pass the column as a list"


class Unpadded(list[int]):
    """Ids that came with a mask, so that any padding token among them is meant."""


def list_prompts(given: object) -> list[Any]:
    """All strings, all chats (lists of messages), or all sequences of ids."""
    _refuse_file_names(given)
    items = _as_list(given)
    if any(isinstance(item, str) for item in items):
        items = [checked_text(item, f"Prompt {index}") for index, item in enumerate(items)]
    elif any(map(is_chat, items)):
        items = [_checked_chat(item, index) for index, item in enumerate(items)]
    return items


def is_chat(item: Any) -> bool:
    listed = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)
    return listed and len(item) > 0 and _is_message(item[0])


def is_scalar(item: object) -> bool:
    return not isinstance(item, Iterable) or getattr(item, "ndim", 1) == 0


def as_array(item: Any) -> np.ndarray:
    if isinstance(item, Tensor):
        return (item.detach().float() if item.is_floating_point() else item).cpu().numpy()
    return np.asarray(item)


def checked_text(item: object, name: str) -> str:
    if not isinstance(item, str):
        missing = is_scalar(item) and pd.isna(item)
        cause = "a missing value" if missing else f"a {type(item).__name__} among strings"
        raise InputError(f"{name} is {cause} ({item!r:.60}). Remove it, or make it text.")
    if not item:
        raise InputError(f"{name} is empty. Remove it.")
    try:
        item.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode: {error.reason}.") from error
    return str(item)


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, os.PathLike):
        return read_prompt_file(given, fix=_COLUMN_FIX).prompts
    if isinstance(given, str) or is_chat(given):
        return [given]
    if isinstance(given, Mapping):
        return _from_columns(given, list(given))
    if hasattr(given, "column_names") and hasattr(given, "features"):
        if not hasattr(given, "__len__"):
            raise InputError("A streamed dataset may never end. Pass list(dataset.take(n)).")
        if given.format["type"] == "custom":  # Its transform decides what the columns are.
            return _as_list(given[:])
        return _from_columns(given.with_format(None), given.column_names)
    unordered = isinstance(given, Set | pd.DataFrame | bytes)
    if unordered or is_scalar(given):
        raise InputError(
            f"prompts is a {type(given).__name__}, but must be a string, a sequence of strings, "
            "or token ids. From a table, pass the one column."
        )
    items = list(as_array(given) if isinstance(given, Tensor) else given)
    if not items:
        raise InputError("There are no prompts. Pass at least one.")
    if all(isinstance(item, Mapping | os.PathLike) for item in items):
        return [prompt for item in items for prompt in _as_list(item)]
    one_sequence = all(not isinstance(item, str) and is_scalar(item) for item in items)
    return [items] if one_sequence and not pd.isna(items[0]) else items


def _from_columns(columns: Any, names: list[Any]) -> list[Any]:
    """A tokenizer's output, a dataset, or one row of either."""
    if _is_message(columns):
        return [[columns]]
    found = matches(list(map(str, names)), _FIELDS)
    if len(found) != 1:
        raise InputError(
            f"prompts is a {type(columns).__name__} of {names!r:.200}, where one of "
            f"{', '.join(_FIELDS)} was expected. Pass the one column, or the one split."
        )
    rows = _as_list(columns[names[found[0]]])
    mask = matches(list(map(str, names)), ["attention_mask"])
    if not matches([names[found[0]]], ["input_ids"]) or not mask:
        return rows
    masks = [as_array(each) for each in _as_list(columns[names[mask[0]]])]
    rows = [as_array(row) for row in rows]
    if [row.shape for row in rows] != [each.shape for each in masks]:
        raise InputError("attention_mask must have the same shape as input_ids.")
    return [Unpadded(row[real != 0].tolist()) for row, real in zip(rows, masks, strict=True)]


def _is_message(item: object) -> bool:
    return isinstance(item, Mapping) and "role" in item and "content" in item


def _checked_chat(item: Any, index: int) -> list[dict[str, Any]]:
    if not is_chat(item) or not all(map(_is_message, item)):
        raise InputError(
            f"Prompt {index} ({item!r:.60}) is among chats, so it must be a list of messages, "
            "each with a role and a content."
        )
    return [dict(message) for message in item]


def _refuse_file_names(given: object) -> None:
    """A bare word, such as "data" or "README", is more likely meant as a word."""

    def names_file(text: object) -> bool:
        if not isinstance(text, str):
            return False
        has_suffix = text.lower().endswith((".txt", *SUFFIXES))
        exists = os.path.isfile(os.path.expanduser(text.replace("\0", " ")))
        mistyped = has_suffix and text is given and len(text.split()) == 1
        return mistyped or (exists and (has_suffix or "/" in text or os.sep in text))

    listed = given if isinstance(given, list | tuple) else [given]
    if listed and all(map(names_file, listed)):
        raise InputError(
            f"The prompt {listed[0]!r:.200} is the name of a file. To read the file, pass "
            f"pathlib.Path({listed[0]!r:.200}) (--prompts). To use the name as text, pass "
            '{"text": [the name]}.'
        )
