"""How a public function gets its session, which lasts for just that call."""

from __future__ import annotations

import functools
import inspect
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, TypeVar

import torch

from circuit_probe.errors import known_options
from circuit_probe.hooks.changes import Changes, guarded, this_thread
from circuit_probe.hooks.fast_kernels import use_faster_kernels
from circuit_probe.hooks.precision import full_float32
from circuit_probe.loading.live import Subject, take
from circuit_probe.runtime.options import Options
from circuit_probe.runtime.session import Session

T = TypeVar("T")

_users: dict[int, int] = {}
"""By a model's id, the thread that has a session on it."""


def analysis(*shared: str, **defaults: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Make `f(session, …)` the public `f(model, …)`, with the named options added.

    One analysis calls another with its session as the model, and so shares its options.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        signature = public_signature(function, shared, defaults)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> T:
            signature.bind(*args, **kwargs)
            model, *rest = args or [kwargs.pop("model")]
            given = {name: kwargs.pop(name) for name in shared if name in kwargs}
            if isinstance(model, Session):
                return function(model.with_options(**given), *rest, **kwargs)
            options = Options(**defaults | given)
            subject = take(model, options.tokenizer, options.dtype)
            return in_session(subject, options, lambda session: function(session, *rest, **kwargs))

        call.__signature__ = signature  # type: ignore[attr-defined]
        return known_options(call)

    return decorate


def public_signature(
    function: Callable[..., Any], shared: tuple[str, ...], defaults: dict[str, Any]
) -> inspect.Signature:
    own = inspect.signature(function)
    first, *rest = own.parameters.values()
    declared = {field.name: field for field in fields(Options)}
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(name, declared[name].default),
            annotation=declared[name].type,
        )
        for name in shared
    ]
    return own.replace(parameters=[first.replace(name="model", annotation="Any"), *rest, *added])


def in_session(subject: Subject, options: Options, work: Callable[[Session], T]) -> T:
    """Prepare the model, do the work, and leave the model and torch as they were."""

    def prepared() -> T:
        adapter = subject.adapter
        with Changes() as changes, ExitStack() as stack:
            _take_turn(changes, id(adapter.network))
            changes.set(this_thread, "own_run", True)
            changes.later(torch.set_grad_enabled, torch.is_grad_enabled())
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            torch.set_grad_enabled(False)
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device):
                    changes.later(torch.set_autocast_enabled, device, True)
                    torch.set_autocast_enabled(device, False)
            changes.share(full_float32)
            for module in {*adapter.model.modules(), *adapter.network.modules()}:
                if module.training:
                    changes.set(module, "training", False)
            uncompiled(changes, subject)
            use_faster_kernels(changes, adapter.network)
            return work(Session(subject, options, changes))

    return guarded(prepared)


def uncompiled(changes: Changes, subject: Subject) -> None:
    """Compiled code would not call our wrappers."""
    if subject.compiled:
        changes.share(_force_eager)


def _force_eager(changes: Changes) -> None:
    stance = torch.compiler.set_stance("force_eager")
    changes.later(stance.__exit__, None, None, None)


def _take_turn(changes: Changes, model: int) -> None:
    me = threading.get_ident()

    def give_up() -> None:
        if _users.get(model) == me:
            del _users[model]

    if _users.get(model) != me:
        changes.later(give_up)
        while _users.setdefault(model, me) != me:
            time.sleep(0.005)
