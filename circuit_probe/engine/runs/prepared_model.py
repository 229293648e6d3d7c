"""A model whose parts have been found, and that is ready to be run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from typing_extensions import Self

from circuit_probe.argument_types import DtypeLike
from circuit_probe.engine.runs.room import Room
from circuit_probe.engine.runs.shortcuts import Memory, Shortcut, without_stream
from circuit_probe.engine.sites import Port, Site, find_port
from circuit_probe.errors import UnsupportedModelError
from circuit_probe.models.anatomy.find_attention import find_anatomy
from circuit_probe.models.anatomy.find_stream import Trace
from circuit_probe.models.anatomy.parts import Stream
from circuit_probe.models.anatomy.trial_run import TrialRun
from circuit_probe.models.hooks.changes import Changes, own_forward
from circuit_probe.models.hooks.precision import Precision, parse_dtype
from circuit_probe.models.loading.live import Subject

T = TypeVar("T")

_LIBRARIES = {
    *("torch", "transformers", "transformer_lens", "circuit_probe"),
    *("accelerate", "peft", "bitsandbytes"),
}
"""Their modules single out no position and cut no gradient, so they are spared the checks."""


class PreparedModel:
    """What a forward pass needs to know of a model. `Session` adds a call's options."""

    def __init__(self, subject: Subject, dtype: DtypeLike, changes: Changes) -> None:
        self.subject, self.adapter = subject, subject.adapter
        self.name, self.dtype = self.adapter.name, parse_dtype(dtype)
        self.trial = TrialRun(self.adapter, self.dtype)
        self.anatomy = find_anatomy(self.trial)
        self.adapter.prepare(changes, self.dtype)
        same = self.trial.dtype == self.dtype
        self.precision = (
            self.trial.precision if same else Precision(self.adapter.modules, self.dtype)
        )
        self.device, self.room = self.trial.device, Room(self.trial, self.anatomy)
        self.n_ctx = self.adapter.n_ctx = self.anatomy.n_ctx
        self.n_layers, self.n_heads = len(self.anatomy.blocks), self.anatomy.n_heads
        self.d_vocab = len(next(self.anatomy.embed.parameters()))
        self._made: dict[object, Any] = {}

    def once(self, make: Callable[[Self], T]) -> T:
        """What `make` works out about this model, or its refusal, kept for the session."""
        if make not in self._made:
            try:
                self._made[make] = make(self)
            except UnsupportedModelError as refusal:
                self._made[make] = str(refusal)
        if isinstance(made := self._made[make], str):
            raise UnsupportedModelError(made)
        return made

    @property
    def trace(self) -> Trace:
        """Which tensors the trial run made from which."""
        return self.once(_trace)

    @property
    def stream(self) -> Stream:
        """The residual stream. Refused where the layers' writes do not sum to it."""
        return self.once(_stream)

    @property
    def has_stream(self) -> bool:
        try:
            return self.stream is not None
        except UnsupportedModelError:
            return False

    def port(self, site: Site) -> Port:
        """The modules whose input or output a site is."""
        return find_port(site, self.anatomy, lambda: self.stream)

    def memory(self, *, tokens: bool = False) -> Memory:
        """For `run(remember=)`. With `tokens`, later runs can also compute only some of those."""
        blocks = self.anatomy.blocks if self.trace.resumable else []
        return Memory(blocks, self.stream.sublayers if tokens and self.has_stream else [])

    def only(self, layer: int | None) -> Shortcut:
        """For a run of any shape that passes over every other layer."""
        blocks = self.anatomy.blocks
        memory = Memory(
            blocks, results={v.module: without_stream(v.returned) for v in self.trace.blocks}
        )
        return Shortcut(memory, idle=frozenset(range(len(blocks))) - {layer})

    def require_logits(self) -> None:
        if not self.adapter.gives_logits:
            raise UnsupportedModelError(
                f"{type(self.adapter.model).__name__} has no output layer, so it gives no logits. "
                "Load it with AutoModelForCausalLM."
            )


def custom_forwards(prepared: PreparedModel) -> list[nn.Module]:
    """The modules of the user's own classes, and any with a replaced forward."""
    return [m for m in prepared.trial.modules if _is_custom(own_forward(m))]


def _is_custom(code: Callable[..., object]) -> bool:
    """`functools.wraps` copies `__module__`, so this asks `__globals__`, behind decorators too."""
    code = getattr(code, "func", code)
    module = getattr(code, "__globals__", {}).get("__name__", type(code).__module__)
    inner = getattr(code, "__wrapped__", None)
    return module.partition(".")[0] not in _LIBRARIES or (inner is not None and _is_custom(inner))


def _trace(model: PreparedModel) -> Trace:
    return Trace(model.trial, model.anatomy)


def _stream(model: PreparedModel) -> Stream:
    return model.trace.stream()
