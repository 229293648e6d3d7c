"""Our own forward passes: batched, stopped early, and resumed midway."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from circuit_probe.data.batches import Batch, Prompts
from circuit_probe.errors import InputError, check_integer
from circuit_probe.models.attention import Attention
from circuit_probe.models.base import Adapter, Call
from circuit_probe.models.interception import Stop
from circuit_probe.models.kernels import faster_kernels
from circuit_probe.models.precision import evaluating, parse_dtype
from circuit_probe.models.taps import Listener, listening
from circuit_probe.models.wrapping import Forward, first_tensor, wrapped
from circuit_probe.passes.base import Pass
from circuit_probe.progress import Bar
from circuit_probe.runtime.views import Audience

Logits = Float[Tensor, "chosen d_vocab"]

OWN_RUN: ContextVar[bool] = ContextVar("own_run", default=False)
"""True during our own forward passes, which a user's `attach` must not count as theirs."""

_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192
_NARROW_STREAM = 512
"""A model this narrow does so little with a batch that it needs larger ones to hide our set-up."""
_MAX_PATTERN_ELEMENTS = 2**26
_MAX_LOGITS = 2**28


@dataclass
class Resume:
    """Start at `layer`, from what the block before it returned in an earlier run of the batch."""

    layer: int
    outputs: dict[int, Any]


@contextmanager
def open_session(
    adapter: Adapter, dtype: Any = "float32", batch_size: int | None = None
) -> Iterator[Session]:
    session = Session(adapter, parse_dtype(dtype), batch_size)
    token = OWN_RUN.set(True)
    try:
        with faster_kernels(adapter), evaluating(adapter, session.dtype), listening(adapter):
            yield session
    finally:
        OWN_RUN.reset(token)


class Session:
    def __init__(self, adapter: Adapter, dtype: torch.dtype, batch_size: int | None) -> None:
        self.adapter, self.dtype = adapter, dtype
        self._batch_size = None if batch_size is None else check_integer("batch_size", batch_size)

    def batches(self, prompts: Prompts, label: str) -> Iterator[Batch]:
        """Batches whose size does not depend on how many prompts there are."""
        adapter = self.adapter
        tokens = _ACCELERATOR_TOKENS
        if adapter.device.type == "cpu":
            narrow = next(adapter.embed.parameters()).shape[-1] <= _NARROW_STREAM
            tokens = _CPU_TOKENS * (2 if narrow else 1)
        longest = max(map(len, prompts.ids))
        tokens = min(tokens, _MAX_PATTERN_ELEMENTS // (adapter.n_heads * longest))
        tokens = min(tokens, _MAX_LOGITS // adapter.vocabulary.size)
        with Bar(label, len(prompts)) as bar:
            for indices in prompts.plan(tokens, self._batch_size):
                yield prompts.batch(indices, adapter.device)
                bar.advance(len(indices))

    def run_passes(
        self,
        prompts: Prompts,
        passes: Sequence[Pass],
        forward: Callable[[Batch, Listener], None] | None = None,
    ) -> None:
        """`forward` runs one batch for a caller who wants more of it than the passes do."""
        audience = Audience(self.adapter, passes, self.dtype, prompts)
        with ExitStack() as stack:
            if audience.layers and not (forward or any(each._reads_values for each in passes)):
                stack.enter_context(self.adapter.without_values(max(audience.layers)))
            for batch in self.batches(prompts, "Reading attention"):

                def read(layer: int, attention: Attention, _: Call, batch: Batch = batch) -> None:
                    audience.show(layer, attention, batch)

                (forward or self.attend)(batch, Listener(audience.layers, read))

    def attend(self, batch: Batch, *listeners: Listener, resume: Resume | None = None) -> None:
        """Run as far as the attention of the last layer that anyone listens to."""

        def stop(layer: int, attention: Attention, call: Call) -> None:
            raise Stop

        last = max((layer for listener in listeners for layer in listener.layers), default=None)
        if last is None:
            return
        with (
            listening(self.adapter, *listeners, Listener([last], stop)),
            self._resuming(resume),
            suppress(Stop),
        ):
            self.adapter.call(batch.tokens)

    @contextmanager
    def logits_at(self, at: Bool[Tensor, "batch pos"]) -> Iterator[Callable[..., Logits]]:
        """Yield a function that runs a batch, and gives its real logits at these positions only."""

        def choose(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return forward(args[0][at.to(args[0].device)][None], *args[1:], **kwargs)

        def run(batch: Batch, *listeners: Listener) -> Logits:
            with listening(self.adapter, *listeners):
                logits = self.adapter.call(batch.tokens)
            # A model that uses its output layer's weight, and never calls it, gives them all.
            logits = logits[at] if logits.shape[:2] == at.shape and not at.all() else logits
            wide = torch.promote_types(logits.dtype, torch.float32)
            return logits.flatten(0, -2).to(at.device, wide)

        with wrapped(self.adapter.require_unembed(), choose):
            yield run

    def losses(
        self,
        batch: Batch,
        at: Bool[Tensor, "batch pos"],
        *listeners: Listener,
        resume: Resume | None = None,
    ) -> Float[Tensor, "batch pos"]:
        """The loss of predicting the next token from the chosen positions; NaN elsewhere."""
        with self._resuming(resume), self.logits_at(at) as run:
            return next_token_losses(run(batch, *listeners), batch, at)

    @contextmanager
    def keeping_outputs(self, layers: Sequence[int]) -> Iterator[dict[int, Any]]:
        """Keep what a later run needs to resume at any of these layers."""
        outputs: dict[int, Any] = {}

        def keep(layer: int) -> Any:
            def around(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                result = forward(*args, **kwargs)
                outputs[layer] = _copy(result)
                return result

            return wrapped(self.adapter.blocks[layer - 1], around)

        with ExitStack() as stack:
            for layer in set(layers) - {0} if self.adapter.resumable else ():
                stack.enter_context(keep(layer))
            yield outputs

    @contextmanager
    def recording(self, modules: dict[Any, nn.Module], *, inputs: bool) -> Iterator[dict[Any, Any]]:
        """Keep the stream that enters, or leaves, each of these modules."""
        streams: dict[Any, Tensor] = {}

        def record(key: Any) -> Any:
            def around(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                if inputs:
                    streams[key] = first_tensor(*args, *kwargs.values()).clone()
                result = forward(*args, **kwargs)
                if not inputs:
                    results = result if isinstance(result, tuple) else (result,)
                    streams[key] = first_tensor(*results).clone()
                return result

            return wrapped(modules[key], around)

        with ExitStack() as stack:
            for key in modules:
                stack.enter_context(record(key))
            yield streams

    @contextmanager
    def _resuming(self, resume: Resume | None) -> Iterator[None]:
        """An edit changes nothing before its layer, so earlier blocks hand on their old result."""
        with ExitStack() as stack:
            if resume is not None and resume.layer in resume.outputs:
                output = resume.outputs[resume.layer]
                for block in self.adapter.blocks[: resume.layer]:
                    stack.enter_context(wrapped(block, lambda *_: _copy(output)))
            yield


def next_token_losses(
    logits: Logits, batch: Batch, at: Bool[Tensor, "batch pos"]
) -> Float[Tensor, "batch pos"]:
    following = batch.tokens.roll(-1, dims=1)[at]
    # A few rows at a time, so that the softmax stays in the processor's cache.
    rows = max(1, 2**19 // logits.shape[1]) if logits.device.type == "cpu" else max(1, len(logits))
    pieces = zip(logits.split(rows), following.split(rows), strict=True)
    chosen = torch.cat([nn.functional.cross_entropy(x, y, reduction="none") for x, y in pieces])
    if not chosen.isfinite().all():
        raise InputError("The model's loss is not finite. Compute in float32; check the weights.")
    losses = chosen.new_full(at.shape, torch.nan)
    losses[at] = chosen
    return losses


def _copy(output: Any) -> Any:
    """A user's hook may edit a block's output in place."""
    if isinstance(output, tuple):
        return tuple(map(_copy, output))
    return output.clone() if isinstance(output, Tensor) else output
