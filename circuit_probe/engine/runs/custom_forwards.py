"""Which modules of a model run the user's own code, and so may single out a position."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from circuit_probe.engine.runs.prepared_model import PreparedModel
from circuit_probe.models.hooks.changes import own_forward

_LIBRARIES = {
    *("torch", "transformers", "transformer_lens", "circuit_probe"),
    *("accelerate", "peft", "bitsandbytes"),
}
"""Their modules single out no position and cut no gradient, so they are spared the checks."""


def custom_forwards(prepared: PreparedModel) -> list[nn.Module]:
    """The modules of the user's own classes, and any with a replaced forward."""
    return [m for m in prepared.trial.modules if _is_custom(own_forward(m))]


def _is_custom(code: Callable[..., object]) -> bool:
    """`functools.wraps` copies `__module__`, so this asks `__globals__`, behind decorators too."""
    code = getattr(code, "func", code)
    module = getattr(code, "__globals__", {}).get("__name__", type(code).__module__)
    inner = getattr(code, "__wrapped__", None)
    return module.partition(".")[0] not in _LIBRARIES or (inner is not None and _is_custom(inner))
