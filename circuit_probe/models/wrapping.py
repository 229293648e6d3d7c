"""Running code around a module's `forward`, for the length of a `with` block.

Unlike a hook, a wrapper also sees direct calls of `forward` (which `run_with_hooks` makes), can
clean up after an exception, and survives the user's `reset_hooks()`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Any]
Around = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]


class _Wrapper:
    def __init__(self, inner: Forward, around: Around, owned: bool) -> None:
        # `generate` chooses its arguments by the signature of `forward`.
        functools.update_wrapper(self, inner, updated=())
        self.inner, self.owned = inner, owned
        self.around: Around | None = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.inner(*args, **kwargs)
        return self.around(self.inner, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copied or pickled model must run its own weights, not call back into this one."""
        return self.inner.__reduce_ex__(protocol)


@contextmanager
def wrapped(module: nn.Module, around: Around) -> Iterator[None]:
    attributes = vars(module)
    wrapper = _Wrapper(module.forward, around, owned="forward" in attributes)
    attributes["forward"] = wrapper
    try:
        yield
    finally:
        # Blocks may end in any order: a spent wrapper passes calls on until those above it go.
        wrapper.around = None
        while isinstance(top := attributes.get("forward"), _Wrapper) and top.around is None:
            if top.owned:
                attributes["forward"] = top.inner
            else:
                del attributes["forward"]


def first_tensor(*values: Any) -> Tensor:
    """The stream among a module's arguments or results."""
    return next(value for value in values if isinstance(value, Tensor))
