"""How a public function gets its session, which lasts for just that call.

    @analysis
    def my_score(model: Model, **options: Unpack[RunOptions]) -> pd.DataFrame:
        session = open_session(model, **options)

`open_session` prepares the model, and `@analysis` puts it back as it was, however the call ends.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
import textwrap
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, TypeAlias, TypeVar, cast, get_args, get_type_hints

import torch
from typing_extensions import Unpack

from circuit_probe.engine.open_blocks import edits_must_reach, refuse_copy
from circuit_probe.engine.options import MEANINGS, Options, ScoringOptions
from circuit_probe.engine.runs.room import opened_sessions, within_memory
from circuit_probe.engine.runs.session import Session
from circuit_probe.errors import known_options
from circuit_probe.models.adapters.plain import NamedParts
from circuit_probe.models.dictionaries.dictionary import ModelWithFeatures
from circuit_probe.models.hooks.changes import Changes, guarded, this_thread
from circuit_probe.models.hooks.fast_kernels import use_faster_kernels
from circuit_probe.models.hooks.precision import full_float32, no_autocast
from circuit_probe.models.loading.live import Subject, take
from circuit_probe.progress import never_silent

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

LiveModel: TypeAlias = torch.nn.Module | NamedParts | ModelWithFeatures
"""A model in memory, or the result of `cp.name_parts` or `cp.with_features`."""
Model: TypeAlias = LiveModel | str | os.PathLike[str] | Mapping[str, Any] | Session
"""A live model, or whatever `cp.load` takes. One analysis hands another its `Session`."""

_thread_using: dict[int, int] = {}
"""By a model's id, the thread that has a session on it."""


def analysis(function: Function) -> Function:
    """Mark a public function that calls `open_session`. Its session ends when it returns."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with never_silent(function.__name__), edits_must_reach(function.__name__):
            return guarded(lambda: within_memory(function, args, kwargs))

    return cast(Function, with_shared_options(call))


def with_shared_options(function: Function) -> Function:
    """List its `**options` in its signature and in `help()`, and answer a mistyped one."""
    signature = inspect.signature(function)
    *own, options = signature.parameters.values()
    (declared,) = get_args(get_type_hints(function)[options.name])  # `Unpack[RunOptions]`, say.
    shared = [
        inspect.Parameter(x.name, options.KEYWORD_ONLY, default=x.default, annotation=x.type)
        for x in fields(Options)
        if x.name in declared.__optional_keys__
    ]
    function.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
    explained = "\n".join(f"{each.name}: {MEANINGS[each.name]}" for each in shared)
    function.__doc__ = re.sub(
        r"^( +)\*\*options:.*(\n\1 +.*)*",
        lambda found: textwrap.indent(explained, found[1]),
        function.__doc__ or "",
        flags=re.MULTILINE,
    )
    return known_options(function)


def open_session(model: Model, **options: Unpack[ScoringOptions]) -> Session:
    """Load and prepare a model, until the `@analysis` function that called this returns.

    Given another analysis's session, it shares that one's prepared model and options.
    """
    if isinstance(model, Session):
        session = model.with_options(**options)
    else:
        checked = Options(**options)
        subject = take(model, checked.tokenizer, checked.dtype)
        if subject.loaded_by_name:
            refuse_copy(subject.adapter.name)
        session = _prepared(subject, checked)
    opened_sessions.get([]).append((model, session))
    return session


def in_session(subject: Subject, options: Options, work: Callable[[Session], T]) -> T:
    """Prepare the model, do the work, and leave the model and torch as they were."""
    return guarded(lambda: work(_prepared(subject, options)))


def _prepared(subject: Subject, options: Options) -> Session:
    """Switch to eval mode, no gradients and full float32. The enclosing `guarded` undoes it all."""
    adapter = subject.adapter
    changes = Changes().__enter__()
    _wait_for_turn(changes, id(adapter.network))
    changes.set(this_thread, "own_run", True)
    changes.later(torch.set_grad_enabled, torch.is_grad_enabled())
    if torch.is_inference_mode_enabled():
        outside = ExitStack()
        changes.later(outside.close)
        outside.enter_context(torch.inference_mode(False))
    torch.set_grad_enabled(False)
    no_autocast(changes)
    changes.share(full_float32)
    for module in adapter.modules:
        if module.training:
            changes.set(module, "training", False)
    uncompiled(changes, subject)
    use_faster_kernels(changes, adapter.modules)
    return Session(subject, options, changes)


def uncompiled(changes: Changes, subject: Subject) -> None:
    """Compiled code would not call our wrappers."""
    if subject.compiled:
        changes.share(force_eager)


def force_eager(changes: Changes) -> None:
    """For `changes.share`: whatever was compiled, or will be, runs as plain Python."""
    stance = torch.compiler.set_stance("force_eager")
    changes.later(stance.__exit__, None, None, None)


def _wait_for_turn(changes: Changes, model: int) -> None:
    me = threading.get_ident()

    def give_up() -> None:
        if _thread_using.get(model) == me:
            del _thread_using[model]

    if _thread_using.get(model) != me:
        changes.later(give_up)
        while _thread_using.setdefault(model, me) != me:
            time.sleep(0.005)
