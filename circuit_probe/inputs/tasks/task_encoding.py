"""From a task to one model's ids, with errors that name the pair."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from circuit_probe.errors import InputError, warn
from circuit_probe.inputs.prompts.batches import Ids, Prompts
from circuit_probe.inputs.prompts.encoding import read_prompts
from circuit_probe.inputs.prompts.positions import NAMES, Position, Prompt, Span, indices
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.inputs.tasks.alignment import align
from circuit_probe.inputs.tasks.answer_ids import PairAnswers, encode_answers, whole_answer
from circuit_probe.inputs.tasks.task import Task, options_of
from circuit_probe.inputs.tasks.task_ids import TaskIds, metric_on


def encode_task(
    task: Task,
    vocabulary: Vocabulary,
    n_ctx: int | None,
    prepend_bos: bool | None = None,
    generate: Callable[..., pd.DataFrame] | None = None,
) -> TaskIds:
    """With every check that needs a model. `generate` is `cp.generate`, for its own replies."""
    if task.chat_template_kwargs:
        options = {**task.chat_template_kwargs, **(vocabulary.chat_template_kwargs or {})}
        vocabulary = vocabulary.with_template_options(options)
    read = partial(read_prompts, prepend_bos=prepend_bos, truncate=None)
    sides = [
        read(prompts, vocabulary, n_ctx, name=f"Pair {{}}: the {name} prompt")
        for name, prompts in (("clean", task.clean), ("corrupt", task.corrupt))
    ]
    pairs = _kept_pairs(sides[0].ids, sides[1].ids, task.unequal, vocabulary)
    answers, whole = encode_answers(task, pairs, sides, vocabulary)
    clean, corrupt = (side.select(pairs) for side in sides)
    longer = [max(map(len, twins)) for twins in zip(clean.ids, corrupt.ids, strict=True)]
    replies = []
    if task.reply_tokens:
        assert generate is not None
        _check_context(pairs, np.add(longer, task.reply_tokens - 1), n_ctx, "Lower reply_tokens")
        own = generate([row.tolist() for row in clean.ids], max_new_tokens=task.reply_tokens)
        answers, whole, replies = list(map(_reply, pairs, own["text_ids"])), True, list(own["text"])
    n_appended = [max(len(x.appended), len(x.wrong) - 1 if whole else 0) for x in answers]
    _check_context(pairs, np.add(longer, n_appended), n_ctx, "Shorten the prompt or the answer")

    settings = {"task": task.name, "task_digest": task.digest(), "n_pairs": len(pairs)}
    settings |= {"metric": task.metric_name} | options_of(task)
    settings |= {k: v for k, v in clean.settings.items() if k not in ("n_prompts", "truncate")}
    n_dropped = len(task.clean) - len(pairs)
    forced_clean, forced_corrupt = _followed(clean, answers), _followed(corrupt, answers)
    ids = TaskIds(
        forced_clean.ids,
        forced_corrupt.ids,
        answers=[each.right for each in answers] if answers[0].right else None,
        wrong=[each.wrong for each in answers] if task.wrong else None,
        whole=whole,
        metric=metric_on(task.metric, pairs) if n_dropped else task.metric,
        settings=settings | ({"n_dropped": n_dropped} if task.unequal == "drop" else {}),
        pair_index=np.array(pairs),
        unanswered=(clean, corrupt) if whole else (forced_clean, forced_corrupt),
        roles=forced_clean.roles,
        corrupt_roles=forced_corrupt.roles,
        replies=replies,
    )
    for one, other, length in zip(clean.ids, corrupt.ids, ids.lengths, strict=True):
        twins = align(one, other) if task.unequal == "align" else (np.arange(len(one)),) * 2
        answer = np.arange(length - len(one))  # Its tokens are each other's twins.
        ids.twin_in_corrupt.append(np.append(twins[0], len(other) + answer))
        ids.twin_in_clean.append(np.append(twins[1], len(one) + answer))
    _find_positions(ids, task, [len(each) for each in clean.ids], vocabulary)
    return ids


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


def _check_context(pairs: list[int], lengths: np.ndarray, n_ctx: int | None, fix: str) -> None:
    if n_ctx is not None and lengths.max() > n_ctx:
        raise InputError(
            f"Pair {pairs[lengths.argmax()]}: with its answer, a prompt takes {lengths.max()} "
            f"tokens, but the model's context is {n_ctx}. {fix}."
        )


def _reply(pair: int, ids: list[int]) -> PairAnswers:
    if not ids:
        raise InputError(
            f"Pair {pair}: the model's reply to the clean prompt is empty, since it ends the "
            "text at once. Reword the prompt, or give answers in place of reply_tokens."
        )
    return whole_answer(ids)


def _followed(prompts: Prompts, answers: list[PairAnswers]) -> Prompts:
    """The prompts, each followed by what its answer appends."""
    ids, roles = list(prompts.ids), prompts.roles and list(prompts.roles)
    for row, (_, _, appended) in enumerate(answers):
        if appended:
            ids[row] = np.append(ids[row], appended).astype(np.int32)
            if roles:
                roles[row] = roles[row].with_reply(len(appended))
    return Prompts(ids, roles=roles)


def _find_positions(
    ids: TaskIds, task: Task, typed_lengths: list[int], vocabulary: Vocabulary
) -> None:
    """Fill in `prompts`, `positions` and `spans`."""
    typed = []
    for row, pair in enumerate(ids.pair_index.tolist()):
        tokens, n_prompt = ids.clean[row], int(ids.prompt_lengths[row])
        if ids.whole and ids.answers:
            # Where the wrong answer is the longer, its last tokens have positions too.
            wrong = ids.wrong[row] if ids.wrong and row in ids.forks else []
            answer = ids.answers[row] + wrong[len(ids.answers[row]) :]
            tokens = np.append(tokens[:n_prompt], answer)
        roles = ids.unanswered[0].roles[row] if ids.unanswered[0].roles else None
        named = {"end": range(n_prompt - 1, n_prompt)}
        where, start = f"Pair {pair}: the clean prompt", n_prompt if ids.whole else None
        ids.prompts.append(prompt := Prompt(tokens, vocabulary, pair, roles, start, named, where))
        n = typed_lengths[row]  # It is less where the start that two answers share was appended.
        if n < n_prompt:
            prompt = replace(prompt, ids=tokens[:n], roles=roles and roles.cut(n))
        typed.append(replace(prompt, named={}))
    for name, given in task.positions.items():
        entries = [given[pair] for pair in ids.pair_index]
        entries = entries if ids.whole else _as_words(entries, typed)
        found = list(map(partial(_own_position, name), entries, typed, ids.lengths))
        for prompt, chosen in zip(ids.prompts, found, strict=True):
            prompt.named = {name: chosen, **prompt.named}
        ids.positions[name] = np.array([prompt.named[name][-1] for prompt in ids.prompts])
        if max(map(len, found)) > 1:
            ids.spans[name] = ids.tokens(found)
    for name in ("system", "user", "reply", "generated") if ids.roles or ids.whole else ():
        with suppress(InputError):
            if name not in task.positions:
                ids.spans[name] = ids.tokens([indices(name, prompt) for prompt in ids.prompts])


def _as_words(entries: list[Position], prompts: list[Prompt]) -> list[Position]:
    """Stored tasks find words such as "end" by their text. That holds if every prompt has its own.

    In a chat, "system" and "user" are always roles.
    """
    words = set(NAMES) - ({"system", "user"} if prompts[0].roles else set())
    try:
        return [
            indices(Span(x), prompt)[-1] if isinstance(x, str) and x in words else x
            for x, prompt in zip(entries, prompts, strict=True)
        ]
    except InputError:
        return entries


def _own_position(name: str, entry: Position, prompt: Prompt, n_run: int) -> range:
    pair = prompt.number
    found = indices(entry, replace(prompt, where=f"Pair {pair}, position {name!r}: the prompt"))
    if name == "end" and found != [prompt.length - 1]:
        raise InputError(
            f"Pair {pair}: the position 'end' is {entry!r}, but always means the last token, "
            f"here {prompt.length - 1}. If the indices leave out the BOS, add 1 to each."
        )
    if found[0] >= n_run:
        raise InputError(
            f"Pair {pair}: the position {name!r} is the answer's last token, where nothing that is "
            "scored is predicted. Name an earlier one."
        )
    return range(found[0], min(found[-1] + 1, n_run))
