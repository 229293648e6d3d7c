"""What stands in for a module's `forward`, or for one of its hooks, while we are around it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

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
