"""Temporary changes to a model and to torch, which are undone whenever an interrupt comes.

Each change is logged before it is made, and can be undone twice. A `with` block undoes its own,
and `guarded` undoes those of any block whose exit was itself interrupted.
"""

from __future__ import annotations

import functools
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import nn

Forward = Callable[..., Any]
Around = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
"""Is given the wrapped function, its arguments and its keywords, and returns in its place."""

editing = threading.RLock()
"""Held while a wrapper is put on or taken off."""


class Wrapper:
    """`owned` says that `inner` was set on the object itself, and did not come from its class."""

    def __init__(self, inner: Forward, around: Around, thread: int | None, owned: bool) -> None:
        self.__wrapped__ = inner  # `generate` chooses its arguments by the signature of `forward`.
        self.thread, self.owned = thread, owned
        self.around: Around | None = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        around = self.around
        if around is None or self.thread not in (None, threading.get_ident()):
            return self.__wrapped__(*args, **kwargs)
        return around(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copied or pickled model must run its own weights, not call back into this one."""
        return self.__wrapped__.__reduce_ex__(protocol)


def unwrap(table: MutableMapping[Any, Any], key: Any, wrapper: Wrapper) -> None:
    """Take a wrapper off. One that lies under another passes calls on until that one goes too."""
    with editing:
        wrapper.around = None
        while isinstance(top := table.get(key), Wrapper) and top.around is None:
            if top.owned:
                table[key] = top.__wrapped__
            else:
                del table[key]


def own_forward(module: nn.Module) -> Any:
    """The code that a module runs, whatever we have put around it."""
    forward = vars(module).get("forward")
    while isinstance(forward, Wrapper):
        forward = forward.__wrapped__ if forward.owned else None
    return type(module).forward if forward is None else forward


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    """The dicts in which torch keeps these modules' forward hooks, and the global ones."""
    names = ("forward_hooks", "forward_pre_hooks")
    tables = [getattr(module, f"_{name}", None) for module in modules for name in names]
    tables += [getattr(nn.modules.module, f"_global_{name}", None) for name in names]
    return [table for table in tables if table]


T = TypeVar("T")

_LIBRARY_HOOKS = (
    "transformers.utils.output_capturing",
    "transformer_lens.model_bridge.generalized_components.block",
)
"""The modules whose hooks change nothing: transformers' only read, a bridge's call hook points."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Changes] = []
        self.modes: list[Mode] = []
        self.own_run = False
        """Whether this library is making the forward pass, which `cp.attach` then ignores."""
        self.in_trial = False
        """Whether this is a trial run, which sees the model without the user's edits."""


this_thread = _Thread()
_shared: dict[Callable[[Changes], None], tuple[Changes, set[Changes]]] = {}
"""For each change to the whole process: its log, and the blocks that still need it."""


class Mode(torch.overrides.TorchFunctionMode):
    """Sees each torch call of this thread. Once ended or paused, it only passes them on."""

    live, paused = False, 0

    def __torch_function__(
        self, func: Forward, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.live and not self.paused:
            return self.handle(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def handle(self, func: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Changes:
    """A log of changes to undo. Its wrappers act only in this thread, unless `every_thread`."""

    def __init__(self, *, every_thread: bool = False) -> None:
        self._log: list[Callable[[], Any]] = []
        self._thread = None if every_thread else threading.get_ident()

    def __enter__(self) -> Changes:
        if self._thread is not None:
            this_thread.open.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.undo()
        finally:
            self.undo()

    def undo(self) -> None:
        # An inner block whose exit was interrupted must go first, or it would undo our undoing.
        while self in this_thread.open[:-1]:
            this_thread.open[-1].undo()
        while self._log:
            self._log[-1]()
            self._log.pop()
        if self in this_thread.open:
            this_thread.open.remove(self)

    def later(self, undo: Callable[..., Any], *arguments: Any) -> None:
        """Call `undo` when the block ends."""
        self._log.append(functools.partial(undo, *arguments))

    def set(self, owner: object, name: str, value: object) -> None:
        self.later(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def share(self, change: Callable[[Changes], None]) -> None:
        """Change a setting of the whole process, until the last block that wants it has ended."""
        with editing:
            common, holders = _shared.setdefault(change, (Changes(every_thread=True), set()))
            self.later(_release, common, holders, self)
            holders.add(self)
            if not common._log:
                change(common)

    def enter(self, mode: Mode) -> None:
        self.later(_leave, mode)
        this_thread.modes.append(mode)
        mode.live = True
        mode.__enter__()

    def wrap(self, owner: object, around: Around, method: str = "forward") -> None:
        """Put `around` around a method.

        Unlike a torch hook, this sees direct calls of `forward`, and survives `reset_hooks()`.
        """
        with editing:
            self._replace(vars(owner), method, getattr(owner, method), around)

    def wrap_innermost(self, module: nn.Module, around: Around) -> None:
        """Wrap the module's own `forward`, under our other wrappers and accelerate's."""
        with editing:
            owner: object = module
            method = "_old_forward" if "_old_forward" in vars(module) else "forward"
            while isinstance(outer := vars(owner).get(method), Wrapper):
                owner, method = outer, "__wrapped__"
            self.wrap(owner, around, method)

    def wrap_hooks(self, modules: Iterable[nn.Module], around: Around) -> None:
        """Put `around` around each torch hook that is on these modules."""
        with editing:
            for hooks in hook_tables(modules):
                for key, hook in list(hooks.items()):
                    self._replace(hooks, key, hook, around)

    def _replace(
        self, table: MutableMapping[Any, Any], key: Any, inner: Forward, around: Around
    ) -> None:
        wrapper = Wrapper(inner, around, self._thread, owned=key in table)
        self.later(unwrap, table, key, wrapper)
        table[key] = wrapper


def guarded(work: Callable[[], T]) -> T:
    """Do the work, then undo whatever it left open: twice, in case an interrupt cuts one short."""
    depth = len(this_thread.open)
    try:
        try:
            return work()
        except KeyboardInterrupt as interrupt:
            _clear_frames(interrupt)
            raise
        finally:
            _undo_past(depth)
    finally:
        _undo_past(depth)


@contextmanager
def unwatched() -> Iterator[None]:
    """Pause every mode, for arithmetic of our own in the middle of a forward pass."""
    modes = list(this_thread.modes)
    for mode in modes:
        mode.paused += 1
    try:
        yield
    finally:
        for mode in modes:
            mode.paused -= 1


@contextmanager
def past_paused_modes() -> Iterator[None]:
    """Take paused modes off torch's stack. Passing small calls on takes longer than the calls."""
    top, taken = getattr(torch.overrides, "_get_current_function_mode", lambda: None), []
    try:
        while isinstance(mode := top(), Mode) and mode.paused:
            mode.__exit__(None, None, None)
            taken.append(mode)
        yield
    finally:
        for mode in reversed(taken):
            mode.__enter__()


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether the user has a torch hook on any of these modules."""
    hooks = (hook for table in hook_tables(modules) for hook in table.values())
    return any(getattr(hook, "__module__", None) not in _LIBRARY_HOOKS for hook in hooks)


def _clear_frames(interrupt: BaseException) -> None:
    """Free an interrupt's frames now: torch's context managers in them act when freed."""
    frames = [frame for frame, _ in traceback.walk_tb(interrupt.__traceback__)]
    # A frame that a debugger stopped as it began is known only to the debugger's own.
    for frame in filter(None, [*frames, frames[-1].f_back]):
        with suppress(RuntimeError):  # It is still running.
            frame.clear()


def _release(common: Changes, holders: set[Changes], holder: Changes) -> None:
    with editing:
        holders.discard(holder)
        if not holders:
            common.undo()


def _undo_past(depth: int) -> None:
    while len(this_thread.open) > depth:
        this_thread.open[-1].undo()
    _drop_spent_modes()


def _leave(mode: Mode) -> None:
    was_live, mode.live = mode.live, False
    if mode in this_thread.modes:
        this_thread.modes.remove(mode)
    if hasattr(torch.overrides, "_get_current_function_mode"):
        _drop_spent_modes()
    elif was_live:
        mode.__exit__(None, None, None)


def _drop_spent_modes() -> None:
    current = getattr(torch.overrides, "_get_current_function_mode", lambda: None)
    while isinstance(top := current(), Mode) and not top.live:
        top.__exit__(None, None, None)
