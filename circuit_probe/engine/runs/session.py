"""A session: one prepared model, with the options of the call that is using it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from circuit_probe.argument_types import PromptsLike
from circuit_probe.engine.open_blocks import announce, editing_blocks, open_edit_notes
from circuit_probe.engine.options import Options, ScoringOptions
from circuit_probe.engine.runs.forward_pass import run
from circuit_probe.engine.runs.prepared_model import PreparedModel, custom_forwards
from circuit_probe.engine.sites import Hooks
from circuit_probe.errors import InputError, is_integer, nearest
from circuit_probe.inputs.prompts.batches import Batch, Prompts
from circuit_probe.inputs.prompts.encoding import read_prompts
from circuit_probe.inputs.prompts.positions import roles_of_ids
from circuit_probe.inputs.prompts.repeats import random_repeats
from circuit_probe.inputs.prompts.vocabulary import Vocabulary
from circuit_probe.labels import Head, parse_heads, parse_layers
from circuit_probe.models.hooks.changes import Changes, has_hooks
from circuit_probe.models.loading.live import Subject
from circuit_probe.progress import Bar
from circuit_probe.tables import provenance

_PROMPTS_AT_ONCE = 1024
"""How many are read from a generator at a time."""


class Session(PreparedModel):
    """`entry.open_session` makes one. It can be run until the analysis that opened it returns."""

    run = run
    skipped = 0
    """How many tokens come before those that a run is given, and are read from a cache."""

    def __init__(self, subject: Subject, options: Options, changes: Changes) -> None:
        super().__init__(subject, options.dtype, changes)
        self.options = options

    def with_options(self, **changed: Unpack[ScoringOptions]) -> Session:
        other = copy.copy(self)
        other.options = replace(self.options, **changed)
        vars(other).pop("vocabulary", None)
        return other

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.once(_vocabulary).with_template_options(self.options.chat_template_kwargs)

    @property
    def token_frequencies(self) -> Tensor | None:
        return getattr(self.adapter.model, "token_frequencies", None)

    @property
    def is_altered(self) -> bool:
        """Whether the user has hooks on the model, or a block of edits open."""
        return bool(editing_blocks(self.adapter)) or has_hooks(self.adapter.modules)

    @property
    def edits_by_position(self) -> bool:
        """Whether an open edit chooses tokens. It would take our padding for part of a prompt."""
        return any(block.by_position for block in editing_blocks(self.adapter))

    def run_bare(self, tokens: Tensor, hooks: Hooks = (), **options: Any) -> Any:
        """`run` on the bare model: in full precision, and without the user's hooks or edits."""
        bare = copy.copy(self)
        bare.precision = self.trial.precision
        with Changes() as changes:
            self.trial.hush(changes)
            return bare.run(tokens, hooks, **options)

    def all_heads(self) -> list[Head]:
        return [Head(i, head) for i in self.anatomy.attention for head in range(self.n_heads)]

    def heads(self, given: object) -> list[Head]:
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
        """The layers that the user named, each checked to have attention. `None` means all."""
        layers = parse_layers(given) or list(self.anatomy.attention)
        for layer in reversed(layers):
            if layer not in self.anatomy.attention:
                what = "attention in layer" if layer < self.n_layers else "layer"
                raise InputError(f"{self.name} has no {what} {layer}: {self._extent()}.")
        return layers

    def prompts(self, given: PromptsLike | None) -> Prompts:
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

    def own_prompts(self, given: PromptsLike) -> Prompts:
        """The user's text, chats or ids, checked against the model. Templated chats get roles."""
        bos, truncate = self.options.prepend_bos, self.options.truncate
        read = read_prompts(given, self.vocabulary, self.n_ctx, prepend_bos=bos, truncate=truncate)
        read.roles = read.roles or roles_of_ids(read.ids, self.vocabulary)
        announce(self.adapter, read)
        return read

    def one_prompt(self, given: PromptsLike) -> Prompts:
        if len(prompts := self.own_prompts(given)) != 1:
            raise InputError(f"This takes one prompt, and was given {len(prompts)}.")
        return prompts

    def prompts_in_parts(self, given: Any) -> Iterator[Prompts]:
        """A generator or a streamed dataset is read a part at a time. Anything else is one part."""
        if not is_streamed(given):
            yield self.own_prompts(given)
            return
        rest, done = iter(given), 0
        part = list(islice(rest, _PROMPTS_AT_ONCE))
        if not part or is_integer(part[0]):  # No prompt at all, or the ids of one.
            yield self.own_prompts([*part, *rest])
            return
        while part:
            try:
                read = self.own_prompts(part)
            except InputError as error:
                raise InputError(
                    f"Counting from prompt {done}: {error}" if done else error
                ) from None
            yield read
            done, part = done + len(part), list(islice(rest, _PROMPTS_AT_ONCE))

    def texts(self, prompts: Prompts) -> list[str]:
        """As typed; for ids, their decoding without a leading BOS."""
        vocabulary = self.vocabulary
        rows = (ids[int(ids[0] == vocabulary.bos_id) :].tolist() for ids in prompts.ids)
        return prompts.texts or [vocabulary.text(ids) for ids in rows]

    def batch_tokens(self, longest: int) -> int:
        """How many tokens a batch may hold, whatever the number of prompts."""
        return self.room.tokens(longest)

    def plan(
        self, prompts: Prompts, tokens: int | None = None, *, unpadded: bool = False
    ) -> Iterator[list[int]]:
        """Which prompts go in each batch. With `unpadded`, only those of one length share one."""
        lengths = set(map(len, prompts.ids))
        tokens = tokens or self.batch_tokens(max(lengths))
        one_length = unpadded or (len(lengths) > 1 and self.padding_matters())
        return prompts.plan(tokens, self.options.batch_size, one_length)

    def batches(self, prompts: Prompts, progress: str | Bar) -> Iterator[Batch]:
        """`progress` is a label for a new progress bar, or the bar of a larger job."""
        with (
            Bar(progress, len(prompts))
            if isinstance(progress, str)
            else nullcontext(progress) as bar
        ):
            for indices in self.plan(prompts):
                yield prompts.batch(indices, self.device)
                bar.advance(len(indices))

    def attrs(
        self, settings: Mapping[str, Any], dtype: torch.dtype | None = None
    ) -> dict[str, Any]:
        found = provenance(self.name, self.subject.revision, dtype or self.dtype, settings)
        if dictionaries := self.subject.dictionaries:
            found["dictionaries"] = [each.note() for each in dictionaries]
        return found | open_edit_notes(self.adapter)

    def padding_matters(self) -> bool:
        """A user's code such as `x[:, -1] += v` would edit a shorter prompt's padding."""
        if self.adapter.length_matters or self.edits_by_position:
            return True
        return has_hooks(self.adapter.modules) or bool(self.once(custom_forwards))

    def _extent(self) -> str:
        layers = list(self.anatomy.attention)
        which = "" if len(layers) == self.n_layers else f", with attention in {layers}"
        return f"it has {self.n_layers} layers of {self.n_heads} heads, counted from 0{which}"


def is_streamed(prompts: object) -> bool:
    """Whether they may be too many to hold, and may be readable only once."""
    return hasattr(prompts, "__iter__") and not hasattr(prompts, "__len__")


def _vocabulary(session: Session) -> Vocabulary:
    return session.subject.vocabulary(session.d_vocab)
