"""One prepared model with its options."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from circuit_probe.anatomy.find_attention import find_anatomy
from circuit_probe.anatomy.find_stream import Trace
from circuit_probe.anatomy.parts import Stream
from circuit_probe.anatomy.trial_run import TrialRun
from circuit_probe.errors import InputError, UnsupportedModelError, nearest
from circuit_probe.hooks.changes import Changes
from circuit_probe.hooks.precision import Precision, parse_dtype
from circuit_probe.labels import Head, parse_heads, parse_layers
from circuit_probe.loading.live import Subject
from circuit_probe.progress import Bar
from circuit_probe.prompts.batches import Batch, Prompts
from circuit_probe.prompts.encoding import read_prompts
from circuit_probe.prompts.repeats import random_repeats
from circuit_probe.prompts.vocabulary import Vocabulary
from circuit_probe.runtime.forward_pass import run
from circuit_probe.runtime.options import Options
from circuit_probe.runtime.shortcuts import Memory, Shortcut, hollow
from circuit_probe.runtime.sites import Hooks
from circuit_probe.runtime.user_runs import ablations_of
from circuit_probe.tables import provenance

T = TypeVar("T")

_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192
_NARROW_STREAM = 512
"""A model this narrow does so little with a batch that it needs larger ones to hide our set-up."""
_MAX_PATTERN_ELEMENTS = 2**26
_MAX_LOGITS = 2**28


class Session:
    """`entry.in_session` makes one. Its model is probed, and can be run until that returns."""

    run = run

    def __init__(self, subject: Subject, options: Options, changes: Changes) -> None:
        self.subject, self.adapter, self.options = subject, subject.adapter, options
        self.name, self.dtype = self.adapter.name, parse_dtype(options.dtype)
        self.trial = TrialRun(self.adapter, self.dtype)
        self.anatomy = find_anatomy(self.trial)
        self.adapter.prepare(changes, self.dtype)
        self.precision = Precision(self.adapter.network, self.dtype)
        self.device = self.trial.device
        self.n_ctx = self.adapter.n_ctx = self.anatomy.n_ctx
        self.n_layers, self.n_heads = len(self.anatomy.blocks), self.anatomy.n_heads
        self.d_vocab, self._width = next(self.anatomy.embed.parameters()).shape[:2]
        self._made: dict[Any, Any] = {}

    def with_options(self, **changed: Any) -> Session:
        other = copy.copy(self)
        other.options = replace(self.options, **changed)
        return other

    def once(self, make: Callable[[Session], T]) -> T:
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
    def vocabulary(self) -> Vocabulary:
        return self.once(_vocabulary)

    @property
    def token_frequencies(self) -> Tensor | None:
        return getattr(self.adapter.model, "token_frequencies", None)

    @property
    def stream(self) -> Stream:
        """Raises `UnsupportedModelError` where the writes do not sum to it."""
        return self.once(_stream)

    @property
    def has_stream(self) -> bool:
        try:
            return self.stream is not None
        except UnsupportedModelError:
            return False

    def memory(self, *, tokens: bool = False) -> Memory:
        """For `run(remember=)`. With `tokens`, later runs can also compute only some of those."""
        blocks = self.anatomy.blocks if self.once(_trace).resumable else []
        return Memory(blocks, self.stream.sublayers if tokens and self.has_stream else [])

    def only(self, layer: int | None) -> Shortcut:
        """For a run of any shape that passes over every other layer."""
        trace, blocks = self.once(_trace), self.anatomy.blocks
        memory = Memory(blocks, results={v.module: hollow(v.returned) for v in trace.blocks})
        return Shortcut(memory, idle=frozenset(range(len(blocks))) - {layer})

    def run_bare(self, tokens: Tensor, hooks: Hooks = (), **options: Any) -> Any:
        """`run` as a probe does: in full precision, and unseen by the user's hooks."""
        bare = copy.copy(self)
        bare.precision = self.trial.precision
        with Changes() as changes:
            self.trial.hush(changes)
            return bare.run(tokens, hooks, **options)

    def require_logits(self) -> None:
        if not self.adapter.gives_logits:
            raise UnsupportedModelError(
                f"{type(self.adapter.model).__name__} has no output layer, so it gives no logits. "
                "Load it with AutoModelForCausalLM."
            )

    def all_heads(self) -> list[Head]:
        return [Head(i, head) for i in self.anatomy.attention for head in range(self.n_heads)]

    def heads(self, given: Any) -> list[Head]:
        """The heads that the user named, checked against the model. `None` means all."""
        labels = (each.label for each in self.all_heads())
        try:
            heads = self.all_heads() if given is None else parse_heads(given)
        except InputError as error:
            raise InputError(f"{error}{nearest(given, labels)}") from None
        for head in heads:
            if head.layer not in self.anatomy.attention or head.head >= self.n_heads:
                hint = nearest(head.label, labels)
                raise InputError(f"{self.name} has no head {head.label}: {self._extent()}.{hint}")
        return heads

    def layers(self, given: Iterable[int] | None) -> list[int]:
        """Of those that have attention."""
        layers = parse_layers(given) or list(self.anatomy.attention)
        for layer in reversed(layers):
            if layer not in self.anatomy.attention:
                what = "attention in layer" if layer < self.n_layers else "layer"
                raise InputError(f"{self.name} has no {what} {layer}: {self._extent()}.")
        return layers

    def prompts(self, given: Any) -> Prompts:
        """`None` means the repeated random tokens that the options describe."""
        options = self.options
        names = ("n_sequences", "seq_len", "period")
        repeats = {name: value for name in names if (value := getattr(options, name)) is not None}
        if given is None:
            repeats |= {"seed": options.seed, "prepend_bos": options.prepend_bos}
            return random_repeats(self.vocabulary, self.n_ctx, **repeats)
        if repeats:
            raise InputError(
                f"{next(iter(repeats))} describes repeated random tokens, so it has no effect on "
                "your own prompts. Leave out one or the other."
            )
        return self.own_prompts(given)

    def own_prompts(self, given: Any) -> Prompts:
        text: Any = {"prepend_bos": self.options.prepend_bos, "truncate": self.options.truncate}
        return read_prompts(given, self.vocabulary, self.n_ctx, **text)

    def one_prompt(self, given: Any) -> Prompts:
        if len(prompts := self.own_prompts(given)) != 1:
            raise InputError(f"This takes one prompt, and was given {len(prompts)}.")
        return prompts

    def batch_tokens(self, longest: int) -> int:
        """How many tokens a batch may hold, whatever the number of prompts."""
        tokens = _ACCELERATOR_TOKENS
        if self.device.type == "cpu":
            tokens = _CPU_TOKENS * (2 if self._width <= _NARROW_STREAM else 1)
        tokens = min(tokens, _MAX_PATTERN_ELEMENTS // (self.n_heads * longest))
        return min(tokens, _MAX_LOGITS // self.d_vocab)

    def plan(
        self, prompts: Prompts, tokens: int | None = None, *, unpadded: bool = False
    ) -> Iterator[list[int]]:
        tokens = tokens or self.batch_tokens(max(map(len, prompts.ids)))
        one_length = unpadded or self.adapter.length_matters
        return prompts.plan(tokens, self.options.batch_size, one_length)

    def batches(self, prompts: Prompts, label: str) -> Iterator[Batch]:
        with Bar(label, len(prompts)) as bar:
            for indices in self.plan(prompts):
                yield prompts.batch(indices, self.device)
                bar.advance(len(indices))

    def attrs(
        self, settings: Mapping[str, Any], dtype: torch.dtype | None = None
    ) -> dict[str, Any]:
        found = provenance(self.name, self.subject.revision, dtype or self.dtype, settings)
        ablations = ablations_of(self.adapter)
        return found | {"ablated": ablations} if ablations else found

    def _extent(self) -> str:
        layers = list(self.anatomy.attention)
        which = "" if len(layers) == self.n_layers else f", with attention in {layers}"
        return f"it has {self.n_layers} layers of {self.n_heads} heads, counted from 0{which}"


def _vocabulary(session: Session) -> Vocabulary:
    return session.subject.vocabulary(session.d_vocab)


def _trace(session: Session) -> Trace:
    return Trace(session.trial, session.anatomy)


def _stream(session: Session) -> Stream:
    return session.once(_trace).stream()
