"""A task's arguments as plain lists, checked as far as they can be without a model."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import pandas as pd

from circuit_probe.argument_types import TokenLike
from circuit_probe.errors import InputError, check_choice, is_integer
from circuit_probe.inputs.prompts.containers import checked_text, is_chat, is_scalar, list_prompts
from circuit_probe.inputs.prompts.encoding import checked_ids
from circuit_probe.inputs.prompts.positions import Position, Span, one_for_each
from circuit_probe.inputs.tasks.task_ids import METRICS, MetricLike

Unequal: TypeAlias = Literal["refuse", "align", "drop"]
LongAnswers: TypeAlias = Literal["all", "first", "refuse"]


def sides(clean: object, corrupt: object) -> tuple[list[Any], list[Any]]:
    """All text, all chats, or all lists of ids."""
    clean, corrupt = _side("clean", clean), _side("corrupt", corrupt)
    if len(clean) != len(corrupt):
        raise InputError(
            f"There are {len(clean)} clean prompts and {len(corrupt)} corrupt ones. Give each "
            "clean prompt one twin."
        )
    if (kind := _kind(clean[0])) != (other := _kind(corrupt[0])):
        raise InputError(f"clean holds {kind} and corrupt holds {other}. Give both in one form.")
    return clean, corrupt


def tokens(name: str, given: object, n: int) -> list[list[TokenLike]] | None:
    """Each pair's tokens. A single token stands for every pair."""
    if given is None:
        return None
    if isinstance(given, Mapping | Set | pd.DataFrame):
        raise InputError(f"{name} is a {type(given).__name__}, but must be a list, in order.")
    rows = _listed(given) if _is_several(given) else [given] * n
    if n == 1 and not any(map(_is_several, rows)):
        rows = [rows]
    if len(rows) != n:
        raise InputError(
            f"{name} has {len(rows)} entries for {n} pairs. Give each pair a token, or a list of "
            "tokens."
        )
    return [_pair_tokens(row, f"Pair {index}: {name}") for index, row in enumerate(rows)]


def metric(given: MetricLike | None, answers: object, wrong: object) -> MetricLike:
    """The metric, or else the default for what the task has."""
    if callable(given):
        try:
            inspect.signature(getattr(given, "forward", given)).bind("logits", "prompt_index")
        except TypeError as error:
            raise InputError(
                f"The metric must take two arguments, (logits, prompt_index), but: {error}. The "
                "second gives each row's pair, and may go unused."
            ) from error
        except ValueError:
            pass  # A function written in C may have no signature to check.
        return given
    if wrong is not None and answers is None:
        raise InputError("The task has wrong tokens but no answers. Give the answers too.")
    if given is None:
        return "logit_diff" if wrong else "log_prob" if answers else "kl"
    check_choice("metric", given, METRICS)
    if given != "kl" and answers is None:
        raise InputError(f"The metric {given!r} needs answers. Give them, or use 'kl'.")
    if given.endswith("_diff") and wrong is None:
        raise InputError(f"The metric {given!r} needs wrong tokens. Give them, or use 'log_prob'.")
    return str(given)


def refuse_right_and_wrong(answers: list[list[TokenLike]], long_answers: str | None) -> None:
    """Two answers for every pair, with nothing else said, may be a right and a wrong one."""
    one_answer = long_answers in ("all", "first") and all(map(is_integer, answers[0]))
    if not one_answer and all(len(row) == 2 for row in answers):
        raise InputError(
            "Every pair has two answers and no wrong one, so both would count as right. If the "
            'second is wrong, pass it as wrong=; from a file, as columns={"answers": "answers[0]", '
            '"wrong": "answers[1]"}. If both are right, pass metric="log_prob". If they are the '
            'ids of one answer, pass long_answers="all".'
        )


def template_options(given: object) -> dict[str, Any] | None:
    """They are stored with the task, so they must be plain values."""
    with suppress(TypeError, ValueError):
        if given is None or isinstance(given, Mapping):
            return json.loads(json.dumps(dict(given or {}))) or None
    raise InputError(
        f"chat_template_kwargs is {given!r:.60}, but must be a dictionary of plain values, such as "
        '{"enable_thinking": False}.'
    )


def positions(given: object, n: int) -> dict[str, list[Position]]:
    """Each name's position in each pair. `end` is always among them, and last."""
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"positions is {given!r:.60}, but must map names to indices or text.")
    found = {}
    for name, value in {} if given is None else given.items():
        if not isinstance(name, str) or name != name.strip() or re.fullmatch(r"[-+]?\d*", name):
            raise InputError(
                f"A position is named {name!r}. Use a word, such as 'subject', which cannot be "
                "taken for an index."
            )
        value = list(map(_unstored, value)) if isinstance(value, list) else _unstored(value)
        places = one_for_each(value, n, f"The position {name!r}")
        for index, place in enumerate(places):
            where = f"Pair {index}: the position {name!r}"
            if isinstance(place, slice):
                raise InputError(f"{where} is a slice. Name several tokens by cp.Span(text).")
            if isinstance(place, str):
                checked_text(place, where)
        found[checked_text(name, "A position's name")] = places
    end = found.pop("end", [-1] * n)
    return found | {"end": end}


def stored(position: Position) -> object:
    """As a plain value."""
    return {"span": position.text} if isinstance(position, Span) else position


def _unstored(value: Any) -> Any:
    return Span(value["span"]) if isinstance(value, Mapping) and set(value) == {"span"} else value


def _side(name: str, given: object) -> list[Any]:
    try:
        items = list_prompts(given)
        if _kind(items[0]) != "token ids":
            return items
        return [checked_ids(ids, f"Prompt {i}", 2**31).tolist() for i, ids in enumerate(items)]
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _kind(prompt: Any) -> str:
    return "text" if isinstance(prompt, str) else "chats" if is_chat(prompt) else "token ids"


def _pair_tokens(given: object, name: str) -> list[TokenLike]:
    listed = _listed(given) if _is_several(given) else [_plain(given)]
    if not listed or any(t is None or t is pd.NA or t != t or t == "" for t in listed):
        raise InputError(f"{name} is empty or missing. Give one, or remove the pair.")
    for token in listed:
        if isinstance(token, str):
            checked_text(token, name)
        elif not is_integer(token) or token < 0:
            raise InputError(f"{name} holds {token!r:.60}, but a token is a string or an id.")
    return listed


def _is_several(value: object) -> bool:
    return not isinstance(value, str | bytes | Mapping) and not is_scalar(value)


def _listed(values: Any) -> list[Any]:
    return [_plain(value) for value in (sorted(values) if isinstance(values, Set) else values)]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
