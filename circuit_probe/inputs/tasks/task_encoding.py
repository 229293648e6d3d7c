"""From a task to one model's ids, with errors that name the pair."""

from __future__ import annotations

from typing import Any

import numpy as np

from circuit_probe.argument_types import PositionLike
from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.prompts.batches import Ids
from circuit_probe.inputs.prompts.containers import is_chat
from circuit_probe.inputs.prompts.encoding import (
    PADDED,
    checked_ids,
    encode_texts,
    looks_padded,
    start_of_ids,
    token_count,
)
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.alignment import align
from circuit_probe.inputs.tasks.answer_ids import encode_answers
from circuit_probe.inputs.tasks.task_checks import TaskFields
from circuit_probe.inputs.tasks.task_ids import TaskIds, metric_on


def encode_task(
    task: TaskFields, vocabulary: Vocabulary, n_ctx: int | None, prepend_bos: bool | None
) -> TaskIds:
    if is_chat(task.clean[0]):
        prepend_bos = bool(prepend_bos)  # The template has a BOS if the model wants one.
    clean = _side("clean", task.clean, vocabulary, n_ctx, prepend_bos)
    corrupt = _side("corrupt", task.corrupt, vocabulary, n_ctx, prepend_bos)
    pairs = _kept_pairs(clean, corrupt, task.unequal, vocabulary)
    _check_twins_differ(clean, corrupt, pairs)
    answers = encode_answers(task, pairs, vocabulary)
    positions = {
        name: np.array([_index(name, at[i], clean[i], i, vocabulary) for i in pairs])
        for name, at in task.positions.items()
    }

    for index, (_, _, shared) in zip(pairs, answers, strict=True):
        for side in (clean, corrupt) if shared else ():
            side[index] = np.append(side[index], shared).astype(np.int32)
            if n_ctx is not None and len(side[index]) > n_ctx:
                raise InputError(
                    f"Pair {index}: with {vocabulary.text(shared)!r}, which its answers start "
                    f"with, a prompt is longer than the model's context of {n_ctx}. Shorten it."
                )
    clean, corrupt = ([side[index] for index in pairs] for side in (clean, corrupt))
    positions["end"] = np.array([len(ids) - 1 for ids in clean])
    twins = [
        align(one, other) if task.unequal == "align" else (np.arange(len(one)),) * 2
        for one, other in zip(clean, corrupt, strict=True)
    ]

    if isinstance(task.clean[0], str) or is_chat(task.clean[0]):
        settings = vocabulary.bos_settings(prepend_bos)
    else:
        settings = start_of_ids(clean, vocabulary, prepend_bos)
    n_dropped = len(task.clean) - len(pairs)
    return TaskIds(
        clean,
        corrupt,
        answers=[each.right for each in answers] if task.answers else None,
        wrong=[each.wrong for each in answers] if task.wrong else None,
        metric=metric_on(task.metric, pairs) if n_dropped else task.metric,
        positions=positions,
        settings=settings | ({"n_dropped": n_dropped} if task.unequal == "drop" else {}),
        twin_in_corrupt=[each[0] for each in twins],
        twin_in_clean=[each[1] for each in twins],
        pair_index=np.array(pairs),
    )


def _side(
    name: str,
    prompts: list[Any],
    vocabulary: Vocabulary,
    n_ctx: int | None,
    prepend_bos: bool | None,
) -> list[Ids]:
    if is_chat(prompts[0]):
        prompts = [vocabulary.chat_text(chat, continue_reply=True) for chat in prompts]
    is_text = isinstance(prompts[0], str)
    given = encode_texts(prompts, vocabulary, n_ctx, prepend_bos) if is_text else prompts
    rows = []
    for index, row in enumerate(given):
        where = f"Pair {index}: the {name} prompt"
        rows.append(checked_ids(row, where, vocabulary.size))
        if n_ctx is not None and len(row) > n_ctx:
            raise InputError(
                f"{where} has {token_count(rows[-1], n_ctx, is_text)} tokens, but the model's "
                f"context is {n_ctx}. Shorten it."
            )
    if not is_text and looks_padded(rows, vocabulary.pad_id):
        warn(f"{name}: {PADDED}")
    return rows


def _kept_pairs(
    clean: list[Ids], corrupt: list[Ids], unequal: str, vocabulary: Vocabulary
) -> list[int]:
    """The numbers of the pairs to run, once `unequal` has dealt with twins of two lengths."""
    pairs = range(len(clean))
    uneven = [index for index in pairs if len(clean[index]) != len(corrupt[index])]
    if unequal == "align" or not uneven:
        return list(pairs)
    first, can_drop = uneven[0], len(uneven) < len(pairs)
    count = f"{len(uneven)} of the {len(pairs)} pairs have twins of different lengths"
    if unequal == "drop" and can_drop:
        warn(f"{count}, first pair {first}, and were left out.")
        return sorted(set(pairs) - set(uneven))
    raise InputError(
        f"Pair {first}: the clean prompt has {len(clean[first])} tokens and the corrupt one "
        f"{len(corrupt[first])}, so their positions do not line up. {count}. Give the task "
        'unequal="align" (--unequal align) to match their tokens, '
        + 'unequal="drop" to leave them out, '
        * can_drop
        + "or reword them."
        f"\n  clean:   {vocabulary.strings(clean[first].tolist())!r:.1500}"
        f"\n  corrupt: {vocabulary.strings(corrupt[first].tolist())!r:.1500}"
    )


def _check_twins_differ(clean: list[Ids], corrupt: list[Ids], pairs: list[int]) -> None:
    same = [index for index in pairs if np.array_equal(clean[index], corrupt[index])]
    if len(same) == len(pairs):
        raise InputError(
            "In every pair the clean and corrupt prompts are the same tokens, so there is nothing "
            "to patch. Change what the answer depends on in the corrupt ones."
        )
    if same:
        warn(
            f"In {len(same)} pair(s), first pair {same[0]}, the clean and corrupt prompts are the "
            "same tokens, so nothing can have an effect there."
        )


def _index(name: str, position: PositionLike, ids: Ids, pair: int, vocabulary: Vocabulary) -> int:
    """A named position in one clean prompt, counted from its start."""
    length = len(ids)
    if isinstance(position, str):
        where = f"Pair {pair}, position {name!r}: the clean prompt"
        position = vocabulary.position_of(ids, position, where)
    if not -length <= position < length:
        raise InputError(
            f"Pair {pair}: the position {name!r} is {position}, outside its {length} tokens. "
            f"Use {-length} to {length - 1}; a BOS counts."
        )
    if name == "end" and position % length != length - 1:
        raise InputError(
            f"Pair {pair}: the position 'end' is {position}, but always means the last token, "
            f"here {length - 1}. If the indices leave out the BOS, add 1 to each."
        )
    return position % length
