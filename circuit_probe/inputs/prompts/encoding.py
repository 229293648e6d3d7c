"""From the prompts that a user gave to checked ids for one model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuit_probe.argument_types import PromptsLike
from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.prompts.batches import Ids, Prompts, pack
from circuit_probe.inputs.prompts.chats import encode_chat
from circuit_probe.inputs.prompts.containers import (
    Unpadded,
    as_array,
    is_chat,
    is_scalar,
    list_prompts,
)
from circuit_probe.inputs.prompts.padding import refuse_padding
from circuit_probe.inputs.prompts.vocabulary import Vocabulary

_CHUNK_CHARACTERS = 2**16
"""How much text a tokenizer gets at once. It needs about 200 bytes for each character."""
_MARGIN = 256
"""How many tokens past the context are read. Cutting a text changes only its last few tokens."""


def read_prompts(
    given: PromptsLike,
    vocabulary: Vocabulary,
    n_ctx: int | None,
    *,
    prepend_bos: bool | None,
    truncate: bool | None,
    name: str = "Prompt {}",
) -> Prompts:
    """Checked ids for text, chats, ids, or whatever holds them.

    `truncate` is `None` where the caller has no such option. `name` takes a prompt's number, and
    names it in an error.
    """
    items = list_prompts(given)
    texts, roles, cut = None, None, []
    rows: Iterable[object] = items
    if is_chat(items[0]):
        chats = [encode_chat(chat, vocabulary, prepend_bos) for chat in items]
        texts, rows = [chat.text for chat in chats], [chat.ids for chat in chats]
        roles, prepend_bos = [chat.roles.cut(n_ctx) for chat in chats], bool(prepend_bos)
    elif isinstance(items[0], str):
        texts, rows = items, _encode_texts(items, vocabulary, n_ctx, prepend_bos)

    def fitted(index: int, row: object) -> Ids:
        ids = checked_ids(row, name.format(index), vocabulary.size)
        if n_ctx is not None and len(ids) > n_ctx:
            if not truncate:
                option = "" if truncate is None else ", or pass truncate=True (--truncate)"
                read_whole = texts is not items or len(ids) < n_ctx + _MARGIN
                raise InputError(
                    f"{name.format(index)} has {len(ids) if read_whole else f'more than {n_ctx}'} "
                    f"tokens, but the model's context is {n_ctx}. Shorten it{option}."
                )
            cut.append(index)
        return ids[:n_ctx]

    ids = pack(fitted(index, row) for index, row in enumerate(rows))
    if cut:
        warn(f"{len(cut)} prompt(s), first prompt {cut[0]}, were cut to {n_ctx} tokens.")
    if texts is None:
        if not isinstance(items[0], Unpadded):
            refuse_padding(ids, vocabulary, name=name)
        start = _start_of_ids(ids, vocabulary, prepend_bos)
    else:
        bare = prepend_bos is None and all(map(vocabulary.is_templated, texts))
        start = vocabulary.bos_settings(False if bare else prepend_bos)
    settings = {"n_prompts": len(ids), **start, "truncate": bool(truncate)}
    if roles and vocabulary.chat_template_kwargs:
        settings["chat_template_kwargs"] = dict(vocabulary.chat_template_kwargs)
    return Prompts(ids, texts, settings=settings, roles=roles)


def _start_of_ids(
    rows: Sequence[Ids], vocabulary: Vocabulary, prepend_bos: bool | None
) -> dict[str, Any]:
    """Whether prompts given as ids start with a BOS, for a table's `attrs`. None is ever added."""
    first = int(rows[0][0])
    is_bos = first in (vocabulary.bos_id, *vocabulary.start(None)[:1])
    has_bos = is_bos and all(row[0] == first for row in rows)
    if prepend_bos and not has_bos and vocabulary.bos_id is not None:
        raise InputError(
            "Token ids are used exactly as given, so prepend_bos=True cannot add a BOS to them. "
            f"Start each row with {vocabulary.bos_id}, or pass text, or leave prepend_bos out."
        )
    return {"prepend_bos": has_bos, "bos_token_id": first if has_bos else None}


def _encode_texts(
    texts: Sequence[str], vocabulary: Vocabulary, n_ctx: int | None, prepend_bos: bool | None
) -> Iterator[list[int]]:
    """Each text's ids. One that is far past the context is read only far enough to show that."""
    enough = 2**40 if n_ctx is None else n_ctx + _MARGIN
    for chunk in _chunks(texts):
        rows = vocabulary.encode([text[: 4 * enough] for text in chunk], prepend_bos=prepend_bos)
        for text, row in zip(chunk, rows, strict=True):
            read = 4 * enough
            while read < len(text) and len(row) < enough:
                read *= 2
                (row,) = vocabulary.encode([text[:read]], prepend_bos=prepend_bos)
            yield row


def checked_ids(item: object, name: str, d_vocab: int) -> Ids:
    if is_scalar(item):
        cause = "a missing value" if pd.isna(item) else "not a sequence"
        raise InputError(f"{name} is {cause} ({item!r:.60}). Pass text or token ids.")
    try:
        ids = as_array(item)
    except ValueError as error:
        raise InputError(f"{name} is not a flat sequence of token ids.") from error
    ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids  # One text, tokenized to a tensor.
    if ids.size == 0:
        raise InputError(f"{name} is empty. Remove it.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InputError(
            f"{name} holds {ids.dtype} values of shape {ids.shape}, but token ids must be a flat "
            "sequence of integers."
        )
    if (outside := ids[(ids < 0) | (ids >= d_vocab)]).size:
        raise InputError(
            f"{name} has the id {outside[0]}, but the model's ids run from 0 to {d_vocab - 1}. "
            "Use the model's own tokenizer."
        )
    return ids.astype(np.int32)


def _chunks(texts: Sequence[str]) -> Iterator[list[str]]:
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        size += len(text) + 16
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
